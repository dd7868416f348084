"""Files that list users or items: one id on each line, or one column of a table such as a stock file."""

from pathlib import Path
from typing import Literal

import polars as pl

from jaxpg.recommender.data import delimited, values
from jaxpg.recommender.data.columns import COLUMN_ALIASES, LogFormat, find_alias, find_column
from jaxpg.recommender.data.tables import SAMPLE_ROW_COUNT, Table, open_table, scan_text_lines, wrap_read_errors

type IdRole = Literal["user", "item"]

STOCK_ALIASES = "stock instock available isavailable onsale inventory stocklevel stockquantity quantity qty onhand"
TABLE_SUFFIXES = (".parquet", ".pq", ".xlsx", ".xls", ".json", ".jsonl", ".ndjson")
DELIMITED_SUFFIXES = (".csv", ".tsv")


def find_id_column(table: Table, role: IdRole, preferred_name: str | None = None) -> str:
    """Return the id column: `preferred_name` if the table has it, else one named for `role` or `id`, else the first."""
    if preferred_name in table.columns and not preferred_name.isdecimal():
        return preferred_name
    return find_alias(f"{COLUMN_ALIASES[role]} id", table.columns) or table.columns[0]


def read_id_list(
    path: Path, role: IdRole, flag: str, column: str | None = None, encoding: str | None = None, in_stock: bool = False
) -> tuple[pl.Series, str | None]:
    """Read the ids in a file.

    Args:
        path: Text with one id on each line, or a table in any format of `open_table`.
        role: What the ids identify, which determines the default column.
        flag: The flag that `path` was given with, for messages.
        column: The id column of a table, by name or 1-based index.
        encoding: The text encoding, if it is not UTF-8.
        in_stock: Whether to drop the rows in which a column such as `stock` is 0, negative or false.

    Returns:
        The ids in file order, and a note for the user if rows were dropped.
    """
    with wrap_read_errors(path, flag):
        if path.is_file() and path.suffix.lower() not in TABLE_SUFFIXES:
            lines = scan_text_lines(path, encoding).collect().to_series()
            lines = lines.str.split("\r").explode().str.strip_chars(" ")
            lines = lines.filter(lines != "")
            if not _is_delimited(path, lines.head(SAMPLE_ROW_COUNT).to_list(), role, column):
                return _parse_single_column(path, lines, role, column), None
        table = open_table(path, LogFormat(encoding=encoding), flag)
        id_name = find_column(column, table.columns, f"{flag}-column") if column else find_id_column(table, role)
        other_names = [name for name in table.columns if name != id_name]
        stock_name = find_alias(STOCK_ALIASES, other_names, ("", "s")) if in_stock else None
        columns = table.read_columns([id_name, *filter(None, [stock_name])], [id_name])
        ids, note = columns[id_name].to_text().replace("", None), None
        if stock_name:
            stock = values.parse_optional_numbers(columns[stock_name], "point", "stock is a number, true or false.")
            if sold_out_count := int((stock <= 0).sum()):
                note = f"{sold_out_count:,} rows of {path.name} are excluded, because {stock_name!r} is 0 or less."
            ids = ids.filter(~(stock <= 0))
    return ids.drop_nulls(), note


def _is_delimited(path: Path, lines: list[str], role: IdRole, column: str | None) -> bool:
    """In a file that is not named as a table, an id may contain any separator, so only a header marks a table."""
    if not lines:
        return False
    separator = delimited.detect_separator(lines)
    rows = [delimited.split_line(line, separator) for line in lines]
    if separator == " " or sum(len(row) > 1 for row in rows) <= len(rows) / 2:
        return False
    is_named_as_table = bool({*DELIMITED_SUFFIXES} & {*map(str.lower, path.suffixes)})
    return is_named_as_table or column is not None or find_alias(f"{COLUMN_ALIASES[role]} id", rows[0]) is not None


def _parse_single_column(path: Path, lines: pl.Series, role: IdRole, column: str | None) -> pl.Series:
    is_csv = path.suffix.lower() in DELIMITED_SUFFIXES
    if is_csv:
        is_quoted = lines.str.contains('^".*"$')
        unquoted = lines.str.strip_prefix('"').str.strip_suffix('"').str.replace_all('""', '"', literal=True)
        lines = unquoted.zip_with(is_quoted, lines)
    first = lines.head(1).to_list()
    # In plain text a first line such as `book` is more likely an id than a header.
    suffixes = ("id", "", "s") if is_csv else ("id",)
    has_header = first == [column] or first == [role] or find_alias(f"{COLUMN_ALIASES[role]} id", first, suffixes)
    return lines.slice(1 if has_header else 0).str.strip_chars()
