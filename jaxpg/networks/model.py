"""A Flax module as pure functions from parameters and observations to an action distribution and a value."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpg.errors import UserError
from jaxpg.maths.distributions import Bernoulli, Categorical, Distribution, Gaussian, MultiCategorical, mask_logits
from jaxpg.maths.loops import match_carry_types, tree_where
from jaxpg.types import HiddenState, Params, PRNGKey, PyTree, Scalar


class Observation(NamedTuple):
    """Any environment's observation as flat features, with any number of leading batch axes.

    Attributes:
        actor: The features that the actor and the critic receive, shape (*batch, sizes.observation). If they are
            uint8, `Model.apply` divides them by 255.
        critic_only: The features that only the critic receives, shape (*batch, F), or None.
        mask: True for the outputs of legal actions, shape (*batch, sizes.outputs), or None.
    """

    actor: Array
    critic_only: Array | None = None
    mask: Array | None = None

    @property
    def critic(self) -> Array:
        """The critic's input: `actor` followed by `critic_only`, shape (*batch, sizes.critic_observation)."""
        return self.actor if self.critic_only is None else jnp.concatenate([self.actor, self.critic_only], -1)


class Sizes(NamedTuple):
    """The input and output sizes for which a network is built.

    Attributes:
        observation: The number of the actor's input features.
        critic_observation: The number of the critic's input features.
        outputs: The number of logits, or of the means of continuous actions.
        image: The shape, with three or four axes, of the flattened image with which the features begin; or None.
        channel_axes: The axes of `image` that are channels: (2,) for (H, W, C), (0,) for (C, H, W), and for a stack of
            frames (0, 3) or (0, 1). The other two are the height and the width.
    """

    observation: int
    critic_observation: int
    outputs: int
    image: tuple[int, ...] | None = None
    channel_axes: tuple[int, ...] = (2,)


class Head(NamedTuple):
    """How the actor's outputs become an action distribution.

    Attributes:
        kind: The type of the action space.
        choices: The size of each component of a `multi_discrete` action.
        initial_log_std: The initial log standard deviation of continuous actions.
    """

    kind: Literal["discrete", "multi_discrete", "multi_binary", "continuous"] = "discrete"
    choices: tuple[int, ...] = ()
    initial_log_std: Scalar = 0.0


class ModelOutput(NamedTuple):
    """The result of evaluating a model.

    Attributes:
        distribution: The action distribution, with batch shape (*batch,).
        value: The critic's estimate, shape (*batch,).
        hidden_state: The hidden state after the step, with leaves of shape (*batch, ...); None if feedforward.
    """

    distribution: Distribution
    value: Array
    hidden_state: HiddenState


type NetworkFactory = Callable[[Sizes, nnx.Rngs], nnx.Module]

_DISTRIBUTION_CLASSES: dict[str, type[Distribution]] = {
    "discrete": Categorical,
    "multi_discrete": MultiCategorical,
    "multi_binary": Bernoulli,
    "continuous": Gaussian,
}


@dataclasses.dataclass(frozen=True)
class Model:
    """A network's structure, with pure methods that take its parameters. Create one with `Model.of`.

    The parameters are nested dicts: `{"network": ...}`, plus `"log_std"` for continuous actions.

    Attributes:
        make: The network factory.
        sizes: The network's input and output sizes.
        graph: The module without its parameters.
        recurrent: Whether the module has a hidden state.
        head: How the actor's outputs become a distribution.
        parameter_count: The number of scalars in the module.
        shards_envs: Whether the environment axis of `unroll`'s inputs is sharded across devices.
    """

    make: NetworkFactory
    sizes: Sizes
    graph: nnx.GraphDef
    recurrent: bool
    head: Head
    parameter_count: int
    shards_envs: bool = False

    @classmethod
    def of(cls, make: NetworkFactory, sizes: Sizes, head: Head | None = None) -> "Model":
        """Traces a network's structure, without allocating its parameters.

        Args:
            make: `make(sizes, rngs)` builds a module, and `module(observation, critic_observation)` returns
                `(outputs, value)`. A recurrent module has `initial_state()`, takes its hidden state as a third
                argument and returns the next one as a third result.
            sizes: The input and output sizes.
            head: The action distribution; by default a categorical one.

        Returns:
            The model.

        Raises:
            UserError: If the module has a variable that is not an `nnx.Param`.
        """
        abstract_module = nnx.eval_shape(lambda: make(sizes, nnx.Rngs(0)))
        graph = nnx.graphdef(abstract_module)
        params, other_variables = nnx.state(abstract_module, nnx.Param, ...)
        if jax.tree.leaves(other_variables):
            raise UserError(
                f"The network keeps state that is not an nnx.Param ({', '.join(map(str, other_variables))}). Acting"
                " and learning must use the same function: remove dropout and batch normalization (nnx.LayerNorm"
                " works)."
            )
        return cls(
            make=make,
            sizes=sizes,
            graph=graph,
            recurrent=hasattr(abstract_module, "initial_state"),
            head=head or Head(),
            parameter_count=sum(leaf.size for leaf in jax.tree.leaves(params)),
        )

    def init(self, key: PRNGKey) -> Params:
        """Draws initial parameters."""
        module = self.make(self.sizes, nnx.Rngs(key))
        params: Params = {"network": nnx.to_pure_dict(nnx.state(module, nnx.Param))}
        if self.head.kind == "continuous":
            params["log_std"] = jnp.full(self.sizes.outputs, self.head.initial_log_std, float)
        return params

    def module(self, params: Params) -> nnx.Module:
        """Returns the Flax module with the given parameters."""
        return nnx.merge(self.graph, params["network"])

    def initial_hidden_state(self, params: Params, batch_size: int) -> HiddenState:
        """Returns the hidden state at an episode's start, with leaves of shape (batch_size, ...), or None."""
        if not self.recurrent:
            return None
        unbatched_state = self.module(params).initial_state()  # type: ignore[attr-defined]
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch_size, *leaf.shape)), unbatched_state)

    def reset_hidden_state(self, params: Params, hidden_state: HiddenState, done: Array) -> HiddenState:
        """Returns `hidden_state`, with the initial state in the rows where `done`, of shape (N,), is True."""
        return tree_where(done, self.initial_hidden_state(params, len(done)), hidden_state)

    def sample_noise(self, key: PRNGKey, batch_shape: tuple[int, ...]) -> Array:
        """Draws the argument of `distribution.sample`, shape (*batch_shape, sizes.outputs)."""
        shape = (*batch_shape, self.sizes.outputs)
        # Drawn flat, because the generator vectorizes poorly over a short last axis.
        return _DISTRIBUTION_CLASSES[self.head.kind].sample_noise(key, (math.prod(shape),)).reshape(shape)

    def apply(self, params: Params, observation: Observation, hidden_state: HiddenState = None) -> ModelOutput:
        """Evaluates the actor and the critic for one time step. Under `jit`, an unused result is not computed.

        Args:
            params: The parameters.
            observation: Batch shape (*batch,); (N,) for a recurrent network.
            hidden_state: For a recurrent network, leaves of shape (N, ...).

        Returns:
            The distribution, the value and the next hidden state.
        """
        module = self.module(params)
        if observation.actor.dtype == jnp.uint8:
            observation = observation._replace(actor=observation.actor.astype(jnp.float32) * (1 / 255))
        if self.recurrent:
            outputs, value, next_state = module(observation.actor, observation.critic, hidden_state)
        else:
            (outputs, value), next_state = module(observation.actor, observation.critic), None
        return ModelOutput(self._make_distribution(params, outputs, observation.mask), value, next_state)

    def unroll(self, params: Params, observation: Observation, hidden_state: HiddenState, done: Array) -> ModelOutput:
        """Evaluates the actor and the critic along T steps of N environments.

        Args:
            params: The parameters.
            observation: Batch shape (T, N).
            hidden_state: For a recurrent network, the state before the first step, with leaves of shape (N, ...).
            done: True at the steps after which the hidden state is reset, shape (T, N).

        Returns:
            Outputs with batch shape (T, N). The hidden states are those after each step and before any reset.
        """
        if not self.recurrent:
            if self.shards_envs:
                # The layers flatten the batch axes, which preserves the sharding only if the sharded axis is first.
                return swap_leading_axes(self.apply(params, swap_leading_axes(observation)))
            return self.apply(params, observation)

        def apply_step(hidden_state: HiddenState, step: tuple[Observation, Array]) -> tuple[HiddenState, ModelOutput]:
            step_observation, step_done = step
            output = self.apply(params, step_observation, hidden_state)
            return self.reset_hidden_state(params, output.hidden_state, step_done), output

        hidden_state = match_carry_types(hidden_state, (params, observation, done))
        _, outputs = lax.scan(apply_step, hidden_state, (observation, done))
        return outputs

    def _make_distribution(self, params: Params, outputs: Array, mask: Array | None) -> Distribution:
        if self.head.kind == "continuous":
            return Gaussian(outputs, jnp.broadcast_to(params["log_std"], outputs.shape))
        logits = mask_logits(outputs, mask)
        if self.head.kind == "multi_discrete":
            return MultiCategorical.from_logits(logits, self.head.choices)
        return Bernoulli(logits) if self.head.kind == "multi_binary" else Categorical(logits)


def swap_leading_axes(tree: PyTree) -> PyTree:
    """Converts every leaf between shapes (T, N, ...) and (N, T, ...)."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)
