"""`read_log`: from a user's file or data frame to `Interactions`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxpg.errors import UserError
from jaxpg.recommender.data import values
from jaxpg.recommender.data.columns import (
    ColumnMapping,
    LogFormat,
    find_alias,
    is_recommendation_table,
    map_columns,
    normalize_name,
)
from jaxpg.recommender.data.escaping import unescape_formulas
from jaxpg.recommender.data.interactions import UNKNOWN, Interactions, Vocabulary
from jaxpg.recommender.data.ordering import sort_rows
from jaxpg.recommender.data.tables import open_table, wrap_read_errors
from jaxpg.recommender.data.values import NULL_MARKERS, Column

MAX_ROWS = 50_000_000
MAX_ITEMS = 1_000_000
MAX_CONTEXT_LEVELS = 100_000
ANONYMOUS_MARKERS = (*NULL_MARKERS, "undefined", "(not set)", "guest", "Guest", "GUEST", "anonymous", "Anonymous")
_MISSING_ITEM_MARKERS = ("", "NULL", "\\N")
_MAX_STAR_VALUES = 20


def read_log(
    source: object, log_format: LogFormat | None = None, earlier: Vocabulary | None = None
) -> tuple[Interactions, ColumnMapping]:
    """Read an interaction log. Blank rows are skipped.

    Args:
        source: A path or a data frame, as for `open_table`.
        log_format: The user's flags.
        earlier: The vocabulary of a model that this log continues. Its context columns keep their types, and the log
            may then have a single item or no positive reward.

    Returns:
        The sorted rows, and the role of each column.

    Raises:
        UserError: The log cannot be read. The message names the line and column, or the flag to pass.
    """
    log_format = log_format or LogFormat()
    with wrap_read_errors(source, "--log"):
        table = open_table(source, log_format)
        if table.count_rows(MAX_ROWS + 1) > MAX_ROWS:
            raise UserError(f"{table.name} has over {MAX_ROWS:,} rows, the limit. Train on its most recent part.")
        known_context = [*earlier.numbers, *earlier.categories] if earlier else []
        mapping = map_columns(table.read_sample(), table.has_header, log_format, known_context)
        id_names = [mapping.roles[role] for role in ("user", "item") if role in mapping.roles]
        columns = table.read_columns([*mapping.roles.values(), *mapping.context], id_names)
        if table.has_header and len(id_names) == 2:
            user, item = (columns[name] for name in id_names)
            is_header = user.cells.is_in([user.name]) & item.cells.is_in([item.name])
            user.reject_cells(is_header, "the header is repeated. Remove that row.")
        if is_recommendation_table(table.columns):
            for name in (*id_names, *mapping.context):
                if not columns[name].cells.dtype.is_numeric():
                    columns[name] = columns[name].replace_cells(unescape_formulas(columns[name].cells))
        rows, rank = _parse_columns(columns, mapping, log_format, earlier)
    if earlier is None:
        _require_learnable(rows, mapping)
    if log_format.reward_column is None and not log_format.event_rewards and "reward" in mapping.roles:
        _reject_item_attribute(rows, mapping.roles["reward"])
    notes = list(table.notes)
    if "user" in mapping.roles and (anonymous_count := np.count_nonzero(rows.user >= rows.vocabulary.user_count)):
        notes.append(f"{anonymous_count:,} rows have no user id, and are read as separate anonymous visits.")
    interactions, order_note = sort_rows(rows, rank)
    return interactions, replace(mapping, notes=(*notes, *filter(None, [order_note])))


def _parse_columns(
    columns: dict[str, Column], mapping: ColumnMapping, log_format: LogFormat, earlier: Vocabulary | None
) -> tuple[Interactions, Int[np.ndarray, " rows"] | None]:
    """Return the rows in file order, and each row's rank in its slate if the log has one."""

    def parse_role[T](role: str, parse: Callable[[Column], T]) -> T | None:
        # Popped, so that each column's text is freed as soon as it is parsed.
        return parse(columns.pop(mapping.roles[role])) if role in mapping.roles else None

    mark = log_format.decimal_mark
    item, items = _parse_items(columns.pop(mapping.roles["item"]))
    row_count = len(item)
    user, users = parse_role("user", _parse_users) or (np.arange(row_count, dtype=np.int32), None)
    time = parse_role("time", lambda column: values.parse_times(column, log_format.time_format, mark))
    if time is not None and (clock := parse_role("clock", values.parse_clock_times)) is not None:
        time = time + clock
    reward = parse_role("reward", lambda column: values.parse_rewards(column, log_format.event_rewards, mark))
    propensity = parse_role("propensity", lambda column: _parse_propensities(column, mark))
    rank = parse_role("rank", lambda column: values.encode_labels(column.to_text())[0])
    numbers, categories, context = _parse_context([columns[name] for name in mapping.context], log_format, earlier)
    rows = Interactions(
        replace(context, items=items, users=users),
        user=user,
        item=item,
        reward=np.ones(row_count) if reward is None else reward,
        time=np.arange(row_count, dtype=np.float64) if time is None else time,
        numbers=np.column_stack([np.empty((row_count, 0), np.float32), *numbers]),
        categories=np.column_stack([np.empty((row_count, 0), np.int32), *categories]),
        propensity=propensity,
        has_times=time is not None,
    )
    return rows, rank


def _parse_items(column: Column) -> tuple[Int[np.ndarray, " rows"], pl.Series]:
    is_missing = column.cells.is_in(_MISSING_ITEM_MARKERS).fill_null(True)
    column.reject_cells(is_missing, "every row needs an item. Correct or remove the row.")
    if (item_count := column.cells.n_unique()) > MAX_ITEMS:
        raise UserError(
            f"{column.name!r} has {item_count:,} distinct items and the limit is {MAX_ITEMS:,}. "
            "Check --item-column, or drop the rarest items."
        )
    return values.encode_labels(column.cells)


def _parse_users(column: Column) -> tuple[Int[np.ndarray, " rows"], pl.Series | None]:
    """Each row without a user id gets a code of its own, above those of the identified users."""
    is_identified = ~column.cells.is_in(ANONYMOUS_MARKERS).fill_null(True)
    identified_codes, users = values.encode_labels(column.cells.filter(is_identified))
    codes = (len(users) - 1 + np.cumsum(~is_identified.to_numpy())).astype(np.int32)
    codes[is_identified.to_numpy()] = identified_codes
    return codes, users if len(users) else None


def _parse_propensities(column: Column, decimal_mark: str) -> Float[np.ndarray, " rows"]:
    propensity = values.parse_numbers(column, decimal_mark).to_numpy()
    column.reject_cells(
        ~((propensity >= np.finfo(np.float32).tiny) & (propensity <= 1)),
        "a propensity is above 0 and at most 1. Correct the row, or pass --propensity-column none to estimate them.",
    )
    return propensity


def _parse_context(
    columns: Sequence[Column], log_format: LogFormat, earlier: Vocabulary | None
) -> tuple[list[np.ndarray], list[np.ndarray], Vocabulary]:
    """Return the numeric columns, the codes of the categorical columns, and a vocabulary that names both."""
    categorical_names = {
        *map(normalize_name, (*log_format.categorical_columns, *(earlier.categories if earlier else ())))
    }
    numbers, categories = {}, []
    levels: dict[str, list[str]] = {}
    for column in columns:
        if earlier and column.name in earlier.numbers:
            problem = "the earlier model reads that column as numbers. Correct the cell."
            numbers[column.name] = values.parse_optional_numbers(column, log_format.decimal_mark, problem)
            continue
        if normalize_name(column.name) not in categorical_names:
            parsed = values.parse_numeric_feature(column, log_format.decimal_mark)
            if parsed is not None:
                numbers[column.name] = parsed
                continue
        codes, labels = values.encode_labels(values.cast_to_id(column).to_text().replace("", None))
        if len(labels) > MAX_CONTEXT_LEVELS:
            raise UserError(
                f"The context column {column.name!r} has {len(labels):,} distinct values and the limit is "
                f"{MAX_CONTEXT_LEVELS:,}. Leave it out of --context-columns."
            )
        categories.append(np.where(codes < 0, UNKNOWN, codes + sum(map(len, levels.values()))))
        levels[column.name] = labels.to_list()
    return list(numbers.values()), categories, Vocabulary(pl.Series(dtype=pl.String), None, tuple(numbers), levels)


def _require_learnable(rows: Interactions, mapping: ColumnMapping) -> None:
    if rows.item_count < 2:
        raise UserError(f"{mapping.roles['item']!r} has one item, so there is nothing to rank. Check --item-column.")
    if not (rows.reward > 0).any():
        raise UserError(
            f"Every reward in {mapping.roles['reward']!r} is 0 or less, so there is nothing to recommend. Select "
            "another --reward-column, or pass --reward-column none to give each row a reward of 1."
        )


def _reject_item_attribute(rows: Interactions, name: str) -> None:
    """Reject a reward column, detected by name, that is a property of the item: its mass or its average rating."""
    item_reward = np.zeros(rows.item_count)
    item_reward[rows.item] = rows.reward
    if len(rows) == rows.item_count or (item_reward[rows.item] != rows.reward).any():
        return
    # A few distinct stars or clicks can be a function of the item in a small or synthetic log.
    max_value_count = 1 if find_alias("weight", [name]) else _MAX_STAR_VALUES
    if len(np.unique(item_reward)) > max_value_count:
        raise UserError(
            f"{name!r} has one value for each item, so it describes the item and may not be a reward. Pass "
            f"--reward-column {name} to use it, or --reward-column none."
        )
