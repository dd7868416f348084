"""A batch of Gymnasium simulators that takes a policy's samples and returns a network's features."""

import math
from typing import NoReturn, Protocol

import numpy as np

from jaxpg.envs.host.simulators import (
    FEATURES,
    REWARD,
    TERMINATED,
    TRUNCATED,
    InvalidResultError,
    Layout,
    Method,
    make_invalid_result_error,
)
from jaxpg.envs.spaces import Spaces
from jaxpg.envs.validation import check_observation, check_step, has_legal_action
from jaxpg.errors import UserError

__all__ = ["FEATURES", "REWARD", "TERMINATED", "TRUNCATED", "SimulatorBatch", "Simulators", "make_layout"]


class Simulators(Protocol):
    """The methods of `SimulatorGroup`, whichever process runs them."""

    def reset(self, seeds: np.ndarray) -> np.ndarray: ...

    def step(self, actions: np.ndarray) -> np.ndarray: ...

    def step_and_reset(self, actions: np.ndarray) -> np.ndarray: ...

    def close(self) -> None: ...


def make_layout(spaces: Spaces) -> Layout:
    """Return the layout of `spaces.fields`. Discrete values need float64, since float32 rounds large integers."""
    paths, shapes = zip(*((field.path, field.shape) for field in spaces.fields), strict=True)
    return Layout(paths, shapes, "float64" if any(field.choices for field in spaces.fields) else "float32")


class SimulatorBatch:
    """Decodes actions for N simulators, and checks and encodes their results.

    The features of an observation are those of `spaces.fields`, concatenated.
    """

    def __init__(self, simulators: Simulators, spaces: Spaces) -> None:
        self.simulators, self.spaces = simulators, spaces
        self.feature_size = sum(field.size for field in spaces.fields)
        self._layout = make_layout(spaces)
        self._mask_size = sum(field.size for field in spaces.mask)
        self._needs_encoding = bool(spaces.mask) or any(field.choices or field.scale != 1 for field in spaces.fields)
        self._count = 0

    def reset(self, seeds: np.ndarray) -> np.ndarray:
        """Start one episode for each of N seeds, and return features of shape (N, feature_size)."""
        self._count = len(seeds)
        return self._call_simulators("reset", seeds)

    def step(self, action: np.ndarray) -> np.ndarray:
        """Step each simulator whose episode has not ended, and return shape (N, FEATURES + feature_size)."""
        return self._call_simulators("step", self.spaces.actions.decode(action, np))

    def step_and_reset(self, action: np.ndarray) -> np.ndarray:
        """Return the columns of `step`, followed by the features after resetting the episodes that ended."""
        return self._call_simulators("step_and_reset", self.spaces.actions.decode(action, np))

    def close(self) -> None:
        """Close every simulator, also if one of them raises."""
        self._count = 0
        self.simulators.close()

    def _call_simulators(self, method: Method, argument: np.ndarray) -> np.ndarray:
        if len(argument) != self._count:
            raise RuntimeError(f"step() got {len(argument)} actions, but reset() started {self._count} episodes.")
        try:
            results = getattr(self.simulators, method)(argument)
            return self._encode_results(method, results) if self._needs_encoding else results
        except InvalidResultError as error:
            self._raise_invalid_value(error)

    def _encode_results(self, method: Method, results: np.ndarray) -> np.ndarray:
        if method == "reset":
            return self._encode_observations(results)
        scalars, end = results[:, :FEATURES].astype(np.float32), FEATURES + self._layout.size
        blocks = [scalars, self._encode_observations(results[:, FEATURES:end], scalars)]
        if method == "step_and_reset":
            has_reset = scalars[:, TERMINATED:].any()
            blocks.append(self._encode_observations(results[:, end:]) if has_reset else blocks[1])
        return np.concatenate(blocks, 1)

    def _encode_observations(self, rows: np.ndarray, scalars: np.ndarray | None = None) -> np.ndarray:
        """Encode the observations of a step with `scalars`, or else of a reset. The checks are vectorized."""
        blocks, start, is_valid = [], 0, True
        with np.errstate(over="ignore"):  # An overflow gives inf.
            for field in self.spaces.fields:
                values = rows[:, start : (start := start + math.prod(field.shape))]
                blocks.append(block := field.encode_value(values.reshape(len(rows), *field.shape)))
                is_valid &= bool(np.count_nonzero(block) == values.size if field.choices else np.isfinite(block).all())
        features = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1)
        if self._mask_size:
            is_final = scalars is not None and scalars[:, TERMINATED:].any(1)
            is_valid &= bool((has_legal_action(self.spaces, features[:, -self._mask_size :]) | is_final).all())
        if not is_valid:
            observations = [self._layout.unflatten(row) for row in rows]
            step_scalars = [] if scalars is None else scalars.tolist()
            raise make_invalid_result_error("a value is outside observation_space", observations, step_scalars)
        return features

    def _raise_invalid_value(self, error: InvalidResultError) -> NoReturn:
        """Raise an error that names the first invalid value, and keeps the notes of `error`."""
        try:
            for index, observation in enumerate(error.observations):
                if error.scalars:
                    check_step("step", self.spaces, observation, *error.scalars[index])
                else:
                    check_observation("reset", self.spaces, observation)
        except UserError as specific_error:
            raise UserError(" ".join([str(specific_error), *getattr(error, "__notes__", ())])) from None
        raise error
