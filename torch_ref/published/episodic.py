"""The episodic REINFORCE agent."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from torch_ref.published.common import Device, discounted_sums, mlp, tensor_for


class REINFORCE:
    def __init__(
        self,
        n_features: int,
        n_actions: int,
        device: Device,
        lr: float,
        hidden: Sequence[int] = (64, 64, 64, 64),
        weights_dir: Path | str = "weights",
    ) -> None:
        self.device = device
        self.weights_dir = Path(weights_dir)
        self.policy_net = mlp(n_features, *hidden, n_actions).to(device)
        self.optimizer = torch.optim.Adam(self.policy_net.parameters(), lr=lr)

    def select_action(self, x: Any, action: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An action, drawn unless given, and its log-probability.

        An observation of shape (1, D) gives results of shape (1,), as in the original. (D,) gives scalars (R3).
        """
        distribution = Categorical(logits=self.policy_net(tensor_for(self.policy_net, x)))
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action)

    def get_loss(
        self, rewards: Sequence[float], action_log_probs: Sequence[Tensor], gamma: float, device: Device
    ) -> Tensor:
        """−Σ ℓ_t·G_t. Log-probabilities of shape (1,) broadcast it to −(Σ ℓ_t)(Σ G_t) (R2)."""
        returns = tensor_for(self.policy_net, discounted_sums(rewards, gamma), device)
        return -(torch.stack(list(action_log_probs)) * returns).sum()

    def update_params(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def save_params(self, env_name: str, episode: int, acc_reward: float) -> Path:
        """Write the network's `state_dict` with `torch.save`. The `.h5` ending is the original's; it is not HDF5."""
        self.weights_dir.mkdir(parents=True, exist_ok=True)
        path = self.weights_dir / f"{env_name.replace('/', '-')}_episode{episode}_reward{acc_reward:.0f}.h5"
        torch.save(self.policy_net.state_dict(), path)
        return path

    def load_params(self, weights_filename: Path | str) -> None:
        """From a path, or from a name within `weights_dir`."""
        path = Path(weights_filename)
        path = path if path.exists() else self.weights_dir / path
        self.policy_net.load_state_dict(torch.load(path, map_location=self.device, weights_only=True))
