"""Corrected REINFORCE, baseline and UAAS: one Adam step on a batch of whole episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ref.corrected.learner import Learner, anneal_linearly, compute_explained_variance, standardise
from torch_ref.corrected.networks import ActorCritic, Observation

BACKPROPAGATION_STEPS = 64
MIN_TRACKER_STEP_SIZE = 0.005


@dataclass(frozen=True)
class EpisodicSettings:
    """The hyperparameters; `docs/algorithms/` defines them."""

    lr: float = 1e-3
    lr_end: float = 1.0
    gamma: float = 0.99
    gae_lambda: float = 0.95
    entropy_weight: float = 0.0
    entropy_end: float = 1.0
    value_weight: float = 0.5
    max_grad_norm: float = 0.5
    alpha: float = 0.1
    epsilon: float = 0.1
    standardise: bool = True
    advantage: str = "monte-carlo"
    bootstrap_on: str = "large-error"


class Episode(NamedTuple):
    """T actions and rewards, and T + 1 observations, of which the last follows the final step."""

    observation: Observation
    action: Tensor
    reward: list[float]
    terminated: bool


class Evaluation(NamedTuple):
    """The network's outputs for the concatenated steps of all episodes, and for each episode's last observation."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    final_values: Tensor


def compute_discounted_sums(terms: Sequence[float], discount: float, final_sum: float = 0.0) -> list[float]:
    """Computes y_t = x_t + discount·y_{t+1}, with y_T = `final_sum`."""
    sums, running_sum = [], final_sum
    for term in reversed(terms):
        running_sum = term + discount * running_sum
        sums.append(running_sum)
    return sums[::-1]


class Reinforce(Learner):
    """Minimizes L = −mean ℓ_t·Z(G)_t − w·mean entropy."""

    def __init__(self, model: ActorCritic, settings: EpisodicSettings) -> None:
        super().__init__(model)
        self.settings = settings

    def update(self, episodes: Sequence[Episode], progress: float = 0.0) -> dict[str, float]:
        """Takes one gradient step and returns its metrics. `progress` is the fraction of the budget already used."""
        loss, metrics = self.compute_loss(episodes, progress)
        lr = anneal_linearly(self.settings.lr, self.settings.lr_end, progress)
        gradient_norm = self.take_gradient_step(loss, lr, self.settings.max_grad_norm)
        return metrics | {"grad_norm": gradient_norm.item()}

    def compute_loss(self, episodes: Sequence[Episode], progress: float) -> tuple[Tensor, dict[str, float]]:
        """Returns the scalar loss and its metrics."""
        evaluation = self._evaluate_episodes(episodes)
        returns = []
        for episode in episodes:
            returns += compute_discounted_sums(episode.reward, self.settings.gamma)
        return self._compute_actor_loss(evaluation, evaluation.log_probs.new_tensor(returns), progress)

    def _compute_actor_loss(
        self, evaluation: Evaluation, weights: Tensor, progress: float
    ) -> tuple[Tensor, dict[str, float]]:
        if self.settings.standardise:
            weights = standardise(weights)
        policy_loss = -(evaluation.log_probs * weights).mean()
        entropy = evaluation.entropies.mean()
        entropy_weight = anneal_linearly(self.settings.entropy_weight, self.settings.entropy_end, progress)
        return policy_loss - entropy_weight * entropy, {"policy_loss": policy_loss.item(), "entropy": entropy.item()}

    def _evaluate_episodes(self, episodes: Sequence[Episode]) -> Evaluation:
        final_observations = [episode.observation.select_rows(slice(-1, None)) for episode in episodes]
        if not self.model.recurrent:
            observations = [episode.observation.select_rows(slice(-1)) for episode in episodes]
            distribution, values, _ = self.model(Observation.concatenate(observations))
            final_values = self.model(Observation.concatenate(final_observations)).value
            log_probs = distribution.log_prob(torch.cat([episode.action for episode in episodes]))
            return Evaluation(log_probs, distribution.entropy(), values, final_values)
        steps, final_values = [], []
        for episode, final_observation in zip(episodes, final_observations, strict=True):
            hidden_state = None
            for time in range(len(episode.reward)):
                if hidden_state is not None and time % BACKPROPAGATION_STEPS == 0:
                    hidden_state = hidden_state.detach()
                row = slice(time, time + 1)
                distribution, value, hidden_state = self.model(episode.observation.select_rows(row), hidden_state)
                steps.append((distribution.log_prob(episode.action[row]), distribution.entropy(), value))
            final_values.append(self.model(final_observation, hidden_state).value)
        log_probs, entropies, values = (torch.cat(column) for column in zip(*steps, strict=True))
        return Evaluation(log_probs, entropies, values, torch.cat(final_values))


class Baseline(Reinforce):
    """Minimizes L = −mean ℓ_t·Z(A)_t + c_v·mean (G_t − v_t)² − w·mean entropy."""

    def compute_loss(self, episodes: Sequence[Episode], progress: float) -> tuple[Tensor, dict[str, float]]:
        evaluation = self._evaluate_episodes(episodes)
        values_by_episode = evaluation.values.split([len(episode.reward) for episode in episodes])
        final_values = evaluation.final_values.tolist()
        returns, advantages = [], []
        for episode, step_values, final_value in zip(episodes, values_by_episode, final_values, strict=True):
            values = [*step_values.tolist(), 0.0 if episode.terminated else final_value]
            episode_returns = compute_discounted_sums(episode.reward, self.settings.gamma, final_sum=values[-1])
            returns += episode_returns
            advantages += self.compute_advantages(episode.reward, values, episode_returns)
        targets = evaluation.values.new_tensor(returns)
        actor_loss, metrics = self._compute_actor_loss(evaluation, targets.new_tensor(advantages), progress)
        value_loss = torch.nn.functional.mse_loss(evaluation.values, targets)
        metrics["value_loss"] = value_loss.item()
        metrics["explained_variance"] = compute_explained_variance(evaluation.values.detach(), targets)
        return actor_loss + self.settings.value_weight * value_loss, metrics

    def compute_advantages(self, rewards: list[float], values: list[float], returns: list[float]) -> list[float]:
        """Computes one episode's T advantages from its T rewards and returns and its T + 1 values."""
        gamma = self.settings.gamma
        if self.settings.advantage == "gae":
            td_errors = [reward + gamma * values[time + 1] - values[time] for time, reward in enumerate(rewards)]
            return compute_discounted_sums(td_errors, gamma * self.settings.gae_lambda)
        return [step_return - values[time] for time, step_return in enumerate(returns)]


class UAAS(Baseline):
    """Uses the baseline's loss with A_t = f_t·Y_t + (1 − f_t)·G_t − V_t, where f_t depends on the score at t + 1."""

    def __init__(self, model: ActorCritic, settings: EpisodicSettings) -> None:
        super().__init__(model, settings)
        self.threshold = 0.0
        self.counter = 1
        self.flags: list[bool] = []

    def compute_loss(self, episodes: Sequence[Episode], progress: float) -> tuple[Tensor, dict[str, float]]:
        self.flags = []
        loss, metrics = super().compute_loss(episodes, progress)
        flagged_share = sum(self.flags) / max(len(self.flags), 1)
        return loss, metrics | {"threshold": self.threshold, "flagged_share": flagged_share}

    def compute_advantages(self, rewards: list[float], values: list[float], returns: list[float]) -> list[float]:
        targets = list(returns)
        for time in range(len(rewards) - 1):
            flag = self.observe_score((values[time + 1] - returns[time + 1]) ** 2)
            self.flags.append(flag)
            if flag == (self.settings.bootstrap_on == "large-error"):
                targets[time] = rewards[time] + self.settings.gamma * values[time + 1]
        return [target - values[time] for time, target in enumerate(targets)]

    def observe_score(self, score: float) -> bool:
        """Returns whether the score reaches the threshold, and then takes one step of the quantile recursion."""
        flag = self.threshold <= score
        is_warmup = self.counter < 1 / self.settings.alpha + 0.5 or self.threshold == 0
        scale = max(self.threshold, score) if is_warmup else self.threshold
        self.counter += 1
        step_size = max(self.counter ** (-0.5 - self.settings.epsilon), MIN_TRACKER_STEP_SIZE)
        self.threshold += step_size * scale * (flag - self.settings.alpha)
        return flag
