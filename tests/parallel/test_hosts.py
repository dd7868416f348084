"""Two processes on 127.0.0.1 represent two hosts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import jaxpg
from jaxpg.parallel import multihost
from jaxpg.storage.run_directory import lock_run_directory
from tests.helpers import make_small_config
from tests.support import (
    SWEEP,
    assert_same_to_rounding,
    make_flags,
    make_train_command,
    read_summary,
)

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F"}


@contextlib.contextmanager
def start_two_processes(*arguments, cwd=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        hosts = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2, "--devices", 2]
    environment = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()} | {"JAX_PLATFORMS": "cpu"}
    options = {"cwd": cwd, "env": environment, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        pair = []
        for number in range(2):
            command = make_train_command(*arguments, *hosts, "--process-id", number)
            pair.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(pair[-1].kill)
        yield pair


def wait_for_exit(pair, status=0):
    outputs = [process.communicate(timeout=300) for process in pair]
    assert [process.returncode for process in pair] == [status] * 2, outputs
    return outputs


def list_socket_addresses(process):
    """Of the process's own TCP sockets, at both ends, in the kernel's hexadecimal."""
    own, actual = set(), set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    for table in Path(f"/proc/{process.pid}/net").glob("tcp*"):
        for _, local, remote, state, *_, inode in (line.split()[:10] for line in table.read_text().splitlines()[1:]):
            if f"socket:[{inode}]" in own:
                actual |= {end.partition(":")[0] for end in ([local] if state == "0A" else [local, remote])}
    return actual


def test_multihost_split_run_trains_saves_and_resumes(tmp_path):
    with start_two_processes(*make_flags(steps=256, out=tmp_path)) as pair:
        wait_for_exit(pair)
    assert read_summary(tmp_path)["device"] == "cpu × 2 on 2 hosts"
    assert_same_to_rounding(jaxpg.load(tmp_path), jaxpg.fit(make_small_config(steps=256, out=tmp_path / "alone")))
    with start_two_processes("--resume", tmp_path, "--steps", 512) as pair:
        wait_for_exit(pair)
    assert read_summary(tmp_path)["resumed_from"] == 256
    assert_same_to_rounding(jaxpg.load(tmp_path), jaxpg.resume(tmp_path / "alone", steps=512))


def test_multihost_population_resumes_on_loopback_and_stops_together(tmp_path):
    with start_two_processes(*make_flags(**SWEEP, steps=256), cwd=tmp_path) as pair:
        (first, _), (second, _) = wait_for_exit(pair)
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert f"Run directory: runs/{run_directory.name}" in first and "Run directory" not in second
    assert_same_to_rounding(jaxpg.load(run_directory), jaxpg.fit(make_small_config(**SWEEP, steps=256)))

    with start_two_processes("--resume", run_directory, "--steps", "1G") as pair:
        assert any("Device:" in line for line in pair[0].stdout)
        size = (run_directory / "metrics.csv").stat().st_size
        while (run_directory / "metrics.csv").stat().st_size == size and pair[0].poll() is None:
            time.sleep(0.05)
        if sys.platform == "linux":
            assert all(set() < list_socket_addresses(process) <= LOOPBACK for process in pair)
        pair[1].send_signal(signal.SIGTERM)
        (_, message), _ = wait_for_exit(pair, 130)
    (steps,) = {run["steps"] for run in jaxpg.load(run_directory).runs}
    assert steps > 256 and f"Stopped at {steps:,} steps. Saved" in message


def test_multihost_failure_stops_every_process(run_copy):
    with lock_run_directory(run_copy), start_two_processes("--resume", run_copy) as pair:
        (_, first), (_, second) = wait_for_exit(pair, 2)
    assert "Another process is training" in first
    assert "Another of the processes has failed" in second


def test_require_free_port_rejects_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(jaxpg.UserError, match="a free port"):
        multihost.require_free_port(f"127.0.0.1:{taken.getsockname()[1]}")


def test_choose_local_gpus_divides_a_host_among_its_processes():
    owners = ["a/None", "b/None", "a/None", "a/7"]
    assert [multihost.choose_local_gpus(owners, index, 4) for index in range(3)] == [[0, 1], [0, 1, 2, 3], [2, 3]]
    with pytest.raises(jaxpg.UserError, match="CUDA_VISIBLE_DEVICES"):
        multihost.choose_local_gpus(owners, 0, 1)


def test_join_processes_binds_to_the_address_in_the_environment(monkeypatch):
    options = {}
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "127.0.0.1:0")
    monkeypatch.setattr(multihost, "xla_bridge", mock.Mock(backends_are_initialized=lambda: False))
    monkeypatch.setattr(multihost, "jax", mock.Mock())
    monkeypatch.setattr(multihost.jax.distributed, "initialize", lambda *arguments, **x: options.update(x))
    monkeypatch.setattr(multihost, "_divide_host_gpus", lambda *arguments: None)
    multihost.join_processes("127.0.0.1:9", 2, 0)
    assert options["coordinator_bind_address"] == "127.0.0.1:0"


def test_fit_rejects_gymnasium_when_the_user_initialized_several_processes(monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    with pytest.raises(jaxpg.UserError, match="one process"):
        jaxpg.fit(make_small_config(env="gymnasium:CartPole-v1"))
