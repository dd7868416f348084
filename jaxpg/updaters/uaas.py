"""UAAS: a baseline updater that switches, at each step, between the return and the one-step target."""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from jaxpg.maths.losses import squared_error
from jaxpg.maths.quantile import QuantileTracker, flag_episodes
from jaxpg.maths.statistics import masked_mean
from jaxpg.networks.model import Model
from jaxpg.types import Metrics, Params
from jaxpg.updaters.episodic import EpisodicSettings, episodic_step, estimate_values
from jaxpg.updaters.protocol import Episodes, LearnerState, Updater, no_draws


class UAASState(NamedTuple):
    """A `LearnerState`'s fields, and the running quantile of the critic's squared errors."""

    params: Params
    optimiser: optax.OptState
    tracker: QuantileTracker


def uaas(model: Model, settings: EpisodicSettings) -> Updater:
    """Creates the UAAS updater, which uses the loss of `baseline` with the advantage

        A_t = f_t·Y_t + (1 − f_t)·G_t − V_t

    f_t is 1 where the score (G_{t+1} − V_{t+1})² reaches the running 1−α quantile or, with
    `bootstrap_on="small-error"`, where it does not. It is 0 at each episode's last step.

    Args:
        model: The network.
        settings: The hyperparameters.

    Returns:
        An updater over `Episodes` whose state is a `UAASState`.
    """

    def init(params: Params) -> UAASState:
        return UAASState(params, LearnerState.start(params).optimiser, QuantileTracker.create())

    def update(state: UAASState, batch: Episodes, draws: None) -> tuple[UAASState, Metrics]:
        estimates = estimate_values(model, state.params, batch, settings.gamma)

        next_scores = jnp.roll(squared_error(estimates.values, estimates.returns), -1, 0)
        has_next_score = batch.valid & ~batch.last
        score_counts = jnp.maximum(batch.length - 1, 0)
        tracker, flags = flag_episodes(state.tracker, next_scores, score_counts, settings.alpha, settings.epsilon)
        use_td_target = flags if settings.bootstrap_on == "large-error" else has_next_score & ~flags
        advantages = jnp.where(use_td_target, estimates.td_targets, estimates.returns) - estimates.values

        learner = LearnerState(state.params, state.optimiser)
        learner, metrics = episodic_step(model, settings, learner, batch, advantages, estimates)
        metrics["threshold"] = tracker.threshold.value
        metrics["flagged_share"] = masked_mean(flags.astype(advantages.dtype), has_next_score)
        return UAASState(learner.params, learner.optimiser, tracker), metrics

    return Updater(init, no_draws, update)
