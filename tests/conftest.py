import gc
import os
import shutil
from pathlib import Path

import jax
import pytest

import jaxpg
from tests.helpers import make_small_config
from tests.support import SWEEP

# Tests share compiled programs with each other and with the commands that they start, but not with the user.
os.environ.setdefault("JAXPG_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "compiled"))
# Most tests spend their time compiling, which these two settings make several times as fast. To test the programs
# that users get, set JAX_DISABLE_MOST_OPTIMIZATIONS=0 and XLA_FLAGS="".
QUICK_COMPILE = "JAX_DISABLE_MOST_OPTIMIZATIONS"
jax.config.update("jax_disable_most_optimizations", os.environ.setdefault(QUICK_COMPILE, "1") == "1")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true")
# Tracing allocates many small objects, and lowering records a traceback for each operation.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 1)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's idle threads would spin beside the other test processes
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimized(monkeypatch):
    """LLVM optimizes the programs of this process, and commands compile exactly as for users."""
    previous_value = jax.config.values["jax_disable_most_optimizations"]
    jax.devices()  # XLA reads its flags once, and must do so before they are removed
    monkeypatch.setenv(QUICK_COMPILE, "0")
    monkeypatch.setenv("XLA_FLAGS", "")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous_value)


@pytest.fixture(scope="session")
def uninterrupted_run(tmp_path_factory):
    """The run directory of a finished sweep with several checkpoints. Tests only read it."""
    run_directory = tmp_path_factory.mktemp("uninterrupted") / "run"
    jaxpg.fit(make_small_config(**SWEEP, out=run_directory, checkpoint_seconds=0))
    return run_directory


@pytest.fixture
def run_copy(uninterrupted_run, tmp_path):
    return shutil.copytree(uninterrupted_run, tmp_path / "copy")


def pytest_addoption(parser):
    parser.addoption("--golden-dir", metavar="DIR", help="recordings of the originals (default: tests/parity/golden)")
