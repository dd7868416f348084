"""The corrected rule for each defect of the originals, checked against values derived analytically.

The network is a table: state i is the i-th unit vector, and has its own two logits and its own value.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpg.maths.counters import KahanSum, UInt64
from jaxpg.maths.quantile import QuantileTracker, flag_episodes
from jaxpg.networks.model import Model, Observation, Sizes
from jaxpg.updaters.episodic import EpisodicSettings
from jaxpg.updaters.ppo import PPOSettings, make_rows, ppo
from jaxpg.updaters.protocol import Episodes, Rollout
from tests.parity import corrected_bridge as bridge
from tests.parity.corrected_cases import UPDATERS

STATE_COUNT = 5
LOG_2 = np.log(2)


class TabularNetwork(nnx.Module):
    def __init__(self, sizes, rngs):
        self.logits = nnx.Param(jnp.zeros((STATE_COUNT, 2)))
        self.values = nnx.Param(jnp.zeros(STATE_COUNT))

    def __call__(self, observation, critic_observation):
        return observation @ self.logits[...], critic_observation @ self.values[...]


MODEL = Model.of(TabularNetwork, Sizes(STATE_COUNT, STATE_COUNT, 2))
ONE_HOT_STATES = np.eye(STATE_COUNT, dtype=np.float32)


def make_params(values=(0,) * STATE_COUNT, logits=(0, 0)):
    return {"network": {"logits": np.tile(np.float32(logits), (STATE_COUNT, 1)), "values": np.float32(values)}}


def make_episodes(*rewards, actions=(0, 0), terminated=True):
    """One or two episodes through states 0, 1, …, each repeating one action. A single episode is duplicated."""
    rewards = rewards if len(rewards) == 2 else rewards * 2
    length = np.int32([len(episode_rewards) for episode_rewards in rewards])
    padded = np.float32([np.pad(episode_rewards, (0, 4 - len(episode_rewards))) for episode_rewards in rewards]).T
    observation, action = Observation(np.stack([ONE_HOT_STATES[:4]] * 2, 1)), np.tile(np.int32(actions), (4, 1))
    return Episodes(
        observation, action, padded, length, np.full(2, terminated), Observation(ONE_HOT_STATES[length]), np.float32(0)
    )


def make_rollout(rewards, terminal_steps=(), action=0, progress=0):
    """One environment through states 0, 1, …, which terminates at the steps in `ends`."""
    steps = len(rewards)
    observation, next_observation = (Observation(ONE_HOT_STATES[start : start + steps, None]) for start in (0, 1))
    terminated, actions = np.isin(np.arange(steps), terminal_steps)[:, None], np.full((steps, 1), action, np.int32)
    return Rollout(
        observation,
        actions,
        np.float32(rewards)[:, None],
        terminated,
        terminated & False,
        next_observation,
        np.float32(progress),
    )


class UpdateResult(NamedTuple):
    state: object
    metrics: dict
    logit_gradient: np.ndarray
    """For action 0 in each state, after clipping."""
    value_gradient: np.ndarray


@functools.cache
def compile_first_update(algo, **static_settings):
    @jax.jit
    def run_first_update(params, batch, hyperparameters, tracker):
        settings = (PPOSettings if algo == "ppo" else EpisodicSettings)(**hyperparameters, **static_settings)
        updater = UPDATERS[algo](MODEL, settings)
        state = updater.init(params) if tracker is None else updater.init(params)._replace(tracker=tracker)
        return updater.update(state, batch, updater.draw(jax.random.key(0), batch))

    return run_first_update


def run_update(algo, batch, params=None, tracker=None, standardise=False, **settings):
    """Runs the first update: undiscounted, unclipped and without an entropy bonus, unless `settings` say otherwise."""
    hyperparameters = {
        "gamma": 1.0,
        "max_grad_norm": 1e9,
        "entropy_weight": 0.0,
        "lr": 0.01,
        "lr_end": 1.0,
        "entropy_end": 1.0,
    }
    hyperparameters |= {name: value for name, value in settings.items() if isinstance(value, float)}
    static_settings = {"epochs": 1, "minibatches": 1} if algo == "ppo" else {}
    static_settings |= {name: value for name, value in settings.items() if name not in hyperparameters}
    function = compile_first_update(algo, standardise=standardise, **static_settings)
    state, metrics = jax.device_get(function(params or make_params(), batch, hyperparameters, tracker))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, metrics)))
    moments = bridge.get_adam_moments(state)[0]  # a tenth of the first gradient
    return UpdateResult(state, metrics, 10 * moments["logits"][0], 10 * moments["values"])


def approximate_step_weights(result, steps):
    """Recovers the log-probabilities' weights; under a uniform policy the chosen logit has derivative ½."""
    return pytest.approx((-2 * steps * result.logit_gradient[:steps]).tolist(), abs=1e-5)


def make_tracker(threshold, counter=10**6):
    return QuantileTracker(KahanSum.from_value(np.float32(threshold)), UInt64.from_int(counter))


def run_switching_update(**settings):
    """G = (4,3,2,1) and V = (0,3,7,1): the scores are (0,25,0), and only step 1's next score is above q = 10."""
    return run_update("uaas", make_episodes([1, 1, 1, 1]), make_params([0, 3, 7, 1, 0]), make_tracker(10), **settings)


def test_R1_reinforce_initializes():
    state = UPDATERS["reinforce"](MODEL, EpisodicSettings()).init(make_params())
    assert bridge.flatten_jaxpg_state(state)["adam steps"] == 0


def test_R2_each_action_is_weighted_by_its_own_return():
    assert approximate_step_weights(run_update("reinforce", make_episodes([1, 1, 1])), 3) == [3, 2, 1]


def test_R2_expected_gradient_has_correct_sign():
    # Both values of the first action form one batch. The loss is a mean over two steps, which halves the true +0.25.
    result = run_update("reinforce", make_episodes([3, -2], [0, 0], actions=(0, 1)))
    assert -2 * result.logit_gradient[0] == pytest.approx(0.25)


def test_R3_single_observation_gives_scalars():
    distribution = MODEL.apply(make_params(), Observation(ONE_HOT_STATES[0])).distribution
    action = distribution.sample(MODEL.sample_noise(jax.random.key(0), ()))
    assert action.shape == distribution.log_prob(action).shape == ()


def test_U1_each_flag_switches_its_own_step():
    # G − V = (4,0,−5,0) and Y − V = (4,5,−5,0).
    result = run_switching_update()
    assert approximate_step_weights(result, 4) == [4, 5, -5, 0]
    assert result.metrics["policy_loss"] == pytest.approx(LOG_2 * (4 + 5 - 5) / 4)


def test_U2_each_value_is_fitted_to_its_own_return():
    fitted, mean = (
        run_update("baseline", make_episodes([1] * 4), make_params(values)) for values in ([4, 3, 2, 1, 0], [2.5] * 5)
    )
    assert fitted.value_gradient.tolist() == [0] * 5
    np.testing.assert_allclose(mean.value_gradient, np.array([-1.5, -0.5, 0.5, 1.5, 0]) / 4, rtol=1e-5)


def test_U3_flag_is_computed_before_threshold_update():
    tracker, flag = make_tracker(1, counter=99).observe_score(jnp.float32(1.001), 0.1, 0.1)
    assert flag
    assert tracker.threshold.value > 1.001


@pytest.mark.parametrize("epsilon", [0.05, 0.1, 0.4])
def test_U4_step_size_decays_faster_than_inverse_sqrt(epsilon):
    tracker, _ = make_tracker(1, counter=99).observe_score(jnp.float32(2), 0.1, epsilon)
    assert tracker.threshold.value == pytest.approx(1 + 0.9 * 100 ** (-0.5 - epsilon))


def test_U5_threshold_tracks_large_scores():
    scores = np.float32(np.random.default_rng(0).exponential(750, (30, 100)))
    tracker, flags = jax.jit(flag_episodes)(QuantileTracker.create(), scores, np.full(100, 30), 0.05, 0.1)
    assert tracker.threshold.value == pytest.approx(-750 * np.log(0.05), rel=0.15)
    assert flags.mean() == pytest.approx(0.05, abs=0.02)


def test_U6_small_error_bootstraps_at_unflagged_steps():
    # V = (0,4,7,0) gives the scores (1,25,1), G − V = (4,−1,−5,1) and Y − V = (5,4,−6,1).
    arguments = "uaas", make_episodes([1, 1, 1, 1]), make_params([0, 4, 7, 0, 0]), make_tracker(10)
    assert approximate_step_weights(run_update(*arguments), 4) == [4, 4, -5, 1]
    assert approximate_step_weights(run_update(*arguments, bootstrap_on="small-error"), 4) == [5, -1, -6, 1]


def test_U7_one_step_episodes_are_standardised_across_batch():
    result = run_update("reinforce", make_episodes([3], [1], actions=(0, 1)), standardise=True)
    assert approximate_step_weights(result, 1) == [np.sqrt(0.5)]
    single_episode = jax.tree.map(
        lambda x: x[:, :1] if x.ndim > 1 and len(x) == 4 else x[:1] if x.ndim else x, make_episodes([3])
    )
    assert run_update("reinforce", single_episode, standardise=True).metrics["grad_norm"] == 0


def test_U8_constant_rewards_give_nonzero_gradient():
    # G = (3,2,1) twice over, whose standard deviation is √0.8.
    result = run_update("reinforce", make_episodes([1, 1, 1]), standardise=True)
    assert approximate_step_weights(result, 3) == [0.8**-0.5, 0, -(0.8**-0.5)]


def test_U9_value_loss_is_mean_squared_error():
    assert run_update("baseline", make_episodes([1, 1, 1, 1])).metrics["value_loss"] == (16 + 9 + 4 + 1) / 4
    exact = run_update("baseline", make_episodes([1, 1, 1, 1]), make_params([4, 3, 2, 1, 0]))
    assert exact.metrics["value_loss"] == exact.metrics["grad_norm"] == 0


def test_U10_unused_parameter_counts_as_zero_in_norm():
    result = run_update("reinforce", make_episodes([2]), make_params([9] * STATE_COUNT))
    assert result.metrics["grad_norm"] == pytest.approx(np.hypot(1, 1))
    assert result.state.params["network"]["values"].tolist() == [9] * STATE_COUNT


@pytest.mark.parametrize(("terminated", "returns"), [(True, [1.5, 1]), (False, [3.5, 5])])
def test_U11_truncation_is_bootstrapped_and_termination_is_not(terminated, returns):
    result = run_update(
        "baseline", make_episodes([1, 1], terminated=terminated), make_params([0, 0, 8, 0, 0]), gamma=0.5
    )
    assert approximate_step_weights(result, 2) == returns


def test_U12_value_is_scalar_and_reinforce_ignores_it():
    assert MODEL.apply(make_params(), Observation(ONE_HOT_STATES[0])).value.shape == ()
    result = run_update("reinforce", make_episodes([1, 1], terminated=False), make_params([9] * STATE_COUNT))
    assert approximate_step_weights(result, 2) == [2, 1]
    assert "value_loss" not in result.metrics


def test_P1_targets_are_discounted_from_each_step_within_episode():
    rows = jax.jit(functools.partial(make_rows, MODEL, PPOSettings(gamma=0.5, gae_lambda=1.0)))
    assert rows(make_params(), make_rollout([0, 0, 1, 8], terminal_steps=(2, 3))).target.ravel().tolist() == [
        0.25,
        0.5,
        1,
        8,
    ]


def test_P2_gradient_is_clipped_and_n_step_is_absent():
    unclipped, clipped = (run_update("ppo", make_rollout([1, 2, 3, 4]), max_grad_norm=limit) for limit in (1e9, 0.5))
    assert clipped.metrics["grad_norm"] == unclipped.metrics["grad_norm"] > 1
    np.testing.assert_allclose(
        clipped.value_gradient, unclipped.value_gradient * 0.5 / unclipped.metrics["grad_norm"], rtol=1e-5
    )
    assert "n_step" not in PPOSettings._fields


def test_P3_minibatch_of_one_has_zero_advantage():
    result = run_update("ppo", make_rollout([5]), standardise=True)
    assert (result.metrics["policy_loss"], result.metrics["value_loss"]) == (0, 25)


def test_P4_minibatches_are_equal_and_cover_rollout():
    minibatches = ppo(MODEL, PPOSettings(epochs=1, minibatches=2)).draw(jax.random.key(0), make_rollout([1, 2, 3, 4]))
    assert minibatches.shape == (2, 2)
    assert sorted(minibatches.ravel().tolist()) == [0, 1, 2, 3]


def test_P5_epochs_and_schedules_are_settings():
    assert (
        bridge.flatten_jaxpg_state(run_update("ppo", make_rollout([1] * 4), epochs=3, minibatches=2).state)[
            "adam steps"
        ]
        == 6
    )

    def run_entropy_update(progress):
        settings = {"entropy_weight": 1.0, "entropy_end": 0.25, "lr_end": 0.5}
        result = run_update("ppo", make_rollout([0] * 4, progress=progress), make_params(logits=(1, 0)), **settings)
        return result.metrics["grad_norm"], 1 - result.state.params["network"]["logits"][0, 0]

    np.testing.assert_allclose(np.divide(run_entropy_update(1), run_entropy_update(0)), [0.25, 0.5], rtol=1e-4)


def test_P6_unlikely_action_keeps_log_probability_and_gradient():
    params = make_params(logits=(0, -20))
    assert MODEL.apply(params, Observation(ONE_HOT_STATES[0])).distribution.log_prob(jnp.int32(1)) == -20
    result = run_update("ppo", make_rollout([1] * 4, terminal_steps=range(4), action=1), params)
    np.testing.assert_allclose(result.logit_gradient[:4], 0.25, rtol=1e-5)
