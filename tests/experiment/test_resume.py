import shutil
import signal

import pytest

import jaxpg
from benchmarks.kill_and_resume import kill_and_resume
from jaxpg.experiment import runner
from tests.helpers import make_small_config
from tests.support import (
    SWEEP,
    CallbackError,
    assert_same_run,
    get_checkpoint_bytes,
    make_failing_callback,
    make_flags,
    make_signalling_callback,
    read_summary,
    run_train,
)

CASES = {"ppo": SWEEP, "uaas": {"algo": "uaas"}, "groups": {"sweep": {"activation": ["tanh", "relu"]}}}


@pytest.mark.parametrize("case", CASES)
def test_resume_matches_an_uninterrupted_run_bitwise(case, tmp_path, monkeypatch):
    jaxpg.fit(make_small_config(**CASES[case], out=tmp_path / "expected"))
    # Chunks of one update, each followed by a checkpoint, so that the resume begins between two rows.
    monkeypatch.setattr(runner, "CHUNK_SECONDS", 0)
    last_run = len(read_summary(tmp_path / "expected")["runs"]) - 1
    with pytest.raises(CallbackError):
        config = make_small_config(**CASES[case], out=tmp_path / "crashed", checkpoint_seconds=0)
        jaxpg.fit(config, make_failing_callback(512, last_run))
    assert {run["status"] for run in jaxpg.load(tmp_path / "crashed").runs} == {"unfinished"}
    monkeypatch.undo()
    assert jaxpg.resume(tmp_path / "crashed", checkpoint_seconds=60).summary["resumed_from"] > 0
    assert_same_run(tmp_path / "expected", tmp_path / "crashed")


def test_resume_starts_anew_without_a_checkpoint(uninterrupted_run, tmp_path):
    with pytest.raises(CallbackError):
        jaxpg.fit(make_small_config(**SWEEP, out=tmp_path, checkpoint_seconds=1e9), make_failing_callback(768))
    shutil.rmtree(tmp_path / "checkpoints")  # as after a kill
    assert jaxpg.resume(tmp_path).summary["resumed_from"] == 0
    assert_same_run(uninterrupted_run, tmp_path)


def test_fit_saves_the_last_good_state_when_the_callback_raises(uninterrupted_run, tmp_path):
    with pytest.raises(CallbackError):
        jaxpg.fit(make_small_config(**SWEEP, out=tmp_path, checkpoint_seconds=1e9), make_failing_callback(768))
    steps = []
    assert jaxpg.resume(tmp_path, lambda row: steps.append(row["step"])).summary["resumed_from"] == 768
    assert steps == [768] * 4 + [1024] * 4
    assert_same_run(uninterrupted_run, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_fit_saves_and_stops_on_a_signal(number, uninterrupted_run, tmp_path):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt, match=r"Stopped at 512 steps\. Saved; continue with --resume"):
        jaxpg.fit(make_small_config(**SWEEP, out=tmp_path), make_signalling_callback(512, number))
    assert signal.getsignal(number) == handler
    assert run_train("--resume", tmp_path) == 0
    assert read_summary(tmp_path)["resumed_from"] == 512
    assert_same_run(uninterrupted_run, tmp_path)


def test_resume_extends_the_budget_and_stretches_schedules(run_copy, uninterrupted_run, caplog):
    assert run_train("--resume", run_copy, "--steps", "2k") == 0
    assert "schedules are stretched over the new total of 2,000 steps" in caplog.text
    result = jaxpg.load(run_copy)
    assert (result.config.steps, result.summary["resumed_from"]) == (2000, 1024)
    assert [run["steps"] for run in result.runs] == [2048] * 4
    assert (run_copy / "metrics.csv").read_bytes().startswith((uninterrupted_run / "metrics.csv").read_bytes())
    assert result.metrics["step"][result.metrics["run"] == 0].tolist() == list(range(256, 2049, 256))
    # The learning rate had fallen to 0 at the old end.
    before, after = get_checkpoint_bytes(jaxpg.load(uninterrupted_run)), get_checkpoint_bytes(result)
    assert all(after[name] != before[name] for name in after if "/learner/params/" in name)


def test_resume_leaves_a_finished_run_unchanged(run_copy, uninterrupted_run, caplog):
    assert run_train("--resume", run_copy) == 0
    assert_same_run(uninterrupted_run, run_copy)
    assert "stretched" not in caplog.text


def test_fit_keeps_only_the_latest_checkpoints(uninterrupted_run):
    numbers = sorted(int(path.name) for path in (uninterrupted_run / "checkpoints").iterdir())
    assert numbers[0] > 1
    assert numbers == list(range(numbers[0], numbers[0] + 3))


def test_resume_is_exact_after_sigkill(tmp_path):
    outcome = kill_and_resume(tmp_path, make_flags(**SWEEP, steps=100_000, log_every=1000), kills=4)
    assert outcome._asdict() == {
        "kills": 4,
        "kills_during_a_save": 2,
        "same_state": True,
        "same_metrics": True,
        "same_scores": True,
    }
