"""Acting in an environment: one policy step, and whole episodes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpg.envs.protocol import Environment, TimeStep
from jaxpg.maths.distributions import Distribution
from jaxpg.maths.loops import match_carry_types, max_across_vmap, tree_index, tree_update_index, tree_where
from jaxpg.networks.model import Model, Observation
from jaxpg.training.batches import BUFFER_BLOCK_LENGTH
from jaxpg.training.state import EnvCarry, PolicyState
from jaxpg.types import HiddenState, PRNGKey, PyTree

# Episodes run in blocks of this many steps, whose random numbers are drawn together.
NOISE_BLOCK_LENGTH = 16


class Actor(NamedTuple):
    """A network that acts in `env_count` copies of an environment."""

    env: Environment
    model: Model
    env_count: int
    shard_by_env: Callable[[PyTree, int], PyTree] = lambda tree, axis: tree
    """`shard_by_env(tree, axis)` marks the axis of environments, along which devices may divide the arrays."""


class Transition(NamedTuple):
    """One step of N environments, or T of them along a leading axis."""

    observation: Observation
    action: Array
    reward: Array


class EpisodeResults(NamedTuple):
    """One episode in each of N environments."""

    length: Array
    episode_return: Array
    terminated: Array
    last_observation: Observation
    transitions: Transition | None
    """If they were recorded: the steps, padded with zeros."""


class _EpisodeCarry(NamedTuple):
    time: Array
    running: Array
    env_carry: EnvCarry
    results: EpisodeResults


def apply_policy(
    model: Model, policy: PolicyState, observation: Observation, hidden_state: HiddenState
) -> tuple[Distribution, HiddenState]:
    """Return the action distribution for a batch of raw features, and the next hidden state.

    Features that only the critic sees may be absent.
    """
    critic_only_size = model.sizes.critic_observation - model.sizes.observation
    if critic_only_size and observation.critic_only is None:
        observation = observation._replace(critic_only=jnp.zeros((*observation.actor.shape[:-1], critic_only_size)))
    normalized = policy.normalizer.normalize_observation(observation)
    output = model.apply(policy.params, normalized, hidden_state)
    return output.distribution, output.hidden_state


def choose_action(
    model: Model, policy: PolicyState, observation: Observation, hidden_state: HiddenState, key: PRNGKey | None
) -> tuple[Array, HiddenState]:
    """Sample actions for N observations, or take the mode if `key` is None. Also returns the next hidden state."""
    batch_shape = observation.actor.shape[:-1]
    distribution, hidden_state = apply_policy(model, policy, observation, hidden_state)
    action = distribution.mode() if key is None else distribution.sample(model.sample_noise(key, batch_shape))
    return action, hidden_state


def run_episodes(
    actor: Actor,
    policy: PolicyState,
    key: PRNGKey,
    greedy: ArrayLike = False,
    buffer_length: int = 0,
    env_carry: EnvCarry | None = None,
) -> tuple[EpisodeResults, Array, EnvCarry]:
    """Run one episode in each environment, at a cost that follows the longest.

    Args:
        actor: The environments and the network.
        policy: The parameters and the normalizer.
        key: The source of the resets, the actions and the environments' steps.
        greedy: Whether to take the mode of each action distribution. It may be traced.
        buffer_length: If positive, the transitions are recorded, and episodes stop after this many steps.
        env_carry: Environments at the start of an episode, to use in place of a reset. They then reset themselves.

    Returns:
        The episodes; which of them the buffer stopped, of shape (N,); and the environments afterwards.
    """
    env, model, env_count = actor.env, actor.model, actor.env_count
    reset_key, key = jax.random.split(key)
    auto_resets = env_carry is not None
    env_carry = actor.shard_by_env(env_carry or EnvCarry(*env.reset(reset_key, env_count)), 0)
    env_carry = env_carry._replace(hidden_state=model.initial_hidden_state(policy.params, env_count))
    step_limit = min(env.time_limit, buffer_length or env.time_limit)

    def sample_block_noise(time: Array) -> tuple[Array, PRNGKey]:
        action_key, env_key = jax.random.split(jax.random.fold_in(key, time))
        action_noise = actor.shard_by_env(model.sample_noise(action_key, (NOISE_BLOCK_LENGTH, env_count)), 1)
        return jnp.where(greedy, 0, action_noise), jax.random.split(env_key, NOISE_BLOCK_LENGTH)

    def step_env(carry: _EpisodeCarry, action: Array, env_key: PRNGKey) -> tuple[PyTree, Observation, TimeStep]:
        before = carry.env_carry
        if auto_resets:
            noise = jax.tree.map(lambda x: x[0], env.sample_noise(env_key, 1, env_count))
            state, observation, time_step = env.step_and_reset(before.state, action, noise)
            state = tree_where(carry.running, state, before.state)
        else:
            state, time_step = env.step(before.state, action, env_key)
            observation = time_step.observation
        return state, tree_where(carry.running, observation, before.observation), time_step

    def run_step(carry: _EpisodeCarry, block_noise: tuple[Array, PRNGKey]) -> _EpisodeCarry:
        running, results, observation = carry.running, carry.results, carry.env_carry.observation
        action_noise, env_key = tree_index(block_noise, carry.time % NOISE_BLOCK_LENGTH)
        distribution, hidden_state = apply_policy(model, policy, observation, carry.env_carry.hidden_state)
        action = distribution.sample(action_noise)
        state, next_observation, time_step = step_env(carry, action, env_key)
        transition = Transition(observation, action, time_step.reward)
        transition = tree_where(running, transition, jax.tree.map(jnp.zeros_like, transition))
        results = EpisodeResults(
            length=results.length + running,
            episode_return=results.episode_return + transition.reward,
            terminated=results.terminated | (running & time_step.terminated),
            last_observation=tree_where(running, time_step.observation, results.last_observation),
            transitions=tree_update_index(results.transitions, carry.time, transition) if buffer_length else None,
        )
        running = running & ~time_step.terminated & ~time_step.truncated
        return _EpisodeCarry(carry.time + 1, running, EnvCarry(state, next_observation, hidden_state), results)

    def is_running(carry: _EpisodeCarry, end_time: ArrayLike = step_limit) -> Array:
        return (carry.time < end_time) & max_across_vmap(carry.running)

    def run_block(carry: _EpisodeCarry) -> _EpisodeCarry:
        block_noise, end_time = sample_block_noise(carry.time), jnp.minimum(carry.time + NOISE_BLOCK_LENGTH, step_limit)
        return lax.while_loop(lambda x: is_running(x, end_time), lambda x: run_step(x, block_noise), carry)

    buffers = _allocate_buffers(actor, policy, env_carry, step_limit) if buffer_length else None
    no_steps, no_reward, not_ended = jnp.zeros(env_count, jnp.int32), jnp.zeros(env_count), jnp.zeros(env_count, bool)
    results = EpisodeResults(no_steps, no_reward, not_ended, env_carry.observation, buffers)
    episodes = match_carry_types((~not_ended, env_carry, results), (policy, key))
    carry = lax.while_loop(is_running, run_block, _EpisodeCarry(jnp.int32(0), *episodes))
    overflowed = carry.running & (step_limit < env.time_limit)
    return carry.results, overflowed, carry.env_carry._replace(hidden_state=None)


def _allocate_buffers(actor: Actor, policy: PolicyState, env_carry: EnvCarry, step_count: int) -> Transition:
    action = jax.eval_shape(
        lambda: apply_policy(actor.model, policy, env_carry.observation, env_carry.hidden_state)[0].mode()
    )
    row_count = math.ceil(step_count / BUFFER_BLOCK_LENGTH) * BUFFER_BLOCK_LENGTH
    row = Transition(env_carry.observation, action, jnp.zeros(actor.env_count))
    return actor.shard_by_env(jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape), x.dtype), row), 1)
