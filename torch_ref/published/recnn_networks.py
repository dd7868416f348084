"""RecNN's policy, critic and behaviour model, and the dicts in which `reinforce_update` takes them."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_ref.published.common import mlp
from torch_ref.published.optimisers import RAdam, Ranger


class DiscreteActor(nn.Module):
    """π. It keeps the window too: ℓ, ω and λ with their graphs, and the pseudo-rewards, since its last step."""

    def __init__(self, input_dim: int, action_dim: int, hidden: Sequence[int] = (2048,)) -> None:
        super().__init__()
        self.layers = mlp(input_dim, *hidden, action_dim)
        self.clear_window()

    def clear_window(self) -> None:
        self.saved_log_probs: list[Tensor] = []
        self.correction: list[Tensor] = []
        self.lambda_k: list[Tensor] = []
        self.rewards: list[Tensor] = []

    def forward(self, state: Tensor) -> Tensor:
        return self.layers(state).softmax(-1)


class Beta(nn.Module):
    """The behaviour model β."""

    def __init__(self, input_dim: int, action_dim: int, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.layers = mlp(input_dim, *hidden, action_dim)

    def forward(self, state: Tensor) -> Tensor:
        return self.layers(state).softmax(-1)


class Critic(nn.Module):
    def __init__(
        self,
        input_dim: int,
        action_dim: int,
        hidden: Sequence[int] = (2048, 2048),
        init_w: float = 0.54,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([input_dim + action_dim, *hidden]))
        self.output = nn.Linear(hidden[-1], 1)
        for weight in self.output.parameters():
            nn.init.uniform_(weight, -init_w, init_w)

    def forward(self, state: Tensor, action: Tensor, kept: Sequence[Tensor] | None = None) -> Tensor:
        """Q, of shape (B, 1). `kept` marks the units that survive dropout in each layer; otherwise they are drawn."""
        x = torch.cat([state, action], 1)
        for index, layer in enumerate(self.hidden):
            x = layer(x).relu()
            if kept is None:
                x = nn.functional.dropout(x, self.dropout, self.training)
            else:
                x = x * kept[index] / (1 - self.dropout)
        return self.output(x)


def make_nets(policy: DiscreteActor, critic: Critic, behaviour: Beta | None = None) -> dict[str, nn.Module]:
    """The targets start as copies, without dropout."""
    nets: dict[str, nn.Module] = {"policy_net": policy, "value_net": critic}
    nets |= {f"target_{name}": copy.deepcopy(net).eval() for name, net in nets.items()}
    return nets if behaviour is None else nets | {"beta_net": behaviour}


def make_optimizers(
    nets: dict[str, nn.Module],
    lr: float = 1e-5,
    weight_decay: float = 1e-2,
    behaviour_weight_decay: float = 1e-5,
    ranger: bool = True,
) -> dict[str, Optimizer]:
    """Ranger, and RAdam for the behaviour model; or Adam for all three."""
    main, light = (Ranger, RAdam) if ranger else (torch.optim.Adam, torch.optim.Adam)
    optimizers: dict[str, Optimizer] = {
        f"{name}_optimizer": main(nets[f"{name}_net"].parameters(), lr=lr, weight_decay=weight_decay)
        for name in ("policy", "value")
    }
    if "beta_net" in nets:
        optimizers["beta_optimizer"] = light(nets["beta_net"].parameters(), lr=lr, weight_decay=behaviour_weight_decay)
    return optimizers
