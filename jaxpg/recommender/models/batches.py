"""A log on the device, and the windows of it that each update trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxpg.recommender.data.interactions import Interactions, RowMask
from jaxpg.recommender.models.history import Events
from jaxpg.recommender.models.topk import LoggedWindows, Negatives
from jaxpg.types import PRNGKey

NEGLIGIBLE_DISCOUNT = 1e-4
MIN_BATCH_ROWS, MAX_BATCH_ROWS = 512, 4096
MAX_SEEN_TABLE_ENTRIES = 2**24
"""Seen items matter in a softmax where they are a large part of the catalogue, which is where the table is small."""
POPULARITY_SHARE = 0.8
"""Negatives are drawn by popularity, where most of a softmax's mass is, and the rest uniformly."""
_CDF_SCALE = 2**31


class LogArrays(NamedTuple):
    """A log and some subsets of its rows. As an argument of a compiled function, it is not copied into the program.

    Attributes:
        event_start: As in `Interactions`, or None if every event is one row.
        user: Each row's index into `first_rows`, or None with it.
        first_rows: The first row of each user with each item, or the number of rows if there is none.
        subset_rows: The row indices of each subset, padded with zeros.
        subset_sizes: The number of rows in each subset.
        negative_cdfs: For each subset, the cumulative distribution of negatives. It is in fixed point, because
            float32 cannot resolve the probability of one item in a million.
    """

    item: Int[Array, " rows"]
    reward: Float[Array, " rows"]
    is_first: Bool[Array, " rows"]
    numbers: Float[Array, "rows numbers"]
    categories: Int[Array, "rows categories"]
    propensity: Float[Array, " rows"] | None
    event_start: Int[Array, " rows"] | None
    user: Int[Array, " rows"] | None
    first_rows: Int[Array, "users items"] | None
    subset_rows: Int[Array, "subsets rows"]
    subset_sizes: Int[Array, " subsets"]
    negative_cdfs: UInt32[Array, "subsets items+1"]

    @classmethod
    def from_interactions(cls, log: Interactions, subsets: Sequence[RowMask] = (), mask_seen: bool = False) -> Self:
        """Copy a log to the device.

        Args:
            log: All rows.
            subsets: The rows that each model may train on: a prefix of each user's events. By default all rows.
            mask_seen: Whether batches mark each user's earlier items, if the table of those is small enough.
        """
        subsets = subsets or [np.ones(len(log), bool)]
        subset_rows = np.zeros((len(subsets), len(log)), np.int32)
        for rows, is_included in zip(subset_rows, subsets, strict=True):
            rows[: is_included.sum()] = np.flatnonzero(is_included)
        user = first_rows = None
        user_count = log.vocabulary.user_count
        if mask_seen and (user_count + 1) * log.item_count <= MAX_SEEN_TABLE_ENTRIES:
            # Anonymous users share the last entry, in which nothing is seen.
            user = np.minimum(log.user, user_count)
            first_rows = np.full((user_count + 1, log.item_count), len(log), np.int32)
            np.minimum.at(first_rows, (user, log.item), np.arange(len(log), dtype=np.int32))
            first_rows[-1] = len(log)
        arrays = (
            *(log.item, log.reward, log.is_first, log.numbers, log.categories, log.propensity),
            None if log.is_event_start.all() else log.event_start,
            *(user, first_rows, subset_rows),
            np.array([is_included.sum() for is_included in subsets], np.int32),
            np.stack([_make_negative_cdf(log.item[is_included], log.item_count) for is_included in subsets]),
        )
        return cls(*jax.device_put(arrays))


@dataclass(frozen=True)
class WindowSampler:
    """Samples windows that start at a uniform row and continue into the next user, and around the end of the log.

    So every row is equally likely, short histories train like long ones, and no computation goes into padding.

    Attributes:
        window_size: T, the rows in a window.
        window_count: N, the windows in a batch.
        lookahead: The rewards after a window that its returns include.
        negative_count: The size of the sampled softmax; 0 for the exact one.
    """

    window_size: int
    window_count: int
    lookahead: int = 0
    negative_count: int = 0

    @classmethod
    def from_log(
        cls, train: Interactions, window_size: int, gamma: float = 0.0, batch_rows: int = 0, negative_count: int = 0
    ) -> Self:
        """Return the sampler for `train`. `gamma` is the largest discount in use; `batch_rows` of 0 selects a size."""
        # Adam updates every embedding at each step, so a large catalogue needs a larger batch to amortize that.
        default_rows = min(max(MIN_BATCH_ROWS, min(train.item_count // 16, len(train) // 200)), MAX_BATCH_ROWS)
        max_length = int(np.bincount(train.user).max())
        horizon = 1 if gamma == 0 else max_length if gamma >= 1 else math.ceil(math.log(NEGLIGIBLE_DISCOUNT, gamma))
        window_count = math.ceil((batch_rows or default_rows) / window_size)
        return cls(window_size, window_count, min(horizon, max_length) - 1, negative_count)

    @property
    def rows_per_update(self) -> int:
        return self.window_size * self.window_count

    def sample_batch(self, log: LogArrays, key: PRNGKey, subset: Array | int = 0) -> LoggedWindows:
        """Return a batch from the rows of `subset`, with a `progress` of 0."""
        start_key, negatives_key = jax.random.split(key)
        size = log.subset_sizes[subset]
        starts = jax.random.randint(start_key, (1, self.window_count), 0, size, jnp.int32)
        steps = jnp.arange(self.window_size + self.lookahead + 1)[:, None]
        extended_rows = log.subset_rows[subset, (starts + steps) % size]
        rows, steps = extended_rows[: self.window_size], steps[: self.window_size]
        event_start, input_rows, state_index = rows, rows, None
        if log.event_start is not None:
            # All rows of an event use the state before it, even if the window starts inside the event.
            event_start = log.event_start[rows]
            input_rows, state_index = (
                jnp.where(steps == 0, event_start, rows),
                jnp.maximum(steps - rows + event_start, 0),
            )
        negatives = is_seen = None
        if self.negative_count:
            negatives = sample_negatives(log.negative_cdfs[subset], negatives_key, self.negative_count)
        if log.first_rows is not None:
            items = jnp.arange(log.first_rows.shape[1]) if negatives is None else negatives.item
            is_seen = _mark_seen_items(log, rows, event_start[0], items)
            if state_index is not None:
                is_seen = is_seen[state_index, jnp.arange(self.window_count)[None]]
        previous_rows = input_rows - 1
        return LoggedWindows(
            events=Events(
                log.item[previous_rows],
                log.reward[previous_rows],
                log.is_first[input_rows],
                log.numbers[rows],
                log.categories[rows],
            ),
            action=log.item[rows],
            reward=log.reward[extended_rows[:-1]],
            is_last=log.is_first[extended_rows[1:]],
            propensity=None if log.propensity is None else log.propensity[rows],
            negatives=negatives,
            progress=jnp.zeros(()),
            state_index=state_index,
            is_seen=is_seen,
        )


def _mark_seen_items(
    log: LogArrays, rows: Int[Array, "T N"], first_event_start: Int[Array, " N"], items: Int[Array, " M"]
) -> Bool[Array, "T N M"]:
    """Return which `items` each row's user had before it. Only a window's first user has rows before the window."""
    assert log.first_rows is not None and log.user is not None
    first_rows = log.first_rows[log.user[rows[0]][:, None], items[None]]

    def add_row(is_seen: Array, row: Array) -> tuple[Array, Array]:
        is_seen &= ~log.is_first[row][:, None]
        return is_seen | (log.item[row][:, None] == items[None]), is_seen

    is_seen = lax.scan(add_row, first_rows < rows[0][:, None], rows)[1]
    return is_seen.at[0].set(first_rows < first_event_start[:, None])


def sample_negatives(cdf: UInt32[Array, " items+1"], key: PRNGKey, count: int) -> Negatives:
    """Draw items by systematic sampling: at equal steps along `cdf`, from a uniform start and around its end.

    Each draw alone follows `cdf`, and an item's count differs from its expectation by less than 1.
    """
    offsets = jnp.asarray(np.arange(count, dtype=np.int64) * _CDF_SCALE // count, jnp.uint32)
    points = (jax.random.bits(key, (), jnp.uint32) + offsets) % jnp.uint32(_CDF_SCALE)
    item = jnp.searchsorted(cdf, points, side="right", method="scan_unrolled").astype(jnp.int32) - 1
    return Negatives(item, jnp.log((cdf[item + 1] - cdf[item]).astype(float) * (count / _CDF_SCALE)))


def _make_negative_cdf(item: Int[np.ndarray, " rows"], item_count: int) -> np.ndarray:
    probability = (
        POPULARITY_SHARE * np.bincount(item, minlength=item_count) / len(item) + (1 - POPULARITY_SHARE) / item_count
    )
    return np.rint(_CDF_SCALE * np.concatenate([[0], np.cumsum(probability)[:-1], [1]])).astype(np.uint32)
