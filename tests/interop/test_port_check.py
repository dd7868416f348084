import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from jaxpg.errors import UserError
from jaxpg.interop.port_check import copy_weights, first_difference, largest_difference, weights_of

INPUTS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


class FlaxMLP(nnx.Module):
    """Square layers, called in reverse alphabetical order, so a missing transpose or a swap changes no shape."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.trunk = nnx.Linear(3, 3, bias_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.head = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.trunk(x)))


def make_torch_mlp(output_size=3, bias=True):
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Linear(3, output_size, bias))


@pytest.mark.parametrize("to_flax", [True, False])
def test_copy_weights_gives_equal_outputs(to_flax):
    flax_mlp, torch_mlp = FlaxMLP(), make_torch_mlp()
    source, destination = (torch_mlp, flax_mlp) if to_flax else (flax_mlp, torch_mlp)
    initial_weights = weights_of(source)
    copy_weights(source, destination)
    np.testing.assert_allclose(flax_mlp(INPUTS), torch_mlp(torch.from_numpy(INPUTS)).detach(), atol=1e-6)
    assert first_difference([weights_of(destination)], [initial_weights], atol=0) is None


def test_copy_weights_preserves_order_of_more_than_ten_layers():
    rngs = nnx.Rngs(0)
    flax_mlp = nnx.Sequential(*(nnx.Linear(3, 3, rngs=rngs) for _ in range(12)))
    torch_mlp = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(12)))
    copy_weights(torch_mlp, flax_mlp)
    np.testing.assert_allclose(flax_mlp(INPUTS), torch_mlp(torch.from_numpy(INPUTS)).detach(), atol=1e-6)


def test_copy_weights_uses_order_of_layer_list():
    flax_mlp, torch_mlp = FlaxMLP(), make_torch_mlp()
    copy_weights(torch_mlp, [flax_mlp.head, flax_mlp.trunk])
    np.testing.assert_array_equal(flax_mlp.head.kernel[...].T, torch_mlp[0].weight.detach())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_torch_mlp(output_size=2), r"Layer 1's weight \(out, in\) is \(2, 3\) in the source but \(3, 3\)"),
        (make_torch_mlp(bias=False), "Layer 1's bias is absent in the source"),
        (make_torch_mlp().append(torch.nn.Linear(3, 3)), "Layer 2's .* absent in the destination"),
        (make_torch_mlp().append(torch.nn.LayerNorm(3)), "outside its linear layers"),
        (torch.nn.ReLU(), "no linear layer"),
    ],
)
def test_copy_weights_rejects_mismatch_without_copying(source, message):
    flax_mlp = FlaxMLP()
    initial_weights = weights_of(flax_mlp)
    with pytest.raises(UserError, match=message):
        copy_weights(source, flax_mlp)
    assert first_difference([weights_of(flax_mlp)], [initial_weights], atol=0) is None


def test_first_difference_uses_reference_order():
    reference = [{"z": 1.0, "a": np.zeros((2, 2))}] * 3
    port = [reference[0], {"a": jnp.array([[0, 1.0], [-3, 0]]), "z": torch.tensor(1.25)}, {"z": 9.0, "a": np.eye(2)}]
    first, largest = first_difference(port, reference), largest_difference(port, reference)
    assert (first.update, first.quantity, first.error) == (1, "z", 0.25)
    assert (largest.update, largest.quantity, largest.error) == (2, "z", 8)
    tolerant = first_difference(port, reference, rtol=0.5)
    assert (tolerant.update, tolerant.quantity, tolerant.index, tolerant.error) == (1, "a", (1, 0), 3)
    assert first_difference(port, reference, atol=8) is None


@pytest.mark.parametrize(
    ("port", "reference", "expected_text"),
    [
        ([{"x": [0, math.nan]}], [{"x": [0, 0]}], "at index (1,): nan against 0.0"),
        ([{"x": math.nan}], [{"x": math.nan}], "nan against nan"),
        ([{"x": 0}], [{"x": math.inf}], "0.0 against inf"),
        ([{"x": np.zeros((3, 1))}], [{"x": np.zeros(3)}], "shape (3, 1) against (3,)"),
        ([{"x": 0}], [{"x": 0}, {"x": 0}], "update 1: 'x' is missing from the port"),
        ([{"x": 0, "y": 0}], [{"x": 0}], "'y' is missing from the reference"),
    ],
)
def test_first_difference_reports_nan_shape_and_missing_quantity_at_any_tolerance(port, reference, expected_text):
    difference = first_difference(port, reference, atol=1e9, rtol=1)
    assert expected_text in str(difference)
    assert difference.error == math.inf


@pytest.mark.parametrize("arguments", [([], []), ({"x": 0}, {"x": 0}), ([{"x": 0}], [{"x": 0}], math.nan)])
def test_first_difference_rejects_invalid_arguments(arguments):
    with pytest.raises(UserError):
        first_difference(*arguments)


@pytest.mark.parametrize(("momentum", "expected_location"), [(0.9, None), (0.5, (1, "0.w"))])
def test_first_difference_locates_wrong_momentum_in_second_update(momentum, expected_location):
    flax_mlp, torch_mlp = FlaxMLP(), make_torch_mlp()
    copy_weights(flax_mlp, torch_mlp)
    flax_optimizer = nnx.Optimizer(flax_mlp, optax.sgd(0.1, momentum), wrt=nnx.Param)
    torch_optimizer = torch.optim.SGD(torch_mlp.parameters(), 0.1, 0.9)
    port, reference = [], []
    for _ in range(2):
        flax_optimizer.update(flax_mlp, nnx.grad(lambda net: jnp.square(net(INPUTS)).mean())(flax_mlp))
        torch_optimizer.zero_grad()
        torch_mlp(torch.from_numpy(INPUTS)).square().mean().backward()
        torch_optimizer.step()
        port.append(weights_of(flax_mlp))
        reference.append(weights_of(torch_mlp))
    difference = first_difference(port, reference, atol=1e-5)
    assert (difference and (difference.update, difference.quantity)) == expected_location
