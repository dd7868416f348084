"""Checks of the values that an environment returns."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from jaxpg.envs.spaces import MASK_KEY, Field, RawObservation, Spaces
from jaxpg.errors import UserError, summarize_exception

FLOAT32_MAX = np.finfo(np.float32).max


@contextmanager
def wrap_environment_errors(method: str) -> Iterator[None]:
    """Convert any exception in the block to a `UserError` that names the environment's `method`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The environment's {method} failed: {summarize_exception(error)}") from error


def has_legal_action(spaces: Spaces, mask: np.ndarray) -> np.ndarray:
    """Return whether a mask of shape (*batch, output_size) allows a choice for each entry of the action."""
    return np.logical_or.reduceat(mask != 0, spaces.actions.offsets, axis=-1).all(-1)


def check_observation(method: str, spaces: Spaces, observation: RawObservation, is_final: bool = False) -> None:
    """Check one observation against `spaces`.

    Args:
        method: The name of the environment's method that returned `observation`.
        spaces: The declared spaces.
        observation: An unencoded observation.
        is_final: The episode ended, so the action mask may be empty.

    Raises:
        UserError: An array is missing, has the wrong shape or holds an invalid value.
    """
    for field in spaces.fields:
        _check_field(f"The environment's {method} returned", field, observation)
    mask = spaces.encode(observation, np).mask
    if not is_final and mask is not None and not has_legal_action(spaces, np.asarray(mask)):
        raise UserError(f"The environment's {method} returned an {MASK_KEY!r} with no legal action.")


def check_step(
    method: str, spaces: Spaces, observation: RawObservation, reward: object, terminated: object, truncated: object
) -> None:
    """Check the results of one step, as `check_observation` does; the other three must be finite scalars."""
    for name, value in {"reward": reward, "terminated": terminated, "truncated": truncated}.items():
        array = np.asarray(value, object if isinstance(value, list | tuple) else None)
        if array.shape != () or not np.can_cast(array.dtype, float, "same_kind"):
            description = f"shape {array.shape}" if array.shape else repr(value)
            raise UserError(f"The environment's {method} returned a {name} of {description}; it must be a scalar.")
        if not np.abs(array.astype(float)) <= FLOAT32_MAX:
            raise UserError(f"The environment's {method} returned a non-finite {name} ({array}) for float32.")
    check_observation(method, spaces, observation, is_final=bool(terminated or truncated))


def _check_field(prefix: str, field: Field, observation: RawObservation) -> None:
    try:
        raw_value = field.get_value(observation)
        value = np.asarray(raw_value, float)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{prefix} no numeric array for {field.name}, which observation_space declares.") from error
    if raw_value is None:
        raise UserError(f"{prefix} {field.name} = None, but observation_space declares shape {field.shape}.")
    if value.shape != field.shape:
        raise UserError(
            f"{prefix} an {field.name} of shape {value.shape}, but observation_space declares {field.shape}."
        )
    if len(invalid_indices := np.argwhere(~(np.abs(value) <= FLOAT32_MAX))):
        index = tuple(invalid_indices[0])
        subscript = "".join(f"[{position}]" for position in index)
        raise UserError(f"{prefix} {field.name}{subscript} = {value[index]}, which is not a finite float32.")
    if field.choices and field.encode_value(value).sum() != len(field.choices):
        raise UserError(f"{prefix} {field.name} = {value.tolist()}, which is outside observation_space.")
