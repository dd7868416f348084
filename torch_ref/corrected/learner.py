"""What the corrected updaters share: Adam with gradient-norm clipping, the schedule, and batch statistics."""

import torch
from torch import Tensor

from torch_ref.corrected.networks import ActorCritic


def standardise(values: Tensor) -> Tensor:
    """Computes (x − mean x)/(std x + 10⁻⁸) over all elements; 0 for a single element."""
    return (values - values.mean()) / (values.std() + 1e-8) if values.numel() > 1 else torch.zeros_like(values)


def anneal_linearly(initial_value: float, final_fraction: float, progress: float) -> float:
    """Interpolates from `initial_value` at progress 0 to `initial_value · final_fraction` at progress 1."""
    return (1 - progress) * initial_value + progress * initial_value * final_fraction


def compute_explained_variance(values: Tensor, targets: Tensor) -> float:
    """Computes 1 − Var(targets − values)/Var(targets); 0 if the targets are constant."""
    variance = targets.var(correction=0)
    return float(1 - (targets - values).var(correction=0) / variance) if variance > 0 else 0.0


class Learner:
    """A network and its Adam optimizer."""

    def __init__(self, model: ActorCritic) -> None:
        self.model = model
        self.optimiser = torch.optim.Adam(model.parameters())

    def take_gradient_step(self, loss: Tensor, lr: float, max_grad_norm: float) -> Tensor:
        """Takes one clipped Adam step on a scalar loss, and returns the gradient norm before clipping."""
        self.optimiser.param_groups[0]["lr"] = lr
        self.optimiser.zero_grad()
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_grad_norm)
        self.optimiser.step()
        return gradient_norm
