"""A user's `VectorEnv` in any autoreset mode, as simulators whose transitions never span two episodes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from jaxpg.envs.fingerprint import select_action
from jaxpg.envs.host.batch import make_layout
from jaxpg.envs.host.checks import record_trajectory
from jaxpg.envs.host.copying import copy_environment
from jaxpg.envs.host.normalizers import check_normalizers, check_running_variances
from jaxpg.envs.host.simulators import Layout, SimulatorGroup, StepScalars, TimeLimit
from jaxpg.envs.spaces import RawAction, RawObservation, Spaces
from jaxpg.envs.validation import wrap_environment_errors
from jaxpg.errors import UserError


class VectorSimulator(gymnasium.Env):
    """Steps and resets chosen sub-environments of `vector`. As a `gymnasium.Env`, it is the first of them."""

    def __init__(self, vector: VectorEnv) -> None:
        self.vector, base = vector, vector.unwrapped
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        can_render = not isinstance(base, AsyncVectorEnv) or base.render_mode == "rgb_array"
        self.metadata = dict(vector.metadata) if can_render else {}
        # The attribute comes first, because Gymnasium writes the mode into a dict that the environment's class owns.
        mode = getattr(base, "autoreset_mode", None) or vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(mode)
        is_standard = all(type(layer).__module__.startswith("gymnasium.") for layer in _list_vector_layers(vector))
        self.takes_reset_mask = self.mode is AutoresetMode.DISABLED or (
            is_standard and isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        )
        self._spaces = Spaces.of(self.observation_space, self.action_space)
        self.observations: list[RawObservation] = []
        self._is_at_start = np.zeros(vector.num_envs, bool)

    def reset_all(self, seed: int | None) -> list[RawObservation]:
        """Reset every sub-environment, and return their observations."""
        self.observations = self._split_batch(self.vector.reset(seed=seed)[0])
        self._is_at_start[:] = True
        return self.observations

    def reset_one(self, index: int, is_only_one_used: bool) -> RawObservation:
        """Start an episode in sub-environment `index`, unless one has just started, and return its observation."""
        if self._is_at_start[index]:
            return self.observations[index]
        if self.takes_reset_mask:
            self._reset_masked(np.arange(self.vector.num_envs) == index)
        elif is_only_one_used:
            self.reset_all(None)
        else:
            raise UserError("An episode of the VectorEnv did not end. Set its length with --max-episode-steps.")
        return self.observations[index]

    def step_some(self, actions: Mapping[int, RawAction]) -> dict[int, tuple[RawObservation, StepScalars]]:
        """Apply `actions` by index, and a legal one elsewhere. Returns the observations from before any reset."""
        batch = [actions[i] if i in actions else self._get_legal_action(i) for i in range(self.vector.num_envs)]
        observations, rewards, terminated, truncated, info = self.vector.step(np.array(batch))
        self.observations = self._split_batch(observations)
        final_observations, is_done = list(self.observations), np.logical_or(terminated, truncated)
        self._is_at_start[:] = False
        if is_done.any() and (self.mode is AutoresetMode.SAME_STEP or "final_obs" in info):
            if "final_obs" not in info:
                raise UserError('A VectorEnv in the mode SAME_STEP must return info["final_obs"] when an episode ends.')
            finals = info["final_obs"]
            finals = finals if getattr(finals, "dtype", None) == np.dtype(object) else self._split_batch(finals)
            for index in np.flatnonzero(is_done):
                final_observations[index] = finals[index]
            self._is_at_start |= is_done
        elif is_done.any() and self.takes_reset_mask:
            self._reset_masked(is_done)
        return {i: (final_observations[i], (rewards[i], terminated[i], truncated[i])) for i in actions}

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[RawObservation, dict[str, Any]]:
        return self.reset_all(seed)[0], {}

    def step(self, action: RawAction) -> Any:
        observation, scalars = self.step_some({0: action})[0]
        return observation, *scalars, {}

    def render(self) -> Any:
        base = self.vector.unwrapped
        for env in (base, *getattr(base, "envs", ())):
            env.unwrapped.render_mode = self.render_mode
        return (self.vector.render() or [None])[0]

    def close(self) -> None:
        self.vector.close()

    def _reset_masked(self, mask: np.ndarray) -> None:
        observations = self._split_batch(self.vector.reset(options={"reset_mask": mask.copy()})[0])
        for index in np.flatnonzero(mask):
            self.observations[index], self._is_at_start[index] = observations[index], True

    def _split_batch(self, batch: RawObservation) -> list[RawObservation]:
        return list(iterate(self.vector.observation_space, copy.deepcopy(batch)))  # `vector` may reuse its arrays.

    def _get_legal_action(self, index: int) -> RawAction:
        actions = self._spaces.actions
        mask = np.asarray(self._spaces.encode(self.observations[index], np).mask) if self._spaces.mask else None
        return actions.decode(select_action(actions, np.zeros(actions.output_size, np.float32), mask, np)[None], np)[0]


class VectorFactory:
    """Builds a `VectorSimulator` from the user's `factory`, or without one from a copy of `instance`."""

    def __init__(self, instance: VectorEnv, factory: Callable[[], object] | None) -> None:
        if factory is None and isinstance(instance.unwrapped, AsyncVectorEnv):
            factory = partial(_rebuild_in_process, instance)
            _check_rebuilt_copy(instance, factory)
        self._make_vector = factory or partial(copy_environment, cast(gymnasium.Env, instance))

    def __call__(self) -> VectorSimulator:
        return VectorSimulator(cast(VectorEnv, self._make_vector()))


class VectorGroup(SimulatorGroup):
    """N sub-environments, from as many instances of a vector environment as it takes."""

    def __init__(self, factory: VectorFactory, layout: Layout, time_limit: TimeLimit, truncates: bool) -> None:
        """`truncates` says that the user set `time_limit`, so episodes must be reset before they end."""
        super().__init__(factory, layout, time_limit)
        self._truncates = truncates
        # For each instance: the index of each sub-environment in use, by its row in the results.
        self._rows: list[dict[int, int]] = []
        self._count = 0

    def build_simulators(self, count: int) -> None:
        if self.simulators and count == self._count:
            return
        self.close()
        self.simulators.append(self.factory())
        first = self._get_instance(0)
        size = first.vector.num_envs
        # Otherwise a sub-environment cannot start an episode without a step or a reset of all the others.
        can_use_all = first.takes_reset_mask or (first.mode is AutoresetMode.SAME_STEP and not self._truncates)
        used_count, self._count = size if can_use_all else 1, count
        self._rows = [
            {row: row % size for row in range(start, min(start + used_count, count))}
            for start in range(0, count, used_count)
        ]
        for _ in self._rows[1:]:
            self.simulators.append(self.factory())

    def _get_instance(self, index: int) -> VectorSimulator:
        return cast(VectorSimulator, self.simulators[index])

    def _step_simulators(self, actions: np.ndarray) -> None:
        for instance_index, rows in enumerate(self._rows):
            if active := {index: row for row, index in rows.items() if not self._is_done[row]}:
                results = self._get_instance(instance_index).step_some({i: actions[row] for i, row in active.items()})
                for index, row in active.items():
                    self._observations[row], self._scalars[row] = results[index]
                    self._step_counts[row] += 1

    def _reset_simulators(self, indices: Sequence[int], seeds: Sequence[int | None]) -> list[Any]:
        observations = []
        for row, seed in zip(indices, seeds, strict=True):
            instance_index, offset = divmod(row, len(self._rows[0]))
            instance, rows = self._get_instance(instance_index), self._rows[instance_index]
            if seed is not None and offset == 0:
                instance.reset_all(seed >> 2)  # The instance adds an index, and some take only a signed 32-bit seed.
            observations.append(instance.reset_one(rows[row], len(rows) == 1))
        return observations


def check_vector_normalizers(simulator: VectorSimulator, spaces: Spaces) -> None:
    """Reject running normalization in a layer of the vector environment or in its first sub-environment."""
    record_trajectory(simulator, spaces, seed=0)
    for layer in _list_vector_layers(simulator.vector):
        check_running_variances(simulator, layer, spaces)
    if isinstance(base := simulator.vector.unwrapped, SyncVectorEnv):
        check_normalizers(base.envs[0], Spaces.of(base.single_observation_space, base.single_action_space))
    elif isinstance(base, AsyncVectorEnv):
        with closing(base.env_fns[0]()) as env:
            check_normalizers(env, Spaces.of(env.observation_space, env.action_space))


def _list_vector_layers(vector: VectorEnv) -> list[VectorEnv]:
    return [vector, *_list_vector_layers(vector.env)] if isinstance(vector, VectorWrapper) else [vector]


def _rebuild_in_process(vector: VectorEnv) -> VectorEnv:
    """Copy the wrappers of an `AsyncVectorEnv`, whose processes cannot be copied, around new sub-environments."""
    base = cast(AsyncVectorEnv, vector.unwrapped)
    with wrap_environment_errors("copy"):
        return copy.deepcopy(vector, {id(base): SyncVectorEnv(base.env_fns, autoreset_mode=base.autoreset_mode)})


def _check_rebuilt_copy(vector: VectorEnv, rebuild: Callable[[], object]) -> None:
    """Raise UserError if the sub-environments of `vector` were modified after their construction."""
    spaces = Spaces.of(vector.single_observation_space, vector.single_action_space)

    def record_all(simulator: VectorSimulator) -> list[object]:
        observations: list[RawObservation] = []
        trajectory = record_trajectory(simulator, spaces, 0, lambda: observations.extend(simulator.observations))
        return [make_layout(spaces).flatten(observations).tolist(), *(values.tolist() for values in trajectory)]

    with closing(VectorSimulator(cast(VectorEnv, rebuild()))) as simulator:
        expected = record_all(simulator)
        is_reproducible = expected == record_all(simulator)
    if is_reproducible and record_all(VectorSimulator(vector)) != expected:
        raise UserError(
            "The AsyncVectorEnv behaves differently from one rebuilt from its env_fns, so it cannot be copied. Pass a"
            " factory that builds and configures a new one on each call: env=make_envs, not env=make_envs()."
        )
