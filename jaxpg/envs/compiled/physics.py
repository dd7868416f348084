"""What Brax and MuJoCo Playground share: their `State`, their training wrappers and the precision of their physics."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
from jax import Array

from jaxpg.envs.compiled.dynamics import Dynamics, StepResult, infer_observation_space
from jaxpg.envs.protocol import EnvState
from jaxpg.envs.spaces import RawAction, RawObservation, Spaces
from jaxpg.errors import UserError

PRIVILEGED_KEY = "privileged_state"
# The default of both suites' training wrappers.
DEFAULT_EPISODE_LENGTH = 1000
_WRAPPER_MODULES = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")

type PhysicsEnv = Any
"""A Brax `Env` or a Playground `MjxEnv`. They have the same methods, but no common base class."""


class PhysicsDynamics(Dynamics):
    """An environment whose `reset(key)` and `step(state, action)` return a state with `obs`, `reward` and `done`."""

    def __init__(self, env: PhysicsEnv, time_limit: int) -> None:
        self.env, self.time_limit = env, time_limit
        # `jit` lets initialization, training and evaluation share one trace, which takes seconds.
        self._reset, self._step = _jit_at_highest_precision(self.reset_env), _jit_at_highest_precision(self.step_env)

    def reset_env(self, key: Array) -> tuple[EnvState, RawObservation]:
        """Implement `reset`."""
        state = self.env.reset(key)
        return state, state.obs

    def step_env(self, state: EnvState, action: RawAction) -> StepResult:
        """Implement `step`."""
        state = self.env.step(state, action)
        return StepResult(state, state.obs, state.reward, state.done, jnp.bool_(False))

    def read_spaces(self, observation: RawObservation, critic_keys: tuple[str, ...]) -> Spaces:
        observation_space = infer_observation_space(observation)
        if PRIVILEGED_KEY in getattr(observation_space, "spaces", ()):
            critic_keys = (*critic_keys, PRIVILEGED_KEY)
        return Spaces.of(observation_space, gymnasium.spaces.Box(-1, 1, (self.env.action_size,)), critic_keys)

    def reset(self, key: Array) -> tuple[EnvState, RawObservation]:
        return self._reset(key)

    def step(self, key: Array, state: EnvState, action: RawAction) -> StepResult:
        return self._step(state, action)


def remove_training_wrappers(env: PhysicsEnv) -> tuple[PhysicsEnv, int | None]:
    """Remove the suites' batching, episode and auto-reset wrappers, which lose the final observation.

    Returns:
        The environment inside them, and their `episode_length` if they have one.

    Raises:
        UserError: Removing a wrapper would change the task, or another wrapper encloses it.
    """
    episode_length = None
    while _is_training_wrapper(env):
        name, attributes = type(env).__name__, vars(env)
        if "Randomization" in name:
            raise UserError(
                f"{name} fixes the batch size. Pass the bare environment, and for Playground"
                " env_param={'domain_randomization': function}."
            )
        if (repeat_count := attributes.get("action_repeat", 1)) != 1:
            raise UserError(f"{name} repeats actions. Pass the bare environment, and --action-repeat {repeat_count}.")
        env, episode_length = env.env, attributes.get("episode_length", episode_length)
    layer = env
    while (layer := getattr(layer, "__dict__", {}).get("env")) is not None:
        if _is_training_wrapper(layer):
            raise UserError(
                f"{type(env).__name__} encloses {type(layer).__name__}. Wrap the bare environment instead: jaxpg"
                " batches and resets it."
            )
    return env, episode_length


def _is_training_wrapper(env: PhysicsEnv) -> bool:
    return type(env).__module__ in _WRAPPER_MODULES


def _jit_at_highest_precision[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """TF32, the default on GPUs, makes the physics unstable."""
    jitted = jax.jit(function)

    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"), warnings.catch_warnings():
            # Both suites rely on rank promotion, and NumPy warns about MJX's own code.
            warnings.filterwarnings("ignore", category=FutureWarning, module="mujoco.mjx")
            return jitted(*arguments, **keywords)

    return call
