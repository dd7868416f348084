"""Stable-Baselines3's PPO, on the CPU as its authors advise for MLPs."""

import time
from collections.abc import Callable

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.contenders.host_envs import make_env_factory
from benchmarks.harness import Sample
from benchmarks.workloads import Workload


def prepare(workload: Workload) -> Callable[[], Sample]:
    def take_sample() -> Sample:
        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[workload.activation]
        model = PPO(
            "MlpPolicy",
            make_vec_env(make_env_factory(workload.env), workload.num_envs),
            learning_rate=workload.lr,
            n_steps=workload.rollout_steps,
            batch_size=workload.num_envs * workload.rollout_steps // workload.minibatches,
            n_epochs=workload.epochs,
            ent_coef=0.01,
            policy_kwargs={"net_arch": list(workload.hidden), "activation_fn": activation},
            device="cpu",
            seed=0,
        )
        start_time = time.perf_counter()
        model.learn(workload.steps)
        return Sample(model.num_timesteps / (time.perf_counter() - start_time))

    return take_sample
