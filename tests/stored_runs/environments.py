"""Environments that stored runs refer to by `module:name`. Their spaces and dynamics must not change."""

import gymnasium
import numpy as np
from gymnasium import spaces


class MaskedDoors(gymnasium.Env):
    """Two-step episodes with a Dict observation, an action mask and a key for the critic alone."""

    observation_space = spaces.Dict(
        {
            "cue": spaces.Discrete(3, start=-1),
            "noise": spaces.Box(-1, 1, (2,)),
            "answer": spaces.Discrete(2),
            "action_mask": spaces.MultiBinary(4),
        }
    )
    action_space = spaces.Discrete(4, start=10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.step_count = int(self.np_random.integers(2)), 0
        return self.make_observation(), {}

    def step(self, action):
        assert self.mask[action - 10], f"action {action} is masked"
        self.step_count += 1
        return self.make_observation(), float(action - 10 == self.answer), self.step_count == 2, False, {}

    def make_observation(self):
        self.mask = np.int8([1, self.np_random.integers(2), self.np_random.integers(2), 1])
        noise = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"cue": self.answer, "noise": noise, "answer": self.answer, "action_mask": self.mask}
