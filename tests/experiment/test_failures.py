import resource
import shutil
import signal
import subprocess
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg
from jaxpg.config.files import FORMAT
from jaxpg.experiment import runner
from jaxpg.storage.metrics import MetricWriter
from jaxpg.storage.run_directory import lock_run_directory
from jaxpg.updaters.ppo import ppo
from tests.helpers import get_weights, make_small_config
from tests.support import (
    SWEEP,
    assert_same_run,
    assert_usage_error,
    make_flags,
    make_signalling_callback,
    make_train_command,
    read_files,
    read_summary,
    run_train,
)


@contextmanager
def limit_file_size(size):
    """The system really refuses the write, part-way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def get_latest_checkpoint_path(run_directory):
    return max((run_directory / "checkpoints").iterdir())


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("owner", "function", "file_name"),
    [(runner, "save_checkpoint", "checkpoints"), (MetricWriter, "write", "metrics.csv")],
)
def test_fit_keeps_saved_checkpoints_when_the_disk_fills(
    owner, function, file_name, uninterrupted_run, tmp_path, monkeypatch, capsys
):
    original, metrics = getattr(owner, function), tmp_path / "metrics.csv"

    def write_to_full_disk(*arguments):
        if metrics.read_text().count("\n") < 9:
            return original(*arguments)
        with limit_file_size(metrics.stat().st_size + 50):
            return original(*arguments)

    monkeypatch.setattr(owner, function, write_to_full_disk)
    status = run_train(*make_flags(**SWEEP, out=tmp_path, checkpoint_seconds=0))
    assert_usage_error(capsys, status, f"Cannot write {tmp_path / file_name}", "Free some disk space")
    assert jaxpg.load(tmp_path).runs[0]["steps"] >= 256
    monkeypatch.undo()
    assert run_train("--resume", tmp_path) == 0
    assert_same_run(uninterrupted_run, tmp_path)


def flip_bit(checkpoint):
    path = max((x for x in (checkpoint / "arrays").rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "flipped bit": flip_bit,
    "no arrays": lambda checkpoint: shutil.rmtree(checkpoint / "arrays"),
    "empty record": lambda checkpoint: (checkpoint / "record.json").write_text(""),
    "edited record": lambda checkpoint: edit_file(checkpoint / "record.json", '"logged": 1024', '"logged": 1000'),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_resume_falls_back_from_a_corrupt_checkpoint(corruption, run_copy, uninterrupted_run, caplog):
    damaged = get_latest_checkpoint_path(run_copy)
    CORRUPTIONS[corruption](damaged)
    assert run_train("--resume", run_copy, "--checkpoint-seconds", 60) == 0
    assert f"{damaged} is damaged" in caplog.text
    assert damaged.with_name(f"{damaged.name}.set-aside-1").is_dir()
    assert_same_run(uninterrupted_run, run_copy)


def test_resume_changes_nothing_if_every_checkpoint_is_corrupt(run_copy, capsys):
    for checkpoint in (run_copy / "checkpoints").iterdir():
        flip_bit(checkpoint)
    before = read_files(run_copy)
    assert_usage_error(capsys, run_train("--resume", run_copy), "Every checkpoint", "backup")
    assert read_files(run_copy) == before


def test_resume_quarantines_edited_metrics(run_copy, caplog):
    edit_file(run_copy / "metrics.csv", ",", ";")
    edited = (run_copy / "metrics.csv").read_bytes()
    assert set(jaxpg.resume(run_copy, steps=1280).metrics["step"]) == {1280}
    assert "is kept as metrics.csv.set-aside-1" in caplog.text
    assert (run_copy / "metrics.csv.set-aside-1").read_bytes() == edited


def test_resume_rejects_a_locked_directory(run_copy):
    before = read_files(run_copy)
    with lock_run_directory(run_copy):
        second = subprocess.run(make_train_command("--resume", run_copy), capture_output=True, text=True, timeout=300)
    assert second.returncode == 2
    assert second.stderr == f"Error: Another process is training in {run_copy}. Wait for it, or stop it.\n"
    assert read_files(run_copy) == before


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--hidden 16", "cannot change hidden (the run has [8], not [16])"),
        ("--num-envs 8", "cannot change num_envs"),
        ("--seeds 3", "cannot change seeds"),
        ("--sweep lr=3e-3,1e-3", "cannot change sweep"),
        ("--env Acrobot-v1", "cannot change env"),
        ("--steps 512", "must be at least 1024"),
        ("--episodes 5000", "not counted in episodes"),
        ("--eval-every 0", "columns of metrics.csv"),
        ("--out elsewhere", "stays in its directory"),
    ],
)
def test_resume_rejects_a_changed_flag(arguments, phrase, run_copy, capsys):
    before = read_files(run_copy)
    assert_usage_error(capsys, run_train("--resume", run_copy, *arguments.split()), phrase)
    assert read_files(run_copy) == before


def test_resume_rejects_an_edited_config(run_copy, capsys):
    edit_file(run_copy / "config.toml", "num_envs = 4", "num_envs = 8")
    before = read_files(run_copy)
    assert_usage_error(capsys, run_train("--resume", run_copy), "cannot change num_envs (the run has 4, not 8)")
    assert read_files(run_copy) == before


@pytest.mark.parametrize("name", ["config.toml", "summary.json", "record.json"])
def test_resume_rejects_a_newer_format(name, run_copy, capsys):
    path = max(run_copy.rglob(name))
    edit_file(
        path,
        *((f"format = {FORMAT}", "format = 99") if name == "config.toml" else (f'"format": {FORMAT}', '"format": 99')),
    )
    before = read_files(run_copy)
    assert_usage_error(capsys, run_train("--resume", run_copy), "newer format 99", "Upgrade jaxpg")
    with pytest.raises(jaxpg.UserError, match="newer format 99"):
        jaxpg.load(run_copy)
    assert read_files(run_copy) == before


def make_diverging_updater(model, settings):
    """PPO, but at the higher learning rate its weights turn NaN in the second half of the budget."""
    updater = ppo(model, settings)

    def update(state, batch, draws):
        nan_offset = jnp.where((batch.progress >= 0.5) & (settings.lr > 2e-3), jnp.nan, 0)
        return updater.update(state, batch._replace(reward=batch.reward + nan_offset), draws)

    return updater._replace(update=update)


def test_fit_freezes_a_diverged_run_and_continues_the_others(tmp_path, caplog):
    config = make_small_config(**SWEEP, seed=7, updater=make_diverging_updater)
    with pytest.raises(KeyboardInterrupt):
        jaxpg.fit(config.replace(out=tmp_path), make_signalling_callback(512, signal.SIGTERM))
    halfway = jaxpg.load(tmp_path)
    result = jaxpg.resume(tmp_path, updater=make_diverging_updater)
    actual = [(run["status"], run["steps"]) for run in read_summary(tmp_path)["runs"]]
    assert actual == [("ok", 1024)] * 2 + [("diverged", 512)] * 2
    assert "run 2 (seed 7) at step 512, run 3 (seed 8) at step 512" in caplog.text
    assert [np.array_equal(get_weights(result, run), get_weights(halfway, run)) for run in range(4)] == [0, 0, 1, 1]
    assert not any("cause" in run for run in result.runs)
    assert all(np.isfinite(array).all() for array in result.checkpoint.arrays.values())
    assert result.metrics["step"][result.metrics["run"] == 2].tolist() == [256, 512]
    assert result.best < 2


def test_train_exits_with_1_if_all_runs_diverge(tmp_path, caplog):
    assert run_train(*make_flags(out=tmp_path), "--sweep", "gravity=nan,inf") == 1
    runs = read_summary(tmp_path)["runs"]
    assert [(run["status"], run["steps"]) for run in runs] == [("diverged", 0)] * 2
    assert [run["settings"]["gravity"] for run in runs] == ["NaN", "Infinity"]
    assert "run 0 (seed 0) at step 0 (the environment returned an observation of NaN or infinity)" in caplog.text
    assert run_train("--resume", tmp_path) == 1
