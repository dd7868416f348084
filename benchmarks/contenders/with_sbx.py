"""SBX's PPO, which is Stable-Baselines3's loop around JAX networks."""

import time
from collections.abc import Callable

import jax
import jax.interpreters.xla
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.contenders.host_envs import make_env_factory
from benchmarks.harness import Sample
from benchmarks.workloads import Workload


def prepare(workload: Workload) -> Callable[[], Sample]:
    from sbx import PPO

    rollout_size = workload.num_envs * workload.rollout_steps

    def take_sample() -> Sample:
        model = PPO(
            "MlpPolicy",
            make_vec_env(make_env_factory(workload.env), workload.num_envs),
            learning_rate=workload.lr,
            n_steps=workload.rollout_steps,
            batch_size=rollout_size // workload.minibatches,
            n_epochs=workload.epochs,
            ent_coef=0.01,
            policy_kwargs={"net_arch": list(workload.hidden), "activation_fn": getattr(jax.nn, workload.activation)},
            seed=0,
        )
        start_time = time.perf_counter()
        model.learn(rollout_size)  # Compiles, which jaxpg's rate excludes too.
        compiled_time = time.perf_counter()
        model.learn(workload.steps)
        return Sample(model.num_timesteps / (time.perf_counter() - compiled_time), compiled_time - start_time)

    return take_sample
