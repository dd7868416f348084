"""Top-K off-policy REINFORCE on windows of a log, one time step at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_ref.corrected.learner import anneal_linearly


def normalize_rms(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class HistoryNetwork(nn.Module):
    """`centres` and `spreads` standardize the numeric context; `levels` counts the categorical context's values."""

    def __init__(self, items: int, width: int, levels: int, centres: Tensor, spreads: Tensor) -> None:
        super().__init__()
        self.centres, self.spreads = centres, spreads
        self.item_embedding = nn.Parameter(0.1 * torch.randn(items, width))
        self.item_bias = nn.Parameter(torch.zeros(items))
        self.reward_embedding = nn.Parameter(0.03 * torch.randn(width))
        self.gate_and_candidate = nn.Linear(width, 2 * width)
        self.read_out = nn.Linear(width, width)
        self.widen = nn.Linear(width, 2 * width)
        self.narrow = nn.Linear(2 * width, width, bias=False)
        self.gain = nn.Parameter(torch.ones(width))
        self.number_embedding = nn.Parameter(torch.randn(len(centres), width))
        self.level_embedding = nn.Parameter(torch.randn(levels, width))
        self.behaviour_embedding = nn.Parameter(torch.zeros(items, width))
        self.behaviour_bias = nn.Parameter(torch.zeros(items))

    def forward(self, batch: dict[str, Tensor], masks: Tensor) -> Tensor:
        """Return the state before each row, of shape (T, N, width). `masks` are the three dropout masks."""
        step_count, window_count = batch["is_first"].shape
        average = self.gain.new_zeros(window_count, len(self.gain))
        states = []
        for t in range(step_count):
            is_first, reward = batch["is_first"][t, :, None], batch["previous_reward"][t, :, None]
            event = self.item_embedding[batch["previous_item"][t]]
            event = normalize_rms(event + reward.sign() * reward.abs().log1p() * self.reward_embedding)
            gate, candidate = self.gate_and_candidate(event.masked_fill(is_first, 0) * masks[0, t]).chunk(2, -1)
            average = torch.lerp(candidate, average.masked_fill(is_first, 0), gate.sigmoid())
            state = normalize_rms(self.read_out(average))
            standardized = ((batch["numbers"][t] - self.centres) / self.spreads).nan_to_num()
            state = state + standardized.asinh() @ self.number_embedding
            for code in batch["categories"][t].T:
                state = state + self.level_embedding[code] * (code >= 0)[:, None]
            state = state + self.narrow(self.widen(state * masks[1, t]).relu())
            states.append(normalize_rms(state) * self.gain * masks[2, t])
        return torch.stack(states)


def compute_log_prob_and_entropy(logits: Tensor, batch: dict[str, Tensor], stride: int = 1) -> tuple[Tensor, Tensor]:
    """Return each action's log-probability and each row's entropy, both of shape (T, N).

    In the softmax the action counts once and a seen item not at all. With negatives, of which every `stride`-th is
    used, any other item counts its number of draws divided by the expected number.
    """
    action, item_count = batch["action"], logits.shape[-1]
    items = batch.get("negative_item", torch.arange(item_count))
    weights = (-batch.get("negative_log_expected_count", logits.new_zeros(item_count))).exp().expand(*action.shape, -1)
    if "is_seen" in batch:
        weights = weights.masked_fill(batch["is_seen"], 0)
    counts = torch.zeros_like(logits).index_add(-1, items[::stride], stride * weights[..., ::stride])
    counts = counts.scatter(-1, action[..., None], 1.0)
    log_probs = logits - (logits + counts.log()).logsumexp(-1, keepdim=True)
    entropy = -((log_probs + counts.log()).exp() * log_probs).sum(-1)
    return log_probs.gather(-1, action[..., None]).squeeze(-1), entropy


def compute_returns(reward: Tensor, is_last: Tensor, gamma: float) -> Tensor:
    """Return the discounted sums of `reward`, of shape (T, N), up to each user's last row."""
    returns, next_return = torch.zeros_like(reward), torch.zeros_like(reward[0])
    for t in reversed(range(len(reward))):
        next_return = returns[t] = reward[t] + gamma * next_return.masked_fill(is_last[t], 0)
    return returns


class TopK:
    """`settings` has the fields of jaxpg's `TopKSettings`."""

    def __init__(self, network: HistoryNetwork, settings: Any) -> None:
        self.network, self.settings = network, settings
        self.optimiser = torch.optim.AdamW(network.parameters(), weight_decay=settings.weight_decay)

    def update(self, batch: dict[str, Tensor], dropout_bytes: Tensor) -> dict[str, float]:
        """Take one step on `batch`, which has the fields of jaxpg's `LoggedWindows`, and return the metrics."""
        network, settings, action = self.network, self.settings, batch["action"]
        threshold = int(256 * settings.dropout)
        states = network(batch, (dropout_bytes >= threshold).to(network.gain.dtype) / (1 - threshold / 256))
        if "state_index" in batch:
            states = states[batch["state_index"], torch.arange(action.shape[1])]
        log_prob, entropy = compute_log_prob_and_entropy(states @ network.item_embedding.T + network.item_bias, batch)
        if "propensity" in batch:
            log_propensity = batch["propensity"].log()
        else:
            behaviour_logits = states.detach() @ network.behaviour_embedding.T + network.behaviour_bias
            stride = 4 if len(batch.get("negative_item", ())) >= 512 else 1
            log_propensity, _ = compute_log_prob_and_entropy(behaviour_logits, batch, stride)
        returns = compute_returns(batch["reward"], batch["is_last"], settings.gamma)[: len(action)]

        with torch.no_grad():
            weight = torch.ones_like(log_prob)
            if settings.estimator != "basic":
                log_ratio = log_prob - log_propensity
                weight = torch.where(returns < 0, log_ratio, settings.strength * log_ratio).exp()
                weight = torch.where(log_propensity.isnan(), returns >= 0, weight).clamp(max=settings.cap)
            if settings.estimator == "top-k":
                weight = weight * settings.slate_size * (1 - log_prob.exp()) ** (settings.slate_size - 1)

        metrics = {"policy_loss": -(weight * returns * log_prob).mean()}
        loss = metrics["policy_loss"] - settings.entropy_weight * entropy.mean()
        if "propensity" not in batch:
            metrics["behaviour_loss"] = -log_propensity.mean()
            loss = loss + metrics["behaviour_loss"]

        learning_rate = anneal_linearly(settings.lr, settings.final_lr_share, float(batch["progress"]))
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.optimiser.zero_grad()
        loss.backward()
        metrics["grad_norm"] = nn.utils.clip_grad_norm_(network.parameters(), settings.max_grad_norm)
        self.optimiser.step()
        metrics |= {"log_prob": log_prob.mean(), "mean_weight": weight.mean()}
        return {name: value.item() for name, value in metrics.items()}
