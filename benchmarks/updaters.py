"""Each on-policy updater against torch_ref's on CartPole: the update alone, and the whole training loop.

`python -m benchmarks.recommender` does the same for RecNN's.
"""

import statistics
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import MedianRange
from benchmarks.workloads import Workload

ALGORITHMS = ("reinforce", "baseline", "uaas", "ppo")
GPU_POPULATION_SIZE = 2048
# What each of jaxpg's measurements is compared with. torch_ref trains a population one run at a time.
REFERENCE_NAMES = {"update": "torch_ref update", "loop": "torch_ref loop", "population": "torch_ref loop"}


def measure_updater(algo: str, published: bool, repeat_count: int) -> tuple[dict[str, float], dict[str, MedianRange]]:
    """Return each contender's median rate, and jaxpg's speedups by the keys of `REFERENCE_NAMES`."""
    if algo == "ppo" and not published:
        workload = Workload(steps=2**20)
        reference_workload = workload.limit_steps(2**15)
    else:  # the budgets are equal, because an episodic loop's speed depends on the length of the episodes
        step_count = 100_000 if published else 300_000
        workload = Workload(steps=step_count, num_envs=8, lr=1e-3, algo=algo, as_published=published)
        reference_workload = workload
    reference_adapter = "with_originals" if published else "with_torch_ref"
    contenders = {
        "jaxpg loop": ("with_jaxpg", workload),
        "torch_ref loop": (reference_adapter, reference_workload),
        "jaxpg update": ("with_jaxpg:prepare_update_alone", workload),
        "torch_ref update": (f"{reference_adapter}:prepare_update_alone", workload),
    }
    if harness.describe_hardware()["device"] != "cpu":
        contenders["jaxpg population"] = ("with_jaxpg", workload._replace(runs=GPU_POPULATION_SIZE, steps=2**16))
    samples = harness.sample_in_turn(contenders, repeat_count)
    rates = {name: statistics.median(sample.rate for sample in samples[name]) for name in contenders}
    speedups = {
        scope: harness.compute_ratio(samples[f"jaxpg {scope}"], samples[reference_name])
        for scope, reference_name in REFERENCE_NAMES.items()
        if f"jaxpg {scope}" in contenders
    }
    return rates, speedups


def measure_all(repeat_count: int, output_directory: Path) -> None:
    """Print the results, and write updaters.json."""
    results = {}
    harness.print_table(("updater", "updates/s", "torch_ref's", "ratio", "loop steps/s", "torch_ref's", "ratio"), [])
    for published in (False, True):
        for algo in ALGORITHMS:
            name = f"{algo}, as published" if published else algo
            rates, speedups = measure_updater(algo, published, repeat_count)
            results[name] = rates | speedups
            row: list[object] = [name]
            for scope in ("update", "loop"):
                row += [f"{rates[f'jaxpg {scope}']:,.0f}", f"{rates[f'torch_ref {scope}']:,.0f}", speedups[scope]]
            harness.print_rows([row])
    harness.save_results(output_directory, "updaters", results)


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    measure_all(arguments.repeats, arguments.out)


if __name__ == "__main__":
    main()
