"""Run directories of format 1 still recommend, evaluate and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import jaxpg
from jaxpg import evaluate

pytestmark = pytest.mark.parametrize("name", ["recommender", "published-recommender"])


@pytest.fixture
def run_directory(name, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored_runs" / "format-1" / name, tmp_path / name)


def test_format_1_run_gives_recorded_recommendations(run_directory):
    expected = json.loads((run_directory / "expected.json").read_text())
    table = jaxpg.load(run_directory).recommend(expected["users"], k=5)
    assert table["item"].to_list() == expected["items"]
    np.testing.assert_allclose(table["score"], expected["scores"], atol=1e-5)


def test_format_1_run_evaluates_stored_and_later_log(run_directory, capsys):
    assert evaluate.main([str(run_directory)]) == 0
    assert "one draw from the policy" in capsys.readouterr().out
    result = jaxpg.load(run_directory)
    later = result.recommend(k=1).select("user", "item", rating=pl.lit(4), timestamp=2_000_000_000)
    assert result.evaluate_log(later)["runs"][0]["ndcg_at_10"] == 1


def test_format_1_run_resumes(run_directory):
    stored = jaxpg.load(run_directory)
    steps, rows_per_update = stored.config.steps, stored.config.batch_rows
    resumed = jaxpg.resume(run_directory, steps=steps + rows_per_update)
    assert resumed.runs[0]["chosen"] == stored.runs[0]["chosen"] | {"steps": steps + rows_per_update}
    assert resumed.runs[0]["status"] == "ok" and resumed.summary["resumed_from"] >= 2 * steps
    assert resumed.evaluation["baselines"] == stored.evaluation["baselines"]
    # One more update, at the end of the schedule, changes the model only slightly.
    actual, expected = (x.recommend(k=30).sort("user", "item")["score"] for x in (jaxpg.load(run_directory), stored))
    np.testing.assert_allclose(actual, expected, atol=0.1)
