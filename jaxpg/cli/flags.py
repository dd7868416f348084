"""The command-line flags of the settings, derived from the fields of `Config`."""

import argparse
from collections.abc import Iterable
from functools import cache
from typing import Any

from jaxpg.config.schema import SETTINGS
from jaxpg.config.setting import format_flag
from jaxpg.errors import UserError


def _get_argument_options(default: object) -> dict[str, Any]:
    """Returns the keyword arguments of `add_argument` for a setting with this default."""
    match default:
        case bool():
            return {"action": argparse.BooleanOptionalAction}
        case dict():
            return {"action": "extend", "nargs": "+", "metavar": "NAME=VALUE"}
        case tuple():
            return {"nargs": "+", "metavar": "X"}
    return {"metavar": "X"}


def add_setting_flags(parser: argparse.ArgumentParser, names: Iterable[str] = SETTINGS, title: str = "") -> None:
    """Adds a flag for each setting in `names`, listed under `title` or else under the setting's own section."""
    get_group = cache(parser.add_argument_group)
    for name in names:
        setting = SETTINGS[name]
        get_group(title or setting.section).add_argument(
            format_flag(name), help=setting.help.replace("%", "%%"), **_get_argument_options(setting.default)
        )


def get_given_settings(parsed: argparse.Namespace, names: Iterable[str] = SETTINGS) -> dict[str, object]:
    """Returns the unvalidated values of those flags in `names` that were given."""
    return {name: value for name in names if (value := getattr(parsed, name)) is not None}


def reject_flags(parsed: argparse.Namespace, names: Iterable[str], subject: str) -> None:
    """Raises UserError if one of the flags `names`, which do not apply to `subject`, was given."""
    for name, value in get_given_settings(parsed, names).items():
        if value is not False:
            raise UserError(f"{format_flag(name)} does not apply to {subject}. Remove it.")
