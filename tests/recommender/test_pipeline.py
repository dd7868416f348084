"""The recommender through `fit`, `resume` and the commands."""

import json
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxpg
from examples.recommender_loop import run_loop
from jaxpg import UserError, evaluate, recommend, train
from jaxpg.config.presets import resolve_config
from jaxpg.experiment.sweeps import plan_groups
from jaxpg.recommender.data.simulator import Simulator
from jaxpg.recommender.pipeline.dataset import Dataset
from jaxpg.recommender.pipeline.learners import CorrectedLearner, TrainingData
from jaxpg.recommender.pipeline.stages import Fit
from jaxpg.reporting.page import render_report
from jaxpg.training.step import Algorithm
from tests.recommender.logs import make_feedback_log


def flatten_params(result):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.get_params())])


def test_summary_has_figures_beside_baselines(trained):
    loaded, summary = (
        jaxpg.load(trained.run_directory),
        json.loads((trained.run_directory / "summary.json").read_text()),
    )
    figures, evaluation = summary["runs"][0], loaded.evaluation
    assert loaded.scores == ("hr_at_10", "ndcg_at_10") and summary["resumed_from"] == 0
    assert figures["hr_at_10"] > figures["ndcg_at_10"] > evaluation["baselines"]["popularity"]["ndcg_at_10"]
    assert figures["time_split"]["ndcg_at_10"] > evaluation["time_split"]["baselines"]["popularity"]["ndcg_at_10"]
    assert json.loads(json.dumps(evaluation, allow_nan=False)) == trained.evaluation
    assert list(evaluation["baselines"]) == ["popularity", "Markov", "EASE"]
    assert (
        figures["off_policy"]["propensities"] == "estimated"
        and 1 < figures["off_policy"]["logging_policy"]["value"] < 5
    )
    assert all(len(row) == len(header) for _, header, rows in loaded.evaluation_tables() for row in rows)
    stage, strength = loaded.metrics["stage"], loaded.metrics["strength"]
    assert set(stage) == set(Fit) and set(strength[stage == Fit.SEARCH]) == {0, 0.25}
    assert set(strength[stage > Fit.SEARCH]) == {figures["chosen"]["strength"]}
    assert loaded.metrics["step"][-1] == figures["chosen"]["steps"] == figures["steps"]


def test_test_rows_reach_only_served_model(make_config, frame, trained):
    is_test = (pl.int_range(pl.len()) == pl.len() - 1).over("user") & (pl.len().over("user") >= 3)
    rows = frame.with_row_index().filter(is_test)["index"]
    # Each test item is replaced by the rarest one that its user has not had.
    rarest = frame["item"].value_counts().sort("count", "item")["item"]
    unseen = [
        rarest.filter(~rarest.is_in(frame.filter(user=user)["item"].to_list()))[0] for user in frame["user"][rows]
    ]
    altered = jaxpg.fit(
        make_config(
            frame.with_columns(frame["item"].clone().scatter(rows, unseen), frame["rating"].clone().scatter(rows, 5))
        )
    )
    for key in ("chosen", "validation"):
        assert altered.runs[0][key] == trained.runs[0][key]
    actual_stages, expected_stages = (result.checkpoint.record["stages"] for result in (altered, trained))
    assert actual_stages["search0"]["scores"] == expected_stages["search0"]["scores"]
    refit_keys = [key for key in trained.checkpoint.arrays if key.startswith("refit0/")]
    assert len(refit_keys) > 10
    assert all((altered.checkpoint.arrays[key][0] == trained.checkpoint.arrays[key][0]).all() for key in refit_keys)
    assert altered.runs[0]["ndcg_at_10"] < trained.runs[0]["ndcg_at_10"]
    assert (flatten_params(altered) != flatten_params(trained)).any()


def test_resume_is_exact_and_interrupted_run_serves_only_complete_model(make_config, frame, trained, tmp_path):
    last_step, budget = trained.runs[0]["steps"], trained.checkpoint.record["stages"]["search0"]["budget"]
    stops = [(Fit.SEARCH, budget // 4), (Fit.REFIT, last_step)]

    def interrupt(row):
        if stops and row["stage"] == stops[0][0] and row["step"] >= stops[0][1]:
            stops.pop(0)
            signal.raise_signal(signal.SIGTERM)

    path, run_directory = tmp_path / "log.csv", tmp_path / "run"
    frame.write_csv(path)
    with pytest.raises(KeyboardInterrupt):
        jaxpg.fit(make_config(path, out=run_directory), interrupt)
    assert jaxpg.load(run_directory).evaluation == {} and jaxpg.load(run_directory).runs[0]["status"] == "unfinished"
    with pytest.raises(UserError, match="no complete model"):
        jaxpg.load(run_directory).recommend(["01"])
    frame.head(50).write_csv(path)
    with pytest.raises(KeyboardInterrupt):
        jaxpg.resume(run_directory, interrupt)
    assert list(jaxpg.load(run_directory).checkpoint.record["stages"]) == ["search0", "refit0"]
    refit_table = jaxpg.load(run_directory).recommend(["01"])

    stops.append((Fit.SERVE, 0))
    with pytest.raises(KeyboardInterrupt):
        jaxpg.resume(shutil.copytree(run_directory, tmp_path / "partial"), interrupt, log_every=32)
    partial = jaxpg.load(tmp_path / "partial")
    assert partial.checkpoint.record["stages"]["serve0"]["logged"] == 32
    assert partial.recommend(["01"]).equals(refit_table)

    path.unlink()
    resumed = jaxpg.resume(run_directory)
    assert resumed.runs == trained.runs and resumed.summary["resumed_from"] > last_step
    np.testing.assert_array_equal(flatten_params(resumed), flatten_params(trained))
    assert (run_directory / "metrics.csv").read_bytes() == (trained.run_directory / "metrics.csv").read_bytes()


def test_resume_extends_but_cannot_shorten_chosen_budget(trained, tmp_path):
    run_directory = shutil.copytree(trained.run_directory, tmp_path / "run")
    budget = trained.checkpoint.record["stages"]["search0"]["budget"]
    with pytest.raises(UserError, match=f"at least {budget}"):
        jaxpg.resume(run_directory, steps=budget - 32)
    with pytest.raises(UserError, match="cannot change log"):
        jaxpg.resume(run_directory, log="newer.csv")
    jaxpg.resume(run_directory, steps=budget + 64)
    run = jaxpg.load(run_directory).runs[0]
    assert run["chosen"] == trained.runs[0]["chosen"] | {"steps": budget + 64} and run["steps"] == budget + 64


def test_recommend_uses_ids_of_log(frame, trained):
    loaded, user_rows = jaxpg.load(trained.run_directory), frame.filter(user="01")
    table = loaded.recommend(users=["01", "1"], k=3)
    assert table.equals(trained.recommend(users=["01", "1"], k=3))
    assert table["source"].to_list() == ["policy"] * 3 + ["popularity"] * 3
    assert set(loaded.recommend(["01"], 60)["item"]) == set(frame["item"]) - set(user_rows["item"])
    assert len(loaded.recommend(["01"], 60, include_seen=True)) == 60
    from_history = loaded.recommend(history=user_rows["item"], rewards=user_rows["rating"], k=3)
    assert from_history["item"].to_list() == table["item"].to_list()[:3]
    assert loaded.recommend(["01"], allow=[table["item"][1], "not stocked"])["item"].to_list() == [table["item"][1]]
    with pytest.raises(UserError, match="only one of"):
        loaded.recommend(["01"], history=user_rows["item"])
    with pytest.raises(UserError, match="recommend"):
        loaded.policy()


def test_recommend_command_reads_and_writes_files(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, best = str(trained.run_directory), trained.recommend(["01"], 20)["item"].to_list()
    assert recommend.main([run, "--user", "01", "-k", "20"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]] == best
    pl.DataFrame({"stock": [1, 2, 3, 4, 0], "sku": best[:5]}).write_csv("stock.csv")
    for _ in range(2):
        arguments = ["--all", "-k", "2", "--include-seen", "--allow", "stock.csv", f"--deny={best[0]}"]
        assert recommend.main([run, *arguments, "--out", "top.csv"]) == 0
    written = pl.read_csv("top.csv", infer_schema=False)
    assert written.columns == ["user", "item", "rank", "score"] and written["rank"].to_list() == ["1", "2"] * 150
    assert set(written["item"]) <= {f"'{item}" for item in best[1:4]} and written["user"].str.starts_with("0").all()
    (tmp_path / "users.txt").write_text("02\n01\n")
    assert recommend.main([run, "--user", "users.txt", "--out", "top.parquet"]) == 0
    assert pl.read_parquet("top.parquet").equals(trained.recommend(["02", "01"]))
    log_path = shutil.copy(trained.config.log, "log.csv")
    for arguments, message in (
        ([], "--user ID"),
        (["--history", "nothing"], "does not know"),
        (["--all", "-k0"], "equal to 1"),
        (["--all", "--seed", "1"], "only with --sample"),
        (["--user", "absent.txt"], "no file"),
        (["--all", "--out", "top.xlsx"], ".parquet"),
        (["--all", "--out", log_path], "not from jaxpg.recommend"),
        (["--user", "top.csv", "--out", "top.csv"], "also an input"),
    ):
        assert recommend.main([run, *arguments]) == 2 and message in capsys.readouterr().err
    assert (tmp_path / log_path).read_bytes() == (trained.run_directory.parent / "log.csv").read_bytes()


def test_train_command_repeats_config_and_searches_nothing_that_is_set(trained, tmp_path, capsys):
    chosen = [f"--{name}={value}" for name, value in trained.runs[0]["chosen"].items() if name != "steps"]
    config_path = str(trained.run_directory / "config.toml")
    assert train.main(["--config", config_path, *chosen, "--steps=640", f"--out={tmp_path}"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("reward     'rating'", "Markov", "HR@10", "SNIPS", "global time split"))
    repeated = jaxpg.load(tmp_path)
    assert Fit.SEARCH not in set(repeated.metrics["stage"])
    assert repeated.runs[0]["chosen"] == trained.runs[0]["chosen"] | {"steps": 640}


def test_evaluate_command_scores_only_new_rows_of_later_log(frame, trained, tmp_path, capsys):
    top = trained.recommend(k=1).select("user", "item", rating=5, timestamp=2_000_000_000)
    later = pl.concat([frame, top[:100], top[100:].with_columns(item=pl.lit("new"))], how="vertical_relaxed")
    later.rename({"item": "film"}).write_csv(tmp_path / "later.csv")
    arguments = [str(trained.run_directory), "--log", str(tmp_path / "later.csv"), "--item-column", "film"]
    assert evaluate.main([*arguments, "--json"]) == 0
    evaluation = json.loads(capsys.readouterr().out)
    assert evaluation["log"]["test_rows"] == 150 and evaluation["runs"][0]["ndcg_at_10"] == pytest.approx(100 / 150)
    assert evaluation["baselines"]["popularity"]["ndcg_at_10"] < 100 / 150
    assert evaluate.main(arguments) == 0 and "EASE" in capsys.readouterr().out
    with pytest.raises(UserError, match="newer rows"):
        trained.evaluate_log(frame)


def test_evaluate_log_estimates_served_value_from_sampled_slates(frame, trained):
    slates = trained.recommend(sample=True, seed=0)
    top = trained.recommend().select("user", "item", click=1)
    evaluation = trained.evaluate_log(slates.join(top, ["user", "item"], "left").fill_null(0))
    # Exactly the items of the served lists are clicked.
    value = evaluation["runs"][0]["off_policy"]
    assert (
        value["snips"]["value"] == 1 > value["logging_policy"]["high"]
        and value["ips"]["low"] < 1 < value["ips"]["high"]
    )
    assert evaluation["baselines"]["popularity"]["off_policy"]["snips"]["value"] < 1


def test_init_from_keeps_catalogue_histories_and_params(make_config, frame, trained, tmp_path):
    earlier = shutil.copytree(trained.run_directory, tmp_path / "earlier")
    # The new item's id sorts first, so every other item's code changes.
    day = pd.DataFrame({"user": ["01", "02", "new"] * 10, "item": ["!new", "=é1"] * 15, "rating": 3})
    day["timestamp"] = 2_000_000_000 + day.index
    features = pl.DataFrame({"item": ["=é1", "=é2", "=é3", "zz cold"], "genre": ["x", "x", "y", "x"]})
    settings = {"strength": 0, "count_share": 0, "steps": 32, "lr": 1e-12, "item_features": features}
    config = make_config(day, init_from=earlier, out=tmp_path / "run", **settings)
    with pytest.raises(KeyboardInterrupt):
        jaxpg.fit(config, lambda row: signal.raise_signal(signal.SIGTERM))
    shutil.rmtree(earlier)
    jaxpg.resume(tmp_path / "run")
    warm = jaxpg.load(tmp_path / "run")
    actual, expected = (result.get_params()["item_embedding"] for result in (warm, trained))
    np.testing.assert_allclose(actual[1:-1], expected, atol=1e-6)
    assert np.isfinite(actual).all() and warm.evaluation["log"]["test_rows"] == 3
    table = warm.recommend(k=62)
    assert set(table["source"]) == {"policy"} and set(table["user"]) == {*frame["user"], "new"}
    assert set(table.filter(user="03")["item"]) == {*frame["item"], "!new", "zz cold"} - set(
        frame.filter(user="03")["item"]
    )
    # The item without rows is predicted from the three items with features.
    codes = [warm.dataset.interactions.vocabulary.items.index_of(item) for item in features["item"][:3]]
    assert (actual[codes].min(0) <= actual[-1]).all() and (actual[-1] <= actual[codes].max(0)).all()
    with pytest.raises(UserError, match="--width 8"):
        jaxpg.fit(make_config(day, init_from=trained.run_directory, width=16))
    with pytest.raises(UserError, match="newer rows"):
        jaxpg.fit(make_config(frame, init_from=trained.run_directory))


@pytest.mark.parametrize("dislike_reward", [-1, 0])
def test_fit_recommends_almost_no_disliked_items(make_config, dislike_reward):
    event_rewards = {"like": 1, "dislike": dislike_reward}
    result = jaxpg.fit(make_config(make_feedback_log(), event_rewards=event_rewards, batch_rows=128, log_every=0))
    assert result.recommend()["item"].str.starts_with("bad").mean() < 0.01
    assert result.recommend(["unknown"])["item"].str.starts_with("good").all()


def test_sweep_on_simulator_is_ranked_on_validation_rows(tmp_path):
    settings = {"width": 8, "batch_rows": 256, "lr": 0.02, "steps": 60_000, "log_every": 60_000}
    result = jaxpg.fit(jaxpg.Config(algo="topk", sweep={"strength": [0, 1]}, out=tmp_path, **settings))
    assert "validation (IQM)" in render_report([tmp_path])
    uncorrected, corrected = result.runs
    assert corrected["true_slate_value"] > uncorrected["true_slate_value"]
    assert result.best == np.argmax([uncorrected["validation"], corrected["validation"]])
    value = corrected["off_policy"]
    assert (
        value["propensities"] == "logged" and value["snips"]["low"] < corrected["true_value"] < value["snips"]["high"]
    )
    assert list(result.evaluation["baselines"]) == ["popularity"]
    assert result.recommend(context={"context_segment": "segment-0"}, k=3)["source"].to_list() == ["policy"] * 3


def test_serving_loop_raises_true_value(tmp_path):
    settings = {"width": 8, "batch_rows": 256, "steps": 60_000, "log_every": 60_000}
    values = run_loop(tmp_path, round_count=3, row_count=5000, **settings)
    assert values[-1] >= 1.5 * Simulator.create().logging_value and values[-1] > values[0]
    assert (np.diff(values) > -0.01).all(), values


def test_as_published_trains_recnn_updater(frame, tmp_path):
    jaxpg.fit(jaxpg.Config(algo="topk", log=frame, as_published=True, hidden=4, batch_rows=4, steps=48, out=tmp_path))
    loaded = jaxpg.load(tmp_path)
    assert loaded.metrics["policy_stepped"][loaded.metrics["stage"] == Fit.REFIT].tolist() == [0] * 10 + [1, 0]
    assert loaded.runs[0]["status"] == "ok"
    assert np.exp(loaded.recommend(["01"], 60, include_seen=True)["score"].to_numpy()).sum() == pytest.approx(1, 1e-5)


@pytest.mark.parametrize(("platform", "negative_count"), [("cuda", 0), ("cuda", 512), ("tpu", 0), ("tpu", 512)])
def test_training_step_lowers_for_accelerator(make_config, frame, platform, negative_count):
    config = resolve_config(make_config(frame.with_columns(context_age=pl.col("rating")), negatives=negative_count))
    dataset = Dataset.read(config)
    data = TrainingData(dataset, dataset.interactions, [np.ones(len(frame), bool)], filter_seen=True)
    learner = CorrectedLearner(plan_groups(config)[0], data)

    def train_step(shared, key):
        algorithm = Algorithm(lambda hyperparameters: learner.make_components(shared, hyperparameters), "steps")
        return algorithm.collect_and_update(
            algorithm.init_state(key, {"subset": 0, "strength": 0.5, "update_count": 9}), 9
        )

    traced = jax.jit(train_step).trace(learner.get_shared_arrays(0), jax.random.key(0))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.dot_general" in program and "callback" not in program


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "ppo"}, "add --algo topk"),
        ({"strength": 2}, "less than or equal to 1"),
        ({"dropout": 1}, "less than or equal to 0.95"),
        ({"episodes": 5}, "--steps"),
        ({"sweep": {"strenght": [0, 1]}}, "Did you mean 'strength'"),
        ({"sweep": {"strength": "auto,1"}}, "takes numbers"),
        ({"item_column": "film"}, "--item-column"),
        ({"split": "last", "test_from": "2023-11-20"}, "only one"),
        ({"test_from": "soon"}, "not a time"),
        ({"init_from": "nowhere"}, "no run"),
        ({"item_features": {"x": [0.5], "y": [1.0]}}, "No item of --item-features"),
        ({"batch_rows": 2**20, "width": 4096}, "--batch-rows"),
    ],
)
def test_fit_rejects_invalid_settings_before_creating_directory(make_config, frame, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        jaxpg.fit(make_config(frame, out=tmp_path / "run", **settings))
    assert not (tmp_path / "run").exists()


def test_settings_import_neither_jax_nor_polars():
    code = "import sys, jaxpg.recommend, jaxpg.train; jaxpg.train.main(['--algo=topk', '--cap=0']); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True)
    assert "--cap must be" in process.stderr and not {"jax", "polars"} & set(process.stdout.split())
    assert resolve_config(jaxpg.Config(algo="topk", event_rewards={"view": 1})).event_rewards == ("view=1",)
