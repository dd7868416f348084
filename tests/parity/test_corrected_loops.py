"""The oracle's own training loops, which the benchmarks run."""

import gymnasium
import numpy as np
import pytest
import torch

from torch_ref.corrected.episodic import EpisodicSettings
from torch_ref.corrected.loops import train_episodic, train_ppo
from torch_ref.corrected.networks import Observation
from torch_ref.corrected.ppo import PPOSettings

# On networks this small, threads only wait for each other.
torch.set_num_threads(1)


class ClockEnv(gymnasium.Env):
    """Returns the time as its observation and a reward of 1, and truncates after two steps."""

    observation_space = gymnasium.spaces.Box(0, 2, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, False, self.time == 2, {}


@pytest.mark.parametrize("algo", ["reinforce", "baseline", "uaas", "ppo"])
def test_oracle_loop_improves_on_cartpole(algo):
    if algo == "ppo":
        result = train_ppo("CartPole-v1", 6000, PPOSettings(lr=3e-3), rollout_steps=64, hidden=(16,))
        assert result.steps == 12 * 512
    else:
        result = train_episodic(algo, "CartPole-v1", 8000, EpisodicSettings(lr=2e-2), hidden=(16,))
        assert result.steps == sum(result.episode_returns) >= 8000
    assert np.mean(result.episode_returns[-24:]) > 1.5 * np.mean(result.episode_returns[:24])


def test_oracle_loops_bootstrap_from_observation_before_reset(monkeypatch):
    batches = []
    monkeypatch.setattr("torch_ref.corrected.ppo.PPO.update", lambda _, batch, progress: batches.append(batch))
    monkeypatch.setattr(
        "torch_ref.corrected.episodic.Reinforce.update", lambda _, batch, progress: batches.extend(batch)
    )
    train_ppo(ClockEnv, 4, num_envs=1, rollout_steps=4)
    train_episodic("baseline", ClockEnv, 4, num_envs=1)
    rollout, *episodes = batches
    assert rollout.observation.actor.flatten().tolist() == [0, 1, 0, 1]
    assert rollout.next_observation.actor.flatten().tolist() == [1, 2, 1, 2]
    assert [(episode.observation.actor.flatten().tolist(), episode.terminated) for episode in episodes] == [
        ([0, 1, 2], False)
    ] * 2


@pytest.mark.parametrize("env", ["Pendulum-v1", "Blackjack-v1"])
def test_oracle_loops_accept_continuous_actions_and_tuple_observations(env):
    for result in train_ppo(env, 64, num_envs=2, rollout_steps=16), train_episodic("uaas", env, 64, num_envs=2):
        assert result.steps >= 64
        assert result.model(Observation(torch.ones(1, 3))).value.isfinite().all()
