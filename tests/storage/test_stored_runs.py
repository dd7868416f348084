"""Every release must open the run directories of all earlier formats. If this fails, fix the code, not the fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxpg
from jaxpg import export
from tests.stored_runs.make import compute_actions, compute_parameter_norms
from tests.support import ROUNDING

RUN_DIRECTORIES = sorted((Path(__file__).parents[1] / "stored_runs").glob("format-*/*/"))
POLICY_DIRECTORIES = [path for path in RUN_DIRECTORIES if "recommender" not in path.name]


@pytest.fixture(params=POLICY_DIRECTORIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def run_directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


@pytest.fixture
def expected(run_directory):
    recorded = json.loads((run_directory / "expected.json").read_text())
    observations = recorded["observations"]
    arrays = {name: np.array(x) for name, x in observations.items()} if isinstance(observations, dict) else None
    return recorded | {"observations": arrays or np.array(observations)}


def test_stored_run_gives_its_recorded_actions(run_directory, expected):
    result = jaxpg.load(run_directory)
    assert result.best == expected["best"]
    assert {run["status"] for run in result.runs} == {"ok"}
    np.testing.assert_allclose(
        compute_actions(result, expected["observations"]), expected["actions"], atol=1e-6, rtol=0
    )
    returns = jaxpg.load(run_directory, trust_code=True).evaluate(2, runs=[result.best])
    assert returns.shape == (1, 2) and np.isfinite(returns).all()


def test_stored_run_exports(run_directory, expected, tmp_path):
    torch = pytest.importorskip("torch")
    assert export.main([str(run_directory), "--out", str(tmp_path / "policy.pt2")]) == 0
    module, policy = torch.export.load(tmp_path / "policy.pt2").module(), jaxpg.load(run_directory).policy()
    if not isinstance(expected["observations"], dict) and not policy.model.recurrent:
        actions = module(torch.tensor(expected["observations"], dtype=torch.float32))
        np.testing.assert_allclose(actions.detach(), expected["actions"][expected["best"]], atol=1e-5)


def test_stored_run_resumes_as_its_own_release_would(run_directory, expected, caplog):
    metrics_before, runs_before = (run_directory / "metrics.csv").read_bytes(), jaxpg.load(run_directory).runs
    result = jaxpg.resume(run_directory, steps=1280, trust_code=True)
    assert result.summary["resumed_from"] == max(run["steps"] for run in runs_before)
    assert all(run["steps"] >= 1280 and run["status"] == "ok" for run in result.runs)
    assert (run_directory / "metrics.csv").read_bytes().startswith(metrics_before)
    assert result.metrics["step"].max() >= 1280
    assert not list(run_directory.rglob("*set-aside*")) and "Note" not in caplog.text
    # Adam's moments are flat vectors, so these differ if the parameters' order has changed.
    for actual, recorded in zip(
        compute_parameter_norms(result), expected.get("resumed_parameter_norms", ()), strict=False
    ):
        np.testing.assert_allclose(actual, recorded, atol=ROUNDING, rtol=ROUNDING)
