"""jaxpg on a Gymnasium environment, with the default number of workers and with none."""

from collections.abc import Callable

from benchmarks.contenders.with_jaxpg import make_config, take_sample
from benchmarks.harness import Sample
from benchmarks.workloads import Workload


def prepare(workload: Workload, num_workers: int | None = None) -> Callable[[], Sample]:
    """The final evaluation is not timed, so it gets a single episode."""
    return lambda: take_sample(make_config(workload), eval_every=0, eval_episodes=1, num_workers=num_workers)


def prepare_in_process(workload: Workload) -> Callable[[], Sample]:
    return prepare(workload, num_workers=0)
