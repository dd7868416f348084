"""Per-sample losses, which the caller reduces. The arrays of one call have equal shapes and are never broadcast."""

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxpg.types import Scalar


def score_function_loss(log_probs: Array, weights: Array) -> Array:
    """Computes the REINFORCE loss, −ℓ·stop_gradient(w).

    Args:
        log_probs: ℓ, the log-probabilities of the actions taken, shape (*batch,).
        weights: w, returns or advantages, shape (*batch,).

    Returns:
        The loss, shape (*batch,).
    """
    chex.assert_equal_shape([log_probs, weights])
    return -log_probs * lax.stop_gradient(weights)


def clipped_surrogate_loss(ratios: Array, advantages: Array, clip: Scalar) -> Array:
    """Computes PPO's policy loss, −min(ρ·A, clamp(ρ, 1−ε, 1+ε)·A).

    Args:
        ratios: ρ, the actions' probabilities under the new policy over those under the old, shape (*batch,).
        advantages: A, shape (*batch,).
        clip: ε.

    Returns:
        The loss, shape (*batch,).
    """
    chex.assert_equal_shape([ratios, advantages])
    # The sign of A determines which of the two bounds can give the smaller term.
    bound = jnp.where(advantages >= 0, 1 + clip, 1 - clip)
    is_unclipped = ratios * advantages <= bound * advantages
    return -advantages * jnp.where(is_unclipped, ratios, bound)


def squared_error(values: Array, targets: Array) -> Array:
    """Computes (y − v)².

    Args:
        values: v, shape (*batch,).
        targets: y, shape (*batch,).

    Returns:
        The loss, shape (*batch,).
    """
    chex.assert_equal_shape([values, targets])
    return jnp.square(targets - values)


def clipped_squared_error(values: Array, old_values: Array, targets: Array, clip: Scalar) -> Array:
    """Computes PPO's clipped value loss, max((y − v)², (y − clamp(v, V−κ, V+κ))²).

    Args:
        values: v, shape (*batch,).
        old_values: V, the values before the update, shape (*batch,).
        targets: y, shape (*batch,).
        clip: κ.

    Returns:
        The loss, shape (*batch,).
    """
    chex.assert_equal_shape([values, old_values])
    clipped_values = old_values + jnp.clip(values - old_values, -clip, clip)
    return jnp.maximum(squared_error(values, targets), squared_error(clipped_values, targets))


def approximate_kl(log_ratios: Array) -> Array:
    """Computes ρ − 1 − log ρ, a non-negative, unbiased estimate of KL(old ‖ new) from the old policy's actions.

    Args:
        log_ratios: log ρ = log π_new − log π_old, shape (*batch,).

    Returns:
        The estimates, shape (*batch,).
    """
    return jnp.exp(log_ratios) - 1 - log_ratios
