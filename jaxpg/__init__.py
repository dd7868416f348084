"""Policy-gradient reinforcement learning in JAX, with proven parity to PyTorch."""

import importlib
from typing import TYPE_CHECKING

from jaxpg.errors import UserError

if TYPE_CHECKING:
    from jaxpg.config.schema import Config
    from jaxpg.experiment.fitting import fit, resume
    from jaxpg.experiment.learner import Learner
    from jaxpg.experiment.loading import load
    from jaxpg.experiment.policy import Policy
    from jaxpg.experiment.result import Result
    from jaxpg.training.agent import Agent, make_agent, make_train
    from jaxpg.training.evaluation import evaluate_policy
    from jaxpg.training.state import TrainState

__all__ = [
    "Agent",
    "Config",
    "Learner",
    "Policy",
    "Result",
    "TrainState",
    "UserError",
    "evaluate_policy",
    "fit",
    "load",
    "make_agent",
    "make_train",
    "resume",
]

# Each name is imported on first use, so that `--help` and argument errors do not wait for JAX.
_MODULES = {
    "Agent": "training.agent",
    "Config": "config.schema",
    "Learner": "experiment.learner",
    "Policy": "experiment.policy",
    "Result": "experiment.result",
    "TrainState": "training.state",
    "evaluate_policy": "training.evaluation",
    "fit": "experiment.fitting",
    "load": "experiment.loading",
    "make_agent": "training.agent",
    "make_train": "training.agent",
    "resume": "experiment.fitting",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxpg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxpg.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
