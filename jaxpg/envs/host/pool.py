"""Simulators divided among worker processes, and the choice of how many to use."""

import itertools
import logging
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from multiprocessing import Pipe

import numpy as np

from jaxpg.envs.host.copying import list_layers
from jaxpg.envs.host.factories import get_entry_point, pickle_factory
from jaxpg.envs.host.simulators import Factory, InvalidResultError, Method, SimulatorGroup
from jaxpg.envs.host.snapshots import take_code_snapshot
from jaxpg.envs.host.worker import (
    CLOSE,
    FAILED,
    METHODS,
    SPIN_SECONDS,
    SUCCEEDED,
    Channel,
    Failure,
    WorkerSetup,
    map_records,
)
from jaxpg.errors import UserError, summarize_exception

# By default only these run in workers. Other code may depend on state in this process, such as a class-level counter.
AUTOMATIC_PACKAGES = ("gymnasium.envs.mujoco.", "gymnasium.envs.box2d.")
# By default a process is added only if each one has this much work in a step of the batch.
MIN_SECONDS_PER_PROCESS = 100e-6
# Below this, the work is mostly the fixed cost of a step of the batch, which every process pays.
MIN_STEP_SECONDS = 30e-6
TIMED_STEP_COUNT = 32
MIN_STARTUP_TIMEOUT = 300.0
CLOSE_TIMEOUT = 5.0
# Set in a worker. Otherwise a module that trains when it is imported would start workers recursively.
WORKER_VARIABLE = "JAXPG_WORKER"
# A new interpreter: forking a multithreaded process is unsafe, and `multiprocessing` would run the user's script.
WORKER_CODE = "import sys; from jaxpg.envs.host.worker import run_worker; run_worker(*map(int, sys.argv[1:]))"

logger = logging.getLogger("jaxpg")


class WorkerError(RuntimeError):
    """A worker process raised an exception, hung or died."""


class Worker:
    """The parent's handle on one worker process, which has its own process group."""

    def __init__(self, index: int, rows: range, memory_descriptor: int) -> None:
        connection, worker_connection = Pipe()
        worker_end, self._parent_end = Pipe(duplex=False)
        with worker_connection, worker_end:
            descriptors = (worker_connection.fileno(), memory_descriptor, worker_end.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", WORKER_CODE, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), WORKER_VARIABLE: "1"},
                process_group=0,  # Ctrl-C reaches only the parent, which first saves a checkpoint.
            )
        self.channel, self.rows = Channel(connection), rows
        self.name = f"worker {index} (pid {self._process.pid}, environments {rows[0]} to {rows[-1]})"

    def wait_for_reply(self, action: str, spin_seconds: float, timeout: float) -> None:
        """Return once the worker has finished `action`. Otherwise raise an error that names the worker."""
        reply = self.channel.receive_byte(spin_seconds, timeout)
        if reply == SUCCEEDED:
            return
        if reply == FAILED:
            raise self._make_error(action, self.channel.connection.recv())
        has_hung = reply is None and self._process.poll() is None
        status = self.stop(0 if has_hung else 1)
        if has_hung:
            raise WorkerError(
                f"Environment {self.name} hung: {action} did not return within {timeout:g} seconds. If it needs"
                " longer, raise --worker-timeout."
            )
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        raise WorkerError(f"Environment {self.name} died in {action} with {cause}.")

    def stop(self, timeout: float) -> int:
        """Wait up to `timeout` seconds for the worker to exit, kill its process group, and return its exit status."""
        if not self._parent_end.closed:
            try:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(timeout)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._parent_end.close()
        return self._process.wait()

    def _make_error(self, action: str, failure: Failure) -> Exception:
        try:
            original = pickle.loads(failure.pickled_error)
        except Exception:
            original = None
        if isinstance(original, InvalidResultError):
            original.add_note(f"(In {self.name}.)")
            return original
        if isinstance(original, UserError):
            return UserError(f"{original} (In {self.name}.)")
        error = WorkerError(f"Environment {self.name} failed in {action} with {failure.summary}\n\n{failure.traceback}")
        error.__cause__ = original
        return error


class WorkerPool:
    """`Simulators` in up to `worker_count` processes, each of which steps a contiguous range of them.

    Args:
        group: Defines the simulators, and steps those that stay in this process.
        worker_count: With a number, workers step every simulator, so that this process outlives a crash or a hang.
            With None, the count follows from the cost of a step, and this process steps one range too.
        timeout: The seconds after which a worker's call counts as hung.
        action_type: The dtype and shape of an element of the action space.
    """

    def __init__(self, group: SimulatorGroup, worker_count: int | None, timeout: float, action_type: np.dtype) -> None:
        self.group, self.worker_count, self.timeout = group, worker_count, timeout
        self.workers: list[Worker] = []
        results_shape = (group.layout.count_columns("step_and_reset"),)
        fields = [("seed", np.uint32), ("action", action_type), ("results", group.layout.dtype, results_shape)]
        self._record_type = np.dtype(fields, align=True)
        self._records = np.zeros(0, self._record_type)
        self._count = self._local_count = 0
        self._step_seconds: float | None = None

    def reset(self, seeds: np.ndarray) -> np.ndarray:
        """See `SimulatorGroup.reset`. The first call starts the workers."""
        if len(seeds) != self._count:
            self.close()
            self._start_workers_if_possible(len(seeds))
            self._count = len(seeds)
        return self._call_method("reset", "seed", seeds)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """See `SimulatorGroup.step`."""
        return self._call_method("step", "action", actions)

    def step_and_reset(self, actions: np.ndarray) -> np.ndarray:
        """See `SimulatorGroup.step_and_reset`."""
        return self._call_method("step_and_reset", "action", actions)

    def close(self) -> None:
        """Close every simulator, and end the workers."""
        workers, self.workers, self._count = self.workers, [], 0
        deadline = time.monotonic() + CLOSE_TIMEOUT

        def stop_worker(worker: Worker) -> None:
            with worker.channel.connection:
                worker.stop(max(deadline - time.monotonic(), 0))

        with ExitStack() as stack:
            for worker in workers:
                stack.callback(stop_worker, worker)
                worker.channel.send_byte(CLOSE)
            self.group.close()

    def _call_method(self, method: Method, field_name: str, argument: np.ndarray) -> np.ndarray:
        if not (workers := self.workers):
            return getattr(self.group, method)(argument)
        self._records[field_name] = argument
        results = self._records["results"][:, : self.group.layout.count_columns(method)]
        command, local_count = bytes([METHODS.index(method)]), self._local_count
        try:
            for worker in workers:
                worker.channel.send_byte(command)
            if local_count:
                results[:local_count] = getattr(self.group, method)(argument[:local_count])
            for worker in workers:
                # Without a range of its own, this process leaves its core to the workers.
                worker.wait_for_reply(method.removesuffix("_and_reset"), SPIN_SECONDS * bool(local_count), self.timeout)
        except BaseException:
            self.close()  # The other workers' replies are unread.
            raise
        return results.copy()

    def _start_workers_if_possible(self, count: int) -> None:
        is_automatic = self.worker_count is None
        process_count = self._choose_process_count(count) if is_automatic else min(self.worker_count or 0, count)
        if process_count < (2 if is_automatic else 1):
            return
        boundaries = [count * index // process_count for index in range(process_count + 1)]
        ranges = list(itertools.starmap(range, itertools.pairwise(boundaries)))
        self._local_count = len(ranges.pop(0)) if is_automatic else 0
        try:
            self._start_workers(count, ranges)
        except _TransferError as error:
            self.close()
            self.worker_count = 0
            log = logger.info if is_automatic else logger.warning
            log("The environment is stepped in this process, because it cannot be sent to a worker: %s", error)
        except BaseException:
            self.close()
            raise

    def _choose_process_count(self, count: int) -> int:
        max_count = min(os.process_cpu_count() or 1, count)
        if max_count < 2 or not get_entry_point(self.group.factory).startswith(AUTOMATIC_PACKAGES):
            return 1
        if self._step_seconds is None:
            self._step_seconds = measure_step_seconds(self.group.factory)
        if self._step_seconds < MIN_STEP_SECONDS:
            return 1
        return min(int(count * self._step_seconds / MIN_SECONDS_PER_PROCESS), max_count)

    def _start_workers(self, count: int, ranges: list[range]) -> None:
        if WORKER_VARIABLE in os.environ:
            raise UserError('A worker imported a module that trains. Put the call under `if __name__ == "__main__":`.')
        group, is_automatic = self.group, self.worker_count is None
        try:
            pickled_factory = pickle_factory(group.factory)
            self._spawn_workers(count, ranges)
        except Exception as error:
            raise _TransferError(summarize_exception(error)) from error
        for worker in self.workers:
            setup = WorkerSetup(
                pickled_factory, group.layout, group.time_limit, self._record_type, worker.rows, is_automatic
            )
            with suppress(ConnectionError):
                worker.channel.connection.send(setup)
        group.build_simulators(self._local_count)
        for worker in self.workers:
            try:
                worker.wait_for_reply("start-up", 0, max(self.timeout, MIN_STARTUP_TIMEOUT))
            except (WorkerError, UserError) as error:
                raise _TransferError(str(error).partition("\n")[0]) from error
            snapshot = worker.channel.connection.recv()
            if is_automatic and snapshot != take_code_snapshot(group.simulators[0]):
                raise _TransferError("this process has modified its classes or modules")

    def _spawn_workers(self, count: int, ranges: list[range]) -> None:
        # The file has no name, so it is freed even after SIGKILL.
        with tempfile.TemporaryFile() as file:
            file.truncate(count * self._record_type.itemsize)
            self._records = map_records(file.fileno(), self._record_type)
            for index, rows in enumerate(ranges):
                self.workers.append(Worker(index, rows, file.fileno()))


class _TransferError(Exception):
    """A worker cannot build the same simulators as this process."""


def measure_step_seconds(factory: Factory) -> float:
    """Return the median duration of a step, or 0 if the simulator includes code other than Gymnasium's own."""
    with closing(factory()) as env:
        if not all(type(layer).__module__.startswith("gymnasium.") for layer in list_layers(env)):
            return 0.0
        env.action_space.seed(0)
        durations, is_done = [], True
        for _ in range(TIMED_STEP_COUNT):
            if is_done:
                env.reset(seed=0)
            action, start_time = env.action_space.sample(), time.perf_counter()
            is_done = any(env.step(action)[2:4])
            durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
