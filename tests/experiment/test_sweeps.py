import numpy as np
import pytest
from scipy import stats

import jaxpg
from jaxpg.config.presets import resolve_config
from jaxpg.experiment.sweeps import plan_env_groups
from jaxpg.reporting.statistics import rank_settings
from tests.helpers import get_weights, make_small_config
from tests.support import (
    ROUNDING,
    SWEEP,
    make_flags,
    read_summary,
    run_train,
)


@pytest.mark.parametrize(
    ("sweep", "groups"),
    [
        ({"lr": [0.1, 0.2], "gamma": [0.9, 0.99], "gravity": [5, 9.8]}, [list(range(8))]),
        ({"lr": [0.1, 0.2], "hidden": [[8], [16]]}, [[0, 2], [1, 3]]),
        ({"minibatches": [1, 2]}, [[0], [1]]),
        ({"max_steps_in_episode": [50, 100]}, [[0], [1]]),
    ],
)
def test_plan_env_groups_separates_shapes_but_not_numbers(sweep, groups):
    planned = plan_env_groups(resolve_config(jaxpg.Config(sweep=sweep)))
    assert [group.runs.run_index.tolist() for group in planned] == groups


def test_sweep_run_matches_its_setting_trained_alone():
    sweep = {"lr": [1e-3, 3e-3], "gravity": [9.8, 30], "activation": ["relu", "tanh"]}
    result = jaxpg.fit(make_small_config(steps=256, seed=5, seeds=2, sweep=sweep))
    assert result.runs[15]["settings"] == {"lr": 3e-3, "gravity": 30, "activation": "tanh"}
    single = jaxpg.fit(make_small_config(steps=256, seed=6, lr=3e-3, env_param={"gravity": 30}))
    np.testing.assert_allclose(get_weights(result, 15), get_weights(single), atol=ROUNDING, rtol=0)
    distances = [np.abs(get_weights(result, run) - get_weights(single)).max() for run in range(15)]
    assert min(distances) > 10 * ROUNDING


def test_slicing_changes_results_only_by_rounding():
    unsliced, sliced = (
        jaxpg.fit(make_small_config(steps=256, **SWEEP | changes)) for changes in ({}, {"seeds": 3, "slice_runs": 2})
    )
    # Six runs on two devices, two at a time on each: the second slice is half padding.
    assert len(sliced.runs) == 6
    for run, same in enumerate((0, 1, 3, 4)):
        np.testing.assert_allclose(get_weights(sliced, same), get_weights(unsliced, run), atol=ROUNDING, rtol=0)


def test_rank_settings_orders_by_interquartile_mean():
    scores = [[1, 2, 3, 4, 5, 6, 7, 1000], [4, 5, 6, 7, 8, 9, 10, 11], [50] * 8]
    runs = [{"score": x, "status": "diverged" if x == 50 else "ok"} for row in scores for x in row]
    table = rank_settings(jaxpg.Config(seeds=8, sweep={"lr": [0.1, 0.2, 0.3]}), runs, "score")
    assert [(x.label, x.diverged) for x in table] == [("lr=0.2", 0), ("lr=0.1", 0), ("lr=0.3", 8)]
    for setting in table:
        assert setting.score.value == stats.trim_mean(scores[setting.point], 0.25)
        assert setting.score.low <= setting.score.value <= setting.score.high


def test_train_prints_the_best_setting_first(tmp_path, capsys):
    assert run_train(*make_flags(**SWEEP, out=tmp_path)) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("lr=")]
    means = np.reshape([run["best_eval_return"] for run in read_summary(tmp_path)["runs"]], (2, 2)).mean(1)
    expected = sorted(zip(("lr=0.001", "lr=0.003"), means, strict=True), key=lambda row: -row[1])
    assert [(row[0], float(row[1])) for row in rows] == [(name, pytest.approx(x, rel=1e-3)) for name, x in expected]
