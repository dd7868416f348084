import os
from contextlib import closing

import gymnax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnax.wrappers import LogWrapper

from jaxpg.envs.registry import make_environment
from jaxpg.envs.rendering import HEADLESS_VARIABLES, render_observation
from jaxpg.envs.spaces import Spaces


def test_render_observation_keeps_bytes_in_every_layout():
    frame = np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)
    channels_first = np.moveaxis(frame, -1, 0)
    for observation in (frame, channels_first, np.stack([~frame, frame]), np.stack([~channels_first, channels_first])):
        spaces = Spaces.of(Box(0, 255, observation.shape, np.uint8), Discrete(2))
        np.testing.assert_array_equal(render_observation(spaces, observation), frame)


def test_render_observation_gives_each_channel_its_own_color():
    grid = np.zeros((10, 10, 7))
    grid[0, range(7), range(7)] = 1
    frame = render_observation(Spaces.of(Box(0, 1, grid.shape), Discrete(2)), grid)
    assert len(np.unique(frame[0], axis=0)) == 8
    assert not frame[1:].any()


@pytest.mark.parametrize("source", ["gymnasium:CartPole-v1", lambda: LogWrapper(gymnax.make("CartPole-v1")[0])])
def test_renderer_leaves_environment_variables_unchanged(source, monkeypatch):
    pytest.importorskip("pygame")
    for name in HEADLESS_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    variables = dict(os.environ)
    with closing(make_environment(source, time_limit=2, check=False).make_renderer(seed=0)) as renderer:
        assert [renderer.step(0) for _ in range(2)] == [(1, False), (1, True)]
        assert renderer.render_frame().shape == (400, 600, 3)
    assert dict(os.environ) == variables
