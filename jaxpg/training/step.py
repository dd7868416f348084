"""The one training step: collect a batch, then update the parameters with it."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpg.errors import UserError
from jaxpg.maths.counters import UInt64
from jaxpg.maths.loops import match_carry_types
from jaxpg.training.state import METRIC_SLOT_COUNT, CollectionStatistics, Collector, Hyperparameters, TrainState
from jaxpg.types import Metrics, Params, PRNGKey, PyTree
from jaxpg.updaters.protocol import Updater

RESERVED_METRIC_NAMES = frozenset(
    {"run", "seed", "stage", "step", "episodes", "updates", "diverged"}
    | {"return", "length", "eval_return", "sampled_return"}
)
# The other slots hold the counts of updates and episodes, and the sums of returns and lengths.
MAX_UPDATER_METRICS = METRIC_SLOT_COUNT - 4


class KeyPurpose(enum.IntEnum):
    """What is folded into a run's root key to give each use its own random numbers."""

    PARAMS = 0
    COLLECTOR = 1
    TRAINING = 2
    EVALUATION = 3
    ACTING = 4


class Components(NamedTuple):
    """What distinguishes one algorithm from another."""

    init_params: Callable[[PRNGKey], Params]
    collector: Collector
    updater: Updater


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """A collector and an updater, joined into pure functions of a `TrainState`."""

    make_components: Callable[[Hyperparameters], Components]
    """Called while tracing, with the state's hyperparameters."""
    budget_unit: str
    """What the training budget counts: "steps" or "episodes"."""
    precision: str = "default"
    """The precision of matrix multiplications; "default" leaves JAX's own setting in force."""

    def init_state(self, key: PRNGKey, hyperparameters: Hyperparameters | None = None) -> TrainState:
        """Return the state of a new run with this root key."""
        hyperparameters = dict(hyperparameters or {})
        components = self.make_components(hyperparameters)
        params = components.init_params(jax.random.fold_in(key, KeyPurpose.PARAMS))
        zero = UInt64.from_int(0)
        state = TrainState(
            learner=components.updater.init(params),
            collector=components.collector.init(jax.random.fold_in(key, KeyPurpose.COLLECTOR), params),
            update_count=jnp.uint32(0),
            step_count=zero,
            episode_count=zero,
            diverged=jnp.array(False),
            metric_sums=jnp.zeros(METRIC_SLOT_COUNT),
            metric_sums_start=zero,
            key=key,
            hyperparameters=hyperparameters,
        )
        # A weak type would change in the first update and cause a second compilation.
        return match_carry_types(jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state), ())

    def get_position(self, state: TrainState) -> UInt64:
        """Return how much of the budget the run has used."""
        return state.episode_count if self.budget_unit == "episodes" else state.step_count

    def collect_batch(self, state: TrainState, budget: ArrayLike) -> tuple[PyTree, PyTree, CollectionStatistics]:
        """Return the collector's next state, the batch of the next update, and that batch's statistics."""
        collector = self.make_components(state.hyperparameters).collector
        collector_key, _ = _split_update_key(state)
        progress = jnp.minimum(self.get_position(state).to_float() / budget, 1)
        return collector.collect(state.collector, state.params, collector_key, state.update_count, progress)

    def collect_and_update(
        self, state: TrainState, budget: ArrayLike
    ) -> tuple[TrainState, Metrics, CollectionStatistics]:
        """Run one training iteration.

        Args:
            state: The run before the iteration.
            budget: The steps or episodes over which schedules run.

        Returns:
            The next state, the updater's metrics, and the batch's statistics.
        """
        updater = self.make_components(state.hyperparameters).updater
        _, updater_key = _split_update_key(state)
        with use_matmul_precision(self.precision):
            collector_state, batch, statistics = self.collect_batch(state, budget)
            learner_state, metrics = updater.update(state.learner, batch, updater.draw(updater_key, batch))
        _check_metrics(metrics)
        next_state = state._replace(
            learner=learner_state,
            collector=collector_state,
            update_count=state.update_count + 1,
            step_count=state.step_count.add(statistics.step_count),
            episode_count=state.episode_count.add(statistics.episode_count),
        )
        return next_state, metrics, statistics


def use_matmul_precision(precision: str) -> contextlib.AbstractContextManager[object]:
    """Apply the setting `precision` within a block. "default" leaves the caller's JAX setting in force."""
    return contextlib.nullcontext() if precision == "default" else jax.default_matmul_precision(precision)


def compute_episode_means(episode_sums: Metrics, episode_count: ArrayLike) -> Metrics:
    """Divide each sum by `episode_count`. The mean over no episodes is NaN."""
    return {name: total / episode_count for name, total in episode_sums.items()}


def _split_update_key(state: TrainState) -> Array:
    """The keys depend on the root key and the update's index alone, which exact resume and sharding rely on."""
    training_key = jax.random.fold_in(state.key, KeyPurpose.TRAINING)
    return jax.random.split(jax.random.fold_in(training_key, state.update_count))


def _check_metrics(metrics: Metrics) -> None:
    if len(metrics) > MAX_UPDATER_METRICS:
        raise UserError(f"The updater returned {len(metrics)} metrics; the limit is {MAX_UPDATER_METRICS}.")
    for name, value in metrics.items():
        if not isinstance(name, str) or not name or name in RESERVED_METRIC_NAMES:
            raise UserError(
                f"The updater returned a metric named {name!r}. Use a non-empty string other than the built-in"
                f" columns: {', '.join(sorted(RESERVED_METRIC_NAMES))}."
            )
        if jnp.ndim(value):
            raise UserError(f"The updater's metric {name!r} has shape {jnp.shape(value)}. Metrics must be scalars.")
