"""RAdam and Ranger, in the forms that RecNN uses."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class RAdam(torch.optim.Optimizer):
    """Rectified Adam (Liu et al.) with decoupled weight decay, and ε added to the uncorrected √v."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, self.state[weight], group)

    def _move(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if "step" not in state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        n, (beta1, beta2) = state["step"], group["betas"]
        m = state["exp_avg"].mul_(beta1).add_(gradient, alpha=1 - beta1)
        v = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        size = group["lr"] / (1 - beta1**n)
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * n * beta2**n / (1 - beta2**n)
        if rho < 5:
            weight.add_(m, alpha=-size)
        else:
            kappa = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            weight.addcdiv_(m, v.sqrt().add_(group["eps"]), value=-size * kappa * math.sqrt(1 - beta2**n))


class Ranger(RAdam):
    """RAdam with slow weights φ: after every sixth step φ ← (φ + θ)/2 and θ ← φ."""

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(params, lr, (0.95, 0.999), 1e-5, weight_decay)

    def _move(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if "slow_buffer" not in state:
            state["slow_buffer"] = weight.detach().clone()
        super()._move(weight, gradient, state, group)
        if state["step"] % 6 == 0:
            weight.copy_(state["slow_buffer"].lerp_(weight, 0.5))
