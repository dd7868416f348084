"""Fixtures that run the commands in-process, and the one sweep that their tests share."""

import contextlib
import io
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import jaxpg
from jaxpg import train
from jaxpg.config.files import format_config
from jaxpg.config.presets import resolve_config
from jaxpg.storage.checkpoints import load_latest_checkpoint, save_checkpoint
from tests.helpers import make_small_config


class TrainedSweep(NamedTuple):
    result: jaxpg.Result
    path: Path
    stdout: str


@pytest.fixture(scope="session")
def small_config_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "small.toml"
    path.write_text(format_config(resolve_config(make_small_config())))
    return path


@pytest.fixture(scope="session")
def sweep(tmp_path_factory, small_config_path):
    """Two learning rates by two seeds, trained by the command into its default directory. Tests only read it."""
    working_directory = tmp_path_factory.mktemp("sweep")
    flags = "--sweep lr=1e-3,3e-3 --seeds 2 --gamma 0.98"
    with contextlib.chdir(working_directory), contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert train.main(["--config", str(small_config_path), *flags.split()]) == 0
    (path,) = (working_directory / "runs").iterdir()
    return TrainedSweep(jaxpg.load(path), path, stdout.getvalue())


@pytest.fixture
def copy_sweep(sweep, tmp_path):
    """Copies the sweep to `tmp_path / "run"` and edits its checkpoint, which is much faster than training again."""

    def copy_sweep(zero_best_weights=False, **stored_settings):
        path = shutil.copytree(sweep.path, tmp_path / "run")
        checkpoint, _ = load_latest_checkpoint(path)
        checkpoint.record["settings"] |= stored_settings
        if zero_best_weights:
            checkpoint.arrays.update({key: np.zeros_like(x) for key, x in checkpoint.arrays.items() if "/best/" in key})
        save_checkpoint(path, checkpoint, keep_count=2)
        return path

    return copy_sweep


@pytest.fixture(scope="session")
def format_1_runs():
    return Path(__file__).parents[1] / "stored_runs" / "format-1"


@pytest.fixture
def run_main(capsys, tmp_path, monkeypatch):
    """Calls a command in `tmp_path`, asserts that it succeeds, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_main(command, *arguments):
        status = command.main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run_main


@pytest.fixture
def get_error(capsys, tmp_path, monkeypatch):
    """Calls a command in `tmp_path`, asserts that it reports a usage error in one line, and returns that line."""
    monkeypatch.chdir(tmp_path)

    def get_error(command, *arguments):
        assert command.main(list(map(str, arguments))) == 2
        message = capsys.readouterr().err
        assert message.startswith("Error: ") and message.count("\n") == 1 and len(message) < 500, message
        return message

    return get_error


@pytest.fixture
def write_module(tmp_path):
    """Writes a module into `tmp_path`, and removes it from `sys.modules` after the test."""
    names = []

    def write_module(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(source)

    yield write_module
    for name in names:
        sys.modules.pop(name, None)
