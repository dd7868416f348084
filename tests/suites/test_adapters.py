"""What is specific to Brax, Playground or Jumanji, and the commands on each."""

import json

import jax
import jumanji
import numpy as np
import pytest
import torch
from brax import envs as brax_envs
from jumanji import wrappers as jumanji_wrappers
from mujoco_playground import wrapper as playground_wrapper

import jaxpg
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.stepping import KEY, run_steps
from tests.helpers import get_weights, make_small_config
from tests.suites.commands import run_commands
from tests.suites.slider import Slider, make_randomized_slider, randomize_mass
from tests.support import CallbackError, make_failing_callback


def test_playground_randomizes_each_episode_and_shows_the_mass_to_the_critic():
    source = Slider()
    env = make_environment(source, {"domain_randomization": randomize_mass, "episode_length": 1})
    steps = run_steps(env, 4, count=3, action=1.0)
    masses, velocities = steps.time_step.observation.critic_only[..., 0], steps.time_step.observation.actor[..., 1]
    assert env.spaces.sizes[:2] == (2, 3) and len(np.unique(masses)) == masses.size
    np.testing.assert_allclose(velocities, source.dt / masses, rtol=1e-6)
    assert source.mjx_model.body_mass[1] == 1


def test_physics_uses_highest_matmul_precision():
    with jax.default_matmul_precision("bfloat16"):
        env = make_environment(Slider, check=False)
        program = str(jax.make_jaxpr(lambda: env.step(env.reset(KEY, 1)[0], np.zeros((1, 1), np.float32), KEY))())
    assert program.count("dot_general") == program.count("precision=(Precision.HIGHEST") == 2


def test_compiled_environment_resets_only_when_a_cached_start_is_missing():
    calls = []

    class CountedSlider(Slider):
        def reset(self, rng):
            jax.debug.callback(lambda: calls.append(None))
            return super().reset(rng)

    steps = run_steps(make_environment(CountedSlider, {"episode_length": 20}, check=False), 100, count=32, action=0.2)
    jax.effects_barrier()
    steps_with_reset = (steps.time_step.terminated | steps.time_step.truncated).any(1).sum()
    assert 1 < len(calls) < steps_with_reset / 3


def test_training_wrappers_are_removed():
    assert make_environment(brax_envs.create("fast", episode_length=7, batch_size=2)).time_limit == 7
    assert make_environment(playground_wrapper.wrap_for_brax_training(Slider(), 9), check=False).time_limit == 9
    snake = jumanji.make("Snake-v1")
    assert make_environment(jumanji_wrappers.AutoResetWrapper(snake), check=False).dynamics.env is snake


def test_playground_name_steps_mjx_and_resets_to_new_states():
    env = make_environment("playground:CartpoleBalance", {"episode_length": 2})
    steps = run_steps(env, 4, count=2, action=1.0)
    assert env.spaces.sizes[:3] == (5, 5, 1) and steps.time_step.truncated[:, 0].tolist() == [False, True] * 2
    assert (steps.time_step.reward > 0).all() and len(np.unique(steps.next_observation.actor[1::2, :, 0])) == 4


@pytest.mark.parametrize(
    ("make_source", "params", "message"),
    [
        (lambda: "brax:anty", {}, "Did you mean 'ant'"),
        (lambda: "brax:ant", {"backnd": "spring"}, "Did you mean 'backend'"),
        (lambda: "brax:fast", {"episode_length": 0}, "at least 1"),
        (lambda: "jumanji:Snak", {}, "Did you mean 'Snake-v1'"),
        (lambda: "playground:CheetaRun", {}, "Did you mean 'CheetahRun'"),
        (lambda: "playground:CartpoleBalance", {"ctrl_d": 1}, "Did you mean 'ctrl_dt'"),
        (lambda: "playground:CartpoleBalance", {"action_repeat": 2}, "--action-repeat"),
        (Slider, {"domain_randomization": True}, "no domain randomizer"),
        (lambda: brax_envs.create("fast", action_repeat=2), {}, "--action-repeat 2"),
        (lambda: brax_envs.Wrapper(brax_envs.create("fast")), {}, "encloses AutoResetWrapper"),
    ],
)
def test_make_environment_names_the_invalid_input(make_source, params, message):
    with pytest.raises(UserError, match=message):
        make_environment(make_source(), params)


def test_action_repeat_stops_before_a_masked_action():
    # Moving right reaches the wall, where Snake would terminate.
    env = make_environment("jumanji:Snake", {"num_rows": 2, "num_cols": 50}, action_repeat=64)
    steps = run_steps(env, 1, count=4, action=1)
    can_move_right = steps.first_observation.mask[:, 1]
    assert can_move_right.any() and not steps.time_step.terminated[0, can_move_right].any()
    assert not steps.next_observation.mask[0, can_move_right, 1].any()


def test_jumanji_policy_and_export_take_only_legal_combinations(tmp_path):
    params = {"num_rows": 4, "num_cols": 5, "time_limit": 3}
    result = jaxpg.fit(make_small_config(env="jumanji:Tetris", env_param=params, steps=128, out=tmp_path / "run"))
    exported = run_commands(tmp_path / "run")
    observation = jax.jit(jax.vmap(jumanji.make("Tetris-v0", **params).reset))(jax.random.split(KEY, 64))[1].observation
    actions = result.policy().act(observation, greedy=False)
    assert actions.shape == (64, 2) and len(np.unique(actions, axis=0)) > 8
    assert np.asarray(observation.action_mask)[np.arange(64), *actions.T].all()
    tensors = {name: torch.tensor(np.asarray(value)) for name, value in sorted(observation._asdict().items())}
    np.testing.assert_array_equal(exported(tensors), result.policy().act(observation))


def test_playground_sweep_with_stacked_frames_resumes_exactly_and_exports(tmp_path):
    reference = f"{make_randomized_slider.__module__}:make_randomized_slider"
    config = make_small_config(env=reference, seeds=2, sweep={"lr": [1e-3, 1e-2]}, frame_stack=3, action_repeat=2)
    config = config.replace(checkpoint_seconds=0)
    expected = jaxpg.fit(config)
    with pytest.raises(CallbackError):
        jaxpg.fit(config.replace(out=tmp_path / "run"), callback=make_failing_callback(512))
    resumed = jaxpg.resume(tmp_path / "run", trust_code=True)
    np.testing.assert_array_equal(get_weights(resumed, 3), get_weights(expected, 3))
    assert len(json.loads((tmp_path / "run" / "summary.json").read_text())["runs"]) == 4
    exported = run_commands(tmp_path / "run", "--trust-code")
    frames = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
    actions = resumed.policy().act({"state": frames})
    np.testing.assert_allclose(exported({"state": torch.tensor(frames)}), actions, atol=1e-5)


def test_brax_renderer_shows_motion():
    renderer = make_environment("brax:inverted_pendulum", {"backend": "spring"}).make_renderer(0)
    first_frame = renderer.render_frame()
    renderer.step(np.ones(1, np.float32))
    assert first_frame.shape == (240, 320, 3) and (renderer.render_frame() != first_frame).any()
    renderer.close()
