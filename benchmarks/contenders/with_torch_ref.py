"""The corrected updaters of torch_ref, in its own training loops."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.contenders.host_envs import make_env_factory
from benchmarks.harness import Sample, measure_call_rate
from benchmarks.workloads import Workload
from torch_ref.corrected.episodic import Episode, EpisodicSettings
from torch_ref.corrected.loops import EPISODIC_LEARNERS, train_episodic, train_ppo
from torch_ref.corrected.networks import ActorCritic, NetworkSpec, Observation
from torch_ref.corrected.ppo import PPO, PPOSettings, Rollout


def prepare(workload: Workload) -> Callable[[], Sample]:
    """Return a sampler of the training loop's steps per second."""
    make_env = make_env_factory(workload.env)
    options: dict[str, Any] = {name: getattr(workload, name) for name in ("num_envs", "hidden", "activation")}

    def train(step_count: int) -> int:
        """Return the number of steps that were actually taken."""
        if workload.algo != "ppo":
            episodic_settings = EpisodicSettings(lr=workload.lr)
            return train_episodic(workload.algo, make_env, step_count, episodic_settings, **options).steps
        settings = PPOSettings(lr=workload.lr, epochs=workload.epochs, minibatches=workload.minibatches)
        return train_ppo(make_env, step_count, settings, rollout_steps=workload.rollout_steps, **options).steps

    def take_sample() -> Sample:
        start_time = time.perf_counter()
        return Sample(train(workload.steps) / (time.perf_counter() - start_time))

    train(1)  # warm-up: PyTorch's first optimizer step imports its compiler
    return take_sample


def prepare_update_alone(workload: Workload) -> Callable[[], Sample]:
    """Return a sampler of updates per second, on a random batch with CartPole's shapes."""
    model = ActorCritic(NetworkSpec(4, 2, hidden=workload.hidden, activation=workload.activation))
    step_count, env_count = workload.rollout_steps, workload.num_envs
    observation = torch.randn(step_count + 1, env_count, 4)
    action, reward = torch.randint(2, (step_count, env_count)), torch.ones(step_count, env_count)
    if workload.algo == "ppo":
        learner = PPO(model, PPOSettings(epochs=workload.epochs, minibatches=workload.minibatches))
        done = torch.zeros(step_count, env_count, dtype=torch.bool)
        rollout = Rollout(Observation(observation[:-1]), action, reward, done, done, Observation(observation[1:]))
        update = partial(learner.update, rollout)
    else:
        episodes = [
            Episode(Observation(observation[:, index]), action[:, index], reward[:, index].tolist(), True)
            for index in range(env_count)
        ]
        update = partial(EPISODIC_LEARNERS[workload.algo](model, EpisodicSettings()).update, episodes)
    return lambda: measure_call_rate(update)
