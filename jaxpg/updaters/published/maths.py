"""The arithmetic that only the originals use."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpg.maths.statistics import standardise


def standardise_unguarded(values: Array, mask: Array, epsilon: float) -> Array:
    """Computes `standardise`, but returns NaN for a single selected element, as the originals do (U7, P3, K6)."""
    return jnp.where(mask & (mask.sum() == 1), jnp.nan, standardise(values, mask, epsilon))


def compute_renormalized_softmax(logits: Array) -> Array:
    """Computes the softmax over the last axis and divides it once more by its sum.

    The division changes no value, but it cancels a rounding error in a saturated row's gradient, which Adam would
    magnify by lr/10⁻⁸.
    """
    probabilities = jax.nn.softmax(logits)
    return probabilities / probabilities.sum(-1, keepdims=True)


def compute_clamped_log(probabilities: Array) -> Array:
    """Computes log clamp(p, u, 1−u), with u the machine epsilon. The gradient is 0 outside the bounds (P6, K9)."""
    lower = jnp.finfo(probabilities.dtype).eps
    upper = 1 - lower
    # Unlike PyTorch's clamp, `jnp.clip` halves the gradient exactly on a bound.
    return jnp.log(jnp.where(probabilities < lower, lower, jnp.where(probabilities > upper, upper, probabilities)))


def gather_actions(values: Array, actions: Array) -> Array:
    """Returns `values[i, actions[i]]`, shape (B,), from `values` of shape (B, A) and `actions` of shape (B,)."""
    return jnp.take_along_axis(values, actions[:, None], -1, mode="clip")[:, 0]


def compute_clamped_log_prob(logits: Array, actions: Array) -> Array:
    """Computes log clamp(p(action)), shape (B,), from `logits` of shape (B, A) and `actions` of shape (B,)."""
    return compute_clamped_log(gather_actions(compute_renormalized_softmax(logits), actions))


def compute_clamped_entropy(logits: Array) -> Array:
    """Computes −Σ p·log clamp(p), shape (B,), from `logits` of shape (B, A)."""
    probabilities = compute_renormalized_softmax(logits)
    return -(probabilities * compute_clamped_log(probabilities)).sum(-1)


def compute_safe_sqrt(values: Array) -> Array:
    """Computes √x with derivative 0 at x = 0, as in PyTorch's norm (U9)."""
    is_zero = values == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, values)))
