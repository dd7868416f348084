"""Serving lists in the log's own ids, under business rules, in batches of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from jaxpg.errors import UserError
from jaxpg.recommender.data.columns import format_names
from jaxpg.recommender.data.interactions import UNKNOWN, Histories, Interactions, find_codes
from jaxpg.recommender.data.values import format_ids, parse_event_rewards
from jaxpg.recommender.evaluation.ranking import ItemFilter, Scorer, find_top_items, score_in_chunks
from jaxpg.recommender.models.baselines import fit_fallback
from jaxpg.recommender.serving.requests import Requests, decode_context
from jaxpg.recommender.serving.slates import MAX_SLATE_SIZE, sample_slates

MAX_TABLE_ROWS = 100_000_000
MAX_BATCH_ROWS = 2**20
MAX_BATCH_REQUESTS = 2**14
PURCHASE_EVENTS = ("purchase", "buy", "bought", "order", "transaction", "sale")


@dataclass(frozen=True)
class ServingOptions:
    """What to serve. `RecommenderResult.recommend` describes the fields."""

    k: int = 10
    include_seen: bool | None = None
    allow: Iterable[object] | None = None
    deny: Iterable[object] | None = None
    exclude_purchased: bool = False
    purchase_reward: float | None = None
    sample: bool = False
    seed: int | None = None


@dataclass(frozen=True, eq=False)
class Recommender:
    """A trained policy with the data that serving needs.

    Attributes:
        policy: Gives log-probabilities.
        interactions: The whole log, so that each user's latest events count.
        filter_seen: Whether a user's seen items are excluded by default.
        event_rewards: The `--event-rewards` of training, which identify the purchases.
    """

    policy: Scorer
    interactions: Interactions
    filter_seen: bool
    event_rewards: Sequence[str] = ()

    def recommend(self, requests: Requests, options: ServingOptions) -> pl.DataFrame:
        """Return all of `iterate_tables` as one table."""
        if len(requests.keys) * min(options.k, self.interactions.item_count) > MAX_TABLE_ROWS:
            raise UserError(
                f"That is over {MAX_TABLE_ROWS:,} recommendations in memory. Lower -k, or write them to a file with "
                "python -m jaxpg.recommend --out."
            )
        return pl.concat(self.iterate_tables(requests, options))

    def iterate_tables(self, requests: Requests, options: ServingOptions) -> Iterator[pl.DataFrame]:
        """Yield at least one table, for consecutive batches of `requests`.

        The columns are those of `requests.keys`, `item`, `rank` (from 1), `score` (a log-probability) and `source`
        (`policy` or `popularity`). Sampled slates also have `propensity` and the context columns.
        """
        if options.k < 1:
            raise UserError(f"-k is {options.k}, but must be at least 1.")
        k = min(options.k, self.interactions.item_count)
        if options.sample and k > MAX_SLATE_SIZE:
            raise UserError(f"-k is {options.k}, but --sample draws slates of at most {MAX_SLATE_SIZE} items.")
        item_filter = self._make_item_filter(options)
        generator = np.random.default_rng(options.seed) if options.sample else None
        batch_size = min(max(MAX_BATCH_ROWS // k, 1), MAX_BATCH_REQUESTS)
        for start in range(0, max(len(requests.keys), 1), batch_size):
            batch = slice(start, start + batch_size)
            batch_requests = Requests(requests.keys[batch], requests.histories[batch], requests.uses_policy[batch])
            yield self._make_table(batch_requests, k, item_filter, generator)

    def _make_table(
        self, requests: Requests, k: int, item_filter: ItemFilter, generator: np.random.Generator | None
    ) -> pl.DataFrame:
        keys, histories, uses_policy = requests
        item, score, propensity = (np.empty((len(keys), k), dtype) for dtype in (np.int32, np.float32, np.float64))
        for is_policy in np.unique(uses_policy):
            scorer, indices = self.policy if is_policy else self._fallback, np.flatnonzero(uses_policy == is_policy)
            if generator is None:
                item[indices], score[indices] = find_top_items(scorer, histories[indices], k, item_filter)
                continue
            for chunk, scores in score_in_chunks(scorer, histories[indices], item_filter):
                item[indices[chunk]], propensity[indices[chunk]] = sample_slates(scores, k, generator)
                score[indices[chunk]] = np.take_along_axis(scores, item[indices[chunk]], 1)
        request, position = np.nonzero(item != UNKNOWN)
        columns = {
            "item": self.interactions.vocabulary.items.gather(item[request, position]),
            "rank": pl.Series(position + 1),
            "score": pl.Series(score[request, position]),
            "source": pl.Series(["popularity", "policy"]).gather(uses_policy[request].astype(np.uint32)),
        }
        if generator is not None:
            columns["propensity"] = pl.Series(propensity[request, position])
            columns |= _get_context_columns(histories[request], [*keys.columns, *columns])
        return pl.DataFrame(keys[request].to_dict() | columns)

    @cached_property
    def _fallback(self) -> Scorer:
        return fit_fallback(self.interactions)

    def _make_item_filter(self, options: ServingOptions) -> ItemFilter:
        filter_seen = self.filter_seen if options.include_seen is None else not options.include_seen
        item_filter = ItemFilter.from_filter_seen(filter_seen)
        if not filter_seen and (options.exclude_purchased or options.purchase_reward is not None):
            item_filter = ItemFilter(self._get_purchase_reward(options))
        if options.allow is None and options.deny is None:
            return item_filter
        is_allowed = np.ones(self.interactions.item_count, bool)
        if options.allow is not None:
            is_allowed = self._mark_items(options.allow)
            if not is_allowed.any():
                examples = format_names(self.interactions.vocabulary.items.head(3).to_list())
                raise UserError(
                    f"No item on the allow-list is in the log, whose ids look like {examples}. Check --allow."
                )
        if options.deny is not None:
            is_allowed &= ~self._mark_items(options.deny)
            if not is_allowed.any():
                raise UserError("The deny-list excludes every item that could be recommended. Check --deny.")
        return item_filter._replace(is_allowed=is_allowed)

    def _mark_items(self, ids: Iterable[object]) -> np.ndarray:
        """Ids that are not in the catalogue cannot be scored, and are ignored."""
        codes = find_codes(format_ids(ids), self.interactions.vocabulary.items)
        return np.bincount(codes[codes != UNKNOWN], minlength=self.interactions.item_count) > 0

    def _get_purchase_reward(self, options: ServingOptions) -> float:
        """Return the lowest reward that counts as a purchase. Without event names, any positive reward does."""
        if options.purchase_reward is not None:
            return options.purchase_reward
        rewards = parse_event_rewards(self.event_rewards)
        purchase_rewards = [reward for event, reward in rewards.items() if event.startswith(PURCHASE_EVENTS)]
        return min(purchase_rewards, default=max(rewards.values(), default=float(np.finfo(np.float64).tiny)))


def _get_context_columns(histories: Histories, reserved_names: Sequence[str]) -> dict[str, pl.Series]:
    columns = decode_context(histories).to_dict()
    return {f"context_{name}" if name in reserved_names else name: cells for name, cells in columns.items()}
