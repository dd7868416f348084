"""The parts of rendering that every suite shares."""

import colorsys
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jaxpg.envs.spaces import RawObservation, Spaces
from jaxpg.errors import UserError

DEFAULT_FPS = 12
MIN_VISIBLE_SIDE = 3
# Without these, pygame prints a banner and opens a display and an audio device.
HEADLESS_VARIABLES = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


@contextmanager
def use_headless_drivers() -> Iterator[None]:
    """Within the block, set each of `HEADLESS_VARIABLES` that the user has not set."""
    added = {name: value for name, value in HEADLESS_VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def has_visible_image(spaces: Spaces) -> bool:
    """Return whether the observation begins with an image that is large enough to show."""
    field = spaces.actor[0]
    return field.is_image and sorted(field.shape)[-2] >= MIN_VISIBLE_SIDE


def render_observation(spaces: Spaces, observation: RawObservation) -> np.ndarray:
    """Convert an image observation to a uint8 frame of shape (height, width, 3).

    Bytes keep their values, and a stack shows its last frame. Otherwise each channel is a layer with its own color,
    and later channels cover earlier ones.
    """
    field = spaces.actor[0]
    shape, channel_axes = field.get_image_layout()
    image = np.moveaxis(np.asarray(field.encode(observation, np)).reshape(shape), channel_axes, range(2, len(shape)))
    image = image[:, :, -1] if image.ndim == 4 else image
    channel_count = image.shape[-1]
    if field.scale != 1:
        # Any count but 3 is a stack of grayscale frames.
        return np.round(255 * (image if channel_count == 3 else image[..., [-1] * 3])).astype(np.uint8)
    low = min(image.min(), 0)
    opacity = (image - low) / max(image.max() - low, 1)
    frame = np.zeros((*image.shape[:2], 3))
    for channel in range(channel_count):
        color = colorsys.hsv_to_rgb((0.55 + 0.618 * channel) % 1, 0.7 * (channel_count > 1), 255)
        frame += opacity[..., [channel]] * (color - frame)
    return frame.astype(np.uint8)


def capture_figure(render: Callable[[], object], dpi: float | None = None) -> object:
    """Call `render` without opening a window, and return the pixels of the figure it creates, or else its result."""
    import matplotlib
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    previous_numbers, previous_backend = set(pyplot.get_fignums()), matplotlib.get_backend()
    pyplot.switch_backend("agg")
    try:
        with matplotlib.rc_context({"figure.dpi": dpi} if dpi else {}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
            frame = render()
        for number in set(pyplot.get_fignums()) - previous_numbers:
            figure = pyplot.figure(number)
            pyplot.close(figure)
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            frame = np.array(canvas.buffer_rgba())
    finally:
        pyplot.switch_backend(previous_backend)
    return frame


def check_frame(frame: object) -> np.ndarray:
    """Return the result of an environment's `render` as an array, or raise a `UserError` if it is no RGB(A) image."""
    shape: tuple[int, ...] = getattr(frame, "shape", ())
    if len(shape) != 3 or shape[-1] not in (3, 4):
        raise UserError(
            f"The environment's render returned a {type(frame).__name__} of shape {shape}. Return a uint8 array of"
            " shape (height, width, 3)."
        )
    return np.asarray(frame)


def make_render_error(reason: str) -> UserError:
    """Return the error for an environment that has no renderer, for `reason`, and no image observation."""
    return UserError(f"The environment cannot be rendered: {reason}, and its observation is not an image. Omit --gif.")
