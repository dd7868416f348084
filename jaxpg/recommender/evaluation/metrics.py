"""Evaluating the lists that a scorer serves: one validation score for model selection, and the test metrics."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from jaxpg.recommender.data.interactions import UNKNOWN, Interactions
from jaxpg.recommender.evaluation.held_out import EvaluationRows, HeldOutRows
from jaxpg.recommender.evaluation.offpolicy import Estimate, OffPolicyValue, estimate_policy_value
from jaxpg.recommender.evaluation.ranking import (
    ItemFilter,
    Scorer,
    compute_discounts,
    compute_ranking_metrics,
    find_top_items,
    score_in_chunks,
)
from jaxpg.recommender.models.baselines import estimate_item_rewards, fit_baselines
from jaxpg.types import PyTree

type Figures = dict[str, PyTree]
"""Plain values by name, as in summary.json."""

RANKING_CUTOFF = 10


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Evaluates scorers that were trained on the same rows.

    Attributes:
        train: The rows that the scorers were trained on. The baselines and the reward model are fitted to them.
        filter_seen: Whether the served lists exclude the items in a user's history.
        slate_size: K, the length of the served list whose value is estimated.
    """

    train: Interactions
    filter_seen: bool
    slate_size: int = 10

    def compute_validation_score(self, scorer: Scorer, rows: HeldOutRows) -> float:
        """Return the score that model selection maximizes.

        With logged propensities it is the value of the served list, by IPS with the mean reward as a control variate.
        Otherwise it is NDCG@10 with a gain of the reward minus `train.reward_baseline`, so that listing a disliked
        item lowers it.
        """
        if rows.propensity is None:
            gain = rows.reward - self.train.reward_baseline
            discounts = compute_discounts(self._find_lists(scorer, rows, RANKING_CUTOFF), rows.item)
            return float(gain @ discounts / (np.maximum(gain, 0).sum() or len(gain)))
        lists = self._find_lists(scorer, rows, self.slate_size)
        if (lists == UNKNOWN).all():
            return float(min(rows.reward.min(), 0))
        weight = _average_over_lists(lists, lists == rows.item[:, None]) / rows.propensity
        return float(rows.reward.mean() + np.mean(weight * (rows.reward - rows.reward.mean())))

    def compute_test_figures(self, scorer: Scorer, rows: EvaluationRows, behaviour: Scorer | None = None) -> Figures:
        """Return `hr_at_10`, `ndcg_at_10`, `coverage` and, if there are propensities, `off_policy`.

        Args:
            scorer: The model.
            rows: The test rows.
            behaviour: Log-probabilities that estimate the logging policy, for a log without propensities.
        """
        lists = self._find_lists(scorer, rows.rewarded, RANKING_CUTOFF)
        ranking = compute_ranking_metrics(lists, rows.rewarded.item, self.train.item_count)
        figures: Figures = {"hr_at_10": ranking.hit_rate, "ndcg_at_10": ranking.ndcg, "coverage": ranking.coverage}
        displayed, source = rows.displayed, "logged"
        if displayed.propensity is None and behaviour is not None:
            displayed, source = (
                displayed._replace(propensity=self._estimate_propensities(behaviour, displayed)),
                "estimated",
            )
        if displayed.propensity is not None:
            value = self.estimate_served_value(scorer, displayed)._asdict()
            figures["off_policy"] = {name: x._asdict() if isinstance(x, Estimate) else x for name, x in value.items()}
            figures["off_policy"] |= {"propensities": source, "slate_size": self.slate_size}
        return replace_non_finite(figures)

    def evaluate_baselines(self, rows: EvaluationRows) -> dict[str, Figures]:
        """Return the test figures of each baseline, by name."""
        return {name: self.compute_test_figures(scorer, rows) for name, scorer in fit_baselines(self.train).items()}

    def estimate_served_value(self, scorer: Scorer, rows: HeldOutRows) -> OffPolicyValue:
        """Estimate the expected reward of one displayed item of the top-K list. `rows` must have propensities."""
        assert rows.propensity is not None
        lists = self._find_lists(scorer, rows, self.slate_size)
        item_rewards = estimate_item_rewards(self.train)
        return estimate_policy_value(
            rows.reward,
            _average_over_lists(lists, lists == rows.item[:, None]),
            rows.propensity,
            item_rewards[rows.item],
            _average_over_lists(lists, item_rewards[lists]),
            user=rows.user,
        )

    def _find_lists(self, scorer: Scorer, rows: HeldOutRows, k: int) -> Int[np.ndarray, "n k"]:
        return find_top_items(scorer, rows.histories, k, ItemFilter.from_filter_seen(self.filter_seen)).item

    def _estimate_propensities(self, behaviour: Scorer, rows: HeldOutRows) -> Float[np.ndarray, " n"]:
        log_propensity = np.empty(len(rows.item))
        for chunk, scores in score_in_chunks(behaviour, rows.histories, ItemFilter.from_filter_seen(self.filter_seen)):
            scores = np.maximum(scores, np.log(np.finfo(np.float32).tiny))
            logged_scores = np.take_along_axis(scores, rows.item[chunk, None], 1)[:, 0]
            log_propensity[chunk] = logged_scores - special.logsumexp(scores, 1)
        return np.exp(log_propensity)


def describe_log(
    interactions: Interactions, mapping: str, split: str, rows: EvaluationRows, filter_seen: bool
) -> Figures:
    """Return the `log` entry of an evaluation. `test_rows` counts the rewarded rows that are ranked."""
    return {
        "rows": len(interactions),
        "users": interactions.vocabulary.user_count,
        "items": interactions.item_count,
        "mapping": mapping,
        "split": split,
        "test_rows": len(rows.rewarded.item),
        "filter_seen": filter_seen,
        "propensities": "estimated" if interactions.propensity is None else "logged",
    }


def _average_over_lists(lists: Int[np.ndarray, "n k"], values: np.ndarray) -> Float[np.ndarray, " n"]:
    """Return the mean of `values`, of shape (n, k), over the items of each list; 0 for an empty list."""
    is_listed = lists != UNKNOWN
    return (values * is_listed).sum(1) / np.maximum(is_listed.sum(1), 1)


def replace_non_finite(value: PyTree) -> PyTree:
    """Return nested dicts with None for each float that is not finite, which JSON cannot represent."""
    if isinstance(value, dict):
        return {name: replace_non_finite(entry) for name, entry in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
