import sys
from types import SimpleNamespace

import gymnasium
import gymnax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxpg import Config
from jaxpg.config.references import list_code_references
from jaxpg.envs import registry
from jaxpg.envs.registry import get_module_name, make_environment
from jaxpg.errors import UserError
from tests.envs.probes import Counting, Doors, Probe


def test_make_environment_passes_params_to_the_factory_or_the_env_params():
    assert make_environment("Catch-bsuite", {"rows": 7}).spaces.actor[0].shape == (7, 5)
    assert make_environment("Pendulum-v1", {"max_torque": 5.0}).spaces.actions.high == (5.0,)
    assert make_environment("gymnasium:Pendulum-v1", {"g": 1.0}).factory().unwrapped.g == 1.0
    env, params = gymnax.make("CartPole-v1")
    assert make_environment(lambda: (env, params.replace(gravity=1.0)), check=False).params.gravity == 1.0


def test_suite_needs_one_module_and_one_entry_and_precedes_a_module_of_its_name(monkeypatch):
    module = SimpleNamespace(
        get_factory=lambda name: lambda size: range(len(name), size),
        make_adapter=lambda source, options, check: (source.instance, options.max_episode_steps),
    )
    monkeypatch.setitem(sys.modules, "range_adapter", module)
    assert get_module_name("numpy:ones") == "numpy"
    monkeypatch.setitem(registry.SUITES, "numpy", registry.Suite("range_adapter", lambda env: type(env) is range, ""))
    assert make_environment("numpy:ones", {"size": 9}, time_limit=5) == (range(4, 9), 5)
    assert make_environment(range(3)) == (range(3), 0)
    assert get_module_name("numpy:ones") is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [("CartPole-v1", None), ("gymnasium:CartPole-v1", None), ("gymnasium:own:Id-v0", "own"), ("a.b:make", "a.b")],
)
def test_get_module_name_finds_the_imported_module(source, expected):
    assert get_module_name(source) == expected


def test_make_environment_says_how_to_install_box2d(monkeypatch):
    def make(*arguments, **keywords):
        raise gymnasium.error.DependencyNotInstalled("Box2D is not installed")

    monkeypatch.setattr(gymnasium, "make", make)
    with pytest.raises(UserError, match="make box2d"):
        make_environment("gymnasium:LunarLander-v3")


@pytest.mark.parametrize("prefix", ["atari", "brax", "jumanji", "playground"])
def test_suite_prefix_is_no_code_reference_and_names_its_missing_extra(monkeypatch, prefix):
    assert not list_code_references(Config(env=f"{prefix}:name"))
    monkeypatch.setitem(sys.modules, registry.SUITES[prefix].package_name, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{prefix}\]'"):
        make_environment(f"{prefix}:name")


def make_invalid_class(**members):
    return type("Invalid", (Counting,), members)


def make_invalid_step(*results):
    return make_invalid_class(step=lambda self, action: results)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("Cartpole", {}, "Did you mean 'CartPole-v1'"),
        ("LunarLander-v3", {}, "gymnasium:LunarLander-v3"),
        ("gymnasium:LunarLandr-v3", {}, "Did you mean 'LunarLander-v3'"),
        ("MNISTBandit-bsuite", {}, "downloads"),
        ("no_such_module:make", {}, "import .?no_such_module"),
        ("tests.envs.probes:Door", {}, "Did you mean 'Doors'"),
        ("os:getcwd", {}, "module .?os"),
        ("CartPole-v1", {"params": {"gravty": 1}}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"params": {"gravity": "low"}}, "must be a number"),
        ("gymnasium:CartPole-v1", {"params": {"gravity": 1}}, "gravity"),
        (Doors, {"critic_keys": ["anser"]}, "Did you mean 'answer'"),
        (lambda: 3, {}, "is a int"),
        (make_invalid_class(reset=lambda self, **_: (np.zeros(3), {})), {}, r"reset returned .* shape \(3,\)"),
        (make_invalid_step(np.zeros(2), 0, False, {}), {}, "step .* failed"),
        (make_invalid_step(np.zeros(2), np.nan, False, False, {}), {}, "non-finite reward"),
        (make_invalid_step([np.inf, 0], 0, False, False, {}), {}, r"observation\[0\] = inf"),
        (make_invalid_class(action_space=spaces.Text(3)), {}, "action_space is a Text"),
        (Probe(lambda cue, time, action: (jnp.ones(2), False)), {}, r"reward of shape \(2,\)"),
        (Probe(lambda cue, time, action: (1 if action else 0, False)), {}, "step_env failed"),
    ],
)
def test_make_environment_names_the_invalid_input(source, options, message):
    with pytest.raises(UserError, match=message):
        make_environment(source, **options)
