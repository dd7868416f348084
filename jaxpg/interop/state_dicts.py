"""Reading a PyTorch `state_dict`, and identifying the actor's and the critic's linear layers in it."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpg.errors import UserError, summarize_exception
from jaxpg.interop.extras import require_extra

type StateDict = dict[str, np.ndarray]
"""float32 arrays by dotted name, in the file's order."""

_CRITIC_NAME = re.compile(r"critic|value|baseline|(?<![a-z])(v|vf)(?![a-z])", re.IGNORECASE)
_ACTOR_NAME = re.compile(r"actor|policy|action|(?<![a-z])pi(?![a-z])", re.IGNORECASE)
_LOG_STD_NAME = re.compile(r"log_?(std|sigma)$", re.IGNORECASE)
_MAX_CAUSE_LENGTH = 80


class LinearLayer(NamedTuple):
    """A linear layer in Flax's layout: `kernel` has shape (input_size, output_size) and `bias` (output_size,)."""

    name: str
    kernel: np.ndarray
    bias: np.ndarray

    @property
    def input_size(self) -> int:
        return self.kernel.shape[0]

    @property
    def output_size(self) -> int:
        return self.kernel.shape[1]


class ImportedWeights(NamedTuple):
    """The MLP in a `state_dict`.

    Attributes:
        actor: The layers from the observation to the logits or means.
        critic: The layers from the observation to the value, including shared ones; empty if there is no critic.
        log_std: The log standard deviation of continuous actions, flattened, if there is one.
    """

    actor: list[LinearLayer]
    critic: list[LinearLayer]
    log_std: np.ndarray | None

    @property
    def hidden(self) -> tuple[int, ...]:
        """The value of the `hidden` setting: the actor's hidden layer sizes."""
        return tuple(layer.output_size for layer in self.actor[:-1])

    @property
    def shared_trunk(self) -> bool:
        """The value of the `shared_trunk` setting: whether actor and critic share all hidden layers."""
        return [layer.name for layer in self.critic[:-1]] == [layer.name for layer in self.actor[:-1]]

    @property
    def sequential(self) -> bool:
        """Whether the actor is a top-level `nn.Sequential` that alternates linear layers with one other module."""
        return [layer.name for layer in self.actor] == [str(2 * index) for index in range(len(self.actor))]


def read_state_dict(path: Path) -> StateDict:
    """Read the tensors of a `torch.save` file, except an optimizer's, without executing any code in it.

    Raises:
        UserError: The file is missing, is not from `torch.save`, or contains objects other than tensors.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}. Pass one written by torch.save(model.state_dict(), ...).")
    require_extra("torch", "Reading a PyTorch file")
    import torch

    def flatten_tensors(value: object, name: str) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(value, torch.Tensor):
            yield name, value.detach().float().numpy()
        elif isinstance(value, Mapping):
            for key, child in value.items():
                if "optim" not in str(key).lower():
                    yield from flatten_tensors(child, f"{name}.{key}" if name else str(key))

    try:
        # Given a path, torch.load would choose another reader for some file extensions.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return dict(flatten_tensors(torch.load(file, map_location="cpu", weights_only=True), ""))
    except Exception as error:  # a file of another format can raise any exception type in the reader
        cause = summarize_exception(error)[:_MAX_CAUSE_LENGTH]
        if isinstance(error, pickle.UnpicklingError):
            cause = "it contains objects other than tensors"
        raise UserError(
            f"{path} is not a PyTorch state_dict ({cause}). Write it with torch.save(model.state_dict(), ...)."
        ) from error


def parse_state_dict(state_dict: StateDict) -> ImportedWeights:
    """Assign the linear layers, in the file's order, to the critic if their names say so and otherwise to the actor.

    Raises:
        UserError: `state_dict` is not a finite MLP with at least one hidden layer.
    """
    if non_finite_keys := [key for key, array in state_dict.items() if not np.isfinite(array).all()]:
        raise UserError(f"state_dict[{non_finite_keys[0]!r}] is not finite. Use weights from before training diverged.")
    log_std_key = next(filter(_LOG_STD_NAME.search, state_dict), None)
    layers = _extract_linear_layers({key: array for key, array in state_dict.items() if key != log_std_key})
    # A prefix common to all names, such as "actor_critic.", does not identify either network.
    prefix_length = len(_find_common_prefix([layer.name for layer in layers]))
    critic = [layer for layer in layers if _CRITIC_NAME.search(layer.name[prefix_length:])]
    actor = [layer for layer in layers if not _CRITIC_NAME.search(layer.name[prefix_length:])]
    _validate_actor(actor)
    # A single value head reads the last hidden layer. A deeper critic reads the last one not named as the actor's.
    trunk = actor[:-1]
    if len(critic) > 1:
        trunk = list(takewhile(lambda layer: not _ACTOR_NAME.search(layer.name[prefix_length:]), trunk))
    if critic and trunk and trunk[-1].output_size == critic[0].input_size:
        critic = trunk + critic
    return ImportedWeights(actor, critic, None if log_std_key is None else state_dict[log_std_key].ravel())


def _extract_linear_layers(state_dict: StateDict) -> list[LinearLayer]:
    layers, unused_arrays = [], dict(state_dict)
    for key, array in state_dict.items():
        if key.endswith(".weight") and array.ndim == 2:
            name, kernel = key.removesuffix(".weight"), unused_arrays.pop(key).T
            bias = np.zeros(kernel.shape[1], kernel.dtype)
            if f"{name}.bias" in state_dict and state_dict[f"{name}.bias"].shape == bias.shape:
                bias = unused_arrays.pop(f"{name}.bias")
            layers.append(LinearLayer(name, kernel, bias))
    if unused_arrays:
        raise UserError(
            f"state_dict[{next(iter(unused_arrays))!r}] is not part of a linear layer, and only MLPs can be imported."
            " If the policy does not use it, save the state_dict without it."
        )
    return layers


def _find_common_prefix(dotted_names: list[str]) -> str:
    components_by_depth = zip(*(name.split(".") for name in dotted_names), strict=False)
    common_components = takewhile(lambda components: len(set(components)) == 1, components_by_depth)
    return ".".join(components[0] for components in common_components)


def _validate_actor(layers: list[LinearLayer]) -> None:
    if len(layers) < 2:
        raise UserError("state_dict has no actor with a hidden layer. Save the state_dict of the policy's MLP.")
    for layer, next_layer in pairwise(layers):
        if layer.output_size != next_layer.input_size:
            raise UserError(
                f"state_dict's layer {layer.name!r} has output_size={layer.output_size}, but the next,"
                f" {next_layer.name!r}, has input_size={next_layer.input_size}. Save only the actor, with its layers in"
                " call order."
            )
