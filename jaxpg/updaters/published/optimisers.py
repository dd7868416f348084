"""RecNN's optimizers, composed from Optax transformations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.types import Params, PyTree, Scalar

SECOND_MOMENT_DECAY = 0.999
LOOKAHEAD_PERIOD = 6
LOOKAHEAD_STEP_SIZE = 0.5


def make_adam(lr: Scalar, weight_decay: Scalar) -> optax.GradientTransformation:
    """Creates PyTorch's Adam, which adds the weight decay to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(lr))


def make_radam(lr: Scalar, weight_decay: Scalar, b1: float = 0.9, eps: float = 1e-8) -> optax.GradientTransformation:
    """Creates rectified Adam (Liu et al.) with decoupled weight decay.

    The original adds ε to √v before the bias correction and Optax adds it after, so Optax is given ε/√(1−β₂ⁿ).
    """

    def update(gradients: Params, state: PyTree, params: Params = None) -> tuple[Params, PyTree]:
        corrected_eps = eps / jnp.sqrt(1 - SECOND_MOMENT_DECAY ** (state.count + 1))
        return optax.scale_by_radam(b1, SECOND_MOMENT_DECAY, corrected_eps).update(gradients, state)

    scale_by_radam = optax.GradientTransformation(optax.scale_by_radam().init, update)
    return optax.chain(scale_by_radam, optax.add_decayed_weights(weight_decay), optax.scale_by_learning_rate(lr))


class RangerState(NamedTuple):
    """Lookahead's slow parameters φ, and the state of `optax.lookahead`."""

    slow: Params
    lookahead: optax.OptState


def make_ranger(lr: Scalar, weight_decay: Scalar) -> optax.GradientTransformation:
    """Creates Ranger, which is RAdam inside Lookahead: every sixth step sets φ ← (φ + θ)/2 and θ ← φ."""
    radam = make_radam(lr, weight_decay, b1=0.95, eps=1e-5)
    lookahead = optax.lookahead(radam, LOOKAHEAD_PERIOD, LOOKAHEAD_STEP_SIZE)

    def init(params: Params) -> RangerState:
        return RangerState(jax.tree.map(jnp.copy, params), lookahead.init(optax.LookaheadParams.init_synced(params)))

    def update(gradients: Params, state: PyTree, params: Params = None) -> tuple[Params, RangerState]:
        both_params = optax.LookaheadParams(params, state.slow)
        updates, lookahead_state = lookahead.update(gradients, state.lookahead, both_params)
        return updates.fast, RangerState(optax.apply_updates(state.slow, updates.slow), lookahead_state)

    return optax.GradientTransformation(init, update)
