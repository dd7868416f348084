"""The metrics that training stores."""

import csv
import json
import os
import shutil
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxpg
from jaxpg.storage.checkpoints import load_latest_checkpoint, save_checkpoint
from tests.helpers import make_small_config
from tests.support import SWEEP

COMMON_METRICS = {"return", "length", "policy_loss", "value_loss", "entropy", "grad_norm", "explained_variance"}


@pytest.fixture(scope="module")
def finished_run_path(tmp_path_factory):
    """A sweep whose directory was renamed during training, from and to a name with glob characters."""
    old_path = tmp_path_factory.mktemp("runs") / "hidden[8]"
    new_path = old_path.with_name("renamed[8]")

    def rename_directory(row):
        if (row["run"], row["step"]) == (0, 512):
            old_path.rename(new_path)

    jaxpg.fit(make_small_config(**SWEEP, out=old_path, checkpoint_seconds=0), rename_directory)
    return new_path


def compute_masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def read_events(run_path):
    (path,) = run_path.glob("*tfevents*")
    remaining_bytes = path.read_bytes()
    while remaining_bytes:
        length, length_crc = struct.unpack_from("<QI", remaining_bytes)
        data, data_crc = struct.unpack_from(f"<{length}sI", remaining_bytes, 12)
        assert (length_crc, data_crc) == (compute_masked_crc32c(remaining_bytes[:8]), compute_masked_crc32c(data))
        yield Event.FromString(data)
        remaining_bytes = remaining_bytes[length + 16 :]


def read_rows(run_path):
    with (run_path / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_fit_stores_whole_run_under_new_name_after_rename(finished_run_path):
    assert os.listdir(finished_run_path.parent) == [finished_run_path.name]
    assert [(run["status"], run["steps"]) for run in jaxpg.load(finished_run_path).runs] == [("ok", 1024)] * 4


def test_metrics_csv_has_row_for_each_run_and_interval(finished_run_path):
    rows = read_rows(finished_run_path)
    counters = {"run", "seed", "step", "episodes", "updates"}
    assert set(rows[0]) == counters | COMMON_METRICS | {"kl", "clip_fraction", "eval_return", "sampled_return"}
    actual = [tuple(int(row[name]) for name in ("step", "updates", "run", "seed")) for row in rows]
    assert actual == [(step, step // 64, run, run % 2) for step in (256, 512, 768, 1024) for run in range(4)]
    assert all(row["return"] == row["length"] != "" for row in rows)  # CartPole's reward is 1 per step


def test_uaas_metrics_include_threshold():
    assert COMMON_METRICS | {"threshold"} <= set(jaxpg.fit(make_small_config(algo="uaas")).metrics)


def test_tensorboard_has_mean_over_seeds_of_each_sweep_point(finished_run_path):
    first, *events = read_events(finished_run_path)
    metrics = jaxpg.load(finished_run_path).metrics
    assert first.file_version == "brain.Event:2"
    assert [event.step for event in events] == [256, 512, 768, 1024]
    for event in events:
        values = {value.tag: value.simple_value for value in event.summary.value}
        is_selected = (metrics["step"] == event.step) & (metrics["run"] >= 2)
        for name in COMMON_METRICS:
            assert values[f"{name}/lr=0.003"] == pytest.approx(metrics[name][is_selected].mean(), rel=1e-5, abs=1e-6)


def test_callback_receives_every_row_without_run_directory(finished_run_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = []
    result = jaxpg.fit(make_small_config(**SWEEP), rows.append)
    for name, column in jaxpg.load(finished_run_path).metrics.items():
        np.testing.assert_allclose(np.array([row[name] for row in rows], float), column, rtol=1e-6)
        np.testing.assert_allclose(result.metrics[name], column, rtol=1e-6)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("log_every", "eval_every", "steps"), [(256, 400, [448, 832, 1024]), (10, 300, [320, 640, 960, 1024])]
)
def test_evaluation_follows_first_update_past_each_multiple(log_every, eval_every, steps, finished_run_path):
    result = jaxpg.fit(make_small_config(**SWEEP, log_every=log_every, eval_every=eval_every))
    is_last_run = result.metrics["run"] == 3
    scores = result.metrics["eval_return"][is_last_run]
    assert result.metrics["step"][is_last_run][~np.isnan(scores)].tolist() == steps
    assert scores[-1] == result.runs[3]["eval_return"]
    expected_arrays = jaxpg.load(finished_run_path).checkpoint.arrays
    for key, array in result.checkpoint.arrays.items():
        if "/sums" not in key and "/best/" not in key:  # these depend on the logging and evaluation intervals
            assert array.tobytes() == expected_arrays[key].tobytes(), key


@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_counters_stay_exact_past_32_bits(boundary, finished_run_path, tmp_path):
    run_path = shutil.copytree(finished_run_path, tmp_path / "copy")
    checkpoint, _ = load_latest_checkpoint(run_path)
    start = boundary - 256
    for counter in ("steps", "experience/scales/actor/seen"):
        checkpoint.arrays[f"group0/{counter}/low"] = np.full(4, start, np.uint32)
    checkpoint.record["stages"]["group0"]["logged"] = checkpoint.record["settings"]["steps"] = start
    save_checkpoint(run_path, checkpoint, keep_count=2)

    arrays = jaxpg.resume(run_path, steps=boundary + 500).checkpoint.arrays
    steps = [boundary, boundary + 256, boundary + 512]
    assert [int(row["step"]) for row in read_rows(run_path) if row["run"] == "0"][4:] == steps
    assert [event.step for event in read_events(run_path)][-3:] == [boundary, boundary + 256, boundary + 500]
    summary = json.loads((run_path / "summary.json").read_text())
    assert summary["resumed_from"] == start
    assert [run["steps"] for run in jaxpg.load(run_path).runs] == [run["steps"] for run in summary["runs"]]
    assert [run["steps"] for run in summary["runs"]] == [steps[-1]] * 4
    high, low = (int(arrays[f"group0/experience/scales/actor/seen/{word}"][0]) for word in ("high", "low"))
    assert (high << 32) + low == steps[-1]
