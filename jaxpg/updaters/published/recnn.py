"""The RecNN updater as published: the behaviour model and the critic learn at every call, the policy at every P-th."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxpg.errors import make_unknown_name_error
from jaxpg.maths.loops import max_across_vmap, tree_where
from jaxpg.maths.losses import squared_error
from jaxpg.maths.returns import compute_td_targets
from jaxpg.networks.published import RecNNModel
from jaxpg.types import Metrics, Params, PRNGKey, PyTree, Scalar
from jaxpg.updaters.protocol import Updater
from jaxpg.updaters.published.maths import compute_clamped_log, gather_actions
from jaxpg.updaters.published.optimisers import make_adam, make_radam, make_ranger
from jaxpg.updaters.published.recnn_policy import (
    ESTIMATORS,
    Call,
    Window,
    compute_corrections,
    compute_window_gradients,
)


class RecNNSettings(NamedTuple):
    """The original's hyperparameters.

    Attributes:
        lr: The learning rate of all three networks.
        weight_decay: The weight decay of the policy and the critic.
        behaviour_weight_decay: The weight decay of the behaviour model.
        k: K, the slate size of the "top-k" estimator.
        gamma: γ, the critic's discount factor.
        min_value: The lower bound on the critic's targets.
        max_value: The upper bound on the critic's targets.
        soft_tau: τ, the step size of the target networks' moving average.
        policy_step: P, the number of calls between policy steps. It is an array size, so it cannot be traced.
        estimator: "basic", "off-policy" or "top-k".
        shared: Whether the policy is evaluated at the behaviour model's sample instead of its own.
        ranger: Whether to use Ranger, and RAdam for the behaviour model, instead of Adam for all three.
    """

    lr: Scalar = 1e-5
    weight_decay: Scalar = 1e-2
    behaviour_weight_decay: Scalar = 1e-5
    k: Scalar = 10.0
    gamma: Scalar = 0.99
    min_value: Scalar = -10.0
    max_value: Scalar = 10.0
    soft_tau: Scalar = 1e-3
    policy_step: int = 10
    estimator: str = "top-k"
    shared: bool = False
    ranger: bool = True


class Transitions(NamedTuple):
    """B logged transitions. The states have shape (B, state_size) and the rest (B,); `action` is an item's index."""

    state: Array
    action: Array
    reward: Array
    next_state: Array
    done: Array


class RecNNDraws(NamedTuple):
    """The randomness of one call.

    Attributes:
        policy: Uniform noise that selects a ~ π, or the integers a themselves, shape (B,).
        behaviour: The same for b ~ β.
        reward_kept: For each of the critic's hidden layers, the dropout keep mask in the pseudo-reward (K7), shape
            (B, width); None for no dropout.
        critic_kept: The same in the critic's loss.
    """

    policy: Array
    behaviour: Array
    reward_kept: tuple[Array, ...] | None = None
    critic_kept: tuple[Array, ...] | None = None


class RecNNState(NamedTuple):
    """The updater's state.

    Attributes:
        params: Each network's parameters, by name.
        targets: The parameters of the target policy and the target critic, by name.
        optimisers: Each network's optimizer state, by name.
        window: The calls since the last policy step.
        calls: The number of calls so far.
    """

    params: Params
    targets: Params
    optimisers: dict[str, optax.OptState]
    window: Window
    calls: Array


class _PolicyStepResult(NamedTuple):
    """The parts of the state that a policy step changes, and what it reports."""

    params: Params
    optimiser: optax.OptState
    targets: Params
    loss: Array
    gradients: Params | None


def sample_items(probabilities: Array, draw: Array) -> Array:
    """Samples by inverting the cumulative distribution, which needs one random number per row instead of per item.

    Args:
        probabilities: Shape (B, items).
        draw: Uniform noise in [0, 1), or integers to return unchanged, shape (B,).

    Returns:
        The items' indices, shape (B,).
    """
    if jnp.issubdtype(draw.dtype, jnp.integer):
        return draw.astype(jnp.int32)
    cumulative = jnp.cumsum(probabilities, -1)
    return (cumulative[:, :-1] <= draw[:, None] * cumulative[:, -1:]).sum(-1, dtype=jnp.int32)


def compute_behaviour_loss(logits: Array, action: Array) -> tuple[Array, Array]:
    """Computes −mean log softmax(β)[action], which applies a second softmax to β = softmax(logits) (K8).

    Args:
        logits: Shape (B, items).
        action: The logged items' indices, shape (B,).

    Returns:
        The scalar loss, and β of shape (B, items).
    """
    probabilities = jax.nn.softmax(logits)
    return -gather_actions(jax.nn.log_softmax(probabilities), action).mean(), probabilities


def compute_critic_targets(
    model: RecNNModel, settings: RecNNSettings, target_params: Params, batch: Transitions
) -> Array:
    """Computes y = clamp(r + (1−d)·γ·Q̄(s′, π̄(·|s′))) from the target networks Q̄ and π̄ (K10), shape (B,)."""
    next_probabilities = jax.nn.softmax(model.logits("policy", target_params["policy"], batch.next_state))
    next_values = model.value(target_params["critic"], batch.next_state, next_probabilities)
    td_targets = compute_td_targets(batch.reward, next_values, batch.done.astype(bool), settings.gamma)
    return jnp.clip(td_targets, settings.min_value, settings.max_value)


def published_recnn(model: RecNNModel, settings: RecNNSettings, batch_size: int, trace: bool = False) -> Updater:
    """Creates the published RecNN updater. Its `policy_loss` is 0 in the calls where `policy_stepped` is 0.

    Args:
        model: The networks.
        settings: The hyperparameters.
        batch_size: B, the number of transitions in every batch.
        trace: Whether to add the call's intermediate arrays to the metrics, under "trace".

    Returns:
        An updater over `Transitions` whose state is a `RecNNState`.

    Raises:
        UserError: If the estimator is unknown.
    """
    if settings.estimator not in ESTIMATORS:
        raise make_unknown_name_error("RecNN estimator", settings.estimator, ESTIMATORS)
    optimisers = _make_optimisers(settings)

    def init(params: Params) -> RecNNState:
        window_capacity = settings.policy_step + 1  # The first window holds one extra call (K6).
        return RecNNState(
            params={name: params[name] for name in optimisers},
            targets={name: jax.tree.map(jnp.copy, params[name]) for name in ("policy", "critic")},
            optimisers={name: optimiser.init(params[name]) for name, optimiser in optimisers.items()},
            window=Window.create(window_capacity, batch_size, model.state_size),
            calls=jnp.zeros((), jnp.int32),
        )

    def draw_keep_masks(key: PRNGKey) -> tuple[Array, ...] | None:
        if not model.dropout:
            return None
        layer_keys = jax.random.split(key, len(model.critic_hidden))
        return tuple(
            jax.random.bernoulli(layer_key, 1 - model.dropout, (batch_size, width))
            for layer_key, width in zip(layer_keys, model.critic_hidden, strict=True)
        )

    def draw(key: PRNGKey, batch: Transitions) -> RecNNDraws:
        policy_key, behaviour_key, reward_key, critic_key = jax.random.split(key, 4)
        return RecNNDraws(
            policy=jax.random.uniform(policy_key, (batch_size,)),
            behaviour=jax.random.uniform(behaviour_key, (batch_size,)),
            reward_kept=draw_keep_masks(reward_key),
            critic_kept=draw_keep_masks(critic_key),
        )

    def apply_gradients(state: RecNNState, name: str, gradients: Params) -> RecNNState:
        updates, optimiser = optimisers[name].update(gradients, state.optimisers[name], state.params[name])
        params = state.params | {name: optax.apply_updates(state.params[name], updates)}
        return state._replace(params=params, optimisers=state.optimisers | {name: optimiser})

    def update_policy_if_due(state: RecNNState) -> tuple[RecNNState, Array, Params | None]:
        """Updates the policy and the target networks at every P-th call. Also returns the loss and the gradients."""
        is_due = (state.calls > 0) & (state.calls % settings.policy_step == 0)
        policy_params = state.params["policy"]

        def skip_step() -> _PolicyStepResult:
            gradients = optax.tree.zeros_like(policy_params) if trace else None
            return _PolicyStepResult(policy_params, state.optimisers["policy"], state.targets, jnp.zeros(()), gradients)

        def take_step() -> _PolicyStepResult:
            loss, gradients = compute_window_gradients(
                model, settings.estimator, settings.k, policy_params, state.window
            )
            updated = apply_gradients(state, "policy", gradients)
            online_params = {name: updated.params[name] for name in state.targets}
            targets = optax.incremental_update(online_params, state.targets, settings.soft_tau)
            result = _PolicyStepResult(
                updated.params["policy"], updated.optimisers["policy"], targets, loss, gradients if trace else None
            )
            return tree_where(is_due, result, skip_step())

        # A batched predicate would make `vmap` evaluate both branches at every call.
        result = lax.cond(max_across_vmap(is_due), take_step, skip_step)
        next_state = RecNNState(
            params=state.params | {"policy": result.params},
            targets=result.targets,
            optimisers=state.optimisers | {"policy": result.optimiser},
            window=state.window._replace(size=jnp.where(is_due, 0, state.window.size)),
            calls=state.calls + 1,
        )
        return next_state, result.loss, result.gradients

    def update(state: RecNNState, batch: Transitions, draws: RecNNDraws) -> tuple[RecNNState, Metrics]:
        chex.assert_shape([batch.action, batch.reward, batch.done], (batch_size,))
        metrics: dict[str, PyTree] = {}
        gradients: dict[str, Params] = {}

        probabilities = jax.nn.softmax(model.logits("policy", state.params["policy"], batch.state))
        action = sample_items(probabilities, draws.policy)

        def evaluate_behaviour(params: Params) -> tuple[Array, Array]:
            return compute_behaviour_loss(model.logits("behaviour", params, batch.state), batch.action)

        behaviour_log_probs = jnp.zeros(batch_size)
        if "behaviour" in optimisers:
            (metrics["behaviour_loss"], behaviour_probabilities), gradients["behaviour"] = jax.value_and_grad(
                evaluate_behaviour, has_aux=True
            )(state.params["behaviour"])
            state = apply_gradients(state, "behaviour", gradients["behaviour"])
            behaviour_action = sample_items(behaviour_probabilities, draws.behaviour)
            behaviour_log_probs = compute_clamped_log(gather_actions(behaviour_probabilities, behaviour_action))
            action = behaviour_action if settings.shared else action

        pseudo_reward = model.value(state.params["critic"], batch.state, probabilities, draws.reward_kept).mean()
        metrics["pseudo_reward"] = pseudo_reward
        window = state.window.append_call(Call(batch.state, action, behaviour_log_probs, pseudo_reward))

        value_targets = compute_critic_targets(model, settings, state.targets, batch)

        def compute_value_loss(params: Params) -> Array:
            values = model.value(params, batch.state, batch.action, draws.critic_kept)
            return squared_error(values, value_targets).mean()

        metrics["value_loss"], gradients["critic"] = jax.value_and_grad(compute_value_loss)(state.params["critic"])
        state = apply_gradients(state, "critic", gradients["critic"])

        state, metrics["policy_loss"], gradients["policy"] = update_policy_if_due(state._replace(window=window))
        metrics["policy_stepped"] = (state.window.size == 0).astype(float)

        if trace:
            log_probs = compute_clamped_log(gather_actions(probabilities, action))
            metrics["trace"] = {
                "log_probs": log_probs,
                "gradients": gradients,
                "returns": window.compute_returns(),
                "size": window.size,
                **compute_corrections(settings.estimator, log_probs, behaviour_log_probs, settings.k),
            }
        return state, metrics

    return Updater(init, draw, update)


def _make_optimisers(settings: RecNNSettings) -> dict[str, optax.GradientTransformation]:
    """Returns an optimizer for each network that learns; the "basic" estimator has no behaviour model."""
    make_optimiser = make_ranger if settings.ranger else make_adam
    optimisers = {name: make_optimiser(settings.lr, settings.weight_decay) for name in ("policy", "critic")}
    if settings.estimator != "basic":
        make_behaviour_optimiser = make_radam if settings.ranger else make_adam
        optimisers["behaviour"] = make_behaviour_optimiser(settings.lr, settings.behaviour_weight_decay)
    return optimisers
