"""Appending a new log to the one that an earlier model was trained on."""

from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxpg.errors import UserError
from jaxpg.recommender.data import reading
from jaxpg.recommender.data.interactions import (
    ROW_FIELDS,
    UNKNOWN,
    Interactions,
    Rows,
    Vocabulary,
    find_codes,
    find_indices,
)
from jaxpg.recommender.data.ordering import argsort_stable, count_earlier_occurrences
from jaxpg.types import PyTree

MIN_OVERLAP_FRACTION = 0.9


def merge_logs(earlier: Interactions, later: Interactions) -> Interactions:
    """Return the union of two logs, with `is_inherited` set on the rows of `earlier`.

    `later` may repeat rows of `earlier`, as a cumulative export does. Such a row appears once, with the values of
    `later`, and counts as inherited. The result has propensities if `later` has.
    """
    vocabulary = _merge_vocabularies(earlier.vocabulary, later.vocabulary)
    has_common_clock = earlier.has_times and later.has_times
    earlier, later = recode_rows(earlier, vocabulary), recode_rows(later, vocabulary)
    match_rows = _match_rows_by_time if has_common_clock else _match_rows_by_content
    earlier_matches, later_matches = match_rows(earlier, later)

    earlier_time = earlier.time
    if not has_common_clock:
        earlier_time = earlier.time - earlier.time.max() + later.time.min() - 1
    propensity = None
    if later.propensity is not None:
        propensity = np.full(len(earlier), np.nan) if earlier.propensity is None else earlier.propensity
    earlier = replace(earlier, time=earlier_time, propensity=propensity, is_inherited=np.ones(len(earlier), bool))
    earlier = earlier.select_rows(~_to_mask(earlier_matches, len(earlier)))
    # The anonymous users of the two logs are distinct.
    anonymous_offset = max(int(earlier.user.max(initial=-1)) + 1 - vocabulary.user_count, 0)
    user = np.where(later.user < vocabulary.user_count, later.user, later.user + anonymous_offset)
    later = replace(later, user=user, is_inherited=_to_mask(later_matches, len(later)))

    if len(earlier) + len(later) > reading.MAX_ROWS:
        raise UserError(
            f"With the earlier model's rows the log has over {reading.MAX_ROWS:,}, the limit. Train a new model on "
            "the most recent rows, without --init-from."
        )
    columns: dict[str, PyTree] = {
        name: np.concatenate([getattr(earlier, name), getattr(later, name)])
        for name in ROW_FIELDS
        if getattr(later, name) is not None
    }
    merged = replace(later, **columns)
    return merged.select_rows(argsort_stable(merged.user, merged.time))


def add_items(interactions: Interactions, items: pl.Series) -> Interactions:
    """Return the same rows, with `items` added to the catalogue."""
    return recode_rows(interactions, _merge_vocabularies(interactions.vocabulary, Vocabulary(items)))


def recode_rows(interactions: Interactions, vocabulary: Vocabulary) -> Interactions:
    """Return the same rows in the codes of `vocabulary`, which must contain all their users.

    An item or a category that `vocabulary` lacks becomes UNKNOWN, and a context column that the rows lack is missing.
    """
    source = interactions.vocabulary
    user = interactions.user + (vocabulary.user_count - source.user_count)
    if source.users is not None:
        is_identified = interactions.user < source.user_count
        user[is_identified] = find_codes(source.users, vocabulary.users)[interactions.user[is_identified]]
    # Each array gains a last entry, which is what an index of UNKNOWN selects.
    numbers = np.pad(interactions.numbers, [(0, 0), (0, 1)], constant_values=np.nan)
    categories = np.pad(interactions.categories, [(0, 0), (0, 1)], constant_values=UNKNOWN)
    level_codes = np.append(find_indices(source.levels, vocabulary.levels), np.int32(UNKNOWN))
    return replace(
        interactions,
        vocabulary=vocabulary,
        user=user,
        item=find_codes(source.items, vocabulary.items)[interactions.item],
        numbers=numbers[:, find_indices(vocabulary.numbers, source.numbers)],
        categories=level_codes[categories[:, find_indices(list(vocabulary.categories), list(source.categories))]],
    )


def _merge_vocabularies(first: Vocabulary, second: Vocabulary) -> Vocabulary:
    items = pl.concat([first.items, second.items]).unique().sort()
    if len(items) > reading.MAX_ITEMS:
        raise UserError(
            f"With those of --init-from or --item-features there are {len(items):,} items, and the limit is "
            f"{reading.MAX_ITEMS:,}. Drop the rarest items."
        )
    user_lists = [users for users in (first.users, second.users) if users is not None]
    categories = {
        name: sorted({*first.categories.get(name, ()), *second.categories.get(name, ())})
        for name in first.categories | second.categories
    }
    numbers = tuple(dict.fromkeys((*first.numbers, *second.numbers)))
    return Vocabulary(items, pl.concat(user_lists).unique().sort() if user_lists else None, numbers, categories)


def _to_mask(rows: Rows, size: int) -> np.ndarray:
    return np.bincount(rows, minlength=size) > 0


def _get_user_key(interactions: Interactions) -> Int[np.ndarray, " rows"]:
    """Return the user codes, with one code for all anonymous users."""
    return np.minimum(interactions.user, interactions.vocabulary.user_count)


def _join_rows(earlier_keys: list[np.ndarray], later_keys: list[np.ndarray]) -> tuple[Rows, Rows]:
    """Pair the n-th occurrence of each key in one log with its n-th occurrence in the other."""
    earlier, later = (
        pl.DataFrame(
            {str(index): key for index, key in enumerate([*keys, count_earlier_occurrences(*keys)])}
        ).with_row_index(name)
        for name, keys in (("earlier", earlier_keys), ("later", later_keys))
    )
    pairs = earlier.join(later, on=earlier.columns[1:])
    return pairs["earlier"].to_numpy(), pairs["later"].to_numpy()


def _match_rows_by_time(earlier: Interactions, later: Interactions) -> tuple[Rows, Rows]:
    candidates = np.flatnonzero(earlier.time >= later.time.min())
    earlier_keys, later_keys = ([_get_user_key(rows), rows.item, rows.time] for rows in (earlier, later))
    earlier_matches, later_matches = _join_rows([key[candidates] for key in earlier_keys], later_keys)
    return candidates[earlier_matches], later_matches


def _match_rows_by_content(earlier: Interactions, later: Interactions) -> tuple[Rows, Rows]:
    """Without timestamps, equal rows may be distinct events, so they match only where that is improbable."""
    earlier_user, later_user = _get_user_key(earlier), _get_user_key(later)
    matches = (np.empty(0, np.uint32), np.empty(0, np.uint32))
    # Either `later` restarts each history from its beginning, or it repeats the log that was appended last.
    for is_candidate in (
        np.ones(len(earlier), bool),
        *([] if earlier.is_inherited is None else [~earlier.is_inherited]),
    ):
        candidates = np.flatnonzero(is_candidate)
        earlier_rows, later_rows = _join_rows([earlier_user[candidates]], [later_user])
        earlier_rows = candidates[earlier_rows]
        is_equal = (earlier.item[earlier_rows] == later.item[later_rows]) & (
            earlier.reward[earlier_rows] == later.reward[later_rows]
        )
        if len(matches[0]) < is_equal.sum() >= MIN_OVERLAP_FRACTION * len(is_equal):
            matches = earlier_rows[is_equal], later_rows[is_equal]
    if not len(matches[0]) and earlier.has_users and later.propensity is None and not earlier.has_common_repeats:
        earlier_rows, later_rows = _join_rows([earlier_user, earlier.item], [later_user, later.item])
        is_identified = later_user[later_rows] < later.vocabulary.user_count
        return earlier_rows[is_identified], later_rows[is_identified]
    return matches
