"""Generated batches, and functions that run jaxpg and the oracle on the same ones."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxpg.networks.actor_critic import Architecture
from jaxpg.networks.model import Head, Model, Observation, Sizes
from jaxpg.updaters.baseline import baseline
from jaxpg.updaters.episodic import EpisodicSettings
from jaxpg.updaters.ppo import PPOSettings, ppo
from jaxpg.updaters.protocol import Episodes, Rollout
from jaxpg.updaters.reinforce import reinforce
from jaxpg.updaters.uaas import uaas
from tests.parity import corrected_bridge as bridge
from torch_ref.corrected import episodic as oracle_episodic
from torch_ref.corrected import ppo as oracle_ppo
from torch_ref.corrected.networks import NetworkSpec

FLOAT64_BOUND = 1e-9
# The longest run takes 400 Adam steps, and each may add two units of rounding (2⁻²³) to a weight of order one.
FLOAT32_BOUND = 1e-4

MLP = NetworkSpec(features=3, outputs=3, hidden=(5, 4))
ENV_COUNT = 4
UPDATERS = {"reinforce": reinforce, "baseline": baseline, "uaas": uaas, "ppo": ppo}
ORACLES = {"reinforce": oracle_episodic.Reinforce, "baseline": oracle_episodic.Baseline, "uaas": oracle_episodic.UAAS}


class Case(NamedTuple):
    """Parameters and batches are NumPy arrays of float32, so that both precisions start from the same numbers."""

    algo: str
    spec: NetworkSpec
    settings: tuple
    params: dict
    batches: list
    draws: list


@functools.cache
def make_model(spec):
    image = spec.image if spec.kind in ("cnn", "nature") else None
    sizes = Sizes(spec.features, spec.features + spec.critic_only_features, spec.outputs, image)
    architecture = Architecture(spec.kind, spec.hidden, spec.activation, spec.shared_trunk)
    return Model.of(architecture, sizes, Head(spec.actions, spec.choices))


def make_settings(algo, **changes):
    """Returns settings that enable every schedule and every term of the loss."""
    common = {"lr": 3e-3, "lr_end": 0.3, "gamma": 0.9, "gae_lambda": 0.8, "entropy_weight": 0.02, "entropy_end": 0.5}
    if algo == "ppo":
        # A high learning rate and a narrow clip range make clipping frequent.
        ppo_settings = {"lr": 1e-2, "clip": 0.02, "clip_end": 0.5, "epochs": 2, "minibatches": 2}
        return PPOSettings(**common | ppo_settings | changes)
    return EpisodicSettings(**common | {"alpha": 0.2} | changes)


def sample_normal(rng, *shape):
    return np.float32(rng.normal(size=shape))


def sample_observations_and_actions(spec, masked, rng, *shape):
    """Draws random observations, and random actions that their masks allow."""
    mask = rng.random((*shape, spec.outputs)) < (0.5 if masked else 1)
    if spec.actions == "continuous":
        action = sample_normal(rng, *shape, spec.outputs)
    elif spec.actions == "multi_binary":
        action = np.int32(mask & (rng.random(mask.shape) < 0.5))
    else:
        sizes = spec.choices or (spec.outputs,)
        action = rng.integers(sizes, size=(*shape, len(sizes)), dtype=np.int32)
        np.put_along_axis(mask, action + np.cumsum(sizes) - sizes, True, -1)
        action = action if spec.choices else action[..., 0]
    critic_only = sample_normal(rng, *shape, spec.critic_only_features) if spec.critic_only_features else None
    return Observation(sample_normal(rng, *shape, spec.features), critic_only, mask if masked else None), action


def make_random_rollout(spec, masked, rng, steps, env_count, progress):
    observation, action = sample_observations_and_actions(spec, masked, rng, steps + 1, env_count)
    terminated, truncated = rng.random((2, steps, env_count)) < 0.15
    done = (terminated | truncated)[..., None]
    before_reset = sample_observations_and_actions(spec, masked, rng, steps, env_count)[0]
    next_observation = jax.tree.map(lambda x, final: np.where(done, final, x[1:]), observation, before_reset)
    hidden_state = (
        tuple(sample_normal(rng, 1 if spec.shared_trunk else 2, env_count, spec.hidden[-1]))
        if spec.kind == "gru"
        else None
    )
    observation, action = jax.tree.map(lambda x: x[:-1], (observation, action))
    return Rollout(
        observation,
        action,
        sample_normal(rng, steps, env_count),
        terminated,
        truncated,
        next_observation,
        progress,
        hidden_state,
    )


def make_random_episodes(spec, masked, rng, steps, env_count, progress):
    """The padding is as random as the valid steps."""
    observation, action = sample_observations_and_actions(spec, masked, rng, steps, env_count)
    length, terminated = rng.integers(1, steps + 1, env_count, np.int32), rng.random(env_count) < 0.5
    last = sample_observations_and_actions(spec, masked, rng, env_count)[0]
    return Episodes(observation, action, sample_normal(rng, steps, env_count), length, terminated, last, progress)


def make_random_case(algo, updates, spec=MLP, masked=False, seed=0, steps=None, env_count=ENV_COUNT, **settings):
    """Episodes are padded to a length that is more than one of jaxpg's blocks, and no multiple of them."""
    rng = np.random.default_rng(seed)
    settings = make_settings(algo, **settings)
    make_batch, steps = (make_random_rollout, steps or 6) if algo == "ppo" else (make_random_episodes, steps or 37)
    batches = [make_batch(spec, masked, rng, steps, env_count, np.float32(n / updates)) for n in range(updates)]
    draws = [None] * updates
    if algo == "ppo":
        rows = np.tile(
            np.arange(env_count if spec.kind == "gru" else env_count * steps, dtype=np.int32), (settings.epochs, 1)
        )
        draws = [rng.permuted(rows, axis=1).reshape(settings.epochs * settings.minibatches, -1) for _ in batches]
    return Case(algo, spec, settings, bridge.make_random_params(make_model(spec), rng), batches, draws)


def make_oracle(case):
    network = bridge.make_oracle_network(case.spec, case.params)
    if case.algo == "ppo":
        return oracle_ppo.PPO(network, oracle_ppo.PPOSettings(**case.settings._asdict()))
    return ORACLES[case.algo](network, oracle_episodic.EpisodicSettings(**case.settings._asdict()))


def run_oracle(case):
    """Returns the metrics and the state after each update, always in float64."""
    learner, history = make_oracle(case), []
    for batch, draws in zip(case.batches, case.draws, strict=True):
        if case.algo == "ppo":
            metrics = learner.update(
                bridge.to_oracle_rollout(batch), float(batch.progress), bridge.to_tensor(draws).long()
            )
        else:
            metrics = learner.update(bridge.to_oracle_episodes(batch), float(batch.progress))
        history.append(metrics | bridge.flatten_oracle_state(learner))
    return history


def cast_floats(tree):
    """Casts floating-point leaves to JAX's current default precision."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    return jax.tree.map(lambda x: np.asarray(x, dtype if np.asarray(x).dtype.kind == "f" else None), tree)


@functools.cache
def compile_updater(algo, spec, static_settings, vmapped):
    """Returns the jitted `init` and `update`. Numeric settings are traced, so cases share one program."""

    def make_updater(hyperparameters):
        return UPDATERS[algo](make_model(spec), static_settings._replace(**hyperparameters))

    functions = (
        lambda hyperparameters, params: make_updater(hyperparameters).init(params),
        lambda n, *args: make_updater(n).update(*args),
    )
    return [jax.jit(jax.vmap(f) if vmapped else f) for f in functions]


def run_jaxpg(*cases):
    """Returns a history like the oracle's for each case. Several cases run as one vmapped program."""
    first, vmapped = cases[0], len(cases) > 1
    traced_names = [name for name, value in first.settings._asdict().items() if isinstance(value, float)]
    init, update = compile_updater(
        first.algo, first.spec, first.settings._replace(**dict.fromkeys(traced_names)), vmapped
    )
    inputs = [
        ({name: getattr(case.settings, name) for name in traced_names}, case.params, case.batches, case.draws)
        for case in cases
    ]
    inputs = jax.tree.map(lambda *xs: np.stack(xs), *inputs) if vmapped else inputs[0]
    hyperparameters, params, batches, draws = cast_floats(inputs)
    state, histories = init(hyperparameters, params), [[] for _ in cases]
    for batch, draw in zip(batches, draws, strict=True):
        state, metrics = update(*jax.device_put((hyperparameters, state, batch, draw)))
        outputs = jax.device_get((state, metrics))
        for run_index, history in enumerate(histories):
            run_state, run_metrics = (
                jax.tree.map(lambda x, run_index=run_index: x[run_index], outputs) if vmapped else outputs
            )
            history.append(run_metrics | bridge.flatten_jaxpg_state(run_state))
    return histories


def assert_histories_match(actual_history, expected_history):
    """Returns the largest error: absolute in float64, and in float32 relative for values larger than 1."""
    is_float64, max_error = jax.config.jax_enable_x64, 0.0
    for update, (actual, expected) in enumerate(zip(actual_history, expected_history, strict=True)):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert np.shape(actual[name]) == np.shape(value), name
            scale = 1 if is_float64 else np.maximum(1, np.abs(value))
            error = np.max(np.abs(np.float64(actual[name]) - value) / scale)
            assert error <= (FLOAT64_BOUND if is_float64 else FLOAT32_BOUND), f"{name} after update {update}: {error}"
            max_error = max(max_error, error)
    return max_error
