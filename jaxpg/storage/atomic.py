"""Atomic writes: a file or directory appears under its name only when it is complete and flushed to disk."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jaxpg.errors import UserError, summarize_exception

# Some network and FUSE file systems do not implement fsync, above all on directories, and report it by these codes.
_FSYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
# TensorStore and Polars report the operating system's error only in the message.
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded|File too large")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content`, bytes or text to encode as UTF-8, through `write_file_atomically`."""
    with write_file_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary staging file, which is flushed and replaces `path` if the block succeeds.

    Args:
        path: The file to create or replace. Missing parent directories are created.

    Raises:
        UserError: The file cannot be written. An existing file is then unchanged.
    """
    require_local_path(path)
    staging_path = path.parent / f".{secrets.token_hex(8)}.partial"
    with wrap_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with staging_path.open("xb") as file:
                if path.is_file():
                    with suppress(OSError):  # not every file system has permission bits
                        shutil.copymode(path, staging_path)
                yield file
                file.flush()
                sync_descriptor(file.fileno())
            staging_path.replace(path)
            _sync_path(path.parent)
        finally:
            with suppress(OSError):
                staging_path.unlink()


@contextmanager
def write_directory_atomically(path: Path, staging_name: str | None = None) -> Iterator[Path]:
    """Yield an empty staging directory, which is flushed and renamed to `path` if the block succeeds.

    The caller must hold the lock of the enclosing run directory, because a staging directory that a killed process
    left behind is deleted.

    Args:
        path: The directory to create. Its parent must exist, and it must not.
        staging_name: The staging directory's name, beside `path`. The default is `.NAME.partial`.

    Raises:
        UserError: The block or the rename failed. Nothing is left behind.
    """
    staging_path = path.with_name(staging_name or f".{path.name}.partial")
    with wrap_write_errors(path, Exception):
        try:
            shutil.rmtree(staging_path, ignore_errors=True)
            staging_path.mkdir()
            yield staging_path
            for entry in (*staging_path.rglob("*"), staging_path):
                _sync_path(entry)
            staging_path.rename(path)
            _sync_path(path.parent)
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)


@contextmanager
def wrap_write_errors(path: Path, error_type: type[Exception] = OSError) -> Iterator[None]:
    """Convert an `error_type` raised in the block to a `UserError` that names `path`, the cause and the remedy."""
    try:
        yield
    except UserError:
        raise
    except error_type as error:
        if disk_full := _DISK_FULL.search(str(error)):
            remedy = "Free some disk space; saved checkpoints are intact, and --resume continues from the latest"
            raise UserError(f"Cannot write {path}: {disk_full[0]}. {remedy}.") from error
        raise UserError(f"Cannot write {path}: {describe_error(error)}. Check the path.") from error


def describe_error(error: BaseException) -> str:
    """Return the operating system's message for `error` if it has one, and otherwise its type and first line."""
    return getattr(error, "strerror", None) or summarize_exception(error)


def require_local_path(path: Path) -> None:
    """Raise a `UserError` if `path` was made from a URL, which `Path` turns into a directory such as `gs:`."""
    if len(path.parts) > 1 and re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]+:", path.parts[0]):
        url = f"{path.parts[0]}//{'/'.join(path.parts[1:])}"
        raise UserError(f"{url} is a URL, and jaxpg writes only to local paths. Use a local path or a mounted bucket.")


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file or directory to disk, where its file system supports that."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED:
            raise


def _sync_path(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
