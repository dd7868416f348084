"""Proximal policy optimization with the clipped objective (Schulman et al., 2017)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpg.maths import losses
from jaxpg.maths.loops import max_across_vmap, run_bounded_loop
from jaxpg.maths.optimisers import anneal_linearly, apply_adam
from jaxpg.maths.returns import compute_gae, compute_td_targets
from jaxpg.maths.shuffle import sample_permutations
from jaxpg.maths.statistics import explained_variance, standardise
from jaxpg.networks.model import Model, Observation, swap_leading_axes
from jaxpg.types import HiddenState, Metrics, Params, PRNGKey, PyTree, Scalar
from jaxpg.updaters.protocol import InParts, LearnerState, Rollout, Updater, at_once


class PPOSettings(NamedTuple):
    """PPO's hyperparameters. Every `Scalar` may be traced.

    Attributes:
        lr: Adam's initial learning rate.
        lr_end: The fraction of `lr` that remains at the end of the budget.
        gamma: γ, the discount factor.
        gae_lambda: λ of the generalized advantage estimate.
        clip: ε, the initial clip range of the probability ratio.
        clip_end: The fraction of `clip` that remains at the end of the budget.
        entropy_weight: w, the initial weight of the entropy bonus.
        entropy_end: The fraction of `entropy_weight` that remains at the end of the budget.
        value_weight: c_v, the weight of the value loss.
        value_clip: κ, the clip range of the value; None or 0 for no clipping.
        max_grad_norm: The limit on the global gradient norm.
        epochs: The number of passes over each rollout.
        minibatches: The number of minibatches in a pass. It must divide T·N, or N for a recurrent network.
        standardise: Whether to standardise the advantages within each minibatch.
    """

    lr: Scalar = 3e-4
    lr_end: Scalar = 1.0
    gamma: Scalar = 0.99
    gae_lambda: Scalar = 0.95
    clip: Scalar = 0.2
    clip_end: Scalar = 1.0
    entropy_weight: Scalar = 0.01
    entropy_end: Scalar = 1.0
    value_weight: Scalar = 0.5
    value_clip: Scalar | None = None
    max_grad_norm: Scalar = 0.5
    epochs: int = 4
    minibatches: int = 4
    standardise: bool = True


class Rows(NamedTuple):
    """The training samples of a rollout, or a minibatch of them.

    A row is one step, so that the batch shape is (T·N,), or for a recurrent network one environment's sequence, so
    that it is (N, T).

    Attributes:
        observation: The observations.
        action: The actions taken.
        old_log_prob: Their log-probabilities before the update.
        old_value: V, the values before the update.
        advantage: A, the generalized advantage estimates.
        target: A + V, the critic's targets.
        done: True where an episode terminated or was truncated.
        hidden_state: A recurrent network's state before each sequence, with leaves of shape (N, ...).
    """

    observation: Observation
    action: Array
    old_log_prob: Array
    old_value: Array
    advantage: Array
    target: Array
    done: Array
    hidden_state: HiddenState


class _Minibatch(NamedTuple):
    """Row indices, and those rows without their observations."""

    indices: Array
    rows: Rows


def ppo(model: Model, settings: PPOSettings, in_parts: InParts = at_once) -> Updater:
    """Creates the PPO updater.

    Each epoch shuffles the rollout into equal minibatches and takes one Adam step on `compute_ppo_loss` for each.

    Args:
        model: The network.
        settings: The hyperparameters.
        in_parts: How a batch is split into microbatches; by default it is not.

    Returns:
        An updater over `Rollout` whose state is a `LearnerState`. Its draws are the row indices of every minibatch,
        shape (epochs·minibatches, minibatch_size).
    """

    def draw_minibatch_indices(key: PRNGKey, batch: Rollout) -> Array:
        step_count, env_count = batch.reward.shape
        row_count = env_count if model.recurrent else step_count * env_count
        permutations = sample_permutations(key, settings.epochs, row_count)
        # Under explicit sharding, one reshape may merge axes or split them, but not both.
        return permutations.ravel().reshape(settings.epochs * settings.minibatches, -1)

    def update(state: LearnerState, batch: Rollout, minibatch_indices: Array) -> tuple[LearnerState, Metrics]:
        rows = make_rows(model, settings, state.params, batch, in_parts)
        annealed = settings._replace(
            lr=anneal_linearly(settings.lr, settings.lr_end, batch.progress),
            clip=anneal_linearly(settings.clip, settings.clip_end, batch.progress),
            entropy_weight=anneal_linearly(settings.entropy_weight, settings.entropy_end, batch.progress),
        )

        # The small fields are gathered for all minibatches at once; each microbatch gathers its own observations.
        shuffled_rows = _gather_rows(rows._replace(observation=None), minibatch_indices)  # type: ignore[arg-type]
        if settings.standardise:
            shuffled_rows = shuffled_rows._replace(advantage=jax.vmap(standardise)(shuffled_rows.advantage))

        def compute_loss(params: Params, microbatch: _Minibatch, observations: Observation) -> tuple[Array, Metrics]:
            observation = _gather_rows(observations, microbatch.indices)
            return compute_ppo_loss(model, annealed, params, microbatch.rows._replace(observation=observation))

        def update_minibatch(state: LearnerState, minibatch: _Minibatch) -> tuple[LearnerState, Metrics]:
            per_microbatch = in_parts(jax.grad(compute_loss, has_aux=True), state.params, minibatch, rows.observation)
            gradients, metrics = jax.tree.map(lambda leaf: leaf.mean(0), per_microbatch)
            params, optimiser, gradient_norm = apply_adam(
                state.params, state.optimiser, gradients, annealed.lr, settings.max_grad_norm
            )
            return LearnerState(params, optimiser), metrics | {"grad_norm": gradient_norm}

        state, minibatch_metrics = lax.scan(update_minibatch, state, _Minibatch(minibatch_indices, shuffled_rows))
        metrics = jax.tree.map(jnp.mean, minibatch_metrics)
        metrics["explained_variance"] = explained_variance(rows.old_value, rows.target)
        return state, metrics

    return Updater(LearnerState.start, draw_minibatch_indices, update)


def compute_ppo_loss(model: Model, settings: PPOSettings, params: Params, rows: Rows) -> tuple[Array, Metrics]:
    """Computes L = −mean min(ρ·A, clamp(ρ, 1−ε, 1+ε)·A) + c_v·mean (target − v)² − w·mean entropy.

    Args:
        model: The network.
        settings: The hyperparameters, with the schedules already applied.
        params: The parameters that give ρ and v.
        rows: A minibatch.

    Returns:
        The scalar loss, and the metrics `policy_loss`, `value_loss`, `entropy`, `kl` and `clip_fraction`.
    """
    if model.recurrent:
        time_major_rows = swap_leading_axes(rows._replace(hidden_state=None))
        rows = time_major_rows._replace(hidden_state=rows.hidden_state)
    output = model.unroll(params, rows.observation, rows.hidden_state, rows.done)
    log_ratio = output.distribution.log_prob(rows.action) - rows.old_log_prob
    ratio = jnp.exp(log_ratio)

    value_loss = _compute_value_errors(output.value, rows, settings.value_clip).mean()
    policy_loss = losses.clipped_surrogate_loss(ratio, rows.advantage, settings.clip).mean()
    entropy = output.distribution.entropy().mean()
    loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": losses.approximate_kl(log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > settings.clip).mean(dtype=ratio.dtype),
    }


def _compute_value_errors(values: Array, rows: Rows, value_clip: Scalar | None) -> Array:
    errors = losses.squared_error(values, rows.target)
    if value_clip is None or (isinstance(value_clip, int | float) and value_clip == 0):
        return errors
    clipped_errors = losses.clipped_squared_error(values, rows.old_value, rows.target, value_clip)
    return jnp.where(value_clip == 0, errors, clipped_errors)


def make_rows(model: Model, settings: PPOSettings, params: Params, batch: Rollout, in_parts: InParts = at_once) -> Rows:
    """Computes the values, log-probabilities and advantages of a whole rollout, outside the collection loop.

    Args:
        model: The network.
        settings: The hyperparameters; `gamma` and `gae_lambda` are used.
        params: The parameters that collected the rollout.
        batch: T steps of N environments.
        in_parts: How a feedforward network's batch is split into microbatches.

    Returns:
        The training samples. Step t of environment n is row t·N + n, or `[n, t]` for a recurrent network.
    """
    done = batch.terminated | batch.truncated

    def evaluate_actions(params: Params, steps: tuple[Observation, Array]) -> tuple[Array, Array, HiddenState]:
        observation, action = steps
        output = model.unroll(params, observation, batch.memory, done)
        return output.distribution.log_prob(action), output.value, output.hidden_state

    if model.recurrent:
        log_probs, values, hidden_states = evaluate_actions(params, (batch.observation, batch.action))
    else:
        per_microbatch = in_parts(evaluate_actions, params, _flatten_steps((batch.observation, batch.action)))
        log_probs, values, hidden_states = jax.tree.map(lambda leaf: leaf.reshape(done.shape), per_microbatch)
    if batch.log_prob is not None:
        log_probs = batch.log_prob  # The compiler then removes the actor's forward pass.

    next_values = _compute_next_values(model, params, batch, values, hidden_states)
    td_targets = compute_td_targets(batch.reward, next_values, batch.terminated, settings.gamma)
    advantages = compute_gae(td_targets, values, done, settings.gamma, settings.gae_lambda)

    steps = Rows(batch.observation, batch.action, log_probs, values, advantages, advantages + values, done, None)
    rows = swap_leading_axes(steps) if model.recurrent else _flatten_steps(steps)
    return rows._replace(hidden_state=batch.memory)


def _compute_next_values(
    model: Model, params: Params, batch: Rollout, values: Array, hidden_states: HiddenState
) -> Array:
    """Returns the values of `batch.next_observation`, shape (T, N). They are unspecified at terminated steps.

    Each equals the next step's value, except at the last step and after a truncation. Those few are evaluated in rounds
    of one per environment, which avoids a second pass over the whole rollout.
    """
    step_count, env_count = values.shape
    time, env_indices = jnp.arange(step_count)[:, None], jnp.arange(env_count)

    def evaluate_earliest_pending(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        next_values, is_pending = carry
        earliest_time = jnp.argmax(is_pending, axis=0)
        observation, hidden_state = jax.tree.map(
            lambda leaf: jnp.asarray(leaf)[earliest_time, env_indices], (batch.next_observation, hidden_states)
        )
        is_evaluated = is_pending & (time == earliest_time[None])
        round_values = model.apply(params, observation, hidden_state).value
        return jnp.where(is_evaluated, round_values[None], next_values), is_pending & ~is_evaluated

    is_pending = batch.truncated | (time == step_count - 1)
    round_count = max_across_vmap(is_pending.sum(0))
    initial_carry = (jnp.roll(values, -1, 0), is_pending)
    next_values, _ = run_bounded_loop(evaluate_earliest_pending, initial_carry, round_count, step_count)
    return next_values


def _flatten_steps(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def _gather_rows(tree: PyTree, indices: Array) -> PyTree:
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )
