"""A matrix multiplication whose gradient stays on XLA's fast CPU kernels."""

import jax
from jax import lax
from jaxtyping import Array, Float

from jaxpg.networks.cpu_kernels import is_cpu_backend


def multiply_matrices(
    inputs: Float[Array, "rows features"], weights: Float[Array, "features outputs"]
) -> Float[Array, "rows outputs"]:
    """Return `inputs @ weights`.

    The gradient of `weights` multiplies by a transposed left operand, which takes about three times as long on a CPU.
    There the transpose is materialized first.
    """
    return _multiply_on_cpu(inputs, weights) if is_cpu_backend() else inputs @ weights


@jax.custom_vjp
def _multiply_on_cpu(inputs: Array, weights: Array) -> Array:
    return inputs @ weights


def _compute_forward(inputs: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return inputs @ weights, (inputs, weights)


def _compute_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, weights = operands
    # The barriers keep XLA from folding a transpose before or after the multiplication back into it.
    weights_cotangent = lax.optimization_barrier(lax.optimization_barrier(inputs.T) @ cotangent)
    return (cotangent @ weights.T).astype(inputs.dtype), weights_cotangent.astype(weights.dtype)


_multiply_on_cpu.defvjp(_compute_forward, _compute_backward)
