"""The files of one checkpoint: arrays stored by Orbax, and a JSON record with their checksum. Nothing is pickled."""

import errno
import glob
import json
import re
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxpg.config.files import FORMAT, check_format
from jaxpg.errors import UserError
from jaxpg.storage.atomic import describe_error

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

RECORD = "record.json"
ARRAYS = "arrays"
READ_ATTEMPT_COUNT = 2

type Arrays = dict[str, np.ndarray]

# What the parsers raise for missing or malformed content.
_CONTENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError)
_MISSING_FILE_CODES = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
# TensorStore raises ValueError for every failure, with the cause in the message.
_SYSTEM_FAILURE = re.compile(r"OS error (?!2\b)\d+|RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED")


class CorruptCheckpointError(Exception):
    """A checkpoint's files are readable, but incomplete or altered."""


class LayoutEntry(NamedTuple):
    """The position of one array in the flat block of its dtype. It is stored as a JSON list."""

    key: str
    dtype: str
    start: int
    stop: int
    shape: tuple[int, ...]


def write_checkpoint_files(path: Path, record: dict[str, Any], arrays: Arrays) -> None:
    """Write `record` and `arrays` into the empty directory `path`."""
    layout, blocks = _pack_arrays(arrays)
    # The checksum covers the record as a reader sees it, with strings for keys.
    record = json.loads(json.dumps(record | {"layout": layout}))
    if blocks:
        with _open_checkpointer(path) as (checkpointer, arrays_path):
            checkpointer.save(arrays_path, blocks)
    header = {"format": FORMAT, "checksum": _compute_checksum(record, blocks)}
    (path / RECORD).write_text(json.dumps(header | record), encoding="utf-8")


def read_checkpoint_files(path: Path) -> tuple[dict[str, Any], Arrays]:
    """Return the record and the arrays of the checkpoint directory `path`.

    Raises:
        CorruptCheckpointError: Every attempt found content that is missing or malformed, and every file is readable.
        UserError: The format is newer, or the failure is no evidence of corruption.
    """
    errors: list[Exception] = []
    for _ in range(READ_ATTEMPT_COUNT):
        try:
            return _parse_checkpoint_files(path)
        except UserError:
            raise
        except Exception as error:
            errors.append(error)
    system_error = next(filter(None, map(_find_system_error, errors)), None) or _probe_files(path)
    if system_error is not None:
        raise make_read_error(path, system_error) from system_error
    raise CorruptCheckpointError(f"{path} does not read back ({describe_error(errors[-1])})") from errors[-1]


def make_read_error(path: Path, error: BaseException) -> UserError:
    """Return the error for a checkpoint that may be intact but cannot be read at present."""
    return UserError(f"Cannot read {path}: {describe_error(error)}. No checkpoint was changed; fix that and try again.")


def _parse_checkpoint_files(path: Path) -> tuple[dict[str, Any], Arrays]:
    record = json.loads((path / RECORD).read_bytes())
    check_format(record.pop("format"), path)
    layout = [LayoutEntry(*entry) for entry in record["layout"]]
    blocks: Arrays = {}
    if any(entry.stop > entry.start for entry in layout):
        with _open_checkpointer(path) as (checkpointer, arrays_path):
            blocks = jax.tree.map(np.asarray, checkpointer.restore(arrays_path))
    if record.pop("checksum") != _compute_checksum(record, blocks):
        raise ValueError("checksum mismatch")
    del record["layout"]
    return record, _unpack_arrays(layout, blocks)


def _find_system_error(error: BaseException) -> BaseException | None:
    """Return the exception, in the chain of `error`, that shows a failure of the system rather than of the content."""
    if isinstance(error, OSError):
        is_missing = isinstance(error, FileNotFoundError) or error.errno in _MISSING_FILE_CODES
        return None if is_missing else error
    if _SYSTEM_FAILURE.search(str(error)):
        return error
    if error.__cause__ is not None:  # Orbax wraps some errors in a plain Exception
        return _find_system_error(error.__cause__)
    return None if isinstance(error, _CONTENT_ERRORS) else error


def _probe_files(path: Path) -> BaseException | None:
    """Return the first I/O error from reading all files under `path`. Orbax reports an unreadable file as missing."""
    errors: list[OSError] = []
    for directory, _, file_names in path.walk(on_error=errors.append):
        for file_name in file_names:
            try:
                with (directory / file_name).open("rb") as file:
                    while file.read(2**20):
                        pass
            except OSError as error:
                errors.append(error)
    return next(filter(None, map(_find_system_error, errors)), None)


def _pack_arrays(arrays: Arrays) -> tuple[list[LayoutEntry], Arrays]:
    """Concatenate the arrays into one flat block for each dtype, because Orbax's cost is mostly per array."""
    layout = []
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for key, array in arrays.items():
        dtype = array.dtype.name
        layout.append(LayoutEntry(key, dtype, sizes[dtype], sizes[dtype] + array.size, array.shape))
        sizes[dtype] += array.size
        if array.size:  # Orbax rejects empty arrays
            # Extension dtypes such as bfloat16 are stored as unsigned integers of the same width.
            is_extension = array.dtype.isbuiltin == 2
            parts[dtype].append(array.ravel().view(f"u{array.itemsize}") if is_extension else array.ravel())
    return layout, {dtype: np.concatenate(dtype_parts) for dtype, dtype_parts in parts.items()}


def _unpack_arrays(layout: list[LayoutEntry], blocks: Arrays) -> Arrays:
    return {
        entry.key: blocks[entry.dtype][entry.start : entry.stop].view(entry.dtype).reshape(entry.shape)
        if entry.stop > entry.start
        else np.empty(entry.shape, entry.dtype)
        for entry in layout
    }


def _compute_checksum(record: dict[str, Any], blocks: Arrays) -> int:
    checksum = zlib.crc32(json.dumps(record).encode())
    for dtype in sorted(blocks):
        checksum = zlib.crc32(blocks[dtype].data, checksum)
    return checksum


@contextmanager
def _open_checkpointer(path: Path) -> Iterator[tuple["ocp.Checkpointer", Path]]:
    """Yield a checkpointer, and a path that it can use for the arrays of the checkpoint directory `path`.

    Orbax and TensorStore treat parts of a path as glob patterns or URLs, and recreate a parent directory that was
    renamed. They therefore get a temporary symbolic link instead of `path`.
    """
    import orbax.checkpoint as ocp

    # Each process holds every array, so none waits for another.
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(process_index, {process_index}, f"process{process_index}")
    with ExitStack() as stack:
        path = path.absolute()
        with suppress(OSError):  # without a temporary directory or symbolic links, ordinary paths still work
            link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxpg-"))) / "checkpoint"
            link.symlink_to(path, target_is_directory=True)
            path = link
        # OCDBT's merge step globs the path. The layout without it has no such step, but Orbax then logs a warning.
        use_ocdbt = glob.escape(str(path)) == str(path)
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, multiprocessing_options=options)
        yield stack.enter_context(ocp.Checkpointer(handler, multiprocessing_options=options)), path / ARRAYS
