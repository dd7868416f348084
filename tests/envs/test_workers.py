"""Gymnasium simulators in worker processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from jaxpg.envs.host import pool
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.stepping import run_steps
from tests.envs.worker_probes import ProcessProbe, is_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SCRIPT_WITHOUT_MAIN_GUARD = """
import signal
import numpy as np
from jaxpg.envs.host.pool import WorkerPool
from jaxpg.envs.host.simulators import Layout, SimulatorGroup, TimeLimit
from tests.envs.worker_probes import ProcessProbe

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored SIGINT

class Hanging(ProcessProbe):
    pass

print("started", flush=True)
group = SimulatorGroup(lambda: Hanging("hang"), Layout(((),), ((2,),), "float32"), TimeLimit(9))
pool = WorkerPool(group, 1, 60, np.dtype(int))
pool.reset(np.zeros(1, int))
pool.step(np.zeros(1, int))
"""


def run_batch(env, step_count=1, count=4):
    """Return the results of a reset and of steps under seeded actions, without compiling anything."""
    batch, actions = env._batch, np.random.default_rng(0).integers(2, size=(2, step_count, count))
    results = [batch.reset(np.arange(count, dtype=np.uint32)), *map(batch.step_and_reset, actions[0])]
    return [*results, *map(batch.step, actions[1])]


def list_workers(env):
    return env._batch.simulators.workers


@pytest.fixture
def automatic_cartpole(monkeypatch):
    """Make the default setting treat CartPole as an expensive simulator on two cores."""
    monkeypatch.setattr(pool, "AUTOMATIC_PACKAGES", ("gymnasium.envs.",))
    monkeypatch.setattr(pool, "MIN_STEP_SECONDS", 0)
    monkeypatch.setattr(pool, "MIN_SECONDS_PER_PROCESS", 1e-9)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    return partial(make_environment, "gymnasium:CartPole-v1")


@pytest.mark.parametrize(("name", "worker_count"), [("CartPole-v1", 3), ("Blackjack-v1", 1)])
def test_worker_results_equal_in_process_results(name, worker_count):
    results = []
    for num_workers in (0, worker_count):
        with closing(make_environment(f"gymnasium:{name}", time_limit=20, num_workers=num_workers)) as env:
            results.append(run_batch(env, 60, count=5))
            assert len(list_workers(env)) == num_workers
    np.testing.assert_equal(*results)


def test_workers_step_copies_of_a_modified_object_without_jax(tmp_path):
    original = ProcessProbe(closed_directory=tmp_path)
    original.reward = 7.0
    with closing(make_environment(original, check=False, num_workers=2)) as env:
        time_step = run_steps(env, 2, count=4).time_step
        env.raise_pending_error()
    pids, imports_jax = time_step.observation.actor[0].astype(int).T
    assert pids[0] == pids[1] != pids[2] == pids[3] and os.getpid() not in pids and not imports_jax.any()
    assert (time_step.reward == 7).all()
    assert not any(map(is_running, pids)) and len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("fault", "error_type", "message"),
    [
        ("raise", pool.WorkerError, r"(?s)worker 0 \(pid \d+, environments 0 to 1\).*the solver failed.*worker_probes"),
        ("exit", pool.WorkerError, "worker 0 .* died in step with exit status 3"),
        ("hang", pool.WorkerError, "worker 0 .* hung: step did not return within 2 seconds"),
        ("invalid", UserError, "step returned a reward of None.* worker 0"),
    ],
)
def test_worker_fault_is_a_pending_error_that_names_the_worker(fault, error_type, message):
    timeout = 2 if fault == "hang" else 60
    env = make_environment(partial(ProcessProbe, fault, 2), check=False, num_workers=1, worker_timeout=timeout)
    steps = run_steps(env, 3, count=2)
    assert steps.time_step.reward[:, 0].tolist() == [1, 0, 0]
    with pytest.raises(error_type, match=message) as raised:
        env.raise_pending_error()
    assert isinstance(raised.value.__cause__, ZeroDivisionError) == (fault == "raise")
    assert not is_running(int(steps.first_observation.actor[0, 0]))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_hung_worker_exits_with_a_script_that_has_no_main_guard(tmp_path, signal_number):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script], env=environment, text=True, **pipes) as parent:
        assert parent.stdout.readline() == "started\n"
        worker_pid = int(parent.stdout.readline())
        parent.send_signal(signal_number)
    deadline = time.monotonic() + 20
    while is_running(worker_pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(worker_pid)


def test_environment_that_cannot_be_pickled_stays_in_process(caplog):
    lock = threading.Lock()
    with closing(make_environment(lambda: ProcessProbe(lock.locked()), num_workers=2)) as env:
        assert (run_batch(env)[0][:, 0] == os.getpid()).all()
    assert "cannot be sent to a worker" in caplog.text


@pytest.mark.parametrize("source", ["gymnasium:CartPole-v1", ProcessProbe])
def test_default_keeps_cheap_and_custom_environments_in_process(source):
    with closing(make_environment(source)) as env:
        run_batch(env, count=64)
        assert not list_workers(env)


def test_default_shares_expensive_simulators_between_parent_and_worker(automatic_cartpole):
    with closing(automatic_cartpole()) as env, closing(automatic_cartpole(num_workers=0)) as in_process_env:
        np.testing.assert_equal(run_batch(env, 40, count=5), run_batch(in_process_env, 40, count=5))
        assert [worker.rows for worker in list_workers(env)] == [range(2, 5)]


def test_default_keeps_a_monkeypatched_simulator_in_process(automatic_cartpole, monkeypatch):
    monkeypatch.setattr(gymnasium.wrappers.TimeLimit, "step", lambda self, x: (self.env.step(x)[0], 5, True, False, {}))
    with closing(automatic_cartpole()) as env:
        assert (run_batch(env)[1][:, 0] == 5).all() and not list_workers(env)
