"""Seconds from the start of a process to a policy that solves its task, with a cold and a warm compile cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from benchmarks.contenders.solving import RETURN_THRESHOLDS
from benchmarks.harness import MedianRange

CACHE_STATES = ("cold", "warm")


class Launch(NamedTuple):
    """The result of one process."""

    seconds: float
    solved: bool
    first_row_seconds: float
    """From the end of the imports to the first row of metrics; 0 for libraries other than jaxpg."""


class EnvSummary(NamedTuple):
    """The launches on one environment. Keys are a library and, if it compiles, a cache state."""

    seconds: dict[str, MedianRange]
    unsolved: dict[str, int]
    ratios: dict[str, MedianRange]
    """Each peer's seconds divided by jaxpg's."""
    warm_wait: MedianRange
    """jaxpg's `first_row_seconds` with a warm cache."""


def launch_solver(library: str, env: str, seed: int, cache_directory: str) -> Launch:
    command = [sys.executable, "-m", "benchmarks.contenders.solving", library, env, str(seed)]
    start_time = time.time()
    output = subprocess.check_output(command, env=os.environ | {"JAXPG_CACHE_DIR": cache_directory}, text=True)
    record = json.loads(output.splitlines()[-1])
    return Launch(record["finished_at"] - start_time, record["solved"], record.get("first_row_seconds", 0.0))


def measure_env(env: str, seed_count: int) -> EnvSummary:
    """Launch each library for each seed. A launch that never solves the task counts with its whole training time."""
    launches: dict[str, list[Launch]] = defaultdict(list)
    for seed in range(seed_count):
        for library in ("jaxpg", "rejax", "sb3"):
            with tempfile.TemporaryDirectory() as cache_directory:
                for name in [library] if library == "sb3" else [f"{library} {state}" for state in CACHE_STATES]:
                    launches[name].append(launch_solver(library, env, seed, cache_directory))
    ratios = {}
    for peer in ("rejax", "sb3"):
        for state in CACHE_STATES:
            pairs = zip(launches[f"jaxpg {state}"], launches.get(f"{peer} {state}") or launches[peer], strict=True)
            speedups = [peer_launch.seconds / jaxpg_launch.seconds for jaxpg_launch, peer_launch in pairs]
            ratios[f"{peer} {state}"] = MedianRange.from_values(speedups)
    return EnvSummary(
        seconds={name: MedianRange.from_values([x.seconds for x in group]) for name, group in launches.items()},
        unsolved={name: sum(not launch.solved for launch in group) for name, group in launches.items()},
        ratios=ratios,
        warm_wait=MedianRange.from_values([launch.first_row_seconds for launch in launches["jaxpg warm"]]),
    )


def _format_cell(summary: EnvSummary, name: str) -> str:
    unsolved_count = summary.unsolved[name]
    return str(summary.seconds[name]) + (f", {unsolved_count} unsolved" if unsolved_count else "")


def measure_all(seed_count: int, output_directory: Path) -> None:
    """Print the results, and write time_to_solve.json."""
    summaries = {env: measure_env(env, seed_count) for env in RETURN_THRESHOLDS}
    names = list(next(iter(summaries.values())).seconds)
    rows = [(env, *(_format_cell(summary, name) for name in names)) for env, summary in summaries.items()]
    harness.print_table(("seconds: median (range)", *names), rows)
    results = {env: summary._asdict() for env, summary in summaries.items()}
    harness.save_results(output_directory, "time_to_solve", results)


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    measure_all(arguments.repeats, arguments.out)


if __name__ == "__main__":
    main()
