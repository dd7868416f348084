"""Running contenders in turn, each in its own process, and recording the results."""

import argparse
import importlib
import json
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self
from unittest import mock

RESULTS_DIRECTORY = Path("benchmarks/results")


class Sample(NamedTuple):
    rate: float
    """Steps, rows or updates a second."""
    compile_seconds: float = 0.0
    score: float | None = None
    """The return that the work reached."""
    peak_mib: float = 0.0


class Contender(NamedTuple):
    adapter: str
    """A "module" or "module:function" in `benchmarks.contenders`. It takes the workload and returns a sampler."""
    workload: Hashable


class MedianRange(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}–{self.high:.2f})"


@cache
def _get_sampler(contender: Contender) -> Callable[[], Sample]:
    module, _, function = contender.adapter.partition(":")
    prepare = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function or "prepare")
    return prepare(contender.workload)


def take_sample(contender: Contender, cache_directory: str) -> Sample:
    """Run in the contender's own process. With an empty cache directory, the first sample includes compilation."""
    os.environ["JAXPG_CACHE_DIR"] = cache_directory
    return _get_sampler(contender)()._replace(peak_mib=get_peak_mib())


def get_peak_mib() -> float:
    status = Path("/proc/self/status")
    if status.exists() and "VmHWM:" in status.read_text():  # unlike getrusage, this excludes the parent's memory
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS_DIRECTORY, help="the directory for JSON and plots")
    return parser


@contextmanager
def disable_compile_cache() -> Iterator[None]:
    with mock.patch.dict(os.environ, JAXPG_CACHE_DIR=""):
        yield


def start_worker() -> ProcessPoolExecutor:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # contenders share a GPU
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def sample_in_turn[Name](
    contenders: Mapping[Name, tuple[str, Hashable]], repeat_count: int, warms_up_together: bool = False
) -> dict[Name, list[Sample]]:
    """Take `repeat_count` samples of each contender, alternating, with only one working at a time.

    With `warms_up_together`, all first compile and run once at the same time, and only that compile time is kept.
    """
    samples: dict[Name, list[Sample]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        cache_directory = stack.enter_context(tempfile.TemporaryDirectory())
        workers = {name: stack.enter_context(start_worker()) for name in contenders}

        def submit_sample(name: Name) -> Future[Sample]:
            return workers[name].submit(take_sample, Contender(*contenders[name]), cache_directory)

        jobs = {name: submit_sample(name) for name in contenders if warms_up_together}
        compile_seconds = {name: job.result().compile_seconds for name, job in jobs.items()}
        for _ in range(repeat_count):
            for name in contenders:
                sample = submit_sample(name).result()
                samples[name].append(sample._replace(compile_seconds=compile_seconds.get(name, sample.compile_seconds)))
    return samples


def measure_call_rate(call: Callable[[], object], seconds: float = 0.5) -> Sample:
    call()
    start_time, call_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < seconds:
        call()
        call_count += 1
    return Sample(call_count / (time.perf_counter() - start_time))


def compute_ratio(samples: Sequence[Sample], peer_samples: Sequence[Sample]) -> MedianRange:
    """Return the ratios of the rates of samples that were taken one after the other."""
    return MedianRange.from_values([a.rate / b.rate for a, b in zip(samples, peer_samples, strict=True)])


def _describe_devices() -> dict[str, object]:
    from jaxpg.parallel.devices import configure_devices, get_devices

    configure_devices()
    return {"device": get_devices()[0].device_kind, "devices": len(get_devices())}


@cache
def describe_hardware() -> dict[str, object]:
    with start_worker() as worker:
        devices = worker.submit(_describe_devices).result()
    cpuinfo = Path("/proc/cpuinfo")
    cpu = cpuinfo.read_text().partition("model name")[2].partition("\n")[0].strip(":\t ") if cpuinfo.exists() else ""
    versions = {name: metadata.version(name) for name in ("jax", "gymnax", "gymnasium")}
    return devices | {"cpu": cpu or platform.processor(), "cores": os.cpu_count()} | versions


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print Markdown, as the docs hold it."""
    print_rows([header, ["---"] * len(header), *rows])


def print_rows(rows: Sequence[Sequence[object]]) -> None:
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def save_results(output_directory: Path, name: str, results: object) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    content = {"hardware": describe_hardware(), "results": results}
    (output_directory / f"{name}.json").write_text(json.dumps(content, indent=1))
