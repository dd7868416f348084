"""Independent copies of a Gymnasium object, with the modifications that the user made to it.

`copy.deepcopy` alone is wrong in two cases. It rebuilds an `EzPickle` object (MuJoCo, Box2D, Atari) from its
constructor's arguments, and it shares functions, whose closures may refer to the original environment.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import gymnasium
from gymnasium.utils import EzPickle

from jaxpg.errors import UserError, summarize_exception


def copy_environment(env: gymnasium.Env) -> gymnasium.Env:
    """Return a deep copy of `env`, which is not modified.

    Raises:
        UserError: `env` holds an object that cannot be copied.
    """
    objects = list(walk_objects(env))
    env_ids = {id(item) for item in objects if isinstance(item, gymnasium.Env)}
    rebuilt = [item for item in objects if isinstance(item, EzPickle)]
    # `deepcopy` substitutes these placeholders, which are filled below.
    memo: dict[int, object] = {id(item): object.__new__(type(item)) for item in rebuilt}
    # An exhausted generator has no state to copy. `gymnasium.make_vec` leaves one in a SyncVectorEnv.
    memo |= {id(item): item for item in objects if isinstance(item, GeneratorType) and item.gi_frame is None}
    try:
        env_copy = copy.deepcopy(env, memo)
        for original in rebuilt:
            vars(memo[id(original)]).update(copy.deepcopy(vars(original), memo))
        if any(_refers_to_original(item, env_ids) for item in objects):
            for item in objects:
                _rebind_members(memo.get(id(item)), env_ids, memo)
            for item in walk_objects(env_copy):
                if _refers_to_original(item, env_ids):
                    raise ValueError(f"{item} refers to the original object")
    except Exception as error:
        raise UserError(
            f"The {type(env.unwrapped).__name__} object cannot be copied with its current state"
            f" ({summarize_exception(error)}). Pass a factory that builds and configures a new environment on each"
            " call: env=make_env, not env=make_env()."
        ) from error
    return env_copy


def list_layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Return the wrappers of `env` from the outermost inward, and then the base environment."""
    return [env, *list_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def walk_objects(root: object, excluded: Iterable[object] = ()) -> Iterator[object]:
    """Yield each object that attributes and containers make reachable from `root` without passing `excluded`."""
    stack, visited = [root], set(map(id, excluded))
    while stack:
        item = stack.pop()
        if id(item) in visited or isinstance(item, int | float | str | type | ModuleType):
            continue
        visited.add(id(item))
        yield item
        if isinstance(item, dict):
            stack += item.values()
        elif isinstance(item, list | tuple):
            stack += item
        elif isinstance(item, partial):
            stack += [item.func, item.args, item.keywords]
        elif isinstance(item, MethodType):
            stack.append(item.__self__)
        elif not isinstance(item, FunctionType):
            stack += getattr(item, "__dict__", {}).values()


def _is_original(value: object, env_ids: set[int]) -> bool:
    """Return whether `value` is one of the original environments, or a bound method of one."""
    return id(value.__self__ if isinstance(value, MethodType) else value) in env_ids


def _get_cell_contents(cell: CellType) -> object:
    with suppress(ValueError):  # The variable is unassigned.
        return cell.cell_contents
    return None


def _refers_to_original(function: object, env_ids: set[int]) -> bool:
    """Return whether `function` is a function with an original environment in its closure, globals or defaults."""
    if not isinstance(function, FunctionType):
        return False
    values = [
        *map(_get_cell_contents, function.__closure__ or ()),
        *map(function.__globals__.get, function.__code__.co_names),
        *(function.__defaults__ or ()),
    ]
    return any(_is_original(value, env_ids) for value in values)


def _rebind_members(container: object, env_ids: set[int], memo: dict[int, object]) -> None:
    """In a copied list, dict or object, replace each function that refers to an original environment."""
    members: Any = container if isinstance(container, list | dict) else getattr(container, "__dict__", {})
    for key, value in list(enumerate(members) if isinstance(members, list) else members.items()):
        if _refers_to_original(value, env_ids):
            members[key] = _rebind_function(value, env_ids, memo)


def _rebind_function(function: FunctionType, env_ids: set[int], memo: dict[int, object]) -> FunctionType:
    """Return `function` with the copies of the environments in place of the originals."""

    def substitute(value: object) -> object:
        return copy.deepcopy(value, memo) if _is_original(value, env_ids) else value

    closure = tuple(
        CellType(substitute(cell.cell_contents)) if _is_original(_get_cell_contents(cell), env_ids) else cell
        for cell in function.__closure__ or ()
    )
    namespace = function.__globals__
    if names := [name for name in function.__code__.co_names if _is_original(namespace.get(name), env_ids)]:
        namespace = namespace | {name: substitute(namespace[name]) for name in names}
    defaults = tuple(map(substitute, function.__defaults__ or ()))
    rebound = FunctionType(function.__code__, namespace, function.__name__, defaults, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound
