"""RecNN's policy gradient: the window of update calls, and the three estimators that are summed over it."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxpg.maths.loops import max_across_vmap, run_bounded_loop, tree_index, tree_update_index, tree_where
from jaxpg.maths.returns import discounted_sums
from jaxpg.networks.published import RecNNModel
from jaxpg.types import Params, Scalar
from jaxpg.updaters.published.maths import compute_clamped_log_prob, standardise_unguarded

ESTIMATORS = ("basic", "off-policy", "top-k")
# The original hard-codes this discount and uses γ only for the critic (K5).
WINDOW_DISCOUNT = 0.99
STANDARDISE_EPSILON = 1e-4


class Call(NamedTuple):
    """What the policy step needs of one update call. π is constant within a window, so log π is recomputed from this.

    Attributes:
        state: Shape (B, state_size).
        action: The sampled action a, not the logged one (K1), shape (B,).
        behaviour_log_prob: log β(b) of the sampled action b, which need not equal a (K2), shape (B,).
        pseudo_reward: The critic's mean value over the batch, a scalar.
    """

    state: Array
    action: Array
    behaviour_log_prob: Array
    pseudo_reward: Array


class Window(NamedTuple):
    """A fixed-capacity buffer of the calls since the last policy step.

    Attributes:
        calls: Leaves of shape (capacity, ...), oldest first.
        size: The number of rows in use.
    """

    calls: Call
    size: Array

    @classmethod
    def create(cls, capacity: int, batch_size: int, state_size: int) -> "Window":
        """Returns an empty window."""
        calls = Call(
            state=jnp.zeros((capacity, batch_size, state_size)),
            action=jnp.zeros((capacity, batch_size), jnp.int32),
            behaviour_log_prob=jnp.zeros((capacity, batch_size)),
            pseudo_reward=jnp.zeros(capacity),
        )
        return cls(calls, jnp.zeros((), jnp.int32))

    def append_call(self, call: Call) -> "Window":
        """Returns the window with one more call."""
        return Window(tree_update_index(self.calls, self.size, call), self.size + 1)

    def compute_returns(self) -> Array:
        """Computes R, the standardised returns of the pseudo-rewards of unrelated batches (K4), shape (capacity,)."""
        valid = jnp.arange(len(self.calls.pseudo_reward)) < self.size
        returns = discounted_sums(jnp.where(valid, self.calls.pseudo_reward, 0), WINDOW_DISCOUNT)
        return standardise_unguarded(returns, valid, STANDARDISE_EPSILON)


def compute_corrections(estimator: str, log_probs: Array, behaviour_log_probs: Array, k: Scalar) -> dict[str, Array]:
    """Computes the factors of each row's weight. The gradient passes through them (K3).

    Args:
        estimator: One of `ESTIMATORS`.
        log_probs: log π, shape (B,).
        behaviour_log_probs: log β, shape (B,).
        k: K, the slate size.

    Returns:
        Arrays of shape (B,): "ratio", the uncapped ω = π/β (K9), unless the estimator is "basic"; and for "top-k" also
        "lambda", λ = K·(1 − π)^(K−1).
    """
    chex.assert_equal_shape([log_probs, behaviour_log_probs])
    corrections = {}
    if estimator != "basic":
        corrections["ratio"] = jnp.exp(log_probs) / jnp.exp(behaviour_log_probs)
    if estimator == "top-k":
        corrections["lambda"] = k * jnp.power(1 - jnp.exp(log_probs), k - 1)
    return corrections


def compute_call_loss(estimator: str, logits: Array, call: Call, k: Scalar) -> Array:
    """Computes the scalar −Σ_i c_i·ℓ_i from `logits` of shape (B, items); c is the product of the corrections."""
    log_probs = compute_clamped_log_prob(logits, call.action)
    weighted_log_probs = log_probs
    for correction in compute_corrections(estimator, log_probs, call.behaviour_log_prob, k).values():
        weighted_log_probs = weighted_log_probs * correction
    return -weighted_log_probs.sum()


def compute_window_gradients(
    model: RecNNModel, estimator: str, k: Scalar, policy_params: Params, window: Window
) -> tuple[Array, Params]:
    """Differentiates L = −Σ_calls R·Σ_i c_i·ℓ_i one call at a time, so that only one call's logits are in memory.

    Args:
        model: The networks.
        estimator: One of `ESTIMATORS`.
        k: K, the slate size.
        policy_params: The policy's parameters.
        window: The calls since the last policy step.

    Returns:
        The scalar loss, and its gradients.
    """
    returns = window.compute_returns()

    def accumulate_call(index: Array, total: tuple[Array, Params]) -> tuple[Array, Params]:
        call = tree_index(window.calls, index)

        def compute_loss(params: Params) -> Array:
            return returns[index] * compute_call_loss(estimator, model.logits("policy", params, call.state), call, k)

        loss_and_gradients = jax.value_and_grad(compute_loss)(policy_params)
        return tree_where(index < window.size, optax.tree.add(total, loss_and_gradients), total)

    zeros = optax.tree.zeros_like((returns[0], policy_params))
    return run_bounded_loop(accumulate_call, zeros, max_across_vmap(window.size), len(returns))
