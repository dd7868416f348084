"""Environments with gymnax 0.x's five-value `step`, whose `done` includes the time limit."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
from jax import Array

from jaxpg.envs import rendering
from jaxpg.envs.compiled.dynamics import Dynamics, FrameFunction, StepResult
from jaxpg.envs.compiled.state_types import match_types
from jaxpg.envs.gymnax_wrappers import GymnaxEnv, GymnaxParams, find_base_state, has_own_step, read_spaces
from jaxpg.envs.protocol import EnvState
from jaxpg.envs.spaces import RawAction, RawObservation, Spaces
from jaxpg.maths.loops import tree_where

# The names of the time limit in gymnax's parameters and in Craftax's.
TIME_LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")


def has_five_value_step(env: GymnaxEnv, params: GymnaxParams) -> bool:
    """Return whether `env.step` returns (observation, state, reward, done, info)."""

    def step_initial_state(key: Array) -> tuple[object, ...]:
        actions = read_spaces(env, params).actions
        return env.step(key, env.reset(key, params)[1], jnp.zeros(actions.shape, actions.dtype), params)

    try:
        return has_own_step(env) and len(jax.eval_shape(step_initial_state, jax.random.PRNGKey(0))) == 5
    except Exception:  # The six-value adapter's checks report the cause.
        return False


class LegacyDynamics(Dynamics):
    """Separates truncation from termination by repeating each step under a time limit that is one step longer."""

    def __init__(self, env: GymnaxEnv, params: GymnaxParams) -> None:
        self.env, self.params, self._extended_params = env, params, params
        if name := next((name for name in TIME_LIMIT_FIELDS if hasattr(params, name)), None):
            self.time_limit = int(getattr(params, name))
            self._extended_params = dataclasses.replace(params, **{name: self.time_limit + 1})
        self._is_bare = _inherits_step(env)

    def read_spaces(self, observation: RawObservation, critic_keys: tuple[str, ...]) -> Spaces:
        return read_spaces(self.env, self.params, critic_keys)

    def reset(self, key: Array) -> tuple[EnvState, RawObservation]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def step(self, key: Array, state: EnvState, action: RawAction) -> StepResult:
        step = self.env.step_env if self._is_bare else self.env.step
        observation, next_state, reward, done, _ = step(key, state, action, self.params)
        if self.time_limit is None:
            return StepResult(next_state, observation, reward, done, jnp.bool_(False))
        extended_observation, extended_state, _, extended_done, _ = step(key, state, action, self._extended_params)
        terminated = jnp.logical_and(done, extended_done)
        if not self._is_bare:  # At the time limit `step` may have reset, and the extended step has not.
            extended = match_types((extended_observation, extended_state), (observation, next_state))
            observation, next_state = tree_where(jnp.any(done), extended, (observation, next_state))
        return StepResult(next_state, observation, reward, terminated, jnp.logical_and(done, ~terminated))

    def open_renderer(self) -> AbstractContextManager[FrameFunction | None]:
        def render_state(state: EnvState) -> object:
            state = state if hasattr(type(self.env), "render") else find_base_state(state)
            return rendering.capture_figure(lambda: self.env.render(jax.device_get(state), self.params))

        return nullcontext(render_state if hasattr(self.env, "render") else None)


def _inherits_step(env: GymnaxEnv) -> bool:
    """Return whether `step` is that of a generic base class, which adds no more than a reset to `step_env`."""
    for cls in type(env).__mro__:
        if "step" in vars(cls) or "step_env" in vars(cls):
            return "step" not in vars(cls)
    return False
