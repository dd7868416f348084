"""The program of a worker process, and its protocol. This module imports no JAX.

The parent sends a `WorkerSetup`, and then one byte for each call: an index into `METHODS`, or `CLOSE`. Arguments and
results are in shared memory. The worker replies with the byte `SUCCEEDED`, or with `FAILED` and a `Failure`.
"""

import mmap
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from jaxpg.envs.host.simulators import Factory, Layout, Method, SimulatorGroup, TimeLimit
from jaxpg.envs.host.snapshots import take_code_snapshot
from jaxpg.errors import summarize_exception
from jaxpg.imports import search_working_directory

METHODS: tuple[Method, ...] = ("reset", "step", "step_and_reset")
CLOSE, SUCCEEDED, FAILED = b"c", b"s", b"f"
# Waking a sleeping process takes tens of microseconds, so a waiting one first polls for this long.
SPIN_SECONDS = 1e-3


class WorkerSetup(NamedTuple):
    """What a worker needs to build and step its simulators."""

    pickled_factory: bytes
    layout: Layout
    time_limit: TimeLimit
    record_type: np.dtype
    """One simulator's "seed", "action" and "results" in shared memory."""
    rows: range
    """The indices of the worker's simulators."""
    takes_snapshot: bool
    """The reply to the setup is the `take_code_snapshot` of a simulator, not None."""


class Failure(NamedTuple):
    """An exception in a worker."""

    summary: str
    traceback: str
    pickled_error: bytes
    """Empty if the exception cannot be pickled."""


class Channel:
    """One end of the socket between a parent and a worker. Its system calls also order the shared memory."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._poller = connection, select.poll()
        self._poller.register(connection, select.POLLIN)

    def send_byte(self, value: bytes) -> None:
        """Send one byte, unless the other process has exited, which `receive_byte` reports."""
        with suppress(ConnectionError):
            os.write(self.connection.fileno(), value)

    def receive_byte(self, spin_seconds: float, timeout: float | None = None) -> bytes | None:
        """Return one byte, no bytes if the other process has exited, or None after `timeout` seconds."""
        spin_end = time.perf_counter() + spin_seconds
        while not self._poller.poll(0):
            if time.perf_counter() < spin_end:
                os.sched_yield()
            elif not self._poller.poll(None if timeout is None else 1000 * timeout):
                return None
        try:
            return os.read(self.connection.fileno(), 1)
        except ConnectionError:
            return b""


def map_records(descriptor: int, record_type: np.dtype) -> np.ndarray:
    """Return the shared memory behind the file `descriptor`, with one record for each simulator."""
    return np.frombuffer(mmap.mmap(descriptor, 0), record_type)


def _exit_with_parent(descriptor: int) -> None:
    """Kill this process group once the pipe `descriptor`, whose other end only the parent holds, is closed."""
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal itself, so a simulator that hangs while it holds the GIL is killed too.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)

    def kill_after_end_of_file() -> None:
        os.read(descriptor, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_after_end_of_file, daemon=True).start()


def _send_failure(channel: Channel, error: BaseException) -> None:
    try:
        pickled_error = pickle.dumps(error)
    except Exception:
        pickled_error = b""
    channel.send_byte(FAILED)
    formatted = "".join(traceback.format_exception(error)).rstrip()
    channel.connection.send(Failure(summarize_exception(error), formatted, pickled_error))


def _serve_calls(channel: Channel, group: SimulatorGroup, records: np.ndarray) -> None:
    calls = [
        (
            getattr(group, method),
            records["seed" if method == "reset" else "action"],
            records["results"][:, : group.layout.count_columns(method)],
        )
        for method in METHODS
    ]
    while (command := channel.receive_byte(SPIN_SECONDS)) and command != CLOSE:
        function, argument, results = calls[command[0]]
        try:
            results[...] = function(argument.copy())  # A simulator may keep its action.
        except BaseException as error:
            _send_failure(channel, error)
        else:
            channel.send_byte(SUCCEEDED)


def run_worker(socket_descriptor: int, memory_descriptor: int, parent_descriptor: int) -> None:
    """Build simulators and serve the parent's calls until it sends `CLOSE` or exits."""
    for descriptor in (socket_descriptor, memory_descriptor, parent_descriptor):
        os.set_inheritable(descriptor, False)
    _exit_with_parent(parent_descriptor)
    # A job scheduler signals every process, and the parent still needs this one to reach a checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    channel = Channel(Connection(socket_descriptor))
    setup: WorkerSetup = channel.connection.recv()
    records = map_records(memory_descriptor, setup.record_type)[setup.rows.start : setup.rows.stop]
    with search_working_directory(first=True):
        try:
            factory: Factory = pickle.loads(setup.pickled_factory)
            group = SimulatorGroup(factory, setup.layout, setup.time_limit)
            group.build_simulators(len(records))
            snapshot = take_code_snapshot(group.simulators[0]) if setup.takes_snapshot else None
        except BaseException as error:
            return _send_failure(channel, error)
    with closing(group):
        channel.send_byte(SUCCEEDED)
        channel.connection.send(snapshot)
        _serve_calls(channel, group, records)
    return None
