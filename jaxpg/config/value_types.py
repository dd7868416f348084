"""The annotated types of settings, and the command-line notation that each accepts, such as 500k or 64x64."""

import datetime
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Literal

from annotated_types import Interval

from jaxpg.config.immutable import freeze_value
from jaxpg.config.setting import ParseWith, normalize_keyword
from jaxpg.errors import make_unknown_name_error

MAX_INT32 = 2**31 - 1
MAX_LAYERS = 64
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_MAX_EXPONENT = 100
# `Path` reduces "gs://bucket" to "gs:/bucket". A single letter before the colon is a Windows drive.
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")

BUILT_IN_NETWORKS = ("auto", "mlp", "cnn", "nature", "gru")


def _parse_number(value: object, description: str = "a number") -> Decimal:
    """Parses 500000, 500_000, 5e5, 500k and 0.5M as the same exact number."""
    text = str(value).strip().lower()
    multiplier = _MULTIPLIERS.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if multiplier > 1 else text)
        if number.is_finite() and abs(number.adjusted()) < _MAX_EXPONENT and isinstance(value, str | numbers.Real):
            return number * multiplier
    except InvalidOperation:
        pass
    raise ValueError(f"must be {description}")


def _parse_integer(value: object) -> int:
    number = _parse_number(value, "an integer")
    if number != int(number):
        raise ValueError("must be an integer")
    return int(number)


def _parse_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_local_path(value: object) -> object:
    path = _parse_path(value)
    if isinstance(path, str) and _URL_PATTERN.match(path) and not os.path.exists(path):
        raise ValueError("must be a local path (mount the remote storage, or copy the output there afterwards)")
    return path


def _parse_label(value: object) -> object:
    """Accepts the number or date that TOML makes of an unquoted column index or timestamp."""
    return str(value) if isinstance(value, numbers.Real | datetime.date) else value


def _parse_code(value: object) -> object:
    if isinstance(value, numbers.Number | list | Mapping):
        raise ValueError("must be a name, module:name or an object")
    return value.strip() if isinstance(value, str) else value


def _parse_network(value: object) -> object:
    if not isinstance(value, str) or ":" in value:
        return _parse_code(value)
    if normalize_keyword(value) not in BUILT_IN_NETWORKS:
        raise make_unknown_name_error("--network", value, BUILT_IN_NETWORKS)
    return normalize_keyword(value)


def _to_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_widths(value: object) -> list[str]:
    widths = [part for item in _to_list(value) for part in re.split(r"[\sx,]+", str(item).strip("[]() ")) if part]
    if not 1 <= len(widths) <= MAX_LAYERS:
        raise ValueError(f"must be 1 to {MAX_LAYERS} layer widths, such as 64 64")
    return widths


def parse_names(value: object) -> list[object]:
    """Splits a string, or each string of a list, at its commas."""
    parts = [part for item in _to_list(value) for part in (item.split(",") if isinstance(item, str) else [item])]
    return [name for part in parts if (name := part.strip() if isinstance(part, str) else part) != ""]


def parse_literal(text: str) -> object:
    """Returns the number, boolean or TOML value that `text` spells, or else the stripped text."""
    text = text.strip()
    parsers = (int, float, lambda _: tomllib.loads(f"x={text.lower() if text.isalpha() else text}")["x"])
    for parse in parsers:
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def freeze_parameter(value: object) -> object:
    """Returns an environment parameter as an immutable value. An array becomes nested lists."""
    return freeze_value(value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value)


def parse_assignments(value: object) -> dict[str, object]:
    """Returns a dict from a mapping, or from one or more "name=value" strings, whose values stay strings."""
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) for name in value):
            raise ValueError("must have strings as names")
        return dict(value)
    assignments: dict[str, object] = {}
    for item in _to_list(value):
        name, separator, text = item.partition("=") if isinstance(item, str) else ("", "", "")
        if not separator or not name.strip():
            raise ValueError("takes name=value")
        if name.strip() in assignments:
            raise ValueError(f"must name {name.strip()} only once")
        assignments[name.strip()] = text
    return assignments


def _parse_parameters(value: object) -> dict[str, object]:
    is_text = not isinstance(value, Mapping)
    return {
        name: freeze_parameter(parse_literal(str(item)) if is_text else item)
        for name, item in parse_assignments(value).items()
    }


Integer = Annotated[int, ParseWith(_parse_integer)]
PositiveInt = Annotated[Integer, Interval(ge=1, le=MAX_INT32)]
NonNegativeInt = Annotated[Integer, Interval(ge=0, le=MAX_INT32)]
Float = Annotated[float, ParseWith(_parse_number)]
PositiveFloat = Annotated[Float, Interval(gt=0)]
NonNegativeFloat = Annotated[Float, Interval(ge=0)]
Fraction = Annotated[Float, Interval(ge=0, le=1)]
Auto = Annotated[Literal["auto"], ParseWith(normalize_keyword)]

Label = Annotated[str, ParseWith(_parse_label)]
PathString = Annotated[str, ParseWith(_parse_path)]
LocalPath = Annotated[str, ParseWith(_parse_local_path)]
PathOrObject = Annotated[object, ParseWith(_parse_path)]
NameOrObject = Annotated[object, ParseWith(_parse_code)]
Factory = Annotated[str | Callable[..., object], ParseWith(_parse_code)]
NetworkFactory = Annotated[str | Callable[..., object], ParseWith(_parse_network)]

Names = Annotated[tuple[str, ...], ParseWith(parse_names)]
LayerWidths = Annotated[tuple[Annotated[Integer, Interval(ge=1, le=16_384)], ...], ParseWith(_parse_widths)]
Assignments = Annotated[dict[str, object], ParseWith(parse_assignments)]
Parameters = Annotated[Mapping[str, object], ParseWith(_parse_parameters)]
