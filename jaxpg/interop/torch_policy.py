"""A built-in network's greedy policy as a PyTorch module, from raw observations to the environment's actions."""

import math

import numpy as np
import torch
from flax import nnx
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor, nn

from jaxpg.envs.spaces import Actions, Field, Spaces
from jaxpg.interop.layouts import get_network_layout
from jaxpg.interop.port_check import copy_weights
from jaxpg.maths.distributions import MASKED_LOGIT
from jaxpg.maths.statistics import NORMALIZED_LIMIT, RunningMoments
from jaxpg.networks import layers as flax_layers
from jaxpg.training.normalization import NormalizerState

type TensorTree = Tensor | tuple[TensorTree, ...] | dict[str | int, TensorTree]

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "swish": nn.SiLU}


def _make_tensor(values: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype, order="C"))


def _round_down_to_float32(values: np.ndarray) -> Tensor:
    """Rounding to the nearest float32 could move a float64 bound outside its space."""
    with np.errstate(over="ignore"):
        nearest = values.astype(np.float32)
        return _make_tensor(np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest))


def _cast_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `Tensor.to`, which under torch.export would also assert that the input has the example's dtype."""
    return torch.ops.aten._to_copy(tensor, dtype=dtype)


def _convert_linear(source: nnx.Linear) -> nn.Linear:
    layer = nn.Linear(source.in_features, source.out_features)
    copy_weights([source], [layer])
    return layer


class FieldEncoder(nn.Module):
    """`Field.encode`: selects one array of the observation and returns features of shape (batch, field.size)."""

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field, self.entry_count = field, math.prod(field.shape)
        if field.choices:
            # Feature i is 1 where the entry at entry_indices[i] equals categories[i].
            categories = [start + i for start, n in zip(field.starts, field.choices, strict=True) for i in range(n)]
            self.categories = nn.Buffer(_make_tensor(categories, np.int64))
            entry_indices = np.repeat(np.arange(self.entry_count), field.choices)
            self.entry_indices = nn.Buffer(_make_tensor(entry_indices, np.int64))

    def forward(self, observation: TensorTree) -> Tensor:
        values = _cast_tensor(self.field.get_value(observation), torch.int64 if self.field.choices else torch.float32)
        values = values.reshape(-1, self.entry_count)
        if self.field.choices:
            return _cast_tensor(values.index_select(1, self.entry_indices) == self.categories, torch.float32)
        return values if self.field.scale == 1 else values * self.field.scale


class Normalizer(nn.Module):
    """`RunningMoments.normalize` with fixed statistics."""

    def __init__(self, moments: RunningMoments) -> None:
        super().__init__()
        self.mean = nn.Buffer(_make_tensor(moments.mean.value))
        self.std = nn.Buffer(_make_tensor(moments.std))

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)


class ConvolutionalEncoder(nn.Module):
    """Convolves the flattened image at the start of the features. The remaining features pass through."""

    def __init__(self, source: flax_layers.Convolutions) -> None:
        super().__init__()
        self.image_shape, self.channel_axis_count = tuple(source.image), len(source.channel_axes)
        spatial_axes = [axis for axis in range(len(source.image)) if axis not in source.channel_axes]
        self.axis_order = (0, *(axis + 1 for axis in (*source.channel_axes, *spatial_axes)))
        self.layers = nn.Sequential()
        for layer in source.layers:
            assert layer.bias is not None and isinstance(layer.strides, int)
            kernel = _make_tensor(np.transpose(layer.kernel[...], (3, 2, 0, 1)))
            output_channels, input_channels, height, width = kernel.shape
            convolution = nn.Conv2d(input_channels, output_channels, (height, width), layer.strides)
            convolution.load_state_dict({"weight": kernel, "bias": _make_tensor(layer.bias[...])})
            self.layers.extend([convolution, nn.ReLU()])

    def forward(self, features: Tensor) -> Tensor:
        image_size = math.prod(self.image_shape)
        image = features[:, :image_size].reshape(-1, *self.image_shape)
        image = image.permute(self.axis_order).flatten(1, self.channel_axis_count)  # (batch, channels, height, width)
        encoded = self.layers(image).flatten(1)
        return torch.cat([encoded, features[:, image_size:]], 1) if features.shape[1] > image_size else encoded


class GRUCell(nn.Module):
    """`nn.GRUCell` in elementary operations, because its fused kernel cannot be exported to ONNX."""

    def __init__(self, source: flax_layers.GRU) -> None:
        super().__init__()
        self.from_input = _convert_linear(source.from_input)
        self.from_state = _convert_linear(source.from_state)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        input_reset, input_update, input_new = self.from_input(features).chunk(3, 1)
        state_reset, state_update, state_new = self.from_state(state).chunk(3, 1)
        candidate = torch.tanh(input_new + torch.sigmoid(input_reset + state_reset) * state_new)
        return candidate + torch.sigmoid(input_update + state_update) * (state - candidate)


class GreedyAction(nn.Module):
    """The distribution's mode followed by `Actions.decode`. Integer actions are int64, and others float32."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.actions = actions
        if actions.kind == "continuous":
            center, scale = actions.compute_center_and_scale()
            self.center, self.scale = nn.Buffer(_make_tensor(center)), nn.Buffer(_make_tensor(scale))
            self.low = nn.Buffer(-_round_down_to_float32(-np.array(actions.low)))
            self.high = nn.Buffer(_round_down_to_float32(np.array(actions.high)))
        elif actions.joint_choices:
            self.combinations = nn.Buffer(_make_tensor(actions.decode(np.arange(actions.output_size), np), np.int64))
        elif actions.choices:
            self.starts = nn.Buffer(_make_tensor(actions.starts, np.int64))

    def forward(self, outputs: Tensor) -> Tensor:
        if self.actions.kind == "continuous":
            action = torch.minimum(torch.maximum(self.center + self.scale * outputs, self.low), self.high)
            if np.issubdtype(self.actions.dtype, np.integer):
                action = _cast_tensor(action.round(), torch.int64)
        elif self.actions.joint_choices:
            action = self.combinations.index_select(0, outputs.argmax(1))
        elif self.actions.choices:
            choices = list(self.actions.choices)
            logit_groups = outputs.split(choices, 1) if len(choices) > 1 else (outputs,)
            action = torch.stack([logits.argmax(1) for logits in logit_groups], 1) + self.starts
        else:
            action = _cast_tensor(outputs > 0, torch.int64)
        return action.reshape(-1, *self.actions.shape)


class TorchPolicy(nn.Module):
    """`policy(observation)` returns a batch of actions; if recurrent, `policy(observation, state)` also the next state.

    Args:
        network: A built-in network with its trained parameters.
        spaces: The environment's spaces.
        normalizer: The observation statistics of the run.
    """

    def __init__(self, network: nnx.Module, spaces: Spaces, normalizer: NormalizerState) -> None:
        super().__init__()
        layout = get_network_layout(network)
        self.feature_encoders = nn.ModuleList(map(FieldEncoder, spaces.actor))
        self.mask_encoders = nn.ModuleList(map(FieldEncoder, spaces.mask))
        self.trunk = nn.Sequential()
        if normalizer.actor:
            self.trunk.append(Normalizer(normalizer.actor))
        if layout.convolutions:
            self.trunk.append(ConvolutionalEncoder(layout.convolutions))
        for layer in layout.actor[:-1]:
            self.trunk.extend([_convert_linear(layer), _ACTIVATIONS[layout.activation]()])
        self.cell = GRUCell(layout.cell) if layout.cell else None
        self.head = _convert_linear(layout.actor[-1])
        self.greedy_action = GreedyAction(spaces.actions)

    def forward(self, observation: TensorTree, state: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        features = self.trunk(torch.cat([encoder(observation) for encoder in self.feature_encoders], 1))
        if self.cell:
            features = self.cell(features, state)
        outputs = self.head(features)
        if self.mask_encoders:
            is_illegal = torch.cat([encoder(observation) for encoder in self.mask_encoders], 1) == 0
            outputs = outputs.masked_fill(is_illegal, MASKED_LOGIT)
        action = self.greedy_action(outputs)
        return (action, features) if self.cell else action
