import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg
from jaxpg.config.presets import resolve_config
from jaxpg.experiment.evaluator import EpisodeSet
from jaxpg.experiment.selection import PolicySelector
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.training.evaluation import EpisodeScores
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import PolicyState
from jaxpg.updaters.ppo import ppo
from tests.helpers import get_weights, make_small_config


def make_collapsing_updater(model, settings):
    """PPO whose last update replaces the policy by one that always pushes left."""
    updater = ppo(model, settings)

    def update(state, batch, draws):
        state, metrics = updater.update(state, batch, draws)
        return state._replace(params=jax.tree.map(lambda x: x * (batch.progress < 0.98), state.params)), metrics

    return updater._replace(update=update)


def test_fit_serves_the_best_policy_after_a_late_collapse(tmp_path):
    config = make_small_config(updater=make_collapsing_updater, steps=4096, seeds=2, out=tmp_path)
    jaxpg.fit(config)
    result = jaxpg.load(tmp_path)
    for index, run in enumerate(result.runs):
        assert run["eval_return"] < 12 and run["best_eval_return"] > 30 and run["best_step"] < run["steps"]
        assert not get_weights(result, index, "last").any() and get_weights(result, index, "best").any()
    assert result.best == np.argmax([run["best_eval_return"] for run in result.runs])
    assert result.evaluate(4).mean() > 30 > 12 > result.evaluate(4, checkpoint="last").mean()
    assert (~np.isnan(result.metrics["eval_return"][result.metrics["run"] == 0])).sum() >= 8
    with pytest.raises(jaxpg.UserError, match="checkpoint"):
        result.policy(checkpoint="first")


def test_evaluation_does_not_change_training():
    results = [jaxpg.fit(make_small_config(eval_every=interval)) for interval in (0, "auto", 512)]
    for result in results[1:]:
        np.testing.assert_array_equal(get_weights(result), get_weights(results[0]))
        np.testing.assert_array_equal(result.metrics["step"], results[0].metrics["step"])
        assert result.metrics["eval_return"][-1] == result.runs[0]["eval_return"] == results[0].runs[0]["eval_return"]
    assert "eval_return" not in results[0].metrics
    assert results[0].runs[0]["best_eval_return"] == results[0].runs[0]["eval_return"]
    np.testing.assert_array_equal(get_weights(results[0], checkpoint="best"), get_weights(results[0]))


class TableEvaluator:
    """A policy is a number, and `returns[episode_set][number]` is the return of each of its episodes of 200 steps."""

    batch_size = 4

    def __init__(self, returns):
        self.returns, self.env, self.step_count = returns, type("HostEnvironment", (), {"on_host": True}), 0

    def score_policies(self, runs, policies, episode_set, episode_count, greedy):
        self.step_count += 200 * episode_count
        returns = np.array([[self.returns[episode_set][number]] * episode_count for number in policies.params])
        return EpisodeScores(returns, np.full(returns.shape, 200), np.zeros(returns.shape, bool))


def make_selector(evaluator, **settings):
    checkpoint = Checkpoint({"stages": {"group0": {}}}, {})
    return PolicySelector(resolve_config(jaxpg.Config(**settings)), evaluator, None, checkpoint, "group0")


def make_policies(*numbers):
    return PolicyState(np.array(numbers), NormalizerState())


def test_selector_needs_a_second_win_and_reports_unseen_episodes():
    # Policy 0 is better than the last, policy 1 was only lucky, and policy 2 is worse. Policy 3 is the last.
    evaluator = TableEvaluator(
        {
            EpisodeSet.SELECTION: [9, 9, 1, 5],
            EpisodeSet.GREEDY: [8, 2, 1, 5.5],
            EpisodeSet.SAMPLED: [0, 0, 0, 4],
            EpisodeSet.CONFIRMATION: [7, 2, 1, 6],
        }
    )
    selector = make_selector(evaluator)
    selector.evaluate_periodically(make_policies(0, 1, 2), np.full(3, 10), np.full(3, 10))
    columns = selector.evaluate_finally(make_policies(3, 3, 3), np.full(3, 20))
    assert columns["best_step"].tolist() == [10, 20, 20]
    assert columns["best_eval_return"].tolist() == [7, 6, 5.5]
    assert columns["eval_return"].tolist() == [5.5] * 3


def test_selector_decides_the_same_after_an_interrupted_final_evaluation():
    returns = {EpisodeSet.SELECTION: [9, 7], EpisodeSet.GREEDY: [6, 5], EpisodeSet.SAMPLED: [0, 0]}
    selector, positions = make_selector(TableEvaluator(returns)), np.array([10])
    selector.evaluate_periodically(make_policies(0), positions, positions)
    with pytest.raises(KeyError):
        selector.evaluate_finally(make_policies(1), 2 * positions)
    returns[EpisodeSet.CONFIRMATION] = [6, 5]
    assert selector.evaluate_finally(make_policies(1), 2 * positions)["best_step"].tolist() == [10]


@pytest.mark.parametrize("steps", [300_000, 1_000_000, 3_000_000])
def test_automatic_schedule_spends_about_five_percent_of_a_long_run(steps):
    evaluator = TableEvaluator({EpisodeSet.SELECTION: [0]})
    selector = make_selector(evaluator, steps=steps, env="gymnasium:Hopper-v5")
    while (position := selector.get_next_position()) < steps:
        selector.evaluate_periodically(make_policies(0), np.array([position]), np.array([position]))
        selector.commit_schedule()
    assert 0.035 < evaluator.step_count / steps < 0.07


def test_selector_never_prefers_a_score_of_nan():
    selector = make_selector(TableEvaluator(dict.fromkeys(EpisodeSet, (1, jnp.nan))), eval_every=10)
    selector.evaluate_fully(make_policies(0, 1), np.full(2, 10), np.ones(2, bool))
    assert selector.evaluate_finally(make_policies(1, 0), np.full(2, 20))["best_step"].tolist() == [10, 20]
