"""The clipped PPO optimizer as published: one shuffled pass over one episode."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxpg.errors import UserError
from jaxpg.maths.distributions import Categorical
from jaxpg.maths.loops import scan_prefix, tree_where
from jaxpg.maths.losses import clipped_surrogate_loss, squared_error
from jaxpg.maths.optimisers import apply_adam, init_adam
from jaxpg.maths.returns import discounted_sums
from jaxpg.maths.statistics import masked_mean
from jaxpg.networks.model import Model, Observation
from jaxpg.types import Metrics, Params, PRNGKey, PyTree, Scalar
from jaxpg.updaters.protocol import Episodes, LearnerState, Updater
from jaxpg.updaters.published.episode import Episode, map_steps, require_feedforward
from jaxpg.updaters.published.maths import compute_clamped_entropy, compute_clamped_log_prob, standardise_unguarded

STANDARDISE_EPSILON = 1e-10
VALUE_WEIGHT = 0.5
ENTROPY_DECAY = 0.995


class PublishedPPOSettings(NamedTuple):
    """The original's hyperparameters, without its n-step length and gradient limit, which have no effect (P2).

    Attributes:
        lr: Adam's learning rate.
        gamma: γ, the discount factor.
        clip: ε, the clip range of the probability ratio.
        entropy_weight: The initial value of w, which decays by 0.5% per update (P5).
        batch_size: The number of steps in a minibatch. It is an array size, so it cannot be traced.
    """

    lr: Scalar = 1e-4
    gamma: Scalar = 0.995
    clip: Scalar = 0.1
    entropy_weight: Scalar = 1e-3
    batch_size: int = 32


class PublishedPPOState(NamedTuple):
    """A `LearnerState`'s fields, and the current entropy weight w."""

    params: Params
    optimiser: optax.OptState
    entropy_weight: Array


class PublishedPPODraws(NamedTuple):
    """The randomness of one update.

    Attributes:
        order: A permutation of the valid steps' indices, followed by the padding's, shape (T,).
        old_log_probs: Shape (T,). It is needed only if the episode was collected with other parameters.
    """

    order: Array
    old_log_probs: Array | None = None


class _Samples(NamedTuple):
    """The inputs of the loss, with one row per step."""

    observation: Observation
    action: Array
    old_log_prob: Array
    advantage: Array
    target: Array


def shuffle_steps(key: PRNGKey, batch: Episodes) -> PublishedPPODraws:
    """Draws a uniform permutation of an episode's valid steps, which does not depend on the amount of padding."""
    valid = batch.valid[:, 0]
    sort_keys = jnp.where(valid, jax.random.bits(key, valid.shape, jnp.uint32), jnp.uint32(0xFFFFFFFF))
    return PublishedPPODraws(jnp.argsort(sort_keys, stable=True))


def compute_value_targets(episode: Episode, gamma: Scalar) -> Array:
    """Computes H_t = Σ_{k≥t} γ^k·r_k, shape (T,). The discount's exponent counts from the episode's start (P1)."""
    time = jnp.arange(len(episode.reward), dtype=episode.reward.dtype)
    return discounted_sums(jnp.power(gamma, time) * episode.reward, 1.0, episode.length)


def published_ppo(model: Model, settings: PublishedPPOSettings, trace: bool = False) -> Updater:
    """Creates the published PPO updater, which takes one unclipped Adam step per minibatch on

        L = −mean min(ρ·A, clamp(ρ, 1−ε, 1+ε)·A) + mean (H − v)²/2 − w·mean entropy

    The metrics are unweighted means over the minibatches, of which the last may be smaller (P4).

    Args:
        model: A feedforward network with discrete actions.
        settings: The hyperparameters.
        trace: Whether to add each minibatch's intermediate arrays to the metrics, under "trace".

    Returns:
        An updater over `Episodes` with N = 1, whose state is a `PublishedPPOState`.

    Raises:
        UserError: If the network is recurrent or its actions are not discrete.
    """
    require_feedforward(model)
    if model.head.kind != "discrete":
        raise UserError(f"The published PPO needs discrete actions, not {model.head.kind}. Use the corrected one.")

    def compute_logits_and_values(params: Params, observation: Observation) -> tuple[Array, Array]:
        output = model.apply(params, observation)
        assert isinstance(output.distribution, Categorical)
        return output.distribution.logits, output.value

    def compute_loss(params: Params, entropy_weight: Array, samples: _Samples, valid: Array) -> tuple[Array, Metrics]:
        logits, values = compute_logits_and_values(params, samples.observation)
        log_probs = compute_clamped_log_prob(logits, samples.action)
        entropies = compute_clamped_entropy(logits)
        # The original's `min` propagates a NaN advantage to the gradient (P3); `clipped_surrogate_loss` would not.
        nan_factors = jnp.where(jnp.isnan(samples.advantage), samples.advantage, 1)
        ratios = jnp.exp(log_probs - samples.old_log_prob) * nan_factors
        policy_loss = masked_mean(clipped_surrogate_loss(ratios, samples.advantage, settings.clip), valid)
        value_loss = masked_mean(squared_error(values, samples.target), valid)
        entropy = masked_mean(entropies, valid)
        loss = policy_loss + VALUE_WEIGHT * value_loss - entropy_weight * entropy
        return loss, {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def make_samples(params: Params, episode: Episode, draws: PublishedPPODraws) -> _Samples:
        def evaluate_actions(observation: Observation, action: Array) -> tuple[Array, Array]:
            logits, values = compute_logits_and_values(params, observation)
            return compute_clamped_log_prob(logits, action), values

        log_probs, values = map_steps(evaluate_actions, episode)
        old_log_probs = log_probs if draws.old_log_probs is None else episode.zero_padding(draws.old_log_probs)
        targets = compute_value_targets(episode, settings.gamma)
        advantages = standardise_unguarded(targets - values, episode.valid, STANDARDISE_EPSILON)
        return _Samples(episode.observation, episode.action, old_log_probs, advantages, targets)

    def split_minibatches(steps: Array) -> Array:
        return jnp.pad(steps, (0, -len(steps) % settings.batch_size)).reshape(-1, settings.batch_size)

    def init(params: Params) -> PublishedPPOState:
        return PublishedPPOState(params, init_adam(params), jnp.asarray(settings.entropy_weight, float))

    def update(
        state: PublishedPPOState, batch: Episodes, draws: PublishedPPODraws
    ) -> tuple[PublishedPPOState, Metrics]:
        episode = Episode.from_batch(batch)
        samples = make_samples(state.params, episode, draws)

        def update_minibatch(learner: LearnerState, minibatch: tuple[Array, Array]) -> tuple[LearnerState, PyTree]:
            indices, valid = minibatch
            selected = jax.tree.map(lambda leaf: leaf[indices], samples)
            compute_gradients = jax.grad(compute_loss, has_aux=True)
            gradients, metrics = compute_gradients(learner.params, state.entropy_weight, selected, valid)
            params, optimiser, gradient_norm = apply_adam(learner.params, learner.optimiser, gradients, settings.lr)
            intermediates = {"gradients": gradients, "params": params} if trace else {}
            # Under `vmap` the loop continues to the longest episode's end, so an empty minibatch must change nothing.
            learner = tree_where(valid[0], LearnerState(params, optimiser), learner)
            return learner, (metrics | {"grad_norm": gradient_norm}, intermediates)

        indices, valid = split_minibatches(draws.order), split_minibatches(episode.valid)
        minibatch_count = (episode.length + settings.batch_size - 1) // settings.batch_size
        learner, (minibatch_metrics, intermediates) = scan_prefix(
            update_minibatch, LearnerState(state.params, state.optimiser), (indices, valid), minibatch_count
        )

        is_nonempty = valid[:, 0]
        metrics: dict[str, PyTree] = {name: masked_mean(term, is_nonempty) for name, term in minibatch_metrics.items()}
        if trace:
            intermediates |= {"groups": minibatch_metrics, "targets": samples.target, "advantages": samples.advantage}
            metrics["trace"] = intermediates
        return PublishedPPOState(learner.params, learner.optimiser, ENTROPY_DECAY * state.entropy_weight), metrics

    return Updater(init, shuffle_steps, update)
