"""The built-in actor-critic networks: an MLP, two CNNs and a GRU, each with a shared or a separate trunk."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpg.errors import UserError
from jaxpg.networks.layers import GRU, Convolutions, Dense, make_orthogonal_linear
from jaxpg.networks.model import Sizes

# A small output layer makes the initial policy nearly uniform.
POLICY_GAIN = 0.01


class Architecture(NamedTuple):
    """The choice of a built-in network. It is a network factory for `Model.of`.

    Attributes:
        kind: "mlp", "cnn", "nature" or "gru".
        hidden: The widths of the hidden layers. In a GRU network the last one is the recurrent cell.
        activation: A key of `layers.ACTIVATIONS`.
        shared_trunk: Whether the critic reads the actor's features instead of having its own trunk.
    """

    kind: str = "mlp"
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    shared_trunk: bool = False

    def __call__(self, sizes: Sizes, rngs: nnx.Rngs) -> nnx.Module:
        """Builds the network for the given input and output sizes."""
        network_class = RecurrentActorCritic if self.kind == "gru" else ActorCritic
        return network_class(sizes, self, rngs)


class Trunk(nnx.Module):
    """The hidden layers: convolutions in a CNN, then dense layers, then the cell in a GRU network."""

    def __init__(self, input_size: int, sizes: Sizes, architecture: Architecture, rngs: nnx.Rngs) -> None:
        is_recurrent = architecture.kind == "gru"
        convolutions = None
        is_nature = architecture.kind == "nature"
        if is_nature and not sizes.image:
            raise UserError("--network nature needs an image observation. Use --network mlp.")
        if (is_nature or architecture.kind == "cnn") and sizes.image:
            convolutions = Convolutions(input_size, sizes.image, rngs, sizes.channel_axes, is_nature)
            input_size = convolutions.outputs
        self.convolutions = nnx.data(convolutions)
        dense_widths = architecture.hidden[:-1] if is_recurrent else architecture.hidden
        self.dense = Dense(input_size, dense_widths, architecture.activation, rngs)
        self.cell = nnx.data(GRU(self.dense.outputs, architecture.hidden[-1], rngs) if is_recurrent else None)

    def __call__(self, inputs: Array, hidden_state: Array | None = None, head: nnx.Linear | None = None) -> Array:
        """Computes the last hidden layer, which in a GRU network is also the next hidden state.

        Args:
            inputs: Shape (*batch, input_size).
            hidden_state: For a GRU network, shape (*batch, width).
            head: For a feedforward network, an output layer to apply in the dense layers' memory layout.

        Returns:
            Shape (*batch, width), or the output of `head`.
        """
        features = inputs if self.convolutions is None else self.convolutions(inputs)
        features = self.dense(features, head)
        if self.cell is None:
            return features
        assert hidden_state is not None
        return self.cell(features, hidden_state)


class ActorCritic(nnx.Module):
    """A feedforward network with a policy head and a value head. `critic` is None if the trunk is shared."""

    def __init__(self, sizes: Sizes, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.width = architecture.hidden[-1]
        self.actor = Trunk(sizes.observation, sizes, architecture, rngs)
        self.policy = make_orthogonal_linear(self.width, sizes.outputs, rngs, POLICY_GAIN)
        critic = None if architecture.shared_trunk else Trunk(sizes.critic_observation, sizes, architecture, rngs)
        self.critic = nnx.data(critic)
        self.value = make_orthogonal_linear(self.width, 1, rngs)

    def __call__(self, observation: Array, critic_observation: Array) -> tuple[Array, Array]:
        """Evaluates the actor and the critic.

        Args:
            observation: Shape (*batch, sizes.observation).
            critic_observation: Shape (*batch, sizes.critic_observation).

        Returns:
            The logits or means, shape (*batch, sizes.outputs), and the value, shape (*batch,).
        """
        if self.critic is None:
            features = self.actor(observation)
            return self._apply_heads(features, features)
        return self.actor(observation, head=self.policy), self.critic(critic_observation, head=self.value)[..., 0]

    def _apply_heads(self, actor_features: Array, critic_features: Array) -> tuple[Array, Array]:
        return self.policy(actor_features), self.value(critic_features)[..., 0]


class RecurrentActorCritic(ActorCritic):
    """A GRU network. Its hidden state is a tuple of the actor's and, unless the trunk is shared, the critic's."""

    def initial_state(self) -> tuple[Array, ...]:
        """Returns one environment's hidden state at the start of an episode: zeros of shape (width,) for each trunk."""
        trunk_count = 1 if self.critic is None else 2
        return (jnp.zeros(self.width),) * trunk_count

    def __call__(  # type: ignore[override]
        self, observation: Array, critic_observation: Array, hidden_state: tuple[Array, ...]
    ) -> tuple[Array, Array, tuple[Array, ...]]:
        """Evaluates the actor and the critic for one time step.

        Args:
            observation: Shape (N, sizes.observation).
            critic_observation: Shape (N, sizes.critic_observation).
            hidden_state: Shape (N, width) for each trunk.

        Returns:
            The logits or means, shape (N, sizes.outputs); the value, shape (N,); and the next hidden state.
        """
        actor_state = self.actor(observation, hidden_state[0])
        if self.critic is None:
            return *self._apply_heads(actor_state, actor_state), (actor_state,)
        critic_state = self.critic(critic_observation, hidden_state[1])
        return *self._apply_heads(actor_state, critic_state), (actor_state, critic_state)
