"""Check jaxpg on a GPU, then time it beside rejax. Without a GPU it does nothing."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import harness, throughput, workloads

CHECK_TIMEOUT_SECONDS = 240
# For each check: the packages that it needs, and the arguments of `jaxpg.train`.
TRAINING_CHECKS = {
    "mlp": ((), "--env Pendulum-v1"),
    "cnn": ((), "--env Breakout-MinAtar --network cnn"),
    "gru": ((), "--network gru --seeds 2"),
    "uaas": ((), "--algo uaas --deterministic"),
    "gymnasium": ((), "--env gymnasium:CartPole-v1 --eval-episodes 8"),
    "recommender": (("polars",), "--algo topk"),
}


def run_commands(commands: Sequence[str]) -> str:
    """Run Python modules one after another, and return "passed" or the end of the first failure's output."""
    start_time = time.perf_counter()
    for command in commands:
        remaining_seconds = CHECK_TIMEOUT_SECONDS - (time.perf_counter() - start_time)
        arguments = [sys.executable, "-m", *command.split()]
        try:
            process = subprocess.run(arguments, capture_output=True, text=True, timeout=remaining_seconds)
        except subprocess.TimeoutExpired:
            return f"FAILED: timeout in {command}"
        if process.returncode:
            return f"FAILED: {command}\n{(process.stdout + process.stderr)[-3000:]}"
    last_line = process.stdout.strip().rpartition("\n")[2] if command.startswith("pytest") else ""
    return f"passed in {time.perf_counter() - start_time:.0f} s. {last_line}"


def check_training(name: str, output_directory: Path) -> str:
    packages, arguments = TRAINING_CHECKS[name]
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        return f"skipped: {', '.join(missing)} is not installed"
    run_directory = output_directory / name
    commands = [
        f"jaxpg.train {arguments} --steps 16384 --out {run_directory}",
        f"jaxpg.train --resume {run_directory} --steps 32768",
        f"jaxpg.evaluate {run_directory}" + " --episodes 8" * (name != "recommender"),
        f"jaxpg.recommend {run_directory} --all --out {run_directory}.csv"
        if name == "recommender"
        else f"jaxpg.export {run_directory} --out {run_directory}.pt2",
    ]
    return run_commands(commands)


def run_checks() -> bool:
    """Run the parity suite and every training check at the same time. Returns whether none failed."""
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}
    worker_count = max((os.cpu_count() or 1) - len(TRAINING_CHECKS), 1)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(TRAINING_CHECKS) + 1) as pool:
        jobs = {"parity": pool.submit(run_commands, [f"pytest tests/parity -q --tb=line -n {worker_count}"])}
        jobs |= {name: pool.submit(check_training, name, Path(directory)) for name in TRAINING_CHECKS}
        for name, job in jobs.items():
            print(f"{name}: {job.result()}", flush=True)
    return not any(job.result().startswith("FAILED") for job in jobs.values())


def measure_throughput(repeat_count: int, output_directory: Path) -> None:
    selected = workloads.get_headline_workloads(on_accelerator=True)
    adapters = {"jaxpg": "with_jaxpg", "rejax": "with_rejax"}
    contenders = {(name, x): (adapters[x], workload) for name, workload in selected.items() for x in adapters}
    samples = harness.sample_in_turn(contenders, repeat_count, warms_up_together=True)
    results = {name: throughput.summarize_samples({x: samples[name, x] for x in adapters}) for name in selected}
    throughput.publish_results(results, output_directory)


def main() -> int:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=("checks", "throughput"), default=("checks", "throughput"))
    arguments = parser.parse_args()
    if (hardware := harness.describe_hardware())["device"] == "cpu":
        print("Skipped: JAX has no GPU here. Install the cuda extra on a machine with one.")
        return 0
    print(hardware, flush=True)
    has_passed = "checks" not in arguments.parts or run_checks()
    if "throughput" in arguments.parts:
        measure_throughput(arguments.repeats, arguments.out)
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
