"""Means and variances, of one batch and accumulated over a training run."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from jaxpg.maths.counters import KahanSum, UInt64

STANDARDISE_EPSILON = 1e-8
VARIANCE_FLOOR = 1e-16
# A standard deviation below this fraction of the mean cannot be told from the mean's rounding error.
MIN_RELATIVE_STD = 1e-5
NORMALIZED_LIMIT = 10.0


def masked_mean(values: Array, mask: Array | None = None) -> Array:
    """Computes the mean of the selected elements.

    Args:
        values: Any shape. Elements that are not selected may be NaN.
        mask: Booleans of the same shape; None selects all.

    Returns:
        A scalar; 0 if no element is selected.
    """
    if mask is None:
        return values.mean()
    chex.assert_equal_shape([values, mask])
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def subtract_mean(values: Array, mask: Array | None = None) -> Array:
    """Computes x − mean x over the selected elements. A constant x gives exactly 0, however its mean would round.

    Args:
        values: x, of any shape.
        mask: Booleans of the same shape; None selects all.

    Returns:
        An array of the same shape, which is 0 where `mask` is False.
    """
    first_index = 0 if mask is None else jnp.argmax(mask.ravel())
    shifted = values - values.ravel()[first_index]
    centered = shifted - masked_mean(shifted, mask)
    return centered if mask is None else jnp.where(mask, centered, 0)


def standardise(values: Array, mask: Array | None = None, epsilon: float = STANDARDISE_EPSILON) -> Array:
    """Computes Z(x) = (x − mean x)/(std x + ε) over the selected elements, with Bessel's correction.

    Args:
        values: x, of any shape.
        mask: Booleans of the same shape; None selects all.
        epsilon: ε.

    Returns:
        An array of the same shape, which is 0 where `mask` is False, and everywhere if fewer than two are selected.
    """
    centered = subtract_mean(values, mask)
    count = values.size if mask is None else mask.sum()
    variance = jnp.square(centered).sum() / jnp.maximum(count - 1, 1)
    return centered / (jnp.sqrt(variance) + epsilon)


def explained_variance(values: Array, targets: Array, mask: Array | None = None) -> Array:
    """Computes 1 − Var(y − v)/Var(y) over the selected elements.

    Args:
        values: v, the predictions, of any shape.
        targets: y, of the same shape.
        mask: Booleans of the same shape; None selects all.

    Returns:
        A scalar; 0 if the targets are constant.
    """
    total_squares = jnp.square(subtract_mean(targets, mask)).sum()
    residual_squares = jnp.square(subtract_mean(targets - values, mask)).sum()
    has_variance = total_squares > 0
    return jnp.where(has_variance, 1 - residual_squares / jnp.where(has_variance, total_squares, 1), 0)


class RunningMoments(NamedTuple):
    """The mean and variance of each feature over all samples so far.

    Attributes:
        seen: The number of samples.
        mean: Shape (*features,).
        variance: The population variance, shape (*features,).
    """

    seen: UInt64
    mean: KahanSum
    variance: KahanSum

    @classmethod
    def create(cls, feature_shape: tuple[int, ...] = ()) -> "RunningMoments":
        """Returns the moments of no samples: mean 0 and variance 1."""
        mean, variance = jnp.zeros(feature_shape), jnp.ones(feature_shape)
        return cls(UInt64.from_int(0), KahanSum.from_value(mean), KahanSum.from_value(variance))

    def update_statistics(self, samples: Array, mask: Array | None = None) -> "RunningMoments":
        """Merges in a batch by Chan's parallel algorithm.

        With w the batch's fraction of all samples and δ = μ_batch − μ:

            μ  ← μ + w·δ
            σ² ← (1 − w)·σ² + w·(σ²_batch + (1 − w)·δ²)

        Args:
            samples: Shape (*batch, *features).
            mask: True for the samples to include, shape (*batch,); None includes all.

        Returns:
            The updated moments.
        """
        feature_rank = self.mean.value.ndim
        batch_axes = tuple(range(samples.ndim - feature_rank))
        mask = jnp.ones(samples.shape[: len(batch_axes)], bool) if mask is None else mask
        batch_size = mask.sum()
        mask = mask.reshape(mask.shape + (1,) * feature_rank)

        def average_batch(values: Array) -> Array:
            return jnp.where(mask, values, 0).sum(batch_axes) / jnp.maximum(batch_size, 1)

        batch_mean = average_batch(samples)
        batch_variance = average_batch(jnp.square(samples - jnp.expand_dims(batch_mean, batch_axes)))

        seen = self.seen.add(batch_size)
        batch_weight = batch_size / jnp.maximum(seen.to_float(samples.dtype), 1)
        mean_delta = batch_mean - self.mean.value
        mean = self.mean.add(batch_weight * mean_delta)
        # Two additions, since one combined increment would round away a variance far below the initial value of 1.
        variance = self.variance.add(-batch_weight * self.variance.value)
        variance = variance.add(batch_weight * (batch_variance + (1 - batch_weight) * jnp.square(mean_delta)))
        return RunningMoments(seen, mean, variance)

    @property
    def std(self) -> Array:
        """The standard deviation, shape (*features,), with a floor that covers the rounding error of the mean."""
        min_variance = VARIANCE_FLOOR + jnp.square(MIN_RELATIVE_STD * self.mean.value)
        return jnp.sqrt(jnp.maximum(self.variance.value, min_variance))

    def normalize(self, samples: Array) -> Array:
        """Computes clamp((x − μ)/σ, −10, 10).

        Args:
            samples: x, shape (*batch, *features).

        Returns:
            An array of the same shape.
        """
        mean = jnp.broadcast_to(self.mean.value, samples.shape)
        std = jnp.broadcast_to(self.std, samples.shape)
        return jnp.clip((samples - mean) / std, -NORMALIZED_LIMIT, NORMALIZED_LIMIT)
