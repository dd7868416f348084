"""rejax 0.1.3, with its evaluation taken out of `train`."""

import time
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import numpy as np
import rejax
from gymnax.wrappers import FlattenObservationWrapper
from gymnax.wrappers.compat import LegacyStepAPIWrapper

from benchmarks.harness import Sample
from benchmarks.workloads import Workload


class CopyableLegacyWrapper(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo: Any) -> "CopyableLegacyWrapper":
        """rejax copies its config, on which the stock wrapper recurses without end."""
        return self


def create_ppo(name: str, **settings: Any) -> Any:
    env, params = gymnax.make(name)
    flat = FlattenObservationWrapper(env) if len(env.observation_space(params).shape) > 1 else env
    return rejax.PPO.create(
        env=CopyableLegacyWrapper(flat), env_params=params, skip_initial_evaluation=True, **settings
    )


def prepare(workload: Workload) -> Callable[[], Sample]:
    algorithm_with_evaluation = create_ppo(
        workload.env,
        total_timesteps=workload.steps,
        eval_freq=workload.steps,
        num_envs=workload.num_envs,
        num_steps=workload.rollout_steps,
        num_epochs=workload.epochs,
        num_minibatches=workload.minibatches,
        learning_rate=workload.lr,
        max_grad_norm=0.5,
        agent_kwargs={"hidden_layer_sizes": workload.hidden, "activation": workload.activation},
    )
    algo = algorithm_with_evaluation.replace(eval_callback=lambda *arguments: ())
    map_runs: Any = jax.vmap if workload.runs > 1 else lambda function: function
    keys = jax.random.split(jax.random.PRNGKey(0), workload.runs) if workload.runs > 1 else jax.random.PRNGKey(0)
    start_time = time.perf_counter()
    train = jax.jit(map_runs(algo.train)).lower(keys).compile()
    compile_seconds = time.perf_counter() - start_time
    evaluate = jax.jit(
        map_runs(lambda state: algorithm_with_evaluation.eval_callback(algo, state, state.rng)[1].mean())
    )

    def take_sample() -> Sample:
        start_time = time.perf_counter()
        state, _ = jax.block_until_ready(train(keys))
        seconds = time.perf_counter() - start_time
        steps = np.asarray(state.global_step, np.int64).sum()
        return Sample(float(steps / seconds), compile_seconds, float(np.median(evaluate(state))))

    return take_sample
