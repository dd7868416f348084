"""REINFORCE (Williams, 1992) on a batch of whole episodes."""

import jax.numpy as jnp

from jaxpg.maths.returns import discounted_sums
from jaxpg.networks.model import Model
from jaxpg.types import Metrics
from jaxpg.updaters.episodic import EpisodicSettings, episodic_step
from jaxpg.updaters.protocol import Episodes, LearnerState, Updater, no_draws


def reinforce(model: Model, settings: EpisodicSettings) -> Updater:
    """Creates the REINFORCE updater, which takes one Adam step per batch on

        L = −mean ℓ_t·Z(G)_t − w·mean entropy        G_t = r_t + γ·G_{t+1}

    It has no critic, so a truncated episode is not bootstrapped.

    Args:
        model: The network.
        settings: The hyperparameters.

    Returns:
        An updater over `Episodes` whose state is a `LearnerState`.
    """

    def update(state: LearnerState, batch: Episodes, draws: None) -> tuple[LearnerState, Metrics]:
        rewards = jnp.where(batch.valid, batch.reward, 0)
        returns = discounted_sums(rewards, settings.gamma, batch.length)
        return episodic_step(model, settings, state, batch, returns)

    return Updater(LearnerState.start, no_draws, update)
