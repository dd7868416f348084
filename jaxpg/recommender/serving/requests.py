"""Whom to recommend for: users of the log, a given history, or a table of visits."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.recommender.data import values
from jaxpg.recommender.data.columns import COLUMN_ALIASES, LogFormat, find_alias, format_names
from jaxpg.recommender.data.interactions import UNKNOWN, Histories, Interactions, Vocabulary, find_codes, find_indices
from jaxpg.recommender.data.tables import open_table, wrap_read_errors
from jaxpg.recommender.data.values import Column


class Requests(NamedTuple):
    """The inputs for n lists.

    Attributes:
        keys: The leading columns of the output: `user`, which may be null, and for a table of visits `request`.
        histories: The history and context of each.
        uses_policy: False where there is neither, and the fallback is served.
    """

    keys: pl.DataFrame
    histories: Histories
    uses_policy: Bool[np.ndarray, " n"]


def make_requests(
    interactions: Interactions,
    users: Iterable[object] | None = None,
    history: Iterable[object] | None = None,
    rewards: Iterable[float] | None = None,
    context: Mapping[str, object] | None = None,
    table: object = None,
    encoding: str | None = None,
) -> Requests:
    """Return the requests for `users`, for one `history` and `context`, for a `table` of visits, or for all users."""
    has_history = any(argument is not None for argument in (history, rewards, context))
    if (users is not None) + has_history + (table is not None) > 1:
        raise UserError("Give only one of users, requests, and a history with its context.")
    if has_history:
        return request_history(interactions, () if history is None else history, rewards, context)
    return request_users(interactions, users) if table is None else read_requests(interactions, table, encoding)


def request_users(interactions: Interactions, users: Iterable[object] | None = None) -> Requests:
    """Return a request for each of `users`, by default all users of the log, with the context of their last row."""
    known_users = interactions.vocabulary.users
    ids = known_users if users is None else values.format_ids(users)
    if ids is None:
        raise UserError("The log has no users to recommend for. Give a --context, or a table of --requests.")
    codes = find_codes(ids, known_users)
    return Requests(ids.to_frame("user"), interactions.get_user_histories(codes), codes != UNKNOWN)


def request_history(
    interactions: Interactions,
    items: Iterable[object] = (),
    rewards: Iterable[float] | None = None,
    context: Mapping[str, object] | None = None,
) -> Requests:
    """Return one request for a user who is not in the log.

    Args:
        interactions: The log that the model was trained on.
        items: The user's items, oldest first.
        rewards: One for each item. The default is the log's mean positive reward.
        context: Values by column name. A column that is not given is treated as missing.
    """
    vocabulary, ids = interactions.vocabulary, values.format_ids(items)
    item = find_codes(ids, vocabulary.items)
    if (item == UNKNOWN).any():
        unknown_ids = format_names(ids.filter(item == UNKNOWN).to_list())
        raise UserError(f"The model does not know {unknown_ids}. Remove those items from the history.")
    if rewards is None:
        rewards = np.full(len(item), interactions.reward[interactions.reward > 0].mean())
    reward = np.array(list(rewards), float)
    if reward.shape != item.shape or not np.isfinite(reward).all():
        raise UserError(f"The history has {len(item)} items. Give one finite reward for each, or none at all.")
    columns = {}
    for name, value in (context or {}).items():
        if name not in (known_names := [*vocabulary.numbers, *vocabulary.categories]):
            raise make_unknown_name_error("context column", name, known_names)
        text = values.format_id(value)
        if name in vocabulary.categories and text not in vocabulary.categories[name]:
            raise make_unknown_name_error(f"{name} value", text, vocabulary.categories[name])
        columns[name] = Column(name, pl.Series([text]), lambda _: "--context")
    numbers, categories = _encode_context(vocabulary, columns, 1)
    # A padding row keeps the arrays of an empty history indexable.
    zeros = np.zeros(len(item) + 1, np.int32)
    rows = Interactions(
        vocabulary, zeros, np.pad(item, (0, 1)), np.pad(reward, (0, 1)), zeros, numbers[zeros], categories[zeros]
    )
    histories = Histories(rows, np.array([0]), np.array([len(item)]), numbers, categories)
    uses_policy = bool(len(item) or context or not interactions.has_users)
    return Requests(pl.DataFrame({"user": [None]}, {"user": pl.String}), histories, np.array([uses_policy]))


def read_requests(interactions: Interactions, source: object, encoding: str | None = None) -> Requests:
    """Return a request for each row of a table of visits, which has a user column, context columns or both.

    The context is the table's, and a category that training never saw is treated as missing.
    """
    vocabulary = interactions.vocabulary
    with wrap_read_errors(source, "--requests"):
        known_names = (*vocabulary.numbers, *vocabulary.categories)
        log_format = LogFormat(context_columns=known_names, header="yes", encoding=encoding)
        table = open_table(source, log_format, "--requests")
        context_names = [name for name in table.columns if name in known_names]
        user_name = find_alias(COLUMN_ALIASES["user"], [name for name in table.columns if name not in context_names])
        if not user_name and not context_names:
            raise UserError(
                f"{table.name} has neither a user column nor a context column: {format_names(table.columns)}."
            )
        user_names = [user_name] if user_name else []
        columns = table.read_columns([*user_names, *context_names], user_names)
        row_count = len(next(iter(columns.values())).cells)
        ids = columns.pop(user_name).to_text() if user_name else pl.repeat(None, row_count, dtype=pl.String, eager=True)
        numbers, categories = _encode_context(vocabulary, columns, row_count)
    codes = find_codes(ids, vocabulary.users)
    histories = interactions.get_user_histories(codes)
    if context_names:
        histories = Histories(interactions, histories.start, histories.stop, numbers, categories)
    keys = pl.DataFrame({"request": np.arange(row_count), "user": ids})
    return Requests(keys, histories, (codes != UNKNOWN) | bool(context_names or not interactions.has_users))


def decode_context(histories: Histories) -> pl.DataFrame:
    """Return the context of each history in the log's own columns and values."""
    vocabulary = histories.interactions.vocabulary
    labels = pl.Series([*(level for _, level in vocabulary.levels), None], dtype=pl.String)
    numbers = {
        name: pl.Series(x, nan_to_null=True) for name, x in zip(vocabulary.numbers, histories.numbers.T, strict=True)
    }
    categories = {name: labels.gather(x) for name, x in zip(vocabulary.categories, histories.categories.T, strict=True)}
    return pl.DataFrame(numbers | categories)


def _encode_context(
    vocabulary: Vocabulary, columns: Mapping[str, Column], row_count: int
) -> tuple[Float[np.ndarray, "n numbers"], Int[np.ndarray, "n categories"]]:
    numbers = np.full((row_count, len(vocabulary.numbers)), np.nan, np.float32)
    categories = np.full((row_count, len(vocabulary.categories)), UNKNOWN, np.int32)
    for index, name in enumerate(vocabulary.numbers):
        if name in columns:
            numbers[:, index] = values.parse_optional_numbers(columns[name], "auto", "that column holds numbers.")
    for index, name in enumerate(vocabulary.categories):
        if name in columns:
            codes, labels = values.encode_labels(values.cast_to_id(columns[name]).to_text())
            level_codes = find_indices([(name, label) for label in labels], vocabulary.levels)
            categories[:, index] = np.append(level_codes, np.int32(UNKNOWN))[codes]
    return numbers, categories
