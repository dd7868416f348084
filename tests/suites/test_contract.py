"""The contract of every adapter, checked against a replay of the collected actions in the suite's own environment."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import gymnasium
import gymnax
import jax
import jumanji
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from brax import envs as brax_envs

from jaxpg import Config
from jaxpg.config.presets import resolve_config
from jaxpg.envs.compiled.environment import CompiledEnvironment
from jaxpg.training.agent import assemble_agent
from jaxpg.training.factories import make_config_environment
from tests.envs.legacy import AutoResetWalk, WalkParams
from tests.suites.slider import Slider

ENV_COUNT = 4
KEY = jax.random.key(0)


class Case(NamedTuple):
    settings: dict
    time_limit: int
    get_state: Callable
    """Maps one environment's adapter state and first features to the state that `step` takes."""
    step: Callable
    """The suite's step without a time limit: (state, action) to (state, observation, reward, terminated)."""
    step_count: int = 80


def make_gymnax_case():
    env, params = gymnax.make("CartPole-v1")

    def step(state, action):
        observation, state, reward, terminated, _ = env.step_env(KEY, state, action, params)
        return state, observation, reward, terminated

    settings = {"env": "CartPole-v1", "env_param": {"max_steps_in_episode": 18}}
    return Case(settings, 18, lambda state, features: state, jax.jit(step))


def make_five_value_case():
    def step(state, action):
        observation, state, reward, done, _ = AutoResetWalk().step_env(KEY, state, action, WalkParams(1000))
        return state, observation, reward, done

    return Case({"env": AutoResetWalk}, 4, lambda state, features: state, jax.jit(step))


def make_gymnasium_case():
    env = gymnasium.make("CartPole-v1").unwrapped

    def step(state, action):
        env.state, env.steps_beyond_terminated = state, None
        observation, reward, terminated, _, _ = env.step(action)
        return env.state, observation, reward, terminated

    settings = {"env": "gymnasium:CartPole-v1", "env_param": {"max_episode_steps": 18}}
    return Case(settings, 18, lambda state, features: features.astype(float), step)


def make_physics_step(env):
    @jax.jit
    def step(state, action):
        with jax.numpy_rank_promotion("allow"):
            state = env.step(state, action)
        return state, state.obs, state.reward, state.done

    return step


def make_brax_case():
    settings = {"env": "brax:inverted_pendulum", "env_param": {"backend": "spring", "episode_length": 16}}
    step = make_physics_step(brax_envs.get_environment("inverted_pendulum", backend="spring"))
    return Case(settings, 16, lambda state, features: state, step, step_count=200)


def make_playground_case():
    return Case({"env": Slider}, 6, lambda state, features: state.env_state, make_physics_step(Slider()))


def make_jumanji_case():
    env = jumanji.make("Snake-v1", num_rows=2, num_cols=2)

    def step(state, action):
        state, time_step = env.step(state, action)
        return state, time_step.observation, time_step.reward, time_step.last()

    settings = {"env": "jumanji:Snake-v1", "env_param": {"num_rows": 2, "num_cols": 2, "time_limit": 6}}
    return Case(settings, 6, lambda state, features: state, jax.jit(step))


def make_atari_case():
    params = {"img_height": 36, "img_width": 36, "stack_num": 1, "noop_max": 0}

    def start_game(state, features):
        game = AtariVectorEnv("breakout", 1, reward_clipping=False, **params)
        game.reset(seed=0)
        return game

    def step(game, action):
        observation, reward, terminated, _, _ = game.step(np.array([action]))
        return game, observation[0], reward[0], terminated[0]

    settings = {"env": "atari:Breakout", "env_param": params | {"num_envs": ENV_COUNT}, "max_episode_steps": 170}
    return Case(settings, 170, start_game, step, step_count=360)


def collect_steps(agent, step_count):
    """Yield the environments' state before each of the training collector's steps, the step, and its statistics."""
    state = jax.block_until_ready(jax.jit(agent.init_state)(KEY))
    collect_batch = jax.jit(lambda state: agent.algorithm.collect_batch(state, 1.0))
    for _ in range(step_count):
        collector, batch, statistics = jax.device_get(collect_batch(state))
        agent.env.raise_pending_error()
        batch = jax.tree.map(lambda x: x / 255 if x.dtype == np.uint8 else x, batch)
        yield state.collector.env_carry.state, batch, statistics
        state = state._replace(collector=collector, update_count=state.update_count + 1)


@pytest.mark.parametrize(
    "make_case",
    [
        make_gymnax_case,
        make_five_value_case,
        make_gymnasium_case,
        make_brax_case,
        make_playground_case,
        make_jumanji_case,
        make_atari_case,
    ],
)
def test_adapter_equals_replay_in_the_suite(make_case):
    case = make_case()
    shapes = {"num_envs": ENV_COUNT, "rollout_steps": 1, "minibatches": 1, "hidden": (4,)}
    config = resolve_config(Config(preset=False, **shapes, **case.settings))
    env = make_config_environment(config)
    states, lengths, returns = [None] * ENV_COUNT, np.zeros(ENV_COUNT, int), np.zeros(ENV_COUNT)
    features, first_states, end_kinds = [None] * ENV_COUNT, [], set()
    with closing(env):
        for env_state, batch, statistics in collect_steps(assemble_agent(config, env), case.step_count):
            ended_returns = []
            for index in range(ENV_COUNT):
                observation = batch.observation.actor[0, index]
                if lengths[index] == 0:
                    state = jax.tree.map(lambda x, index=index: np.asarray(x)[index], env_state)
                    state = env.unpack_state(state.dynamics) if isinstance(env, CompiledEnvironment) else state
                    states[index] = case.get_state(state, observation)
                    first_states.append(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(states[index])))
                else:
                    np.testing.assert_allclose(observation, features[index], atol=1e-4)
                action = batch.action[0, index]
                assert batch.observation.mask is None or batch.observation.mask[0, index, action]
                results = jax.device_get(case.step(states[index], env.spaces.actions.decode(action, np)[()]))
                states[index], raw_observation, reward, terminated = results
                features[index] = env.spaces.encode(raw_observation, np).actor
                lengths[index] += 1
                returns[index] += reward
                end_kind = (bool(terminated), bool(lengths[index] == case.time_limit))
                assert (batch.terminated[0, index], batch.truncated[0, index]) == end_kind
                np.testing.assert_allclose(batch.next_observation.actor[0, index], features[index], atol=1e-4)
                if any(end_kind):
                    end_kinds.add(end_kind)
                    ended_returns.append(returns[index])
                    lengths[index] = returns[index] = 0
            assert statistics.episode_count == len(ended_returns)
            assert statistics.episode_sums["return"] == pytest.approx(sum(ended_returns), abs=1e-4)
    assert end_kinds >= {(True, False), (False, True)}
    # Without no-ops, which the replay cannot reproduce, every Atari game starts from one state.
    assert make_case is make_atari_case or len(set(first_states)) == len(first_states)
