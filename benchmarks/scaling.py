"""Throughput and peak memory by the number of runs, environments, devices and steps; and the cost of the output."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import MedianRange, Sample
from benchmarks.workloads import Workload, get_headline_workloads

REPORT_RUN_COUNT = 2048

type Curves = dict[str, dict[int, Sample]]
"""For each quantity that is varied, the sample at each of its values."""


def _sample_in_worker(workload: Workload, device_count: int) -> Sample:
    from benchmarks.contenders.with_jaxpg import make_config, take_sample

    return take_sample(make_config(workload), devices=device_count)._replace(peak_mib=harness.get_peak_mib())


def _sample_in_new_process(workload: Workload, device_count: int = 0) -> Sample:
    with harness.start_worker() as worker:
        return worker.submit(_sample_in_worker, workload, device_count).result()


def measure_curves() -> Curves:
    """Measure each point in a new process. The peak memory is the host's, also on an accelerator."""
    device_counts = range(1, min(int(str(harness.describe_hardware()["devices"])), 8) + 1)
    # With the cache, the compiler's memory would count only for the points that miss it.
    with harness.disable_compile_cache():
        return {
            "runs": {
                count: _sample_in_new_process(Workload(steps=max(2**20 // count, 2**13), runs=count))
                for count in (1, 16, 256, 1024)
            },
            "environments": {
                count: _sample_in_new_process(Workload(steps=2**21, num_envs=count)) for count in (4, 64, 1024, 4096)
            },
            "devices": {
                count: _sample_in_new_process(Workload(steps=2**15, runs=64), count) for count in device_counts
            },
            "steps": {count: _sample_in_new_process(Workload(steps=count)) for count in (400_000, 4_000_000)},
        }


def measure_output_cost(repeat_count: int) -> dict[str, MedianRange]:
    """Return the percentage of throughput that the default logging and checkpoints take."""
    costs = {}
    for name in ("single", "population"):
        workload = get_headline_workloads(on_accelerator=False)[name]
        workload = workload._replace(steps=2 * workload.steps)
        contenders = {"on": ("with_jaxpg", workload), "off": ("with_jaxpg:prepare_without_output", workload)}
        samples = harness.sample_in_turn(contenders, repeat_count)
        pairs = zip(samples["on"], samples["off"], strict=True)
        costs[name] = MedianRange.from_values([100 * (1 - on.rate / off.rate) for on, off in pairs])
    return costs


def _run_module(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True)


def measure_report_seconds() -> float:
    """Time the report of 128 sweep points × 16 seeds, with 100 rows each. Small batches keep the training short."""
    sweep = ["lr=" + ",".join(f"{n}e-4" for n in range(1, 17)), "gamma=" + ",".join(f"0.9{n}" for n in range(1, 9))]
    size_flags = "--steps 3200 --log-every 32 --num-envs 2 --rollout-steps 16 --epochs 1 --hidden 8 --eval-episodes 2"
    flags = [*size_flags.split(), "--sweep", *sweep, "--seeds", str(REPORT_RUN_COUNT // 128)]
    with tempfile.TemporaryDirectory() as run_directory:
        _run_module("jaxpg.train", *flags, "--out", run_directory)
        start_time = time.perf_counter()
        _run_module("jaxpg.report", run_directory, "--out", f"{run_directory}/report.html")
        return time.perf_counter() - start_time


def _plot_curves(curves: Curves, output_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 4.4), layout="constrained")
    grid = figure.subplots(2, len(curves), sharex="col", sharey="row")
    for (rate_axes, memory_axes), (quantity, samples) in zip(grid.T, curves.items(), strict=True):
        labels = [f"{count:,}" for count in samples]
        rate_axes.plot(labels, [sample.rate / 1000 for sample in samples.values()], "o-")
        memory_axes.plot(labels, [sample.peak_mib for sample in samples.values()], "o-")
        memory_axes.set_xlabel(quantity)
    for axes, label in zip(grid[:, 0], ("thousand steps per second", "peak MiB"), strict=True):
        axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.savefig(output_path, dpi=90)


def measure_all(repeat_count: int, output_directory: Path) -> None:
    """Print the results, and write scaling.json and scaling.png."""
    curves = measure_curves()
    rows = [
        (quantity, f"{count:,}", f"{sample.rate:,.0f}", f"{sample.peak_mib:.0f}")
        for quantity, samples in curves.items()
        for count, sample in samples.items()
    ]
    harness.print_table(("varying", "count", "steps/s", "peak MiB"), rows)
    output_cost, report_seconds = measure_output_cost(repeat_count), measure_report_seconds()
    for name, cost in output_cost.items():
        print(f"Logging and checkpoints take {cost} percent of the throughput of {name}.")
    print(f"The report for {REPORT_RUN_COUNT:,} runs takes {report_seconds:.1f} s.")
    results = {"curves": curves, "output_cost": output_cost, "report": report_seconds}
    harness.save_results(output_directory, "scaling", results)
    _plot_curves(curves, output_directory / "scaling.png")


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    measure_all(arguments.repeats, arguments.out)


if __name__ == "__main__":
    main()
