"""Blending the policy with the log's item-to-item transition counts.

Embeddings generalize, but are slow to memorize a pair of rare items that occurs three times. Counts are the opposite.
The share of each is selected on validation rows.
"""

import numpy as np
from scipy import sparse

from jaxpg.recommender.data.interactions import Histories, Interactions
from jaxpg.recommender.evaluation.ranking import Scorer, Scores
from jaxpg.recommender.models.baselines import select_transitions, sum_transitions

COUNT_SHARES = (0.0, 0.1, 0.25, 0.5, 0.75)
PRIOR_COUNT = 5


def list_count_shares(train: Interactions) -> tuple[float, ...]:
    """Return the shares to search. Counts carry the log's bias, so they are not used where propensities remove it."""
    return COUNT_SHARES if train.has_users and train.propensity is None else (0.0,)


def count_transitions(train: Interactions, is_reward_weighted: bool = True) -> sparse.csr_array:
    """Return the (items, items) counts of which item followed which.

    Args:
        train: The rows that the policy was trained on.
        is_reward_weighted: Whether a row counts by its reward minus `train.reward_baseline`, in units of the mean
            positive such value. A pair with a negative sum counts 0.
    """
    if not is_reward_weighted:
        return sum_transitions(train, np.ones(len(train)))
    gains = train.reward - train.reward_baseline
    unit = gains[gains > 0].mean() if (gains > 0).any() else 1.0
    return sum_transitions(train, gains / unit).maximum(0)


def blend_with_counts(policy: Scorer, transitions: sparse.csr_array, share: float) -> Scorer:
    """Return the logarithm of π + share·(c − n·π)/(n + PRIOR_COUNT), so that few counts change π little.

    Args:
        policy: Gives log π.
        transitions: From `count_transitions`. Its row for a history's last item is c, and n is that row's sum.
        share: The weight of the counts as n grows, from 0 to 1.
    """
    if share == 0:
        return policy

    def score_items(histories: Histories) -> Scores:
        counts = select_transitions(transitions, histories)
        counts.eliminate_zeros()
        totals = counts.sum(1)
        weight_per_count = np.float32(share) / (totals + PRIOR_COUNT)
        scores = policy(histories) + np.log1p(-weight_per_count * totals)[:, None]
        history, item = counts.tocoo().coords
        scores[history, item] = np.logaddexp(scores[history, item], np.log(weight_per_count[history] * counts.data))
        return scores

    return score_items
