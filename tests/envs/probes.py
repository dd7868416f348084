"""Small environments whose values and optimal actions are known."""

from typing import ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import spaces
from gymnax.environments import environment


@struct.dataclass
class State(environment.EnvState):
    cue: jax.Array


class Probe(environment.Environment):
    """Observes a random binary cue and the time. `rule(cue, time, action)` returns (reward, terminated)."""

    def __init__(self, rule, limit=8, observes_time=False, actions=None):
        self.rule, self.limit, self.observes_time, self.actions = (
            rule,
            limit,
            observes_time,
            actions or spaces.Discrete(2),
        )

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.limit)

    def get_observation(self, state):
        return jnp.array([2.0 * state.cue - 1, state.time * self.observes_time], jnp.float32)

    def reset_env(self, key, params):
        state = State(time=0, cue=jax.random.randint(key, (), 0, 2))
        return self.get_observation(state), state

    def step_env(self, key, state, action, params):
        reward, terminated = self.rule(state.cue, state.time, action)
        state = state.replace(time=state.time + 1)
        return self.get_observation(state), state, jnp.asarray(reward, float), jnp.asarray(terminated), {}

    def observation_space(self, params):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, params):
        return self.actions


class Counting(gymnasium.Env):
    """Observes (time, episode), with reward 1. Even episodes terminate after 3 steps; odd ones truncate after 5."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)
    episode = -1

    def reset(self, *, seed=None, options=None):
        self.time, self.episode, self.is_done = 0, self.episode + 1, False
        return np.float32([0, self.episode]), {}

    def step(self, action):
        assert not self.is_done
        self.time += 1
        terminated, truncated = self.episode % 2 == 0 and self.time == 3, self.time == 5
        self.is_done = terminated or truncated
        return np.float32([self.time, self.episode]), 1.0, terminated, truncated, {}


class Doors(gymnasium.Env):
    """A cue, then a choice of four actions. The cue's action has reward 1, and a masked action is an error."""

    observation_space = spaces.Dict(
        {
            "cue": spaces.Discrete(3, start=-1),
            "noise": spaces.Box(1e4, 1e4 + 50, (2,), np.float64),
            "answer": spaces.Discrete(2),
            "action_mask": spaces.MultiBinary(4),
        }
    )
    action_space = spaces.Discrete(4, start=10)
    metadata: ClassVar = {}

    def get_observation(self, cue):
        noise = self.np_random.uniform(1e4, 1e4 + 50, 2)
        return {"cue": cue, "noise": noise, "answer": self.answer, "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.time, self.mask = int(self.np_random.integers(2)), 0, np.int8([0, 0, 0, 1])
        return self.get_observation(self.answer), {}

    def step(self, action):
        assert self.mask[action - 10], "a masked action was selected"
        self.time += 1
        self.mask = np.int8([1, 1, self.np_random.integers(2), 0])
        return self.get_observation(-1), float(self.time == 2 and action - 10 == self.answer), self.time == 2, False, {}
