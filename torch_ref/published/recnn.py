"""RecNN's REINFORCE update: the three estimators, the behaviour model, the critic and the targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from torch_ref.published.common import Device, discounted_sums, standardise, tensor_for
from torch_ref.published.recnn_networks import DiscreteActor


class Draws(NamedTuple):
    """The actions a and b and the critic's two sets of dropout masks. Whatever is None is drawn."""

    policy: Tensor | None = None
    behaviour: Tensor | None = None
    reward_kept: Sequence[Tensor] | None = None
    critic_kept: Sequence[Tensor] | None = None


class ChooseREINFORCE:
    """The policy step: L = −Σ_calls R·Σ_i c_i·ℓ_i, with the row weight c of `method`. `returns` is the latest R."""

    def __init__(self, method: Callable[[DiscreteActor, Tensor], Tensor] | None = None) -> None:
        self.method = method or self.basic_reinforce
        self.returns = torch.empty(0)

    @staticmethod
    def basic_reinforce(policy: DiscreteActor, returns: Tensor) -> Tensor:
        calls = zip(returns, policy.saved_log_probs, strict=True)
        return -torch.cat([R * log_prob for R, log_prob in calls]).sum()

    @staticmethod
    def reinforce_with_correction(policy: DiscreteActor, returns: Tensor) -> Tensor:
        calls = zip(returns, policy.correction, policy.saved_log_probs, strict=True)
        return -torch.cat([R * ratio * log_prob for R, ratio, log_prob in calls]).sum()

    @staticmethod
    def reinforce_with_TopK_correction(policy: DiscreteActor, returns: Tensor) -> Tensor:
        calls = zip(returns, policy.lambda_k, policy.correction, policy.saved_log_probs, strict=True)
        return -torch.cat([R * lambda_k * ratio * log_prob for R, lambda_k, ratio, log_prob in calls]).sum()

    def __call__(self, policy: DiscreteActor, optimizer: Optimizer) -> Tensor:
        # Across unrelated batches (K4), and with a discount of its own (K5).
        self.returns = standardise(tensor_for(policy, discounted_sums(policy.rewards, 0.99)), 1e-4)
        loss = self.method(policy, self.returns)
        _descend(optimizer, loss)
        policy.clear_window()
        return loss.detach()


def default_params(method: Callable[[DiscreteActor, Tensor], Tensor] | None = None) -> dict[str, Any]:
    """`shared` scores the behaviour model's draw in place of the policy's."""
    numbers = {"K": 10, "gamma": 0.99, "min_value": -10.0, "max_value": 10.0, "policy_step": 10, "soft_tau": 1e-3}
    return {"reinforce": ChooseREINFORCE(method), "shared": False, **numbers}


def reinforce_update(
    batch: Mapping[str, Any],
    params: Mapping[str, Any],
    nets: Mapping[str, Any],
    optimizer: Mapping[str, Optimizer],
    device: Device = "cpu",
    debug: dict[str, Tensor] | None = None,
    writer: Any = None,
    learn: bool = True,
    step: int = 0,
    draws: Draws | None = None,
) -> dict[str, float] | None:
    """One call. `batch` has `state`, one-hot `action`, `reward`, `next_state` and `done`.

    The corrected estimators need `nets["beta_net"]` and `optimizer["beta_optimizer"]`. Only a call that steps the
    policy returns its losses. With `learn` off nothing changes, and the batch stays on `device` (K11).
    `debug` receives the call's intermediate results. `writer` is a TensorBoard `SummaryWriter`, or None.
    """
    draws = draws or Draws()
    policy, critic = nets["policy_net"], nets["value_net"]
    names = ("state", "action", "reward", "next_state", "done")
    state, action, reward, next_state, done = (tensor_for(policy, batch[name], device) for name in names)

    probabilities = policy(state)
    terms = _score_draws(state, action, probabilities, params, nets, optimizer, learn, draws)
    with torch.no_grad():
        # One number for the whole batch (K1), with dropout on (K7).
        terms["pseudo_reward"] = critic(state, probabilities, draws.reward_kept).mean()
        next_value = nets["target_value_net"](next_state, nets["target_policy_net"](next_state)).flatten()
        target = reward.flatten() + (1 - done.flatten()) * params["gamma"] * next_value
        target = target.clamp(params["min_value"], params["max_value"])  # K10
    terms["value_loss"] = (critic(state, action, draws.critic_kept).flatten() - target).square().mean()

    if debug is not None:
        debug.update({name: term.detach() for name, term in terms.items()})
    if writer is not None:
        _write_histograms(writer, terms, probabilities.detach(), step)
    if not learn:
        return None

    _descend(optimizer["value_optimizer"], terms["value_loss"])
    policy.rewards.append(terms["pseudo_reward"])
    policy.saved_log_probs.append(terms["pi_log_prob"])
    if "correction" in terms:
        policy.correction.append(terms["correction"])
        policy.lambda_k.append(terms["lambda_k"])
    if step == 0 or step % params["policy_step"]:  # K6
        return None

    policy_loss = params["reinforce"](policy, optimizer["policy_optimizer"])
    for name in ("policy_net", "value_net"):
        soft_update(nets[name], nets[f"target_{name}"], params["soft_tau"])
    losses = {"value": terms["value_loss"].item(), "policy": policy_loss.item()}
    if writer is not None:
        for name, loss in losses.items():
            writer.add_scalar(f"loss/{name}", loss, step)
    return losses | {"step": step}


@torch.no_grad()
def soft_update(net: nn.Module, target_net: nn.Module, soft_tau: float) -> None:
    for weight, target in zip(net.parameters(), target_net.parameters(), strict=True):
        target.mul_(1 - soft_tau).add_(weight, alpha=soft_tau)


def _score_draws(
    state: Tensor,
    logged_action: Tensor,
    probabilities: Tensor,
    params: Mapping[str, Any],
    nets: Mapping[str, Any],
    optimizer: Mapping[str, Optimizer],
    learn: bool,
    draws: Draws,
) -> dict[str, Tensor]:
    """Step the behaviour model, draw a and b, and give ℓ, ω and λ. Categorical clamps the probabilities (K9)."""
    pi = Categorical(probs=probabilities, validate_args=False)
    a = pi.sample() if draws.policy is None else draws.policy
    if params["reinforce"].method is ChooseREINFORCE.basic_reinforce:
        return {"pi_log_prob": pi.log_prob(a)}

    behaviour = nets["beta_net"](state)
    behaviour_loss = nn.functional.cross_entropy(behaviour, logged_action.argmax(1))  # a second softmax (K8)
    if learn:
        _descend(optimizer["beta_optimizer"], behaviour_loss)
    beta = Categorical(probs=behaviour.detach(), validate_args=False)
    b = beta.sample() if draws.behaviour is None else draws.behaviour
    pi_log_prob, beta_log_prob = pi.log_prob(b if params.get("shared") else a), beta.log_prob(b)  # K2
    return {
        "behaviour_loss": behaviour_loss,
        "pi_log_prob": pi_log_prob,
        "beta_log_prob": beta_log_prob,
        # Neither factor is detached (K3).
        "correction": pi_log_prob.exp() / beta_log_prob.exp(),
        "lambda_k": params["K"] * (1 - pi_log_prob.exp()) ** (params["K"] - 1),
    }


def _write_histograms(writer: Any, terms: Mapping[str, Tensor], probabilities: Tensor, step: int) -> None:
    rows = {name: term.detach() for name, term in terms.items() if term.ndim}
    summaries = {"pi_mean": probabilities.mean(0), "pi_std": probabilities.std(1), "pi_max": probabilities.amax(1)}
    for name, values in (rows | summaries).items():
        writer.add_histogram(name, values, step)


def _descend(optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
