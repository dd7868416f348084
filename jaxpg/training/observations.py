"""Observations that a caller passes in: their batch shape, and their features."""

from types import ModuleType

import jax
import numpy as np

from jaxpg.envs.spaces import Field, Spaces
from jaxpg.errors import UserError
from jaxpg.networks.model import Observation
from jaxpg.types import PyTree


def format_field_name(name: str, field: Field) -> str:
    """Return an expression such as `observation['position']`."""
    return name + "".join(f"[{key!r}]" for key in field.path)


def get_batch_shape(spaces: Spaces, observation: PyTree, name: str = "observation") -> tuple[int, ...]:
    """Return the leading axes that all of the observation's entries share.

    Args:
        spaces: The spaces that the observation must fit.
        observation: A raw observation, behind any number of batch axes.
        name: What error messages call it.

    Raises:
        UserError: If an entry is missing or has the wrong shape.
    """
    batch_shapes = {}
    for field in (*spaces.actor, *spaces.mask):
        field_name = format_field_name(name, field)
        try:
            shape = np.shape(field.get_value(observation))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"{field_name} is missing or is no array, but the observation space has it.") from error
        batch_rank = len(shape) - len(field.shape)
        if batch_rank < 0 or shape[batch_rank:] != field.shape:
            raise UserError(f"{field_name} has shape {shape}; expected {field.shape} behind any batch axes.")
        batch_shapes[field_name] = shape[:batch_rank]
    if len(set(batch_shapes.values())) > 1:
        raise UserError(f"The entries of {name} have different batch shapes: {batch_shapes}.")
    return next(iter(batch_shapes.values()))


def encode_observations(spaces: Spaces, observation: PyTree, xp: ModuleType) -> Observation:
    """Return the actor's features and the mask as rows, with the batch axes flattened. `xp` is NumPy or jax.numpy."""
    features = spaces._replace(critic_only=()).encode(observation, xp)
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), features)


def check_numbers(name: str, value: PyTree) -> np.ndarray:
    """Return `value` as an array. Raises UserError, naming the entry, unless it holds numbers that fit float32."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UserError(f"{name} is not an array: its rows have different lengths.") from error
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} has dtype {array.dtype}; expected numbers.")
    if array.dtype.kind == "f":
        require_all(name, array, np.abs(array) <= np.finfo(np.float32).max, "is not finite")
    return array


def require_all(name: str, array: np.ndarray, is_valid: np.ndarray, problem: str) -> None:
    """Raise UserError with the index and value of the first entry that is not valid."""
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0].tolist()) if is_valid.ndim else ()
        raise UserError(f"{name}{list(index) or ''} = {array[index]} {problem}.")


def check_choices(name: str, array: np.ndarray, shape: tuple[int, ...], starts: PyTree, counts: PyTree) -> None:
    """Raise UserError unless each entry is a whole number in its range. `starts` and `counts` are flat."""
    offset = array - np.reshape(starts, shape)
    is_valid = (offset >= 0) & (offset < np.reshape(counts, shape)) & (offset == np.floor(offset))
    require_all(name, array, is_valid, "is outside its space")


def check_mask(name: str, mask: np.ndarray, choices: tuple[int, ...]) -> None:
    """Raise UserError unless a mask of shape (..., sum(choices)) allows a value for every choice."""
    for choice_mask in np.split(mask, np.cumsum(choices)[:-1], -1):
        require_all(f"{name}['action_mask']", mask, choice_mask.any(-1), "allows no action")


def check_observation_values(spaces: Spaces, observation: PyTree, name: str = "observation") -> None:
    """Raise UserError for a value that is not finite or not in its discrete space, or a mask that allows no action."""
    for field in spaces.fields:
        field_name = format_field_name(name, field)
        array = check_numbers(field_name, field.get_value(observation))
        if field.choices:
            check_choices(field_name, array, field.shape, field.starts, field.choices)
    if spaces.mask:
        mask = np.concatenate([field.encode(observation, np) for field in spaces.mask], -1) != 0
        check_mask(name, mask, spaces.actions.choices)
