"""On-policy collectors: rollouts of a fixed length, and whole episodes."""

import jax
from jax import Array, lax

from jaxpg.maths.loops import match_carry_types
from jaxpg.training.acting import Actor, apply_policy, run_episodes
from jaxpg.training.batches import init_episode_totals, prepare_episodes, prepare_rollout
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import CollectionStatistics, Collector, CollectorState, EnvCarry, PolicyState
from jaxpg.types import Params, PRNGKey, PyTree, Scalar
from jaxpg.updaters.protocol import Episodes, Rollout


def make_rollout_collector(actor: Actor, step_count: int, normalizer: NormalizerState, gamma: Scalar) -> Collector:
    """Collect `step_count` steps from environments that reset themselves.

    The sequential loop holds only the actor network and the environment's step. Random numbers are drawn before
    it, and values and statistics are computed after it.
    """
    env, model, env_count = actor.env, actor.model, actor.env_count

    def init(key: PRNGKey, params: Params) -> CollectorState:
        env_state, observation = env.reset(key, env_count)
        hidden_state = model.initial_hidden_state(params, env_count)
        return CollectorState(
            normalizer, EnvCarry(env_state, observation, hidden_state, init_episode_totals(env_count))
        )

    def collect_rollout(
        state: CollectorState, params: Params, key: PRNGKey, update_index: Array, progress: Array
    ) -> tuple[CollectorState, Rollout, CollectionStatistics]:
        policy = PolicyState(params, state.normalizer)

        def step_env(carry: EnvCarry, noise: tuple[Array, PyTree]) -> tuple[EnvCarry, PyTree]:
            action_noise, env_noise = noise
            distribution, hidden_state = apply_policy(model, policy, carry.observation, carry.hidden_state)
            action = distribution.sample(action_noise)
            env_state, observation, time_step = env.step_and_reset(carry.state, action, env_noise)
            hidden_state = model.reset_hidden_state(params, hidden_state, time_step.terminated | time_step.truncated)
            return EnvCarry(env_state, observation, hidden_state), (carry.observation, distribution, action, time_step)

        start = actor.shard_by_env(state.env_carry, 0)
        action_key, env_key = jax.random.split(key)
        action_noise = model.sample_noise(action_key, (step_count, env_count))
        noise = actor.shard_by_env((action_noise, env.sample_noise(env_key, step_count, env_count)), 1)
        carry = match_carry_types(start._replace(totals=None), (policy, noise))
        end, (observation, distribution, action, time_step) = lax.scan(step_env, carry, noise)
        rollout = Rollout(
            observation=observation,
            action=action,
            reward=time_step.reward,
            terminated=time_step.terminated,
            truncated=time_step.truncated,
            next_observation=time_step.observation,
            progress=progress,
            memory=start.hidden_state,
            log_prob=distribution.log_prob(action),
        )
        batch, updated_normalizer, totals, statistics = prepare_rollout(rollout, state.normalizer, start.totals, gamma)
        return CollectorState(updated_normalizer, end._replace(totals=totals)), batch, statistics

    return Collector(init, collect_rollout)


def make_episode_collector(actor: Actor, buffer_length: int, normalizer: NormalizerState, gamma: Scalar) -> Collector:
    """Collect one whole episode from each environment, so that short episodes are not over-represented.

    Environments are reset for each batch, unless their state persists across episodes.
    """

    def init(key: PRNGKey, params: Params) -> CollectorState:
        env_carry = EnvCarry(*actor.env.reset(key, actor.env_count)) if actor.env.keeps_state else None
        return CollectorState(normalizer, env_carry)

    def collect_episodes(
        state: CollectorState, params: Params, key: PRNGKey, update_index: Array, progress: Array
    ) -> tuple[CollectorState, Episodes, CollectionStatistics]:
        policy = PolicyState(params, state.normalizer)
        results, overflowed, env_carry = run_episodes(actor, policy, key, False, buffer_length, state.env_carry)
        assert results.transitions is not None
        episodes = Episodes(
            observation=results.transitions.observation,
            action=results.transitions.action,
            reward=results.transitions.reward,
            length=results.length,
            terminated=results.terminated,
            last_observation=results.last_observation,
            progress=progress,
        )
        batch, updated_normalizer, statistics = prepare_episodes(episodes, state.normalizer, gamma)
        next_state = CollectorState(updated_normalizer, env_carry if actor.env.keeps_state else None)
        return next_state, batch, statistics._replace(overflowed=overflowed.any())

    return Collector(init, collect_episodes)
