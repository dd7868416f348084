"""The defects of the three on-policy originals, each shown as published. `docs/defects.md` explains the ids."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from jaxpg.maths.counters import KahanSum, UInt64
from jaxpg.networks.model import Model, Sizes
from jaxpg.networks.published import PPONetwork, UAASNetwork
from jaxpg.updaters.published.maths import compute_clamped_log_prob
from jaxpg.updaters.published.ppo import PublishedPPOSettings, published_ppo
from jaxpg.updaters.published.uaas import (
    PublishedTracker,
    PublishedUAASSettings,
    compute_switching_advantages,
    compute_value_loss,
    published_uaas,
)
from tests.parity.replay_jaxpg import make_padded_episode
from torch_ref.published import ppo, uaas
from torch_ref.published.episodic import REINFORCE
from torch_ref.published.uaas_episodes import ACModel, Config, collect_experiences, episode_batch

SIZES = Sizes(4, 4, 2)


def make_episode(rewards):
    rng, length = np.random.default_rng(0), len(rewards)
    obs = rng.normal(size=(length, 4)).astype(np.float32)
    return {"obs": obs, "action": rng.integers(2, size=length), "reward": np.float32(rewards)}


def update_torch_uaas(update, rewards, model=None):
    model = model or ACModel(4, 2)
    obs, action, reward = map(torch.tensor, make_episode(rewards).values())
    sb = episode_batch(obs, action, reward, model(obs)[1].detach().flatten(), Config())
    return model, update(torch.optim.Adam(model.parameters()), model, sb, Config())


def update_torch_ppo(rewards, **settings):
    torch.manual_seed(0)
    actor, critic, memory = ppo.ActorModel(4, 2, [8]), ppo.CriticModel(4, [8]), ppo.Memory()
    for obs, action, reward in zip(*make_episode(rewards).values(), strict=True):
        memory.add(obs, obs, action, np.log(0.5), reward)
    adam = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
    learner = ppo.Optimizer("cpu", actor, critic, adam, **settings)
    return learner, learner.learn(memory)


def make_jaxpg_update(factory, network, settings):
    """Returns a function from rewards to one update's initial parameters, final state and metrics."""
    model = Model.of(partial(network, hidden=(8,)), SIZES)
    updater, rng = factory(model, settings, trace=True), np.random.default_rng(0)
    abstract_params = jax.eval_shape(model.init, jax.random.key(0))
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), abstract_params)

    @jax.jit
    def update(batch):
        return params, *updater.update(updater.init(params), batch, updater.draw(jax.random.key(0), batch))

    return lambda rewards, terminated=True: jax.device_get(
        update(make_padded_episode(make_episode(rewards), 600, terminated))
    )


@pytest.fixture(scope="module")
def jaxpg_reinforce():
    return make_jaxpg_update(published_uaas, UAASNetwork, PublishedUAASSettings(variant="reinforce"))


@pytest.fixture(scope="module")
def jaxpg_ppo():
    return make_jaxpg_update(published_ppo, PPONetwork, PublishedPPOSettings())


def flag_scores(scores, alpha=0.1, epsilon=0.1, tracker=None):
    tracker = tracker or PublishedTracker.create()
    return jax.jit(PublishedTracker.flag_scores)(tracker, np.float32(scores), len(scores), alpha, epsilon)


def test_r1_fixed_agent_constructs_saves_and_loads(tmp_path):
    agent, other = (REINFORCE(8, 4, "cpu", 1e-4, weights_dir=tmp_path) for _ in range(2))
    path = agent.save_params("LunarLander-v3", 10, 123.4)
    assert path.suffix == ".h5"
    assert list(torch.load(path)) == [f"{layer}.{kind}" for layer in range(0, 9, 2) for kind in ("weight", "bias")]
    other.load_params(path.name)
    torch.testing.assert_close(other.policy_net.state_dict(), agent.policy_net.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("shape", "weights"), [((3, 1), [6, 6, 6]), ((3,), [3, 2, 1])])
def test_r2_column_shape_weights_every_action_by_sum_of_returns(shape, weights):
    log_probs = torch.zeros(shape, requires_grad=True)
    REINFORCE(1, 2, "cpu", 0.1).get_loss([1, 1, 1], list(log_probs), 1.0, "cpu").backward()
    assert (-log_probs.grad).flatten().tolist() == weights


@pytest.mark.parametrize(("shape", "expected_gradient"), [((1,), -0.25), ((), 0.25)])
def test_r2_column_shape_can_reverse_expected_gradient(shape, expected_gradient):
    logit = torch.zeros(shape, requires_grad=True)
    for action in (0.0, 1.0):
        log_probs = [torch.distributions.Bernoulli(logits=logit).log_prob(torch.tensor(action)), torch.zeros(shape)]
        (REINFORCE(1, 2, "cpu", 0.1).get_loss([3 * action, -2 * action], log_probs, 1.0, "cpu") / 2).backward()
    assert -logit.grad.item() == expected_gradient


@pytest.mark.parametrize(("observation", "shape"), [((4,), ()), ((1, 4), (1,))])
def test_r3_fixed_sampler_needs_no_batch_axis(observation, shape):
    action, log_prob = REINFORCE(4, 2, "cpu", 0.1).select_action(np.zeros(observation))
    assert action.shape == log_prob.shape == shape


def test_u1_advantage_depends_only_on_flag_count():
    returns, targets, values = np.array([[4.0, 3, 2], [1, 1, 1], [1, 0, 2]])
    for flags in ([1, 0, 0], [0, 1, 0]):
        assert compute_switching_advantages(returns, targets, values, np.array(flags), 3).tolist() == [6, 7, -1]


@pytest.mark.parametrize(("column", "expected_values"), [(True, [2.5] * 4), (False, [4, 3, 2, 1])])
def test_u2_column_critic_learns_mean_return(float64, column, expected_values):
    compute_squared_loss = jax.value_and_grad(
        lambda v: compute_value_loss(v, jnp.array([4.0, 3, 2, 1]), jnp.ones(4, bool), column) ** 2
    )
    np.testing.assert_allclose(
        minimize(jax.jit(compute_squared_loss), np.zeros(4), jac=True).x, expected_values, atol=1e-4
    )


def test_u3_threshold_updates_before_flag_is_computed():
    tracker, flags = flag_scores([0.5])
    assert tracker.threshold.value == pytest.approx(0.9 * 2**-0.4)
    assert not flags[0]
    assert not uaas.UAASParameterUpdate(0.1, 0.1).observe(0.5)


@pytest.mark.parametrize("j", [10_000, 2**31, 2**32, 2**40])
def test_u4_step_size_decays_slower_than_inverse_sqrt(j):
    tracker, _ = flag_scores(
        [1.0], tracker=PublishedTracker(KahanSum.from_value(jnp.zeros(())), UInt64.from_int(j - 1))
    )
    assert tracker.counter.to_numpy() == j
    assert tracker.threshold.value == pytest.approx(0.9 * j**-0.4, rel=1e-5)


def test_u5_threshold_cannot_reach_large_scores():
    tracker, flags = flag_scores(np.random.default_rng(0).exponential(1e4, 2000), alpha=0.05)
    assert tracker.threshold.value <= np.sum(np.arange(2.0, 2002) ** -0.4) < 200  # the quantile is near 30,000
    assert flags.mean() > 0.9


def test_u6_bootstraps_where_error_is_large():
    scores = np.random.default_rng(0).exponential(1, 2000)
    flags = np.asarray(flag_scores(scores)[1])
    assert scores[flags].mean() > 3 * scores[~flags].mean()


def test_u7_one_step_episode_gives_nan(jaxpg_reinforce):
    model, torch_metrics = update_torch_uaas(uaas.update_parameters_reinforce, [1.0])
    _, state, metrics = jaxpg_reinforce([1.0])
    assert np.isnan([torch_metrics["policy_loss"], metrics["policy_loss"]]).all()
    assert model.actor[-1].bias.isnan().all()
    assert np.isnan(state.params["network"]["actor"]["layers"][1]["bias"]).all()


def test_u8_constant_rewards_give_zero_gradient(jaxpg_reinforce):
    model, _ = update_torch_uaas(uaas.update_parameters_reinforce, [1.0] * 20)
    before, state, metrics = jaxpg_reinforce([1.0] * 20)
    assert not any(weight.grad.any() for weight in model.actor.parameters())
    assert metrics["grad_norm"] == 0
    np.testing.assert_array_equal(ravel_pytree(state.params)[0], ravel_pytree(before)[0])


@pytest.mark.parametrize(("residual", "length"), [(1e-3, 1), (1e3, 1), (0.0, 0)])
def test_u9_value_gradient_has_unit_norm(residual, length):
    gradient = jax.jit(jax.grad(partial(compute_value_loss, column=False)))(
        jnp.zeros(3), jnp.full(3, residual), jnp.ones(3, bool)
    )
    assert np.linalg.norm(gradient) == pytest.approx(length)


def test_u10_fixed_unused_parameter_counts_as_zero():
    model = ACModel(4, 2)
    model.unused = torch.nn.Parameter(torch.ones(3))
    _, torch_metrics = update_torch_uaas(uaas.update_parameters_with_baseline, [1.0, 0.0], model)
    assert model.unused.grad is None
    assert 0 < torch_metrics["grad_norm"] < np.inf


def test_u11_truncation_is_treated_as_termination(jaxpg_reinforce):
    sb = collect_experiences(gymnasium.make("CartPole-v1"), ACModel(4, 2), Config(max_episode_steps=3))
    assert sb["discounted_reward"].tolist() == pytest.approx([1 + 0.995 + 0.995**2, 1.995, 1])
    assert sb["advantage_gae"][-1] == 1 - sb["value"][-1]
    trace = jaxpg_reinforce([1.0] * 3, terminated=False)[2]["trace"]
    assert trace["returns"][2] == 1
    assert trace["gae"][2] == pytest.approx(1 - trace["values"][2])


def test_u12_fixed_collector_runs_without_critic():
    sb = collect_experiences(gymnasium.make("CartPole-v1"), ACModel(4, 2, use_critic=False), Config())
    assert sb["value"].tolist() == [0] * len(sb["reward"])


def test_p1_targets_are_discounted_from_episode_start(jaxpg_ppo):
    rewards = [0.0] * 599 + [1.0]
    for targets in (update_torch_ppo(rewards)[0].targets, jaxpg_ppo(rewards)[2]["trace"]["targets"]):
        np.testing.assert_allclose(targets, np.full(600, 0.995**599), rtol=1e-4)


def test_p2_n_step_and_gradient_clip_have_no_effect():
    default, extreme = update_torch_ppo(range(40))[0], update_torch_ppo(range(40), n_step=1, gradient_clip=1e-9)[0]
    torch.testing.assert_close(default.actor_model.state_dict(), extreme.actor_model.state_dict(), atol=0, rtol=0)


def test_p3_one_step_episode_gives_nan(jaxpg_ppo):
    learner, loss = update_torch_ppo([1.0])
    _, state, metrics = jaxpg_ppo([1.0])
    assert np.isnan([loss, metrics["loss"]]).all()
    assert learner.actor_model.layers[-1].bias.isnan().all()
    assert np.isnan(state.params["network"]["actor"]["layers"][1]["bias"]).all()


def test_p4_last_minibatch_of_one_gets_full_weight(jaxpg_ppo):
    _, state, metrics = jaxpg_ppo(range(33))
    assert state.optimiser.count == 2
    assert metrics["loss"] == pytest.approx(metrics["trace"]["groups"]["loss"][:2].mean())


def test_p5_single_epoch_with_decaying_entropy_weight_and_fixed_clip(jaxpg_ppo):
    learner, state = update_torch_ppo(range(64))[0], jaxpg_ppo(range(64))[1]
    assert len(learner.group_losses) == state.optimiser.count == 2
    assert [learner.entropy_weight, state.entropy_weight] == pytest.approx([0.995e-3] * 2)
    assert learner.epsilon == 0.1


def test_p6_unlikely_action_is_clamped_and_has_zero_gradient():
    def log_prob(logits):
        return compute_clamped_log_prob(logits[None], jnp.array([1]))[0]

    value, gradient = jax.jit(jax.value_and_grad(log_prob))(jnp.array([0.0, -20.0]))
    assert value == pytest.approx(-23 * np.log(2))
    assert not gradient.any()
