"""Checking a port: copy weights between a PyTorch and a Flax MLP, and find the first update at which two runs differ.

>>> print(first_difference([{"loss": 1.0}, {"loss": [2.0, 3.0]}], [{"loss": 1.0}, {"loss": [2.0, 3.5]}]))
update 1: 'loss' differs by 0.5 at index (1,): 3.0 against 3.5
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from numpy.typing import ArrayLike

from jaxpg.errors import UserError

type Network = torch.nn.Module | nnx.Module | Sequence[Network]
"""A module, or a list of its linear layers. PyTorch's layers are taken in assignment order, Flax's in call order."""

type Quantities = Mapping[str, ArrayLike | torch.Tensor]
"""The results of one update by name: numbers, or NumPy, JAX or PyTorch arrays."""


def weights_of(network: Network) -> dict[str, np.ndarray]:
    """Return float64 copies of a PyTorch or Flax MLP's weights.

    Args:
        network: The MLP, or a list of its linear layers.

    Returns:
        For layer i, "i.w" of shape (output_size, input_size) and, if the layer has a bias, "i.b" of shape
        (output_size,).

    Raises:
        UserError: `network` has no linear layer, or has parameters outside its linear layers.
    """
    return {
        name: _to_numpy(parameter) if isinstance(parameter, torch.Tensor) else _to_numpy(parameter[...]).T
        for name, parameter in _get_parameters(network).items()
    }


def copy_weights(source: Network, destination: Network) -> None:
    """Copy an MLP's weights between PyTorch and Flax, in either direction.

    Args:
        source: The MLP to read, or a list of its linear layers.
        destination: The MLP to overwrite, or a list of its linear layers. It keeps its dtype.

    Raises:
        UserError: The shapes differ. Nothing is copied.
    """
    weights = weights_of(source)
    source_shapes = {name: array.shape for name, array in weights.items()}
    destination_shapes = {name: array.shape for name, array in weights_of(destination).items()}
    for name in source_shapes | destination_shapes:
        source_shape, destination_shape = source_shapes.get(name, "absent"), destination_shapes.get(name, "absent")
        if source_shape != destination_shape:
            layer_index, suffix = name.split(".")
            raise UserError(
                f"Layer {layer_index}'s {'weight (out, in)' if suffix == 'w' else 'bias'} is {source_shape} in the"
                f" source but {destination_shape} in the destination. Use the same sizes in both; if only the order"
                " differs, pass lists of layers."
            )
    for name, parameter in _get_parameters(destination).items():
        if isinstance(parameter, torch.Tensor):
            with torch.no_grad():
                parameter.copy_(torch.from_numpy(weights[name]))
        else:
            parameter.set_value(jnp.asarray(weights[name].T, parameter.dtype))


@dataclasses.dataclass(frozen=True)
class Difference:
    """A quantity in which a port differs from its reference.

    Attributes:
        update: The update's index.
        quantity: The quantity's name.
        reason: A description of the difference.
        error: The absolute error at `index`; infinite for a NaN, a missing quantity or a shape mismatch.
        index: The entry with the largest error among those outside the tolerance, if the shapes agree.
    """

    update: int
    quantity: str
    reason: str
    error: float = math.inf
    index: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"update {self.update}: {self.quantity!r} {self.reason}"


def first_difference(
    port: Iterable[Quantities], reference: Iterable[Quantities], atol: float = 1e-9, rtol: float = 0.0
) -> Difference | None:
    """Find the first quantity with an entry where |port − reference| > atol + rtol·|reference|.

    Shapes must be equal without broadcasting, and a NaN differs from everything, including another NaN.

    Args:
        port: One dict of quantities for each update.
        reference: The same for the original. Its dicts set the order of comparison, so list the quantities in the
            order in which they are computed.
        atol: The absolute tolerance.
        rtol: The relative tolerance.

    Returns:
        The difference, or None if there is none.

    Raises:
        UserError: A tolerance is negative or NaN, or there is nothing to compare.
    """
    if not (atol >= 0 and rtol >= 0):
        raise UserError(f"Tolerances must be at least 0, not atol={atol} and rtol={rtol}.")
    return next(_find_differences(port, reference, atol, rtol), None)


def largest_difference(port: Iterable[Quantities], reference: Iterable[Quantities]) -> Difference | None:
    """Find the largest absolute error over all updates and quantities.

    Args:
        port: One dict of quantities for each update.
        reference: The same for the original.

    Returns:
        The difference, or None if both are identical.
    """
    return max(_find_differences(port, reference, 0.0, 0.0), key=lambda difference: difference.error, default=None)


def _find_differences(
    port: Iterable[Quantities], reference: Iterable[Quantities], atol: float, rtol: float
) -> Iterator[Difference]:
    is_empty = True
    no_quantities: Quantities = {}
    for update, (actual, expected) in enumerate(zip_longest(port, reference, fillvalue=no_quantities)):
        if not (isinstance(actual, Mapping) and isinstance(expected, Mapping)):
            raise UserError("port and reference must be lists with one dict per update: [{'loss': ...}, ...].")
        for name in {**expected, **actual}:
            is_empty = False
            if name not in actual or name not in expected:
                yield Difference(update, name, f"is missing from the {'reference' if name in actual else 'port'}")
                continue
            difference = _compare_arrays(update, name, _to_numpy(actual[name]), _to_numpy(expected[name]), atol, rtol)
            if difference:
                yield difference
    if is_empty:
        raise UserError("There is nothing to compare: port and reference are both empty.")


def _compare_arrays(
    update: int, name: str, actual: np.ndarray, expected: np.ndarray, atol: float, rtol: float
) -> Difference | None:
    if actual.shape != expected.shape:
        return Difference(update, name, f"has shape {actual.shape} against {expected.shape}")
    is_different = ~np.isclose(actual, expected, rtol, atol)
    if not is_different.any():
        return None
    with np.errstate(invalid="ignore"):
        absolute_errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf)
    errors = np.where(is_different, absolute_errors, 0)
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    index_text = f" at index {index}" if index else ""
    reason = f"differs by {errors[index]:.3g}{index_text}: {actual[index]} against {expected[index]}"
    return Difference(update, name, reason, float(errors[index]), index)


def _to_numpy(values: ArrayLike | torch.Tensor) -> np.ndarray:
    return np.array(values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values, np.float64)


def _get_parameters(network: Network) -> dict[str, torch.Tensor | nnx.Param]:
    parameters: dict[str, torch.Tensor | nnx.Param] = {}
    for index, layer in enumerate(_list_linear_layers(network)):
        parameters[f"{index}.w"] = layer.kernel if isinstance(layer, nnx.Linear) else layer.weight
        if layer.bias is not None:
            parameters[f"{index}.b"] = layer.bias
    if not parameters:
        raise UserError(f"Found no linear layer in this {type(network).__name__}. Pass a PyTorch or Flax NNX MLP.")
    if len(parameters) != _count_parameter_arrays(network):
        raise UserError("The network has parameters outside its linear layers. Pass a list of only the linear layers.")
    return parameters


def _list_linear_layers(network: Network) -> Sequence[torch.nn.Linear | nnx.Linear]:
    if isinstance(network, torch.nn.Module):
        return [module for module in network.modules() if isinstance(module, torch.nn.Linear)]
    if isinstance(network, nnx.Module):
        return _trace_linear_layers(network)
    if isinstance(network, list | tuple):
        return [layer for module in network for layer in _list_linear_layers(module)]
    return []


def _trace_linear_layers(network: nnx.Module) -> list[nnx.Linear]:
    """Return the layers in call order, by calling a clone. Flax sorts by name, which puts `head` before `trunk`."""
    clone = nnx.clone(network)
    layers, cloned_layers = (
        [module for _, module in nnx.iter_modules(root) if isinstance(module, nnx.Linear)] for root in (network, clone)
    )
    if len(layers) < 2 or isinstance(network, nnx.List):
        return layers
    call_order: list[int] = []

    def record_call(index: int, *args: Any, **kwargs: Any) -> jax.Array:
        call_order.append(index)
        return jax.lax.dot_general(*args, **kwargs)

    for index, layer in enumerate(cloned_layers):
        layer.dot_general = partial(record_call, index)
    for input_size in {layer.in_features for layer in layers}:
        call_order.clear()
        with contextlib.suppress(TypeError, ValueError):  # raised unless this is the network's input size
            clone(jnp.zeros((1, input_size)))
            if len(set(call_order)) == len(layers):
                return [layers[index] for index in dict.fromkeys(call_order)]
    raise UserError("Calling the Flax network on one array does not use all its linear layers. Pass a list of them.")


def _count_parameter_arrays(network: Network) -> int:
    if isinstance(network, torch.nn.Module):
        return len(list(network.parameters()))
    if isinstance(network, nnx.Module):
        return len(jax.tree.leaves(nnx.state(network, nnx.Param)))
    modules = [module for module in network if isinstance(module, torch.nn.Module | nnx.Module)]
    return sum(map(_count_parameter_arrays, modules))
