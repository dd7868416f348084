"""The interface between an environment and the training code."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxpg.envs.spaces import RawAction, RawObservation, Spaces
from jaxpg.networks.model import Observation

MAX_EPISODE_STEPS = 100_000
"""The time limit of an environment that declares none, so that evaluation ends."""

type EnvState = Any
"""A pytree whose structure the adapter defines, with the environments on the first axis."""
type EnvNoise = Any
"""A pytree of the random draws that `step_and_reset` consumes."""


class TimeStep(NamedTuple):
    """The result of one step of N environments, before any reset. Each array has N on its first axis."""

    observation: Observation
    reward: Array
    terminated: Array
    truncated: Array


class AdapterOptions(NamedTuple):
    """The settings that every adapter takes."""

    critic_keys: tuple[str, ...] = ()
    """The observation keys that only the critic receives."""
    max_episode_steps: int = 0
    """Truncates episodes before the environment's own time limit; 0 does not."""
    finite_horizon: bool = False
    """Reports a truncation as a termination too."""
    allows_bytes: bool = False
    """The actor's features may be uint8, which `Model.apply` decodes and the normalizer does not."""
    num_workers: int | None = None
    """The number of processes that step a Gymnasium environment; None selects it from the cost of a step."""
    worker_timeout: float = 60.0
    """The seconds after which a worker's step or reset counts as hung."""


class Renderer(Protocol):
    """One episode that Python steps with unencoded observations and actions."""

    observation: RawObservation
    fps: float

    def step(self, action: RawAction) -> tuple[float, bool]:
        """Apply `action`, and return the reward and whether the episode ended."""

    def render_frame(self) -> np.ndarray:
        """Return the current frame, of shape (height, width, 3 or 4)."""

    def close(self) -> None:
        """Release the simulator."""


class Environment(Protocol):
    """N copies of an environment behind traceable functions. An action is a sample of the policy's distribution."""

    spaces: Spaces
    time_limit: int
    """The maximum episode length: the environment's own limit, `max_episode_steps`, or else `MAX_EPISODE_STEPS`."""
    has_time_limit: bool
    """False if only `MAX_EPISODE_STEPS` bounds an episode."""
    on_host: bool
    """Python steps the environment: it cannot be vmapped or sharded, and a checkpoint cannot hold its state."""
    keeps_state: bool
    """The compiled state may persist across episodes, so training must end episodes through `step_and_reset`."""
    traceable_params: frozenset[str]
    """The parameters that `with_params` can vary within one compiled program."""

    def with_params(self, params: Mapping[str, Array]) -> "Environment":
        """Return the environment with these values, which may be traced, for names in `traceable_params`."""

    def with_spaces(self, spaces: Spaces) -> "Environment":
        """Return the environment with the feature order and image layout of a stored run's `spaces`.

        Raises:
            UserError: A policy for `spaces` cannot act in this environment.
        """

    def reset(self, key: Array, count: int) -> tuple[EnvState, Observation]:
        """Start an episode in each of `count` environments, and return their state and first observations."""

    def sample_noise(self, key: Array, step_count: int, count: int) -> EnvNoise:
        """Sample the noise of `step_count` calls of `step_and_reset`, with leading axes (step_count, count)."""

    def step_and_reset(self, state: EnvState, action: Array, noise: EnvNoise) -> tuple[EnvState, Observation, TimeStep]:
        """Step each environment, and reset those whose episode ends.

        Args:
            state: The state of N environments.
            action: Shape (N,) for a Discrete space, otherwise (N, action_size).
            noise: One row of `sample_noise`.

        Returns:
            The next state, the observation to act on next, and the transition with its observation before any reset.
        """

    def step(self, state: EnvState, action: Array, key: Array) -> tuple[EnvState, TimeStep]:
        """Step each environment without a reset. The results after an episode's end are undefined."""

    def close(self) -> None:
        """Close every simulator that the adapter built. The next `reset` builds new ones."""

    def raise_pending_error(self) -> None:
        """Raise and clear the first exception that a host callback recorded, if there is one.

        After such an exception, every step returns zeros with `terminated=True`. Call this once the results of a
        compiled call are ready, and discard them if it raises.
        """

    def compute_fingerprint(self) -> list[float] | None:
        """Summarize seeded episodes under fixed actions, or return None if they are not reproducible."""

    def make_renderer(self, seed: int) -> Renderer:
        """Start an episode to render.

        Raises:
            UserError: The environment can neither render nor show an image observation.
        """
