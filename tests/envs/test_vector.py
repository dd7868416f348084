"""A user's VectorEnv, in each autoreset mode."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from jaxpg.envs.host.batch import FEATURES, REWARD, TERMINATED, TRUNCATED
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.probes import Doors
from tests.envs.stepping import run_steps


class Countdown(gymnasium.Env):
    """Observes (time, length), with reward 1. An episode has a random length, and terminates if that is even."""

    observation_space = gymnasium.spaces.Box(0, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, int(self.np_random.integers(1, 7))
        return np.float32([0, self.length]), {}

    def step(self, action):
        self.time += 1
        is_done, is_even = self.time == self.length, self.length % 2 == 0
        return np.float32([self.time, self.length]), 1.0, is_done and is_even, is_done and not is_even, {}


class NativeVector(VectorEnv):
    """Takes `reset_mask` only in the mode DISABLED, as a vector environment written from scratch does."""

    def __init__(self, mode):
        self.inner, self.num_envs, self.metadata = make_sync_vector(mode), 3, {"autoreset_mode": mode}
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(self.inner, name))

    def reset(self, *, seed=None, options=None):
        is_disabled = self.metadata["autoreset_mode"] is AutoresetMode.DISABLED
        return self.inner.reset(seed=seed, options=options if is_disabled else None)

    def step(self, actions):
        return self.inner.step(actions)


def make_sync_vector(mode):
    return SyncVectorEnv([Countdown] * 3, copy=False, autoreset_mode=mode)


@pytest.mark.parametrize("time_limit", [0, 4])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("make_vector", [make_sync_vector, NativeVector])
def test_vector_env_runs_whole_episodes_in_every_mode(make_vector, mode, time_limit):
    count, actions = 5, np.zeros(5, int)
    with closing(make_environment(make_vector(mode), time_limit=time_limit)) as env:
        batch, seeds = env._batch, np.arange(count, dtype=np.uint32) * 100
        observation = first_observation = batch.reset(seeds)
        for _ in range(30):
            results = batch.step_and_reset(actions)
            time, length = results[:, FEATURES : FEATURES + 2].T
            np.testing.assert_array_equal([time - 1, length], observation.T)
            assert (results[:, REWARD] == 1).all()
            np.testing.assert_array_equal(results[:, TERMINATED], (time == length) & (length % 2 == 0))
            is_truncated = ((time == length) & (length % 2 == 1)) | (time == time_limit)
            np.testing.assert_array_equal(results[:, TRUNCATED], is_truncated)
            observation = results[:, -2:]
            np.testing.assert_array_equal(observation[:, 0], np.where((time == length) | is_truncated, 0, time))
        # An evaluation starts fresh, seeded episodes, and each one stops at its own end.
        np.testing.assert_array_equal(batch.reset(seeds), first_observation)
        final_times = [batch.step(actions) for _ in range(8)][-1][:, FEATURES]
        np.testing.assert_array_equal(final_times, np.minimum(first_observation[:, 1], time_limit or 9))


def test_vector_env_gives_unused_sub_environments_legal_actions():
    with closing(make_environment(lambda: SyncVectorEnv([Doors] * 3), check=False)) as env:
        env._batch.reset(np.zeros(1, np.uint32))
        results = [env._batch.step_and_reset(np.array([action])) for action in (3, 0, 3, 1)]
    assert [row[0, TERMINATED] for row in results] == [0, 1, 0, 1]


@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_cartpole_vector_has_no_transition_without_reward(vectorization_mode):
    with closing(make_environment(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode))) as env:
        time_step = run_steps(env, 40, count=3).time_step
        env.raise_pending_error()
        assert env.compute_fingerprint()
    assert (time_step.reward == 1).all()
    np.testing.assert_array_equal(time_step.terminated, np.abs(time_step.observation.actor[..., 2]) > np.radians(12))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_async_vector_env_object_is_rebuilt_unless_it_was_modified():
    with closing(gymnasium.make_vec("CartPole-v1", 2, "async", {"context": "fork"})) as vector:
        with closing(make_environment(VectorWrapper(vector))) as env:
            assert env._batch.reset(np.arange(3, dtype=np.uint32)).shape == (3, 4)
        vector.set_attr("gravity", [9.8, 1.6])
        with pytest.raises(UserError, match="Pass a factory"):
            make_environment(vector)


@pytest.mark.parametrize(
    "make_vector",
    [
        lambda: wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2)),
        lambda: wrappers.vector.NormalizeReward(gymnasium.make_vec("CartPole-v1", 2)),
        lambda: gymnasium.make_vec("CartPole-v1", 2, "sync", wrappers=[wrappers.NormalizeReward]),
    ],
)
def test_vector_env_with_a_running_normalizer_is_rejected(make_vector):
    with pytest.raises(UserError, match="Normalize"):
        make_environment(make_vector)


def test_vector_env_factory_must_return_new_instances():
    vector = gymnasium.make_vec("CartPole-v1", 2, "sync")
    with pytest.raises(UserError, match="share one simulator"):
        make_environment(lambda: vector)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_async_vector_env_factory_keeps_its_processes():
    with closing(make_environment(lambda: gymnasium.make_vec("CartPole-v1", 2, "async", {"context": "fork"}))) as env:
        assert (run_steps(env, 40, count=3).time_step.reward == 1).all()
        env.raise_pending_error()
        processes = env._batch.simulators.simulators[0].vector.processes
    assert len(processes) == 2 and not any(process.is_alive() for process in processes)
