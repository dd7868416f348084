import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from jaxpg import export

TORCH_ONLY_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["jaxpg", "torch_ref", "jax", "flax"]))
import numpy, torch
policy = torch.export.load("policy.pt2").module()
numpy.save("actions.npy", policy(torch.from_numpy(numpy.load("observations.npy"))).numpy())
"""
OBSERVATIONS = np.random.default_rng(0).normal(size=(1000, 4)).astype(np.float32)


def test_torch_export_runs_without_jaxpg(sweep, run_main):
    np.save("observations.npy", OBSERVATIONS)
    assert "observation: float32 [batch, 4]" in run_main(export, sweep.path, "--run", 1)
    run_main(export, sweep.path)  # replaces the earlier export
    subprocess.run([sys.executable, "-c", TORCH_ONLY_SCRIPT], check=True, timeout=300)
    np.testing.assert_array_equal(np.load("actions.npy"), sweep.result.policy().act(OBSERVATIONS))


def test_onnx_export_holds_selected_run_and_checkpoint(sweep, copy_sweep, run_main, get_error):
    run_main(export, copy_sweep(zero_best_weights=True), "--run", 2, "--checkpoint", "last", "--out", "policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": OBSERVATIONS})
    np.testing.assert_array_equal(actions, sweep.result.policy(2, checkpoint="last").act(OBSERVATIONS))
    assert "from 0 to 3" in get_error(export, sweep.path, "--run", 9, "--out", "policy.onnx")


@pytest.mark.parametrize(("file_format", "package"), [("torch", "torch"), ("onnx", "onnxscript")])
def test_export_names_missing_extra(sweep, get_error, monkeypatch, file_format, package):
    monkeypatch.setitem(sys.modules, package, None)
    message = get_error(export, sweep.path, "--format", file_format)
    assert package in message
    assert f"[{file_format}]" in message


def test_export_rejects_recommender(format_1_runs, get_error):
    assert "jaxpg.recommend" in get_error(export, format_1_runs / "recommender")
