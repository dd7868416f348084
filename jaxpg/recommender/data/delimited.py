"""The layout of delimited text: its separator, its title and header rows, and its quoting."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

import polars as pl

from jaxpg.errors import UserError
from jaxpg.recommender.data.columns import COLUMN_ALIASES, LogFormat, find_alias

# In order of preference: a file that splits evenly at both semicolons and commas has decimal commas.
SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_MAX_REGULARITY = 0.6
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_QUOTED_FIELD = '"(?:[^"]|"")*"'


def split_line(line: str, separator: str) -> list[str]:
    """Return the fields of one line. A quote is literal unless it is one of a pair that encloses a whole field."""
    if separator == "::" or '"' not in line:
        return line.split(separator)
    escaped = re.escape(separator)
    matches = re.findall(rf"(?: *({_QUOTED_FIELD}) *?|([^{escaped}]*)){escaped}", line + separator)
    return [quoted[1:-1].replace('""', '"') if quoted else literal for quoted, literal in matches]


def detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that yields a header with an item column or, failing that, the most regular rows."""

    def rate_separator(separator: str) -> tuple[bool, float]:
        rows = [split_line(line, separator) for line in lines if line.strip()]
        width_counts = Counter(len(row) for row in rows if len(row) > 1)
        # A space also splits titles and names such as `Item ID`, so it does not count as finding a header.
        has_header = separator != " " and _is_header_of(rows[0], rows[1:])
        # Capped, so that a few irregular lines do not override the order of preference.
        return has_header, min(max(width_counts.values(), default=0) / len(rows), _MAX_REGULARITY)

    separator = max(SEPARATORS, key=rate_separator)
    return separator if rate_separator(separator)[1] else ","


def _is_header_of(first: list[str], below: list[list[str]]) -> bool:
    """A title such as `Books, March` names an item too, but the rows below it have another width."""
    is_named = len(first) > 1 and find_alias(COLUMN_ALIASES["item"], first) is not None
    return is_named and (len(first) > 2 or all(len(row) == 2 for row in below))


def find_table_start(cells: list[list[str]], log_format: LogFormat, name: str) -> tuple[int, bool]:
    """Return the index of the table's first line, below any title, and whether that line is a header.

    Args:
        cells: The stripped fields of the first lines of the file.
        log_format: The user's flags.
        name: The file name, for messages.
    """
    filled = [index for index, row in enumerate(cells) if sum(map(bool, row)) > 1]
    if not filled and log_format.header == "yes":
        return next(index for index, row in enumerate(cells) if any(row)), True
    if not filled:
        raise UserError(f"{name} has only one column. Separate its fields with commas, tabs, semicolons, | or ::.")
    width = Counter(len(cells[index]) for index in filled).most_common(1)[0][0]
    textual = [index for index in filled if not any(_NUMBER.fullmatch(cell) for cell in cells[index])]
    references = set(log_format.explicit_columns.values()) - {"none"}
    explicit_names = {reference for reference in references if not reference.isdecimal()}
    has_indices = references != explicit_names
    for index in textual if log_format.header != "no" else ():
        is_named = explicit_names & set(cells[index]) or find_alias(COLUMN_ALIASES["item"], cells[index])
        # Two full rows above it mean that this is a data row that happens to contain such a word.
        rows_above = sum(other < index and sum(map(bool, cells[other])) >= width for other in filled)
        if is_named and rows_above < 2 and not (has_indices and _resembles_data(cells[index], cells[index + 1 :])):
            return index, True
    start = next(index for index in filled if len(cells[index]) == width or index not in textual)
    if log_format.header != "auto":
        return start, log_format.header == "yes"
    first, below = cells[start], cells[start + 1 :]
    if start not in textual:
        return start, width > 2 and _is_numbered_header(first)
    if _resembles_data(first, below):
        return start, False
    if has_indices and not explicit_names and not _resembles_header(first, below):
        raise UserError(f"Line {start + 1} of {name} could be a header or data. Pass --header yes or --header no.")
    return start, True


def _is_numbered_header(row: list[str]) -> bool:
    """pandas numbers unnamed columns from 0, possibly after a named index."""
    labels = row[1:] if not row[0] or find_alias(COLUMN_ALIASES["item"] + " id", row[:1]) else row
    return [label for label in labels if label] == [str(index) for index in range(sum(map(bool, labels)))]


def _resembles_data(first: list[str], below: list[list[str]]) -> bool:
    """Return whether a cell of `first` recurs in its column, apart from the value of its digits."""
    return any(
        cell and re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", other)
        for row in below
        if row != first
        for cell, other in zip(first, row, strict=False)
    )


def _resembles_header(first: list[str], below: list[list[str]]) -> bool:
    """Return whether some column has a digit in every row but `first`."""
    rows = [row for row in below if len(row) == len(first) and any(row)]
    return any(
        not re.search(r"\d", cell) and all(re.search(r"\d", row[index]) for row in rows)
        for index, cell in enumerate(first)
    )


def repair_quotes(lines: pl.LazyFrame, separator: str, width: int, first_line: int, name: str) -> bytes | None:
    """Rewrite text with literal quotes, such as `TV 32" black`, to follow RFC 4180. Polars would merge its rows.

    Args:
        lines: The data lines, in a column named `line`.
        separator: A single character.
        width: The number of fields in a row.
        first_line: The line number of the first of `lines`, for messages.
        name: The file name, for messages.

    Returns:
        UTF-8 text with the same number of lines, or None if `lines` already follow RFC 4180.

    Raises:
        UserError: A quote is not closed, and its line does not have `width` fields.
    """
    escaped = rf"\x{ord(separator):02x}"
    field = f'(?:{_QUOTED_FIELD}|[^"{escaped}]*)'
    valid_record = f"^{field}(?:{escaped}{field})*$"
    is_irregular = pl.col("line").str.contains('"', literal=True) & ~pl.col("line").str.contains(valid_record)
    irregular = lines.with_row_index().filter(is_irregular).select("index").collect(engine="streaming").to_series()
    if irregular.is_empty():
        return None
    text, next_index = lines.collect().to_series(), 0
    replacements: dict[int, str | None] = {}
    for index in irregular:
        if index < next_index:
            continue
        cells, line_count = _parse_record(text, index, separator, width)
        if len(cells) != width and any(cell.lstrip().startswith('"') for cell in cells):
            raise UserError(f"Line {first_line + index} of {name} has a quote that is not closed. Close or remove it.")
        next_index = index + line_count
        replacements[index] = separator.join('"' + cell.replace('"', '""') + '"' for cell in cells)
        replacements |= dict.fromkeys(range(index + 1, next_index))
    text = text.scatter(list(replacements), pl.Series(list(replacements.values()), dtype=pl.String))
    return text.str.join("\n").cast(pl.Binary).item()


def _parse_record(text: pl.Series, start: int, separator: str, width: int) -> tuple[list[str], int]:
    """Return the fields of the record that begins at line `start`, and the number of lines that it spans."""
    literal_cells = split_line(text[start], separator)
    lines = (text[index] + "\n" for index in range(start, len(text)))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=separator != " ")
    try:
        cells = next(reader)
    except csv.Error:
        return literal_cells, 1
    rows = [split_line(line, separator) for line in text.slice(start, reader.line_num) if line.strip()]
    # Two stray quotes can enclose whole rows, and then form a valid multi-line field.
    first_cell_patterns = {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", row[0].strip('"'))) for row in rows}
    are_separate_rows = all(len(row) == width for row in rows) and (
        separator == "\t" or len(rows) > 2 or len(first_cell_patterns) == 1
    )
    if reader.line_num > 1 and len(literal_cells) == width and (are_separate_rows or len(cells) != width):
        return literal_cells, 1
    return cells, reader.line_num
