"""The updater interface, and the two batch types in which an updater receives on-policy experience."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxpg.maths.optimisers import init_adam
from jaxpg.networks.model import Observation
from jaxpg.types import HiddenState, Metrics, Params, PRNGKey, PyTree

type InParts = Callable[..., PyTree]
"""A map over microbatches: `in_parts(function, params, rows, *shared)` splits `rows` along its first axis into equal,
consecutive microbatches, and stacks the results of `function(params, microbatch, *shared)` on a new first axis."""


class Updater(NamedTuple):
    """A learning algorithm as three pure functions over pytrees, much like an Optax transformation.

    Attributes:
        init: `init(params)` returns the initial state, whose `params` attribute holds the parameters that act.
        draw: `draw(key, batch)` returns all the randomness of one update, so that an oracle can be given the same.
        update: `update(state, batch, draws)` returns the next state and a dict of scalar metrics.
    """

    init: Callable[[Params], PyTree]
    draw: Callable[[PRNGKey, PyTree], PyTree]
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, Metrics]]


class LearnerState(NamedTuple):
    """The state of an updater that keeps only its parameters and Adam's state."""

    params: Params
    optimiser: optax.OptState

    @classmethod
    def start(cls, params: Params) -> "LearnerState":
        """Returns the state before the first update."""
        return cls(params, init_adam(params))


class Rollout(NamedTuple):
    """T steps of N auto-resetting environments, all collected with the updater's current parameters.

    Attributes:
        observation: Batch shape (T, N).
        action: Shape (T, N, ...).
        reward: Shape (T, N).
        terminated: True where the step reached a terminal state, shape (T, N).
        truncated: True where the step reached a time limit, shape (T, N).
        next_observation: The observation after each step and before any reset, batch shape (T, N).
        progress: The fraction of the training budget used before this batch, a scalar. The schedules read it.
        memory: A recurrent network's hidden state before the first step, with leaves of shape (N, ...).
        log_prob: Each action's log-probability when it was sampled, shape (T, N). If None, the updater computes it.
    """

    observation: Observation
    action: Array
    reward: Float[Array, "T N"]
    terminated: Bool[Array, "T N"]
    truncated: Bool[Array, "T N"]
    next_observation: Observation
    progress: Float[Array, ""]
    memory: HiddenState = None
    log_prob: Float[Array, "T N"] | None = None


class Episodes(NamedTuple):
    """N whole episodes, padded to T steps with finite values, all collected with the updater's current parameters.

    Attributes:
        observation: Batch shape (T, N).
        action: Shape (T, N, ...).
        reward: Shape (T, N).
        length: The number of steps in each episode, at most T, shape (N,). An episode of length 0 pads the batch and
            contributes nothing to a corrected update; at least one episode must be longer.
        terminated: True if the episode reached a terminal state, and False if a time limit truncated it; shape (N,).
        last_observation: The observation after each episode's last step, batch shape (N,).
        progress: The fraction of the training budget used before this batch, a scalar. The schedules read it.
    """

    observation: Observation
    action: Array
    reward: Float[Array, "T N"]
    length: Int[Array, " N"]
    terminated: Bool[Array, " N"]
    last_observation: Observation
    progress: Float[Array, ""]

    @property
    def valid(self) -> Bool[Array, "T N"]:
        """True at the episodes' steps, and False in the padding."""
        return jnp.arange(len(self.reward))[:, None] < self.length[None]

    @property
    def last(self) -> Bool[Array, "T N"]:
        """True at each episode's last step."""
        return jnp.arange(len(self.reward))[:, None] == self.length[None] - 1


def at_once(function: Callable[..., PyTree], params: Params, rows: PyTree, *shared: PyTree) -> PyTree:
    """Implements `InParts` with a single microbatch."""
    return jax.tree.map(lambda leaf: leaf[None], function(params, rows, *shared))


def no_draws(key: PRNGKey, batch: PyTree) -> None:
    """Implements `Updater.draw` for an updater that needs no randomness."""
