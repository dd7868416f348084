"""An interaction log as NumPy arrays, and the user histories that a recommender scores."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int
from scipy import sparse

COMMON_REPEAT_FRACTION = 0.05
UNKNOWN = -1
"""The code of an id or a context value that is not in the vocabulary."""
ROW_FIELDS = ("user", "item", "reward", "time", "numbers", "categories", "propensity", "is_inherited")
"""The fields of `Interactions` that have one entry per row. They are also the keys of the stored arrays."""

type Rows = Int[np.ndarray, " n"]
type RowMask = Bool[np.ndarray, " rows"]


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The ids behind the integer codes of a log: code i is the i-th id in sorted order.

    Attributes:
        items: The sorted item ids.
        users: The sorted user ids, or None for a contextual bandit.
        numbers: The names of the numeric context columns.
        categories: The sorted levels of each categorical context column. Codes continue across columns.
    """

    items: pl.Series
    users: pl.Series | None = None
    numbers: tuple[str, ...] = ()
    categories: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def levels(self) -> list[tuple[str, str]]:
        """The column and the value of each category code."""
        return [(column, level) for column, levels in self.categories.items() for level in levels]

    @property
    def user_count(self) -> int:
        return 0 if self.users is None else len(self.users)


def find_codes(ids: pl.Series, sorted_ids: pl.Series | None) -> Int[np.ndarray, " ids"]:
    """Return the index of each of `ids` in `sorted_ids`, or UNKNOWN for a missing or null id."""
    if sorted_ids is None or sorted_ids.is_empty():
        return np.full(len(ids), UNKNOWN, np.int32)
    index = sorted_ids.search_sorted(ids.fill_null("")).clip(upper_bound=len(sorted_ids) - 1)
    is_found = (sorted_ids.gather(index) == ids).fill_null(False).to_numpy()
    return np.where(is_found, index.to_numpy().astype(np.int32), UNKNOWN)


def find_indices[T](values: list[T] | tuple[T, ...], known: list[T] | tuple[T, ...]) -> Int[np.ndarray, " values"]:
    """Return the index of each of `values` in the unsorted `known`, or UNKNOWN."""
    indices = {value: index for index, value in enumerate(known)}
    return np.array([indices.get(value, UNKNOWN) for value in values], np.int32)


@dataclass(frozen=True, eq=False)
class Interactions:
    """The rows of a log, sorted by user and then by time.

    Attributes:
        user: A code at or above `vocabulary.user_count` is an anonymous user, who has exactly one row.
        time: Seconds since 1970, or a sequence number if `has_times` is false.
        numbers: The numeric context; NaN where it is missing.
        categories: The categorical context; UNKNOWN where it is missing.
        propensity: The logging policy's probability of the item; NaN on inherited rows that had none.
        is_inherited: True on the rows that the `--init-from` model was trained on.
    """

    vocabulary: Vocabulary
    user: Int[np.ndarray, " rows"]
    item: Int[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]
    numbers: Float[np.ndarray, "rows numbers"]
    categories: Int[np.ndarray, "rows categories"]
    propensity: Float[np.ndarray, " rows"] | None = None
    has_times: bool = True
    is_inherited: Bool[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.item)

    @property
    def item_count(self) -> int:
        return len(self.vocabulary.items)

    @property
    def has_users(self) -> bool:
        return self.vocabulary.users is not None

    @cached_property
    def is_first(self) -> RowMask:
        """True on each user's first row."""
        return np.diff(self.user, prepend=-1) != 0

    @cached_property
    def event_start(self) -> Int[np.ndarray, " rows"]:
        """The first row of each row's event.

        An event is a run of rows that are simultaneous, so that none is history for another: the copies of one
        (user, item, time), or, with propensities, the slate shown to one user at one time.
        """
        same_time, same_item = (np.diff(column, prepend=np.nan) == 0 for column in (self.time, self.item))
        is_copy = same_item & (same_time | (not self.has_times))
        continues = is_copy if self.propensity is None else np.where(np.isnan(self.propensity), is_copy, same_time)
        return np.maximum.accumulate(np.where(continues & ~self.is_first, 0, np.arange(len(self), dtype=np.int32)))

    @property
    def is_event_start(self) -> RowMask:
        return self.event_start == np.arange(len(self), dtype=np.int32)

    @cached_property
    def item_row_counts(self) -> Int[np.ndarray, " items"]:
        return np.bincount(self.item, minlength=self.item_count)

    @cached_property
    def mean_reward(self) -> float:
        return float(self.reward.mean())

    @cached_property
    def has_negative_feedback(self) -> bool:
        """Whether some row has a reward of 0 or less, such as an unclicked impression or a dislike."""
        return bool((self.reward <= 0).any())

    @cached_property
    def reward_baseline(self) -> float:
        """The reward below which a row counts against its item: the mean if there is negative feedback, else 0."""
        return max(self.mean_reward, 0.0) if self.has_negative_feedback else 0.0

    @cached_property
    def has_common_repeats(self) -> bool:
        """Whether users often return to an item. Copies of a row that share its timestamp are not repeats."""
        pair = self.user.astype(np.int64) * self.item_count + self.item
        is_copy = (np.diff(pair, prepend=-1) == 0) & (np.diff(self.time, prepend=np.nan) == 0)
        return 1 - pl.Series(pair).sort().n_unique() / int(np.count_nonzero(~is_copy)) > COMMON_REPEAT_FRACTION

    def select_rows(self, rows: RowMask | Rows) -> Self:
        """Return the rows given by a mask or by indices, with the same vocabulary."""
        columns = {name: column[rows] for name in ROW_FIELDS if (column := getattr(self, name)) is not None}
        return replace(self, **columns)

    def get_histories_before(self, rows: Rows) -> "Histories":
        """Return what was known before each of `rows`: the user's earlier events, and the row's own context."""
        start = np.searchsorted(self.user, self.user[rows])
        return Histories(self, start, self.event_start[rows], self.numbers[rows], self.categories[rows])

    def get_user_histories(self, users: Rows) -> "Histories":
        """Return all rows of each user, with the context of the last one. An UNKNOWN user has neither."""
        # A search for another integer type would first convert the whole column.
        users = users.astype(self.user.dtype)
        start, stop = np.searchsorted(self.user, users), np.searchsorted(self.user, users, side="right")
        is_empty = (start == stop)[:, None]
        numbers = np.where(is_empty, np.nan, self.numbers[stop - 1])
        return Histories(self, start, stop, numbers, np.where(is_empty, UNKNOWN, self.categories[stop - 1]))


@dataclass(frozen=True, eq=False)
class Histories:
    """A batch of inputs to a recommender.

    History i is the rows `start[i]:stop[i]` of `interactions`, possibly none, with the context `numbers[i]` and
    `categories[i]`.
    """

    interactions: Interactions
    start: Int[np.ndarray, " n"]
    stop: Int[np.ndarray, " n"]
    numbers: Float[np.ndarray, "n numbers"]
    categories: Int[np.ndarray, "n categories"]

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: slice | np.ndarray) -> "Histories":
        return Histories(
            self.interactions, self.start[index], self.stop[index], self.numbers[index], self.categories[index]
        )

    def list_items(self, min_reward: float = -np.inf) -> tuple[Rows, Rows]:
        """Return the history index and the item of every row whose reward is at least `min_reward`."""
        lengths = self.stop - self.start
        history = np.repeat(np.arange(len(self)), lengths)
        rows = np.arange(len(history)) + (self.start - np.cumsum(lengths) + lengths)[history]
        is_listed = self.interactions.reward[rows] >= min_reward
        return history[is_listed], self.interactions.item[rows[is_listed]]

    def to_indicator_matrix(self, min_reward: float = -np.inf) -> sparse.csr_array:
        """Return a (histories, items) matrix with a 1 for each item that `list_items` gives."""
        history, item = self.list_items(min_reward)
        shape = (len(self), self.interactions.item_count)
        return sparse.csr_array((np.ones(len(item), np.float32), (history, item)), shape).sign()
