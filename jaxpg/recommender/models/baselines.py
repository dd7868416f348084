"""The baseline recommenders, which count rewarded rows, and per-item reward statistics."""

import numpy as np
from jaxtyping import Float
from scipy import linalg, sparse

from jaxpg.recommender.data.interactions import Histories, Interactions
from jaxpg.recommender.evaluation.ranking import Scorer, Scores

EASE_MAX_ITEMS = 8_000
"""EASE inverts an items × items matrix, which takes 0.5 GiB at this size."""
PRIOR_REWARDED_ROWS = 10
_MIN_POSITIVE_REWARD = float(np.finfo(np.float64).tiny)


def fit_baselines(train: Interactions) -> dict[str, Scorer]:
    """Return, by name, every baseline that applies to `train` and fits in memory."""
    scorers = {"popularity": fit_popularity(train)}
    if train.has_users:
        scorers["Markov"] = fit_markov(train)
        if train.item_count <= EASE_MAX_ITEMS:
            scorers["EASE"] = fit_ease(train)
    return scorers


def make_constant_scorer(item_scores: Float[np.ndarray, " items"]) -> Scorer:
    """Return a scorer that ignores the history."""
    return lambda histories: np.broadcast_to(item_scores, (len(histories), len(item_scores)))


def fit_popularity(train: Interactions) -> Scorer:
    """Score each item by its number of rewarded rows."""
    return make_constant_scorer(_count_rewarded_rows(train))


def fit_markov(train: Interactions) -> Scorer:
    """Score each item by how often it was rewarded directly after the history's last item, then by popularity."""
    transitions, counts = sum_transitions(train, train.reward > 0), _count_rewarded_rows(train)
    tie_break = (counts / (counts.max() + 1)).astype(np.float32)
    return lambda histories: select_transitions(transitions, histories).toarray() + tie_break[None]


def fit_ease(train: Interactions, regularization: float = 100.0) -> Scorer:
    """Fit Steck's (2019) linear autoencoder B = I − P / diag P, where P = (XᵀX + λI)⁻¹ and X marks rewarded items."""
    rewarded = train.get_user_histories(train.user[train.is_first]).to_indicator_matrix(_MIN_POSITIVE_REWARD)
    gram = (rewarded.T @ rewarded).astype(np.float64).toarray()
    gram[np.diag_indices_from(gram)] += regularization
    inverse = linalg.inv(gram, overwrite_a=True, check_finite=False)
    inverse /= -inverse.diagonal()
    weights = inverse.astype(np.float32, order="C")
    np.fill_diagonal(weights, 0)

    def score_items(histories: Histories) -> Scores:
        return histories.to_indicator_matrix(_MIN_POSITIVE_REWARD) @ weights

    return score_items


def fit_fallback(train: Interactions) -> Scorer:
    """Return the log-probabilities for a user without history or context.

    They are proportional to each item's total reward. In a log of impressions that total reflects what was displayed,
    so there they are proportional to the mean reward, measured from the lowest reward if that is negative.
    """
    if train.has_negative_feedback or train.propensity is not None:
        weights = estimate_item_rewards(train) - min(train.reward.min(), 0)
    else:
        weights = np.bincount(train.item, train.reward, train.item_count)
        # An item that is known only by its features ranks last, but stays eligible.
        weights = np.maximum(weights, train.reward.min() / 2)
    weights = np.maximum(weights, np.finfo(np.float32).tiny)
    return make_constant_scorer(np.log(weights / weights.sum()))


def estimate_item_rewards(train: Interactions) -> Float[np.ndarray, " items"]:
    """Return each item's mean reward, shrunk towards the overall mean by a prior of PRIOR_REWARDED_ROWS rewards."""
    prior_row_count = PRIOR_REWARDED_ROWS * len(train) / max(int((train.reward > 0).sum()), 1)
    totals = np.bincount(train.item, train.reward, train.item_count)
    return (totals + prior_row_count * train.mean_reward) / (train.item_row_counts + prior_row_count)


def sum_transitions(train: Interactions, weights: np.ndarray) -> sparse.csr_array:
    """Return the (items, items) matrix of the sums of the rows' `weights`, by previous item and item."""
    rows = np.flatnonzero(~train.is_first[train.event_start])
    indices = (train.item[train.event_start[rows] - 1], train.item[rows])
    return sparse.csr_array((weights[rows].astype(np.float32), indices), (train.item_count, train.item_count))


def select_transitions(transitions: sparse.csr_array, histories: Histories) -> sparse.csr_array:
    """Return the row of `transitions` for each history's last item; zeros for an empty history."""
    rows = transitions[histories.interactions.item[histories.stop - 1]]
    rows.data *= np.repeat(histories.stop > histories.start, np.diff(rows.indptr))
    return rows


def _count_rewarded_rows(train: Interactions) -> np.ndarray:
    return np.bincount(train.item[train.reward > 0], minlength=train.item_count)
