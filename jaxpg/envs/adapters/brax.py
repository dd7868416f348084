"""Brax environments, stepped inside the compiled program."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import cast

from brax import envs

from jaxpg.envs.compiled.dynamics import FrameFunction
from jaxpg.envs.compiled.environment import CompiledEnvironment, adapt_dynamics
from jaxpg.envs.compiled.mujoco_rendering import open_mujoco_renderer
from jaxpg.envs.compiled.physics import DEFAULT_EPISODE_LENGTH, PhysicsDynamics, remove_training_wrappers
from jaxpg.envs.protocol import AdapterOptions
from jaxpg.envs.registry import EnvironmentSource
from jaxpg.errors import make_unknown_name_error


def get_factory(name: str) -> Callable[..., envs.Env]:
    """Return the factory of a registered environment. It takes the constructor's parameters and `episode_length`."""
    if name not in envs._envs:
        raise make_unknown_name_error("Brax environment", name, envs._envs)
    parameters = inspect.signature(envs._envs[name]).parameters
    known_names = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]

    def create_env(episode_length: int = DEFAULT_EPISODE_LENGTH, **arguments: object) -> envs.Env:
        for unknown_name in sorted(arguments.keys() - {*known_names, "n_frames"}):
            raise make_unknown_name_error("environment parameter", unknown_name, [*known_names, "episode_length"])
        return envs.create(name, episode_length, auto_reset=False, **arguments)

    return create_env


def make_adapter(source: EnvironmentSource, options: AdapterOptions, check: bool) -> CompiledEnvironment:
    """Adapt a `brax.envs.Env`; see `SuiteModule`."""
    source.reject_unknown_params("episode_length")
    env, episode_length = remove_training_wrappers(source.instance)
    time_limit = source.params.get(
        "episode_length", DEFAULT_EPISODE_LENGTH if episode_length is None else episode_length
    )
    return adapt_dynamics(BraxDynamics(env, cast(int, time_limit)), options, check)


class BraxDynamics(PhysicsDynamics):
    """A Brax environment with any backend."""

    def open_renderer(self) -> AbstractContextManager[FrameFunction | None]:
        model = getattr(getattr(self.env, "sys", None), "mj_model", None)
        if model is None:
            return nullcontext()
        self.fps = 1 / float(self.env.dt)
        return open_mujoco_renderer(model, lambda state: {"qpos": state.pipeline_state.q})
