"""The state of one training run, and the interface between a collector and the training step."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxpg.maths.counters import UInt64
from jaxpg.training.normalization import NormalizerState
from jaxpg.types import HiddenState, Metrics, Params, PRNGKey, PyTree

type Hyperparameters = Mapping[str, Array]
"""Scalars that replace a config's numbers. They may be traced, so one compiled program serves any values."""

# The metric sums share one vector, so the state has the same shape whatever metrics the updater returns.
METRIC_SLOT_COUNT = 32


class TrainState(NamedTuple):
    """Everything that changes during a run. It is a pytree."""

    learner: PyTree
    """The updater's state: the parameters and the optimizer's state."""
    collector: PyTree
    """The collector's state: for an environment, a `CollectorState`."""
    update_count: Array
    step_count: UInt64
    episode_count: UInt64
    diverged: Array
    """Set by `make_train`'s function and `fit` when an update was not finite, and therefore discarded."""
    metric_sums: Array
    """The metrics summed since `metric_sums_start`, of shape (METRIC_SLOT_COUNT,)."""
    metric_sums_start: UInt64
    key: PRNGKey
    """The run's root key. It never changes: each update folds its own index into it."""
    hyperparameters: Hyperparameters

    @property
    def params(self) -> Params:
        """The network's parameters."""
        return self.learner.params


class PolicyState(NamedTuple):
    """The part of a run's state that acting needs."""

    params: Params
    normalizer: NormalizerState

    @classmethod
    def from_train_state(cls, state: TrainState) -> "PolicyState":
        return cls(state.params, state.collector.normalizer)


class EnvCarry(NamedTuple):
    """The episodes in progress in N environments."""

    state: PyTree
    observation: PyTree
    hidden_state: HiddenState = None
    totals: Array | None = None
    """Each episode's return, length and discounted return so far, of shape (N, 3)."""


class CollectorState(NamedTuple):
    """What an on-policy collector carries from one batch to the next."""

    normalizer: NormalizerState
    env_carry: EnvCarry | None = None


class CollectionStatistics(NamedTuple):
    """What one batch contained."""

    step_count: ArrayLike
    episode_count: ArrayLike = 0
    episode_sums: Metrics | None = None
    """Sums over the episodes that ended, which are reported as means per episode."""
    overflowed: ArrayLike = False
    """Whether an episode was longer than its buffer, which makes the batch invalid."""


class Collector(NamedTuple):
    """A source of batches."""

    init: Callable[[PRNGKey, Params], PyTree]
    """`init(key, params)` returns the collector's state."""
    collect: Callable[[PyTree, Params, PRNGKey, Array, Array], tuple[PyTree, PyTree, CollectionStatistics]]
    """`collect(state, params, key, update_index, progress)` returns the next state, a batch and its statistics."""
