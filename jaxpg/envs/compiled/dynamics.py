"""One environment as pure functions without auto-reset: what a JAX suite's adapter has to provide."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import gymnasium
import jax
import numpy as np
from jax import Array

from jaxpg.envs import rendering
from jaxpg.envs.protocol import EnvState
from jaxpg.envs.spaces import RawAction, RawObservation, Space, Spaces

type FrameFunction = Callable[[EnvState], object]
"""Maps a state to an RGB(A) array."""


class StepResult(NamedTuple):
    """One step of one environment."""

    state: EnvState
    observation: RawObservation
    reward: Array
    terminated: Array
    truncated: Array


class Dynamics(abc.ABC):
    """A single environment. Keys are raw `uint32` keys, as from `jax.random.PRNGKey`, which every suite accepts."""

    time_limit: int | None = None
    """The episode length at which `CompiledEnvironment` truncates, or None if the environment declares none."""
    fps: float = rendering.DEFAULT_FPS

    @abc.abstractmethod
    def read_spaces(self, observation: RawObservation, critic_keys: tuple[str, ...]) -> Spaces:
        """Return the spaces, given the shapes and dtypes of an `observation` and the keys for the critic only."""

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[EnvState, RawObservation]:
        """Return an initial state and its observation."""

    @abc.abstractmethod
    def step(self, key: Array, state: EnvState, action: RawAction) -> StepResult:
        """Apply `action`. The observation must precede any reset if the episode is truncated."""

    @abc.abstractmethod
    def open_renderer(self) -> AbstractContextManager[FrameFunction | None]:
        """Provide the function that renders a state, or None if the environment has no renderer."""


def infer_observation_space(observation: RawObservation) -> Space:
    """Return unbounded spaces with the structure of an observation, whose leaves have a `shape` and a `dtype`."""
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    if isinstance(observation, jax.ShapeDtypeStruct):
        if observation.dtype == np.uint8:
            return gymnasium.spaces.Box(0, 255, observation.shape, np.uint8)
        return gymnasium.spaces.Box(-np.inf, np.inf, observation.shape)
    if isinstance(observation, tuple | list):
        return gymnasium.spaces.Tuple(map(infer_observation_space, observation))
    if not isinstance(observation, Mapping):
        observation = {field.name: getattr(observation, field.name) for field in dataclasses.fields(observation)}
    return gymnasium.spaces.Dict({key: infer_observation_space(value) for key, value in observation.items()})


def copy_with_attributes[T](instance: T, **attributes: object) -> T:
    """Return a shallow copy with `attributes` replaced. `copy.copy` recurses without end in some wrappers."""
    duplicate = object.__new__(type(instance))
    vars(duplicate).update(vars(instance), **attributes)
    return duplicate
