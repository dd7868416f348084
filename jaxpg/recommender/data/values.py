"""Parsing a column of cells into ids, numbers, times or rewards. An error names the first invalid cell."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxpg.errors import UserError
from jaxpg.recommender.data.columns import format_names

NULL_MARKERS = ("", "NULL", "null", "Null", "\\N", "nan", "NaN", "None", "none", "NA", "N/A", "n/a", "<NA>", "#N/A")
"""What databases, pandas and spreadsheets write for a missing value."""
_BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_GROUPED_NUMBER = r"^[-+]?[1-9]\d{{0,2}}([{} '’\u00a0\u202f]\d{{3}})+([{}]\d*)?$"
_NUMBER_WITH_UNIT = r"^[-+]?(\p{Sc}|[A-Z]{3} )?\s*[-+]?\d[\d., ]*(\p{Sc}|%| \p{L}{1,3})?$"
_CENTS = r"\p{Sc}.*[.,]\d|[.,]\d+ ?\p{Sc}"
_MAX_INVALID_FRACTION = 0.1
_CLOCK_FORMATS = (" %H:%M:%S%.f%#z", " %H:%M:%S%.f", "", " %H:%M", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p")
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%B %d, %Y", "%B %d %Y", "%d-%b-%y", "%d-%b-%Y")


@dataclass(frozen=True, eq=False)
class Column:
    """The cells of one column, and a function from a cell's index to a description such as `Line 7 of log.csv`."""

    name: str
    cells: pl.Series
    locate_row: Callable[[int], str]

    def to_text(self) -> pl.Series:
        return self.cells.cast(pl.String).str.strip_chars()

    def replace_cells(self, cells: pl.Series) -> Self:
        return replace(self, cells=cells)

    def reject_cells(self, is_invalid: pl.Series | np.ndarray, problem: str) -> None:
        """Raise a `UserError` that names the first cell where `is_invalid` is true, if there is one."""
        indices = np.flatnonzero(is_invalid.fill_null(False) if isinstance(is_invalid, pl.Series) else is_invalid)
        if len(indices):
            cell = self.cells.slice(int(indices[0]), 1).to_list()[0]
            value = "an empty cell" if cell in (None, "") else repr(str(cell)[:60])
            others = f" {len(indices) - 1:,} later row(s) too." if len(indices) > 1 else ""
            raise UserError(f"{self.locate_row(int(indices[0]))} has {value} in {self.name!r}: {problem}{others}")


def format_id(value: object) -> str:
    """Return the text of a Python id, so that 42, 42.0 and "42" are one id."""
    return str(int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value).strip()


def format_ids(values: Iterable[object] | str | int) -> pl.Series:
    """Return one id, or several, as a series of text."""
    if isinstance(values, pl.Series) and values.dtype == pl.String:
        return values.str.strip_chars()
    several = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return pl.Series([format_id(value) for value in several], dtype=pl.String)


def cast_to_id(column: Column) -> Column:
    """Convert a float column to text. One missing value makes pandas store integers as floats, so 42.0 is `42`."""
    if not column.cells.dtype.is_float():
        return column
    cells = column.cells.fill_nan(None)
    max_exact_integer = 2 ** (53 if cells.dtype == pl.Float64 else 24)
    column.reject_cells(cells.abs() >= max_exact_integer, "a float this large has lost digits. Store ids as text.")
    is_integer = (cells == cells.floor()).fill_null(True)
    return column.replace_cells(cells.cast(pl.Int64).cast(pl.String).zip_with(is_integer, cells.cast(pl.String)))


def encode_labels(cells: pl.Series) -> tuple[Int[np.ndarray, " rows"], pl.Series]:
    """Return each cell's index among the sorted distinct values (-1 for null), and those values."""
    labels = cells.unique().drop_nulls().cast(pl.String).sort().rename("")
    return cells.cast(pl.Enum(labels)).to_physical().cast(pl.Int32).fill_null(-1).to_numpy(writable=True), labels


def parse_numbers(column: Column, decimal_mark: str) -> pl.Series:
    """Return the cells as float64, with null where a cell is not a number."""
    if column.cells.dtype.is_numeric() or column.cells.dtype == pl.Boolean:
        return column.cells.cast(pl.Float64)
    numbers = column.cells.cast(pl.String).cast(pl.Float64, strict=False)
    if decimal_mark != "comma" and not numbers.has_nulls():
        return numbers
    text = column.to_text().str.to_lowercase().str.replace("−", "-", literal=True).replace(_BOOLEANS)
    if decimal_mark == "auto":
        is_grouped = text.str.contains(_GROUPED_NUMBER.format(",", "."))
        has_decimal_comma = text.str.contains(r"^[-+]?[\d. \u00a0\u202f]*,\d+(e[-+]?\d+)?$") & ~is_grouped
        decimal_mark = "comma" if has_decimal_comma.any() else "point"
        if decimal_mark == "point" and not text.str.contains(r"\.\d|,\d{3},").any():
            problem = "the comma is ambiguous. Pass --decimal-mark point or comma."
            column.reject_cells(is_grouped & text.str.contains(","), problem)
    group_mark, mark = (".", ",") if decimal_mark == "comma" else (",", ".")
    ungrouped = text.str.replace_all(rf"[^-+\d{mark}]", "")
    text = ungrouped.zip_with(text.str.contains(_GROUPED_NUMBER.format(group_mark, mark)), text)
    # A group mark that remains is misplaced, and must not be parsed as a decimal point.
    text = text.str.replace(group_mark, "?", literal=True).str.replace(mark, ".", literal=True)
    return text.cast(pl.Float64, strict=False)


def require_finite(column: Column, numbers: pl.Series, problem: str) -> Float[np.ndarray, " rows"]:
    """Return `numbers` as an array, or reject the first that is null or outside the range of float32."""
    values = numbers.to_numpy()
    column.reject_cells(~(np.abs(values) <= np.finfo(np.float32).max), problem)
    return values


def parse_optional_numbers(column: Column, decimal_mark: str, problem: str) -> Float[np.ndarray, " rows"]:
    """Return the cells as float32, with NaN for a missing value. Any other cell that is not a number is rejected."""
    is_missing = column.to_text().is_in(NULL_MARKERS).fill_null(True)
    numbers = require_finite(column, parse_numbers(column, decimal_mark).set(is_missing, 0), problem)
    return np.where(is_missing.to_numpy(), np.nan, numbers).astype(np.float32)


def parse_numeric_feature(column: Column, decimal_mark: str) -> Float[np.ndarray, " rows"] | None:
    """Return a context or item feature column as `parse_optional_numbers` does, or None if it is categorical.

    A column is numeric if it has numbers and its other cells are few or are amounts such as `$12.50`. Those cells
    are then rejected, so that a typing error cannot turn a price into a category.
    """
    text = column.to_text()
    is_number = parse_numbers(column, decimal_mark).fill_nan(None).is_not_null()
    others = text.filter(~is_number & ~text.is_in(NULL_MARKERS))
    number_count = int(is_number.sum())
    are_few = len(others) < max(_MAX_INVALID_FRACTION * (number_count + len(others)), min(2, number_count))
    # Without any plain number, amounts such as `$10` and `$20` may be price tiers, but not `$12.50`.
    are_amounts = others.str.contains(_NUMBER_WITH_UNIT).all() and (number_count or others.str.contains(_CENTS).any())
    if not (are_few or are_amounts):
        return None
    problem = "the column is numeric. Correct the cell, or list the column in --categorical-columns."
    return parse_optional_numbers(column, decimal_mark, problem)


def parse_rewards(column: Column, event_rewards: Sequence[str], decimal_mark: str) -> Float[np.ndarray, " rows"]:
    """Return the cells as rewards: numbers or, if `event_rewards` is given, the rewards of their event names."""
    if event_rewards:
        events = cast_to_id(column).to_text().str.to_lowercase()
        rewards = events.replace_strict(parse_event_rewards(event_rewards), default=None, return_dtype=pl.Float64)
        return require_finite(column, rewards, "that event has no reward. Add it to --event-rewards.")
    rewards = parse_numbers(column, decimal_mark)
    if not rewards.count() and (names := column.to_text().drop_nulls().unique().sort().to_list()):
        raise UserError(
            f"The rewards in {column.name!r} are names: {format_names(names)}. Give each a number, as in "
            "--event-rewards view=1 purchase=5, or select another --reward-column."
        )
    problem = "a reward must be a finite number, such as 0 for no click. Correct it, or pass --reward-column none."
    return require_finite(column, rewards, problem)


def parse_event_rewards(assignments: Sequence[str]) -> dict[str, float]:
    """Return the reward by lower-case event name, from strings such as `view=1`."""
    rewards = {}
    for assignment in assignments:
        event, _, number = assignment.rpartition("=")
        reward = pl.Series([number.strip()]).cast(pl.Float64, strict=False).item()
        if not event or reward is None or not math.isfinite(reward):
            raise UserError(f"--event-rewards takes name=number pairs, as in view=1 purchase=5, not {assignment!r}.")
        rewards[event.strip().lower()] = reward
    return rewards


def parse_times(
    column: Column, time_format: str | None = None, decimal_mark: str = "auto"
) -> Float[np.ndarray, " rows"]:
    """Return the cells as seconds since 1970. A time without a zone is read as UTC."""
    if isinstance(column.cells.dtype, pl.Datetime | pl.Date):
        seconds = column.cells.dt.epoch("us") / 1e6
    elif time_format is not None:
        seconds = _parse_with_formats(column.to_text(), [time_format])
    elif _is_mostly_numeric(column):
        epoch = parse_numbers(column, decimal_mark)
        # 10^11 seconds is the year 5138, so anything larger counts milli-, micro- or nanoseconds.
        seconds = epoch / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.abs(epoch.to_numpy()))
    else:
        seconds = _parse_dates(column)
    problem = "that is not a time. Correct the row, or pass --time-format or --time-column none."
    return require_finite(column, seconds, problem)


def parse_clock_times(column: Column) -> Float[np.ndarray, " rows"]:
    """Return times of day, such as `10:15` or `9:00:00 PM`, as seconds since midnight."""
    seconds = _parse_with_formats("1970-01-01 " + column.to_text(), ["%Y-%m-%d" + clock for clock in _CLOCK_FORMATS])
    return require_finite(column, seconds, "that is not a time of day. Correct the row, or pass --time-column.")


def parse_timestamp(text: str, flag: str = "--test-from") -> float:
    """Return the value of `flag` in seconds since 1970."""
    try:
        return float(parse_times(Column(flag, pl.Series([text]), str))[0])
    except UserError:
        raise UserError(f"{flag} {text!r} is not a time. Write it as 2024-03-31, or in seconds since 1970.") from None


def _is_mostly_numeric(column: Column) -> bool:
    head = column.replace_cells(column.cells.head(100))
    return max(parse_numbers(head, mark).count() for mark in ("point", "comma")) >= len(head.cells) / 2


def _parse_dates(column: Column) -> pl.Series:
    text = column.to_text().str.replace(r"(\d)[Tt](\d)", "${1} ${2}").str.replace(r" ?(UTC|GMT|z)$", "Z")
    year_last = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b,?"
    if not text.head(1).str.contains(year_last).any():
        return _parse_with_formats(text, [date + clock for date in _DATE_FORMATS for clock in _CLOCK_FORMATS])
    text = text.str.replace(year_last, "${1}/${2}/${3}")
    year = "%Y" if text.head(1).str.contains(r"/\d{4}").any() else "%y"
    day_first, month_first = (
        _parse_with_formats(text, [f"{order}/{year}{clock}" for clock in _CLOCK_FORMATS])
        for order in ("%d/%m", "%m/%d")
    )
    if day_first.null_count() == month_first.null_count():
        problem = "the order of day and month is ambiguous. Give it with --time-format, as in '%d/%m/%Y'."
        column.reject_cells(day_first != month_first, problem)
    return min(day_first, month_first, key=pl.Series.null_count)


def _parse_with_formats(text: pl.Series, formats: Sequence[str]) -> pl.Series:
    """Each format is applied to the cells that no earlier format could parse."""
    seconds = np.full(len(text), np.nan)
    unparsed = np.arange(len(text))
    for time_format in formats:
        times = text.gather(unparsed).str.to_datetime(time_format, time_unit="us", time_zone="UTC", strict=False)
        seconds[unparsed] = times.dt.epoch("us").to_numpy() / 1e6
        unparsed = unparsed[np.isnan(seconds[unparsed])]
        if not len(unparsed):
            break
    return pl.Series(seconds, nan_to_null=True)
