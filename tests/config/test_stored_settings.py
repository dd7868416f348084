import datetime
import json
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpg import Config, UserError
from jaxpg.config.algorithms import ALGORITHMS
from jaxpg.config.files import FORMAT, format_config, get_stored_settings, read_config, to_plain_value
from jaxpg.config.presets import resolve_config

TEXTS = st.text(max_size=4) | st.sampled_from(
    ["1", "true", "$none", "$tuple", "object:Maze", "object:NoneType", "\udcff"]
)
KEYS = st.none() | st.booleans() | st.integers() | TEXTS | st.binary(max_size=2) | st.dates()
VALUES = st.recursive(
    KEYS | st.floats() | st.datetimes() | st.just(datetime.time(9, 30)) | st.just(Path("a/b")) | st.frozensets(KEYS),
    lambda values: st.lists(values) | st.tuples(values, values) | st.dictionaries(KEYS, values),
    max_leaves=5,
)


class Maze:
    default_params = None


def store_and_read(config, directory):
    """Returns the configs that come back from config.toml and from a checkpoint's JSON."""
    (directory / "config.toml").write_bytes(format_config(config).encode())
    through_json = json.loads(json.dumps(get_stored_settings(config)))
    return read_config(directory / "config.toml"), Config.from_stored_settings(through_json)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(name=TEXTS, value=VALUES)
def test_stored_settings_preserve_parameter_values_and_types(tmp_path_factory, name, value):
    config = Config(env_param={name: value}, sweep={"goal": [[value], "2"]})
    for restored in store_and_read(config, tmp_path_factory.getbasetemp()):
        # Config equality distinguishes 1, 1.0 and True, and lists from tuples.
        assert Config(env_param=restored.env_param, sweep=restored.sweep) == config


@pytest.mark.parametrize("family", ALGORITHMS)
def test_stored_settings_round_trip_without_warnings(family, tmp_path, caplog):
    config = Config(algo=family.removeprefix("published-"), as_published=family.startswith("published-"))
    if config.uses("env"):
        config = config.replace(env="Blackjack-v1", sweep={"lr": [0.1, 0.01], "hidden": [[8], [8, 8]]})
    else:
        config = config.replace(log=Path("caf\udce9.csv"), event_rewards={"add, then buy": 5}, user_column="object:id")
    config = resolve_config(config)
    for restored in store_and_read(config, tmp_path):
        assert get_stored_settings(resolve_config(resolve_config(restored))) == get_stored_settings(config)
    assert not caplog.text


def test_stored_settings_preserve_sweep_order(tmp_path):
    config = Config(sweep={"layout": [{"rows": [1, 2]}, {"rows": [3]}], "lr": [0.1, 0.2]})
    for restored in store_and_read(config, tmp_path):
        assert list(restored.sweep.items()) == list(config.sweep.items())


def test_stored_settings_name_user_objects(tmp_path):
    config = Config(
        env=(Maze(), object()), sweep={"network": [partial(Maze), partial(Maze)]}, env_param={"a": [Maze()]}
    )
    assert to_plain_value(config.env) == "object:Maze"
    for restored in store_and_read(config, tmp_path):
        assert (restored.env, restored.sweep) == ("object:Maze", {"network": ("object:partial",) * 2})
        assert get_stored_settings(restored) == get_stored_settings(config)
        with pytest.raises(UserError, match=r"env_param\['a'\] held the object Maze"):
            restored.get_env_params()
        assert restored.replace(env_param={"a": Maze}).get_env_params() == {"a": Maze}


def test_from_stored_settings_reads_format_1_objects():
    stored = {"env": ["object:CartPole", "object:EnvParams"], "env_param": {"desc": "object:NoneType"}}
    assert Config.from_stored_settings(stored) == Config(env="object:CartPole", env_param={"desc": None})


def test_read_config_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "settings.toml").write_bytes(b'\xef\xbb\xbfNum-Envs = 8\r\nlr = "1e-3"\r\n')
    assert read_config(tmp_path / "settings.toml").explicit_values == {"num_envs": 8, "lr": 1e-3}


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"num_env = 4", "Did you mean 'num_envs'?"),
        (b"lr = [0.1, 0.2]", "--lr must be a number"),
        (b"lr = true", "--lr must be a number"),
        (b"lr: 0.1", "line 1"),
        (b"num_envs = 4\nnum-envs = 8", "twice"),
        (f"format = {FORMAT + 1}".encode(), "Upgrade jaxpg"),
        (b"[sweep]\nlr = []", "one or more"),
        (b'env_param.a."$date" = 3', "not a valid value for $date"),
        ("lr = 0.1".encode("utf-16"), "UTF-8"),
    ],
)
def test_read_config_error_names_file(content, phrase, tmp_path):
    (tmp_path / "settings.toml").write_bytes(content)
    with pytest.raises(UserError, match=r"settings\.toml") as error:
        read_config(tmp_path / "settings.toml")
    assert phrase in str(error.value)
