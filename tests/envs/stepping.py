"""Compiled loops over the `Environment` protocol, with a constant action."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

KEY = jax.random.key(0)


class Steps(NamedTuple):
    first_observation: object
    state: object
    next_observation: object
    time_step: object


def run_steps(env, step_count, count=1, action=0):
    """Reset `count` environments, and call `step_and_reset` `step_count` times. The results are NumPy arrays."""
    actions = env.spaces.actions
    shape = (count,) if actions.kind == "discrete" else (count, len(actions.choices) or actions.output_size)

    def step(state, noise):
        state, observation, time_step = env.step_and_reset(state, jnp.full(shape, action), noise)
        return state, (observation, time_step)

    state, first_observation = jax.block_until_ready(jax.jit(env.reset, static_argnums=1)(KEY, count))
    scan = jax.jit(lambda state: jax.lax.scan(step, state, env.sample_noise(KEY, step_count, count), step_count))
    state, results = scan(state)
    return Steps(jax.device_get(first_observation), state, *jax.device_get(results))
