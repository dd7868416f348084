"""Read-only containers for the values of a `Config`.

They subclass `dict` and `list`, so they compare equal to the containers they were built from and serialize as JSON.
"""

from collections.abc import Hashable, Mapping
from typing import NoReturn


def _reject_mutation(*arguments: object, **options: object) -> NoReturn:
    raise TypeError("A Config is immutable. Use config.replace(name=value), which returns a new Config.")


class FrozenDict[Key, Value](dict[Key, Value]):
    """A `dict` whose mutating methods raise TypeError."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[type, tuple[dict[Key, Value]]]:
        return type(self), (dict(self),)


class FrozenList[Value](list[Value]):
    """A `list` whose mutating methods raise TypeError."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[type, tuple[list[Value]]]:
        return type(self), (list(self),)


def is_mapping(value: object) -> bool:
    """Whether `value` is a plain or frozen dict. An instance of any other subclass is a user's object."""
    return type(value) in (dict, FrozenDict)


def is_sequence(value: object) -> bool:
    """Whether `value` is a plain tuple, or a plain or frozen list. A named tuple is a user's object."""
    return type(value) in (tuple, list, FrozenList)


def freeze_value(value: object) -> object:
    """Returns `value` with every nested dict, list and set made read-only. Other objects are kept by reference."""
    if isinstance(value, dict) and is_mapping(value):
        return FrozenDict({key: freeze_value(item) for key, item in value.items()})
    if isinstance(value, list | tuple) and is_sequence(value):
        return (tuple if isinstance(value, tuple) else FrozenList)(map(freeze_value, value))
    return frozenset(value) if type(value) is set else value


def unfreeze_value(value: object) -> object:
    """Returns `value` with a new, mutable container in place of every nested `FrozenDict` and `FrozenList`."""
    if isinstance(value, FrozenDict):
        return {key: unfreeze_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and is_sequence(value):
        return (tuple if isinstance(value, tuple) else list)(map(unfreeze_value, value))
    return value


def make_comparison_key(value: object) -> Hashable:
    """Returns a hashable key for a frozen value. Unhashable objects, such as data frames, compare by identity."""
    if isinstance(value, Mapping) and is_mapping(value):
        return dict, frozenset((key, make_comparison_key(item)) for key, item in value.items())
    if isinstance(value, list | tuple) and is_sequence(value):
        return isinstance(value, tuple), tuple(map(make_comparison_key, value))
    if isinstance(value, float):
        return float, repr(value)  # NaN equals NaN
    try:
        hash(value)
    except TypeError:
        return object, id(value)
    return type(value), value
