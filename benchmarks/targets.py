"""Every speed target beside what was measured. Parts whose results are in --out already are not run again."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness, scaling, throughput, time_to_solve, updaters, workloads
from benchmarks.harness import MedianRange
from jaxpg.types import PyTree

TARGET_RATIOS_OVER_REJAX: dict[str, dict[str, float]] = {
    "cpu": {"single": 2, "population": 2, "wide": 2, "pixels": 2},
    "accelerator": {"single": 2, "population": 5, "wide": 2, "pixels": 2},
}
Row = tuple[str, str, str, str]


def check_ratio(measure: str, target: float, ratios: PyTree) -> Row:
    ratio_range = MedianRange(*ratios)
    return measure, f"{target}x", str(ratio_range), "met" if ratio_range.median >= target else "MISSED"


def check_limit(measure: str, target: float, unit: str, value: float) -> Row:
    return measure, f"under {target} {unit}", f"{value:.2f}", "met" if value < target else "MISSED"


def compare_with_targets(results: dict[str, PyTree]) -> Iterator[Row]:
    speeds = results["throughput"]
    for name, target in TARGET_RATIOS_OVER_REJAX[
        "cpu" if harness.describe_hardware()["device"] == "cpu" else "accelerator"
    ].items():
        yield check_ratio(f"{name}, over rejax", target, speeds[name]["rejax"]["jaxpg_ratio"])
    others = zip(*(speeds[name]["rejax"]["jaxpg_ratio"] for name in workloads.OTHER_SHAPES), strict=True)
    yield check_ratio("other shapes, over rejax (geometric mean)", 2, map(statistics.geometric_mean, others))
    for name in workloads.GYMNASIUM_WORKLOADS:
        yield check_ratio(f"{name}, over Stable-Baselines3", 2, speeds[name]["sb3"]["jaxpg_ratio"])
    for name, x in results["updaters"].items():
        part, target = ("population", 1000) if "population" in x else ("loop", 30)
        yield check_ratio(f"{name}: {part} over torch_ref's loop", target, x[part])
    for env, x in results["time_to_solve"].items():
        for name, ratio in x["ratios"].items():
            yield check_ratio(f"time to solve {env}, against {name}", 2, ratio)
        yield check_limit(f"{env}: from the imports' end to the first metrics, warm", 2, "s", x["warm_wait"][0])
    short, long = (sample[-1] for sample in results["scaling"]["curves"]["steps"].values())
    yield check_limit("growth of peak memory at ten times the steps", 5, "%", 100 * (long / short - 1))
    for name, cost in results["scaling"]["output_cost"].items():
        yield check_limit(f"{name}: cost of logging and checkpoints", 5, "%", cost[0])
    yield check_limit("report for 2,048 runs", 10, "s", results["scaling"]["report"])


def _read_stored_results(path: Path) -> PyTree:
    stored = json.loads(path.read_text()) if path.exists() else {}
    return stored["results"] if stored.get("hardware") == harness.describe_hardware() else None


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    parts: dict[str, PyTree] = {
        "throughput": throughput,
        "updaters": updaters,
        "time_to_solve": time_to_solve,
        "scaling": scaling,
    }
    results = {}
    for name, part in parts.items():
        path = arguments.out / f"{name}.json"
        stored = _read_stored_results(path)
        if stored is None or (part is throughput and not _is_complete(stored)):
            part.measure_all(arguments.repeats, arguments.out)
        else:
            print(f"Using {path}; delete it to measure again.")
        results[name] = _read_stored_results(path)
    print()
    harness.print_table(("measure", "target", "measured (range)", ""), list(compare_with_targets(results)))


def _is_complete(speeds: dict[str, PyTree]) -> bool:
    return all(
        ("sb3" if name in workloads.GYMNASIUM_WORKLOADS else "rejax") in speeds.get(name, ())
        for name in throughput.WORKLOAD_NAMES
    )


if __name__ == "__main__":
    main()
