"""Gymnasium's MuJoCo tasks in worker processes."""

import os
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest

import jaxpg
from jaxpg.envs.host import pool
from jaxpg.envs.registry import make_environment
from tests.envs.stepping import run_steps
from tests.envs.worker_probes import ProcessProbe

pytest.importorskip("mujoco")


def test_default_steps_ant_in_a_worker_with_equal_results(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    results = []
    for num_workers, expected_count in ((None, 1), (0, 0)):
        with closing(make_environment("gymnasium:Ant-v5", time_limit=9, num_workers=num_workers)) as env:
            results.append(run_steps(env, 20, count=16, action=0.5))
            env.raise_pending_error()
            assert len(env._batch.simulators.workers) == expected_count
    np.testing.assert_equal(*results)


def test_workers_keep_a_modified_mujoco_model():
    with closing(gymnasium.make("Hopper-v5")) as original:
        original.unwrapped.model.opt.gravity[2] = -1.62
        results = []
        for num_workers in (0, 1):
            with closing(make_environment(original, num_workers=num_workers)) as env:
                results.append(run_steps(env, 20, count=2, action=0.5))
                assert len(env._batch.simulators.workers) == num_workers
    np.testing.assert_equal(*results)


def test_fit_saves_the_last_good_state_when_a_worker_dies(tmp_path):
    settings = {"num_envs": 2, "rollout_steps": 32, "steps": 4096, "log_every": 64, "eval_every": 0}
    config = jaxpg.Config(env=partial(ProcessProbe, "exit", 1000), num_workers=1, out=tmp_path / "run", **settings)
    with pytest.raises(pool.WorkerError, match=r"worker 0 .* died"):
        jaxpg.fit(config)
    assert 0 < jaxpg.load(tmp_path / "run").runs[0]["steps"] < 2000


def test_fit_trains_and_evaluates_a_mujoco_vector_environment():
    vector = gymnasium.make_vec("Reacher-v5", 3)
    result = jaxpg.fit(jaxpg.Config(env=vector, num_envs=3, rollout_steps=100, steps=600, eval_episodes=4))
    assert result.runs[0]["episodes"] == 600 // 50
    assert -50 < result.runs[0]["eval_return"] < 0
