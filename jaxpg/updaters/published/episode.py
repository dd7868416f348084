"""One padded episode, and a network's forward and backward passes over it, in blocks up to the episode's end."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxpg.errors import UserError
from jaxpg.maths.loops import scan_blocks, tree_where
from jaxpg.maths.returns import discounted_sums
from jaxpg.networks.model import Model, Observation
from jaxpg.types import Params, PyTree, Scalar
from jaxpg.updaters.protocol import Episodes

BLOCK_LENGTH = 32


class Episode(NamedTuple):
    """One episode, padded to T steps with zeros. As in the originals, truncation counts as termination (U11).

    Attributes:
        observation: Batch shape (T,).
        action: Shape (T, ...).
        reward: Shape (T,).
        valid: False in the padding, shape (T,).
        length: The number of valid steps, a scalar.
    """

    observation: Observation
    action: Array
    reward: Array
    valid: Array
    length: Array

    @classmethod
    def from_batch(cls, batch: Episodes) -> "Episode":
        """Extracts the only episode of a batch.

        Raises:
            UserError: If the batch does not hold exactly one episode.
        """
        if batch.length.shape != (1,):
            raise UserError(f"A published updater learns from one episode at a time, not {len(batch.length)}.")
        valid = batch.valid[:, 0]
        steps = jax.tree.map(lambda leaf: leaf[:, 0], (batch.observation, batch.action, batch.reward))
        observation, action, reward = tree_where(valid, steps, optax.tree.zeros_like(steps))
        return cls(observation, action, reward, valid, batch.length[0])

    def compute_returns(self, gamma: Scalar) -> Array:
        """Computes G_t = Σ_{k≥t} γ^{k−t}·r_k, shape (T,)."""
        return discounted_sums(self.reward, gamma, self.length)

    def zero_padding(self, tree: PyTree) -> PyTree:
        """Sets every leaf, of shape (T,), to zero in the padding."""
        return jax.tree.map(lambda leaf: jnp.where(self.valid, leaf, 0), tree)


def require_feedforward(model: Model) -> None:
    """Raises `UserError` if the model is recurrent."""
    if model.recurrent:
        raise UserError("The published updaters have no recurrent form. Use the corrected one, or another network.")


def map_steps(function: Callable[[Observation, Array], PyTree], episode: Episode) -> PyTree:
    """Applies a function to every step of an episode.

    Args:
        function: Maps the observations and actions of a block of B steps to leaves of shape (B,).
        episode: Padded to T steps.

    Returns:
        Leaves of shape (T,), which are zero in the padding.
    """
    steps = (episode.observation, episode.action)
    _, outputs = scan_blocks(lambda _, block: (None, function(*block)), None, steps, episode.length, BLOCK_LENGTH)
    return episode.zero_padding(outputs)


def compute_episode_gradients[Auxiliary](
    model: Model, params: Params, episode: Episode, compute_loss: Callable[[Array, Array], tuple[Array, Auxiliary]]
) -> tuple[Params, Auxiliary]:
    """Differentiates a loss of an episode's log-probabilities and values with respect to the parameters.

    The loss need not be a sum over steps: it is differentiated first, and its cotangents are then backpropagated
    through the network one block at a time.

    Args:
        model: The network.
        params: The parameters at which to differentiate.
        episode: Padded to T steps.
        compute_loss: Maps the log-probabilities and the values, each of shape (T,) and zero in the padding, to a scalar
            loss and an auxiliary result.

    Returns:
        The gradients, and the auxiliary result.
    """

    def evaluate_actions(params: Params, observation: Observation, action: Array) -> tuple[Array, Array]:
        output = model.apply(params, observation)
        return output.distribution.log_prob(action), output.value

    def accumulate_block(
        total_gradients: Params, block: tuple[Observation, Array, tuple[Array, Array]]
    ) -> tuple[Params, None]:
        observation, action, cotangents = block
        _, backpropagate = jax.vjp(lambda params: evaluate_actions(params, observation, action), params)
        (gradients,) = backpropagate(cotangents)
        return optax.tree.add(total_gradients, gradients), None

    log_probs, values = map_steps(lambda observation, action: evaluate_actions(params, observation, action), episode)
    chex.assert_equal_shape([log_probs, values, episode.reward])
    cotangents, auxiliary = jax.grad(compute_loss, (0, 1), has_aux=True)(log_probs, values)
    steps = (episode.observation, episode.action, episode.zero_padding(cotangents))
    gradients, _ = scan_blocks(accumulate_block, optax.tree.zeros_like(params), steps, episode.length, BLOCK_LENGTH)
    return gradients, auxiliary
