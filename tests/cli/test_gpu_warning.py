import shutil

import jax
import pytest

from jaxpg import train
from jaxpg.parallel import devices


@pytest.mark.parametrize(
    ("has_gpu", "backend", "expected"), [(True, "cpu", True), (True, "gpu", False), (False, "cpu", False)]
)
def test_unused_gpu_warning_needs_gpu_and_cpu_backend(has_gpu, backend, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "NVIDIA_FILES", [tmp_path if has_gpu else tmp_path / "missing"])
    monkeypatch.setattr(devices.shutil, "which", lambda name: None)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert ("Install the cuda extra" in (devices.get_unused_gpu_warning() or "")) == expected


def test_train_warns_about_unused_gpu(sweep, run_main, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "NVIDIA_FILES", [tmp_path])
    run_main(train, "--resume", shutil.copytree(sweep.path, "run"))
    assert "An NVIDIA GPU is present, but JAX cannot use it" in caplog.text
