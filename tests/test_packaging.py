"""The installed package, and the Makefile's choice of interpreter."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from jaxpg.config.files import format_config
from jaxpg.config.presets import resolve_config
from tests.helpers import make_small_config
from tests.support import SWEEP

ROOT = Path(__file__).parents[1]

TRAINING_SCRIPT = """
import sys, jaxpg.train
assert jaxpg.train.main(["--config", "config.toml", "--out", "run"]) == 0
assert jaxpg.__file__.startswith(sys.argv[1])
assert "torch" not in sys.modules
import tensorboardX.writer, torch
assert tensorboardX.writer.numpy_compatible is torch.Tensor
"""


def make_virtual_environment(path, interpreter):
    command = ["make", f"VENV={path}", f"PYTHON={interpreter}", f"{path}/pyvenv.cfg"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_installed_package_trains_and_reports_without_torch(tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert not any("torch" in dependency for dependency in dependencies)
    source_path, site_path = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jaxpg", source_path / "jaxpg")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_path)
    pip_options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site_path]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, source_path], check=True)
    # With the JAX settings and the config of the other tests, the subprocess shares their compiled programs.
    environment = {"PYTHONPATH": str(site_path), "JAX_NUM_CPU_DEVICES": "2", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    run_options = {"cwd": tmp_path, "env": os.environ | environment, "check": True}

    # Training does not import PyTorch although it is installed, and leaves tensorboardX's support for it intact.
    (tmp_path / "config.toml").write_text(format_config(resolve_config(make_small_config(**SWEEP))))
    subprocess.run([sys.executable, "-c", TRAINING_SCRIPT, site_path], **run_options)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["runs"][0]["status"] == "ok"

    (site_path / "torch.py").write_text("raise ImportError('not installed')")
    subprocess.run(
        [sys.executable, site_path / "bin" / "jaxpg", "report", "run", "--out", "report.html"], **run_options
    )
    assert "CartPole-v1" in (tmp_path / "report.html").read_text()


def test_makefile_explains_missing_interpreter(tmp_path):
    result = make_virtual_environment(tmp_path / "venv", "false")
    assert result.returncode != 0
    assert f"uv python install {(ROOT / '.python-version').read_text().strip()}" in result.stderr


def test_makefile_rebuilds_only_virtual_environment_of_other_version(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(shutil.which("false"))  # fails the version check
    assert "is not a virtual environment" in make_virtual_environment(tmp_path, sys.executable).stderr
    (tmp_path / "pyvenv.cfg").touch()
    assert "Creating" in make_virtual_environment(tmp_path, f"false {sys.executable}").stdout
    assert (tmp_path / "bin" / "python").resolve() == Path(sys.executable).resolve()
    repeated = make_virtual_environment(tmp_path, sys.executable)
    assert repeated.returncode == 0 and "Creating" not in repeated.stdout
