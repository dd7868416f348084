"""The actor-critic networks (MLP, CNN, GRU) and their action distributions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "swish": nn.SiLU}
ILLEGAL_LOGIT = -1e9

type Index = int | slice | Tensor | tuple[Index, ...]


class Observation(NamedTuple):
    """The actor's features, the features that only the critic receives, and the mask of legal actions."""

    actor: Tensor
    critic_only: Tensor | None = None
    mask: Tensor | None = None

    def select_rows(self, index: Index) -> "Observation":
        """Indexes the batch axes of every field."""
        return Observation._make(None if field is None else field[index] for field in self)

    @staticmethod
    def concatenate(parts: Sequence["Observation"]) -> "Observation":
        """Concatenates observations along the first axis."""
        return Observation._make(None if field[0] is None else torch.cat(field) for field in zip(*parts, strict=True))


@dataclass(frozen=True)
class NetworkSpec:
    """A network's sizes and architecture.

    Attributes:
        features: The number of the actor's input features.
        outputs: The number of logits or means.
        critic_only_features: The number of additional input features of the critic.
        kind: "mlp", "cnn", "nature" or "gru".
        hidden: The widths of the hidden layers. In a GRU network the last one is the recurrent cell.
        activation: A key of `ACTIVATIONS`.
        shared_trunk: Whether the critic reads the actor's features.
        image: The height, width and channels of the image with which a CNN's features begin.
        actions: "discrete", "multi_discrete", "multi_binary" or "continuous".
        choices: The size of each component of a multi_discrete action.
    """

    features: int
    outputs: int
    critic_only_features: int = 0
    kind: str = "mlp"
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    shared_trunk: bool = False
    image: tuple[int, int, int] = (0, 0, 0)
    actions: str = "discrete"
    choices: tuple[int, ...] = ()


class MultiCategorical:
    """Independent categorical distributions over consecutive slices of the logits, of sizes `choices`."""

    def __init__(self, logits: Tensor, choices: tuple[int, ...]) -> None:
        self.components = [Categorical(logits=part) for part in logits.split(choices, -1)]

    def sample(self) -> Tensor:
        return torch.stack([component.sample() for component in self.components], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.components, action.unbind(-1), strict=True)
        return torch.stack([component.log_prob(choice) for component, choice in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([component.entropy() for component in self.components]).sum(0)


class NetworkOutput(NamedTuple):
    """The action distribution, the values of shape (rows,), and a GRU's next hidden state."""

    distribution: Distribution | MultiCategorical
    value: Tensor
    hidden_state: Tensor | None


def init_orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Gives a layer orthogonal weights and a zero bias, and returns it."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Trunk(nn.Module):
    """The hidden layers: convolutions in a CNN, then dense layers, then the cell in a GRU network."""

    def __init__(self, input_size: int, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.activation = ACTIVATIONS[spec.activation]()
        self.convolutions = nn.ModuleList()
        if spec.kind == "cnn":
            input_size += self._add_convolutions() - math.prod(spec.image)
        elif spec.kind == "nature":
            input_size += self._add_nature_convolutions() - math.prod(spec.image)
        self.dense = nn.ModuleList()
        for width in spec.hidden[:-1] if spec.kind == "gru" else spec.hidden:
            self.dense.append(init_orthogonal(nn.Linear(input_size, width)))
            input_size = width
        self.cell = nn.GRUCell(input_size, spec.hidden[-1]) if spec.kind == "gru" else None

    def _add_nature_convolutions(self) -> int:
        """Adds the three layers of Mnih et al. (2015). Returns their flattened output size."""
        height, width, channels = self.spec.image
        layers = [nn.Conv2d(channels, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)]
        self.convolutions.extend(map(init_orthogonal, layers))
        return nn.Sequential(*layers)(torch.zeros(channels, height, width)).numel()

    def _add_convolutions(self) -> int:
        """Adds one layer, or as many strided ones as reduce both sides to 12. Returns their flattened output size."""
        height, width, channels = self.spec.image
        image = torch.zeros(channels, height, width)
        while not self.convolutions or max(image.shape[1:]) > 12:
            channels, height, width = image.shape
            stride = 2 if max(height, width) > 12 else 1
            self.convolutions.append(init_orthogonal(nn.Conv2d(channels, 16, (min(height, 3), min(width, 3)), stride)))
            image = self.convolutions[-1](image)
        return image.numel()

    def forward(self, features: Tensor, hidden_state: Tensor | None) -> Tensor:
        """Maps shape (rows, input_size) to (rows, width), which in a GRU network is the next hidden state."""
        if self.convolutions:
            image_size = math.prod(self.spec.image)
            image = features[:, :image_size].unflatten(1, self.spec.image).permute(0, 3, 1, 2)
            for convolution in self.convolutions:
                image = convolution(image).relu()
            features = torch.cat([image.flatten(1), features[:, image_size:]], 1)
        for layer in self.dense:
            features = self.activation(layer(features))
        return features if self.cell is None else self.cell(features, hidden_state)


class ActorCritic(nn.Module):
    """A policy head and a value head, on a shared trunk or on one each."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.recurrent = spec.kind == "gru"
        self.actor = Trunk(spec.features, spec)
        self.critic = None if spec.shared_trunk else Trunk(spec.features + spec.critic_only_features, spec)
        self.policy = init_orthogonal(nn.Linear(spec.hidden[-1], spec.outputs), 0.01)
        self.value = init_orthogonal(nn.Linear(spec.hidden[-1], 1), 1.0)
        if spec.actions == "continuous":
            self.log_std = nn.Parameter(torch.zeros(spec.outputs))

    def forward(self, observation: Observation, hidden_state: Tensor | None = None) -> NetworkOutput:
        """Evaluates the actor and the critic.

        Args:
            observation: Batch shape (rows,).
            hidden_state: For a GRU network, shape (rows, trunks, width); None stands for zeros.

        Returns:
            The action distribution, the values and the next hidden state.
        """
        trunk_outputs = [self.actor(observation.actor, None if hidden_state is None else hidden_state[:, 0])]
        if self.critic is not None:
            fields = [field for field in (observation.actor, observation.critic_only) if field is not None]
            trunk_outputs.append(
                self.critic(torch.cat(fields, 1), None if hidden_state is None else hidden_state[:, 1])
            )
        return NetworkOutput(
            distribution=self._make_distribution(self.policy(trunk_outputs[0]), observation.mask),
            value=self.value(trunk_outputs[-1]).squeeze(1),
            hidden_state=torch.stack(trunk_outputs, 1) if self.recurrent else None,
        )

    def sample_actions(self, observation: Observation) -> Tensor:
        """Samples from a feedforward policy without evaluating the critic."""
        return self._make_distribution(self.policy(self.actor(observation.actor, None)), observation.mask).sample()

    def _make_distribution(self, outputs: Tensor, mask: Tensor | None) -> Distribution | MultiCategorical:
        if self.spec.actions == "continuous":
            return Independent(Normal(outputs, self.log_std.exp()), 1)
        if mask is not None:
            outputs = outputs.masked_fill(~mask, ILLEGAL_LOGIT)
        if self.spec.actions == "multi_discrete":
            return MultiCategorical(outputs, self.spec.choices)
        if self.spec.actions == "multi_binary":
            return Independent(Bernoulli(logits=outputs), 1)
        return Categorical(logits=outputs)
