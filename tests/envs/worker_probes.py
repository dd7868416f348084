"""Environments for worker processes. This module imports no JAX, so that a worker starts quickly."""

import os
import re
import sys

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle


class ProcessProbe(gymnasium.Env, EzPickle):
    """Observes its process id and whether JAX is imported. Step number `fault_step` has the given `fault`."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault="", fault_step=1, closed_directory=None):
        EzPickle.__init__(self)
        self.fault, self.fault_step, self.closed_directory = fault, fault_step, closed_directory
        self.reward, self.step_count = 1.0, 0

    def get_observation(self):
        return np.float32([os.getpid(), "jax" in sys.modules])

    def reset(self, *, seed=None, options=None):
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        fault = self.fault if self.step_count == self.fault_step else ""
        if fault == "raise":
            raise ZeroDivisionError("the solver failed")
        if fault == "exit":
            os._exit(3)
        if fault == "hang":
            print(os.getpid(), flush=True)
            re.match(r"(a+)+$", "a" * 99 + "b")  # Holds the GIL.
        return self.get_observation(), None if fault == "invalid" else self.reward, False, self.step_count % 8 == 0, {}

    def close(self):
        if self.closed_directory and self.step_count:
            (self.closed_directory / f"{os.getpid()}-{id(self)}").touch()


def is_running(pid):
    """Return whether the process exists and is not a zombie."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
