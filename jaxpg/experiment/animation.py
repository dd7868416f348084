"""One episode of a policy as a GIF."""

import contextlib
import io
from pathlib import Path

import numpy as np
from PIL import Image

from jaxpg.envs.protocol import Environment
from jaxpg.experiment.policy import Policy
from jaxpg.storage.atomic import write_atomically
from jaxpg.storage.outputs import get_signature

MAX_STEP_COUNT = 1000
# Small frames are enlarged by a whole factor to about this many pixels.
TARGET_SIDE_PIXELS = 320
# Browsers slow down frames that are shorter than this.
MIN_FRAME_MS = 20
LAST_FRAME_MS = 1000


def write_gif(path: Path, policy: Policy, env: Environment, greedy: bool, seed: int) -> dict[str, float]:
    """Render an episode, and return its `steps`, its `return` and whether it is the `whole_episode`."""
    hidden_state, episode_return, done = policy.initial_state(), 0.0, False
    with contextlib.closing(env.make_renderer(seed)) as renderer:
        frames = [_convert_frame(renderer.render_frame())]
        while not done and len(frames) <= MAX_STEP_COUNT:
            action, hidden_state = policy.step(renderer.observation, hidden_state, greedy)
            reward, done = renderer.step(action)
            episode_return += reward
            frames.append(_convert_frame(renderer.render_frame()))
    durations = [max(round(1000 / renderer.fps), MIN_FRAME_MS)] * (len(frames) - 1) + [LAST_FRAME_MS]
    buffer, comment = io.BytesIO(), get_signature("evaluate")
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0, comment=comment)
    write_atomically(path, buffer.getvalue())
    return {"steps": len(frames) - 1, "return": episode_return, "whole_episode": done}


def _convert_frame(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    factor = max(TARGET_SIDE_PIXELS // max(image.size), 1)
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
