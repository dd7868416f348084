"""Factories of Gymnasium simulators that can be sent to a worker. This module imports no JAX."""

import io
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id
from gymnasium.utils import EzPickle

from jaxpg.envs.host.copying import copy_environment
from jaxpg.envs.host.simulators import Factory
from jaxpg.errors import UserError, make_unknown_name_error, summarize_exception

BOX2D_REMEDY = (
    "Install Box2D with `make box2d` in a checkout of jaxpg, or else with"
    " `pip install setuptools swig pygame-ce && pip install --no-build-isolation box2d-py`."
)
MUJOCO_REMEDY = "Install it with `pip install 'jaxpg[mujoco]'`."


class RegisteredFactory:
    """Calls `gymnasium.make` for one id. Its pickle includes the registration, which the user may have made."""

    def __init__(self, env_id: str, specs: tuple[EnvSpec, ...] = ()) -> None:
        self.env_id = env_id
        gymnasium.registry.update({spec.id: spec for spec in specs})

    def __reduce__(self) -> tuple[object, ...]:
        _, name, _ = parse_env_id(self.env_id)
        return type(self), (self.env_id, tuple(spec for spec in gymnasium.registry.values() if spec.name == name))

    def __call__(self, **arguments: Any) -> gymnasium.Env:
        try:
            return gymnasium.make(self.env_id, disable_env_checker=True, **arguments)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
            raise make_unknown_name_error("Gymnasium environment", self.env_id, gymnasium.registry) from error
        except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            remedies = {"box2d": BOX2D_REMEDY, "mujoco": MUJOCO_REMEDY, "imageio": MUJOCO_REMEDY}
            remedy = next((x for name, x in remedies.items() if name in str(error).lower()), summarize_exception(error))
            raise UserError(f"{self.env_id} needs a package that is not installed. {remedy}") from error


class CopyFactory:
    """Returns copies of the user's object."""

    def __init__(self, original: gymnasium.Env) -> None:
        self.original = original

    def __reduce__(self) -> tuple[object, ...]:
        # In a copy, a function that refers to the environment through a global is pickled by value, not by name.
        return type(self), (self(),)

    def __call__(self) -> gymnasium.Env:
        return copy_environment(self.original)


def get_entry_point(factory: Factory) -> str:
    """Return the "module:name" of the id that `factory` makes with arguments of built-in types, or an empty string."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return value is None or isinstance(value, str | int | float)

    if not (isinstance(factory, partial) and isinstance(factory.func, RegisteredFactory)):
        return ""
    spec = gymnasium.registry.get(factory.func.env_id)
    return (
        spec.entry_point
        if spec and isinstance(spec.entry_point, str) and is_plain([spec.kwargs, factory.keywords])
        else ""
    )


def pickle_factory(factory: Factory) -> bytes:
    """Serialize `factory`, with its closures and with the current attributes of each `EzPickle` object."""
    buffer = io.BytesIO()
    _AttributePickler(buffer).dump(factory)
    return buffer.getvalue()


class _AttributePickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, EzPickle):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


def _set_attributes(instance: object, attributes: dict[str, object]) -> None:
    vars(instance).update(attributes)
