"""What the updaters on whole episodes share: the hyperparameters, the value estimates and the gradient step.

The network is evaluated in blocks of time steps up to the end of the longest episode, so further padding is free.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxpg.maths import losses
from jaxpg.maths.loops import scan_blocks
from jaxpg.maths.optimisers import anneal_linearly, apply_adam
from jaxpg.maths.returns import compute_bootstrapped_returns, compute_td_targets
from jaxpg.maths.statistics import explained_variance, standardise
from jaxpg.networks.model import Model, Observation
from jaxpg.types import HiddenState, Metrics, Params, Scalar
from jaxpg.updaters.protocol import Episodes, LearnerState

# A block has about this many rows (steps × episodes). Many episodes thus get short blocks, which hold less padding.
BLOCK_ROWS = 256
MIN_BLOCK_LENGTH = 4
MAX_BLOCK_LENGTH = 32
# Backpropagation through time is truncated at the start of each block.
RECURRENT_BLOCK_LENGTH = 64


class EpisodicSettings(NamedTuple):
    """The hyperparameters of `reinforce`, `baseline` and `uaas`. Every `Scalar` may be traced.

    Attributes:
        lr: Adam's initial learning rate.
        lr_end: The fraction of `lr` that remains at the end of the budget.
        gamma: γ, the discount factor.
        gae_lambda: λ, if `advantage` is "gae".
        entropy_weight: w, the initial weight of the entropy bonus.
        entropy_end: The fraction of `entropy_weight` that remains at the end of the budget.
        value_weight: c_v, the weight of the value loss.
        max_grad_norm: The limit on the global gradient norm.
        alpha: α, the fraction of scores that UAAS flags.
        epsilon: ε, which speeds up the decay of the step size of UAAS's threshold.
        standardise: Whether to apply Z, which standardises the log-probabilities' weights over the batch.
        advantage: For `baseline`: "monte-carlo" or "gae".
        bootstrap_on: For `uaas`: "large-error" or "small-error".
    """

    lr: Scalar = 1e-3
    lr_end: Scalar = 1.0
    gamma: Scalar = 0.99
    gae_lambda: Scalar = 0.95
    entropy_weight: Scalar = 0.0
    entropy_end: Scalar = 1.0
    value_weight: Scalar = 0.5
    max_grad_norm: Scalar = 0.5
    alpha: Scalar = 0.1
    epsilon: Scalar = 0.1
    standardise: bool = True
    advantage: str = "monte-carlo"
    bootstrap_on: str = "large-error"


class ValueEstimates(NamedTuple):
    """The critic's estimates for a batch of episodes. Each has shape (T, N) and is zero in the padding.

    Attributes:
        values: V_t.
        td_targets: Y_t = r_t + γ·V_{t+1}.
        returns: G_t = r_t + γ·G_{t+1}.
    """

    values: Array
    td_targets: Array
    returns: Array


class _LossInputs(NamedTuple):
    """The per-step inputs of the loss, with batch shape (T, N) or one block of it."""

    is_first: Array
    observation: Observation
    action: Array
    weight: Array
    value_target: Array | None
    valid: Array


def estimate_values(model: Model, params: Params, batch: Episodes, gamma: Scalar) -> ValueEstimates:
    """Evaluates the critic and computes the one-step targets and the returns.

    After an episode's last step, V and G are 0 if it terminated, and the value of `last_observation` if it was
    truncated.

    Args:
        model: The network.
        params: Its parameters.
        batch: N episodes, padded to T steps.
        gamma: γ, the discount factor.

    Returns:
        The estimates, each of shape (T, N).
    """

    def evaluate_block(
        carry: tuple[HiddenState, HiddenState], block: tuple[Observation, Array]
    ) -> tuple[tuple[HiddenState, HiddenState], Array]:
        hidden_state, final_hidden_state = carry
        observation, is_last = block
        output = model.unroll(params, observation, hidden_state, jnp.zeros_like(is_last))
        # Each episode has one last step, so this sum selects the hidden state after it.
        final_hidden_state = jax.tree.map(
            lambda total, states: total + jnp.einsum("tn,tn...->n...", is_last, states),
            final_hidden_state,
            output.hidden_state,
        )
        return (_take_last_step(output.hidden_state), final_hidden_state), output.value

    episode_count = len(batch.length)
    hidden_state = model.initial_hidden_state(params, episode_count)
    (_, final_hidden_state), values = scan_blocks(
        evaluate_block,
        (hidden_state, optax.tree.zeros_like(hidden_state)),
        (batch.observation, batch.last),
        batch.length,
        get_block_length(model, episode_count),
    )
    values = jnp.where(batch.valid, values, 0)
    final_values = model.apply(params, batch.last_observation, final_hidden_state).value
    next_values = jnp.where(batch.last, final_values[None], jnp.roll(values, -1, 0))

    rewards = jnp.where(batch.valid, batch.reward, 0)
    terminated = ~batch.valid | (batch.last & batch.terminated[None])
    td_targets = compute_td_targets(rewards, next_values, terminated, gamma)
    returns = compute_bootstrapped_returns(rewards, td_targets, batch.last, gamma, batch.length)
    return ValueEstimates(values, td_targets, returns)


def compute_episodic_gradients(
    model: Model, settings: EpisodicSettings, params: Params, batch: Episodes, weights: Array, returns: Array | None
) -> tuple[Params, Metrics]:
    """Computes the gradient of L = −mean ℓ·weight + c_v·mean (G − v)² − w·mean entropy, one block at a time.

    Args:
        model: The network.
        settings: The hyperparameters.
        params: The parameters at which to differentiate.
        batch: N episodes, padded to T steps. The means exclude the padding.
        weights: The weights of the log-probabilities ℓ, shape (T, N).
        returns: G, the critic's targets, shape (T, N); None omits the value loss.

    Returns:
        The gradients, and the means in L as `policy_loss`, `entropy` and, with `returns`, `value_loss`.
    """
    entropy_weight = anneal_linearly(settings.entropy_weight, settings.entropy_end, batch.progress)
    step_count = batch.length.sum()

    def compute_block_loss(
        params: Params, hidden_state: HiddenState, block: _LossInputs
    ) -> tuple[Array, tuple[Metrics, HiddenState]]:
        # Resetting inside the loss gives a learned initial state its gradient.
        hidden_state = model.reset_hidden_state(params, hidden_state, block.is_first[0])
        output = model.unroll(params, block.observation, hidden_state, jnp.zeros_like(block.valid))
        step_terms = {
            "policy_loss": losses.score_function_loss(output.distribution.log_prob(block.action), block.weight),
            "entropy": output.distribution.entropy(),
        }
        if block.value_target is not None:
            step_terms["value_loss"] = losses.squared_error(output.value, block.value_target)
        terms = {name: jnp.where(block.valid, term, 0).sum() / step_count for name, term in step_terms.items()}
        weighted_value_loss = settings.value_weight * terms.get("value_loss", 0)
        loss = terms["policy_loss"] + weighted_value_loss - entropy_weight * terms["entropy"]
        return loss, (terms, _take_last_step(output.hidden_state))

    def accumulate_block(
        carry: tuple[Params, HiddenState], block: _LossInputs
    ) -> tuple[tuple[Params, HiddenState], Metrics]:
        total_gradients, hidden_state = carry
        gradients, (terms, hidden_state) = jax.grad(compute_block_loss, has_aux=True)(params, hidden_state, block)
        # `scan_blocks` expects one output per time step, so a block reports its terms at its first step.
        is_block_start = jnp.arange(len(block.valid)) == 0
        step_metrics = {name: is_block_start * term for name, term in terms.items()}
        return (optax.tree.add(total_gradients, gradients), hidden_state), step_metrics

    episode_count = len(batch.length)
    is_first = jnp.zeros_like(batch.valid).at[0].set(True)
    (gradients, _), step_metrics = scan_blocks(
        accumulate_block,
        (optax.tree.zeros_like(params), model.initial_hidden_state(params, episode_count)),
        _LossInputs(is_first, batch.observation, batch.action, weights, returns, batch.valid),
        batch.length,
        get_block_length(model, episode_count),
    )
    return gradients, jax.tree.map(jnp.sum, step_metrics)


def episodic_step(
    model: Model,
    settings: EpisodicSettings,
    state: LearnerState,
    batch: Episodes,
    weights: Array,
    estimates: ValueEstimates | None = None,
) -> tuple[LearnerState, Metrics]:
    """Takes one clipped Adam step on the loss of `compute_episodic_gradients`.

    Args:
        model: The network.
        settings: The hyperparameters.
        state: The parameters and Adam's state.
        batch: N episodes, padded to T steps.
        weights: Returns or advantages, shape (T, N). They are standardised if `settings.standardise` is set.
        estimates: From `estimate_values`; None trains no critic.

    Returns:
        The new state, and the metrics `policy_loss`, `entropy` and `grad_norm`. With `estimates` there are also
        `value_loss` and `explained_variance`.
    """
    if settings.standardise:
        weights = standardise(weights, batch.valid)
    returns = None if estimates is None else estimates.returns
    gradients, metrics = compute_episodic_gradients(model, settings, state.params, batch, weights, returns)

    lr = anneal_linearly(settings.lr, settings.lr_end, batch.progress)
    params, optimiser, gradient_norm = apply_adam(state.params, state.optimiser, gradients, lr, settings.max_grad_norm)

    metrics["grad_norm"] = gradient_norm
    if estimates is not None:
        metrics["explained_variance"] = explained_variance(estimates.values, estimates.returns, batch.valid)
    return LearnerState(params, optimiser), metrics


def get_block_length(model: Model, episode_count: int) -> int:
    """Returns the number of time steps on which the network is evaluated at once, for a batch of `episode_count`."""
    if model.recurrent:
        return RECURRENT_BLOCK_LENGTH
    return min(max(BLOCK_ROWS // episode_count, MIN_BLOCK_LENGTH), MAX_BLOCK_LENGTH)


def _take_last_step(hidden_states: HiddenState) -> HiddenState:
    return jax.tree.map(lambda leaf: leaf[-1], hidden_states)
