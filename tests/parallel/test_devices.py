import math
import os
import re
import shutil

import numpy as np
import pytest

import jaxpg
from tests.helpers import get_weights, make_small_config, run_command
from tests.parallel.populations import make_population
from tests.support import (
    SWEEP,
    assert_same_to_rounding,
    make_flags,
    read_summary,
)


@pytest.mark.parametrize(("algo", "xla_flags"), [("ppo", ""), ("uaas", "--xla_force_host_platform_device_count=4")])
def test_split_run_matches_one_device_and_resumes_on_one(algo, xla_flags, tmp_path):
    environment = os.environ | {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip()}
    process = run_command("train", *make_flags(algo=algo, steps=256, out=tmp_path, devices=4), env=environment)
    assert process.returncode == 0, process.stderr
    assert read_summary(tmp_path)["device"] == "cpu × 4"
    single = jaxpg.fit(make_small_config(algo=algo, steps=256, out=tmp_path / "alone"))
    assert_same_to_rounding(jaxpg.load(tmp_path), single)

    moved = jaxpg.resume(tmp_path, steps=512)
    assert moved.summary["device"] == "cpu"
    assert_same_to_rounding(moved, jaxpg.resume(tmp_path / "alone", steps=512))


def get_device_array_sizes(population):
    """Of every array in the compiled program that passes through a hidden layer's tanh or CartPole's sine."""
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* (?:tanh|sine)\(", population.programs.train_chunk.result().as_text())
    return {math.prod(map(int, shape.split(","))) for shape in shapes}


@pytest.mark.parametrize("algo", ["ppo", "uaas"])
def test_split_run_gives_each_device_half_of_the_work(algo):
    full, half = (
        get_device_array_sizes(make_population(make_small_config(algo=algo, devices=count))) for count in (1, 2)
    )
    assert len(full) >= 3
    assert {2 * size for size in half} == full


def test_population_is_split_by_run_and_resumes_on_fewer_devices(tmp_path):
    population = make_population(make_small_config(**SWEEP))
    population.init_states()
    (state,) = population._state_slices
    assert [shard.data.shape for shard in state.update_count.addressable_shards] == [(2,), (2,)]

    both = jaxpg.fit(make_small_config(**SWEEP, steps=256, out=tmp_path))
    assert both.summary["device"] == "cpu × 2"
    shutil.copytree(tmp_path, tmp_path / "one")
    one = jaxpg.resume(tmp_path / "one", steps=512, devices=1)
    assert one.summary["device"] == "cpu"
    assert_same_to_rounding(one, jaxpg.resume(tmp_path, steps=512))
    assert not np.array_equal(get_weights(one), get_weights(both))
