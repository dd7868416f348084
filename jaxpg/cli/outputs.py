"""Checking the file that a command is about to write, before any slow work."""

from collections.abc import Sequence
from pathlib import Path

from jaxpg.errors import UserError
from jaxpg.storage.atomic import require_local_path
from jaxpg.storage.outputs import require_replaceable


def require_output_file(path: Path, command: str, flag: str, suffixes: Sequence[str]) -> None:
    """Checks that `command` may write `path`, and that the file name does not promise another format.

    Args:
        path: The output file.
        command: The command's name, such as "report".
        flag: The flag that gave `path`.
        suffixes: The valid lowercase suffixes, the usual one first. A name without a suffix is valid too.

    Raises:
        UserError: `path` is a URL, holds a file that `command` did not write, or has another suffix.
    """
    require_local_path(path)
    require_replaceable(path, command, flag)
    if path.suffix and path.suffix.lower() not in suffixes:
        raise UserError(
            f"{flag} {path} ends in {path.suffix}, but jaxpg.{command} writes a {suffixes[0]} file here."
            f" Use {flag} {path.with_suffix(suffixes[0])}."
        )
