"""The compiled training loop: many iterations in one call, with their metrics summed and divergence contained."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpg.maths.counters import UInt64
from jaxpg.maths.loops import match_carry_types, max_across_vmap, tree_where
from jaxpg.training.state import METRIC_SLOT_COUNT, CollectorState, TrainState
from jaxpg.training.step import Algorithm
from jaxpg.types import Metrics, PyTree


class ChunkLimits(NamedTuple):
    """How far one call of `train_chunk` goes. Positions are in the budget's unit."""

    logged_position: UInt64
    """Where the last row of metrics ended. Sums that began earlier are reset."""
    target_position: UInt64
    budget: ArrayLike
    max_update_count: ArrayLike


class ChunkMetrics(NamedTuple):
    """A run's counters after a chunk, and its metrics summed since `logged_position`."""

    update_count: Array
    step_count: UInt64
    episode_count: UInt64
    diverged: Array
    update_sums: Metrics
    episode_sums: Metrics
    summed_update_count: Array
    summed_episode_count: Array
    overflowed: Array
    """Whether an episode was longer than its buffer. The chunk's results are then invalid."""


class _LoopCarry(NamedTuple):
    iteration: Array
    overflowed: Array
    state: TrainState


def train_chunk(algorithm: Algorithm, state: TrainState, limits: ChunkLimits) -> tuple[TrainState, ChunkMetrics]:
    """Train until the run reaches `limits.target_position`, or for `limits.max_update_count` iterations.

    An update that is not finite is discarded, and the run is marked as diverged. Under `vmap` all runs loop
    together, and one that has reached the target or diverged is left unchanged.
    """
    # Checkpoints store the sums by position, in the order in which the updater returns its metrics.
    update_metric_names: list[str] = []
    episode_metric_names: list[str] = []

    def is_active(state: TrainState) -> Array:
        return ~state.diverged & algorithm.get_position(state).is_less_than(limits.target_position)

    def should_continue(carry: _LoopCarry) -> Array:
        is_allowed = carry.iteration < limits.max_update_count
        return is_allowed & max_across_vmap(is_active(carry.state) & ~carry.overflowed)

    def run_iteration(carry: _LoopCarry) -> _LoopCarry:
        state = carry.state
        updated, metrics, statistics = algorithm.collect_and_update(state, limits.budget)
        episode_sums = statistics.episode_sums or {}
        update_metric_names[:], episode_metric_names[:] = metrics, episode_sums
        increments = _pack_metrics([1, statistics.episode_count, *metrics.values(), *episode_sums.values()])
        updated = updated._replace(metric_sums=state.metric_sums + increments)
        normalizer = updated.collector.normalizer if isinstance(updated.collector, CollectorState) else None
        active, finite = is_active(state), is_tree_finite((updated.params, normalizer, increments))
        state = tree_where(active & finite, updated, state._replace(diverged=state.diverged | active))
        return _LoopCarry(carry.iteration + 1, carry.overflowed | statistics.overflowed, state)

    sums_are_logged = state.metric_sums_start.is_less_than(limits.logged_position)
    state = state._replace(
        metric_sums=jnp.where(sums_are_logged, 0, state.metric_sums), metric_sums_start=limits.logged_position
    )
    initial_carry = _LoopCarry(jnp.int32(0), *match_carry_types((jnp.array(False), state), ()))
    carry = lax.while_loop(should_continue, run_iteration, initial_carry)
    state, sums = carry.state, iter(carry.state.metric_sums)
    return state, ChunkMetrics(
        update_count=state.update_count,
        step_count=state.step_count,
        episode_count=state.episode_count,
        diverged=state.diverged,
        summed_update_count=next(sums),
        summed_episode_count=next(sums),
        update_sums={name: next(sums) for name in update_metric_names},
        episode_sums={name: next(sums) for name in episode_metric_names},
        overflowed=carry.overflowed,
    )


def is_tree_finite(tree: PyTree) -> Array:
    """Return whether every entry of every leaf is finite."""
    return jnp.isfinite(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)], dtype=float)).all()


def _pack_metrics(values: list[ArrayLike]) -> Array:
    return jnp.pad(jnp.stack([jnp.asarray(value, float) for value in values]), (0, METRIC_SLOT_COUNT - len(values)))
