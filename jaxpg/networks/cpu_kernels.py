"""Dense and convolutional layer stacks, in the memory layout that is fastest on the backend.

This is the only module of `networks`, `updaters` and `maths` that depends on the backend. Every layout computes the
same function, runs on every backend, and supports forward- and reverse-mode differentiation.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

# From this batch size on, the batch axis fills the CPU's vector registers better than the feature axis does.
MIN_FEATURES_FIRST_ROWS = 64
# Up to this many multiplications, a call to the matrix library costs more than it saves.
MAX_INLINE_MULTIPLICATIONS = 1024


class DenseLayer(NamedTuple):
    """A linear layer and the element-wise function that follows it."""

    linear: nnx.Linear
    activation: Callable[[Array], Array]


def is_cpu_backend() -> bool:
    """Returns whether to use the CPU layouts. It is read when a function is traced."""
    return jax.default_backend() == "cpu"


def apply_dense_layers(layers: Sequence[DenseLayer], inputs: Array) -> Array:
    """Applies x ← activation(x·W + b) for each layer in order.

    Args:
        layers: The layers, possibly none.
        inputs: Shape (*batch, input_size).

    Returns:
        Shape (*batch, output_size).
    """
    on_cpu = is_cpu_backend()
    row_count = math.prod(inputs.shape[:-1])
    if layers and on_cpu and row_count >= MIN_FEATURES_FIRST_ROWS:
        return _apply_dense_features_first(layers, inputs)
    batch_axes = tuple(range(inputs.ndim - 1))
    features = inputs
    for layer in layers:
        kernel, bias = _get_kernel_and_bias(layer.linear)
        if on_cpu and row_count * kernel.size <= MAX_INLINE_MULTIPLICATIONS:
            product = (features[..., None] * jnp.expand_dims(kernel, batch_axes)).sum(-2)
        else:
            product = features @ kernel
        features = layer.activation(product + jnp.expand_dims(bias, batch_axes))
    return features


def apply_convolutions(layers: Sequence[nnx.Conv], images: Array) -> Array:
    """Applies unpadded convolutions, each followed by ReLU.

    Args:
        layers: Two-dimensional convolutions, each with one stride for both axes.
        images: Shape (batch, height, width, channels).

    Returns:
        Shape (batch, features), flattened in PyTorch's order: channel, row, column.
    """
    if is_cpu_backend():
        return _convolve_patches(layers, images)
    for layer in layers:
        images = jax.nn.relu(layer(images))
    return jnp.moveaxis(images, -1, 1).reshape(len(images), -1)


def _apply_dense_features_first(layers: Sequence[DenseLayer], inputs: Array) -> Array:
    """Holds the activations as (features, rows).

    XLA's fast CPU kernels cannot transpose their left operand, which a kernel's gradient needs in the (rows, features)
    layout. In this layout only the small kernels are transposed.
    """
    batch_shape = inputs.shape[:-1]
    features, feature_axis = inputs.reshape(math.prod(batch_shape), -1), 1
    for layer in layers:
        features = layer.activation(_apply_linear(*_get_kernel_and_bias(layer.linear), features, feature_axis))
        feature_axis = 0
    return features.T.reshape(*batch_shape, -1)


def _convolve_patches(layers: Sequence[nnx.Conv], images: Array) -> Array:
    """Multiplies each kernel by a matrix of image patches: XLA's CPU convolution has a very slow gradient in a loop."""
    features = images.transpose(3, 1, 2, 0)  # (channels, height, width, batch)
    for layer in layers:
        kernel, bias = _get_kernel_and_bias(layer)
        kernel_height, kernel_width, _, output_channels = kernel.shape
        _, height, width, _ = features.shape
        row_span, column_span = height - kernel_height + 1, width - kernel_width + 1
        patches = jnp.concatenate(
            [
                features[:, row : row + row_span : layer.strides, column : column + column_span : layer.strides]
                for row in range(kernel_height)
                for column in range(kernel_width)
            ]
        )
        outputs = _apply_linear(kernel.reshape(-1, output_channels), bias, patches.reshape(len(patches), -1), 0)
        features = jax.nn.relu(outputs).reshape(output_channels, *patches.shape[1:])
    return features.reshape(-1, len(images)).T


def _get_kernel_and_bias(layer: nnx.Linear | nnx.Conv) -> tuple[Array, Array]:
    assert layer.bias is not None
    return layer.kernel[...], layer.bias[...]


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _apply_linear(kernel: Array, bias: Array, inputs: Array, feature_axis: int) -> Array:
    """Applies a linear layer along `feature_axis` of the matrix `inputs`, giving shape (output_size, rows)."""
    return _multiply_transposed(kernel, inputs, feature_axis) + bias[:, None]


def _multiply_transposed(kernel: Array, inputs: Array, feature_axis: int) -> Array:
    # The barrier keeps XLA from folding the transpose back into the matrix multiplication.
    return jnp.tensordot(lax.optimization_barrier(kernel.T), inputs, (1, feature_axis))


@_apply_linear.defjvp
def _differentiate_linear(
    feature_axis: int, primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    """Each term is written so that its transpose, which reverse mode runs, is a fast CPU kernel."""
    kernel, bias, inputs = primals
    kernel_tangent, bias_tangent, inputs_tangent = tangents
    outputs = _apply_linear(kernel, bias, inputs, feature_axis)
    if feature_axis == 0:
        kernel_term = jnp.tensordot(kernel_tangent, inputs, (0, 0))
    else:
        kernel_term = _multiply_transposed(kernel_tangent, inputs, feature_axis)
    # This transposes to a matrix-vector product, which is compiled inline; a broadcast's sum would call the library.
    bias_term = jnp.tensordot(bias_tangent, lax.optimization_barrier(jnp.ones_like(outputs[0])), 0)
    if feature_axis == 0 and len(bias) == 1:
        # A matrix multiplication would transpose to an outer product in (rows, features) order, and then a copy.
        inputs_term = (kernel * inputs_tangent).sum(0, keepdims=True)
    else:
        inputs_term = jnp.tensordot(kernel, inputs_tangent, (0, feature_axis))
    return outputs, kernel_term + bias_term + inputs_term
