"""PPO's steps a second at equal work, beside rejax, Stable-Baselines3 and torch_ref."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import harness, workloads
from benchmarks.harness import Sample
from benchmarks.workloads import Workload

PEERS = {"rejax": "with_rejax", "sb3": "with_sb3", "torch_ref": "with_torch_ref"}
WORKLOAD_NAMES = (*workloads.get_headline_workloads(False), *workloads.OTHER_SHAPES, *workloads.GYMNASIUM_WORKLOADS)
HOST_STEPS = 2**14


def get_workloads() -> dict[str, Workload]:
    return (
        workloads.get_headline_workloads(harness.describe_hardware()["device"] != "cpu")
        | workloads.OTHER_SHAPES
        | workloads.GYMNASIUM_WORKLOADS
    )


def measure_workload(workload: Workload, peers: Sequence[str], repeat_count: int) -> dict[str, list[Sample]]:
    contenders = {"jaxpg": ("with_jaxpg", workload)}
    for peer in peers:
        if workload.env.startswith("gymnasium:"):
            contenders |= {} if peer == "rejax" else {peer: (PEERS[peer], workload)}
        elif peer == "rejax":
            contenders[peer] = (PEERS[peer], workload)
        elif workload.num_envs <= 256:  # one update of thousands of host environments takes minutes
            contenders[peer] = (PEERS[peer], workload.limit_steps(HOST_STEPS))
    return harness.sample_in_turn(contenders, repeat_count)


def summarize_samples(samples: dict[str, list[Sample]]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "steps_per_second": statistics.median(x.rate for x in contender_samples),
            "samples": [x.rate for x in contender_samples],
            "jaxpg_ratio": harness.compute_ratio(samples["jaxpg"], contender_samples),
            "compile_seconds": contender_samples[0].compile_seconds,
            "peak_mib": contender_samples[0].peak_mib,
            "return": contender_samples[0].score,
        }
        for name, contender_samples in samples.items()
    }


def publish_results(results: dict[str, dict[str, dict[str, Any]]], output_directory: Path) -> None:
    header = ("workload", "library", "steps/s", "jaxpg's ratio (range)", "compile s", "peak MiB", "return")
    rows = [
        (
            workload,
            name,
            f"{x['steps_per_second']:,.0f}",
            "" if name == "jaxpg" else x["jaxpg_ratio"],
            f"{x['compile_seconds']:.1f}" if x["compile_seconds"] else "",
            f"{x['peak_mib']:.0f}",
            "" if x["return"] is None else f"{x['return']:.1f}",
        )
        for workload, contenders in results.items()
        for name, x in contenders.items()
    ]
    harness.print_table(header, rows)
    harness.save_results(output_directory, "throughput", results)
    _plot_results(results, output_directory / "throughput.png")


def _plot_results(results: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(results), 4)
    figure = Figure((3 * columns, 2.2 * -(-len(results) // columns)), layout="constrained")
    for index, (workload, contenders) in enumerate(results.items()):
        axes = figure.add_subplot(-(-len(results) // columns), columns, index + 1, title=workload)
        rates = [x["steps_per_second"] / 1000 for x in contenders.values()]
        bars = axes.barh(list(contenders), rates, color=["#1f6feb"] + ["#999999"] * (len(rates) - 1))
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.set(xlabel="thousand steps a second", xlim=(0, 1.25 * max(rates)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def measure_all(
    repeat_count: int,
    output_directory: Path,
    names: Sequence[str] = WORKLOAD_NAMES,
    peers: Sequence[str] = tuple(PEERS),
) -> None:
    results = {}
    for name in names:
        print(f"Measuring {name} ...", flush=True)
        # The host-stepped peers are far behind on these, and slow to measure.
        selected_peers = [peer for peer in peers if peer == "rejax" or name not in workloads.OTHER_SHAPES]
        results[name] = summarize_samples(measure_workload(get_workloads()[name], selected_peers, repeat_count))
    publish_results(results, output_directory)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOAD_NAMES, default=list(workloads.get_headline_workloads(False))
    )
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    arguments = parser.parse_args()
    measure_all(arguments.repeats, arguments.out, arguments.workloads, arguments.peers)


if __name__ == "__main__":
    main()
