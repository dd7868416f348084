"""The commands that read a run directory."""

import io

import numpy as np
import torch
import torch._dynamo  # Its import of Triton crashes once Mesa, which renders the GIFs, has loaded another LLVM.
from PIL import Image

import jaxpg.evaluate
import jaxpg.export
import jaxpg.report


def run_commands(run_directory, *flags):
    """Evaluate with a GIF, report and export. Return the exported policy."""
    gif_path, export_path = run_directory.parent / "episode.gif", run_directory.parent / "policy.pt2"
    assert jaxpg.evaluate.main([str(run_directory), "--episodes", "4", "--gif", str(gif_path), *flags]) == 0
    with Image.open(gif_path) as image:
        assert image.n_frames > 1 and np.asarray(image.convert("L")).std() > 0
    assert jaxpg.report.main([str(run_directory), "--out", str(run_directory.parent / "report.html")]) == 0
    assert jaxpg.export.main([str(run_directory), "--out", str(export_path)]) == 0
    return torch.export.load(io.BytesIO(export_path.read_bytes())).module()
