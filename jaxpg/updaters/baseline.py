"""REINFORCE with a learned baseline, on a batch of whole episodes."""

from jaxpg.maths.returns import compute_gae
from jaxpg.networks.model import Model
from jaxpg.types import Metrics
from jaxpg.updaters.episodic import EpisodicSettings, episodic_step, estimate_values
from jaxpg.updaters.protocol import Episodes, LearnerState, Updater, no_draws


def baseline(model: Model, settings: EpisodicSettings) -> Updater:
    """Creates the baseline updater, which takes one Adam step per batch on

        L = −mean ℓ_t·Z(A)_t + c_v·mean (G_t − v_t)² − w·mean entropy

    A is G − V, or the generalized advantage estimate if `settings.advantage` is "gae".

    Args:
        model: The network.
        settings: The hyperparameters.

    Returns:
        An updater over `Episodes` whose state is a `LearnerState`.
    """

    def update(state: LearnerState, batch: Episodes, draws: None) -> tuple[LearnerState, Metrics]:
        estimates = estimate_values(model, state.params, batch, settings.gamma)
        if settings.advantage == "gae":
            advantages = compute_gae(
                estimates.td_targets, estimates.values, batch.last, settings.gamma, settings.gae_lambda, batch.length
            )
        else:
            advantages = estimates.returns - estimates.values
        return episodic_step(model, settings, state, batch, advantages, estimates)

    return Updater(LearnerState.start, no_draws, update)
