"""Replays a recording's inputs through `jaxpg.updaters.published`, and names the results as the recording does."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxpg.maths.optimisers import clip_by_norm
from jaxpg.networks.model import Model, Observation, Sizes
from jaxpg.networks.published import EpisodicNetwork, PPONetwork, RecNNModel, UAASNetwork
from jaxpg.updaters.protocol import Episodes
from jaxpg.updaters.published.episodic import PublishedEpisodicSettings, published_episodic
from jaxpg.updaters.published.ppo import PublishedPPODraws, PublishedPPOSettings, published_ppo
from jaxpg.updaters.published.recnn import RecNNDraws, RecNNSettings, Transitions, published_recnn
from jaxpg.updaters.published.uaas import PublishedUAASSettings, published_uaas
from tests.parity.recordings import add_prefix, stack_rows

# Nonzero, so that an updater that reads the padding gives a wrong result.
PADDING_VALUE = 7


class Case(NamedTuple):
    factory: Callable
    """Creates an updater from the settings and, optionally, `trace`."""
    settings: tuple
    params: dict
    inputs: list
    """The batch and the draws of each update."""


def flatten_params(networks, only=None):
    """Converts Flax parameters, or a pytree of their structure, to the recorded names and layout."""
    return {
        f"{name}.{index}.{kind}": array
        for name, network in networks.get("network", networks).items()
        if only is None or name in only
        for index, layer in network["layers"].items()
        for kind, array in (("w", np.swapaxes(layer["kernel"], -1, -2)), ("b", np.asarray(layer["bias"])))
    }


def load_initial_params(recording):
    networks = {}
    for name, array in recording.initial.items():
        network, index, kind = name.split(".")
        layers = networks.setdefault(network, {"layers": {}})["layers"]
        layers.setdefault(int(index), {})["kernel" if kind == "w" else "bias"] = array.T
    return networks


def pad_steps(array, steps):
    return np.concatenate([array, np.full((steps - len(array), *array.shape[1:]), PADDING_VALUE, array.dtype)])


def make_padded_episode(episode, steps, terminated=True):
    observation = Observation(episode["obs"], episode.get("critic_obs"))
    columns = jax.tree.map(
        lambda array: pad_steps(array, steps)[:, None], (observation, episode["action"], episode["reward"])
    )
    last = jax.tree.map(lambda array: np.full_like(array[:1], PADDING_VALUE), observation)
    return Episodes(*columns, np.int32([len(episode["obs"])]), np.array([terminated]), last, np.zeros(()))


def make_case(recording, padding=3, dropout=0.0):
    hp, get_hidden_widths = recording.hp, recording.get_hidden_widths
    if recording.family == "recnn":
        return _make_recnn_case(recording, dropout)
    steps = max(len(episode["obs"]) for episode in recording.inputs) + padding
    features, critic_input_size = recording.inputs[0]["obs"].shape[1], 0
    draws = [None] * len(recording.inputs)
    if recording.family == "episodic":
        factory, network = published_episodic, partial(EpisodicNetwork, hidden=get_hidden_widths("policy"))
        settings = PublishedEpisodicSettings(hp.lr, hp.gamma, hp.column)
    elif recording.family == "uaas":
        heads = {"actor_hidden": get_hidden_widths("actor"), "critic_hidden": get_hidden_widths("critic")}
        factory, network = published_uaas, partial(UAASNetwork, hidden=recording.get_widths("trunk")[1:], **heads)
        hyperparameters = (hp.lr, hp.gamma, hp.gae_lambda, hp.max_grad_norm, hp.alpha, hp.epsilon)
        settings = PublishedUAASSettings(*hyperparameters, recording.variant, hp.use_gae, hp.use_discounted, hp.column)
    else:
        critic_input_size = recording.get_widths("critic")[0]
        network = partial(
            PPONetwork,
            hidden=get_hidden_widths("actor"),
            critic_hidden=get_hidden_widths("critic"),
            critic_inputs=critic_input_size,
        )
        factory, settings = (
            published_ppo,
            PublishedPPOSettings(hp.lr, hp.gamma, hp.clip, hp.entropy_weight, hp.batch_size),
        )
        draws = [
            PublishedPPODraws(
                np.r_[episode["perm"], len(episode["perm"]) : steps], pad_steps(episode["old_logp"], steps)
            )
            for episode in recording.inputs
        ]
    actions = (recording.get_widths("policy") or recording.get_widths("actor"))[-1]
    model = Model.of(network, Sizes(features, features + critic_input_size, actions))
    inputs = [
        (make_padded_episode(episode, steps), episode_draws)
        for episode, episode_draws in zip(recording.inputs, draws, strict=True)
    ]
    return Case(partial(factory, model), settings, {"network": load_initial_params(recording)}, inputs)


def _make_recnn_case(recording, dropout):
    hp, (features, *_, items) = recording.hp, recording.get_widths("policy")
    model = RecNNModel(
        features, items, *map(recording.get_hidden_widths, ("policy", "critic", "behaviour")), dropout=dropout
    )
    hyperparameters = (
        hp.lr,
        hp.weight_decay,
        hp.behaviour_weight_decay,
        hp.K,
        hp.gamma,
        hp.min_value,
        hp.max_value,
        hp.soft_tau,
    )
    settings = RecNNSettings(*map(float, hyperparameters), hp.policy_step, recording.variant, hp.shared, hp.ranger)
    inputs = [
        (
            Transitions(*map(call.get, Transitions._fields)),
            RecNNDraws(*map(call.get, ("draw_policy", "draw_behaviour", "reward_kept", "critic_kept"))),
        )
        for call in recording.inputs
    ]
    factory = partial(published_recnn, model, batch_size=len(recording.inputs[0]["state"]))
    return Case(factory, settings, load_initial_params(recording), inputs)


def run_updates(case, trace=False):
    """Returns the state and the metrics after each update, all from one compilation."""
    updater = case.factory(case.settings, trace=trace)
    state = jax.jit(updater.init)(case.params)
    update = jax.jit(updater.update).lower(state, *case.inputs[0]).compile()
    history = []
    for batch, draws in case.inputs:
        state, metrics = update(state, batch, draws)
        history.append(jax.device_get((state, metrics)))
    return history


def _collect_episode_results(recording, history):
    hp, results = recording.hp, {}
    has_critic = recording.family == "ppo" or recording.variant != "reinforce"
    trained_networks = None if has_critic else ("policy", "trunk", "actor")
    for k, (episode, (state, metrics)) in enumerate(zip(recording.inputs, history, strict=True)):
        trace, length = metrics["trace"], len(episode["obs"])
        row = add_prefix("grad", flatten_params(trace["gradients"], trained_networks)) | add_prefix(
            "after", flatten_params(trace.get("params", state.params))
        )
        if recording.family == "ppo":
            row |= {f"mb/{name}": trace["groups"][name] for name in ("loss", "policy_loss", "value_loss", "entropy")}
            row = {name: array[: math.ceil(length / hp.batch_size)] for name, array in row.items()}
            row |= {"mean_loss": metrics["loss"], "entropy_weight": state.entropy_weight, "clip": hp.clip}
            steps = {"returns": trace["targets"], "adv": trace["advantages"]}
        elif recording.family == "episodic":
            row["loss"], steps = metrics["policy_loss"], {"logp": trace["log_probs"]}
        else:
            row["policy_loss"] = metrics["policy_loss"]
            steps = {"logp": trace["log_probs"], "value": trace["values"], "returns": trace["returns"]}
            steps |= {"adv_mc": trace["returns"] - trace["values"], "adv_gae": trace["gae"]}
            if has_critic:
                row |= {name: metrics[name] for name in ("value_loss", "grad_norm")}
                row |= add_prefix(
                    "clipped", flatten_params(jax.jit(clip_by_norm)(trace["gradients"], hp.max_grad_norm)[0])
                )
            if state.tracker:
                row |= {"q": state.tracker.threshold.value, "j": state.tracker.counter.to_numpy()}
                steps["flags"] = trace["flags"]
        results |= add_prefix(f"u{k}", row | {name: array[:length] for name, array in steps.items()})
    unravel = ravel_pytree(state.params)[1]
    for label, moment in (("m", state.optimiser.mu), ("v", state.optimiser.nu)):
        results |= add_prefix(f"final/{label}", flatten_params(unravel(moment), trained_networks))
    return results


def _collect_recnn_results(history):
    calls, steps, results = [], 0, {}
    for n, (state, metrics) in enumerate(history):
        trace = metrics["trace"]

        def collect_step_results(*networks, state=state, trace=trace):
            return add_prefix("grad", flatten_params(trace["gradients"], networks)) | add_prefix(
                "after", flatten_params(state.params, networks)
            )

        terms = ("pseudo_reward", "value_loss", "behaviour_loss", "ratio", "lambda")
        row = {name: array for name, array in (metrics | trace).items() if name in terms}
        calls.append(row | {"logp": trace["log_probs"]} | collect_step_results("critic", "behaviour"))
        if metrics["policy_stepped"]:
            row = {"step": n, "policy_loss": metrics["policy_loss"], "returns": trace["returns"][: trace["size"]]}
            row |= {f"after/target_{name}": array for name, array in flatten_params(state.targets).items()}
            results |= add_prefix(f"u{steps}", row | collect_step_results("policy"))
            steps += 1
    for label, field in (("m", "mu"), ("v", "nu"), ("slow", "slow")):
        moments = {name: optax.tree.get(optimiser, field) for name, optimiser in state.optimisers.items()}
        results |= add_prefix(
            f"final/{label}", flatten_params({name: array for name, array in moments.items() if array is not None})
        )
    return results | add_prefix("step", stack_rows(calls))


def replay_jaxpg(recording, **options):
    history = run_updates(make_case(recording, **options), trace=True)
    return (
        _collect_recnn_results(history) if recording.family == "recnn" else _collect_episode_results(recording, history)
    )
