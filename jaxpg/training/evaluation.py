"""The one evaluation path: whole fresh episodes with raw rewards."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpg.errors import UserError
from jaxpg.training.acting import Actor, run_episodes
from jaxpg.training.agent import Agent
from jaxpg.training.explicit_sharding import call_with_auto_axes
from jaxpg.training.state import PolicyState, TrainState
from jaxpg.training.step import use_matmul_precision
from jaxpg.types import PRNGKey


class EpisodeScores(NamedTuple):
    """One entry for each episode."""

    episode_return: Array
    length: Array
    was_cut: Array
    """Whether jaxpg ended the episode, in an environment that has no time limit of its own."""


def score_episodes(actor: Actor, policy: PolicyState, key: PRNGKey, greedy: ArrayLike) -> EpisodeScores:
    """Run one fresh episode in each of the actor's environments. `greedy` may be traced."""
    results, _, _ = run_episodes(actor, policy, key, greedy)
    reached_limit = (results.length >= actor.env.time_limit) & ~results.terminated
    was_cut = jnp.zeros_like(reached_limit) if actor.env.has_time_limit else reached_limit
    return EpisodeScores(results.episode_return, results.length, was_cut)


def evaluate_policy(agent: Agent, state: TrainState, key: PRNGKey, episode_count: int, greedy: bool = True) -> Array:
    """Run fresh episodes with a state's policy. A pure function, for use under `jit` and `vmap`.

    Args:
        agent: The agent that `state` belongs to.
        state: The run whose parameters, normalizer and environment parameters are used.
        key: The source of the episodes' random numbers.
        episode_count: The number of episodes, which run side by side. It cannot be traced.
        greedy: Take the mode of each action distribution; otherwise sample from it, as training does.

    Returns:
        The undiscounted raw return of each episode, of shape (episode_count,).
    """
    if not isinstance(episode_count, int | np.integer) or episode_count < 1:
        raise UserError(f"episode_count must be an integer of at least 1, not {episode_count!r}.")

    def compute_returns(state: TrainState, key: PRNGKey) -> Array:
        actor = Actor(agent.get_env(state.hyperparameters), agent.model, int(episode_count))
        with use_matmul_precision(agent.config.precision):
            return score_episodes(actor, PolicyState.from_train_state(state), key, greedy).episode_return

    return call_with_auto_axes(compute_returns, state, key)
