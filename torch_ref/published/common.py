"""What several of the originals have in common."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Device = torch.device | str


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers at the even positions, with ReLUs between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def tensor_for(network: nn.Module, data: Any, device: Device | None = None) -> Tensor:
    """`data` in the network's dtype; on the network's device unless another is given."""
    weight = next(network.parameters())
    return torch.as_tensor(data, dtype=weight.dtype, device=device or weight.device)


def discounted_sums(terms: Sequence[Any] | Tensor, discount: float) -> list[float]:
    """y_t = x_t + discount·y_{t+1}, in double precision."""
    sums, later = [], 0.0
    for term in reversed(terms.tolist() if isinstance(terms, Tensor) else terms):
        later = float(term) + discount * later
        sums.append(later)
    return sums[::-1]


def standardise(x: Tensor, epsilon: float) -> Tensor:
    """(x − mean)/(sd + ε). One element gives NaN (U7, P3, K6)."""
    centred = x - x.mean()
    return centred / ((centred.square().sum() / (len(x) - 1)).sqrt() + epsilon)
