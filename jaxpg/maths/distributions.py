"""Action distributions.

Every distribution has the same methods. With parameters of shape (*batch, A):

- `sample_noise(key, shape)` draws the noise that `sample` needs, so a whole rollout's can be drawn in one call.
- `sample(noise)` maps noise of shape (*batch, A) to an action.
- `mode()` returns the most probable action.
- `log_prob(action)` and `entropy()` return arrays of shape (*batch,), summed over the action's components.
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpg.types import PRNGKey

# Finite, so that 0 · log 0 and its gradient are 0 rather than NaN.
MASKED_LOGIT = -1e30


def mask_logits(logits: Float[Array, "*batch A"], mask: Bool[Array, "*batch A"] | None) -> Float[Array, "*batch A"]:
    """Gives illegal actions probability 0.

    Args:
        logits: Shape (*batch, A).
        mask: True for legal actions, shape (*batch, A); None if all are legal.

    Returns:
        The logits, with `MASKED_LOGIT` where `mask` is False.
    """
    return logits if mask is None else jnp.where(mask, logits, MASKED_LOGIT)


class Categorical(NamedTuple):
    """One choice among A, with p = softmax(logits). An action is an index of shape (*batch,)."""

    logits: Float[Array, "*batch A"]

    @staticmethod
    def sample_noise(key: PRNGKey, shape: tuple[int, ...]) -> Array:
        """Draws standard Gumbel noise."""
        return jax.random.gumbel(key, shape)

    def sample(self, noise: Float[Array, "*batch A"]) -> Int[Array, "*batch"]:
        """Returns argmax(logits + noise)."""
        return Categorical(self.logits + noise).mode()

    def mode(self) -> Int[Array, "*batch"]:
        """Returns argmax(logits)."""
        return jnp.argmax(self.logits, -1).astype(jnp.int32)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Returns log p(action)."""
        chex.assert_shape(action, self.logits.shape[:-1])
        # Unlike a gather, a one-hot selection has a gradient that needs no scatter.
        is_selected = jax.nn.one_hot(action, self.logits.shape[-1], dtype=bool, axis=0)
        return jnp.where(is_selected, self._compute_log_probs(), 0).sum(0)

    def entropy(self) -> Float[Array, "*batch"]:
        """Returns −Σ p·log p."""
        log_probs = self._compute_log_probs()
        return -(jnp.exp(log_probs) * log_probs).sum(0)

    def _compute_log_probs(self) -> Float[Array, "A *batch"]:
        """The action axis comes first, so that the reductions vectorize along the batch."""
        return jax.nn.log_softmax(jnp.moveaxis(self.logits, -1, 0), axis=0)


class MultiCategorical(NamedTuple):
    """K independent categorical choices. An action is an array of indices of shape (*batch, K)."""

    components: tuple[Categorical, ...]

    @classmethod
    def from_logits(cls, logits: Float[Array, "*batch A"], choice_counts: tuple[int, ...]) -> "MultiCategorical":
        """Splits concatenated logits into components of sizes `choice_counts`, which sum to A."""
        boundaries = np.cumsum(choice_counts)[:-1]
        return cls(tuple(map(Categorical, jnp.split(logits, boundaries, axis=-1))))

    @staticmethod
    def sample_noise(key: PRNGKey, shape: tuple[int, ...]) -> Array:
        """Draws standard Gumbel noise."""
        return Categorical.sample_noise(key, shape)

    def sample(self, noise: Float[Array, "*batch A"]) -> Int[Array, "*batch K"]:
        """Returns argmax(logits + noise) for each component."""
        logits = [component.logits for component in self.components]
        choice_counts = tuple(component_logits.shape[-1] for component_logits in logits)
        return self.from_logits(jnp.concatenate(logits, -1) + noise, choice_counts).mode()

    def mode(self) -> Int[Array, "*batch K"]:
        """Returns argmax(logits) for each component."""
        return jnp.stack([component.mode() for component in self.components], -1)

    def log_prob(self, action: Int[Array, "*batch K"]) -> Float[Array, "*batch"]:
        """Returns Σ_k log p_k(action_k)."""
        chex.assert_axis_dimension(action, -1, len(self.components))
        first, *others = (component.log_prob(action[..., index]) for index, component in enumerate(self.components))
        return sum(others, first)

    def entropy(self) -> Float[Array, "*batch"]:
        """Returns the sum of the components' entropies."""
        first, *others = (component.entropy() for component in self.components)
        return sum(others, first)


class Bernoulli(NamedTuple):
    """A independent binary variables, with p(1) = sigmoid(logits). An action has shape (*batch, A)."""

    logits: Float[Array, "*batch A"]

    @staticmethod
    def sample_noise(key: PRNGKey, shape: tuple[int, ...]) -> Array:
        """Draws standard logistic noise."""
        return jax.random.logistic(key, shape)

    def sample(self, noise: Float[Array, "*batch A"]) -> Int[Array, "*batch A"]:
        """Returns 1 where logits + noise > 0, and 0 elsewhere."""
        return Bernoulli(self.logits + noise).mode()

    def mode(self) -> Int[Array, "*batch A"]:
        """Returns 1 where logits > 0, and 0 elsewhere."""
        return (self.logits > 0).astype(jnp.int32)

    def log_prob(self, action: Int[Array, "*batch A"]) -> Float[Array, "*batch"]:
        """Returns Σ log p(action)."""
        chex.assert_equal_shape([action, self.logits])
        return jax.nn.log_sigmoid(jnp.where(action > 0, self.logits, -self.logits)).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        """Returns −Σ (p(1)·log p(1) + p(0)·log p(0))."""
        log_prob_one = jax.nn.log_sigmoid(self.logits)
        log_prob_zero = jax.nn.log_sigmoid(-self.logits)
        return -(jnp.exp(log_prob_one) * log_prob_one + jnp.exp(log_prob_zero) * log_prob_zero).sum(-1)


class Gaussian(NamedTuple):
    """A normal distribution with diagonal covariance. An action has shape (*batch, A)."""

    mean: Float[Array, "*batch A"]
    log_std: Float[Array, "*batch A"]

    @staticmethod
    def sample_noise(key: PRNGKey, shape: tuple[int, ...]) -> Array:
        """Draws standard normal noise."""
        return jax.random.normal(key, shape)

    def sample(self, noise: Float[Array, "*batch A"]) -> Float[Array, "*batch A"]:
        """Returns μ + σ·noise."""
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Float[Array, "*batch A"]:
        """Returns μ."""
        return self.mean

    def log_prob(self, action: Float[Array, "*batch A"]) -> Float[Array, "*batch"]:
        """Returns −Σ (z²/2 + log σ + log(2π)/2), with z = (action − μ)/σ."""
        chex.assert_equal_shape([action, self.mean, self.log_std])
        z_score = (action - self.mean) * jnp.exp(-self.log_std)
        return -(0.5 * jnp.square(z_score) + self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        """Returns Σ (log σ + log(2πe)/2)."""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


Distribution = Categorical | MultiCategorical | Bernoulli | Gaussian
