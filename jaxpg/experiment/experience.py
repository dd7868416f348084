"""Checking the NumPy arrays that a `Learner` is given, and converting them to an updater's batch."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxpg.envs.spaces import Actions, Field, Spaces
from jaxpg.errors import UserError
from jaxpg.networks.model import Observation
from jaxpg.training.batches import BUFFER_BLOCK_LENGTH
from jaxpg.training.observations import check_choices, check_mask, check_numbers, format_field_name, require_all
from jaxpg.types import PyTree
from jaxpg.updaters.protocol import Episodes, Rollout

# Episode buffers grow by this factor, which bounds the number of compiled shapes.
LENGTH_BUCKET_FACTOR = 4

type Reader = Callable[[str, PyTree, tuple[int, ...]], np.ndarray]
"""`read(name, value, item_shape)` returns `value` as a checked array of shape (*batch, *item_shape)."""


class Experience(NamedTuple):
    """The arguments of `Learner.update_policy`, as the user gave them."""

    observation: PyTree
    action: PyTree
    reward: PyTree
    terminated: PyTree
    truncated: PyTree
    next_observation: PyTree
    log_prob: PyTree


def convert_rollout(spaces: Spaces, experience: Experience) -> Rollout:
    """Return raw features of T steps in N environments. `progress` and `memory` are left for the caller."""
    batch_shape = check_numbers("reward", experience.reward).shape
    if len(batch_shape) != 2 or not all(batch_shape):
        raise UserError(f"reward has shape {batch_shape}; expected (T, N), for T steps of N environments.")
    read = _make_reader(batch_shape)
    return _convert_steps(spaces, experience, read, read)


def convert_episodes(spaces: Spaces, experience: Experience, pads_episode_count: bool) -> Episodes:
    """Return raw features of whole episodes, padded with zeros. `progress` is left for the caller.

    The arguments are lists with one entry for each episode, or arrays of shape (T, ...) or (T, N, ...) in which
    `terminated` and `truncated` mark where episodes end.
    """
    reward = experience.reward
    if isinstance(reward, list | tuple) and reward and np.ndim(reward[0]):
        lengths = [len(episode_reward) for episode_reward in reward]
        if not all(lengths):
            raise UserError(f"reward[{lengths.index(0)}] is empty. An episode has at least one step.")
        steps = _convert_steps(spaces, experience, _make_list_reader(lengths), _make_list_reader(lengths, True))
        boundaries = np.cumsum(lengths)
    else:
        batch_shape = check_numbers("reward", reward).shape
        if len(batch_shape) not in (1, 2) or not all(batch_shape):
            raise UserError(f"reward has shape {batch_shape}; expected a list of episodes, (T,) or (T, N).")
        read = _make_reader(batch_shape)
        steps = _convert_steps(spaces, experience, read, read)
        if len(batch_shape) == 2:
            steps = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), steps)
        boundaries = batch_shape[0] * np.arange(1, math.prod(batch_shape[1:]) + 1)
    done = steps.terminated | steps.truncated
    if not done[boundaries - 1].all():
        raise UserError(
            f"The last step of sequence {np.argmin(done[boundaries - 1])} is neither terminated nor truncated, but this"
            " algorithm learns from whole episodes. Set truncated=True where you cut an episode."
        )
    return _pad_episodes(steps, np.flatnonzero(done), pads_episode_count)


def _pad_episodes(steps: Rollout, last_steps: np.ndarray, pads_episode_count: bool) -> Episodes:
    lengths = np.diff(last_steps, prepend=-1)
    buffer_length = BUFFER_BLOCK_LENGTH
    while buffer_length < lengths.max():
        buffer_length *= LENGTH_BUCKET_FACTOR
    column_count = 1 << (len(lengths) - 1).bit_length() if pads_episode_count else len(lengths)
    column = np.repeat(np.arange(len(lengths)), lengths)
    time = np.arange(len(column)) - (last_steps + 1 - lengths)[column]

    def pad_steps(values: np.ndarray) -> np.ndarray:
        padded = np.zeros((buffer_length, column_count, *values.shape[1:]), values.dtype)
        padded[time, column] = values
        return padded

    def pad_columns(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, column_count - len(values))] + [(0, 0)] * (values.ndim - 1))

    observation, action, reward = jax.tree.map(pad_steps, (steps.observation, steps.action, steps.reward))
    terminated, last_observation = jax.tree.map(
        lambda x: pad_columns(x[last_steps]), (steps.terminated, steps.next_observation)
    )
    length = pad_columns(lengths.astype(np.int32))
    return Episodes(observation, action, reward, length, terminated, last_observation, None)  # type: ignore[arg-type]


def _convert_steps(spaces: Spaces, experience: Experience, read: Reader, read_outcome: Reader) -> Rollout:
    observation = _convert_observation(spaces, "observation", experience.observation, read)
    action = _convert_action(spaces.actions, read("action", experience.action, spaces.actions.shape))
    if observation.mask is not None:
        mask = np.asarray(observation.mask)
        check_mask("observation", mask, spaces.actions.choices)
        indices = action.reshape(*mask.shape[:-1], -1)
        offsets = np.cumsum([0, *spaces.actions.choices[:-1]])
        is_allowed = np.take_along_axis(mask, indices + offsets, -1).reshape(action.shape)
        require_all("action", np.asarray(spaces.actions.decode(action, np)), is_allowed, "is masked by action_mask")
    log_prob = None
    if experience.log_prob is not None:
        log_prob = read("log_prob", experience.log_prob, ()).astype(float) + get_log_scale(spaces.actions)
    arrays: tuple[PyTree, ...] = (
        observation,
        action,
        read("reward", experience.reward, ()).astype(float),
        _convert_flags("terminated", read_outcome("terminated", experience.terminated, ())),
        _convert_flags("truncated", read_outcome("truncated", experience.truncated, ())),
        _convert_observation(spaces, "next_observation", experience.next_observation, read_outcome),
        None,
    )
    return Rollout(*arrays)._replace(log_prob=log_prob)  # type: ignore[arg-type]


def get_log_scale(actions: Actions) -> float:
    """Return what separates an action's log-density in the space's units from that in the policy's."""
    return float(np.log(_get_center_and_scale(actions)[1]).sum()) if actions.kind == "continuous" else 0.0


def _get_center_and_scale(actions: Actions) -> tuple[np.ndarray, np.ndarray]:
    center, scale = actions.compute_center_and_scale()
    return center, np.where(scale > 0, scale, 1)


def encode_continuous_action(actions: Actions, action: np.ndarray) -> np.ndarray:
    """Convert (..., action_size) values in the space's units to the policy's, in which the bounds are ±1."""
    center, scale = _get_center_and_scale(actions)
    return (action - center) / scale


def _convert_action(actions: Actions, action: np.ndarray) -> np.ndarray:
    batch_shape = action.shape[: action.ndim - len(actions.shape)]
    if actions.kind == "continuous":
        return encode_continuous_action(actions, action.reshape(*batch_shape, -1))
    size = math.prod(actions.shape)
    starts, choices = actions.starts or (0,) * size, actions.choices or (2,) * size
    check_choices("action", action, actions.shape, starts, choices)
    indices = (action - np.reshape(starts, actions.shape)).astype(np.int32)
    return indices.reshape(batch_shape if actions.kind == "discrete" else (*batch_shape, -1))


def _convert_flags(name: str, flags: np.ndarray) -> np.ndarray:
    require_all(name, flags, (flags == 0) | (flags == 1), "is neither True nor False")
    return flags.astype(bool)


def _convert_observation(spaces: Spaces, name: str, observation: PyTree, read: Reader) -> Observation:
    def encode_field(field: Field) -> np.ndarray:
        field_name = format_field_name(name, field)
        try:
            value = _get_entry(observation, field.path)
        except (KeyError, IndexError, TypeError) as error:
            raise UserError(f"{field_name} is missing, but the observation space has it.") from error
        array = read(field_name, value, field.shape)
        if field.choices and name == "observation":
            check_choices(field_name, array, field.shape, field.starts, field.choices)
        return field.encode_value(array)

    def encode_fields(fields: tuple[Field, ...]) -> PyTree:
        return np.concatenate([encode_field(field) for field in fields], -1) if fields else None

    mask = encode_fields(spaces.mask)
    return Observation(
        encode_fields(spaces.actor), encode_fields(spaces.critic_only), None if mask is None else mask != 0
    )


def _get_entry(observation: PyTree, path: tuple[str | int, ...]) -> PyTree:
    """Follow `path` through Dict and Tuple observations, which may lie inside lists of episodes or steps."""
    if not path:
        return observation
    if isinstance(observation, Mapping) or (isinstance(observation, tuple) and isinstance(path[0], int)):
        return _get_entry(observation[path[0]], path[1:])  # type: ignore[index]
    if not isinstance(observation, list | tuple):
        raise TypeError(f"a {type(observation).__name__} has no entry {path[0]!r}")
    return [_get_entry(item, path) for item in observation]


def _make_reader(batch_shape: tuple[int, ...]) -> Reader:
    def read_array(name: str, value: PyTree, item_shape: tuple[int, ...]) -> np.ndarray:
        array = check_numbers(name, value)
        if array.shape != batch_shape + item_shape:
            raise UserError(f"{name} has shape {array.shape}; expected {batch_shape + item_shape}, to match reward.")
        return array

    return read_array


def _make_list_reader(lengths: list[int], accepts_last_step: bool = False) -> Reader:
    """The reader joins the episodes' steps. With `accepts_last_step`, an episode may give its last step alone."""

    def read_episode(name: str, value: PyTree, item_shape: tuple[int, ...], length: int) -> np.ndarray:
        array = check_numbers(name, value)
        if accepts_last_step and array.shape == item_shape:
            return np.concatenate([np.zeros((length - 1, *item_shape), array.dtype), array[None]])
        return _make_reader((length,))(name, array, item_shape)

    def read_episodes(name: str, value: PyTree, item_shape: tuple[int, ...]) -> np.ndarray:
        if not hasattr(value, "__len__") or len(value) != len(lengths):
            raise UserError(f"{name} must have one entry for each of the {len(lengths)} episodes in reward.")
        return np.concatenate([read_episode(f"{name}[{i}]", value[i], item_shape, n) for i, n in enumerate(lengths)])

    return read_episodes
