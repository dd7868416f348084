"""Counters and sums that stay accurate in long runs without 64-bit dtypes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


class UInt64(NamedTuple):
    """An unsigned 64-bit integer, stored as two uint32 arrays of equal shape: high·2³² + low."""

    high: Array | np.uint32
    low: Array | np.uint32

    @classmethod
    def from_int(cls, number: int) -> "UInt64":
        """Splits an integer in [0, 2⁶⁴) into NumPy scalars, without touching a device."""
        return cls(np.uint32(number >> 32), np.uint32(number & 0xFFFFFFFF))

    def add(self, amount: ArrayLike) -> "UInt64":
        """Returns the sum with `amount`, an integer in [0, 2³²)."""
        low = self.low + jnp.asarray(amount).astype(jnp.uint32)
        overflow = low < self.low
        return UInt64(self.high + overflow, low)

    def is_less_than(self, other: "UInt64") -> Array:
        """Returns self < other as a boolean array."""
        return jnp.asarray((self.high < other.high) | ((self.high == other.high) & (self.low < other.low)))

    def to_float(self, dtype: DTypeLike = float) -> Array:
        """Returns the value, rounded to `dtype`."""
        return jnp.asarray(self.high, dtype) * 2.0**32 + jnp.asarray(self.low, dtype)

    def to_numpy(self) -> np.ndarray:
        """Returns the exact value as int64 on the host."""
        return (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)


class KahanSum(NamedTuple):
    """A compensated sum, which accumulates increments far below the precision of `value`.

    Attributes:
        value: The rounded sum.
        error: The part of the exact sum that `value` lacks; same shape.
    """

    value: Array
    error: Array

    @classmethod
    def from_value(cls, value: Array) -> "KahanSum":
        """Starts a sum at `value`."""
        return cls(value, jnp.zeros_like(value))

    def add(self, increment: Array) -> "KahanSum":
        """Returns the sum with `increment`, which has the shape of `value`."""
        compensated_increment = increment + self.error
        value = self.value + compensated_increment
        applied_increment = value - self.value
        return KahanSum(value, compensated_increment - applied_increment)
