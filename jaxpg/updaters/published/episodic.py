"""The episodic REINFORCE agent as published: one Adam step per episode, with no baseline and no clipping."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpg.maths.losses import score_function_loss
from jaxpg.maths.optimisers import apply_adam
from jaxpg.networks.model import Model
from jaxpg.types import Metrics, PyTree, Scalar
from jaxpg.updaters.protocol import Episodes, LearnerState, Updater, no_draws
from jaxpg.updaters.published.episode import Episode, compute_episode_gradients, require_feedforward


class PublishedEpisodicSettings(NamedTuple):
    """The original's hyperparameters.

    Attributes:
        lr: Adam's learning rate.
        gamma: γ, the discount factor.
        column: Whether the log-probabilities have shape (T, 1), as the original's sampler returns them (R2).
    """

    lr: Scalar = 1e-4
    gamma: Scalar = 0.99
    column: bool = True


def published_episodic(model: Model, settings: PublishedEpisodicSettings, trace: bool = False) -> Updater:
    """Creates the published episodic updater: L = −(Σ ℓ_t)(Σ G_t) with `settings.column`, and otherwise −Σ ℓ_t·G_t.

    Args:
        model: A feedforward network.
        settings: The hyperparameters.
        trace: Whether to add the update's intermediate arrays to the metrics, under "trace".

    Returns:
        An updater over `Episodes` with N = 1, whose state is a `LearnerState`.

    Raises:
        UserError: If the network is recurrent.
    """
    require_feedforward(model)

    def update(state: LearnerState, batch: Episodes, draws: None) -> tuple[LearnerState, Metrics]:
        episode = Episode.from_batch(batch)
        returns = episode.compute_returns(settings.gamma)
        weights = jnp.full_like(returns, returns.sum()) if settings.column else returns

        def compute_loss(log_probs: Array, values: Array) -> tuple[Array, tuple[Array, Array]]:
            loss = score_function_loss(log_probs, weights).sum()
            return loss, (loss, log_probs)

        gradients, (policy_loss, log_probs) = compute_episode_gradients(model, state.params, episode, compute_loss)
        params, optimiser, gradient_norm = apply_adam(state.params, state.optimiser, gradients, settings.lr)
        metrics: dict[str, PyTree] = {"policy_loss": policy_loss, "grad_norm": gradient_norm}
        if trace:
            metrics["trace"] = {"log_probs": log_probs, "gradients": gradients}
        return LearnerState(params, optimiser), metrics

    return Updater(LearnerState.start, no_draws, update)
