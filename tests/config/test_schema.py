import copy
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

from jaxpg import Config, UserError
from jaxpg.config.algorithms import ALGORITHMS, COMMON_SETTINGS, AlgorithmSpec
from jaxpg.config.presets import resolve_config
from jaxpg.config.schema import SETTINGS


class Uncopyable:
    """Like a data frame, it is unhashable and has no boolean equality."""

    __hash__ = None

    def __call__(self):
        raise AssertionError("called")

    def __eq__(self, other):
        raise AssertionError("compared")

    def __reduce_ex__(self, protocol):
        raise AssertionError("copied")


@pytest.mark.parametrize("spelling", ["500000", "500_000", "5e5", "500k", "500K", "0.5M", 5e5, np.int64(500_000)])
def test_config_parses_budget_spellings(spelling):
    steps = Config(steps=spelling).steps
    assert (type(steps), steps) == (int, 500_000)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("algo", " PPO", "ppo"),
        ("advantage", "Monte_Carlo", "monte-carlo"),
        ("lr", np.float32(0.1), 0.1),
        ("hidden", "64x32", (64, 32)),
        ("hidden", ["64,32", 8], (64, 32, 8)),
        ("hidden", 8, (8,)),
        ("preset", "off", False),
        ("header", "yes", True),
        ("eval_every", "Auto", "auto"),
        ("eval_every", "10k", 10_000),
        ("critic_keys", "a, b", ("a", "b")),
        ("user_column", 1, "1"),
        ("out", Path("runs/a"), "runs/a"),
        ("out", "C:/runs", "C:/runs"),
        ("network", "models:Net", "models:Net"),
        ("event_rewards", {"view": 1}, ("view=1",)),
        ("env_param", ["a=1", "b=True", "c=4x4", "d=[1.5]"], {"a": 1, "b": True, "c": "4x4", "d": [1.5]}),
        ("env_param", {"a": "1", "b": np.arange(2)}, {"a": "1", "b": [0, 1]}),
        ("sweep", ["--num-envs=1,2", "goal=[0,1],[1,0]"], {"num_envs": (1, 2), "goal": ([0, 1], [1, 0])}),
    ],
)
def test_config_converts_values(name, value, expected):
    assert Config(**{name: value}).explicit_values == {name: expected}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("steps", True, "--steps must be an integer, not True"),
        ("steps", "1e999999999", "--steps must be an integer"),
        ("eval_every", "often", "--eval-every must be an integer or 'auto', not 'often'"),
        ("activation", "rellu", "Did you mean 'relu'"),
        ("network", "lstm", "Choose from: auto, mlp, cnn, nature, gru"),
        ("env", 3, "--env must be a name, module:name or an object"),
        ("env_param", {1: 2}, "strings as names"),
        ("sweep", {"num-envs": [1], "num_envs": [2]}, "num_envs only once"),
        ("out", "gs://bucket/run", "--out must be a local path"),
        ("out", Path("s3://bucket/run"), "--out must be a local path"),
        ("self", 1, "Unknown setting 'self'"),
    ],
)
def test_config_rejects_invalid_values(name, value, message):
    for construct in (Config, Config().replace):
        with pytest.raises(UserError, match=message):
            construct(**{name: value})


def test_config_rejects_cyclic_value():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(UserError, match="contains itself"):
        Config(env_param={"cycle": cycle})


@pytest.mark.parametrize(
    "statement",
    [
        "config.env = 'Acrobot-v1'",
        "config.unknown = 1",
        "del config.lr",
        "config.env_param['gravity'] = 1",
        "config.env_param['grid'].append(1)",
        "config.env_param['grid'][0]['rows'].sort()",
        "config.env_param['grid'][0].update(rows=1)",
        "config.sweep.clear()",
        "config.sweep['goal'][0][0] = 5",
        "config.explicit_values['lr'] = 1",
        "config.replace(env_param={'a': 1}).env_param.pop('a')",
        "config.replace(lr=1).sweep.popitem()",
        "Config().env_param.setdefault('gravity', 1)",
    ],
)
def test_config_is_deeply_immutable(statement):
    config = Config(env_param={"grid": [{"rows": [2, 1]}]}, sweep={"goal": [[0], [1]]})
    for instance in (config, pickle.loads(pickle.dumps(config))):
        with pytest.raises((dataclasses.FrozenInstanceError, TypeError), match=r"immutable|cannot (assign|delete)"):
            exec(statement, {"config": instance, "Config": Config})


def test_config_is_isolated_from_mutable_containers():
    grid = [{"rows": [1]}]
    config = Config(env_param={"grid": grid})
    grid[0]["rows"].append(2)
    config.get_env_params()["grid"][0]["rows"].append(3)
    assert config.get_env_params() == {"grid": [{"rows": [1]}]}


def test_config_holds_user_objects_by_reference():
    instance = Uncopyable()
    config = Config(env=instance, updater=instance, env_param={"maze": instance})
    for derived in (config, resolve_config(config).replace(lr=0.1), copy.copy(config), copy.deepcopy(config)):
        assert derived.env is derived.updater is derived.get_env_params()["maze"] is instance
    assert Config(log=instance).log is instance
    assert config == config.replace() != config.replace(env=Uncopyable())
    assert hash(config) == hash(config.replace())


def test_config_pickle_preserves_explicit_values():
    config = Config(lr="1e-3", env_param={"grid": [None, (1, 2)]}, sweep={"hidden": "8x8,4"})
    restored = pickle.loads(pickle.dumps(config))
    assert restored.explicit_values == config.explicit_values
    assert len({config, restored, config.replace(gamma=config.gamma)}) == 2


def test_replace_removes_setting_from_sweep():
    config = Config(sweep={"lr": [0.1, 0.2], "gamma": [0.9, 0.99]}).replace(lr=0.3)
    assert (config.lr, config.sweep) == (0.3, {"gamma": (0.9, 0.99)})


def test_replace_merges_env_param_and_switches_budget_unit():
    config = Config(steps=5, lr=0.1, env_param={"a": 1, "b": 2}).replace(episodes=7, lr=None, env_param=["b=3"])
    assert config.explicit_values == {"episodes": 7, "env_param": {"a": 1, "b": 3}}


def test_registry_covers_every_setting():
    assert COMMON_SETTINGS.union(*(algorithm.settings for algorithm in ALGORITHMS.values())) == set(SETTINGS)


def test_registry_entry_defines_new_algorithm(monkeypatch):
    algorithm = AlgorithmSpec("rollout", frozenset({"env", "num_envs"}), ("ppo",), "a2c:make_updater", "a2c:Settings")
    monkeypatch.setitem(ALGORITHMS, "a2c", algorithm)
    config = resolve_config(Config(algo="a2c"))
    assert config.algorithm is algorithm
    assert config.num_envs == resolve_config(Config()).num_envs
    assert not config.uses("clip")
    with pytest.raises(UserError, match="no published form"):
        resolve_config(Config(algo="a2c", as_published=True))
