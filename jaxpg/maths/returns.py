"""Returns and advantages. Time is the first axis; any further axes index independent trajectories."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpg.maths.loops import scan_prefix
from jaxpg.types import Scalar

type StepValues = Float[Array, "T *batch"]
type StepFlags = Bool[Array, "T *batch"]


def discounted_sums(terms: StepValues, discounts: Scalar | StepValues, length: Array | None = None) -> StepValues:
    """Computes y_t = x_t + d_t·y_{t+1}, with y_T = 0.

    >>> discounted_sums(jnp.ones(3), 0.5).tolist()
    [1.75, 1.5, 1.0]

    Args:
        terms: x, shape (T, *batch).
        discounts: d, a scalar or shape (T, *batch).
        length: The trajectories' lengths, a scalar or shape (*batch,), if `terms` is zero from those steps on. The
            loop then skips the steps after the longest trajectory.

    Returns:
        y, shape (T, *batch).
    """
    discounts = jnp.broadcast_to(jnp.asarray(discounts, terms.dtype), terms.shape)

    def accumulate(next_sum: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        term, discount = step
        current_sum = term + discount * next_sum
        return current_sum, current_sum

    _, sums = scan_prefix(accumulate, jnp.zeros_like(terms[0]), (terms, discounts), length, reverse=True)
    return sums


def compute_td_targets(
    rewards: StepValues, next_values: StepValues, terminated: StepFlags, gamma: Scalar
) -> StepValues:
    """Computes the one-step targets Y_t = r_t + γ·(1 − terminated_t)·V′_t.

    Args:
        rewards: r, shape (T, *batch).
        next_values: V′, the values of the next observations before any reset, shape (T, *batch).
        terminated: True where the episode terminated, and False where it was only truncated; shape (T, *batch).
        gamma: γ, the discount factor.

    Returns:
        Y, shape (T, *batch).
    """
    chex.assert_equal_shape([rewards, next_values, terminated])
    return rewards + gamma * jnp.where(terminated, 0, next_values)


def compute_bootstrapped_returns(
    rewards: StepValues, td_targets: StepValues, done: StepFlags, gamma: Scalar, length: Array | None = None
) -> StepValues:
    """Computes the returns G_t = r_t + γ·G_{t+1}, with G_t = Y_t at the last step of an episode.

    Args:
        rewards: r, shape (T, *batch).
        td_targets: Y, from `compute_td_targets`, shape (T, *batch).
        done: True where the episode terminated or was truncated, shape (T, *batch).
        gamma: γ, the discount factor.
        length: As in `discounted_sums`.

    Returns:
        G, shape (T, *batch).
    """
    chex.assert_equal_shape([rewards, td_targets, done])
    return discounted_sums(jnp.where(done, td_targets, rewards), jnp.where(done, 0, gamma), length)


def compute_gae(
    td_targets: StepValues,
    values: StepValues,
    done: StepFlags,
    gamma: Scalar,
    gae_lambda: Scalar,
    length: Array | None = None,
) -> StepValues:
    """Computes the generalized advantage estimates A_t = (Y_t − V_t) + γλ·(1 − done_t)·A_{t+1}.

    Args:
        td_targets: Y, from `compute_td_targets`, shape (T, *batch).
        values: V, shape (T, *batch).
        done: True where the episode terminated or was truncated, shape (T, *batch).
        gamma: γ, the discount factor.
        gae_lambda: λ; 0 gives the TD error, and 1 the return minus the value.
        length: As in `discounted_sums`.

    Returns:
        A, shape (T, *batch).
    """
    chex.assert_equal_shape([td_targets, values, done])
    td_errors = td_targets - values
    return discounted_sums(td_errors, jnp.where(done, 0, gamma * gae_lambda), length)
