"""Frame stacking around any `Environment`: the policy observes the last few observations of its episode."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpg.envs.protocol import Environment, EnvNoise, EnvState, Renderer, TimeStep
from jaxpg.envs.spaces import Field, RawAction, RawObservation, Spaces
from jaxpg.envs.wrapper import EnvironmentWrapper, RendererWrapper
from jaxpg.maths.loops import tree_where
from jaxpg.networks.model import Observation


class FrameStackState(NamedTuple):
    """The inner environment's state, and the stacked observation that belongs to it."""

    inner: EnvState
    observation: Observation


class FrameStack(EnvironmentWrapper):
    """Gives each array of the observation but the action mask a leading axis of `frame_count` frames, oldest first.

    An episode's first observation fills the frames before it.
    """

    def __init__(self, inner: Environment, frame_count: int) -> None:
        super().__init__(inner)
        self.frame_count = frame_count
        self.spaces = inner.spaces._replace(
            actor=tuple(_stack_field(field, frame_count) for field in inner.spaces.actor),
            critic_only=tuple(_stack_field(field, frame_count) for field in inner.spaces.critic_only),
        )

    def with_spaces(self, spaces: Spaces) -> "FrameStack":
        # Only format-1 runs have another layout, and they have no stacked frames.
        spaces.require_compatible(self.spaces)
        return self

    def reset(self, key: Array, count: int) -> tuple[FrameStackState, Observation]:
        state, frame = self.inner.reset(key, count)
        observation = self._repeat_frame(frame)
        return FrameStackState(state, observation), observation

    def step_and_reset(
        self, state: FrameStackState, action: Array, noise: EnvNoise
    ) -> tuple[FrameStackState, Observation, TimeStep]:
        inner_state, frame, time_step = self.inner.step_and_reset(state.inner, action, noise)
        stacked = self._append_frame(state.observation, time_step.observation)
        observation = tree_where(time_step.terminated | time_step.truncated, self._repeat_frame(frame), stacked)
        return FrameStackState(inner_state, observation), observation, time_step._replace(observation=stacked)

    def step(self, state: FrameStackState, action: Array, key: Array) -> tuple[FrameStackState, TimeStep]:
        inner_state, time_step = self.inner.step(state.inner, action, key)
        stacked = self._append_frame(state.observation, time_step.observation)
        return FrameStackState(inner_state, stacked), time_step._replace(observation=stacked)

    def make_renderer(self, seed: int) -> "FrameStackRenderer":
        return FrameStackRenderer(self.inner.make_renderer(seed), self.inner.spaces, self.frame_count)

    def _repeat_frame(self, frame: Observation) -> Observation:
        def repeat_features(fields: Sequence[Field], features: Array) -> Array:
            return jnp.concatenate([jnp.tile(part, self.frame_count) for part in _split_fields(features, fields)], 1)

        spaces = self.inner.spaces
        critic_only = None if frame.critic_only is None else repeat_features(spaces.critic_only, frame.critic_only)
        return Observation(repeat_features(spaces.actor, frame.actor), critic_only, frame.mask)

    def _append_frame(self, stack: Observation, frame: Observation) -> Observation:
        def append_features(fields: Sequence[Field], stacked: Array, features: Array) -> Array:
            pairs = zip(_split_fields(stacked, fields, self.frame_count), _split_fields(features, fields), strict=True)
            return jnp.concatenate([part for old, new in pairs for part in (old[:, new.shape[1] :], new)], 1)

        spaces, critic_only = self.inner.spaces, None
        if stack.critic_only is not None and frame.critic_only is not None:
            critic_only = append_features(spaces.critic_only, stack.critic_only, frame.critic_only)
        return Observation(append_features(spaces.actor, stack.actor, frame.actor), critic_only, frame.mask)


class FrameStackRenderer(RendererWrapper):
    """A `Renderer` whose observation is stacked."""

    def __init__(self, inner: Renderer, spaces: Spaces, frame_count: int) -> None:
        super().__init__(inner)
        self._spaces = spaces
        self._frames = {field: deque([self._copy_value(field)] * frame_count, frame_count) for field in spaces.actor}
        self.observation = self._stack_frames()

    def step(self, action: RawAction) -> tuple[float, bool]:
        result = self.inner.step(action)
        for field, frames in self._frames.items():
            frames.append(self._copy_value(field))
        self.observation = self._stack_frames()
        return result

    def _copy_value(self, field: Field) -> np.ndarray:
        """A simulator may overwrite the array that it returned."""
        return np.array(field.get_value(self.inner.observation))

    def _stack_frames(self) -> RawObservation:
        values = {field.path: np.stack(frames) for field, frames in self._frames.items()}
        values |= {field.path: self._copy_value(field) for field in self._spaces.mask}
        root: dict[object, RawObservation] = {}
        for path, value in values.items():
            node, keys = root, (None, *path)
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node[keys[-1]] = value
        return root[None]


def _stack_field(field: Field, frame_count: int) -> Field:
    """The frames of an image become further channels."""
    channel_axes = None
    if field.is_image:
        channel_axes = (0, *(axis + 1 for axis in field.get_image_layout()[1] if axis < len(field.shape)))
    return field._replace(
        shape=(frame_count, *field.shape),
        choices=field.choices * frame_count,
        starts=field.starts * frame_count,
        channel_axes=channel_axes,
    )


def _split_fields(features: Array, fields: Sequence[Field], frame_count: int = 1) -> list[Array]:
    return jnp.split(features, np.cumsum([field.size * frame_count for field in fields[:-1]], dtype=int), 1)
