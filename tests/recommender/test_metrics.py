"""Ranking metrics, baselines, blending and the validation score."""

import numpy as np
import pytest

from jaxpg.recommender.data.columns import LogFormat
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.splits import split_log
from jaxpg.recommender.evaluation import ranking
from jaxpg.recommender.evaluation.held_out import select_test_rows, select_validation_rows
from jaxpg.recommender.evaluation.metrics import Evaluator
from jaxpg.recommender.evaluation.ranking import ItemFilter, compute_ranking_metrics, find_top_items
from jaxpg.recommender.models.baselines import fit_fallback, make_constant_scorer
from jaxpg.recommender.models.blending import PRIOR_COUNT, blend_with_counts, count_transitions
from tests.recommender.logs import make_feedback_log, make_interactions


def test_ranking_metrics_match_hand_calculation(monkeypatch):
    monkeypatch.setattr(ranking, "MAX_HISTORIES_PER_CHUNK", 2)
    log, rows = make_interactions("112233", "acabbd"), np.array([1, 3, 5])
    histories, item_filter = log.get_histories_before(rows), ItemFilter.from_filter_seen(True)
    # Without seen items the lists are bc, bc and ac, for the targets c, b and d.
    lists = find_top_items(make_constant_scorer(np.array([4, 3, 2, 1])), histories, 2, item_filter).item
    assert compute_ranking_metrics(lists, log.item[rows], 4) == pytest.approx(
        (2 / 3, (1 / np.log2(3) + 1) / 3, 3 / 4, 2, 3)
    )
    lists = find_top_items(make_constant_scorer(np.full(4, np.nan)), histories, 2, item_filter).item
    assert compute_ranking_metrics(lists, log.item[rows], 4).hit_count == 0


def test_baselines_reproduce_reference_on_movielens(read_public_log):
    log = read_public_log("fetch_movielens_100k")
    is_test = split_log(log).is_test
    baselines = Evaluator(log.select_rows(~is_test), True).evaluate_baselines(select_test_rows(log, is_test))
    figures = {name: (round(943 * x["hr_at_10"]), round(x["ndcg_at_10"], 4)) for name, x in baselines.items()}
    assert figures == {"popularity": (81, 0.0449), "Markov": (137, 0.0793), "EASE": (140, 0.0723)}


def test_blend_with_counts_shifts_policy_except_for_empty_history():
    log = make_interactions("1122", "abab")
    blended = blend_with_counts(make_constant_scorer(np.log([0.5, 0.5])), count_transitions(log), share=0.5)
    shift = 0.5 / (2 + PRIOR_COUNT)
    actual = np.exp(blended(log.get_histories_before(np.arange(2))))
    np.testing.assert_allclose(actual, [[0.5, 0.5], [0.5 - shift, 0.5 + shift]])


def test_count_transitions_weights_rows_by_reward():
    log = make_interactions("112233", "abacac", reward=[1, 6, 1, 1, 1, 2])
    np.testing.assert_allclose(count_transitions(log).toarray()[0], [0, 3, 1.5])


@pytest.mark.parametrize("dislike_reward", [-1, 0])
def test_metrics_counts_and_fallback_respect_dislikes(dislike_reward):
    log = read_log(make_feedback_log(), LogFormat(event_rewards=["like=1", f"dislike={dislike_reward}"]))[0]
    split, is_bad = split_log(log), log.vocabulary.items.str.starts_with("bad").to_numpy()
    evaluator = Evaluator(log.select_rows(split.is_train), filter_seen=False)
    bad_scorer, good_scorer = make_constant_scorer(is_bad), make_constant_scorer(~is_bad)
    validation_rows = select_validation_rows(log, split.is_validation)
    scores = [evaluator.compute_validation_score(scorer, validation_rows) for scorer in (bad_scorer, good_scorer)]
    assert scores[0] < 0 < scores[1]
    is_liked = split.is_test & (log.reward > 0)
    figures = evaluator.compute_test_figures(bad_scorer, select_test_rows(log, split.is_test))
    assert figures["hr_at_10"] == pytest.approx(is_bad[log.item[is_liked]].mean())
    counts = count_transitions(log).sum(0)
    assert counts[is_bad].sum() < 0.03 * counts.sum()
    fallback = fit_fallback(log)(log.get_user_histories(np.array([-1])))[0]
    assert fallback[is_bad].max() < fallback[~is_bad].min() and np.exp(fallback).sum() == pytest.approx(1)


def test_test_figures_are_none_without_rewarded_rows():
    log = make_interactions("1122", "abab", click=[1, 0, 1, 0])
    figures = Evaluator(log, False).compute_test_figures(
        make_constant_scorer(np.ones(2)), select_test_rows(log, log.reward == 0)
    )
    assert figures["hr_at_10"] is None and figures["ndcg_at_10"] is None
