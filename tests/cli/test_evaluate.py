import json
import shutil

import pytest
import scipy.stats
from PIL import Image

import jaxpg
from jaxpg import evaluate, export

SAMPLED_EPISODES = ("--episodes", 12, "--sampled", "--seed", 3)
NETWORK_MODULE = """
from jaxpg.networks.actor_critic import Architecture

CustomNetwork = Architecture(hidden=(8,))
"""


def test_evaluate_reports_mean_and_interval_of_each_run(sweep, run_main):
    arguments = (sweep.path, *SAMPLED_EPISODES)
    scores = json.loads(run_main(evaluate, *arguments, "--json"))
    returns = sweep.result.evaluate(12, greedy=False, seed=3)
    for run, run_returns in zip(scores["runs"], returns, strict=True):
        expected = (run_returns.mean(), *scipy.stats.ttest_1samp(run_returns, 0).confidence_interval(0.95))
        assert (run["mean"], run["low"], run["high"]) == pytest.approx(expected)
    iqm_by_lr = {entry["settings"]["lr"]: entry["iqm"] for entry in scores["ranking"]}
    assert iqm_by_lr == pytest.approx({1e-3: returns[:2].mean(), 3e-3: returns[2:].mean()})
    assert json.loads(run_main(evaluate, *arguments, "--json", "--run", 3))["runs"] == scores["runs"][3:]
    assert f"{returns[3].mean():.4g}" in run_main(evaluate, *arguments).splitlines()[6]


def test_evaluate_records_gif_of_one_episode(sweep, run_main):
    scores = json.loads(run_main(evaluate, sweep.path, "--run", 1, "--episodes", 1, "--json", "--gif", "a/cart.gif"))
    assert scores["runs"][0]["low"] is None
    assert scores["gif"]["return"] == scores["gif"]["steps"] > 5
    with Image.open("a/cart.gif") as gif:
        assert gif.size == (600, 400)
        assert gif.n_frames > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--episodes 0", "--episodes must be greater than or equal to 1"),
        ("--run -1", "from 0 to 3"),
        ("--checkpoint newest", "invalid choice"),
        ("--activation relu", "does not apply to a run directory"),
        ("--log new.csv", "does not apply to a policy"),
        ("--user-column id", "without --log"),
        ("--run 0 --env Acrobot-v1", "does not fit this environment"),
    ],
)
def test_evaluate_rejects_invalid_flags(sweep, get_error, arguments, message):
    assert message in get_error(evaluate, sweep.path, *arguments.split())


def test_evaluate_selects_checkpoint(sweep, copy_sweep, run_main):
    arguments = (copy_sweep(zero_best_weights=True), *SAMPLED_EPISODES, "--json")
    best, last = (json.loads(run_main(evaluate, *arguments, *flags)) for flags in ([], ["--checkpoint", "last"]))
    expected = sweep.result.evaluate(12, greedy=False, seed=3, checkpoint="last").mean(1)
    assert (best["checkpoint"], last["checkpoint"]) == ("best", "last")
    assert [run["mean"] for run in last["runs"]] == pytest.approx(expected)
    assert [run["mean"] for run in best["runs"]] != pytest.approx(expected)


def test_network_object_needs_reference_and_cannot_be_exported(sweep, copy_sweep, write_module, run_main, get_error):
    path = copy_sweep(network="object:CustomNetwork")
    write_module("custom_network", NETWORK_MODULE)
    assert "CustomNetwork" in get_error(export, path)
    assert "--network module:name" in get_error(evaluate, path)
    actual = run_main(evaluate, path, *SAMPLED_EPISODES, "--network", "custom_network:CustomNetwork")
    assert actual == run_main(evaluate, sweep.path, *SAMPLED_EPISODES)


def test_evaluate_prints_stored_recommender_evaluation(format_1_runs, run_main, get_error):
    result = jaxpg.load(shutil.copytree(format_1_runs / "recommender", "run"))
    assert json.loads(run_main(evaluate, "run", "--json")) == result.evaluation
    stdout = run_main(evaluate, "run")
    assert f"{result.runs[0]['ndcg_at_10']:.4g}" in stdout
    assert all(title in stdout for title, _, _ in result.evaluation_tables())
    assert "does not apply to a recommender" in get_error(evaluate, "run", "--seed", 0)


def test_evaluate_scores_recommender_on_new_log(format_1_runs, tmp_path, run_main):
    rows = [f"{user:03d},i{user % 30},5,{1_800_000_000 + user}\n" for user in range(40)]
    (tmp_path / "new.csv").write_text("user,code,rating,timestamp\n" + "".join(rows))
    result = jaxpg.load(shutil.copytree(format_1_runs / "recommender", "run"))
    expected = result.evaluate_log("new.csv", item_column="code")
    assert expected["runs"] != result.evaluation["runs"]
    arguments = ("run", "--log", "new.csv", "--item-column", "code")
    assert json.loads(run_main(evaluate, *arguments, "--json")) == expected
    assert f"{expected['runs'][0]['ndcg_at_10']:.4g}" in run_main(evaluate, *arguments)
