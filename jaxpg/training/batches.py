"""From raw experience to an updater's batch: normalization and episode statistics."""

import jax.numpy as jnp
from jax import Array

from jaxpg.maths.loops import scan_blocks, tree_where
from jaxpg.maths.returns import discounted_sums
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import CollectionStatistics
from jaxpg.types import Scalar
from jaxpg.updaters.protocol import Episodes, Rollout

# Episode buffers are a multiple of this many steps, so that they hold whole blocks of every updater.
BUFFER_BLOCK_LENGTH = 64
_RETURN, _LENGTH, _DISCOUNTED_RETURN = range(3)


def init_episode_totals(env_count: int) -> Array:
    """Return the totals of episodes that have not started, of shape (env_count, 3)."""
    return jnp.zeros((env_count, 3))


def prepare_rollout(
    rollout: Rollout, normalizer: NormalizerState, totals: Array, gamma: Scalar
) -> tuple[Rollout, NormalizerState, Array, CollectionStatistics]:
    """Normalize a rollout and account for its episodes.

    Args:
        rollout: Raw observations and rewards of T steps in N environments.
        normalizer: The statistics from before the rollout.
        totals: Each episode's return, length and discounted return before the rollout, of shape (N, 3).
        gamma: The discount factor.

    Returns:
        The normalized rollout, the updated statistics, the totals after the rollout, and what the rollout contained.
    """
    done = rollout.terminated | rollout.truncated
    running_totals = _accumulate_totals(totals, rollout.reward, done, gamma)
    updated = normalizer.update_statistics(rollout.observation, running_totals[..., _DISCOUNTED_RETURN])
    batch = rollout._replace(
        observation=normalizer.normalize_observation(rollout.observation),
        next_observation=normalizer.normalize_observation(rollout.next_observation),
        reward=updated.scale_reward(rollout.reward),
    )
    finished_totals = tree_where(done, running_totals, 0.0).sum((0, 1))
    episode_sums = {"return": finished_totals[_RETURN], "length": finished_totals[_LENGTH]}
    next_totals = tree_where(done[-1], 0.0, running_totals[-1])
    return batch, updated, next_totals, CollectionStatistics(done.size, done.sum(), episode_sums)


def _accumulate_totals(totals: Array, reward: Array, done: Array, gamma: Scalar) -> Array:
    """Return each episode's return, length and discounted return up to every step, of shape (T, N, 3)."""
    decay = jnp.stack([1.0, 1.0, gamma])[None]
    terms = jnp.stack([reward, jnp.ones_like(reward), reward], -1).at[0].add(decay * totals)
    carry_factors = ~jnp.roll(done, 1, 0)[..., None] * decay[None]
    return discounted_sums(terms[::-1], carry_factors[::-1])[::-1]


def prepare_episodes(
    episodes: Episodes, normalizer: NormalizerState, gamma: Scalar
) -> tuple[Episodes, NormalizerState, CollectionStatistics]:
    """Normalize whole episodes.

    Args:
        episodes: Raw observations and rewards of N episodes, padded with zeros to T steps.
        normalizer: The statistics from before the episodes.
        gamma: The discount factor.

    Returns:
        The normalized episodes, the updated statistics, and what the episodes contained. An entry of length 0 is
        padding, and is not counted as an episode.
    """
    updated = normalizer
    if any(normalizer):
        samples = (episodes.observation, discounted_sums(episodes.reward, gamma, episodes.length), episodes.valid)
        updated, _ = scan_blocks(
            lambda state, block: (state.update_statistics(*block), None),
            normalizer,
            samples,
            episodes.length,
            BUFFER_BLOCK_LENGTH,
        )
    batch = episodes._replace(
        observation=normalizer.normalize_observation(episodes.observation),
        last_observation=normalizer.normalize_observation(episodes.last_observation),
        reward=updated.scale_reward(episodes.reward),
    )
    step_count = episodes.length.sum()
    episode_sums = {"return": episodes.reward.sum(), "length": step_count}
    return batch, updated, CollectionStatistics(step_count, (episodes.length > 0).sum(), episode_sums)
