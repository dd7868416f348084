"""Synthetic logs: a shop whose true click rates are known, and users with rated histories."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Float

type SegmentTable = Float[np.ndarray, "segments items"]

SEGMENT_COLUMN = "context_segment"
_SEGMENT_PREFIX = "segment-"


@dataclass(frozen=True, eq=False)
class Simulator:
    """Visitors from equally common segments click each displayed item independently, whatever its position.

    The logging policy is biased: it mostly displays a few promoted items with a moderate click rate, and each
    segment's best items are among the rest.
    """

    click_rate: SegmentTable
    logging_policy: SegmentTable

    @classmethod
    def create(
        cls,
        seed: int = 0,
        item_count: int = 30,
        segment_count: int = 4,
        promoted_count: int = 3,
        exploration: float = 0.3,
    ) -> Self:
        """Return a shop whose logging policy displays a uniformly random item with probability `exploration`."""
        generator = np.random.default_rng(seed)
        rates = np.tile(0.9 * 0.8 ** np.arange(item_count - promoted_count), (segment_count, 1))
        click_rate = np.hstack([np.full((segment_count, promoted_count), 0.2), generator.permuted(rates, axis=1)])
        logging_policy = np.full((segment_count, item_count), exploration / item_count)
        promoted_shares = generator.dirichlet(np.full(promoted_count, 5.0), segment_count)
        logging_policy[:, :promoted_count] += (1 - exploration) * promoted_shares
        return cls(click_rate, logging_policy)

    @property
    def logging_value(self) -> float:
        """The expected clicks per item that the logging policy displays."""
        return self.compute_draw_value(self.logging_policy)

    def list_segments(self) -> pl.DataFrame:
        """Return one visit from each segment, for `recommend(requests=...)`."""
        return _make_visits(np.arange(len(self.click_rate)))

    def sample_visits(self, visit_count: int, seed: int = 0) -> pl.DataFrame:
        """Return visits from random segments, for `recommend(requests=...)`."""
        return _make_visits(np.random.default_rng([seed, 2]).integers(len(self.click_rate), size=visit_count))

    def sample_log(self, row_count: int = 100_000, seed: int = 0) -> pl.DataFrame:
        """Return the logging policy's impressions, one for each visit, with `item`, `click` and `propensity`."""
        generator = np.random.default_rng([seed, 1])
        segment = generator.integers(len(self.click_rate), size=row_count)
        item = np.empty(row_count, int)
        for index, policy in enumerate(self.logging_policy):
            item[segment == index] = generator.choice(len(policy), np.sum(segment == index), p=policy)
        click = (generator.random(row_count) < self.click_rate[segment, item]).astype(int)
        return _make_visits(segment).with_columns(item=item, click=click, propensity=self.logging_policy[segment, item])

    def sample_clicks(self, slates: pl.DataFrame, seed: int = 0) -> pl.DataFrame:
        """Return sampled `slates` with a `click` column."""
        segment = slates[SEGMENT_COLUMN].str.strip_prefix(_SEGMENT_PREFIX).cast(pl.Int64).to_numpy()
        click_rate = self.click_rate[segment, slates["item"].cast(pl.Int64).to_numpy()]
        return slates.with_columns(
            click=(np.random.default_rng([seed, 3]).random(len(slates)) < click_rate).astype(int)
        )

    def compute_served_value(self, lists: pl.DataFrame) -> float:
        """Return the expected clicks per displayed item of `lists`, the recommendations for `list_segments()`."""
        return float(self.click_rate[lists["request"].to_numpy(), lists["item"].cast(pl.Int64).to_numpy()].mean())

    def get_policy_table(self, lists: pl.DataFrame) -> SegmentTable:
        """Return the policy's probabilities, from recommendations of every item for `list_segments()`."""
        table = np.zeros_like(self.click_rate)
        table[lists["request"].to_numpy(), lists["item"].cast(pl.Int64).to_numpy()] = np.exp(lists["score"].to_numpy())
        return table

    def compute_draw_value(self, policy: SegmentTable, draw_count: int = 1) -> float:
        """Return the expected clicks on the distinct items among `draw_count` independent draws from `policy`."""
        inclusion_probability = 1 - (1 - np.minimum(policy, 1)) ** draw_count
        return float(np.sum(inclusion_probability * self.click_rate, 1).mean())


def _make_visits(segment: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame({SEGMENT_COLUMN: _SEGMENT_PREFIX + pl.Series(segment).cast(pl.String)})


def make_browsing_log(
    user_count: int = 1000, item_count: int = 300, mean_length: int = 20, seed: int = 0
) -> pl.DataFrame:
    """Return rated histories. Each item is a successor of the previous one, from the user's genre, or just popular."""
    generator = np.random.default_rng(seed)
    lengths = generator.geometric(1 / mean_length, user_count)
    user = np.repeat(np.arange(user_count), lengths)
    step = np.arange(len(user)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    genre_size = min(item_count, 30)
    user_genre = generator.integers(item_count // genre_size, size=user_count)
    genre_item = user_genre[user] * genre_size + (genre_size * generator.random(len(user)) ** 2).astype(int)
    popular_item = generator.permutation(item_count)[(item_count * generator.random(len(user)) ** 3).astype(int)]
    cause = generator.choice(3, len(user), p=[0.35, 0.45, 0.2])
    is_from_genre, is_pending = cause == 1, (cause == 0) & (step > 0)
    item = np.where(is_from_genre, genre_item, popular_item)
    successors = generator.integers(item_count, size=(item_count, 3))
    pending_rows = np.flatnonzero(is_pending)
    while len(pending_rows):
        ready_rows = pending_rows[~is_pending[pending_rows - 1]]
        item[ready_rows] = successors[item[ready_rows - 1], generator.integers(3, size=len(ready_rows))]
        is_pending[ready_rows] = False
        pending_rows = pending_rows[is_pending[pending_rows]]
    rating = generator.integers(1, 4, len(user)) + 2 * is_from_genre
    time = 1_700_000_000 + generator.integers(30 * 86_400, size=user_count)[user] + 3600 * step
    return pl.DataFrame({"user": user, "item": item, "rating": rating, "timestamp": time})
