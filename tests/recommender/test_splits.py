"""Row order, events, splits, and the merging of a new log with an earlier one."""

import numpy as np
import polars as pl
import pytest

from jaxpg.errors import UserError
from jaxpg.recommender.data.merging import merge_logs
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.simulator import Simulator, make_browsing_log
from jaxpg.recommender.data.splits import is_selected_by_reward, split_log
from jaxpg.recommender.evaluation.held_out import select_test_rows
from jaxpg.recommender.evaluation.metrics import Evaluator
from tests.recommender.logs import START, join_item_ids, make_interactions, make_noise_log, make_session_log


def test_leave_last_out_keeps_ties_in_file_order_and_trains_on_short_histories():
    split = split_log(make_interactions("1111223", "zyxwabc", time=[5, 5, 5, 1, 1, 2, 1]))
    parts = [join_item_ids(split.interactions, x) for x in (split.is_train, split.is_validation, split.is_test)]
    assert parts == ["wzabc", "y", "x"]


def test_split_by_time_holds_out_future_and_is_default_for_short_histories():
    log = make_interactions("0123456789", "abcdefghij", time=list(range(10, 0, -1)))
    assert join_item_ids(log, split_log(log).is_test) == "a"
    split = split_log(log, test_from=8)
    assert [join_item_ids(log, rows) for rows in (split.is_validation, split.is_test)] == ["d", "abc"]
    with pytest.raises(UserError, match="0 to test"):
        split_log(log, test_from=11)
    with pytest.raises(UserError, match="--split time"):
        split_log(log, "last")


def test_has_common_repeats_ignores_copies_of_one_event():
    assert not make_interactions("1122", "abab").has_common_repeats
    assert make_interactions("1122", "aabb").has_common_repeats
    assert make_interactions("1122", "aabb", time=[1, 2, 1, 2]).has_common_repeats
    assert not make_interactions("1122", "aabb", time=[1, 1, 2, 2]).has_common_repeats


NOISE = make_noise_log()
ONE_DATE = NOISE.with_columns(timestamp=START)
NOISE_LOGS = {
    "duplicates": pl.concat([NOISE, NOISE.sample(fraction=0.1, seed=0)]),
    "duplicates among ties": pl.concat([ONE_DATE, ONE_DATE.sample(fraction=0.3, seed=0)]),
    "ties in numeric order": ONE_DATE.sort("user", "item"),
    "ties in descending text order": ONE_DATE.cast({"item": str}).sort("item", descending=True),
    "ties in natural order": ONE_DATE.sort("item").with_columns(item="p" + pl.col("item").cast(str)),
    "no times, sorted by item": NOISE.drop("timestamp").sort("user", "item"),
}


@pytest.mark.parametrize("name", NOISE_LOGS)
def test_split_log_gives_chance_hit_rate_on_noise(name):
    log = read_log(NOISE_LOGS[name])[0]
    split = split_log(log)
    assert split.method == "last" and not log.select_rows(split.is_train).has_common_repeats
    rows = select_test_rows(log, split.is_test)
    assert len(rows.rewarded.item) == 1000
    for filter_seen in (True, False):
        baselines = Evaluator(log.select_rows(~split.is_test), filter_seen).evaluate_baselines(rows)
        # Chance is 0.034, with a standard error of 0.006.
        assert all(0.01 < figures["hr_at_10"] < 0.058 for figures in baselines.values()), baselines


@pytest.mark.parametrize("dropped_columns", [[], ["propensity"], ["timestamp"]])
def test_split_log_does_not_select_sessions_final_clicks(dropped_columns):
    log = read_log(make_session_log(4000, np.random.default_rng(0)).drop(dropped_columns))[0]
    assert log.reward[split_log(log).is_test].mean() == pytest.approx(0.1, abs=0.02)
    assert is_selected_by_reward(split_log(log, "last")) and not is_selected_by_reward(split_log(log))


@pytest.mark.parametrize("sort_column", ["item", "click", "context_segment"])
def test_split_log_ignores_sort_order_of_log_without_times(sort_column):
    log = read_log(Simulator.create().sample_log(5000).sort(sort_column))[0]
    is_test = split_log(log).is_test
    assert len(set(log.item[is_test])) > 25 and len(set(log.categories[is_test, 0])) == 4
    assert log.reward[is_test].mean() == pytest.approx(log.mean_reward, abs=0.06)


def test_read_log_recovers_slates_from_ranks_after_join_reorders_rows():
    slates = pl.DataFrame({"user": np.arange(600) // 3, "item": np.arange(600) % 7, "rank": np.arange(600) % 3 + 1})
    slates = slates.with_columns(propensity=0.1, click=pl.col("item") % 2)
    for frame in (slates, slates.sample(fraction=1, shuffle=True, seed=0)):
        log = read_log(frame)[0]
        np.testing.assert_array_equal(log.event_start, np.arange(600) // 3 * 3)
        histories = log.get_histories_before(np.arange(600))
        assert (histories.start == histories.stop).all()
        test_users = log.vocabulary.users.gather(log.user[split_log(log).is_test]).cast(int)
        assert (test_users.value_counts()["count"] == 3).all() and test_users.min() < 100


BROWSING = make_browsing_log(200, 60, 10)
CUTOFF = BROWSING["timestamp"].quantile(0.8)
EARLIER = BROWSING.filter(pl.col("timestamp") < CUTOFF)


@pytest.mark.parametrize("method", [None, "last"])
@pytest.mark.parametrize("later", [BROWSING, BROWSING.filter(pl.col("timestamp") >= CUTOFF - 86_400)])
def test_merge_logs_keeps_each_row_once_and_holds_out_only_new_rows(later, method):
    merged, expected = merge_logs(read_log(EARLIER)[0], read_log(later)[0]), read_log(BROWSING)[0]
    assert merged.vocabulary.items.equals(expected.vocabulary.items)
    for name in ("user", "item", "reward", "time"):
        np.testing.assert_array_equal(getattr(merged, name), getattr(expected, name))
    np.testing.assert_array_equal(merged.is_inherited, merged.time < CUTOFF)
    assert split_log(merged, method).is_train[merged.is_inherited].all()


def test_split_log_rejects_log_that_earlier_model_has_seen():
    for frame in (BROWSING, BROWSING.drop("timestamp"), Simulator.create().sample_log(500)):
        log = read_log(frame)[0]
        with pytest.raises(UserError, match="newer rows"):
            split_log(merge_logs(log, log))


def test_merge_logs_appends_independent_log_without_times():
    first, second = (read_log(Simulator.create().sample_log(500, seed))[0] for seed in range(2))
    merged = merge_logs(first, second)
    assert merged.is_inherited.tolist() == [True] * 500 + [False] * 500 and merged.is_first.all()
    with pytest.raises(UserError, match="newer rows"):
        split_log(merge_logs(merged, second))


def test_split_log_splits_one_date_between_users():
    day = BROWSING.filter(pl.col("timestamp") >= CUTOFF).with_columns(timestamp=2 * START)
    split = split_log(merge_logs(read_log(EARLIER)[0], read_log(day)[0]))
    assert split.method == "user" and (split.interactions.time[~split.is_train] == 2 * START).all()


def test_merge_logs_aligns_context_and_propensities():
    earlier = make_interactions("12", "ab", time=[1, 2], context_city=["Oslo", "Bern"], context_age=[20, 30])
    columns = {"time": [3, 4], "context_city": ["Lima", "Oslo"], "click": [1, 0], "propensity": [0.5, 0.25]}
    merged = merge_logs(earlier, make_interactions(["1", None], "ca", **columns))
    assert join_item_ids(merged) == "acba" and merged.user.tolist() == [0, 0, 1, 2]
    assert [merged.vocabulary.levels[code][1] for code in merged.categories[:, 0]] == ["Oslo", "Lima", "Bern", "Oslo"]
    np.testing.assert_array_equal(merged.numbers[:, 0], [20, np.nan, 30, np.nan])
    np.testing.assert_array_equal(merged.propensity, [np.nan, 0.5, np.nan, 0.25])
