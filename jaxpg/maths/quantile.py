"""UAAS's online estimate q of the 1−α quantile of a stream of non-negative scores. For each score s:

    f = [q ≤ s]
    j ← j + 1
    q ← q + η·σ·(f − α)        η = max(j^(−1/2−ε), 0.005)

σ is q, except for the first 1/α scores and while q is 0, when it is max(q, s).

With σ = 1 this is the recursion of Angelopoulos, Barber and Bates, "Online conformal prediction with decaying step
sizes" (2024). With σ = q the scores enter only through the flags, so neither their scale nor their tail matters. And
since log q changes by about η(f − α), the fraction flagged among any n scores differs from α by about
(the change in log q)/(η·n), however they are correlated.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpg.maths.counters import KahanSum, UInt64
from jaxpg.maths.loops import match_carry_types, max_across_vmap, run_bounded_loop, tree_index, tree_update_index
from jaxpg.types import Scalar

# The quantile drifts for as long as the critic learns, so the step size has a floor.
MIN_STEP_SIZE = 0.005


class QuantileTracker(NamedTuple):
    """The state of the recursion.

    Attributes:
        threshold: q.
        counter: j, one more than the number of scores observed.
    """

    threshold: KahanSum
    counter: UInt64

    @classmethod
    def create(cls) -> "QuantileTracker":
        """Returns the initial state, q = 0 and j = 1."""
        return cls(KahanSum.from_value(jnp.zeros(())), UInt64.from_int(1))

    def observe_score(self, score: Array, alpha: Scalar, epsilon: Scalar) -> tuple["QuantileTracker", Array]:
        """Takes one step of the recursion.

        Args:
            score: s, a scalar.
            alpha: α, the fraction of scores to flag.
            epsilon: ε, which speeds up the decay of the step size.

        Returns:
            The new tracker, and the flag f.
        """
        counter = self.counter.add(1)
        step_input = _prepare_step_input(score, counter.to_float(score.dtype), alpha, epsilon)
        threshold, flag = _update_threshold(self.threshold, step_input, alpha)
        return QuantileTracker(threshold, counter), flag


def flag_episodes(
    tracker: QuantileTracker, scores: Array, score_counts: Array, alpha: Scalar, epsilon: Scalar
) -> tuple[QuantileTracker, Array]:
    """Observes the scores of N padded episodes, one episode after another and each in time order.

    Args:
        tracker: The state before the first score.
        scores: Shape (T, N). Values in the padding are ignored.
        score_counts: The number of scores in each episode, shape (N,).
        alpha: α, the fraction of scores to flag.
        epsilon: ε, which speeds up the decay of the step size.

    Returns:
        The new tracker, and the flags of shape (T, N), which are False in the padding.
    """
    step_count = len(scores)
    time = jnp.arange(step_count)[None]
    valid = time < score_counts[:, None]
    episode_offsets = (jnp.cumsum(score_counts) - score_counts)[:, None]
    counters = tracker.counter.to_float(scores.dtype) + (episode_offsets + time + 1).astype(scores.dtype)
    # The powers are computed outside the sequential loop. A step size of 0 makes the padding a no-op.
    step_inputs = _prepare_step_input(scores.T, counters, alpha, epsilon)
    step_inputs = _StepInput._make(jnp.where(valid, field, 0) for field in step_inputs)

    def observe_episode(threshold: KahanSum, episode: tuple[_StepInput, Array]) -> tuple[KahanSum, Array]:
        episode_inputs, score_count = episode

        def observe_step(index: Array, carry: tuple[KahanSum, Array]) -> tuple[KahanSum, Array]:
            threshold, flags = carry
            threshold, flag = _update_threshold(threshold, tree_index(episode_inputs, index), alpha)
            return threshold, tree_update_index(flags, index, flag)

        initial_carry = (threshold, jnp.zeros(step_count, bool))
        return run_bounded_loop(observe_step, initial_carry, max_across_vmap(score_count), step_count)

    threshold = match_carry_types(tracker.threshold, step_inputs)
    threshold, flags = lax.scan(observe_episode, threshold, (step_inputs, score_counts))
    return QuantileTracker(threshold, tracker.counter.add(score_counts.sum())), (flags & valid).T


class _StepInput(NamedTuple):
    """The terms of one step that do not depend on the threshold."""

    score: Array
    step_size: Array
    min_scale: Array


def _prepare_step_input(score: Array, counter: Array, alpha: Scalar, epsilon: Scalar) -> _StepInput:
    step_size = jnp.maximum(counter ** (-0.5 - epsilon), MIN_STEP_SIZE)
    # The maximum of the first 1/α scores (rounded) lies near the quantile, so these set the threshold's magnitude.
    is_warmup = (counter - 1.5) * alpha < 1
    return _StepInput(score, step_size, jnp.where(is_warmup, score, 0))


def _update_threshold(threshold: KahanSum, step_input: _StepInput, alpha: Scalar) -> tuple[KahanSum, Array]:
    flag = threshold.value <= step_input.score
    scale = jnp.where(threshold.value > 0, jnp.maximum(threshold.value, step_input.min_scale), step_input.score)
    return threshold.add(step_input.step_size * scale * (flag - alpha)), flag
