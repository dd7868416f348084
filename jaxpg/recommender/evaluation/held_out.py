"""The held-out rows that a model is evaluated on, each with the history that preceded it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxpg.recommender.data.interactions import UNKNOWN, Histories, Interactions, RowMask, Rows, Vocabulary
from jaxpg.recommender.data.merging import recode_rows

MAX_RANKED_ROWS = 20_000
"""This many give HR@10 a standard error below 0.004."""
MAX_WEIGHTED_ROWS = 100_000
MIN_ROW_LIMIT = 1024
MAX_VALIDATION_SCORES, MAX_TEST_SCORES = 2**27, 2**29
"""Each row scores the whole catalogue. Validation has the lower limit, because it runs many times in a search."""


class HeldOutRows(NamedTuple):
    """Logged rows in a model's item codes. An item that the model does not know is UNKNOWN, and never a hit."""

    histories: Histories
    item: Int[np.ndarray, " n"]
    reward: Float[np.ndarray, " n"]
    propensity: Float[np.ndarray, " n"] | None
    user: Int[np.ndarray, " n"]


class EvaluationRows(NamedTuple):
    """The rewarded rows, for ranking metrics, and rows selected regardless of reward, for off-policy estimates."""

    rewarded: HeldOutRows
    displayed: HeldOutRows


def select_validation_rows(interactions: Interactions, is_held_out: RowMask) -> HeldOutRows:
    """Return a fixed random sample of the rows in `is_held_out`, whatever their rewards."""
    limit = _get_row_limit(MAX_RANKED_ROWS, MAX_VALIDATION_SCORES, interactions)
    return _gather_rows(interactions, _sample_rows(np.flatnonzero(is_held_out), limit), None)


def select_test_rows(
    interactions: Interactions, is_held_out: RowMask, vocabulary: Vocabulary | None = None
) -> EvaluationRows:
    """Return fixed random samples of the rows in `is_held_out`.

    Args:
        interactions: The whole log, which supplies the histories.
        is_held_out: The rows that the model was not trained on.
        vocabulary: The model's items and context, with the users of `interactions`, if they differ from the log's.
    """
    rewarded = np.flatnonzero(is_held_out & (interactions.reward > 0))
    # The copies of an event count once.
    keys = interactions.event_start[rewarded].astype(np.int64) * interactions.item_count + interactions.item[rewarded]
    rewarded = rewarded[np.sort(np.unique(keys, return_index=True)[1])]
    # Estimated propensities limit the accuracy of an estimate sooner than the number of rows does.
    max_displayed = MAX_RANKED_ROWS if interactions.propensity is None else MAX_WEIGHTED_ROWS
    samples = (
        _sample_rows(rows, _get_row_limit(max_rows, MAX_TEST_SCORES, interactions))
        for rows, max_rows in ((rewarded, MAX_RANKED_ROWS), (np.flatnonzero(is_held_out), max_displayed))
    )
    return EvaluationRows(*(_gather_rows(interactions, rows, vocabulary) for rows in samples))


def _get_row_limit(max_rows: int, max_scores: int, interactions: Interactions) -> int:
    return min(max_rows, max(MIN_ROW_LIMIT, max_scores // interactions.item_count))


def _sample_rows(rows: Rows, limit: int) -> Rows:
    """A regular stride would select the same rank of every slate."""
    return rows if len(rows) <= limit else np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))


def _gather_rows(interactions: Interactions, rows: Rows, vocabulary: Vocabulary | None) -> HeldOutRows:
    histories = interactions.get_histories_before(rows)
    if vocabulary is not None:
        interactions = recode_rows(interactions, vocabulary)
        is_known = interactions.item != UNKNOWN
        offsets = np.concatenate([[0], np.cumsum(is_known)])
        histories = Histories(
            interactions.select_rows(is_known),
            offsets[histories.start],
            offsets[histories.stop],
            interactions.numbers[rows],
            interactions.categories[rows],
        )
    propensity = None if interactions.propensity is None else interactions.propensity[rows]
    return HeldOutRows(
        histories, interactions.item[rows], interactions.reward[rows], propensity, interactions.user[rows]
    )
