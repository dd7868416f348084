"""The layers of the built-in networks."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpg.errors import UserError
from jaxpg.networks.cpu_kernels import DenseLayer, apply_convolutions, apply_dense_layers

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "swish": jax.nn.swish,
}
HIDDEN_GAIN = math.sqrt(2)
CONVOLUTION_CHANNELS = 16
KERNEL_SIDE = 3
# Strided convolutions are added until neither side of the feature map exceeds this.
MAX_FEATURE_MAP_SIDE = 12
# The output channels, kernel side and stride of each layer of the Nature CNN (Mnih et al., 2015).
NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
MIN_NATURE_SIDE = 36


def make_orthogonal_linear(input_size: int, output_size: int, rngs: nnx.Rngs, gain: float = 1.0) -> nnx.Linear:
    """Creates a linear layer with a zero bias and an orthogonal kernel scaled by `gain`."""
    kernel_init = nnx.initializers.orthogonal(gain)
    return nnx.Linear(input_size, output_size, kernel_init=kernel_init, param_dtype=float, rngs=rngs)


class Dense(nnx.Module):
    """Linear layers, each followed by an activation.

    Args:
        input_size: The number of input features.
        widths: The output size of each layer; may be empty.
        activation: A key of `ACTIVATIONS`.
        rngs: The source of the initial parameters.

    Attributes:
        outputs: The number of output features.
    """

    def __init__(self, input_size: int, widths: Sequence[int], activation: str, rngs: nnx.Rngs) -> None:
        layer_shapes = pairwise([input_size, *widths])
        self.layers = nnx.List([make_orthogonal_linear(*shape, rngs, HIDDEN_GAIN) for shape in layer_shapes])
        self.activation = activation
        self.outputs = widths[-1] if widths else input_size

    def __call__(self, inputs: Array, head: nnx.Linear | None = None) -> Array:
        """Maps shape (*batch, input_size) to (*batch, outputs), and then through `head`, without an activation."""
        layers = [DenseLayer(layer, ACTIVATIONS[self.activation]) for layer in self.layers]
        if head is not None:
            layers.append(DenseLayer(head, lambda features: features))
        return apply_dense_layers(layers, inputs)


class Convolutions(nnx.Module):
    """Unpadded convolutions with ReLU, over the flattened image with which the features begin.

    By default they are 3×3: one of stride 1 for a small image, or else as many of stride 2 as reduce both sides to 12.

    Args:
        input_size: The number of input features. Those after the image pass through unchanged.
        image: The shape of the image.
        rngs: The source of the initial parameters.
        channel_axes: The axes of `image` that are merged, in this order, into the channels. The other two are the
            height and the width.
        is_nature: Whether to use `NATURE_LAYERS` instead.

    Attributes:
        outputs: The number of output features.
    """

    def __init__(
        self,
        input_size: int,
        image: tuple[int, ...],
        rngs: nnx.Rngs,
        channel_axes: tuple[int, ...] = (2,),
        is_nature: bool = False,
    ) -> None:
        self.image = image
        self.channel_axes = channel_axes
        height, width = (size for axis, size in enumerate(image) if axis not in channel_axes)
        channels = math.prod(image[axis] for axis in channel_axes)
        layers: list[nnx.Conv] = []
        if is_nature and min(height, width) < MIN_NATURE_SIDE:
            raise UserError(
                f"--network nature needs an image of at least {MIN_NATURE_SIDE}×{MIN_NATURE_SIDE} pixels, not"
                f" {height}×{width}. Use --network cnn."
            )
        while (
            len(layers) < len(NATURE_LAYERS) if is_nature else not layers or max(height, width) > MAX_FEATURE_MAP_SIDE
        ):
            default_layer = (CONVOLUTION_CHANNELS, KERNEL_SIDE, 2 if max(height, width) > MAX_FEATURE_MAP_SIDE else 1)
            output_channels, kernel_side, stride = NATURE_LAYERS[len(layers)] if is_nature else default_layer
            kernel_height, kernel_width = min(kernel_side, height), min(kernel_side, width)
            layers.append(
                nnx.Conv(
                    channels,
                    output_channels,
                    (kernel_height, kernel_width),
                    stride,
                    padding="VALID",
                    kernel_init=nnx.initializers.orthogonal(HIDDEN_GAIN),
                    param_dtype=float,
                    rngs=rngs,
                )
            )
            height, width = (height - kernel_height) // stride + 1, (width - kernel_width) // stride + 1
            channels = output_channels
        self.layers = nnx.List(layers)
        self.outputs = height * width * channels + input_size - math.prod(image)

    def __call__(self, inputs: Array) -> Array:
        """Maps shape (*batch, input_size) to (*batch, outputs)."""
        image_size = math.prod(self.image)
        images = inputs[..., :image_size].reshape(-1, *self.image)
        images = jnp.moveaxis(images, [axis + 1 for axis in self.channel_axes], range(3, images.ndim))
        images = images.reshape(*images.shape[:3], -1)  # (batch, height, width, channels)
        image_features = apply_convolutions(list(self.layers), images).reshape(*inputs.shape[:-1], -1)
        return jnp.concatenate([image_features, inputs[..., image_size:]], -1)


class GRU(nnx.Module):
    """A gated recurrent unit with the equations and gate order of `torch.nn.GRUCell`, so parameters can be copied.

        r  = sigmoid(W_ir·x + b_ir + W_hr·h + b_hr)
        z  = sigmoid(W_iz·x + b_iz + W_hz·h + b_hz)
        n  = tanh(W_in·x + b_in + r·(W_hn·h + b_hn))
        h′ = n + z·(h − n)

    Args:
        input_size: The size of x.
        hidden_size: The size of h.
        rngs: The source of the initial parameters.
    """

    def __init__(self, input_size: int, hidden_size: int, rngs: nnx.Rngs) -> None:
        self.from_input = make_orthogonal_linear(input_size, 3 * hidden_size, rngs)
        self.from_state = make_orthogonal_linear(hidden_size, 3 * hidden_size, rngs)

    def __call__(self, inputs: Array, hidden_state: Array) -> Array:
        """Maps x of shape (*batch, input_size) and h of shape (*batch, hidden_size) to h′."""
        input_reset, input_update, input_candidate = jnp.split(self.from_input(inputs), 3, -1)
        state_reset, state_update, state_candidate = jnp.split(self.from_state(hidden_state), 3, -1)
        reset_gate = jax.nn.sigmoid(input_reset + state_reset)
        candidate = jnp.tanh(input_candidate + reset_gate * state_candidate)
        update_gate = jax.nn.sigmoid(input_update + state_update)
        return candidate + update_gate * (hidden_state - candidate)
