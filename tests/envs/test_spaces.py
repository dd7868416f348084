import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from jaxpg.envs.registry import make_environment
from jaxpg.envs.spaces import Spaces
from jaxpg.envs.validation import check_observation
from jaxpg.errors import UserError

VECTOR = Box(-1, 1, (2,))


def make_image_spaces(shape):
    return Spaces.of(Box(0, 255, shape, np.uint8), Discrete(2))


def store_as_format_1(spaces):
    *groups, actions = json.loads(json.dumps(spaces))
    return Spaces.from_json([*([field[:5] for field in group] for group in groups), actions])


def test_encode_flattens_nested_spaces_with_images_first():
    space = Dict(a=Tuple([Discrete(2, start=4), MultiDiscrete([2, 3])]), screen=Box(0, 255, (1, 2, 1), np.uint8))
    spaces = Spaces.of(space, Discrete(2))
    features = spaces.encode({"a": (5, np.array([0, 2])), "screen": np.uint8([[[255], [51]]])}, np).actor
    np.testing.assert_allclose(features, [1, 0.2, 0, 1, 1, 0, 0, 0, 1], rtol=1e-6)
    assert spaces.sizes.image == (1, 2, 1)
    assert Spaces.from_json(json.loads(json.dumps(spaces))) == spaces


@pytest.mark.parametrize(
    ("shape", "channel_axes"),
    [
        ((84, 84, 4), (2,)),
        ((210, 160, 3), (2,)),
        ((10, 10, 7), (2,)),
        ((10, 10, 10), (2,)),
        ((8, 8, 12), (2,)),
        ((4, 84, 84), (0,)),
        ((9, 32, 32), (0,)),
        ((12, 210, 160), (0,)),
        ((112, 8, 8), (0,)),
        ((4, 32, 32, 3), (0, 3)),
        ((4, 84, 84, 1), (0, 3)),
        ((4, 3, 32, 48), (0, 1)),
    ],
)
def test_image_layout_finds_the_channel_axes(shape, channel_axes):
    spaces = make_image_spaces(shape)
    assert spaces.actor[0].get_image_layout() == (shape, channel_axes)
    assert spaces.has_large_image


@pytest.mark.parametrize("shape", [(64,), (10, 10), (4, 5, 2), (2, 3, 4, 5), (2, 2, 9, 9, 3)])
def test_has_large_image_is_false_for_other_arrays(shape):
    assert not make_image_spaces(shape).has_large_image


def test_with_layout_keeps_the_layout_of_format_1():
    for shape, channel_axes in [((9, 32, 32), (2,)), ((4, 32, 32), (0,))]:
        spaces = make_image_spaces(shape)
        assert spaces.with_layout(store_as_format_1(spaces)).actor[0].get_image_layout() == (shape, channel_axes)
    spaces = Spaces.of(Dict(fuel=VECTOR, frames=Box(0, 1, (2, 8, 8, 3)), angle=VECTOR), Discrete(2))
    stored = store_as_format_1(spaces._replace(actor=tuple(sorted(spaces.actor))))
    assert [field.path for field in spaces.with_layout(stored).actor] == [("angle",), ("frames",), ("fuel",)]
    assert spaces.has_large_image and store_as_format_1(spaces).sizes.image is None


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_decode_returns_elements_of_the_action_space(dtype):
    rng = np.random.default_rng(0)
    for _ in range(50):
        low = rng.normal(size=(2, 3)) * 10.0 ** rng.integers(-2, 3)
        space = Box(low.astype(dtype), (low + 1.1 + rng.random((2, 3))).astype(dtype), dtype=dtype)
        samples = 2 * rng.normal(size=(8, 6)).astype(np.float32)
        assert all(map(space.contains, Spaces.of(VECTOR, space).actions.decode(samples, np)))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"])
def test_require_compatible_accepts_the_same_task_in_both_suites(name):
    compiled, host = make_environment(name), make_environment(f"gymnasium:{name}")
    assert compiled.with_spaces(host.spaces).spaces == host.spaces._replace(actions=compiled.spaces.actions)
    assert host.with_spaces(compiled.spaces).spaces.actions.dtype == gymnasium.make(name).action_space.dtype


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (Box(-1, 1, (3,)), VECTOR, r"observation is of shape \(2,\) for the policy, but of shape \(3,\) in"),
        (Box(0, 255, (2,), np.uint8), VECTOR, "in bytes"),
        (Dict(position=VECTOR), VECTOR, "but absent in the environment"),
        (VECTOR, Discrete(2), "action_space is continuous of size 2 for the policy, but discrete"),
        (VECTOR, Box(-1, 2, (2,)), r"action_space.high is \[1, 1\] for the policy, but \[2, 2\]"),
    ],
)
def test_require_compatible_names_the_difference(observation_space, action_space, message):
    with pytest.raises(UserError, match=message):
        Spaces.of(VECTOR, VECTOR).require_compatible(Spaces.of(observation_space, action_space))


def test_check_observation_requires_a_legal_choice_for_each_action_entry():
    spaces = Spaces.of(Dict(position=VECTOR, action_mask=MultiBinary(5)), MultiDiscrete([2, 3]))
    observation = {"position": np.zeros(2), "action_mask": np.int8([1, 1, 0, 0, 0])}
    check_observation("step", spaces, observation, is_final=True)
    with pytest.raises(UserError, match="no legal action"):
        check_observation("step", spaces, observation)
