"""Files that commands write outside a run directory. Each has a signature, so that a command replaces only its own."""

import mmap
from pathlib import Path

from jaxpg.errors import UserError
from jaxpg.storage.atomic import require_local_path, wrap_write_errors


def get_signature(command: str) -> str:
    """Return the text that `python -m jaxpg.<command>` embeds in its output files."""
    return f"Written by python -m jaxpg.{command}, which may replace this file."


def require_replaceable(path: Path, command: str, flag: str = "--out") -> None:
    """Check that a command may write to `path`.

    Args:
        path: The output file.
        command: The command's name, such as "export".
        flag: The flag that gave `path`, for the error message.

    Raises:
        UserError: `path` exists, and is neither an empty file nor one that contains the command's signature.
    """
    require_local_path(path)
    with wrap_write_errors(path):
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            return
        if not path.is_file():
            raise UserError(f"{path} is not a plain file. Pass a file path to {flag}.")
        if not size:
            return
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(get_signature(command).encode()) < 0:
                raise UserError(f"{path} exists and is not from jaxpg.{command}. Delete it, or choose another {flag}.")
