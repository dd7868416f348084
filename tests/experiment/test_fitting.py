import gymnasium
import jax
import numpy as np
import pytest

import jaxpg
from jaxpg.experiment.group_trainer import clear_program_cache
from jaxpg.parallel import memory
from jaxpg.parallel.compiling import get_compiler_options
from tests.helpers import get_weights, make_small_config


def test_fit_solves_cartpole_by_default(optimized):
    result = jaxpg.fit()
    assert result.runs[0]["best_eval_return"] >= 475
    policy, env, returns = result.policy(), gymnasium.make("CartPole-v1"), []
    for seed in range(20):
        (observation, _), done, total = env.reset(seed=seed), False, 0
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            done, total = terminated or truncated, total + reward
        returns.append(total)
    assert np.mean(returns) >= 475


def test_fit_solves_pendulum(optimized):
    assert jaxpg.fit(jaxpg.Config(env="Pendulum-v1")).runs[0]["best_eval_return"] >= -200


@pytest.mark.parametrize("algo", ["reinforce", "baseline", "uaas"])
def test_episodic_presets_solve_cartpole_within_each_runs_budget(algo, optimized):
    result = jaxpg.fit(jaxpg.Config(algo=algo, seeds=4))
    assert np.median([run["best_eval_return"] for run in result.runs]) >= 475
    overshoot = np.array([run["steps"] for run in result.runs]) - result.config.steps
    assert ((overshoot >= 0) & (overshoot < 500 * result.config.num_envs)).all()


@pytest.mark.parametrize("algo", ["ppo", "uaas"])
def test_fit_is_reproducible_and_independent_of_the_population(algo):
    single = jaxpg.fit(make_small_config(algo=algo, seed=2, steps=256))
    np.testing.assert_array_equal(
        get_weights(single), get_weights(jaxpg.fit(make_small_config(algo=algo, seed=2, steps=256)))
    )
    population_result = jaxpg.fit(make_small_config(algo=algo, seeds=5, steps=256))
    np.testing.assert_allclose(get_weights(population_result, 2), get_weights(single), atol=1e-5)
    assert population_result.runs[2]["steps"] == single.runs[0]["steps"]
    assert np.abs(get_weights(population_result, 1) - get_weights(single)).max() > 0.1


def test_fit_compiles_nothing_after_training_starts():
    clear_program_cache()
    events, event_counts = [], []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    jaxpg.fit(
        make_small_config(algo="uaas", eval_every=512, steps=2048),
        callback=lambda row: event_counts.append(len(events)),
    )
    assert len(event_counts) > 4 and any("compile" in event for event in events)
    assert event_counts[0] == len(events)


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        ({"algo": "reinforce", "variant": "flat"}, [64] * 4),
        ({"algo": "reinforce", "variant": "uaas-returns"}, [64] * 2),
        ({"algo": "baseline", "advantage": "gae"}, [64] * 2),
        ({"algo": "uaas"}, [64] * 2),
        ({"algo": "ppo"}, [256, 128]),
    ],
    ids=str,
)
def test_published_updaters_use_one_episode_per_update(settings, width):
    result = jaxpg.fit(jaxpg.Config(as_published=True, episodes=20, eval_episodes=2, **settings))
    assert list(result.config.hidden) == width and result.runs[0]["status"] == "ok"
    np.testing.assert_array_equal(result.metrics["updates"], np.arange(1, 21))
    np.testing.assert_array_equal(result.metrics["step"], np.cumsum(result.metrics["length"]))


def test_fit_reuses_its_programs_when_only_numbers_change():
    expected = jaxpg.fit(make_small_config(lr=1e-2, seed=3))
    other = jaxpg.fit(make_small_config(lr=1e-3, gamma=0.9, steps=512))
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    actual = jaxpg.fit(make_small_config(lr=1e-2, seed=3))
    assert not [event for event in events if "backend_compile" in event]
    np.testing.assert_array_equal(get_weights(actual), get_weights(expected))
    assert not np.allclose(get_weights(other), get_weights(expected))


@pytest.mark.parametrize(("setting", "expected"), [("default", "highest"), ("high", "high")])
def test_fit_overrides_the_users_precision_only_on_request_and_restores_all_settings(setting, expected):
    settings_before, precisions = dict(jax.config.values), set()
    config = make_small_config(precision=setting, deterministic=True)
    result = jaxpg.fit(config, lambda row: precisions.add(jax.config.jax_default_matmul_precision))
    result.evaluate(4)
    assert precisions == {expected} and result.summary["precision"] == setting
    assert dict(jax.config.values) == settings_before


def test_get_compiler_options_makes_only_a_gpu_deterministic():
    assert get_compiler_options("gpu", True)["xla_gpu_deterministic_ops"]
    assert "xla_gpu_deterministic_ops" not in get_compiler_options("gpu", False) | get_compiler_options("cpu", True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_envs": 1_000_000}, r"One update needs about [\d.]+ GiB"),
        ({"hidden": [16_384] * 4}, r"The state of these runs needs about [\d.]+ GiB"),
        ({"eval_episodes": 100_000, "seeds": 1000}, "100,000,000 episodes"),
        ({"env": "gymnasium:CartPole-v1", "num_envs": 1_000_000}, "16,384 copies"),
    ],
    ids=str,
)
def test_fit_rejects_an_oversized_request_with_an_estimate(settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: 2 * 2**30)
    with pytest.raises(jaxpg.UserError, match=message):
        jaxpg.fit(jaxpg.Config(**settings, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()
