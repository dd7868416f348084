"""A summary of the code behind a simulator, by which two processes find that one of them has modified it."""

import sys
from types import FunctionType, ModuleType

import gymnasium
import numpy as np

from jaxpg.envs.host.copying import list_layers

type CodeSnapshot = list[tuple[str, dict[str, object]]]


def take_code_snapshot(env: gymnasium.Env) -> CodeSnapshot:
    """Describe the attributes of the classes of `env` and its wrappers, and the globals of their modules."""
    classes = [base for layer in list_layers(env) for base in type(layer).__mro__ if issubclass(base, gymnasium.Env)]
    owners: list[type | ModuleType] = [*classes, *(sys.modules[base.__module__] for base in classes)]
    return [
        (owner.__name__, {name: _describe_value(value) for name, value in vars(owner).items() if _is_compared(name)})
        for owner in dict.fromkeys(owners)
    ]


def _is_compared(name: str) -> bool:
    # Gymnasium's vector environments write to a class's `metadata`, and Python caches values under dunder names.
    return name == "__init__" or not (name == "metadata" or name.startswith("__"))


def _describe_value(value: object) -> object:
    if isinstance(value, FunctionType):  # Unlike its name, a function's location survives `functools.wraps`.
        return value.__code__.co_filename, value.__code__.co_firstlineno, _describe_value(value.__defaults__)
    if isinstance(value, list | tuple | dict):
        return [_describe_value(item) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, np.ndarray | np.generic | int | float | str | type):
        return repr(value)
    return type(value).__name__
