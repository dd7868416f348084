"""Offscreen rendering of a MuJoCo model."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

import mujoco
import numpy as np
from jax import Array
from mujoco.rendering.classic import gl_context

from jaxpg.envs.compiled.dynamics import FrameFunction
from jaxpg.envs.protocol import EnvState
from jaxpg.errors import UserError, summarize_exception

FRAME_HEIGHT, FRAME_WIDTH = 240, 320


@contextmanager
def open_mujoco_renderer(
    model: mujoco.MjModel, get_pose: Callable[[EnvState], Mapping[str, Array]]
) -> Iterator[FrameFunction]:
    """Provide a function that renders a state through the model's first camera, or the free one if it has none.

    Args:
        model: The model to draw.
        get_pose: Maps a state to values of `mujoco.MjData` by attribute name, such as "qpos".

    Raises:
        UserError: No OpenGL context can be created.
    """
    data = mujoco.MjData(model)

    def render_state(state: EnvState) -> np.ndarray:
        for name, value in get_pose(state).items():
            getattr(data, name)[...] = value
        mujoco.mj_forward(model, data)
        renderer.update_scene(data, camera=0 if model.ncam else -1)
        # These effects take most of a software renderer's time.
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[flag] = False
        return renderer.render()

    with closing(_create_renderer(model)) as renderer:
        yield render_state


def _create_renderer(model: mujoco.MjModel) -> mujoco.Renderer:
    """Use EGL on Linux without a display, unless MUJOCO_GL names a backend. MuJoCo reads that only on import."""
    default_class = getattr(gl_context, "GLContext", None)
    try:
        if sys.platform == "linux" and not any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))):
            from mujoco import egl

            gl_context.GLContext = egl.GLContext
        return mujoco.Renderer(model, FRAME_HEIGHT, FRAME_WIDTH)
    except Exception as error:
        raise UserError(
            f"MuJoCo could not create an OpenGL context: {summarize_exception(error)} Install EGL (on Debian: apt"
            " install libegl1 libgl1-mesa-dri), select another backend with MUJOCO_GL, or omit --gif."
        ) from error
    finally:
        gl_context.GLContext = default_class
