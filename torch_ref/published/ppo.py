"""The clipped PPO optimiser, with its two models and its memory of one episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from torch_ref.published.common import Device, discounted_sums, mlp, standardise, tensor_for


def _orthogonal_mlp(*widths: int) -> nn.Sequential:
    network = mlp(*widths)
    for layer in network:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network


class ActorModel(nn.Module):
    def __init__(self, state_size: int, action_size: int, hidden: Sequence[int] = (256, 128)) -> None:
        super().__init__()
        self.layers = _orthogonal_mlp(state_size, *hidden, action_size)

    def forward(self, states: Tensor, actions: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Actions, drawn unless given, with their log-probabilities and the entropies."""
        # Given probabilities rather than logits, Categorical clamps them (P6).
        distribution = Categorical(probs=self.layers(states).softmax(-1), validate_args=False)
        actions = distribution.sample() if actions is None else actions
        return actions, distribution.log_prob(actions), distribution.entropy()


class CriticModel(nn.Module):
    def __init__(self, state_size: int, hidden: Sequence[int] = (256, 128)) -> None:
        super().__init__()
        self.layers = _orthogonal_mlp(state_size, *hidden, 1)

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states)


class Memory:
    def __init__(self) -> None:
        self.steps: list[tuple[Any, ...]] = []

    def add(self, actor_state: Any, critic_state: Any, action: int, log_prob: float, reward: float) -> None:
        self.steps.append((actor_state, critic_state, action, log_prob, reward))

    def experiences(self, clear: bool = True) -> tuple[Any, ...]:
        """Actor states, critic states, actions, log-probabilities and rewards, one row a step; then their count."""
        experiences = (*(np.vstack(column) for column in zip(*self.steps, strict=True)), len(self.steps))
        if clear:
            self.steps = []
        return experiences


class Optimizer:
    """After `learn`, `targets`, `advantages` and `group_losses` hold that call's intermediate results."""

    def __init__(
        self,
        device: Device,
        actor_model: nn.Module,
        critic_model: nn.Module,
        optimizer: torch.optim.Optimizer,
        n_step: int = 8,
        batch_size: int = 32,
        gamma: float = 0.995,
        epsilon: float = 0.1,
        entropy_weight: float = 1e-3,
        gradient_clip: float = 0.5,
    ) -> None:
        self.device, self.optimizer = device, optimizer
        self.actor_model, self.critic_model = actor_model, critic_model
        self.batch_size, self.gamma, self.epsilon, self.entropy_weight = batch_size, gamma, epsilon, entropy_weight
        self.n_step, self.gradient_clip = n_step, gradient_clip  # never read (P2)
        self.targets = self.advantages = torch.empty(0)
        self.group_losses: list[dict[str, Tensor]] = []

    def learn(self, memory: Any, permutation: Any = None) -> float:
        """One pass over the episode in shuffled groups. Returns the unweighted mean of their losses (P4)."""
        actor_states, critic_states, actions, log_probs, rewards, count = memory.experiences()
        actor_states, critic_states = self._tensor(actor_states), self._tensor(critic_states)
        actions = torch.as_tensor(actions, device=self.device).long().flatten()
        log_probs = self._tensor(log_probs).flatten()

        from_start = np.ravel(rewards) * self.gamma ** np.arange(count)  # P1
        self.targets = self._tensor(discounted_sums(from_start.tolist(), 1.0))
        with torch.no_grad():
            self.advantages = standardise(self.targets - self.critic_model(critic_states).flatten(), 1e-10)

        order = torch.randperm(count) if permutation is None else torch.as_tensor(permutation)
        steps = (actor_states, critic_states, actions, log_probs, self.advantages, self.targets)
        self.group_losses = [self._step(*(x[group] for x in steps)) for group in order.split(self.batch_size)]
        self.entropy_weight *= 0.995  # P5
        return torch.stack([losses["loss"] for losses in self.group_losses]).mean().item()

    def _step(
        self,
        actor_states: Tensor,
        critic_states: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        targets: Tensor,
    ) -> dict[str, Tensor]:
        """L = −mean min(ρA, clamp(ρ, 1−ε, 1+ε)·A) + mean (H − v)²/2 − w·mean entropy."""
        _, log_probs, entropies = self.actor_model(actor_states, actions)
        ratios = (log_probs - old_log_probs).exp()
        clamped = ratios.clamp(1 - self.epsilon, 1 + self.epsilon)
        policy_loss = -torch.min(ratios * advantages, clamped * advantages).mean()
        value_loss = (targets - self.critic_model(critic_states).flatten()).square().mean()
        entropy = entropies.mean()
        loss = policy_loss + 0.5 * value_loss - self.entropy_weight * entropy
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        losses = {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return {name: value.detach() for name, value in losses.items()}

    def _tensor(self, data: Any) -> Tensor:
        return tensor_for(self.actor_model, data, self.device)
