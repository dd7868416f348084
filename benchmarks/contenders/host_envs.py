"""The Gymnasium equivalent of a workload's environment, for contenders that step on the host."""

from collections.abc import Callable

import gymnasium


def make_env_factory(name: str) -> Callable[[], gymnasium.Env]:
    if name.endswith("-MinAtar"):
        from minatar.gym import BaseEnv

        game = name.removesuffix("-MinAtar").lower()
        return lambda: gymnasium.wrappers.FlattenObservation(BaseEnv(game, use_minimal_action_set=True))
    return lambda: gymnasium.make(name.removeprefix("gymnasium:"))
