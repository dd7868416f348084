"""The guide's example, and the other ways to bring custom code."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpg
from jaxpg.updaters.protocol import LearnerState, Updater, no_draws
from tests.helpers import get_weights, make_small_config, run_command

EXAMPLE = Path(__file__).parents[2] / "examples" / "treasure.py"
# The shortest path is 10/3 steps on average, which is worth 0.77.
MIN_RETURN = 0.7


def test_treasure_example_runs_as_a_script(tmp_path):
    output = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert float(output.split()[2]) > MIN_RETURN
    with pytest.raises(jaxpg.UserError, match="Pass it again: network="):
        jaxpg.load(tmp_path / "runs" / "treasure").policy()


def test_train_imports_a_module_from_the_working_directory(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    command = EXAMPLE.read_text().partition("python -m jaxpg.train")[2].splitlines()[0]
    process = run_command("train", *command.split(), "--out", "run", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["runs"][0]["eval_return"] > MIN_RETURN


class ColumnValues(nnx.Module):
    def __init__(self, sizes, rngs):
        self.layer = nnx.Linear(sizes.observation, sizes.outputs, rngs=rngs)

    def __call__(self, observation, critic_observation):
        return self.layer(observation), self.layer(observation)[..., :1]


class WithBatchNorm(ColumnValues):
    def __init__(self, sizes, rngs):
        self.layer = nnx.BatchNorm(sizes.observation, rngs=rngs)


@pytest.mark.parametrize(
    ("network", "message"),
    [(ColumnValues, r"values of shape \(2, 3, 1\)"), (WithBatchNorm, "not an nnx.Param"), (nnx.Linear, "built as")],
)
def test_fit_rejects_an_invalid_network_before_creating_a_directory(network, message, tmp_path):
    with pytest.raises(jaxpg.UserError, match=message):
        jaxpg.fit(make_small_config(network=network, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_fit_trains_with_a_custom_updater():
    def make_idle_updater(model, settings):
        def update(state, batch, draws):
            return state, {"mean_reward": jnp.mean(batch.reward)}

        return Updater(lambda params: LearnerState(params, ()), no_draws, update)

    short, long = (
        jaxpg.fit(make_small_config(updater=make_idle_updater, preset=False, steps=steps)) for steps in (256, 1024)
    )
    np.testing.assert_array_equal(long.metrics["mean_reward"], 1)
    np.testing.assert_array_equal(get_weights(short), get_weights(long))


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"return": 1.0}, "named 'return'"), ({"step": 1.0}, "named 'step'"), ({"loss": np.ones(2)}, r"shape \(2,\)")],
)
def test_fit_rejects_an_invalid_metric_and_leaves_no_directory(metrics, message, tmp_path):
    def make_updater(model, settings):
        return Updater(lambda params: LearnerState(params, ()), no_draws, lambda state, batch, draws: (state, metrics))

    with pytest.raises(jaxpg.UserError, match=message):
        jaxpg.fit(make_small_config(updater=make_updater, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()
