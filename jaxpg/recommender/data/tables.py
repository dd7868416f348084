"""Opening a file or a data frame as one lazy table, whose rows can be traced to their source lines."""

import gzip
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast
from urllib.parse import unquote

import numpy as np
import polars as pl

from jaxpg.errors import UserError, summarize_exception
from jaxpg.recommender.data import delimited
from jaxpg.recommender.data.columns import LogFormat, Sample
from jaxpg.recommender.data.values import Column, cast_to_id, format_id

if TYPE_CHECKING:
    import pandas as pd

ROW = "row"
OVERFLOW = "overflow"
SAMPLE_ROW_COUNT = 200
_ENCODING_REMEDY = "Name its encoding with --encoding, such as cp1252 or utf-16."


@dataclass(frozen=True, eq=False)
class Table:
    """A table whose columns are addressed by index, because Polars reads a name such as `*` as a pattern.

    Attributes:
        rows: The columns "0", "1", ..., a 0-based ROW index and, for delimited text, any extra field in OVERFLOW.
        columns: The distinct name of each column.
        name: The source's name, for messages.
        first_line: The line of a text file on which row 0 starts.
    """

    rows: pl.LazyFrame
    columns: list[str]
    name: str
    has_header: bool = True
    first_line: int | None = None
    notes: tuple[str, ...] = ()

    def count_rows(self, limit: int) -> int:
        """Return the number of rows, reading at most `limit`."""
        return self.rows.head(limit).select(pl.len()).collect(engine="streaming").item()

    def read_sample(self) -> Sample:
        """Return the first rows that are not blank. Raises UserError if there are none."""
        head = self._drop_blank_rows().head(SAMPLE_ROW_COUNT).collect()
        if head.is_empty():
            raise UserError(f"{self.name} has no rows of data.")
        return {name: head[str(index)] for index, name in enumerate(self.columns)}

    def read_columns(self, names: Sequence[str], id_names: Sequence[str] = ()) -> dict[str, Column]:
        """Read the columns `names` in one streaming pass, without the blank rows.

        The columns in `id_names` are read as categorical text, which stores each distinct id once.
        """
        schema = self.rows.collect_schema()
        keys = {name: str(index) for index, name in enumerate(self.columns)}
        expressions = {name: pl.col(keys[name]) for name in names}
        for name in id_names:
            if (dtype := schema[keys[name]]).is_nested():
                raise UserError(f"{name!r} of {self.name} has the type {dtype}. An id must be text or an integer.")
            if not dtype.is_float():  # `cast_to_id` needs the values of a float column
                text = expressions[name].cast(pl.String).str.strip_chars()
                expressions[name] = text.cast(pl.Categorical(pl.Categories.random()))
        overflow = [(pl.col(OVERFLOW).str.strip_chars() != "").fill_null(False)] if OVERFLOW in schema else []
        frame = self._drop_blank_rows().select(ROW, *expressions.values(), *overflow).collect(engine="streaming")
        row_indices = frame[ROW]

        def locate_row(index: int) -> str:
            return self._locate_row(row_indices[index])

        if overflow and frame[OVERFLOW].any():
            raise UserError(
                f"{locate_row(frame[OVERFLOW].arg_true()[0])} has more than the {len(self.columns)} fields of the "
                "first row. Put quotes around a value that contains the separator."
            )
        columns = {name: Column(name, frame[keys[name]], locate_row) for name in names}
        return columns | {name: cast_to_id(columns[name]) for name in id_names}

    def _drop_blank_rows(self) -> pl.LazyFrame:
        is_filled = [
            pl.col(key).str.strip_chars() != "" if dtype == pl.String else pl.col(key).is_not_null()
            for key, dtype in self.rows.collect_schema().items()
            if key != ROW
        ]
        return self.rows.filter(pl.any_horizontal(is_filled))

    def _locate_row(self, row: int) -> str:
        if self.first_line is None:
            return f"Row {row} (counting from 0) of {self.name}"
        if OVERFLOW not in self.rows.collect_schema():  # only delimited text has records of several lines
            return f"Line {self.first_line + row} of {self.name}"
        line_breaks = pl.sum_horizontal(pl.col(pl.String).str.count_matches("\n", literal=True)).sum()
        quoted_line_count = self.rows.head(row).select(line_breaks).collect(engine="streaming").item()
        return f"Line {self.first_line + row + quoted_line_count} of {self.name}"


@contextmanager
def wrap_read_errors(source: object, flag: str) -> Iterator[None]:
    """Convert a library's error while reading `source`, the value of `flag`, to a `UserError`."""
    try:
        yield
    except (pl.exceptions.PolarsError, OSError, EOFError, UnicodeError) as error:
        name = str(source) if isinstance(source, str | os.PathLike) else "the data frame"
        if isinstance(error, UnicodeError) or re.search("utf-?8", str(error), re.IGNORECASE):
            line = _find_invalid_line(Path(name).expanduser()) if isinstance(error, pl.exceptions.PolarsError) else None
            problem = f"Line {line} of {name} is not UTF-8 text" if line else f"{name} is not in the expected encoding"
            raise UserError(f"{problem}. {_ENCODING_REMEDY}") from error
        raise UserError(
            f"Cannot read {flag} {name}: {summarize_exception(error)[:200]}\n"
            "Save it as CSV or Parquet, with one value in each cell."
        ) from error


def _find_invalid_line(path: Path) -> int | None:
    """Return the number of the first line that is not UTF-8, which Polars' error does not give."""
    with suppress(OSError, EOFError), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return next((n for n, line in enumerate(file, 1) if line.decode(errors="ignore").encode() != line), None)
    return None


def open_table(source: object, log_format: LogFormat, flag: str = "--log") -> Table:
    """Open a table. Call this, and read from the table, inside `wrap_read_errors`.

    Args:
        source: A pandas or Polars frame, or the path of delimited text or JSON Lines (either may be gzipped), a JSON
            array, an Excel workbook, a Parquet file or a directory of Parquet files.
        log_format: Its `encoding`, `header` and column flags apply.
        flag: The flag that `source` was given with, for messages.
    """
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _wrap_frame(source, "the data frame")
    if hasattr(source, "reset_index") and hasattr(source, "columns"):
        return _wrap_frame(_convert_pandas_frame(cast("pd.DataFrame", source)), "the data frame")
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"{flag} takes a path, or a pandas or Polars data frame, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _wrap_frame(_scan_parquet_directory(path, flag), path.name)
    if not path.is_file():
        raise UserError(f"There is no file at {str(source)!r}. Give {flag} the path of a CSV, TSV or Parquet file.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _wrap_frame(pl.scan_parquet(path, glob=False), path.name)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return _open_text(_convert_workbook(path), log_format, path.name, separator=",")
    return _open_text(_transcode(path, log_format.encoding), log_format, path.name)


def scan_text_lines(path: Path, encoding: str | None) -> pl.LazyFrame:
    """Return the lines of a text file, in a column named `line`."""
    return _scan_lines(_transcode(path, encoding))


def _scan_lines(source: Path | bytes) -> pl.LazyFrame:
    return pl.scan_lines(source, glob=False).select(pl.col("line").str.strip_prefix("\ufeff"))


def _transcode(path: Path, encoding: str | None) -> Path | bytes:
    """Return a source of UTF-8 text for Polars."""
    if not encoding:
        return path
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=encoding) as file:
            return file.read().encode()
    except LookupError:
        raise UserError(f"--encoding {encoding!r} is not a text encoding. Try cp1252 or utf-16.") from None


def _wrap_frame(frame: pl.DataFrame | pl.LazyFrame, name: str) -> Table:
    names = frame.collect_schema().names()
    if not names:
        raise UserError(f"{name} has no columns.")
    rows = frame.lazy().rename({column: str(index) for index, column in enumerate(names)})
    return Table(rows.with_row_index(ROW), names, name)


def _scan_parquet_directory(directory: Path, flag: str) -> pl.LazyFrame:
    """Skips the marker and checksum files that Spark writes, and reads `name=value` directories as columns."""
    parts = [
        path
        for path in directory.rglob("*")
        if path.suffix in (".parquet", ".pq")
        and path.is_file()
        and not any(name.startswith(("_", ".")) for name in path.relative_to(directory).parts)
    ]
    if not parts:
        raise UserError(f"{directory} is a directory without .parquet files. Give {flag} the path of one file.")
    parts.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
    frames = []
    for path in parts:
        partitions = dict(name.split("=", 1) for name in path.relative_to(directory).parts[:-1] if "=" in name)
        constants = [pl.lit(unquote(value)).alias(name) for name, value in partitions.items()]
        frames.append(pl.scan_parquet(path, glob=False, hive_partitioning=False).with_columns(constants))
    return pl.concat(frames, how="diagonal_relaxed")


def _convert_workbook(path: Path) -> bytes:
    """Return the first sheet that has several columns as CSV, with one line for each of its rows."""
    import fastexcel

    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        load_sheet = partial(workbook.load_sheet, header_row=None, skip_rows=0, dtypes="string")
        sheet = next((x for x in map(load_sheet, workbook.sheet_names) if x.width > 1), None) or load_sheet(0)
    except fastexcel.FastExcelError as error:
        raise UserError(f"{path.name} is an archive or a damaged workbook. Unpack it, or save it as CSV.") from error
    return pl.DataFrame(sheet).write_csv(include_header=False).encode()


def _convert_pandas_frame(frame: "pd.DataFrame") -> pl.DataFrame:
    """Converts column by column through NumPy, because Polars' own conversion needs pyarrow."""
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    columns = {}
    for name, (_, column) in zip(_deduplicate_names(list(map(str, frame.columns))), frame.items(), strict=True):
        values = column.dropna().to_numpy()
        if column.dtype.kind == "M":
            columns[name] = pl.Series(column.to_numpy("datetime64[us]"))
            continue
        if values.dtype.kind in "iufb":
            cells = pl.Series(values)
        elif len(values) and isinstance(values[0], list | tuple | np.ndarray):
            cells = pl.Series([np.asarray(value).tolist() for value in values], strict=False)
        else:
            cells = pl.Series([format_id(value) for value in values], dtype=pl.String)
        is_present = pl.Series(column.notna().to_numpy())
        columns[name] = cells.gather((is_present.cum_sum().cast(pl.Int64) - 1).set(~is_present, None))
    return pl.DataFrame(columns)


def _open_text(source: Path | bytes, log_format: LogFormat, name: str, separator: str | None = None) -> Table:
    all_lines = _scan_lines(source)
    lines = all_lines.head(SAMPLE_ROW_COUNT).collect()["line"].to_list() if source != b"" else []
    if not any(line.strip() for line in lines):
        raise UserError(f"{name} is empty.")
    if "\0" in lines[0]:
        raise UserError(f"{name} is not UTF-8 text. {_ENCODING_REMEDY}")
    if len(lines) == 1 and "\r" in lines[0]:
        return _open_text(lines[0].replace("\r", "\n").encode(), log_format, name, separator)
    if opening := re.match(r'\s*(\[\s*)?\{\s*"', "".join(lines[:20])):
        return _open_json(all_lines.collect().to_series(), name, is_array=bool(opening[1]))

    is_single_column = lines[0].strip() in (log_format.context_columns or ())
    separator = separator or ("," if is_single_column else delimited.detect_separator(lines))
    cells = [[cell.strip() for cell in delimited.split_line(line, separator)] for line in lines]
    start, has_header = delimited.find_table_start(cells, log_format, name)
    columns = _deduplicate_names(cells[start] if has_header else [""] * len(cells[start]))
    skipped, fields = start + has_header, [*map(str, range(len(columns))), OVERFLOW]
    data_lines = all_lines.slice(skipped)
    if separator == "::":
        split_fields = pl.col("line").str.splitn(separator, len(fields)).struct.rename_fields(fields)
        rows = data_lines.select(split_fields.struct.unnest())
    else:
        repaired = delimited.repair_quotes(data_lines, separator, len(columns), skipped + 1, name)
        rows = pl.scan_csv(
            repaired or source,
            glob=False,
            has_header=False,
            skip_lines=0 if repaired else skipped,
            separator=separator,
            schema=dict.fromkeys(fields, pl.String),
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
    notes = tuple(
        f"Line {index + 1} is read as a title: {line[:60]!r}"
        for index, line in enumerate(lines[:start])
        if any(cells[index])
    )
    return Table(rows.with_row_index(ROW), columns, name, has_header, skipped + 1, notes)


def _open_json(lines: pl.Series, name: str, is_array: bool) -> Table:
    is_filled = lines.str.strip_chars() != ""
    text = lines.filter(is_filled).str.join("\n").cast(pl.Binary).item()
    if is_array:
        return _wrap_frame(pl.read_json(text, infer_schema_length=None), name)
    try:
        table = _wrap_frame(pl.read_ndjson(text, infer_schema_length=None), name)
    except pl.exceptions.ComputeError:
        # Polars' error has no line number.
        invalid_lines = (is_filled & lines.str.json_path_match("$").is_null()).arg_true()
        if invalid_lines.is_empty():
            raise
        raise UserError(f"Line {invalid_lines[0] + 1} of {name} is not valid JSON. Correct or remove it.") from None
    rows = table.rows.collect().with_columns(is_filled.arg_true().alias(ROW))
    return Table(rows.lazy(), table.columns, name, first_line=1)


def _deduplicate_names(names: list[str]) -> list[str]:
    """An unnamed column is named by its 1-based index, and a repeated name gains that index."""
    return [
        f"{name} ({number})" if name and name in names[: number - 1] else name or f"column {number}"
        for number, name in enumerate(names, 1)
    ]
