"""The originals' networks, with their sizes and initializations as defaults.

Each on-policy network is a factory for `Model.of`; use `functools.partial` to change its sizes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxpg.networks.layers import make_orthogonal_linear
from jaxpg.networks.model import Sizes
from jaxpg.types import Params, PRNGKey


def make_uniform_linear(input_size: int, output_size: int, rngs: nnx.Rngs, bound: float | None = None) -> nnx.Linear:
    """Creates a linear layer whose kernel and bias are uniform on ±bound, by default PyTorch's 1/√input_size."""
    limit = input_size**-0.5 if bound is None else bound

    def sample_uniform(
        key: PRNGKey, shape: Sequence[int], dtype: DTypeLike | None = float, out_sharding: object = None
    ) -> Array:
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return nnx.Linear(
        input_size, output_size, kernel_init=sample_uniform, bias_init=sample_uniform, param_dtype=float, rngs=rngs
    )


class MLP(nnx.Module):
    """Linear layers with ReLU between them and no activation after the last.

    Args:
        widths: The input size, followed by each layer's output size.
        rngs: The source of the initial parameters.
        make_layer: Creates a layer from its input size, its output size and `rngs`.
    """

    def __init__(
        self,
        widths: Sequence[int],
        rngs: nnx.Rngs,
        make_layer: Callable[[int, int, nnx.Rngs], nnx.Linear] = make_uniform_linear,
    ) -> None:
        self.layers = nnx.List([make_layer(*shape, rngs) for shape in pairwise(widths)])

    def __call__(self, inputs: Array) -> Array:
        """Maps shape (*batch, widths[0]) to (*batch, widths[-1])."""
        first_layer, *other_layers = self.layers
        features = first_layer(inputs)
        for layer in other_layers:
            features = layer(jax.nn.relu(features))
        return features


class EpisodicNetwork(nnx.Module):
    """The episodic REINFORCE agent's policy. It has no critic, so every value is 0."""

    def __init__(self, sizes: Sizes, rngs: nnx.Rngs, hidden: Sequence[int] = (64, 64, 64, 64)) -> None:
        self.policy = MLP([sizes.observation, *hidden, sizes.outputs], rngs)

    def __call__(self, observation: Array, critic_observation: Array) -> tuple[Array, Array]:
        """Returns the logits, shape (*batch, sizes.outputs), and zeros of shape (*batch,)."""
        logits = self.policy(observation)
        return logits, jnp.zeros_like(logits[..., 0])


class UAASNetwork(nnx.Module):
    """An actor MLP and a critic MLP on a shared trunk that ends in a ReLU."""

    def __init__(
        self,
        sizes: Sizes,
        rngs: nnx.Rngs,
        hidden: Sequence[int] = (64, 64),
        actor_hidden: Sequence[int] = (64,),
        critic_hidden: Sequence[int] = (64,),
    ) -> None:
        self.trunk = MLP([sizes.observation, *hidden], rngs)
        self.actor = MLP([hidden[-1], *actor_hidden, sizes.outputs], rngs)
        self.critic = MLP([hidden[-1], *critic_hidden, 1], rngs)

    def __call__(self, observation: Array, critic_observation: Array) -> tuple[Array, Array]:
        """Returns the logits, shape (*batch, sizes.outputs), and the value, shape (*batch,)."""
        features = jax.nn.relu(self.trunk(observation))
        return self.actor(features), self.critic(features)[..., 0]


class PPONetwork(nnx.Module):
    """Separate actor and critic MLPs. With `critic_inputs`, the critic reads only that many trailing features."""

    def __init__(
        self,
        sizes: Sizes,
        rngs: nnx.Rngs,
        hidden: Sequence[int] = (256, 128),
        critic_hidden: Sequence[int] | None = None,
        critic_inputs: int | None = None,
    ) -> None:
        self.critic_inputs = critic_inputs or sizes.critic_observation
        critic_hidden = hidden if critic_hidden is None else critic_hidden
        self.actor = MLP([sizes.observation, *hidden, sizes.outputs], rngs, make_orthogonal_linear)
        self.critic = MLP([self.critic_inputs, *critic_hidden, 1], rngs, make_orthogonal_linear)

    def __call__(self, observation: Array, critic_observation: Array) -> tuple[Array, Array]:
        """Returns the logits, shape (*batch, sizes.outputs), and the value, shape (*batch,)."""
        return self.actor(observation), self.critic(critic_observation[..., -self.critic_inputs :])[..., 0]


class RecNNCritic(nnx.Module):
    """Q(s, a): an MLP on the concatenation of a state and an action vector, with dropout after each ReLU.

    Args:
        widths: The input size, followed by the hidden layers' widths.
        output_bound: The output layer's parameters start uniform on ±output_bound.
        dropout: The dropout rate.
        rngs: The source of the initial parameters.
    """

    def __init__(self, widths: Sequence[int], output_bound: float, dropout: float, rngs: nnx.Rngs) -> None:
        hidden_layers = [make_uniform_linear(*shape, rngs) for shape in pairwise(widths)]
        self.layers = nnx.List([*hidden_layers, make_uniform_linear(widths[-1], 1, rngs, output_bound)])
        self.dropout = dropout

    def __call__(self, state: Array, action: Array, keep_masks: Sequence[Array] | None = None) -> Array:
        """Computes Q(s, a).

        Args:
            state: Shape (B, state_size).
            action: Action vectors of shape (B, items), or the indices of one-hot vectors, shape (B,).
            keep_masks: For each hidden layer, True for the units that dropout keeps, shape (B, width); None for no
                dropout.

        Returns:
            Shape (B,).
        """
        first_layer, *other_layers = self.layers
        assert first_layer.bias is not None
        state_kernel, action_kernel = jnp.split(first_layer.kernel[...], [state.shape[-1]])
        action_term = action_kernel[action] if action.ndim == 1 else action @ action_kernel
        features = state @ state_kernel + action_term + first_layer.bias[None]
        for index, layer in enumerate(other_layers):
            features = jax.nn.relu(features)
            if keep_masks is not None:
                features = jnp.where(keep_masks[index], features / (1 - self.dropout), 0)
            features = layer(features)
        return features[:, 0]


@dataclasses.dataclass(frozen=True)
class RecNNModel:
    """RecNN's three networks as pure functions. The parameters are a dict of "policy", "critic" and "behaviour"."""

    state_size: int = 1290
    items: int = 5000
    policy_hidden: tuple[int, ...] = (2048,)
    critic_hidden: tuple[int, ...] = (2048, 2048)
    behaviour_hidden: tuple[int, ...] = ()
    critic_last_bound: float = 0.54
    dropout: float = 0.5

    def init(self, key: PRNGKey) -> Params:
        """Draws the initial parameters of all three networks."""
        modules = self._build_modules(nnx.Rngs(key))
        return {name: nnx.to_pure_dict(nnx.state(module)) for name, module in modules.items()}

    def logits(self, network_name: str, params: Params, state: Array) -> Array:
        """Evaluates the policy or the behaviour model.

        Args:
            network_name: "policy" or "behaviour".
            params: That network's parameters.
            state: Shape (B, state_size).

        Returns:
            Shape (B, items).
        """
        return nnx.merge(self._graphs[network_name], params)(state)

    def value(self, params: Params, state: Array, action: Array, keep_masks: Sequence[Array] | None = None) -> Array:
        """Evaluates the critic with its own parameters; see `RecNNCritic.__call__`."""
        return nnx.merge(self._graphs["critic"], params)(state, action, keep_masks)

    def _build_modules(self, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        critic_widths = [self.state_size + self.items, *self.critic_hidden]
        return {
            "policy": MLP([self.state_size, *self.policy_hidden, self.items], rngs),
            "critic": RecNNCritic(critic_widths, self.critic_last_bound, self.dropout, rngs),
            "behaviour": MLP([self.state_size, *self.behaviour_hidden, self.items], rngs),
        }

    @cached_property
    def _graphs(self) -> dict[str, nnx.GraphDef]:
        abstract_modules = nnx.eval_shape(lambda: self._build_modules(nnx.Rngs(0)))
        return {name: nnx.graphdef(module) for name, module in abstract_modules.items()}
