"""Base classes that delegate to an inner `Environment` or `Renderer`."""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np
from jax import Array

from jaxpg.envs.protocol import Environment, EnvNoise, Renderer


class EnvironmentWrapper:
    """Delegates the attributes and methods that do not reset, step or render."""

    def __init__(self, inner: Environment) -> None:
        self.inner, self.spaces = inner, inner.spaces
        self.time_limit, self.has_time_limit = inner.time_limit, inner.has_time_limit
        self.on_host, self.keeps_state, self.traceable_params = inner.on_host, inner.keeps_state, inner.traceable_params
        self.can_pause = getattr(inner, "can_pause", True)

    def with_params(self, params: Mapping[str, Array]) -> Self:
        wrapper = copy.copy(self)
        wrapper.inner = self.inner.with_params(params)
        return wrapper

    def sample_noise(self, key: Array, step_count: int, count: int) -> EnvNoise:
        return self.inner.sample_noise(key, step_count, count)

    def close(self) -> None:
        self.inner.close()

    def raise_pending_error(self) -> None:
        self.inner.raise_pending_error()

    def compute_fingerprint(self) -> list[float] | None:
        return self.inner.compute_fingerprint()


class RendererWrapper:
    """Delegates everything but `step`."""

    def __init__(self, inner: Renderer) -> None:
        self.inner, self.observation, self.fps = inner, inner.observation, inner.fps

    def render_frame(self) -> np.ndarray:
        return self.inner.render_frame()

    def close(self) -> None:
        self.inner.close()
