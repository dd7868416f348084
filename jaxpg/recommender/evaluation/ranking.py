"""From scores to top-k lists, and from lists to hit rate, NDCG and coverage."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpg.recommender.data.interactions import UNKNOWN, Histories

type Scores = Float[np.ndarray, "n items"]
type Scorer = Callable[[Histories], Scores]
"""Scores every item for each history; higher is better."""

MAX_SCORES_PER_CHUNK = 2**23
MAX_HISTORIES_PER_CHUNK = 1024


class ItemFilter(NamedTuple):
    """Which items may be recommended.

    Attributes:
        min_excluded_reward: An item is excluded for a user whose history has it with at least this reward. It is -inf
            to exclude all seen items, and inf to exclude none.
        is_allowed: The items that anyone may get, or None for all.
    """

    min_excluded_reward: float = np.inf
    is_allowed: Bool[np.ndarray, " items"] | None = None

    @classmethod
    def from_filter_seen(cls, filter_seen: bool) -> "ItemFilter":
        return cls(-np.inf if filter_seen else np.inf)


class TopItems(NamedTuple):
    """Lists in rank order. Where fewer than k items are eligible, the rest are UNKNOWN with a score of -inf."""

    item: Int[np.ndarray, "n k"]
    score: Float[np.ndarray, "n k"]


class RankingMetrics(NamedTuple):
    """Metrics over `row_count` rewarded rows. `coverage` is the fraction of the catalogue that is in some list."""

    hit_rate: float
    ndcg: float
    coverage: float
    hit_count: int
    row_count: int


def score_in_chunks(scorer: Scorer, histories: Histories, item_filter: ItemFilter) -> Iterator[tuple[slice, Scores]]:
    """Yield slices of `histories` and their scores, with -inf for excluded items. Memory use is bounded."""
    affordable_size = max(MAX_SCORES_PER_CHUNK // histories.interactions.item_count, 1)
    size = min(MAX_HISTORIES_PER_CHUNK, 2 ** (affordable_size.bit_length() - 1))
    limits = np.float32(np.inf) if item_filter.is_allowed is None else np.where(item_filter.is_allowed, np.inf, -np.inf)
    for start in range(0, len(histories), size):
        chunk = slice(start, start + size)
        scores = np.minimum(scorer(histories[chunk]), limits, dtype=np.float32, casting="unsafe")
        # `fmax` replaces NaN, so a diverged model recommends nothing and has no hits.
        np.fmax(scores, -np.inf, out=scores)
        if item_filter.min_excluded_reward < np.inf:
            scores[histories[chunk].list_items(item_filter.min_excluded_reward)] = -np.inf
        yield chunk, scores


def find_top_items(scorer: Scorer, histories: Histories, k: int, item_filter: ItemFilter) -> TopItems:
    """Return the k best eligible items for each history. Of equal scores, the id that sorts first wins."""
    shape = (len(histories), min(k, histories.interactions.item_count))
    top_items = TopItems(np.empty(shape, np.int32), np.empty(shape, np.float32))
    for chunk, scores in score_in_chunks(scorer, histories, item_filter):
        top_items.score[chunk], top_items.item[chunk] = jax.lax.top_k(scores, shape[1])
    top_items.item[np.isneginf(top_items.score)] = UNKNOWN
    return top_items


def compute_discounts(lists: Int[np.ndarray, "n k"], item: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Return 1/log2(1 + rank) of each item in its list, or 0 if it is not listed."""
    is_hit = (lists == item[:, None]) & (lists != UNKNOWN)
    return is_hit @ (1 / np.log2(np.arange(lists.shape[1]) + 2))


def compute_ranking_metrics(
    lists: Int[np.ndarray, "n k"], item: Int[np.ndarray, " n"], item_count: int
) -> RankingMetrics:
    """Return how well `lists` predict `item`, the items of rewarded rows. Without rows, the rates are NaN."""
    discounts = compute_discounts(lists, item)
    hit_count, row_count = int(np.count_nonzero(discounts)), len(item)
    return RankingMetrics(
        hit_rate=hit_count / (row_count or np.nan),
        ndcg=float(discounts.sum()) / (row_count or np.nan),
        coverage=len(np.unique(lists[lists != UNKNOWN])) / item_count,
        hit_count=hit_count,
        row_count=row_count,
    )
