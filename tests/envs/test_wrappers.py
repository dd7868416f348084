"""Frame stacking and action repeat."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation

from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.legacy import AutoResetWalk
from tests.envs.probes import Counting, Doors, Probe
from tests.envs.stepping import KEY, run_steps


def test_frame_stack_equals_gymnasium_wrapper():
    actual = run_steps(make_environment(Counting, frame_stack=3), 9)
    expected = run_steps(make_environment(lambda: FrameStackObservation(Counting(), 3)), 9)
    jax.tree.map(np.testing.assert_array_equal, actual._replace(state=None), expected)


def test_frame_stack_features_equal_the_encoding_of_stacked_observations():
    env = make_environment(Doors, critic_keys=["answer"], frame_stack=2)
    state, first = jax.block_until_ready(env.reset(KEY, 1))
    _, time_step = env.step(state, np.int32([3]), KEY)
    (cue, _), noise = first.actor[0, :6].reshape(2, 3).argmax(1) - 1, time_step.observation.actor[0, 6:].reshape(2, 2)
    np.testing.assert_array_equal(noise[0], first.actor[0, 6:8])
    stacked = {"cue": [cue, -1], "noise": noise, "answer": [cue, cue], "action_mask": time_step.observation.mask[0]}
    encoded = env.spaces.encode(stacked, np)
    jax.tree.map(lambda rows, row: np.testing.assert_array_equal(rows[0], row), time_step.observation, encoded)


@pytest.mark.parametrize(
    ("shape", "channel_axes"),
    [((9, 10), (0,)), ((10, 10, 7), (0, 3)), ((3, 10, 10), (0, 1)), ((2, 9, 9, 3), (0, 1, 4))],
)
def test_frame_stack_adds_channels_to_an_image(shape, channel_axes):
    source = type("Image", (Counting,), {"observation_space": Box(0, 1, shape), "action_space": Discrete(2)})
    sizes = make_environment(source, check=False, frame_stack=12).spaces.sizes
    assert (sizes.image, sizes.channel_axes) == ((12, *shape), channel_axes)


def test_renderer_stacks_frames_and_repeats_actions():
    renderer = make_environment("Catch-bsuite", frame_stack=2, action_repeat=4).make_renderer(0)
    for expected_rows, expected_done in [([0, 4], False), ([4, 8], False)]:
        assert renderer.step(1)[1] == expected_done
        assert renderer.observation.sum(2).argmax(1).tolist() == expected_rows
    assert renderer.step(1)[1] and renderer.render_frame().shape == (10, 5, 3)


@pytest.mark.parametrize(
    ("repeat_count", "rewards", "times"), [(2, [2, 1, 2, 2, 1], [2, 3, 2, 4, 5]), (4, [3, 4, 1], [3, 4, 5])]
)
def test_action_repeat_stops_at_the_end_of_a_host_episode(repeat_count, rewards, times):
    steps = run_steps(make_environment(Counting, action_repeat=repeat_count), len(times), count=2)
    assert steps.time_step.reward[:, 1].tolist() == rewards
    assert steps.time_step.observation.actor[:, 1, 0].tolist() == times
    assert steps.time_step.terminated[:, 1].sum() == steps.time_step.truncated[:, 1].sum() == 1
    assert steps.next_observation.actor[-1, 1].tolist() == [0, 2]


@pytest.mark.parametrize("source", [Probe(lambda cue, time, action: (1, False), 4, True), AutoResetWalk()])
def test_action_repeat_stops_at_the_end_of_a_compiled_episode(source):
    env = make_environment(source, check=False, action_repeat=3)
    steps = run_steps(env, 4, count=2)
    assert env.time_limit == 2 and steps.time_step.truncated[:, 1].tolist() == [False, True] * 2
    assert steps.time_step.observation.actor[:, 1, 1].tolist() == [3, 4] * 2
    assert steps.next_observation.actor[:, 1, 1].tolist() == [3, 0] * 2
    np.testing.assert_allclose(steps.time_step.reward[::2], 3 * steps.time_step.reward[1::2], rtol=1e-6)


def test_action_repeat_rejects_a_host_environment_with_a_mask():
    with pytest.raises(UserError, match="action_mask"):
        make_environment(Doors, action_repeat=2)
