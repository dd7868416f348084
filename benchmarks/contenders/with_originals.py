"""The published updaters of torch_ref, each in the loop that it was written for: one episode, then one update."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Sample, measure_call_rate
from benchmarks.workloads import Workload
from torch_ref.published import ppo, uaas
from torch_ref.published.episodic import REINFORCE
from torch_ref.published.uaas_episodes import ACModel, Config, collect_experiences

MAX_EPISODE_STEPS = 500


class Agent(NamedTuple):
    """One published algorithm. Each has its own representation of an episode."""

    collect_episode: Callable[[gymnasium.Env], tuple[Any, int]]
    """Returns an episode and its length."""
    update: Callable[[Any], object]


class Transition(NamedTuple):
    observation: np.ndarray
    action: Tensor
    log_prob: Tensor
    reward: float


def _run_episode(env: gymnasium.Env, select_action: Callable[[np.ndarray], Sequence[Tensor]]) -> list[Transition]:
    observation, _ = env.reset()
    transitions = []
    for _ in range(MAX_EPISODE_STEPS):
        action, log_prob, *_ = select_action(observation[None])
        next_observation, reward, terminated, truncated, _ = env.step(action.item())
        transitions.append(Transition(observation, action, log_prob, float(reward)))
        observation = next_observation
        if terminated or truncated:
            break
    return transitions


def _make_reinforce_agent(feature_count: int, action_count: int) -> Agent:
    learner = REINFORCE(feature_count, action_count, "cpu", 1e-4)

    def collect_episode(env: gymnasium.Env) -> tuple[list[Transition], int]:
        transitions = _run_episode(env, learner.select_action)
        return transitions, len(transitions)

    def update(transitions: list[Transition]) -> None:
        rewards, log_probs = [step.reward for step in transitions], [step.log_prob for step in transitions]
        learner.update_params(learner.get_loss(rewards, log_probs, 0.99, "cpu"))

    return Agent(collect_episode, update)


def _make_actor_critic_agent(feature_count: int, action_count: int, uses_uaas: bool) -> Agent:
    model, config = ACModel(feature_count, action_count), Config()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    update = uaas.UAASParameterUpdate(0.1, 0.1) if uses_uaas else uaas.update_parameters_with_baseline

    def collect_episode(env: gymnasium.Env) -> tuple[dict[str, Tensor], int]:
        episode = collect_experiences(env, model, config)
        return episode, len(episode["reward"])

    return Agent(collect_episode, lambda episode: update(optimizer, model, episode, config))


def _make_ppo_agent(feature_count: int, action_count: int) -> Agent:
    actor, critic = ppo.ActorModel(feature_count, action_count), ppo.CriticModel(feature_count)
    learner = ppo.Optimizer("cpu", actor, critic, torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-4))

    @torch.no_grad()
    def collect_episode(env: gymnasium.Env) -> tuple[ppo.Memory, int]:
        memory = ppo.Memory()
        for step in _run_episode(env, lambda observation: actor(torch.from_numpy(observation))):
            memory.add(step.observation, step.observation, int(step.action), step.log_prob.item(), step.reward)
        return memory, len(memory.steps)

    return Agent(collect_episode, learner.learn)


def _make_agent(algo: str, env: gymnasium.Env) -> Agent:
    torch.manual_seed(0)
    sizes = gymnasium.spaces.flatdim(env.observation_space), gymnasium.spaces.flatdim(env.action_space)
    if algo in ("baseline", "uaas"):
        return _make_actor_critic_agent(*sizes, uses_uaas=algo == "uaas")
    return _make_ppo_agent(*sizes) if algo == "ppo" else _make_reinforce_agent(*sizes)


def prepare(workload: Workload) -> Callable[[], Sample]:
    """Return a sampler of the training loop's steps per second."""
    env = gymnasium.make(workload.env)

    def take_sample() -> Sample:
        agent, step_count, start_time = _make_agent(workload.algo, env), 0, time.perf_counter()
        while step_count < workload.steps:
            episode, length = agent.collect_episode(env)
            agent.update(episode)
            step_count += length
        return Sample(step_count / (time.perf_counter() - start_time))

    _make_agent(workload.algo, env)  # warm-up: PyTorch's first optimizer imports its compiler
    return take_sample


def prepare_update_alone(workload: Workload) -> Callable[[], Sample]:
    """Return a sampler of updates per second. CartPole's termination is disabled, so episodes have `rollout_steps`."""
    env = gymnasium.make(workload.env, max_episode_steps=workload.rollout_steps)
    for threshold_name in ("theta_threshold_radians", "x_threshold"):
        setattr(env.unwrapped, threshold_name, float("inf"))
    agent = _make_agent(workload.algo, env)
    update_seconds: list[float] = []

    def time_update() -> None:
        episode, _ = agent.collect_episode(env)
        start_time = time.perf_counter()
        agent.update(episode)
        update_seconds.append(time.perf_counter() - start_time)

    def take_sample() -> Sample:
        update_seconds.clear()
        measure_call_rate(time_update)
        seconds_after_warm_up = update_seconds[1:]
        return Sample(len(seconds_after_warm_up) / sum(seconds_after_warm_up))

    return take_sample
