"""Settings as TOML and JSON, and the format version of everything that a run directory stores."""

import tomllib
from pathlib import Path

import tomli_w

from jaxpg.config.encoding import OBJECT_PREFIX, PlainValue, encode_text, encode_value, format_object_name
from jaxpg.config.schema import BUDGET_UNITS, SETTINGS, Config
from jaxpg.errors import UserError

__all__ = [
    "FORMAT",
    "OBJECT_PREFIX",
    "check_format",
    "format_config",
    "get_stored_settings",
    "read_config",
    "to_plain_value",
]

FORMAT = 2
# These describe one launch: a config that repeats a run must not reuse its directory, hosts or devices.
_LAUNCH_SETTINGS = ("out", "coordinator", "processes", "process_id", "devices")


def check_format(version: object, path: Path) -> None:
    """Raises UserError unless this release can read format `version`, which the file at `path` declares."""
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(f"{path} has the newer format {version}; this jaxpg reads up to {FORMAT}. Upgrade jaxpg.")


def read_config(path: Path) -> Config:
    """Reads a TOML file of settings, whose keys may be spelled with hyphens or underscores. Nothing is imported.

    Raises:
        UserError: The file is unreadable, or has an invalid setting. The message names the file.
    """
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}.") from error
    settings = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise UserError(f"{path} gives one setting twice, in different spellings. Keep one.")
    check_format(settings.pop("format", FORMAT), path)
    try:
        return Config.from_stored_settings(settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _encode_sweep(sweep: dict[str, tuple[object, ...]]) -> PlainValue:
    encoded = {name: [_encode_setting(name, value) for value in values] for name, values in sweep.items()}
    # TOML moves an array of tables behind the other keys, but a sweep's order numbers its runs.
    if any(all(isinstance(value, dict) for value in values) for values in encoded.values()):
        return {"$dict": [[name, values] for name, values in encoded.items()]}
    return {**encoded}


def _encode_setting(name: str, value: object) -> PlainValue:
    """Encodes a setting, or an environment parameter if `name` is not a setting."""
    if name not in SETTINGS or name == "env_param":
        return encode_value(value)
    if name == "sweep" and isinstance(value, dict):
        return _encode_sweep(value)
    if isinstance(value, tuple) and isinstance(SETTINGS[name].default, tuple):
        return [encode_value(item) for item in value]
    if isinstance(value, str):
        return encode_text(value)
    return value if isinstance(value, int | float) else format_object_name(value)


def get_stored_settings(config: Config) -> dict[str, PlainValue]:
    """Returns every setting that the algorithm uses, in a form that both TOML and JSON hold.

    `Config.from_stored_settings` is the inverse. A user's object is stored as "object:Name".
    """
    omitted = {*_LAUNCH_SETTINGS, *(unit for unit in BUDGET_UNITS if not getattr(config, unit))}
    names = [name for name in SETTINGS if config.uses(name) and name not in omitted]
    return {name: _encode_setting(name, getattr(config, name)) for name in names}


def format_config(config: Config) -> str:
    """Returns the content of a run's config.toml."""
    return tomli_w.dumps({"format": FORMAT, **get_stored_settings(config)})


def to_plain_value(value: object) -> object:
    """Returns `value` for display or for a JSON summary. Unlike `get_stored_settings`, this loses types."""
    if isinstance(value, dict):
        return {str(key): to_plain_value(item) for key, item in value.items()}
    is_gymnax_pair = isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "default_params")
    if isinstance(value, list | tuple) and not is_gymnax_pair:
        return [to_plain_value(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else format_object_name(value)
