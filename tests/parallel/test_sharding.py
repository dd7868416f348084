from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxpg.parallel.population import make_chunk_limits
from jaxpg.parallel.sharding import ShardingPlan, WorkloadSize
from tests.helpers import make_small_config
from tests.parallel.populations import make_population

LOWERED_SETTINGS = [
    *({"algo": algo, "as_published": x} for algo in ("ppo", "reinforce", "baseline", "uaas") for x in (False, True)),
    {"env": "Breakout-MinAtar", "network": "cnn"},
    {"network": "gru"},
]


def lower_train_chunk(config, platform):
    traced = make_population(config, compiles=False).programs.traced_train_chunk
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_init_states_is_independent_of_the_population():
    states = []
    for config in (make_small_config(seed=2), make_small_config(seeds=5)):
        population = make_population(config)
        population.init_states()
        states.append(population.get_states())
    jax.tree.map(lambda single, stacked: np.testing.assert_array_equal(single[0], stacked[2]), *states)


def test_train_chunk_is_independent_of_the_budget():
    short, long = (lower_train_chunk(make_small_config(steps=steps), "cpu") for steps in (1024, 10**10))
    assert short == long


@pytest.mark.parametrize("settings", LOWERED_SETTINGS, ids=str)
def test_train_chunk_lowers_for_cuda_and_tpu_in_32_bits(settings, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(ShardingPlan, "platform", "gpu")
    traced = make_population(make_small_config(seeds=4, **settings), compiles=False).programs.traced_train_chunk
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text
        assert "f64>" not in text and "callback" not in text


@pytest.mark.parametrize(("precision", "expected"), [("highest", True), ("default", False)])
def test_train_chunk_multiplies_in_the_requested_precision(precision, expected):
    with jax.default_matmul_precision(precision):
        text = lower_train_chunk(make_small_config(hidden=(64,)), "cuda")
    network_products = [line for line in text.splitlines() if "dot_general" in line and "x64xf32>" in line]
    assert network_products and all(("HIGHEST" in line) == expected for line in network_products)


def test_microbatches_give_the_same_update_as_one_pass(monkeypatch):
    config, learner_states = make_small_config(num_envs=32, rollout_steps=128), []
    for row_count, core_count in ((10**6, 1), (256, 2)):
        monkeypatch.setattr("jaxpg.parallel.sharding.CPU_MICROBATCH_ROWS", row_count)
        population = make_population(config, ShardingPlan((jax.devices()[0],), cores_per_run=core_count))
        population.init_states()
        population.train_chunk(make_chunk_limits(0, 10**6, 10**6, 2))
        learner_states.append(population.get_states().learner)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *learner_states)


@pytest.mark.parametrize("run_count", [1, 2, 3, 17, 65_536])
def test_sharding_plan_bounds_slices_and_padding(run_count):
    plan = ShardingPlan.choose(jax.devices(), run_count, WorkloadSize(4, 128, 9000, 2**20))
    assert plan.runs_per_device <= 8
    assert -run_count % plan.slice_size <= max(1, run_count // 8)


@pytest.mark.parametrize(
    ("platform", "rows", "parameter_count", "device_count"),
    [
        ("cpu", 128, 9000, 1),
        ("cpu", 2048, 9000, 2),
        ("cpu", 8192, 9000, 4),
        ("cpu", 2048, 60_000, 1),
        ("gpu", 8192, 9000, 1),
    ],
)
def test_sharding_plan_splits_only_large_runs(platform, rows, parameter_count, device_count):
    devices = [SimpleNamespace(platform=platform, index=index) for index in range(4)]
    plan = ShardingPlan.choose(devices, 1, WorkloadSize(64, rows, parameter_count, 2**20))
    assert (len(plan.devices), plan.splits_envs) == (device_count, device_count > 1)
