import contextlib
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxpg
from jaxpg import train
from jaxpg.cli.terminal import print_training_summary
from jaxpg.config.files import read_config
from jaxpg.parallel.population import Population
from tests.helpers import make_small_config


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--env CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("--algo pop", "Did you mean 'ppo'?"),
        ("--num-env 3", "Did you mean '--num-envs'?"),
        ("--lr", "expected one argument"),
        ("--lr 0", "--lr must be greater than 0"),
        ("--lr nan", "--lr must be a number"),
        ("--gamma 1.5", "less than or equal to 1"),
        ("--hidden 0", "--hidden must be greater than or equal to 1"),
        ("--steps 1.5", "--steps must be an integer"),
        ("--steps -5", "--steps must be greater than or equal to 1"),
        ("--steps lots", "--steps must be an integer"),
        ("--steps 5 --episodes 5", "not both"),
        ("--num-envs 4 --rollout-steps 16 --minibatches 7", "Try --minibatches 8"),
        ("--num-envs 1M --rollout-steps 1M", "Lower --rollout-steps"),
        ("--seeds 65537", "the limit is 65,536"),
        ("--seeds 40000 --sweep lr=0.1,0.2", "80,000 runs are too many"),
        ("--sweep lr", "takes name=value"),
        ("--sweep lr=", "one or more different values"),
        ("--sweep lr=0.1,1e-1", "one or more different values"),
        ("--sweep lr=0.1,fast", "not 'fast'"),
        ("--sweep lr=0.1 --sweep lr=0.2", "must name lr only once"),
        ("--sweep gama=0.9,0.99", "Did you mean 'gamma'?"),
        ("--sweep gravty=5,10", "Did you mean 'gravity'?"),
        ("--sweep gravity=5,strong", "must be a number"),
        ("--sweep seed=1,2", "Use --seeds"),
        ("--sweep alpha=0.1,0.2", "no effect on --algo ppo"),
        ("--sweep minibatches=1,7", "--minibatches 7 does not divide"),
        ("--env-param gravty=5", "Did you mean 'gravity'?"),
        ("--config missing.toml", "Cannot read missing.toml"),
        ("--resume nowhere", "holds no run"),
        ("--out gs://bucket/run", "--out must be a local path"),
        ("--devices 64", "Leave it out"),
        ("--processes 2", "Multi-host training needs"),
        ("--processes 2 --coordinator 127.0.0.1", "must be HOST:PORT"),
        (f"--out new/{'x' * 300}", "File name too long"),
    ],
    ids=lambda text: text[:40],
)
def test_train_rejects_invalid_flags_before_compiling(arguments, phrase, get_error, tmp_path, monkeypatch):
    monkeypatch.setattr(Population, "__init__", lambda *_: pytest.fail("Compilation started."))
    assert phrase in get_error(train, *arguments.split())
    assert not list(tmp_path.iterdir())


def test_train_does_not_overwrite_run_directory(sweep, get_error, tmp_path):
    path = shutil.copytree(sweep.path, tmp_path / "run")
    expected = read_files(path)
    assert f"--resume {path}" in get_error(train, "--out", path)
    assert "is a file" in get_error(train, "--out", path / "metrics.csv")
    assert "Cannot write" in get_error(train, "--out", path / "metrics.csv" / "child")
    assert read_files(path) == expected


def test_fit_removes_only_its_own_files_after_compilation_error(tmp_path):
    def make_updater(model, settings):
        raise jaxpg.UserError("invalid updater")

    (tmp_path / "notes.txt").write_text("user content")
    for run_directory in (tmp_path, tmp_path / "new" / "run"):
        with pytest.raises(jaxpg.UserError, match="invalid updater"):
            jaxpg.fit(make_small_config(updater=make_updater, out=run_directory))
        assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_train_flag_overrides_config_file(sweep, small_config_path):
    stored, file_config = read_config(sweep.path / "config.toml"), read_config(small_config_path)
    assert stored.gamma == 0.98 != file_config.gamma
    assert (stored.epochs, stored.steps) == (file_config.epochs, file_config.steps) == (2, 1024)


def test_train_repeats_run_from_its_config(sweep, run_main, caplog):
    run_main(train, "--config", sweep.path / "config.toml", "--out", "repeated")
    repeated = jaxpg.load("repeated")
    assert repeated.runs == sweep.result.runs
    np.testing.assert_equal(repeated.checkpoint.arrays, sweep.result.checkpoint.arrays)
    for name in ("config.toml", "metrics.csv"):
        assert Path("repeated", name).read_bytes() == (sweep.path / name).read_bytes()
    assert "Note" not in caplog.text


def test_train_prints_plain_progress_and_ranking_to_pipe(sweep):
    assert "\x1b" not in sweep.stdout and "\r" not in sweep.stdout
    assert sweep.stdout.startswith("ppo on CartPole-v1: 4 runs of 1,024 steps. Device: ")
    assert re.search(r"^100%  return [\d.]+  [\d,]+ steps/s  0:00:00 left$", sweep.stdout, re.MULTILINE)
    means = np.reshape([run["best_eval_return"] for run in sweep.result.runs], (2, 2)).mean(1)
    printed_means = [float(line.split()[1]) for line in sweep.stdout.splitlines() if line.startswith("lr=")]
    assert printed_means == pytest.approx(sorted(means, reverse=True), rel=1e-3)
    assert sweep.stdout.endswith(f"Run directory: {Path('runs', sweep.path.name)}\n")


def test_training_summary_reports_cut_episodes(sweep, capsys):
    result = jaxpg.load(sweep.path)
    result.runs[2]["cut_episodes"] = 3
    print_training_summary(result)
    assert "cut 3 episode(s) that did not end, in run(s) 2." in capsys.readouterr().out


def test_training_summary_lists_single_run(format_1_runs, capsys):
    print_training_summary(jaxpg.load(format_1_runs / "uaas"))
    assert re.search(r"^0 +0 +[\d,]+ +ok( +[\d.]+){3}$", capsys.readouterr().out, re.MULTILINE)


def test_train_shows_progress_bar_and_saves_on_interrupt(small_config_path, tmp_path):
    controller, terminal = pty.openpty()
    flags = ["--config", small_config_path, "--steps", "1G", "--log-every", "4096", "--out", tmp_path]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TTY_")}
    environment |= {"TERM": "xterm", "COLUMNS": "200", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output, is_interrupted = b"", False
    command = [sys.executable, "-m", "jaxpg.train", *flags]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        try:
            with contextlib.suppress(OSError):  # on Linux, reading raises once the process has closed the terminal
                while select.select([controller], [], [], 300)[0] and (chunk := os.read(controller, 4096)):
                    output += chunk
                    if not is_interrupted and re.search(rb"return [\d.]+  [\d,]+ steps/s  .*\d left", output):
                        process.send_signal(signal.SIGINT)
                        is_interrupted = True
            status = process.wait(60)
        finally:
            process.kill()
            os.close(controller)
    text = output.decode()
    assert status == 130
    assert "━" in text and "Device: cpu" in text and "Traceback" not in text
    assert re.search(f"Stopped at {jaxpg.load(tmp_path).runs[0]['steps']:,} steps.*--resume", text)
