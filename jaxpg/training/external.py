"""A collector for experience that the caller gathered, which puts it through the one training step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpg.maths.distributions import Gaussian
from jaxpg.networks.model import Model
from jaxpg.training.batches import prepare_episodes, prepare_rollout
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import CollectionStatistics, Collector, CollectorState, EnvCarry
from jaxpg.types import Params, PRNGKey, Scalar
from jaxpg.updaters.protocol import Episodes, Rollout

# Farther than this many standard deviations from the mean, float32 cannot sample a normal's tail.
MAX_TAIL_DISTANCE = 4.5


class ActionIntervals(NamedTuple):
    """Which samples of a Gaussian policy an action may stand for. Each is in the policy's units, of shape (size,)."""

    low: np.ndarray
    high: np.ndarray
    rounding: np.ndarray
    """Half the distance between neighbouring actions of an integer Box, and 0 for a real one."""


def make_external_collector(
    model: Model,
    normalizer: NormalizerState,
    gamma: Scalar,
    intervals: ActionIntervals | None,
    experience: Rollout | Episodes | None = None,
    totals: Array | None = None,
) -> Collector:
    """Return a collector whose next batch is `experience`.

    Args:
        model: The network.
        normalizer: The initial statistics.
        gamma: The discount factor.
        intervals: For a Box action space.
        experience: Raw features and rewards. It is None when only the initial state is needed.
        totals: For a rollout: each episode's totals before it, of shape (N, 3).
    """

    def collect(
        state: CollectorState, params: Params, key: PRNGKey, update_index: Array, progress: Array
    ) -> tuple[CollectorState, Rollout | Episodes, CollectionStatistics]:
        batch: Rollout | Episodes
        if isinstance(experience, Rollout):
            assert totals is not None
            batch, updated, next_totals, statistics = prepare_rollout(experience, state.normalizer, totals, gamma)
            hidden_state, done = batch.memory, batch.terminated | batch.truncated
        else:
            assert experience is not None
            batch, updated, statistics = prepare_episodes(experience, state.normalizer, gamma)
            hidden_state, done = model.initial_hidden_state(params, len(batch.length)), batch.last
            next_totals = None
        output = model.unroll(params, batch.observation, hidden_state, done)  # compiled only where it is used
        if intervals:
            assert isinstance(output.distribution, Gaussian)
            batch = _restore_unclipped_actions(batch, output.distribution, intervals, key)
        last_hidden_state = jax.tree.map(lambda x: x[-1], output.hidden_state)
        carry = EnvCarry(None, None, model.reset_hidden_state(params, last_hidden_state, done[-1]), next_totals)
        next_state = CollectorState(updated, carry if isinstance(batch, Rollout) else None)
        return next_state, batch._replace(progress=progress), statistics

    return Collector(lambda key, params: CollectorState(normalizer), collect)


def _restore_unclipped_actions(
    batch: Rollout | Episodes, distribution: Gaussian, intervals: ActionIntervals, key: PRNGKey
) -> Rollout | Episodes:
    """Replace each clipped or rounded action by a sample of the policy, given that it decodes to that action.

    The updater scores the sample before clipping, which the caller does not have. Scoring the bound instead would
    bias the gradient, whereas the conditional sample has the distribution of the lost one.
    """
    action, std = batch.action, jnp.exp(distribution.log_std)
    low, high, rounding = (jnp.broadcast_to(x, action.shape) for x in intervals)
    is_at_low, is_at_high = (jnp.isclose(action, bound, rtol=1e-6, atol=0) for bound in (low, high))
    lower = (jnp.where(is_at_low, -jnp.inf, action - rounding) - distribution.mean) / std
    upper = (jnp.where(is_at_high, jnp.inf, action + rounding) - distribution.mean) / std
    is_lost = (lower < upper) & (lower < MAX_TAIL_DISTANCE) & (upper > -MAX_TAIL_DISTANCE)
    lower, upper = (jnp.clip(x, -MAX_TAIL_DISTANCE - 0.5, MAX_TAIL_DISTANCE + 0.5) for x in (lower, upper))
    sample = distribution.sample(jax.random.truncated_normal(key, lower, upper, action.shape, action.dtype))
    restored = batch._replace(action=jnp.where(is_lost, sample, action))
    if isinstance(restored, Rollout) and restored.log_prob is not None:
        change = distribution.log_prob(restored.action) - distribution.log_prob(action)
        return restored._replace(log_prob=restored.log_prob + change)
    return restored
