"""A lossless encoding of Python values in the subset that TOML and JSON share.

A value that one of the formats lacks becomes a table with one tag as its key, such as `{"$tuple": [1, 2]}`.
A user's object cannot be stored: it becomes the string "object:Name".
"""

import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxpg.config.immutable import is_mapping, is_sequence
from jaxpg.errors import UserError

OBJECT_PREFIX = "object:"

type PlainValue = bool | int | float | str | list[PlainValue] | dict[str, PlainValue]


class ObjectPlaceholder(str):
    """The name, as "object:Name", that a stored config has in place of a user's object."""

    __slots__ = ()


def format_object_name(value: object) -> str:
    """Returns "object:Name". A pair from `gymnax.make` is named after its environment."""
    if isinstance(value, tuple) and value:
        value = value[0]
    return f"{OBJECT_PREFIX}{getattr(value, '__name__', type(value).__name__)}"


def encode_text(text: str) -> PlainValue:
    """Returns `text`, or its tagged bytes if it has surrogates, as a file name that is not UTF-8 does."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return {"$surrogates": text.encode(errors="surrogatepass").hex()}
    return str(text)


def encode_value(value: object) -> PlainValue:
    """Returns the stored form of `value`, which `decode_value` inverts."""
    match value:
        case None:
            return {"$none": True}
        case ObjectPlaceholder():
            return str(value)
        case str() if type(value) is str:
            encoded = encode_text(value)
            return {"$str": value} if encoded == value and value.startswith(OBJECT_PREFIX) else encoded
        case int() | float() if type(value) in (bool, int, float):
            return value
        case dict() if is_mapping(value):
            if all(type(key) is str and key.isprintable() and not key.startswith("$") for key in value):
                return {key: encode_value(item) for key, item in value.items()}
            return {"$dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
        case list() | tuple() if is_sequence(value):
            items = [encode_value(item) for item in value]
            return {"$tuple": items} if isinstance(value, tuple) else items
        case frozenset():
            return {"$set": sorted(map(encode_value, value), key=repr)}
        case bytes():
            return {"$bytes": value.hex()}
        case Path():
            return {"$path": encode_text(str(value))}
        case datetime.date() | datetime.time() if type(value).__module__ == "datetime":
            return {f"${type(value).__name__}": value.isoformat()}
    return format_object_name(value)


# The argument is the content of a file, whose type is unknown until the decoder has accepted it.
_DECODERS: dict[str, Callable[[Any], object]] = {
    "$none": lambda _: None,
    "$str": str,
    "$surrogates": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    "$dict": lambda pairs: {decode_value(key): decode_value(item) for key, item in pairs},
    "$tuple": lambda items: tuple(map(decode_value, items)),
    "$set": lambda items: frozenset(map(decode_value, items)),
    "$bytes": bytes.fromhex,
    "$path": lambda text: Path(str(decode_value(text))),
    "$date": datetime.date.fromisoformat,
    "$time": datetime.time.fromisoformat,
    "$datetime": datetime.datetime.fromisoformat,
}


def decode_value(value: object) -> object:
    """Inverts `encode_value`. The name of a user's object becomes an `ObjectPlaceholder`.

    Raises:
        UserError: A tag has content that it cannot have.
    """
    if isinstance(value, str) and value.startswith(OBJECT_PREFIX):
        return None if value == f"{OBJECT_PREFIX}NoneType" else ObjectPlaceholder(value)  # None in format 1
    if isinstance(value, list):
        return [decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (tag := next(iter(value))) in _DECODERS:
        try:
            return _DECODERS[tag](value[tag])
        except (TypeError, ValueError) as error:
            raise UserError(f"{value[tag]!r} is not a valid value for {tag}.") from error
    return {key: decode_value(item) for key, item in value.items()}


def find_placeholder(value: object) -> ObjectPlaceholder | None:
    """Returns the first `ObjectPlaceholder` nested in `value`, if there is one."""
    if isinstance(value, dict) and is_mapping(value):
        value = [*value, *value.values()]
    if isinstance(value, frozenset) or (isinstance(value, list | tuple) and is_sequence(value)):
        return next(filter(None, map(find_placeholder, value)), None)
    return value if isinstance(value, ObjectPlaceholder) else None
