"""The three UAAS updaters as published: REINFORCE, the baseline, and the switching updater itself."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxpg.errors import make_unknown_name_error
from jaxpg.maths.counters import KahanSum, UInt64
from jaxpg.maths.loops import scan_prefix, tree_where
from jaxpg.maths.losses import score_function_loss, squared_error
from jaxpg.maths.optimisers import apply_adam, init_adam
from jaxpg.maths.returns import compute_gae, compute_td_targets
from jaxpg.maths.statistics import masked_mean, subtract_mean
from jaxpg.networks.model import Model
from jaxpg.types import Metrics, Params, PyTree, Scalar
from jaxpg.updaters.protocol import Episodes, Updater, no_draws
from jaxpg.updaters.published.episode import Episode, compute_episode_gradients, require_feedforward
from jaxpg.updaters.published.maths import compute_safe_sqrt, standardise_unguarded

VARIANTS = ("reinforce", "baseline", "switching")
STANDARDISE_EPSILON = 1e-10


class PublishedUAASSettings(NamedTuple):
    """The original's hyperparameters.

    Attributes:
        lr: Adam's learning rate.
        gamma: γ, the discount factor.
        gae_lambda: λ of the generalized advantage estimate.
        max_grad_norm: The limit on the global gradient norm. The "reinforce" variant ignores it.
        alpha: α, the fraction of scores that the "switching" variant is meant to flag.
        epsilon: ε, in the exponent of the threshold's step size.
        variant: One of `VARIANTS`.
        use_gae: Whether the "baseline" variant uses GAE instead of G − V.
        use_returns: Whether the "reinforce" variant weights each action by its return instead of its reward (U8).
        column: Whether the values have shape (T, 1), as the original's CartPole and Blackjack models return them (U2).
    """

    lr: Scalar = 1e-3
    gamma: Scalar = 0.995
    gae_lambda: Scalar = 0.95
    max_grad_norm: Scalar = 0.5
    alpha: Scalar = 0.1
    epsilon: Scalar = 0.1
    variant: str = "switching"
    use_gae: bool = False
    use_returns: bool = False
    column: bool = True


class PublishedTracker(NamedTuple):
    """The threshold q and the counter j. The original holds them in 64 bits; these types need only 32-bit dtypes."""

    threshold: KahanSum
    counter: UInt64

    @classmethod
    def create(cls) -> "PublishedTracker":
        """Returns the initial state, q = 0 and j = 1."""
        return cls(KahanSum.from_value(jnp.zeros(())), UInt64.from_int(1))

    def observe_score(self, score: Array, alpha: Scalar, epsilon: Scalar) -> tuple["PublishedTracker", Array]:
        """Sets j ← j + 1 and q ← q + j^(−1/2+ε)·([q ≤ s] − α) (U4, U5), and only then computes f = [q ≤ s] (U3).

        Args:
            score: s, a scalar.
            alpha: α.
            epsilon: ε.

        Returns:
            The new tracker, and the flag f.
        """
        counter = self.counter.add(1)
        step_size = counter.to_float(score.dtype) ** (epsilon - 0.5)
        reaches_threshold = (self.threshold.value <= score).astype(score.dtype)
        threshold = self.threshold.add(step_size * (reaches_threshold - alpha))
        return PublishedTracker(threshold, counter), threshold.value <= score

    def flag_scores(
        self, scores: Array, score_count: Array, alpha: Scalar, epsilon: Scalar
    ) -> tuple["PublishedTracker", Array]:
        """Observes a prefix of the scores in order.

        Args:
            scores: Shape (T,).
            score_count: The length of the prefix.
            alpha: α.
            epsilon: ε.

        Returns:
            The new tracker, and the flags of shape (T,), which are False after the prefix.
        """

        def observe_step(tracker: PublishedTracker, step: tuple[Array, Array]) -> tuple[PublishedTracker, Array]:
            score, valid = step
            return tree_where(valid, tracker.observe_score(score, alpha, epsilon), (tracker, False))

        return scan_prefix(observe_step, self, (scores, jnp.arange(len(scores)) < score_count), score_count)


class PublishedUAASState(NamedTuple):
    """A `LearnerState`'s fields, and the tracker of the "switching" variant."""

    params: Params
    optimiser: optax.OptState
    tracker: PublishedTracker | None


def compute_value_loss(values: Array, returns: Array, valid: Array, column: bool) -> Array:
    """Computes √Σ_t (G_t − v_t)² or, with `column`, √Σ_t Σ_k (G_k − v_t)², which pairs all values and returns (U2).

    Args:
        values: v, shape (T,).
        returns: G, shape (T,).
        valid: False in the padding, shape (T,).
        column: Whether the original's values have shape (T, 1).

    Returns:
        The scalar loss.
    """
    if not column:
        return compute_safe_sqrt(jnp.where(valid, squared_error(values, returns), 0).sum())
    # Decomposing the double sum about the mean return reduces its cost from T² to T.
    mean_return = jnp.full_like(returns, masked_mean(returns, valid))
    value_squares = jnp.where(valid, squared_error(values, mean_return), 0)
    return_squares = jnp.square(subtract_mean(returns, valid))
    return compute_safe_sqrt(valid.sum() * (value_squares + return_squares).sum())


def compute_switching_advantages(
    returns: Array, td_targets: Array, values: Array, flags: Array, length: Array
) -> Array:
    """Computes (T−M)·G_t + M·Y_t − T·V_t with M = Σ f: each flag selects a whole row, and the rows are summed (U1).

    Args:
        returns: G, with one element per padded step.
        td_targets: Y, of the same shape.
        values: V, of the same shape.
        flags: f, of the same shape.
        length: T, the number of valid steps.

    Returns:
        The advantages, of the same shape.
    """
    flag_count = flags.sum()
    return (length - flag_count) * returns + flag_count * td_targets - length * values


def published_uaas(model: Model, settings: PublishedUAASSettings, trace: bool = False) -> Updater:
    """Creates a published UAAS updater, which takes one clipped Adam step per episode on L = −Σ ℓ_t·A_t + L_V.

    `settings.variant` determines A. The "reinforce" variant has neither the value loss L_V nor clipping.

    Args:
        model: A feedforward network.
        settings: The hyperparameters.
        trace: Whether to add the update's intermediate arrays to the metrics, under "trace".

    Returns:
        An updater over `Episodes` with N = 1, whose state is a `PublishedUAASState`.

    Raises:
        UserError: If the network is recurrent or the variant is unknown.
    """
    require_feedforward(model)
    if settings.variant not in VARIANTS:
        raise make_unknown_name_error("UAAS variant", settings.variant, VARIANTS)
    has_critic = settings.variant != "reinforce"

    def init(params: Params) -> PublishedUAASState:
        tracker = PublishedTracker.create() if settings.variant == "switching" else None
        return PublishedUAASState(params, init_adam(params), tracker)

    def update(state: PublishedUAASState, batch: Episodes, draws: None) -> tuple[PublishedUAASState, Metrics]:
        episode = Episode.from_batch(batch)
        returns = episode.compute_returns(settings.gamma)
        done = batch.last[:, 0] | ~episode.valid

        def compute_loss(log_probs: Array, differentiable_values: Array) -> tuple[Array, PyTree]:
            values = lax.stop_gradient(differentiable_values)
            td_targets = compute_td_targets(episode.reward, jnp.roll(values, -1), done, settings.gamma)
            gae = compute_gae(td_targets, values, done, settings.gamma, settings.gae_lambda, episode.length)
            intermediates = {"log_probs": log_probs, "values": values, "returns": returns, "gae": gae}
            tracker, metrics = None, {}

            if settings.variant == "reinforce":
                raw_weights = returns if settings.use_returns else episode.reward
                weights = standardise_unguarded(raw_weights, episode.valid, STANDARDISE_EPSILON)
            elif settings.variant == "baseline":
                weights = gae if settings.use_gae else returns - values
            else:
                assert state.tracker is not None
                next_scores = jnp.roll(squared_error(values, returns), -1)
                tracker, flags = state.tracker.flag_scores(
                    next_scores, episode.length - 1, settings.alpha, settings.epsilon
                )
                weights = compute_switching_advantages(returns, td_targets, values, flags, episode.length)
                intermediates["flags"] = flags
                metrics["threshold"] = tracker.threshold.value
                metrics["flagged_share"] = masked_mean(flags.astype(values.dtype), ~done)

            metrics["policy_loss"] = score_function_loss(log_probs, weights).sum()
            if has_critic:
                value_loss = compute_value_loss(differentiable_values, returns, episode.valid, settings.column)
                metrics["value_loss"] = value_loss
            return metrics["policy_loss"] + metrics.get("value_loss", 0), (tracker, metrics, intermediates)

        gradients, (tracker, metrics, intermediates) = compute_episode_gradients(
            model, state.params, episode, compute_loss
        )
        max_norm = settings.max_grad_norm if has_critic else None
        params, optimiser, gradient_norm = apply_adam(state.params, state.optimiser, gradients, settings.lr, max_norm)
        metrics["grad_norm"] = gradient_norm
        if trace:
            metrics["trace"] = intermediates | {"gradients": gradients}
        return PublishedUAASState(params, optimiser, tracker), metrics

    return Updater(init, no_draws, update)
