"""Finding the code that a stored config names, so that it is imported only with the user's consent."""

import os
from collections.abc import Collection, Mapping

from jaxpg.config.encoding import OBJECT_PREFIX
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.config.setting import format_flag
from jaxpg.config.value_types import BUILT_IN_NETWORKS
from jaxpg.errors import UserError

# What follows these prefixes of `env` is an id in a library's registry, unless it has another colon.
# A suite that is missing here is treated as a module, which needs --trust-code.
SUITE_PREFIXES = ("gymnasium:", "playground:", "brax:", "jumanji:", "atari:")


def _is_code_reference(name: str, value: str) -> bool:
    if value.startswith(OBJECT_PREFIX):
        return False
    if name == "env":
        return value.count(":") > (1 if value.startswith(SUITE_PREFIXES) else 0)
    return value not in (BUILT_IN_NETWORKS if name == "network" else (SETTINGS[name].default,))


def list_code_references(config: Config) -> list[tuple[str, str]]:
    """Returns `(setting, reference)` for every value, swept ones included, whose use imports a module."""
    return [
        (name, value)
        for name, setting in SETTINGS.items()
        if setting.names_code
        for value in (getattr(config, name), *config.sweep.get(name, ()))
        if isinstance(value, str) and _is_code_reference(name, value)
    ]


def require_trusted_code(
    stored_config: Config,
    given: Mapping[str, object],
    trust_code: bool,
    path: str | os.PathLike[str],
    names: Collection[str] | None = None,
) -> None:
    """Checks that using a stored config imports only code that the user has agreed to run.

    Args:
        stored_config: The config as it was read from storage.
        given: The settings that the user passed, which replace the stored ones. None counts as not given.
        trust_code: Whether the user trusts every stored reference.
        path: Where the config is stored, for the error message.
        names: The settings that are about to be used; default: all.

    Raises:
        UserError: A stored reference is neither trusted nor given again.
    """
    if trust_code:
        return
    overrides = Config(**given)
    trusted = list_code_references(overrides)
    for name, reference in list_code_references(stored_config.replace(**overrides.explicit_values)):
        if (name, reference) not in trusted and (names is None or name in names):
            raise UserError(
                f"{os.fspath(path)} names the code {reference!r} as its {name}, and importing that executes it. If you"
                f" trust it, pass --trust-code (trust_code=True in Python), or give {format_flag(name)} yourself."
            )
