"""Stepping Gymnasium simulators, in the training process or in a worker. This module imports no JAX."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np

from jaxpg.errors import UserError

# The columns of a step's result. One array holds them all, because each array of a callback has a fixed cost.
REWARD, TERMINATED, TRUNCATED, FEATURES = range(4)

type Factory = Callable[[], gymnasium.Env]
type Method = Literal["reset", "step", "step_and_reset"]
type StepScalars = tuple[object, object, object]
"""The reward, terminated and truncated that a simulator returned."""


class TimeLimit(NamedTuple):
    """The maximum length of an episode."""

    step_count: int
    is_enforced: bool = False
    """A wrapper of the simulator truncates there, so a longer episode is an error. Otherwise the group truncates."""


class Layout(NamedTuple):
    """The arrays of an observation, which one row of results holds flattened and not yet encoded."""

    paths: tuple[tuple[str | int, ...], ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: str

    @property
    def size(self) -> int:
        """The number of values in an observation."""
        return sum(map(math.prod, self.shapes))

    def count_columns(self, method: Method) -> int:
        """Return the width of the results of `SimulatorGroup`'s `method`."""
        return {"reset": self.size, "step": FEATURES + self.size, "step_and_reset": FEATURES + 2 * self.size}[method]

    def flatten(self, observations: Sequence[Any]) -> np.ndarray:
        """Convert N observations to shape (N, size)."""
        blocks = []
        for path, shape in zip(self.paths, self.shapes, strict=True):
            items = observations
            for key in path:
                items = [item[key] for item in items]
            values = np.array(items, self.dtype)
            if values.shape[1:] != shape:
                raise ValueError(f"an observation has shape {values.shape[1:]}, not {shape}")
            blocks.append(values.reshape(len(values), -1))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1)

    def unflatten(self, row: np.ndarray) -> Any:
        """Invert `flatten` for one observation. A Tuple space becomes a dict with integer keys."""
        root: dict[object, Any] = {}
        offsets = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1]
        for path, shape, values in zip(self.paths, self.shapes, np.split(row, offsets), strict=True):
            node, keys = root, (None, *path)
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node[keys[-1]] = values.reshape(shape)
        return root[None]


class InvalidResultError(UserError):
    """A batch holds an invalid value. The receiver, which has the spaces, finds it in `observations` or `scalars`."""

    observations: Sequence[Any] = ()
    scalars: Sequence[StepScalars] = ()
    """Empty for the results of a reset."""


def make_invalid_result_error(
    reason: object, observations: Sequence[Any], scalars: Sequence[StepScalars] = ()
) -> InvalidResultError:
    """Return the error for the results of a step or, without `scalars`, of a reset."""
    method = "step" if scalars else "reset"
    error = InvalidResultError(f"The environment's {method} returned an invalid result: {reason}")
    error.observations, error.scalars = observations, scalars
    return error


def make_shared_instance_error() -> UserError:
    """Return the error for a factory whose results share one simulator."""
    return UserError(
        "The environment's factory returns instances that share one simulator, so stepping one changes the others."
        " Build the environment inside the factory, a new one on each call: `lambda: gymnasium.make(...)`, not"
        " `lambda: env`."
    )


class SimulatorGroup:
    """N simulators, built by `reset`, that reset only on request, so that no transition spans two episodes.

    Its methods raise a simulator's exception unchanged.
    """

    def __init__(self, factory: Factory, layout: Layout, time_limit: TimeLimit) -> None:
        self.factory, self.layout, self.time_limit = factory, layout, time_limit
        self.simulators: list[gymnasium.Env] = []
        self._step_counts: list[int] = []
        self._is_done: list[bool] = []
        # The last results of each simulator.
        self._observations: list[Any] = []
        self._scalars: list[StepScalars] = []

    def reset(self, seeds: np.ndarray) -> np.ndarray:
        """Start one episode for each of N seeds, and return observations of shape (N, layout.size)."""
        count = len(seeds)
        self.build_simulators(count)
        self._step_counts, self._is_done = [0] * count, [False] * count
        self._observations, self._scalars = [None] * count, [(0, False, False)] * count
        return self._start_episodes(range(count), seeds.tolist())

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Apply elements of the action space where no episode has ended. Returns shape (N, FEATURES + layout.size)."""
        self._step_simulators(actions)
        results = self._convert_results(self._observations, self._scalars)
        if max(self._step_counts) >= self.time_limit.step_count:
            self._truncate_episodes(results)
        self._is_done = results[:, TERMINATED:FEATURES].any(1).tolist()
        return results

    def step_and_reset(self, actions: np.ndarray) -> np.ndarray:
        """Return the columns of `step`, followed by the observations after resetting the episodes that ended."""
        results = self.step(actions)
        results = np.concatenate([results, results[:, FEATURES:]], 1)
        if indices := [index for index, is_done in enumerate(self._is_done) if is_done]:
            results[indices, -self.layout.size :] = self._start_episodes(indices, [None] * len(indices))
        return results

    def build_simulators(self, count: int) -> None:
        """Replace the simulators with `count` new ones, unless there are that many."""
        if len(self.simulators) == count:
            return
        self.close()
        indices_by_id: dict[int, int] = {}
        for index in range(count):
            simulator = self.factory()
            if (first_index := indices_by_id.setdefault(id(simulator.unwrapped), index)) != index:
                del self.simulators[first_index]  # The user owns it, so it stays open.
                raise make_shared_instance_error()
            self.simulators.append(simulator)

    def close(self) -> None:
        """Close every simulator, also if one of them raises."""
        simulators, self.simulators = self.simulators, []
        with ExitStack() as stack:
            for simulator in simulators:
                stack.callback(simulator.close)

    def _step_simulators(self, actions: np.ndarray) -> None:
        for index, action in enumerate(actions):
            if self._is_done[index]:
                continue
            result = self.simulators[index].step(action)
            try:
                self._observations[index], reward, terminated, truncated, _ = result
            except (TypeError, ValueError) as error:
                message = "The environment's step must return (observation, reward, terminated, truncated, info)."
                raise UserError(message) from error
            self._scalars[index] = (reward, terminated, truncated)
            self._step_counts[index] += 1

    def _reset_simulators(self, indices: Sequence[int], seeds: Sequence[int | None]) -> list[Any]:
        observations = []
        for index, seed in zip(indices, seeds, strict=True):
            result = self.simulators[index].reset(seed=seed, options=None)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise UserError("The environment's reset must return (observation, info).")
            observations.append(result[0])
        return observations

    def _start_episodes(self, indices: Sequence[int], seeds: Sequence[int | None]) -> np.ndarray:
        observations = self._reset_simulators(indices, seeds)
        for index in indices:
            self._step_counts[index], self._is_done[index] = 0, False
        return self._convert_results(observations)

    def _convert_results(self, observations: Sequence[Any], scalars: Sequence[StepScalars] = ()) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):  # An overflow gives inf.
                results = self.layout.flatten(observations)
                results = np.concatenate([np.array(scalars, np.float32), results], 1) if scalars else results
            if not np.isfinite(results).all():
                raise ValueError("a value is not finite")
        except (LookupError, TypeError, ValueError) as error:
            raise make_invalid_result_error(error, observations, scalars) from error
        return results

    def _truncate_episodes(self, results: np.ndarray) -> None:
        limit, is_enforced = self.time_limit
        is_at_limit = np.array(self._step_counts) >= limit
        if is_enforced and not results[is_at_limit, TERMINATED:FEATURES].any(1).all():
            raise UserError(
                f"An episode continued past max_episode_steps={limit} of the environment's TimeLimit, because an outer"
                " wrapper hides the truncation. Add an outermost gymnasium.wrappers.TimeLimit with the true maximum."
            )
        results[is_at_limit, TRUNCATED] = 1
