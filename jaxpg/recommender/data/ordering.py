"""The order of a log's rows. File order breaks ties, unless it is a sort order, which would leak into the split."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int
from scipy import stats

from jaxpg.recommender.data.interactions import Interactions

SIGNIFICANCE = 1e-3
MIN_SORTED_TIE_FRACTION = 0.6
# Without timestamps, file order is the only evidence of a sequence, so it is discarded only if it is plainly a sort.
MIN_SORTED_ROW_FRACTION = 0.999
MIN_GROUP_SIZE = 10


def sort_rows(rows: Interactions, rank: Int[np.ndarray, " rows"] | None = None) -> tuple[Interactions, str | None]:
    """Sort rows by user and time, with the copies of an event adjacent.

    Args:
        rows: The rows in file order. Without timestamps, `time` is the row index.
        rank: Each row's position in its slate. It identifies the slates of a log without timestamps.

    Returns:
        The sorted rows, and a note for the user if file order was replaced by a fixed pseudo-random order.
    """
    note = None
    if not rows.has_times:
        sequence, note = _make_sequence_numbers(rows, rank)
        rows = replace(rows, time=sequence)
    if not rows.has_users:
        rows = rows.select_rows(argsort_stable(rows.time))
        return replace(rows, user=np.arange(len(rows), dtype=np.int32)), note
    rows = rows.select_rows(argsort_stable(rows.user, rows.time))
    is_tied = (np.diff(rows.user) == 0) & (np.diff(rows.time) == 0)
    if not is_tied.any():
        return rows, note
    tied_rows = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
    tie_key = _find_group_minimum(tied_rows, rows.user[tied_rows], rows.time[tied_rows], rows.item[tied_rows])
    # With propensities, tied rows are one slate, and their order has no effect.
    if rows.propensity is None:
        is_comparable = is_tied & (np.diff(rows.item) != 0)
        keys = (*_list_id_orders(rows.item, rows.vocabulary.items), rows.reward)
        if any(_is_monotonic(key, is_comparable, MIN_SORTED_TIE_FRACTION) for key in keys):
            tie_key = _make_permutation(len(rows))[tie_key]
            note = "Rows with equal times are sorted by item or reward in the file, so their order is randomized."
    order = np.arange(len(rows))
    order[tied_rows] = tied_rows[argsort_stable(rows.user[tied_rows], rows.time[tied_rows], tie_key)]
    return rows.select_rows(order), note


def argsort_stable(*keys: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Return the indices that sort by the first key, then by the second, and so on."""
    frame = _make_frame(*keys)
    return frame.select(pl.arg_sort_by(frame.columns, maintain_order=True)).to_series().to_numpy()


def count_earlier_occurrences(*keys: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Return, for each row, the number of earlier rows with the same keys."""
    frame = _make_frame(*keys)
    return frame.select(pl.int_range(pl.len()).over(frame.columns)).to_series().to_numpy()


def _make_frame(*keys: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame({str(index): key for index, key in enumerate(keys)})


def _find_group_minimum(values: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    frame = _make_frame(values, *keys)
    return frame.select(pl.nth(0).min().over(frame.columns[1:])).to_series().to_numpy()


def _make_permutation(size: int) -> Int[np.ndarray, " size"]:
    return np.random.default_rng(0).permutation(size)


def _make_sequence_numbers(
    rows: Interactions, rank: Int[np.ndarray, " rows"] | None
) -> tuple[Float[np.ndarray, " rows"], str | None]:
    """Return a substitute for timestamps, equal within a slate, and a note if it is not the file's order."""
    sequence = np.arange(len(rows))
    if rank is not None:
        # The n-th row of each rank belongs to the user's n-th slate, even if a join has interleaved the users.
        sequence = _find_group_minimum(sequence, rows.user, count_earlier_occurrences(rows.user, rank))
    by_user = argsort_stable(rows.user) if rows.has_users else np.arange(len(rows))
    is_comparable = np.diff(rows.user[by_user]) == 0 if rows.has_users else np.ones(len(rows) - 1, bool)
    item_orders = _list_id_orders(rows.item[by_user], rows.vocabulary.items)
    if any(_is_monotonic(key, is_comparable, MIN_SORTED_ROW_FRACTION) for key in item_orders) or any(
        _is_grouped(key) for key in (rows.item, rows.reward, *(() if rows.has_users else rows.categories.T))
    ):
        note = "The file has no times and is sorted by item, reward or context, so its order is randomized."
        return _make_permutation(len(rows))[sequence].astype(np.float64), note
    if rows.vocabulary.users is not None:
        identified = rows.user[rows.user < rows.vocabulary.user_count]
        user_orders = _list_id_orders(identified, rows.vocabulary.users)
        if any(_is_monotonic(key, np.ones(len(key) - 1, bool), MIN_SORTED_ROW_FRACTION) for key in user_orders):
            # Each user's rows keep their order, but the end of the log is no longer the highest ids.
            key = _make_permutation(rows.user.max() + 1)[rows.user] * len(rows) + sequence
            sequence = np.unique(key, return_inverse=True)[1]
    return sequence.astype(np.float64), None


def _list_id_orders(codes: Int[np.ndarray, " rows"], ids: pl.Series) -> Iterator[Int[np.ndarray, " rows"]]:
    """Yield the rank of each id as text, as case-insensitive text, and as a number such as the 10 of `p10`."""
    yield codes
    for key in (ids.str.to_lowercase(), ids.str.pad_start(int(ids.str.len_chars().to_numpy().max()), " ")):
        yield key.rank("dense").cast(pl.Int32).to_numpy()[codes]


def _is_monotonic(key: np.ndarray, is_comparable: Bool[np.ndarray, " rows-1"], min_fraction: float) -> bool:
    """Return whether `key` changes in one direction between comparable adjacent rows, beyond chance."""
    steps = np.diff(key)[is_comparable]
    increase_count, decrease_count = int((steps > 0).sum()), int((steps < 0).sum())
    change_count, majority = increase_count + decrease_count, max(increase_count, decrease_count)
    return majority >= min_fraction * change_count and stats.binom.sf(majority - 1, change_count, 0.5) < SIGNIFICANCE


def _is_grouped(key: np.ndarray) -> bool:
    """Return whether each value of `key` forms a single run, with too many rows for that to be chance."""
    starts = np.flatnonzero(np.diff(key, prepend=np.nan))
    longest_run = np.diff(starts, append=len(key)).max()
    is_long = len(key) >= MIN_GROUP_SIZE * len(starts) and len(key) - longest_run >= MIN_GROUP_SIZE
    return bool(is_long and len(np.unique(key[starts])) == len(starts))
