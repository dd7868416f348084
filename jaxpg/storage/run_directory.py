"""The run directory: its file names, its lock, its current location, and its config and summary."""

import itertools
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxpg.config.files import check_format, read_config, to_plain_value
from jaxpg.config.schema import Config
from jaxpg.errors import UserError
from jaxpg.storage.atomic import require_local_path, wrap_write_errors

CONFIG = "config.toml"
SUMMARY = "summary.json"
METRICS = "metrics.csv"
CHECKPOINTS = "checkpoints"
EVENTS = "events.out.tfevents.jaxpg"
LOCK = ".lock"


class RunDirectory:
    """An open directory, which is tracked through renames of itself and of its parents.

    Args:
        path: An existing directory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._identity = path.stat()
        # Windows cannot open a directory, and does not rename one that contains an open file.
        self._descriptor = None if sys.platform == "win32" else os.open(path, os.O_RDONLY)

    @property
    def path(self) -> Path:
        """The current location. Read it before every write. After `close` it is the last known location.

        Raises:
            UserError: The directory was deleted, or moved to another file system.
        """
        if not self._update_path():
            raise UserError(
                f"The run directory {self._path} was deleted or moved to another file system during training. If it"
                " was moved, continue with --resume and its new path."
            )
        return self._path

    def close(self) -> None:
        """Stop tracking the directory."""
        if self._descriptor is not None:
            self._update_path()
            os.close(self._descriptor)
            self._descriptor = None

    def _update_path(self) -> bool:
        """Follow a rename, and return whether the directory still exists."""
        if self._descriptor is None or self._is_located_at(self._path):
            return True
        with suppress(OSError):
            if self._is_located_at(path := _get_descriptor_path(self._descriptor)):
                self._path = path
                return True
        return False

    def _is_located_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._identity)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # no evidence of a rename; if the error persists, the next write reports it
            return True


def _get_descriptor_path(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}").readlink()


@contextmanager
def lock_run_directory(path: Path) -> Iterator[RunDirectory]:
    """Create `path` if necessary and hold its exclusive lock, which the operating system releases if the process dies.

    Raises:
        UserError: Another process holds the lock, or `path` is not writable.
    """
    import filelock

    require_local_path(path)
    lock = filelock.FileLock(path / LOCK, blocking=False)
    with wrap_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        run_directory = RunDirectory(path)
    try:
        with wrap_write_errors(path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UserError(f"Another process is training in {path}. Wait for it, or stop it.") from None
        yield run_directory
    finally:
        lock.release()
        run_directory.close()


@contextmanager
def create_run_directory(path: Path) -> Iterator[RunDirectory]:
    """Create and lock the directory of a new run. If the block fails before it stores a result, undo that.

    Raises:
        UserError: `path` already contains a run, is locked or is not writable.
    """
    created_paths = [directory for directory in (path, *path.parents) if not os.path.exists(directory)]
    try:
        with lock_run_directory(path) as run_directory:
            require_no_run(path)
            try:
                yield run_directory
            except BaseException:
                with suppress(OSError, UserError):
                    _remove_run_without_results(run_directory.path)
                raise
    finally:
        for directory in created_paths:
            with suppress(OSError):  # rmdir removes only empty directories
                directory.rmdir()


def _remove_run_without_results(path: Path) -> None:
    names = set(os.listdir(path))
    if CHECKPOINTS in names and not os.listdir(path / CHECKPOINTS):  # the first save failed
        (path / CHECKPOINTS).rmdir()
        names.remove(CHECKPOINTS)
    if CHECKPOINTS not in names and not (METRICS in names and (path / METRICS).stat().st_size):
        for name in names & {CONFIG, METRICS, EVENTS, LOCK}:
            (path / name).unlink()


def make_run_directory_name(config: Config) -> str:
    """Return the default output directory, `runs/ALGO-ENV-DATE-TIME-XXXX`."""
    task_name = re.sub(r"[^\w.-]+", "-", str(to_plain_value(config.env)) if config.uses("env") else "log")
    # The random suffix separates commands that start in the same second.
    return f"runs/{config.algo}-{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def require_no_run(path: Path) -> None:
    """Raise a `UserError` unless a new run can be stored in `path` without overwriting another."""
    require_local_path(path)
    with wrap_write_errors(path):
        if os.path.isfile(path):
            raise UserError(f"{path} is a file. Pass a directory to --out.")
        with suppress(FileNotFoundError):
            if {CONFIG, SUMMARY, METRICS, CHECKPOINTS} & set(os.listdir(path)):
                raise UserError(
                    f"{path} already holds a run. Continue it with --resume {path}, or choose another --out."
                )


def quarantine_path(path: Path) -> Path:
    """Rename a corrupt or edited file or directory to `NAME.set-aside-N`, which nothing reads, and return that path."""
    with wrap_write_errors(path):
        existing_names = set(os.listdir(path.parent))
        names = (f"{path.name}.set-aside-{number}" for number in itertools.count(1))
        return path.rename(path.with_name(next(name for name in names if name not in existing_names)))


def read_stored_config(path: Path) -> Config:
    """Read the config of the run directory `path`.

    Raises:
        UserError: `path` contains no run, or a run in a newer format.
    """
    if not os.path.isfile(path / CONFIG):
        raise UserError(f"{path} holds no run: it has no {CONFIG}. Pass the run directory that training printed.")
    read_stored_summary(path)
    return read_config(path / CONFIG)


def read_stored_summary(path: Path) -> dict[str, Any] | None:
    """Read the summary of the run directory `path`.

    Returns:
        The JSON object. None if training has not finished or the file is corrupt, in which case a resume rewrites it.

    Raises:
        UserError: The file cannot be read, or has a newer format.
    """
    try:
        summary = json.loads((path / SUMMARY).read_bytes())
        version = summary["format"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    except OSError as error:
        raise UserError(f"Cannot read {path / SUMMARY}: {error.strerror}. Fix that and try again.") from error
    check_format(version, path)
    return summary


def format_strict_json(value: object) -> str:
    """Serialize `value` as standard JSON, in which NaN and the infinities become strings."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=1)
