"""Writing rows of metrics to metrics.csv and TensorBoard, and reading them back."""

import csv
import io
import logging
import re
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxpg.errors import UserError
from jaxpg.imports import import_without
from jaxpg.storage.atomic import sync_descriptor, wrap_write_errors
from jaxpg.storage.run_directory import EVENTS, METRICS, RunDirectory, quarantine_path
from jaxpg.types import Columns

INTEGER_COLUMNS = ("stage", "run", "seed", "step", "episodes", "updates")

# A spreadsheet evaluates such a cell unless an apostrophe precedes it. Apostrophes that are already there match too,
# which makes the escaping reversible.
_FORMULA_PREFIX = re.compile(r"'*(\s*[=+\-@]|[\t\r\n])")

logger = logging.getLogger("jaxpg")


class AppendOnlyFile:
    """A file that only grows, and that a resume truncates to the mark stored in the checkpoint.

    Args:
        path: The file. If its content does not match `mark`, it is quarantined and a new file is started.
        mark: The size and CRC-32 from `get_mark`, or None to start empty.
    """

    def __init__(self, path: Path, mark: list[int] | None) -> None:
        self.path = path
        self.size, self._checksum = mark or (0, 0)
        with wrap_write_errors(path):
            try:
                content = path.read_bytes()[: self.size]
            except FileNotFoundError:
                content = None
            if self.size and (content is None or (len(content), zlib.crc32(content)) != (self.size, self._checksum)):
                outcome = "is missing" if content is None else f"is kept as {quarantine_path(path).name}"
                logger.warning("%s does not match the checkpoint and %s. Starting a new file.", path, outcome)
                self.size = self._checksum = 0
            self._file = path.open("ab", buffering=0)
            self._file.truncate(self.size)

    def append(self, content: bytes) -> None:
        """Write all of `content` at the end of the file."""
        with wrap_write_errors(self.path):
            written_size = 0
            while written_size < len(content):
                written_size += self._file.write(content[written_size:])
        self.size += len(content)
        self._checksum = zlib.crc32(content, self._checksum)

    def get_mark(self) -> list[int]:
        """Flush the file to disk, and return its size and CRC-32."""
        with wrap_write_errors(self.path):
            sync_descriptor(self._file.fileno())
        return [self.size, self._checksum]

    def close(self) -> None:
        """Close the file."""
        self._file.close()


class MetricWriter:
    """Writes every run's rows to metrics.csv, and the mean over the seeds of each sweep point to TensorBoard.

    Args:
        run_directory: Where to write. The files stay open, so they follow a rename.
        marks: The result of `get_marks` from the checkpoint being resumed, or {} for a new run.
        labels: The TensorBoard tag suffix of each sweep point, "" without a sweep.
        seed_count: The number of consecutive runs that belong to each sweep point.
    """

    def __init__(
        self, run_directory: RunDirectory, marks: dict[str, list[int]], labels: list[str], seed_count: int
    ) -> None:
        # These optional imports would cost over a second and hundreds of megabytes.
        tensorboard = import_without("tensorboardX", "torch", "boto3", "google.cloud.storage")
        self._event_type = tensorboard.proto.event_pb2.Event
        self._compute_masked_crc = tensorboard.record_writer.masked_crc32c
        self._labels, self._seed_count = labels, seed_count
        self._csv_file = AppendOnlyFile(run_directory.path / METRICS, marks.get(METRICS))
        self._event_file = AppendOnlyFile(run_directory.path / EVENTS, marks.get(EVENTS))
        self._column_names: list[str] = []
        self._omitted_names: set[str] = set()
        if self._csv_file.size:
            with (run_directory.path / METRICS).open(encoding="utf-8", newline="") as file:
                self._column_names = _read_header(file)
        if not self._event_file.size:
            first_event = self._event_type(wall_time=time.time(), file_version="brain.Event:2")
            self._append_event(first_event.SerializeToString())

    def write(self, columns: Columns, position: int) -> None:
        """Append rows. The first call on a new file fixes the columns of metrics.csv.

        Args:
            columns: At least one row, with a "run" column in ascending order. NaN and absent columns are left empty.
            position: TensorBoard's step for these rows.
        """
        self._append_rows(columns)
        self._append_event(self._serialize_means(columns, position))

    def get_marks(self) -> dict[str, list[int]]:
        """Flush both files to disk, and return the size and CRC-32 of each by file name."""
        return {METRICS: self._csv_file.get_mark(), EVENTS: self._event_file.get_mark()}

    def close(self) -> None:
        """Close both files."""
        self._csv_file.close()
        self._event_file.close()

    def _append_rows(self, columns: Columns) -> None:
        header = "" if self._csv_file.size else _format_header(columns)
        self._column_names = self._column_names or list(columns)
        if new_names := columns.keys() - self._column_names - self._omitted_names:
            logger.warning("%s has no column for %s; see TensorBoard for those.", METRICS, ", ".join(sorted(new_names)))
            self._omitted_names |= new_names
        row_count = len(columns["run"])
        cells = [_format_cells(name, columns.get(name, np.full(row_count, np.nan))) for name in self._column_names]
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(zip(*cells, strict=True))
        self._csv_file.append((header + buffer.getvalue()).encode())

    def _serialize_means(self, columns: Columns, position: int) -> bytes:
        event = self._event_type(wall_time=time.time(), step=position)
        point_indices, start_rows = np.unique(columns["run"] // self._seed_count, return_index=True)
        suffixes = [f"/{self._labels[index]}" if self._labels[index] else "" for index in point_indices]
        # Each stage counts its steps from 0, so it needs tags of its own.
        stage_suffix = f"/stage {columns['stage'][0]}" if "stage" in columns else ""
        for name, values in columns.items():
            if name in INTEGER_COLUMNS:
                continue
            is_present = ~np.isnan(values)
            totals = np.add.reduceat(np.where(is_present, values, 0), start_rows, dtype=float)
            counts = np.add.reduceat(is_present, start_rows, dtype=int)
            for suffix, total, count in zip(suffixes, totals.tolist(), counts.tolist(), strict=True):
                if count:
                    event.summary.value.add(tag=name + suffix + stage_suffix, simple_value=total / count)
        return event.SerializeToString()

    def _append_event(self, payload: bytes) -> None:
        """Frame `payload` as a TFRecord. TensorBoard's own writer cannot append to a file, which a resume needs."""
        length = len(payload).to_bytes(8, "little")
        parts = (part + self._compute_masked_crc(part).to_bytes(4, "little") for part in (length, payload))
        self._event_file.append(b"".join(parts))


def _format_cells(name: str, values: np.ndarray) -> list[str]:
    template = "%d" if name in INTEGER_COLUMNS else "%.7g"
    return [template % value if value == value else "" for value in values.tolist()]


def _format_header(names: Iterable[str]) -> str:
    buffer = io.StringIO()
    # With its default line terminator, the writer quotes both carriage returns and line feeds.
    csv.writer(buffer).writerow(f"'{name}" if _FORMULA_PREFIX.match(name) else name for name in names)
    return buffer.getvalue().removesuffix("\r\n") + "\n"


def _read_header(lines: Iterable[str]) -> list[str]:
    cells = next(csv.reader(lines), [])
    return [cell.removeprefix("'") if _FORMULA_PREFIX.match(cell) else cell for cell in cells]


def concatenate_rows(rows: list[Columns]) -> Columns:
    """Concatenate batches of rows that have the same columns. No batches give {}."""
    return {name: np.concatenate([batch[name] for batch in rows]) for name in rows[0]} if rows else {}


def read_metrics(path: Path) -> Columns:
    """Read metrics.csv of the run directory `path`, without a last line that is still being written.

    Returns:
        int64 arrays for `INTEGER_COLUMNS` and float64 arrays for the others, with NaN for empty cells; {} if there are
        no rows.

    Raises:
        UserError: The file cannot be read or parsed.
    """
    csv_path = path / METRICS
    try:
        with csv_path.open(encoding="utf-8-sig", newline="") as file:
            names = _read_header(file)
            lines = [line for line in file if line.endswith("\n") and not line.isspace()]
        if not lines:
            return {}
        values = np.loadtxt(lines, delimiter=",", quotechar='"', ndmin=2, converters=lambda cell: float(cell or "nan"))
        columns = dict(zip(names, values.T, strict=True))
        with np.errstate(invalid="raise"):
            return columns | {name: columns[name].astype(np.int64) for name in INTEGER_COLUMNS if name in columns}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UserError(f"Cannot read {csv_path}: {error.strerror}. Fix that and try again.") from error
    except (ValueError, FloatingPointError, csv.Error) as error:
        raise UserError(f"{csv_path} is not as training wrote it ({error}). Restore the original.") from error
