"""UAAS's model, its settings, and the collector that turns an episode into the batch `sb`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from torch_ref.published.common import discounted_sums, mlp, tensor_for


@dataclasses.dataclass
class Config:
    """The `args` of the updaters and the collector."""

    discount: float = 0.995
    gae_lambda: float = 0.95
    max_grad_norm: float = 0.5
    use_gae: bool = False
    use_discounted_reward: bool = False
    max_episode_steps: int = 499


class ACModel(nn.Module):
    """`column` gives values of shape (T, 1), like the CartPole and Blackjack models (U2); otherwise they are (T,)."""

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        use_critic: bool = True,
        column: bool = True,
        hidden: Sequence[int] = (64, 64),
        actor_hidden: Sequence[int] = (64,),
        critic_hidden: Sequence[int] = (64,),
    ) -> None:
        super().__init__()
        self.use_critic, self.column = use_critic, column
        self.trunk = mlp(n_features, *hidden).append(nn.ReLU())
        self.actor = mlp(hidden[-1], *actor_hidden, n_actions)
        self.critic = mlp(hidden[-1], *critic_hidden, 1)

    def forward(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        features = self.trunk(obs)
        # Unvalidated, so that weights gone NaN (U7) show as a NaN loss.
        distribution = Categorical(logits=self.actor(features), validate_args=False)
        if not self.use_critic:
            return distribution, features.new_zeros(obs.shape[:-1])  # a scalar for one observation (U12)
        value = self.critic(features)
        return distribution, value if self.column else value.squeeze(-1)


def following_values(values: Tensor) -> Tensor:
    """V_{t+1}, with V_T = 0 however the episode ended (U11)."""
    return torch.cat([values[1:], values.new_zeros(1)])


def episode_batch(obs: Tensor, action: Tensor, reward: Tensor, value: Tensor, args: Config) -> dict[str, Tensor]:
    """The episode with its returns G, and the advantages G − V and GAE."""
    returns = reward.new_tensor(discounted_sums(reward, args.discount))
    errors = reward + args.discount * following_values(value) - value
    return {
        "obs": obs,
        "action": action,
        "reward": reward,
        "value": value,
        "discounted_reward": returns,
        "advantage": returns - value,
        "advantage_gae": reward.new_tensor(discounted_sums(errors, args.discount * args.gae_lambda)),
    }


@torch.no_grad()
def collect_experiences(env: Any, acmodel: nn.Module, args: Config) -> dict[str, Tensor]:
    """Play one episode of a Gymnasium environment."""
    observations, actions, rewards, values = [], [], [], []
    observation, _ = env.reset()
    for _ in range(args.max_episode_steps):
        observations.append(tensor_for(acmodel, observation).clone())
        distribution, value = acmodel(observations[-1])
        actions.append(distribution.sample())
        values.append(value.reshape(()))
        observation, reward, terminated, truncated, _ = env.step(actions[-1].item())
        rewards.append(float(reward))
        if terminated or truncated:
            break
    reward = tensor_for(acmodel, rewards)
    return episode_batch(torch.stack(observations), torch.stack(actions), reward, torch.stack(values), args)
