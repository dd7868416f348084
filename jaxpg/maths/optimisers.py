"""Adam with PyTorch's gradient-norm clipping, and the linear schedule of the hyperparameters."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxpg.types import Params, PyTree, Scalar

# PyTorch adds this to the norm; `optax.clip_by_global_norm` does not.
NORM_EPSILON = 1e-6


def clip_by_norm(gradients: PyTree, max_norm: Scalar) -> tuple[PyTree, Array]:
    """Scales gradients by min(1, c/(‖g‖ + 10⁻⁶)), as `torch.nn.utils.clip_grad_norm_` does.

    Args:
        gradients: g, any pytree of arrays.
        max_norm: c.

    Returns:
        The scaled gradients, and the global norm ‖g‖ before scaling.
    """
    norm = optax.tree.norm(gradients)
    scale = jnp.minimum(1, max_norm / (norm + NORM_EPSILON))
    return optax.tree.scale(scale, gradients), norm


def init_adam(params: Params) -> optax.OptState:
    """Creates Adam's state.

    Args:
        params: The parameters to optimize.

    Returns:
        A state whose moments are flat vectors in the order of `ravel_pytree`, so that a step is one large operation
        instead of one for each layer.
    """
    flat_params, _ = ravel_pytree(params)
    return optax.scale_by_adam().init(flat_params)


def apply_adam(
    params: Params, state: optax.OptState, gradients: Params, lr: Scalar, max_norm: Scalar | None = None
) -> tuple[Params, optax.OptState, Array]:
    """Clips the gradients and takes one Adam step, with β₁ = 0.9, β₂ = 0.999 and ε = 10⁻⁸.

    Args:
        params: The current parameters.
        state: From `init_adam` or the previous step.
        gradients: A pytree with the structure and shapes of `params`.
        lr: The learning rate.
        max_norm: The limit for `clip_by_norm`; None for no clipping.

    Returns:
        The new parameters, the new state, and the gradient norm before clipping.
    """
    flat_gradients, unravel = ravel_pytree(gradients)
    clipped_gradients, gradient_norm = clip_by_norm(flat_gradients, jnp.inf if max_norm is None else max_norm)
    # `eps_root` is far below the rounding of ε. It keeps the derivative of this step finite where a gradient is 0.
    adam = optax.scale_by_adam(eps_root=float(jnp.finfo(flat_gradients.dtype).tiny))
    direction, state = adam.update(clipped_gradients, state)
    updates = unravel(-lr * jnp.asarray(direction))
    return optax.apply_updates(params, updates), state, gradient_norm


def anneal_linearly(initial_value: Scalar, final_fraction: Scalar, progress: Scalar) -> Array:
    """Computes x₀·(1 + (f − 1)·p), which goes linearly from x₀ to f·x₀.

    Args:
        initial_value: x₀.
        final_fraction: f.
        progress: p, the fraction of the training budget already used.

    Returns:
        The current value, a scalar.
    """
    return jnp.asarray(initial_value * (1 + (final_fraction - 1) * progress))
