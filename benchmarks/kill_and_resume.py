"""Kill a sweep at random points, resume it each time, and compare its final state with an uninterrupted sweep's.

Every second SIGKILL is sent while a checkpoint is being written. POSIX signals are required.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jaxpg
from jaxpg.storage.run_directory import CHECKPOINTS, METRICS

SWEEP_FLAGS = (
    "--sweep lr=1e-3,3e-3 --sweep hidden=8,16 --seeds 2 --steps 300k --num-envs 4 --rollout-steps 16 --epochs 2"
)
LAUNCH_TIMEOUT_SECONDS = 300


class KillResult(NamedTuple):
    """How many kills were delivered, and what the resumed run has in common with the uninterrupted one."""

    kills: int
    kills_during_a_save: int
    same_state: bool
    same_metrics: bool
    same_scores: bool


def kill_and_resume(root: Path, arguments: Sequence[str], kills: int, seed: int = 0) -> KillResult:
    """Train the same job twice, once with SIGKILLs and resumes, and compare the results bit for bit.

    Args:
        root: The directory in which both run directories are created.
        arguments: The flags of `jaxpg.train`, without `--out`.
        kills: The number of kills to attempt.
        seed: Determines where the kills occur.
    """
    reference_directory, run_directory, generator = root / "uninterrupted", root / "resumed", random.Random(seed)
    _train_to_completion([*arguments, "--out", str(reference_directory)])
    reference_metrics = (reference_directory / METRICS).read_bytes()
    # Kills are scheduled by the size of metrics.csv, not by time, so that they occur during training on any machine.
    metrics_sizes = sorted(generator.uniform(0, 0.6) * len(reference_metrics) for _ in range(kills))
    launch_arguments, kill_count, save_kill_count = [*arguments, "--out", str(run_directory)], 0, 0
    for index, metrics_size in enumerate(metrics_sizes):
        during_save = index % 2 == 1
        if _train_and_kill(launch_arguments, run_directory, metrics_size, during_save, generator):
            kill_count += 1
            save_kill_count += during_save
        launch_arguments = ["--resume", str(run_directory)]
    _train_to_completion(launch_arguments)
    expected, actual = jaxpg.load(reference_directory), jaxpg.load(run_directory)
    return KillResult(
        kills=kill_count,
        kills_during_a_save=save_kill_count,
        same_state=_get_checkpoint_bytes(actual) == _get_checkpoint_bytes(expected),
        same_metrics=(run_directory / METRICS).read_bytes() == reference_metrics,
        same_scores=actual.runs == expected.runs,
    )


def _get_checkpoint_bytes(result: jaxpg.Result) -> dict[str, bytes]:
    return {key: array.tobytes() for key, array in result.checkpoint.arrays.items()}


def _make_command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "jaxpg.train", *arguments]


def _train_to_completion(arguments: Sequence[str]) -> None:
    subprocess.run(_make_command(arguments), check=True, stdout=subprocess.DEVNULL, timeout=LAUNCH_TIMEOUT_SECONDS)


def _train_and_kill(
    arguments: Sequence[str], run_directory: Path, metrics_size: float, during_save: bool, generator: random.Random
) -> bool:
    """Train until metrics.csv exceeds `metrics_size` bytes, then send SIGKILL. Return False if training ended first."""
    metrics_path, partial_path = run_directory / METRICS, run_directory / CHECKPOINTS / "partial"
    deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
    command = _make_command([*arguments, "--checkpoint-seconds", "0" if during_save else "0.1"])
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:

        def wait_until(condition: Callable[[], bool]) -> None:
            while process.poll() is None and not condition():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Training in {run_directory} timed out after {LAUNCH_TIMEOUT_SECONDS} seconds.")
                time.sleep(0.002)

        def suspend_if_saving() -> bool:
            if not partial_path.exists():
                return False
            time.sleep(generator.uniform(0, 0.03))
            # A suspended process cannot complete the save between the check and the kill.
            os.kill(process.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if partial_path.exists():
                return True
            os.kill(process.pid, signal.SIGCONT)
            return False

        try:
            # Ignore the previous launch's files: metrics.csv must grow, and the partial checkpoint must be a new one.
            initial_size = metrics_path.stat().st_size if metrics_path.exists() else 0
            wait_until(lambda: metrics_path.exists() and metrics_path.stat().st_size > max(metrics_size, initial_size))
            if during_save:
                wait_until(lambda: not partial_path.exists())
                wait_until(suspend_if_saving)
        finally:
            process.kill()
    return process.returncode == -signal.SIGKILL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="determines where the kills occur")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        result = kill_and_resume(Path(root), SWEEP_FLAGS.split(), parsed.kills, parsed.seed)
    for name, value in result._asdict().items():
        print(f"{name.replace('_', ' ')}: {value}")
    return 0 if result == KillResult(parsed.kills, parsed.kills // 2, True, True, True) else 1


if __name__ == "__main__":
    sys.exit(main())
