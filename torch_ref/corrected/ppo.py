"""Corrected PPO: GAE on fixed-length rollouts, then epochs of equal minibatches on the clipped objective."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ref.corrected.learner import Learner, anneal_linearly, compute_explained_variance, standardise
from torch_ref.corrected.networks import ActorCritic, Observation

type StepIndex = tuple[Tensor | slice, Tensor]
"""An index into the time and environment axes of a rollout."""


@dataclass(frozen=True)
class PPOSettings:
    """The hyperparameters; `docs/algorithms/ppo.md` defines them."""

    lr: float = 3e-4
    lr_end: float = 1.0
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    clip_end: float = 1.0
    entropy_weight: float = 0.01
    entropy_end: float = 1.0
    value_weight: float = 0.5
    value_clip: float | None = None
    max_grad_norm: float = 0.5
    epochs: int = 4
    minibatches: int = 4
    standardise: bool = True


class Rollout(NamedTuple):
    """T steps of N environments, with batch shape (T, N).

    `next_observation` precedes any reset. `hidden_state` is a GRU's state before the first step.
    """

    observation: Observation
    action: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_observation: Observation
    hidden_state: Tensor | None = None


class Targets(NamedTuple):
    """Quantities of shape (T, N), computed with the parameters that collected the rollout."""

    log_prob: Tensor
    value: Tensor
    advantage: Tensor


class Evaluation(NamedTuple):
    """The network's outputs, with one row per step. The hidden states are those after each step."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    hidden_states: Tensor | None


class PPO(Learner):
    """Minimizes L = −mean min(ρ·A, clamp(ρ, 1−ε, 1+ε)·A) + c_v·mean (target − v)² − w·mean entropy."""

    def __init__(self, model: ActorCritic, settings: PPOSettings) -> None:
        super().__init__(model)
        self.settings = settings

    def update(
        self, rollout: Rollout, progress: float = 0.0, minibatches: Iterable[Tensor] | None = None
    ) -> dict[str, float]:
        """Takes one gradient step for each minibatch.

        Args:
            rollout: T steps of N environments.
            progress: The fraction of the training budget already used.
            minibatches: Each minibatch's indices of steps, numbered t·N + n, or for a GRU of environments. By default
                they are drawn here.

        Returns:
            The metrics, averaged over the minibatches.
        """
        settings = self.settings
        if minibatches is None:
            row_count = self._count_rows(rollout)
            epochs = [torch.randperm(row_count).view(settings.minibatches, -1) for _ in range(settings.epochs)]
            minibatches = torch.cat(epochs)
        targets = self.compute_targets(rollout)
        lr = anneal_linearly(settings.lr, settings.lr_end, progress)
        history = []
        for rows in minibatches:
            loss, metrics = self.compute_loss(rollout, targets, rows, progress)
            history.append(metrics | {"grad_norm": self.take_gradient_step(loss, lr, settings.max_grad_norm)})
        means = {name: sum(metrics[name].item() for metrics in history) / len(history) for name in history[0]}
        means["explained_variance"] = compute_explained_variance(targets.value, targets.advantage + targets.value)
        return means

    @torch.no_grad()
    def compute_targets(self, rollout: Rollout) -> Targets:
        """Computes the log-probabilities, values and generalized advantage estimates with the current parameters."""
        step_count, env_count = shape = rollout.reward.shape
        all_steps = self._make_step_index(rollout, torch.arange(self._count_rows(rollout)))
        evaluation = self._evaluate_steps(rollout, all_steps)
        next_observations = [rollout.next_observation.select_rows(time) for time in range(step_count)]
        next_values = self.model(Observation.concatenate(next_observations), evaluation.hidden_states).value.view(shape)
        values = evaluation.values.view(shape)

        gamma, gae_lambda = self.settings.gamma, self.settings.gae_lambda
        td_errors = rollout.reward + gamma * next_values.masked_fill(rollout.terminated, 0) - values
        done = rollout.terminated | rollout.truncated
        advantages = td_errors.clone()
        for time in reversed(range(step_count - 1)):
            advantages[time] += gamma * gae_lambda * advantages[time + 1].masked_fill(done[time], 0)
        return Targets(evaluation.log_probs.view(step_count, env_count), values, advantages)

    def compute_loss(
        self, rollout: Rollout, targets: Targets, rows: Tensor, progress: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the scalar loss and the metrics of the minibatch with indices `rows`."""
        settings = self.settings
        clip = anneal_linearly(settings.clip, settings.clip_end, progress)
        entropy_weight = anneal_linearly(settings.entropy_weight, settings.entropy_end, progress)
        index = self._make_step_index(rollout, rows)
        evaluation = self._evaluate_steps(rollout, index)
        old = Targets._make(field[index].flatten() for field in targets)
        value_targets = old.advantage + old.value
        advantages = standardise(old.advantage) if settings.standardise else old.advantage

        log_ratios = evaluation.log_probs - old.log_prob
        ratios = log_ratios.exp()
        policy_loss = -torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()
        value_errors = (evaluation.values - value_targets) ** 2
        if settings.value_clip:
            clipped_values = evaluation.values.clamp(old.value - settings.value_clip, old.value + settings.value_clip)
            value_errors = torch.max(value_errors, (clipped_values - value_targets) ** 2)
        value_loss, entropy = value_errors.mean(), evaluation.entropies.mean()
        return policy_loss + settings.value_weight * value_loss - entropy_weight * entropy, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": (ratios - 1 - log_ratios).mean(),
            "clip_fraction": ((ratios - 1).abs() > clip).to(ratios.dtype).mean(),
        }

    def _count_rows(self, rollout: Rollout) -> int:
        return rollout.reward.shape[1] if self.model.recurrent else rollout.reward.numel()

    def _make_step_index(self, rollout: Rollout, rows: Tensor) -> StepIndex:
        env_count = rollout.reward.shape[1]
        return (slice(None), rows) if self.model.recurrent else (rows // env_count, rows % env_count)

    def _evaluate_steps(self, rollout: Rollout, index: StepIndex) -> Evaluation:
        observation, action = rollout.observation.select_rows(index), rollout.action[index]
        if not self.model.recurrent:
            distribution, values, _ = self.model(observation)
            return Evaluation(distribution.log_prob(action), distribution.entropy(), values, None)
        _, env_indices = index
        done = (rollout.terminated | rollout.truncated)[index]
        hidden_state = None if rollout.hidden_state is None else rollout.hidden_state[env_indices]
        steps = []
        for time in range(len(action)):
            distribution, value, next_state = self.model(observation.select_rows(time), hidden_state)
            steps.append((distribution.log_prob(action[time]), distribution.entropy(), value, next_state))
            hidden_state = next_state.masked_fill(done[time, :, None, None], 0)
        return Evaluation._make(torch.cat(column) for column in zip(*steps, strict=True))
