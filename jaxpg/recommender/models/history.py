"""The policy network: it encodes a user's history and context as a state, which is matched against every item."""

import dataclasses
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpg.recommender.models.matmul import multiply_matrices
from jaxpg.types import Params, PRNGKey

DROPOUT_SITE_COUNT = 3
EMBEDDING_SCALE = 0.1
NORM_EPSILON = 1e-6


class Events(NamedTuple):
    """What is known before each of T consecutive rows, in N windows. A window may span several users.

    Attributes:
        is_first: True on a user's first row, where the previous item and reward are ignored.
        numbers: The numeric context; NaN where it is missing.
        categories: The categorical context; negative where it is missing.
    """

    previous_item: Int[Array, "T N"]
    previous_reward: Float[Array, "T N"]
    is_first: Bool[Array, "T N"]
    numbers: Float[Array, "T N numbers"]
    categories: Int[Array, "T N categories"]


class SoftmaxHead(NamedTuple):
    """The logit of item i is state·embedding[i] + bias[i]."""

    embedding: Float[Array, "items width"]
    bias: Float[Array, " items"]

    def compute_logits(self, states: Float[Array, "rows width"]) -> Float[Array, "rows items"]:
        return multiply_matrices(states, self.embedding.T) + self.bias[None]


@dataclasses.dataclass(frozen=True)
class HistoryModel:
    """The network's sizes, and the network as pure functions of its parameters. Checkpoints store the fields by name.

    Attributes:
        items: The size of the catalogue.
        width: The size of the embeddings and the state.
        window: The number of history rows that the policy reads.
        behaviour_head: Whether a second head estimates the logging policy.
        levels: The number of category codes in the context.
        centres: The mean of each numeric context column.
        spreads: The standard deviation of each.
    """

    items: int
    width: int = 64
    window: int = 32
    behaviour_head: bool = True
    levels: int = 0
    centres: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()

    def init(self, key: PRNGKey) -> Params:
        """Return the initial parameters, as nested dicts."""
        return nnx.to_pure_dict(nnx.state(HistoryNetwork(self, nnx.Rngs(key))))

    def compute_states(
        self, params: Params, events: Events, dropout_masks: Float[Array, "sites T N width"]
    ) -> Float[Array, "T N width"]:
        """Return the state before each row. `dropout_masks` are scaled to have a mean of 1."""
        network, (event_mask, *state_masks) = nnx.merge(self._graph, params), dropout_masks
        return network.compute_states(network.encode_history(events, event_mask), events, *state_masks)

    def compute_last_states(self, params: Params, events: Events) -> Float[Array, "N width"]:
        """Return the state before each window's last row, without dropout. The context has T = 1."""
        network = nnx.merge(self._graph, params)
        return network.compute_states(network.encode_history(events)[-1:], events)[0]

    def get_policy_head(self, params: Params) -> SoftmaxHead:
        """Return the policy's head, which shares the item embeddings with the history encoder."""
        return SoftmaxHead(params["item_embedding"], params["item_bias"])

    def get_behaviour_head(self, params: Params) -> SoftmaxHead:
        """Return the head that estimates the logging policy."""
        return SoftmaxHead(params["behaviour_embedding"], params["behaviour_bias"])

    @cached_property
    def _graph(self) -> nnx.GraphDef:
        return nnx.graphdef(nnx.eval_shape(lambda: HistoryNetwork(self, nnx.Rngs(0))))


class HistoryNetwork(nnx.Module):
    """A gated moving average of the history, h_t = z_t·h_{t−1} + (1 − z_t)·c_t, followed by a residual MLP.

    Unlike a GRU's, the gate z and the candidate c depend only on the latest event. So every matrix multiplication
    covers the whole batch, and the loop over time is element-wise. The attribute names are stored in checkpoints.
    """

    def __init__(self, model: HistoryModel, rngs: nnx.Rngs) -> None:
        width = model.width

        def make_embedding(*shape: int, scale: float = EMBEDDING_SCALE) -> nnx.Param:
            return nnx.Param(scale * jax.random.normal(rngs.params(), shape))

        self.model = model
        self.item_embedding = make_embedding(model.items, width)
        self.item_bias = nnx.Param(jnp.zeros(model.items))
        self.reward_embedding = make_embedding(width, scale=0.3 * EMBEDDING_SCALE)
        # The gates start with time constants from about one event to about twenty.
        gate_bias = jnp.concatenate([jnp.linspace(-1, 3, width), jnp.zeros(width)])
        make_linear = partial(nnx.Linear, param_dtype=float, dot_general=_apply_kernel, rngs=rngs)
        self.gate_and_candidate = make_linear(width, 2 * width, bias_init=lambda *_: gate_bias)
        # A nonzero bias keeps an empty history away from the singularity of the normalization.
        self.read_out = make_linear(width, width, bias_init=nnx.initializers.normal(EMBEDDING_SCALE))
        self.widen = make_linear(width, 2 * width)
        self.narrow = make_linear(2 * width, width, use_bias=False)
        self.gain = nnx.Param(jnp.ones(width))
        if model.centres:
            self.number_embedding = make_embedding(len(model.centres), width, scale=len(model.centres) ** -0.5)
        if model.levels:
            self.level_embedding = make_embedding(model.levels, width, scale=1.0)
        if model.behaviour_head:
            self.behaviour_embedding = nnx.Param(jnp.zeros((model.items, width)))
            self.behaviour_bias = nnx.Param(jnp.zeros(model.items))

    def encode_history(self, events: Events, dropout_mask: Array | int = 1) -> Float[Array, "T N width"]:
        """Return the moving average h before each row."""
        has_history = ~events.is_first[..., None]
        # The logarithm puts stars and revenues on one scale.
        reward = jnp.sign(events.previous_reward) * jnp.log1p(jnp.abs(events.previous_reward))
        reward_embedding = reward[..., None] * self.reward_embedding[...][None, None]
        event = normalize_rms(self.item_embedding[...][events.previous_item] + reward_embedding)
        gate, candidate = jnp.split(self.gate_and_candidate(jnp.where(has_history, event, 0) * dropout_mask), 2, -1)
        gate = jax.nn.sigmoid(gate)

        def update_average(average: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            decay, increment = inputs
            average = decay * average + increment
            return average, average

        return lax.scan(update_average, jnp.zeros_like(gate[0]), (gate * has_history, (1 - gate) * candidate))[1]

    def compute_states(
        self,
        history: Float[Array, "T N width"],
        events: Events,
        hidden_mask: Array | int = 1,
        state_mask: Array | int = 1,
    ) -> Float[Array, "T N width"]:
        """Combine the encoded `history` with the context of `events`."""
        state = normalize_rms(self.read_out(history)) + self._embed_context(events)
        state += self.narrow(jax.nn.relu(self.widen(state * hidden_mask)))
        return normalize_rms(state) * self.gain[...][None, None] * state_mask

    def _embed_context(self, events: Events) -> Array | int:
        context: Array | int = 0
        if self.model.centres:
            mean, std = (jnp.array(values)[None, None] for values in (self.model.centres, self.model.spreads))
            standardized = jnp.where(jnp.isnan(events.numbers), 0, (events.numbers - mean) / std)
            context += jnp.arcsinh(standardized) @ self.number_embedding[...]  # arcsinh limits outliers
        if self.model.levels:
            is_known = events.categories[..., None] >= 0
            context += jnp.where(is_known, self.level_embedding[...][events.categories], 0).sum(-2)
        return context


def _apply_kernel(inputs: Array, kernel: Array, *dimension_numbers: object, **options: object) -> Array:
    return multiply_matrices(inputs.reshape(-1, inputs.shape[-1]), kernel).reshape(*inputs.shape[:-1], -1)


def normalize_rms(features: Array) -> Array:
    """Scale the last axis to a root mean square of 1."""
    return features * lax.rsqrt(jnp.mean(features * features, -1, keepdims=True) + NORM_EPSILON)
