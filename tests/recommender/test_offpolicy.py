from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import LOG_SHAPES, measure_coverage
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.simulator import Simulator
from jaxpg.recommender.data.splits import split_log
from jaxpg.recommender.evaluation.held_out import select_test_rows, select_validation_rows
from jaxpg.recommender.evaluation.metrics import Evaluator
from jaxpg.recommender.evaluation.offpolicy import estimate_policy_value
from jaxpg.recommender.models.baselines import make_constant_scorer
from jaxpg.recommender.models.batches import LogArrays, WindowSampler
from jaxpg.recommender.models.policy import make_history_model, make_policy_scorer
from jaxpg.recommender.models.topk import TopKSettings
from jaxpg.recommender.serving.recommender import Recommender, ServingOptions
from jaxpg.recommender.serving.requests import read_requests
from tests.recommender.logs import make_session_log


def estimate_uniform_value(log, **options):
    zeros = np.zeros(len(log))
    return estimate_policy_value(log.reward, zeros + 1 / log.item_count, log.propensity, zeros, zeros, **options)


def test_estimate_matches_reference_on_open_bandit(read_public_log):
    value = estimate_uniform_value(read_public_log("fetch_open_bandit", "all"))
    assert (value.ips.value, value.snips.value) == pytest.approx((0.002359639517, 0.002333713893), abs=1e-9)
    assert (value.effective_sample_size, value.largest_weight) == pytest.approx((340.4, 277.8), abs=0.05)
    assert value.too_thin is None


def test_estimate_is_too_thin_on_open_bandit_women_even_when_capped(read_public_log):
    log = read_public_log("fetch_open_bandit", "women")
    value, capped = estimate_uniform_value(log), estimate_uniform_value(log, cap=10)
    figures = (value.ips.value, value.snips.value, capped.ips.value)
    assert figures == pytest.approx((0.007437577542, 0.002373046143, 0.004383669186), abs=1e-9)
    assert (round(value.effective_sample_size, 2), round(value.largest_weight)) == (2.08, 21_739)
    assert "only 2.1" in value.too_thin and capped.too_thin == value.too_thin


def test_estimate_matches_hand_calculation():
    value = estimate_policy_value(*np.array([[1, 0], [0.5, 0.5], [0.25, 0.5], [0.5, 0.5], [0.4, 0.4]]))
    estimates = (value.ips, value.snips, value.doubly_robust, value.logging_policy)
    assert [estimate.value for estimate in estimates] == pytest.approx([1, 2 / 3, 0.65, 0.5])
    # The standard error is 1, Student's t with one degree of freedom is 12.7062, and one more row could add 1.
    assert (value.ips.low, value.ips.high) == pytest.approx((1 - 12.7062, 2 + 12.7062 * 2**0.5), abs=1e-4)
    assert (value.effective_sample_size, value.largest_weight) == pytest.approx((1.8, 2))


def test_estimate_is_too_thin_without_support_or_users():
    ones = np.ones(1000)
    assert "average 0.1" in estimate_policy_value(ones, ones / 10, ones, ones, ones).too_thin
    assert estimate_policy_value(ones, 0 * ones, ones, ones, ones).too_thin
    partly_supported = estimate_policy_value(ones, 0.7 * ones, ones, 0 * ones, 0 * ones)
    assert "average 0.7" in partly_supported.too_thin and partly_supported.ips.high >= 1
    assert "only 3 users" in estimate_policy_value(*[ones] * 5, user=np.arange(1000) % 3).too_thin


@pytest.mark.parametrize("shape", LOG_SHAPES)
def test_intervals_cover_true_value_in_400_logs(shape):
    coverage = measure_coverage(shape, log_count=400)
    assert min(coverage[name] for name in ("ips", "snips", "doubly_robust")) >= 0.9, coverage


def test_served_value_is_true_for_sessions_that_end_at_click():
    log = read_log(make_session_log(4000, np.random.default_rng(0)))[0]
    is_test = split_log(log).is_test
    evaluator = Evaluator(log.select_rows(~is_test), filter_seen=False)
    value = evaluator.compute_test_figures(make_constant_scorer(np.arange(10)), select_test_rows(log, is_test))[
        "off_policy"
    ]
    for name in ("ips", "snips", "doubly_robust", "logging_policy"):
        assert 0.08 < value[name]["low"] < 0.1 < value[name]["high"] < 0.12
    assert value["too_thin"] is None


@pytest.mark.parametrize("slate_size", [1, 10])
def test_served_value_is_that_of_top_k_and_not_of_sampling(slate_size):
    simulator = Simulator.create()
    log = read_log(simulator.sample_log(100_000))[0]
    click_rate = simulator.click_rate[:, log.vocabulary.items.cast(int).to_numpy()]

    def score_items(histories):
        """Sampling from these scores is almost uniform, but their order is the best."""
        return 1e-3 * click_rate[histories.categories[:, 0]]

    expected = np.sort(click_rate)[:, -slate_size:].mean()
    evaluator, all_rows = Evaluator(log, False, slate_size), np.ones(len(log), bool)
    value = evaluator.estimate_served_value(score_items, select_test_rows(log, all_rows).displayed)
    for estimate in (value.ips, value.snips, value.doubly_robust):
        # One log's 95% interval may miss. Its width is four standard errors.
        assert abs(estimate.value - expected) < estimate.high - estimate.low < 0.15 * expected
    assert value.logging_policy.value == pytest.approx(simulator.logging_value, abs=0.005)
    score = evaluator.compute_validation_score(score_items, select_validation_rows(log, all_rows))
    assert score == pytest.approx(expected, rel=0.2)


def test_each_correction_raises_true_slate_value_over_20_seeds(train_params):
    simulators = [Simulator.create(seed) for seed in range(20)]
    logs = [read_log(simulator.sample_log(20_000, seed))[0] for seed, simulator in enumerate(simulators)]
    model, sampler = make_history_model(logs[0], width=16), WindowSampler(1, 128)
    arrays = jax.tree.map(lambda *columns: jnp.stack(columns), *map(LogArrays.from_interactions, logs))

    @jax.jit
    def train_all(strength, slate_size):
        """s = 0 and K = 1 give the basic estimator, and s = 1 and K = 1 the off-policy one."""
        settings = TopKSettings(lr=0.01, dropout=0.3, strength=strength, slate_size=slate_size)
        return jax.vmap(partial(train_params, model, settings, sampler, 196))(arrays, jnp.arange(20))

    intervals = []
    for strength, slate_size in ((0.0, 1.0), (1.0, 1.0), (1.0, 10.0)):
        params, values = jax.device_get(train_all(strength, slate_size)), []
        for index, (simulator, log) in enumerate(zip(simulators, logs, strict=True)):
            policy = make_policy_scorer(model, jax.tree.map(lambda x, index=index: x[index], params))
            lists = Recommender(policy, log, False).recommend(
                read_requests(log, simulator.list_segments()), ServingOptions(30)
            )
            values.append(simulator.compute_draw_value(simulator.get_policy_table(lists), 10))
        intervals.append(stats.t.interval(0.95, 19, np.mean(values), stats.sem(values)))
    basic, off_policy, top_k = intervals
    assert basic[1] < off_policy[0] and off_policy[1] < top_k[0], intervals
