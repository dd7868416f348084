"""An environment and a network of your own. From this directory:

python -m jaxpg.train --env treasure:Treasure --network treasure:TwoHeads --critic-keys distance --steps 30k
"""

import gymnasium
import numpy as np
from flax import nnx
from gymnasium import spaces

import jaxpg

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Treasure(gymnasium.Env):
    """A grid world with a goal cell. Each step costs 0.1, and moves into a wall are masked."""

    def __init__(self, size=5):
        self.size = size
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(
            {
                "offset": spaces.Box(-size, size, (2,), int),
                "distance": spaces.Box(0, 2 * size, (), int),
                "action_mask": spaces.MultiBinary(4),
            }
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.position, self.treasure = np.stack(np.divmod(cells, self.size), 1)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.position, self.step_count = self.position + MOVES[action], self.step_count + 1
        terminated = bool((self.position == self.treasure).all())
        return self.get_observation(), 1.0 if terminated else -0.1, terminated, self.step_count == 30, {}

    def get_observation(self):
        offset, neighbors = self.treasure - self.position, self.position + MOVES
        action_mask = ((neighbors >= 0) & (neighbors < self.size)).all(1)
        return {"offset": offset, "distance": np.abs(offset).sum(), "action_mask": action_mask}


class TwoHeads(nnx.Module):
    """Separate MLPs for the actor and the critic."""

    def __init__(self, sizes, rngs):
        def make_mlp(input_size, output_size):
            return nnx.Sequential(
                nnx.Linear(input_size, 32, rngs=rngs), nnx.gelu, nnx.Linear(32, output_size, rngs=rngs)
            )

        self.actor = make_mlp(sizes.observation, sizes.outputs)
        self.critic = make_mlp(sizes.critic_observation, 1)

    def __call__(self, observation, critic_observation):
        return self.actor(observation), self.critic(critic_observation)[..., 0]


if __name__ == "__main__":
    config = jaxpg.Config(env=Treasure, network=TwoHeads, critic_keys=["distance"], steps="30k", out="runs/treasure")
    print("mean return:", jaxpg.fit(config).runs[0]["eval_return"])

    policy = jaxpg.load("runs/treasure", network=TwoHeads).policy()
    observation, _ = Treasure().reset(seed=0)
    print("first action:", MOVES[policy.act(observation)], "towards", observation["offset"])
