"""Item features: categories, numbers and embeddings, as one sparse matrix."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from jaxtyping import Float
from scipy import sparse

from jaxpg.errors import UserError
from jaxpg.recommender.data import reading, values
from jaxpg.recommender.data.columns import LogFormat, format_names, normalize_name
from jaxpg.recommender.data.id_lists import find_id_column
from jaxpg.recommender.data.tables import open_table, wrap_read_errors
from jaxpg.recommender.data.values import NULL_MARKERS, Column

MAX_NUMERIC_FEATURES = 4096
MAX_CATEGORICAL_FEATURES = 1024
"""The most frequent category values are kept."""
_FLAG = "--item-features"
_CATEGORY_CODE_NAME = re.compile(r"(?i:[\W_](id|code)|:token(_seq)?)$|[a-z]I[dD]$")
_VECTOR = r"^\[[-+\d.eE,\s]*\]$|^[-+\d.eE]*\.[-+\d.eE]*([ ,;]+[-+\d.eE]+)+$"


@dataclass(frozen=True, eq=False)
class ItemFeatures:
    """Row i of `matrix` describes `items[i]`. The ids are sorted, and numeric columns are standardized."""

    items: pl.Series
    matrix: sparse.csr_array


def read_item_features(source: object, log_format: LogFormat | None = None) -> tuple[ItemFeatures, str]:
    """Read a table with one row for each item.

    Args:
        source: A path or a data frame, as for `open_table`, or a mapping from item id to embedding.
        log_format: Its `item_column`, `categorical_columns`, `decimal_mark` and `encoding` apply.

    Returns:
        The features, and a line that says how each column was read.

    Raises:
        UserError: A cell is invalid, an item is repeated, or no column distinguishes the items.
    """
    log_format = log_format or LogFormat()
    with wrap_read_errors(source, _FLAG):
        if isinstance(source, Mapping):
            embeddings = [np.asarray(vector, np.float32).ravel().tolist() for vector in source.values()]
            source = pl.DataFrame({"item": values.format_ids(source), "embedding": embeddings})
        table = open_table(source, LogFormat(encoding=log_format.encoding), _FLAG)
        if table.count_rows(reading.MAX_ITEMS + 1) > reading.MAX_ITEMS:
            raise UserError(f"{table.name} has over {reading.MAX_ITEMS:,} items, the limit. Drop those not on sale.")
        table.read_sample()
        id_name = find_id_column(table, "item", log_format.item_column)
        # pandas writes its index as a first column without a name.
        names = [name for name in table.columns if name == id_name or name not in ("column 1", "Unnamed: 0")]
        columns = table.read_columns(names, [id_name])
        id_column = columns.pop(id_name)
        ids = id_column.to_text().fill_null("")
        id_column.reject_cells(ids == "", "every row needs an item. Correct or remove the row.")
        id_column.reject_cells(~ids.is_first_distinct(), "that item has an earlier row. Keep one row for each item.")
        numbers, categories = {}, {}
        for name, column in columns.items():
            if (parsed := _parse_numeric_columns(column, log_format)) is not None:
                numbers[name] = parsed
            elif not (pairs := _list_categories(column)).is_empty():
                categories[name] = pairs
    if (width := sum(block.shape[1] for block in numbers.values())) > MAX_NUMERIC_FEATURES:
        raise UserError(f"{table.name} has {width:,} numbers for each item, and the limit is {MAX_NUMERIC_FEATURES:,}.")
    blocks = [sparse.csr_array(block) for block in numbers.values()]
    matrix = sparse.hstack([*blocks, _encode_categories(list(categories.values()), len(ids))], format="csr")
    if not matrix.count_nonzero():
        raise UserError(f"{table.name} has no feature: no numeric column, and no category that two items share.")
    unused = [name for name in columns if name not in numbers and name not in categories]
    groups = {"numbers": list(numbers), "categories": list(categories), "unused": unused}
    description = "; ".join(f"{kind} {format_names(names)}" for kind, names in groups.items() if names)
    order = ids.arg_sort().to_numpy()
    return ItemFeatures(ids.gather(order).rename(""), matrix[order]), f"features   {description}"


def _parse_numeric_columns(column: Column, log_format: LogFormat) -> Float[np.ndarray, "items width"] | None:
    """Return a numeric or embedding column in standard units, with 0 for missing values. None means categorical."""
    is_declared = normalize_name(column.name) in map(normalize_name, log_format.categorical_columns)
    if is_declared or _CATEGORY_CODE_NAME.search(column.name):
        return None
    if isinstance(dtype := column.cells.dtype, pl.List | pl.Array):
        return _parse_vectors(column, column.cells.cast(pl.List(pl.Float32))) if dtype.inner.is_float() else None
    numbers = values.parse_numeric_feature(column, log_format.decimal_mark)
    if numbers is not None:
        return np.arcsinh(_standardize(numbers[:, None], axis=0))  # arcsinh limits the effect of outliers
    text = column.to_text().replace("", None)
    if text.str.contains(_VECTOR).sum() > text.count() / 2:
        return _parse_vectors(column, text.str.extract_all(r"[^\[\],;\s]+").cast(pl.List(pl.Float32), strict=False))
    return None


def _parse_vectors(column: Column, vectors: pl.Series) -> Float[np.ndarray, "items width"] | None:
    lengths = vectors.list.len()
    if not (is_present := lengths.fill_null(0) > 0).any():
        return None
    width = lengths.filter(is_present).mode().sort()[-1]
    column.reject_cells(is_present & (lengths != width), f"the other embeddings have {width} numbers.")
    matrix = np.full((len(vectors), width), np.nan, np.float32)
    matrix[is_present.to_numpy()] = vectors.filter(is_present).list.to_array(width).to_numpy()
    column.reject_cells(is_present.to_numpy() & ~np.isfinite(matrix).all(1), "an embedding needs finite numbers.")
    # One scale for all dimensions preserves the embedding's distances.
    return _standardize(matrix, axis=None)


def _standardize(matrix: Float[np.ndarray, "items width"], axis: int | None) -> Float[np.ndarray, "items width"]:
    centered = matrix - np.nanmean(matrix, 0, dtype=np.float64)
    scale = np.sqrt(np.nanmean(centered**2, axis))
    return np.nan_to_num(centered / np.where(scale > 0, scale, 1)).astype(np.float32)


def _list_categories(column: Column) -> pl.DataFrame:
    """Return the distinct (row, value) pairs, without the values that only one item has, such as titles."""
    if isinstance(column.cells.dtype, pl.List | pl.Array):
        labels = column.cells.cast(pl.List(pl.String))
    else:
        # RecBole separates the values of a `token_seq` column by spaces.
        pattern = r"\S+" if column.name.endswith("_seq") else r"[^|,;\[\]]+"
        labels = values.cast_to_id(column).to_text().str.extract_all(pattern)
    pairs = pl.DataFrame({"value": labels}).with_row_index("row").explode("value")
    pairs = pairs.with_columns(pl.col("value").str.strip_chars(" '\"")).filter(~pl.col("value").is_in(NULL_MARKERS))
    return pairs.unique(maintain_order=True).filter(pl.len().over("value") > 1)


def _encode_categories(pair_tables: list[pl.DataFrame], item_count: int) -> sparse.csr_array:
    """Return an (items, values) indicator matrix."""
    blocks = [sparse.csr_array((item_count, 0), dtype=np.float32)]
    for pairs in pair_tables:
        codes, labels = values.encode_labels(pairs["value"])
        entries = (np.ones(len(pairs), np.float32), (pairs["row"].to_numpy(), codes))
        blocks.append(sparse.csr_array(entries, (item_count, len(labels))))
    matrix = sparse.hstack(blocks, format="csr")
    return matrix[:, np.sort(np.argsort(-matrix.sum(0), kind="stable")[:MAX_CATEGORICAL_FEATURES])]
