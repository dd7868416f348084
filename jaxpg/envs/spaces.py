"""An environment's spaces as plain data, and the conversions between its values and a network's."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.networks.model import Head, Observation, Sizes

MASK_KEY = "action_mask"
# `--network auto` selects convolutions for an image whose height and width reach this length.
MIN_IMAGE_SIDE = 8
# An axis of up to this length can hold color channels (RGBA).
MAX_COLOR_CHANNELS = 4
# Gymnasium and gymnax write a missing bound as infinity or as the largest float32.
UNBOUNDED = 1e30

type Space = Any
"""A space of Gymnasium or of gymnax. The two libraries share class and attribute names, but no base class."""
type RawObservation = Any
"""An observation as the environment returns it: an array, or dicts and tuples of arrays."""
type RawAction = Any
"""An action as the environment takes it: a NumPy or JAX array or scalar."""
type ObservationPath = tuple[str | int, ...]


class Field(NamedTuple):
    """One array of an observation. Checkpoints store the entries by position."""

    path: ObservationPath
    """The keys that select the array in nested Dict and Tuple spaces."""
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    """For discrete values, which are one-hot encoded: the number of choices of each entry."""
    starts: tuple[int, ...] = ()
    """For discrete values: the lowest value of each entry."""
    scale: float = 1.0
    channel_axes: tuple[int, ...] | None = None
    """For an image: the axes that are neither height nor width. Format-1 runs store none."""

    @property
    def size(self) -> int:
        """The number of features after encoding."""
        return sum(self.choices) or math.prod(self.shape)

    @property
    def name(self) -> str:
        """The expression that selects the array, for error messages."""
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def is_image(self) -> bool:
        """Whether convolutions can read the array."""
        return not self.choices and (len(self.shape) in (2, 3) or self.channel_axes is not None)

    def get_image_layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return an image's shape, of three or four axes, and its channel axes."""
        shape = (*self.shape, 1) if len(self.shape) == 2 else self.shape
        return shape, self.channel_axes or ((0,) if _has_leading_color_axis(shape) else (2,))

    def get_value(self, observation: RawObservation) -> RawObservation:
        """Return this field's array in `observation`."""
        for key in self.path:
            # Jumanji's observations are named tuples and dataclasses.
            is_record = isinstance(observation, tuple) or dataclasses.is_dataclass(observation)
            is_attribute = is_record and isinstance(key, str) and hasattr(observation, key)
            observation = getattr(observation, str(key)) if is_attribute else observation[key]
        return observation

    def encode(self, observation: RawObservation, xp: ModuleType) -> Array:
        """Return this field's float32 features, of shape (*batch, size). `xp` is `numpy` or `jax.numpy`."""
        return self.encode_value(xp.asarray(self.get_value(observation)))

    def encode_value[T: (np.ndarray, Array)](self, value: T) -> T:
        """Convert an array of shape (*batch, *shape) to float32 features of shape (*batch, size)."""
        batch_shape = value.shape[: value.ndim - len(self.shape)]
        value = value.reshape(*batch_shape, math.prod(self.shape))
        if self.choices:
            entry_indices = np.repeat(np.arange(len(self.choices)), self.choices)
            ranges = [start + np.arange(count) for start, count in zip(self.starts, self.choices, strict=True)]
            value = value[..., entry_indices] == np.concatenate(ranges).reshape((1,) * len(batch_shape) + (-1,))
        value = value.astype(np.float32)
        return value if self.scale == 1 else value * np.float32(self.scale)


class Actions(NamedTuple):
    """An action space. Checkpoints store the entries by position."""

    kind: Literal["discrete", "multi_discrete", "multi_binary", "continuous"]
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    joint_choices: tuple[int, ...] = ()
    """If a discrete action is the row-major index of a combination of choices: the number of values of each."""

    @property
    def output_size(self) -> int:
        """The number of logits or means that the actor returns."""
        return sum(self.choices) or math.prod(self.shape)

    @property
    def offsets(self) -> np.ndarray:
        """The index of the first logit of each discrete choice."""
        return np.cumsum((0, *self.choices[:-1]))

    def compute_center_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the center and half-width that map [-1, 1] onto the bounds; 0 and 1 where a bound is missing."""
        low, high = np.array(self.low), np.array(self.high)
        is_bounded = (np.abs(low) < UNBOUNDED) & (np.abs(high) < UNBOUNDED)
        low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        return (high + low) / 2, (high - low) / 2

    def decode(self, action: np.ndarray | Array, xp: ModuleType) -> RawAction:
        """Convert samples of the policy's distribution to elements of the action space.

        Args:
            action: Shape (*batch,) for a Discrete space, otherwise (*batch, action_size).
            xp: `numpy` or `jax.numpy`. With `numpy`, the result has the space's dtype.

        Returns:
            An array of shape (*batch, *shape).
        """
        batch_shape = action.shape if self.kind == "discrete" else action.shape[:-1]
        dtype = action.dtype
        if xp is np and self.kind == "continuous":
            # A float64 bound such as 0.1 rounds outward in float32.
            dtype = np.promote_types(dtype, self.dtype)

        def make_row(values: Sequence[float] | np.ndarray) -> np.ndarray:
            return np.asarray(values, dtype).reshape((1,) * len(batch_shape) + (-1,))

        if self.kind == "continuous":
            center, half_width = self.compute_center_and_scale()
            action = xp.clip(make_row(center) + make_row(half_width) * action, make_row(self.low), make_row(self.high))
            action = xp.round(action) if np.dtype(self.dtype).kind in "iub" else action
        elif self.joint_choices:
            action = xp.stack(xp.unravel_index(action, self.joint_choices), -1)
        elif any(self.starts):
            action = action.reshape(*batch_shape, -1) + make_row(self.starts)
        action = action.reshape((*batch_shape, *self.shape))
        return action.astype(self.dtype) if xp is np else action


class Spaces(NamedTuple):
    """The observation's fields, grouped by consumer in feature order, and the action space."""

    actor: tuple[Field, ...]
    critic_only: tuple[Field, ...]
    mask: tuple[Field, ...]
    actions: Actions

    @classmethod
    def of(cls, observation_space: Space, action_space: Space, critic_keys: Sequence[str] = ()) -> "Spaces":
        """Read gymnax's or Gymnasium's spaces.

        Args:
            observation_space: Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those.
            action_space: Box, Discrete, MultiDiscrete or MultiBinary.
            critic_keys: The top-level observation keys that only the critic receives.

        Raises:
            UserError: A space is unsupported, a key is unknown, or the action mask has the wrong size.
        """
        actions, fields = _read_actions(action_space), list(_read_fields(observation_space, ()))
        keys = {str(field.path[0]) for field in fields if field.path} - {MASK_KEY}
        for key in critic_keys:
            if key not in keys:
                raise make_unknown_name_error("observation key in --critic-keys", key, sorted(keys))
        mask = [Field(field.path, field.shape) for field in fields if field.path[:1] == (MASK_KEY,)]
        critic_only = [field for field in fields if field.path and str(field.path[0]) in critic_keys]
        actor = [field for field in fields if field.path[:1] != (MASK_KEY,) and field not in critic_only]
        if not actor:
            raise UserError("The actor has no observation left. Remove a key from --critic-keys.")
        mask_size = sum(field.size for field in mask)
        if mask and (not actions.choices or mask_size != actions.output_size):
            raise UserError(
                f"{MASK_KEY!r} has {mask_size} entries, but it needs Discrete or MultiDiscrete actions and one entry"
                f" for each of their choices ({sum(actions.choices)} here)."
            )
        actor.sort(key=lambda field: -len(field.shape) if field.is_image else 0)
        return cls(tuple(actor), tuple(critic_only), tuple(mask), actions)

    @classmethod
    def from_json(cls, data: Sequence[object]) -> "Spaces":
        """Rebuild the spaces from the nested lists that `json.dumps` makes of named tuples."""

        def convert_lists(value: object) -> Any:
            return tuple(map(convert_lists, value)) if isinstance(value, list | tuple) else value

        *groups, actions = convert_lists(data)
        actor, critic_only, mask = (tuple(Field(*field) for field in group) for group in groups)
        return cls(actor, critic_only, mask, Actions(*actions))

    @property
    def fields(self) -> tuple[Field, ...]:
        """Every field, in feature order."""
        return (*self.actor, *self.critic_only, *self.mask)

    @property
    def sizes(self) -> Sizes:
        """The input and output sizes of a network for these spaces."""
        actor_size = sum(field.size for field in self.actor)
        critic_size = actor_size + sum(field.size for field in self.critic_only)
        layout = self.actor[0].get_image_layout() if self.actor[0].is_image else ()
        return Sizes(actor_size, critic_size, self.actions.output_size, *layout)

    @property
    def has_large_image(self) -> bool:
        """Whether the features begin with an image that has a channel axis and two sides of `MIN_IMAGE_SIDE`."""
        field = self.actor[0]
        return field.is_image and len(field.shape) > 2 and sorted(field.shape)[-2] >= MIN_IMAGE_SIDE

    def head(self, initial_log_std: float | Array = 0.0) -> Head:
        """Return the description of the action distribution."""
        return Head(self.actions.kind, self.actions.choices, initial_log_std)

    def encode(self, observation: RawObservation, xp: ModuleType) -> Observation:
        """Convert an observation, or a batch of them, to flat features. `xp` is `numpy` or `jax.numpy`."""

        def encode_fields(fields: tuple[Field, ...]) -> Array:
            return xp.concatenate([field.encode(observation, xp) for field in fields], -1)

        return Observation(
            encode_fields(self.actor),
            encode_fields(self.critic_only) if self.critic_only else None,
            encode_fields(self.mask) != 0 if self.mask else None,
        )

    def require_compatible(self, other: "Spaces") -> None:
        """Check that a policy for these spaces can act in an environment with `other`.

        Action dtypes, the order of fields and image layouts may differ; see `with_layout`.

        Raises:
            UserError: It cannot. The message names the first difference.
        """
        expected, actual = self._describe(), other._describe()
        for name in expected | actual:
            if expected.get(name) != actual.get(name):
                raise UserError(
                    f"The policy does not fit this environment: {name} is {expected.get(name, 'absent')} for the"
                    f" policy, but {actual.get(name, 'absent')} in the environment. Use an environment with the"
                    " run's spaces."
                )

    def with_layout(self, stored: "Spaces") -> "Spaces":
        """Return these spaces with the feature order and image layout of `stored`, which must be compatible."""
        stored.require_compatible(self)
        return stored._replace(actions=self.actions)

    def _describe(self) -> dict[str, str]:
        """Describe each property that a policy depends on. Bounds have six digits, which float32 preserves."""
        actions = self.actions
        descriptions = {"action_space": f"{actions.kind} of size {actions.output_size}"}
        for name in ("choices", "starts", "low", "high", "joint_choices"):
            values = [value if abs(value) < UNBOUNDED else math.inf * value for value in getattr(actions, name)]
            descriptions[f"action_space.{name}"] = f"[{', '.join(f'{np.float32(value) + 0:.6g}' for value in values)}]"
        for field in self.fields:
            description = f"of shape {field.shape}"
            description += f" with choices {field.choices} from {field.starts}" if field.choices else ""
            description += " in bytes" if field.scale != 1 else ""
            descriptions[field.name] = description + (" for the critic only" if field in self.critic_only else "")
        return descriptions


def _has_leading_color_axis(shape: Sequence[int]) -> bool:
    """The only channels-first shapes that format 1 recognizes."""
    return shape[0] <= MAX_COLOR_CHANNELS < shape[2] and shape[0] < shape[1]


def _infer_channel_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the channel axes of an image or a stack of frames, or None if `shape` is neither."""
    if len(shape) == 3:
        first, middle, last = shape
        # Two equal adjacent axes are the height and the width. Otherwise the channels are the shorter outer axis.
        if middle in (first, last) and first != last and last > min(first, MAX_COLOR_CHANNELS):
            return (0,) if middle == last else (2,)
        return (0,) if _has_leading_color_axis(shape) or MAX_COLOR_CHANNELS < first < min(middle, last) else (2,)
    if len(shape) == 4:
        channel_axes = (0, 1) if _infer_channel_axes(shape[1:]) == (0,) else (0, 3)
        sides = [length for axis, length in enumerate(shape) if axis not in channel_axes]
        return channel_axes if min(sides) >= MIN_IMAGE_SIDE else None
    return None


def _get_space_kind(space: Space) -> str:
    kinds = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
    return next((base.__name__ for base in type(space).__mro__ if base.__name__ in kinds), type(space).__name__)


def _get_shape(space: Space) -> tuple[int, ...]:
    return tuple(int(length) for length in np.atleast_1d(space.shape))


def _get_choices_and_starts(space: Space) -> tuple[tuple[int, ...], tuple[int, ...]]:
    counts = np.ravel(space.n if _get_space_kind(space) == "Discrete" else space.nvec)
    return tuple(counts.tolist()), tuple(np.broadcast_to(np.ravel(getattr(space, "start", 0)), counts.shape).tolist())


def _read_fields(space: Space, path: ObservationPath) -> Iterator[Field]:
    match kind := _get_space_kind(space):
        case "Dict":
            for key in sorted(space.spaces):
                yield from _read_fields(space.spaces[key], (*path, key))
        case "Tuple":
            for index, subspace in enumerate(space.spaces):
                yield from _read_fields(subspace, (*path, index))
        case "Discrete" | "MultiDiscrete":
            yield Field(path, _get_shape(space), *_get_choices_and_starts(space))
        case "Box" | "MultiBinary":
            shape = _get_shape(space)
            is_bytes = kind == "Box" and np.dtype(space.dtype) == np.uint8 and np.all(np.asarray(space.high) == 255)
            yield Field(path, shape, scale=1 / 255 if is_bytes else 1.0, channel_axes=_infer_channel_axes(shape))
        case _:
            raise UserError(
                f"observation_space contains a {kind}. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
            )


def _read_actions(space: Space) -> Actions:
    kind = _get_space_kind(space)
    if kind not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
        raise UserError(f"action_space is a {kind}. Use Discrete, Box, MultiDiscrete or MultiBinary.")
    shape, dtype = _get_shape(space), np.dtype(space.dtype).name
    if kind == "Box":
        low, high = (np.broadcast_to(np.asarray(bound, float), shape).ravel() for bound in (space.low, space.high))
        return Actions("continuous", shape, dtype, low=tuple(low.tolist()), high=tuple(high.tolist()))
    if kind == "MultiBinary":
        return Actions("multi_binary", shape, dtype)
    choices, starts = _get_choices_and_starts(space)
    return Actions("discrete" if kind == "Discrete" else "multi_discrete", shape, dtype, choices, starts)
