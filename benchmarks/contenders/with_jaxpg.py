"""jaxpg as users run it: with metrics, TensorBoard events and checkpoints written to a run directory."""

import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxpg
from benchmarks.harness import Sample, measure_call_rate
from benchmarks.workloads import Workload
from jaxpg.config.presets import resolve_config
from jaxpg.networks.model import Observation
from jaxpg.training.factories import make_config_environment, make_model, make_updater
from jaxpg.updaters.protocol import Episodes, Rollout, at_once


def make_config(workload: Workload) -> jaxpg.Config:
    if workload.as_published:
        return jaxpg.Config(
            algo=workload.algo, env=workload.env, steps=workload.steps, seeds=workload.runs, as_published=True
        )
    settings = workload._asdict() | {"seeds": workload.runs, "preset": False}
    config = jaxpg.Config(algo=workload.algo)
    return jaxpg.Config(**{name: x for name, x in settings.items() if name != "runs" and config.uses(name)})


def take_sample(config: jaxpg.Config, **changes: Any) -> Sample:
    with tempfile.TemporaryDirectory() as output_directory:
        result = jaxpg.fit(config.replace(**{"out": output_directory} | changes))
    score = statistics.median(run["sampled_return"] for run in result.runs)
    return Sample(result.summary["steps_per_second"], result.summary["compile_seconds"], score)


def prepare(workload: Workload) -> Callable[[], Sample]:
    return lambda: take_sample(make_config(workload))


def prepare_without_output(workload: Workload) -> Callable[[], Sample]:
    """No files and a single row of metrics."""
    return lambda: take_sample(make_config(workload), out="", log_every=workload.steps)


def prepare_update_alone(workload: Workload) -> Callable[[], Sample]:
    """The updater under a plain `jax.jit`, called from Python once for each update, shuffle included."""
    config, key = resolve_config(make_config(workload)), jax.random.key(0)
    model = make_model(config, make_config_environment(config).spaces)
    updater = make_updater(config, model, {}, at_once)
    shape = (workload.rollout_steps, 1 if workload.as_published else workload.num_envs)
    observation, action = Observation(jax.random.normal(key, (*shape, 4))), jax.random.randint(key, shape, 0, 2)
    reward, progress = jnp.ones(shape), jnp.zeros(())
    batch: Any = Rollout(observation, action, reward, reward < 0, reward < 0, observation, progress)
    if config.family != "ppo":
        lengths = jnp.full(shape[1], shape[0])
        batch = Episodes(observation, action, reward, lengths, lengths > 0, Observation(observation.actor[0]), progress)
    update = jax.jit(lambda state, batch, key: updater.update(state, batch, updater.draw(key, batch)))
    state = updater.init(model.init(key))
    return lambda: measure_call_rate(lambda: jax.block_until_ready(update(state, batch, key)))
