import os
import subprocess
import sys

import pytest

import jaxpg.__main__
from jaxpg import evaluate, export, report
from jaxpg.cli.commands import make_command
from jaxpg.imports import import_reference

LAZY_IMPORTS_SCRIPT = """
import contextlib, sys
from jaxpg.__main__ import main
for command in ("train", "evaluate", "export", "report"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"numpy", "pydantic"} & set(sys.modules)
for command in ("evaluate", "export", "report"):
    assert [main([command, *arguments]) for arguments in ([], ["--unknown"], ["missing"])] == [2, 2, 2]
for flags in ("--algo pop", "--sedes 2", "--lr -1", "--seeds 70000", "--resume missing", "--config missing.toml"):
    assert main(["train", *flags.split()]) == 2
assert not {"jax", "torch", "matplotlib"} & set(sys.modules)
"""
PRINTING_SCRIPT = """
import sys
from jaxpg.cli.commands import make_command
sys.exit(make_command(lambda arguments: print("row", flush=True))())
"""


def test_help_and_argument_errors_skip_slow_imports(tmp_path):
    command = [sys.executable, "-c", LAZY_IMPORTS_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("usage:") == 4
    assert "--checkpoint-seconds" in process.stdout


def test_main_dispatches_subcommands(get_error):
    assert "Did you mean 'train'?" in get_error(jaxpg.__main__, "trian")
    assert "--gamma" in get_error(jaxpg.__main__, "train", "--gamma", 2)


def test_command_exits_silently_when_stdout_closes():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as stdout:
        command = [sys.executable, "-c", PRINTING_SCRIPT]
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, timeout=120)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.parametrize("error", [BrokenPipeError("simulator"), ValueError("simulator")])
def test_command_propagates_user_exception(error):
    def run(arguments):
        raise error

    with pytest.raises(type(error)) as raised:
        make_command(run)([])
    assert raised.value is error


def test_command_lets_user_module_import_siblings(write_module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_module("sibling_module", "status = 7")
    write_module("user_module", "def get_status():\n    import sibling_module\n    return sibling_module.status")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    expected_path = list(sys.path)
    assert make_command(lambda arguments: import_reference("user_module:get_status")())([]) == 7
    assert sys.path == expected_path


@pytest.mark.parametrize(("command", "flag"), [(export, "--out"), (report, "--out"), (evaluate, "--gif")])
def test_command_rejects_invalid_output_file(sweep, get_error, command, flag, tmp_path):
    (tmp_path / "notes").write_text("user content")
    assert f"another {flag}" in get_error(command, sweep.path, flag, "notes")
    assert "file" in get_error(command, sweep.path, flag, ".")
    assert "ends in .pdf" in get_error(command, sweep.path, flag, "figure.pdf")
    assert "local path" in get_error(command, sweep.path, flag, "gs://bucket/output")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "user content"}
