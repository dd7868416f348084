"""Writing recommendations to a CSV or Parquet file, which never replaces a file of the user's."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from jaxpg.errors import UserError
from jaxpg.recommender.data.escaping import escape_formulas
from jaxpg.storage.atomic import require_local_path, wrap_write_errors, write_file_atomically

PARQUET_SUFFIXES = (".parquet", ".pq")
TEXT_SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
_SCORE_TOLERANCE = 1e-4


def require_output_path(path: Path, context_names: Iterable[str] = ()) -> None:
    """Raise a `UserError` unless `path` has a supported suffix and is free, empty or earlier output.

    A signature would break the file for its readers, so earlier output is recognized by its content: exactly the
    columns that are written, ranks that count from 1, and log-probabilities. Joining rewards to it protects it.

    Args:
        path: The value of `--out`.
        context_names: The model's context columns, which sampled slates include.
    """
    require_local_path(path)
    with wrap_write_errors(path):
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file. Give --out a file name.")
        if path.exists() and path.stat().st_size and not _is_earlier_output(path, set(context_names)):
            raise UserError(f"{path} exists and is not from jaxpg.recommend. Delete it, or give another --out.")
    if path.suffix.lower() not in (*PARQUET_SUFFIXES, *TEXT_SEPARATORS):
        raise UserError(f"--out {path} ends in {path.suffix}, but jaxpg.recommend writes .csv, .tsv or .parquet.")


def write_recommendations(tables: Iterable[pl.DataFrame], path: Path, has_fallback: bool) -> int:
    """Write `tables` to one file, atomically and in bounded memory, and return the number of rows.

    Parquet has the exact ids. In text, a cell that a spreadsheet would evaluate gains a leading apostrophe, which
    `read_log` removes, and `source` is written only if `has_fallback`.
    """
    row_count = 0
    with write_file_atomically(path) as file, tempfile.TemporaryDirectory(".partial", ".", path.parent) as directory:
        parts = []
        for index, table in enumerate(tables):
            row_count += len(table)
            if path.suffix.lower() in PARQUET_SUFFIXES:
                parts.append(Path(directory, f"{index}.parquet"))
                table.write_parquet(parts[-1], compression="lz4")
            else:
                table = table.drop([] if has_fallback else ["source"]).with_columns(escape_formulas(pl.col(pl.String)))
                if index == 0:
                    table.columns = pl.select(escape_formulas(pl.lit(pl.Series(table.columns)))).to_series().to_list()
                table.write_csv(file, include_header=index == 0, separator=TEXT_SEPARATORS[path.suffix.lower()])
        if parts:
            pl.scan_parquet(parts, glob=False, hive_partitioning=False).sink_parquet(file)
    return row_count


def _is_earlier_output(path: Path, context_names: set[str]) -> bool:
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        separator = TEXT_SEPARATORS.get(path.suffix.lower(), ",")
        rows = (
            pl.scan_parquet(path, glob=False)
            if is_parquet
            else pl.scan_csv(path, glob=False, separator=separator, infer_schema=False)
        )
        names = [name for name in rows.collect_schema().names() if name not in ("request", "source")]
        is_sampled = names[4:5] == ["propensity"] and set(names[5:]) <= context_names
        if names[:4] != ["user", "item", "rank", "score"] or not (is_sampled or len(names) == 4):
            return False
        rank, score = pl.col("rank").cast(pl.Int64), pl.col("score").cast(pl.Float64)
        is_valid = ((rank == 1) | (rank == rank.shift() + 1)) & (score <= _SCORE_TOLERANCE)
        return rows.select(is_valid.fill_null(False).all()).collect(engine="streaming").item()
    except pl.exceptions.PolarsError:
        return False
