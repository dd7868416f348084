import gymnasium
import pytest

from jaxpg import Config
from jaxpg.config.files import get_stored_settings
from jaxpg.config.presets import resolve_config


def test_resolve_config_applies_presets_below_explicit_values():
    preset, config = resolve_config(Config()), resolve_config(Config(steps="2M"))
    assert config.steps == 2_000_000 != preset.steps
    assert config.network == preset.network != Config().network


def test_resolve_config_can_skip_environment_preset():
    expected = resolve_config(Config(env="module:make_env")).replace(env=None)
    assert resolve_config(Config(), env_preset=False) == expected != resolve_config(Config())


@pytest.mark.parametrize(("num_envs", "expected"), [(8, 8), (6, 6), (7, 7), (11, 1)])
def test_resolve_config_lowers_minibatches_to_divisor(num_envs, expected):
    assert resolve_config(Config(env="Acrobot-v1", num_envs=num_envs, rollout_steps=1)).minibatches == expected


def test_resolve_config_warns_about_unused_setting(caplog):
    resolve_config(Config(algo="reinforce", clip=0.1))
    assert "does not use --clip" in caplog.text


def test_resolve_config_applies_suite_preset_to_mujoco_tasks():
    for env_id, spec in gymnasium.registry.items():
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("gymnasium.envs."):
            is_mujoco = spec.entry_point.startswith("gymnasium.envs.mujoco")
            has_suite_preset = is_mujoco and spec.name != "Humanoid"
            assert (resolve_config(Config(env=f"gymnasium:{env_id}")).activation == "swish") == has_suite_preset, env_id


@pytest.mark.parametrize("env", ["brax:unlisted", "playground:Unlisted"])
def test_resolve_config_applies_suite_preset_by_prefix(env):
    assert resolve_config(Config(env=env)).initial_std != Config().initial_std
    assert resolve_config(Config(env=env, preset=False)).initial_std == Config().initial_std


@pytest.mark.parametrize("version", ["v4", "v5"])
def test_resolve_config_applies_task_preset_over_suite_preset(version):
    hopper, swimmer = (resolve_config(Config(env=f"gymnasium:{name}-{version}")) for name in ("Hopper", "Swimmer"))
    assert (hopper.gae_lambda, swimmer.gae_lambda, swimmer.hidden) == (0.92, 0.98, hopper.hidden)


def test_resolve_config_keeps_settings_stored_without_suite_preset():
    stored = get_stored_settings(resolve_config(Config(env="gymnasium:Ant-v5"), env_preset=False))
    assert get_stored_settings(resolve_config(Config.from_stored_settings(stored))) == stored
