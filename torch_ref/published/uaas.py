"""The three UAAS updaters. Each is called as `(optimizer, acmodel, sb, args)` and takes one step."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_ref.published.common import standardise
from torch_ref.published.uaas_episodes import Config, following_values

Batch = Mapping[str, Tensor]


def compute_policy_loss_reinforce(logps: Tensor, returns: Tensor) -> Tensor:
    """−Σ ℓ_t·Z(x)_t."""
    return -(logps * standardise(returns, 1e-10)).sum()


def compute_policy_loss_with_baseline(logps: Tensor, advantages: Tensor) -> Tensor:
    """−Σ ℓ_t·A_t."""
    return -(logps * advantages).sum()


def update_parameters_reinforce(optimizer: Optimizer, acmodel: nn.Module, sb: Batch, args: Config) -> dict[str, float]:
    distribution, _ = acmodel(sb["obs"])
    signal = sb["discounted_reward"] if args.use_discounted_reward else sb["reward"]  # U8
    policy_loss = compute_policy_loss_reinforce(distribution.log_prob(sb["action"]), signal)
    optimizer.zero_grad()
    policy_loss.backward()
    optimizer.step()
    return {"policy_loss": policy_loss.item()}


def update_parameters_with_baseline(
    optimizer: Optimizer, acmodel: nn.Module, sb: Batch, args: Config
) -> dict[str, float]:
    return _step_with_critic(optimizer, acmodel, sb, args, sb["advantage_gae"] if args.use_gae else sb["advantage"])


class UAASParameterUpdate:
    """The switching updater. The threshold `q` and the counter `j` last across episodes; `flags` are the latest's."""

    def __init__(self, alpha: float, epsilon: float) -> None:
        self.alpha, self.epsilon = alpha, epsilon
        self.q, self.j = 0.0, 1
        self.flags: list[bool] = []

    def observe(self, score: float) -> bool:
        self.j += 1
        self.q += self.j ** (-0.5 + self.epsilon) * ((self.q <= score) - self.alpha)  # U4, U5
        return self.q <= score  # U3

    def __call__(self, optimizer: Optimizer, acmodel: nn.Module, sb: Batch, args: Config) -> dict[str, float]:
        values, returns = sb["value"], sb["discounted_reward"]
        scores = (values - returns).square().tolist()
        self.flags = [*map(self.observe, scores[1:]), False]
        choices = torch.stack([returns, sb["reward"] + args.discount * following_values(values)])
        # Each flag picks a whole row, so the advantages have shape (T, T) (U1).
        advantages = choices[torch.tensor(self.flags).long()] - values
        return _step_with_critic(optimizer, acmodel, sb, args, advantages)


def _step_with_critic(
    optimizer: Optimizer, acmodel: nn.Module, sb: Batch, args: Config, advantages: Tensor
) -> dict[str, float]:
    distribution, values = acmodel(sb["obs"])
    policy_loss = compute_policy_loss_with_baseline(distribution.log_prob(sb["action"]), advantages)
    # A norm, not a mean square (U9). A column of values broadcasts it over (T, T) (U2).
    value_loss = torch.linalg.vector_norm(sb["discounted_reward"] - values)
    optimizer.zero_grad()
    (policy_loss + value_loss).backward()
    # Parameters without a gradient count as zero (U10).
    grad_norm = nn.utils.clip_grad_norm_(acmodel.parameters(), args.max_grad_norm)
    optimizer.step()
    return {"policy_loss": policy_loss.item(), "value_loss": value_loss.item(), "grad_norm": grad_norm.item()}
