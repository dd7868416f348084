"""Jumanji environments, stepped inside the compiled program."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from jax import Array
from jumanji import specs, wrappers

from jaxpg.envs import rendering
from jaxpg.envs.compiled.dynamics import (
    Dynamics,
    FrameFunction,
    StepResult,
    copy_with_attributes,
    infer_observation_space,
)
from jaxpg.envs.compiled.environment import CompiledEnvironment, adapt_dynamics
from jaxpg.envs.protocol import AdapterOptions, EnvState
from jaxpg.envs.registry import EnvironmentSource
from jaxpg.envs.spaces import MASK_KEY, RawAction, RawObservation, Space, Spaces
from jaxpg.errors import UserError, make_unknown_name_error

# Jumanji's figures are 10 inches wide.
FIGURE_DPI = 40
_TRAINING_WRAPPERS = (wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper)


def get_factory(name: str) -> Callable[..., jumanji.Environment]:
    """Return the factory of a registered id. The version suffix is optional."""
    ids = sorted(jumanji.registered_environments())
    matches = [env_id for env_id in ids if name in (env_id, env_id.rpartition("-v")[0])]
    if not matches:
        raise make_unknown_name_error("Jumanji environment", name, ids)
    return partial(jumanji.make, matches[-1])


def make_adapter(source: EnvironmentSource, options: AdapterOptions, check: bool) -> CompiledEnvironment:
    """Adapt a `jumanji.Environment`; see `SuiteModule`."""
    source.reject_unknown_params()
    env = _remove_training_wrappers(cast(jumanji.Environment, source.instance))
    return adapt_dynamics(JumanjiDynamics(env), options, check)


class JumanjiDynamics(Dynamics):
    """A Jumanji environment. Several agents form one team, whose reward is the sum of theirs."""

    def __init__(self, env: jumanji.Environment) -> None:
        self.env = env
        self._extended_env = None
        if time_limit := vars(env.unwrapped).get("time_limit"):
            self.time_limit, self._extended_env = int(time_limit), _extend_time_limit(env)

    def read_spaces(self, observation: RawObservation, critic_keys: tuple[str, ...]) -> Spaces:
        observation_space = infer_observation_space(observation)
        mask_space = observation_space.get(MASK_KEY) if isinstance(observation_space, gymnasium.spaces.Dict) else None
        mask_shape = getattr(mask_space, "shape", None) or ()
        action_space = _convert_action_spec(self.env.action_spec, mask_shape)
        choices = tuple(np.ravel(getattr(action_space, "nvec", ())).tolist())
        if len(choices) < 2 or mask_shape != choices:
            return Spaces.of(observation_space, action_space, critic_keys)
        # The mask has one entry for each combination of choices, so the policy must choose a combination.
        combinations: Space = gymnasium.spaces.Discrete(math.prod(choices), dtype=action_space.dtype)
        spaces = Spaces.of(observation_space, combinations, critic_keys)
        return spaces._replace(actions=spaces.actions._replace(shape=action_space.shape, joint_choices=choices))

    def reset(self, key: Array) -> tuple[EnvState, RawObservation]:
        state, time_step = self.env.reset(key)
        return state, time_step.observation

    def step(self, key: Array, state: EnvState, action: RawAction) -> StepResult:
        action = jnp.asarray(action, self.env.action_spec.dtype)
        # `jax.tree.map` copies the state's containers, which some environments modify in place.
        next_state, time_step = self.env.step(jax.tree.map(jnp.asarray, state), action)
        terminated = time_step.last() & jnp.all(time_step.discount == 0)
        if self._extended_env is not None:
            # Most environments report their time limit as a termination. XLA merges the work of the two steps.
            terminated &= self._extended_env.step(jax.tree.map(jnp.asarray, state), action)[1].last()
        truncated = time_step.last() & ~terminated
        return StepResult(next_state, time_step.observation, jnp.sum(time_step.reward), terminated, truncated)

    def open_renderer(self) -> AbstractContextManager[FrameFunction | None]:
        def render_state(state: EnvState) -> object:
            return rendering.capture_figure(partial(self.env.render, state), FIGURE_DPI)

        return nullcontext(None if type(self.env.unwrapped).render is jumanji.Environment.render else render_state)


def _remove_training_wrappers(env: jumanji.Environment) -> jumanji.Environment:
    """Remove the outer wrappers that batch or reset, because the adapter does both."""
    while isinstance(env, _TRAINING_WRAPPERS):
        env = env._env
    layer = env
    while isinstance(layer, wrappers.Wrapper):
        if isinstance(layer := layer._env, _TRAINING_WRAPPERS):
            raise UserError(
                f"{type(env).__name__} encloses {type(layer).__name__}. Wrap the bare environment instead: jaxpg"
                " batches and resets it."
            )
    return env


def _extend_time_limit(env: jumanji.Environment) -> jumanji.Environment:
    """Return a copy of `env` whose time limit is one step longer."""
    if isinstance(env, wrappers.Wrapper):
        return copy_with_attributes(env, _env=_extend_time_limit(env._env))
    return copy_with_attributes(env, time_limit=vars(env)["time_limit"] + 1)


def _convert_action_spec(spec: specs.Array, mask_shape: tuple[int, ...]) -> Space:
    if isinstance(spec, specs.BoundedArray) and np.issubdtype(spec.dtype, np.integer):
        low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
        if type(spec) is specs.BoundedArray and mask_shape and mask_shape[:-1] == spec.shape:
            high = np.minimum(high, low + mask_shape[-1] - 1)  # MultiCVRP's `maximum` is one past its last node.
        if not spec.shape:
            return gymnasium.spaces.Discrete(int(high - low) + 1, start=int(low), dtype=spec.dtype.type)
        return gymnasium.spaces.MultiDiscrete(high - low + 1, spec.dtype.type, start=low)
    return specs.jumanji_specs_to_gym_spaces(spec)
