"""Whole training loops on Gymnasium vector environments, as one would ordinarily write them in PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import TransformObservation
from numpy.typing import ArrayLike
from torch import Tensor

from torch_ref.corrected.episodic import UAAS, Baseline, Episode, EpisodicSettings, Reinforce
from torch_ref.corrected.networks import ActorCritic, NetworkSpec, Observation
from torch_ref.corrected.ppo import PPO, PPOSettings, Rollout

EPISODIC_LEARNERS = {"reinforce": Reinforce, "baseline": Baseline, "uaas": UAAS}

type EnvSource = str | Callable[[], gymnasium.Env]
"""A Gymnasium id, or a function that creates one environment."""


class TrainingResult(NamedTuple):
    """The outcome of a training loop.

    Attributes:
        steps: The number of environment steps used: the budget, rounded up to whole updates.
        episode_returns: The return of every finished episode, in order.
        model: The trained network.
    """

    steps: int
    episode_returns: list[float]
    model: ActorCritic


def train_ppo(
    env: EnvSource,
    steps: int,
    settings: PPOSettings | None = None,
    *,
    num_envs: int = 8,
    rollout_steps: int = 128,
    hidden: tuple[int, ...] = (64, 64),
    activation: str = "tanh",
    seed: int = 0,
) -> TrainingResult:
    """Trains an MLP with PPO for `steps` environment steps, on `rollout_steps` steps of `num_envs` per update."""
    with closing(_make_vector_env(env, num_envs, AutoresetMode.SAME_STEP)) as envs:
        model = _make_network(envs, hidden, activation, seed)
        learner = PPO(model, settings or PPOSettings())
        observation, _ = envs.reset(seed=seed)
        step_count, running_returns = 0, np.zeros(num_envs)
        episode_returns: list[float] = []
        while step_count < steps:
            transitions = []
            for _ in range(rollout_steps):
                action = _sample_actions(model, observation)
                observation_after_reset, reward, terminated, truncated, info = envs.step(_clip_actions(envs, action))
                next_observation = observation_after_reset.copy()
                running_returns += reward
                for index in np.flatnonzero(terminated | truncated):
                    next_observation[index] = info["final_obs"][index]
                    episode_returns.append(float(running_returns[index]))
                    running_returns[index] = 0
                reward = reward.astype(np.float32)
                transitions.append((observation, next_observation, action, reward, terminated, truncated))
                observation = observation_after_reset
            observations, next_observations, actions, rewards, terminations, truncations = _stack_columns(transitions)
            rollout = Rollout(
                Observation(observations), actions, rewards, terminations, truncations, Observation(next_observations)
            )
            learner.update(rollout, step_count / steps)
            step_count += rollout_steps * num_envs
    return TrainingResult(step_count, episode_returns, model)


def train_episodic(
    algo: str,
    env: EnvSource,
    steps: int,
    settings: EpisodicSettings | None = None,
    *,
    num_envs: int = 8,
    hidden: tuple[int, ...] = (64, 64),
    activation: str = "tanh",
    seed: int = 0,
) -> TrainingResult:
    """Trains an MLP with `algo`, a key of `EPISODIC_LEARNERS`, on one episode of each environment per update."""
    with closing(_make_vector_env(env, num_envs, AutoresetMode.NEXT_STEP)) as envs:
        model = _make_network(envs, hidden, activation, seed)
        learner = EPISODIC_LEARNERS[algo](model, settings or EpisodicSettings())
        envs.reset(seed=seed)
        step_count = 0
        episode_returns: list[float] = []
        while step_count < steps:
            episodes = collect_episodes(model, envs)
            learner.update(episodes, step_count / steps)
            step_count += sum(len(episode.reward) for episode in episodes)
            episode_returns += [sum(episode.reward) for episode in episodes]
    return TrainingResult(step_count, episode_returns, model)


def collect_episodes(model: ActorCritic, envs: VectorEnv) -> list[Episode]:
    """Runs one episode in each environment. They must use next-step autoreset, which returns the last observation."""
    observation, _ = envs.reset()
    observations, transitions = [observation], []
    is_running, lengths = np.ones(envs.num_envs, bool), np.zeros(envs.num_envs, int)
    while is_running.any():
        action = _sample_actions(model, observation)
        observation, reward, terminated, truncated, _ = envs.step(_clip_actions(envs, action))
        observations.append(observation)
        transitions.append((action, reward, terminated))
        lengths += is_running
        is_running &= ~(terminated | truncated)
    stacked_observations = torch.from_numpy(np.stack(observations))
    actions, rewards, terminations = _stack_columns(transitions)
    return [
        Episode(
            observation=Observation(stacked_observations[: length + 1, index]),
            action=actions[:length, index],
            reward=rewards[:length, index].tolist(),
            terminated=bool(terminations[length - 1, index]),
        )
        for index, length in enumerate(lengths)
    ]


@torch.no_grad()
def _sample_actions(model: ActorCritic, observation: np.ndarray) -> np.ndarray:
    return model.sample_actions(Observation(torch.from_numpy(observation))).numpy()


def _clip_actions(envs: VectorEnv, action: np.ndarray) -> np.ndarray:
    space = envs.single_action_space
    return action.clip(space.low, space.high) if isinstance(space, spaces.Box) else action


def _stack_columns(rows: Sequence[tuple[np.ndarray, ...]]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True)]


def _make_vector_env(source: EnvSource, env_count: int, autoreset_mode: AutoresetMode) -> VectorEnv:
    def flatten_observation(observation: ArrayLike) -> np.ndarray:
        return np.asarray(observation, np.float32).ravel()

    def make_env() -> gymnasium.Env:
        env = gymnasium.make(source) if isinstance(source, str) else source()
        space = spaces.Box(-np.inf, np.inf, flatten_observation(env.observation_space.sample()).shape)
        is_flat = (env.observation_space.shape, env.observation_space.dtype) == (space.shape, space.dtype)
        return env if is_flat else TransformObservation(env, flatten_observation, space)

    return gymnasium.vector.SyncVectorEnv([make_env] * env_count, autoreset_mode=autoreset_mode)


def _make_network(envs: VectorEnv, hidden: tuple[int, ...], activation: str, seed: int) -> ActorCritic:
    torch.manual_seed(seed)
    features, outputs = spaces.flatdim(envs.single_observation_space), spaces.flatdim(envs.single_action_space)
    actions = "continuous" if isinstance(envs.single_action_space, spaces.Box) else "discrete"
    return ActorCritic(NetworkSpec(features, outputs, hidden=hidden, activation=activation, actions=actions))
