"""Random permutations that need no sort."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpg.types import PRNGKey

_FEISTEL_ROUND_COUNT = 8
# Below this size a Feistel network has too few states to be near uniform, and a sort is cheap.
_MIN_FEISTEL_SIZE = 128


def sample_permutations(key: PRNGKey, count: int, size: int) -> Array:
    """Draws independent random permutations of 0, …, size − 1.

    Each is a keyed Feistel network on the pair (high bits, low bits) of an index, so all elements are computed in
    parallel.

    Args:
        key: The random key.
        count: The number of permutations.
        size: The number of elements in each.

    Returns:
        An int32 array of shape (count, size) with one permutation in each row.
    """
    if size < _MIN_FEISTEL_SIZE:
        return jnp.argsort(jax.random.bits(key, (count, size), jnp.uint32), axis=-1).astype(jnp.int32)
    round_keys = jax.random.bits(key, (_FEISTEL_ROUND_COUNT, count, 1), jnp.uint32)
    low_bit_count = (size - 1).bit_length() // 2
    low_modulus = 1 << low_bit_count
    high_modulus = math.ceil(size / low_modulus)

    def encrypt_indices(indices: Array) -> Array:
        high, low = indices >> low_bit_count, indices & (low_modulus - 1)
        for high_key, low_key in zip(round_keys[::2], round_keys[1::2], strict=True):
            high = high + (((_hash_uint32(low ^ high_key) >> 16) * high_modulus) >> 16)
            high = jnp.where(high >= high_modulus, high - high_modulus, high)
            low = low ^ (_hash_uint32(high ^ low_key) >> (32 - low_bit_count))
        return (high << low_bit_count) | low

    # Cycle walking: an index outside the range is encrypted again. Even at sizes where there is none, the loop keeps
    # XLA from recomputing the network, unvectorized, inside each gather that uses the result.
    permutations = lax.while_loop(
        lambda indices: indices.max() >= size,
        lambda indices: jnp.where(indices >= size, encrypt_indices(indices), indices),
        encrypt_indices(lax.broadcasted_iota(jnp.uint32, (count, size), 1)),
    )
    return permutations.astype(jnp.int32)


def _hash_uint32(bits: Array) -> Array:
    """The high bits of the hash depend on every input bit."""
    bits = bits * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
