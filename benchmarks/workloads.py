"""The workloads that every contender is given."""

from typing import NamedTuple


class Workload(NamedTuple):
    """PPO with separate actor and critic MLPs unless `algo` says otherwise. The defaults are PureJaxRL's."""

    env: str = "CartPole-v1"
    steps: int = 0
    """For each run."""
    runs: int = 1
    num_envs: int = 4
    rollout_steps: int = 128
    epochs: int = 4
    minibatches: int = 4
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    lr: float = 2.5e-4
    algo: str = "ppo"
    as_published: bool = False

    def limit_steps(self, steps: int) -> "Workload":
        """One run of whole updates, for a contender that is far slower and trains its runs one after another."""
        batch = self.num_envs * self.rollout_steps
        return self._replace(runs=1, steps=max(min(self.steps, steps) // batch, 1) * batch)


def get_headline_workloads(on_accelerator: bool) -> dict[str, Workload]:
    pixels = Workload("Breakout-MinAtar", num_envs=64, minibatches=8, activation="relu")
    if on_accelerator:
        return {
            "single": Workload(steps=2**19),
            "population": Workload(steps=2**16, runs=2048),
            "wide": Workload(steps=2**26, num_envs=4096),
            "pixels": pixels._replace(steps=2**22),
        }
    return {
        "single": Workload(steps=2**20),
        "population": Workload(steps=2**16, runs=64),
        "wide": Workload(steps=2**22, num_envs=256),
        "pixels": pixels._replace(steps=2**19),
    }


OTHER_SHAPES = {
    "acrobot-odd": Workload("Acrobot-v1", 700 * 1100, num_envs=11, rollout_steps=100, minibatches=5, hidden=(48, 80)),
    "pendulum-13-runs": Workload(
        "Pendulum-v1", 150 * 960, runs=13, num_envs=10, rollout_steps=96, epochs=3, minibatches=6
    ),
    "mountaincar-256": Workload(
        "MountainCar-v0", 2**18, num_envs=32, rollout_steps=64, hidden=(256, 256), activation="relu"
    ),
    "asterix": Workload("Asterix-MinAtar", 80 * 3072, num_envs=48, rollout_steps=64, minibatches=6, activation="relu"),
}
GYMNASIUM_WORKLOADS = {
    "gymnasium-cartpole": Workload("gymnasium:CartPole-v1", 2**15, num_envs=8),
    "gymnasium-lunarlander": Workload("gymnasium:LunarLander-v3", 2**15, num_envs=8),
}
