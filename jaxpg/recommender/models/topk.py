"""Top-K off-policy REINFORCE (Chen et al., 2019) on windows of an interaction log."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxpg.maths.losses import score_function_loss
from jaxpg.maths.optimisers import anneal_linearly, apply_adam
from jaxpg.maths.returns import discounted_sums
from jaxpg.recommender.models.history import DROPOUT_SITE_COUNT, Events, HistoryModel, SoftmaxHead
from jaxpg.types import Metrics, Params, PRNGKey, Scalar
from jaxpg.updaters.protocol import LearnerState, Updater

BEHAVIOUR_STRIDE = 4
"""The behaviour head's sampled softmax uses every fourth negative, if that leaves at least MIN_BEHAVIOUR_NEGATIVES."""
MIN_BEHAVIOUR_NEGATIVES = 128

type DropoutBytes = UInt8[Array, "sites T N width"]


@dataclass(frozen=True)
class TopKSettings:
    """The hyperparameters. Every number may be traced, so that a sweep is a `vmap`.

    Attributes:
        strength: s, the exponent of π/β: 0 imitates the rewarded rows, and 1 is the full correction.
        cap: C, the maximum of that ratio.
        slate_size: K.
        weight_decay: AdamW's decoupled weight decay.
    """

    estimator: Literal["basic", "off-policy", "top-k"] = "top-k"
    lr: Scalar = 1e-2
    final_lr_share: Scalar = 0.0
    gamma: Scalar = 0.0
    strength: Scalar = 1.0
    cap: Scalar = 20.0
    slate_size: Scalar = 10.0
    dropout: Scalar = 0.1
    entropy_weight: Scalar = 0.0
    max_grad_norm: Scalar = 1.0
    weight_decay: Scalar = 0.0


class Negatives(NamedTuple):
    """A sample of M items that replaces the catalogue in a softmax, and each item's expected count in such a sample."""

    item: Int[Array, " M"]
    log_expected_count: Float[Array, " M"]


class LoggedWindows(NamedTuple):
    """N windows of T consecutive rows of a log. Every position is a training row.

    Attributes:
        reward: Includes the H rows after the window, so that a return can extend past its end.
        is_last: True on a user's last row.
        propensity: None if it is to be estimated; NaN on a row from an earlier log that had none.
        negatives: None for an exact softmax.
        progress: The fraction of the budget that is used.
        state_index: The step whose state each row is predicted from, or None for its own.
        is_seen: Which of the negatives, or of all items, are excluded from each row's softmax; None for none.
    """

    events: Events
    action: Int[Array, "T N"]
    reward: Float[Array, "T+H N"]
    is_last: Bool[Array, "T+H N"]
    propensity: Float[Array, "T N"] | None
    negatives: Negatives | None
    progress: Float[Array, ""]
    state_index: Int[Array, "T N"] | None = None
    is_seen: Bool[Array, "T N M"] | None = None


def make_topk_updater(model: HistoryModel, settings: TopKSettings) -> Updater:
    """Return the updater that takes one AdamW step on `compute_topk_loss` for each batch of `LoggedWindows`."""

    def draw_dropout(key: PRNGKey, batch: LoggedWindows) -> DropoutBytes:
        # Splitting random words into bytes costs a quarter of drawing bytes.
        words = jax.random.bits(key, (DROPOUT_SITE_COUNT, *batch.action.shape, math.ceil(model.width / 4)), jnp.uint32)
        return lax.bitcast_convert_type(words, jnp.uint8).reshape(*words.shape[:-1], -1)[..., : model.width]

    def update_params(state: LearnerState, batch: LoggedWindows, draws: DropoutBytes) -> tuple[LearnerState, Metrics]:
        gradients, metrics = jax.grad(compute_topk_loss, has_aux=True)(state.params, model, settings, batch, draws)
        lr = anneal_linearly(settings.lr, settings.final_lr_share, batch.progress)
        params = jax.tree.map(lambda leaf: leaf * (1 - lr * settings.weight_decay), state.params)
        params, optimiser, grad_norm = apply_adam(params, state.optimiser, gradients, lr, settings.max_grad_norm)
        return LearnerState(params, optimiser), metrics | {"grad_norm": grad_norm}

    return Updater(LearnerState.start, draw_dropout, update_params)


def compute_topk_loss(
    params: Params, model: HistoryModel, settings: TopKSettings, batch: LoggedWindows, draws: DropoutBytes
) -> tuple[Array, Metrics]:
    """Return L = −mean w·G·log π − c·mean entropy, and its metrics. `compute_weights` gives w.

    If the batch has no propensities, a second head on the policy's state estimates β, and its cross-entropy is added.
    """
    threshold = jnp.floor(256.0 * settings.dropout)
    states = model.compute_states(params, batch.events, (draws >= threshold) * (256 / (256 - threshold)))
    if batch.state_index is not None:
        states = jnp.take_along_axis(states, batch.state_index[..., None], 0)
    states, action, negatives = states.reshape(-1, model.width), batch.action.ravel(), batch.negatives
    is_seen = None if batch.is_seen is None else batch.is_seen.reshape(len(action), -1)
    log_prob, entropy = compute_log_prob_and_entropy(model.get_policy_head(params), states, action, negatives, is_seen)
    if batch.propensity is None:
        head = model.get_behaviour_head(params)
        log_propensity, _ = compute_log_prob_and_entropy(
            head, lax.stop_gradient(states), action, *_thin_negatives(negatives, is_seen)
        )
    else:
        log_propensity = jnp.log(batch.propensity.ravel())
    returns = compute_returns(batch, settings.gamma).ravel()
    weight = compute_weights(log_prob, log_propensity, returns, settings)

    loss = score_function_loss(log_prob, weight * returns).mean()
    metrics = {"policy_loss": loss, "log_prob": log_prob.mean(), "mean_weight": weight.mean()}
    if batch.propensity is None:
        metrics["behaviour_loss"] = -log_propensity.mean()
        loss += metrics["behaviour_loss"]
    # The entropy costs another pass over the logits, so it is computed only if its weight may be nonzero.
    if isinstance(settings.entropy_weight, jax.Array) or settings.entropy_weight != 0:
        loss -= settings.entropy_weight * entropy.mean()
    return loss, metrics


def compute_returns(batch: LoggedWindows, gamma: Scalar) -> Float[Array, "T N"]:
    """Return G, each row's discounted rewards up to the end of its user's history."""
    chex.assert_equal_shape([batch.reward, batch.is_last])
    return discounted_sums(batch.reward, jnp.where(batch.is_last, 0, gamma))[: len(batch.action)]


def compute_weights(log_prob: Array, log_propensity: Array, returns: Array, settings: TopKSettings) -> Array:
    """Return w = min((π/β)^s, C)·K(1 − π)^(K−1), without a gradient. The estimator selects the factors.

    A negative return always has s = 1. With less, lowering log π would reduce the loss without bound. A row without
    a propensity has a ratio of 1, or 0 if its return is negative.

    Args:
        log_prob: log π of each logged item, shape (rows,).
        log_propensity: log β of the same item, shape (rows,).
        returns: G, shape (rows,).
        settings: The hyperparameters.
    """
    chex.assert_equal_shape([log_prob, log_propensity, returns])
    log_prob, log_propensity = lax.stop_gradient((log_prob, log_propensity))
    if settings.estimator == "basic":
        return jnp.ones_like(log_prob)
    ratio = jnp.exp(jnp.where(returns < 0, 1, settings.strength) * (log_prob - log_propensity))
    ratio = jnp.minimum(jnp.where(jnp.isnan(log_propensity), returns >= 0, ratio), settings.cap)
    if settings.estimator == "off-policy":
        return ratio
    # Rounding can make log π slightly positive, and a negative number has no fractional power.
    miss_probability = jnp.maximum(-jnp.expm1(log_prob), 0)
    return ratio * settings.slate_size * miss_probability ** (settings.slate_size - 1)


def compute_log_prob_and_entropy(
    head: SoftmaxHead,
    states: Float[Array, "rows width"],
    action: Int[Array, " rows"],
    negatives: Negatives | None,
    is_excluded: Bool[Array, "rows M"] | None = None,
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """Return each action's log-probability and each row's entropy.

    Each sum over the catalogue is the action's own term plus that of the other items that are not in `is_excluded`.
    With `negatives`, the latter is an unbiased estimate.
    """
    chex.assert_shape(states, (len(action), head.embedding.shape[1]))
    # Indexing the logits instead would need a rows × items scatter in the gradient.
    action_logit = jnp.sum(states * head.embedding[action], -1) + head.bias[action]
    if negatives is None:
        negatives = Negatives(jnp.arange(len(head.bias)), jnp.zeros_like(head.bias))
    else:
        head = SoftmaxHead(head.embedding[negatives.item], head.bias[negatives.item])
    logits = head.compute_logits(states)
    is_masked = negatives.item[None] == action[:, None]
    is_masked = is_masked if is_excluded is None else is_masked | is_excluded
    # Finite, so that a row in which every other item is masked still has a gradient.
    log_weights = jnp.where(is_masked, jnp.finfo(logits.dtype).min / 2, -negatives.log_expected_count[None])
    weighted_logits = logits + log_weights
    log_normalizer = jnp.logaddexp(action_logit, jax.nn.logsumexp(weighted_logits, -1))
    log_prob = action_logit - log_normalizer
    other_terms = jnp.exp(weighted_logits - log_normalizer[:, None]) * (logits - log_normalizer[:, None])
    return log_prob, -jnp.exp(log_prob) * log_prob - other_terms.sum(-1)


def _thin_negatives(negatives: Negatives | None, is_seen: Array | None) -> tuple[Negatives | None, Array | None]:
    if negatives is None or len(negatives.item) < BEHAVIOUR_STRIDE * MIN_BEHAVIOUR_NEGATIVES:
        return negatives, is_seen
    item = negatives.item[::BEHAVIOUR_STRIDE]
    log_expected_count = negatives.log_expected_count[::BEHAVIOUR_STRIDE] + math.log(len(item) / len(negatives.item))
    return Negatives(item, log_expected_count), None if is_seen is None else is_seen[:, ::BEHAVIOUR_STRIDE]
