"""RecNN's defects, each shown as published. `docs/defects.md` explains the ids."""

from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from jaxpg.networks.published import RecNNModel
from jaxpg.updaters.published.maths import compute_clamped_log
from jaxpg.updaters.published.recnn import RecNNSettings, Transitions, compute_behaviour_loss, published_recnn
from jaxpg.updaters.published.recnn_policy import Call, Window, compute_call_loss, compute_corrections
from torch_ref.published.recnn import ChooseREINFORCE, default_params, reinforce_update
from torch_ref.published.recnn_networks import Beta, Critic, DiscreteActor, make_nets, make_optimizers

PI, BETA = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.3, 0.5])
STATE = np.float32([[1, 0], [0, 1], [1, 1], [-1, 2]])
BATCH = Transitions(STATE, np.array([0, 1, 2, 0]), np.full(4, 1, np.float32), STATE[::-1].copy(), np.zeros(4))


class TorchRun:
    def __init__(self, dropout=0.0, **params):
        torch.manual_seed(0)
        self.nets = make_nets(DiscreteActor(2, 3, [8]), Critic(2, 3, [32], dropout=dropout), Beta(2, 3))
        self.optimizers = make_optimizers(self.nets, lr=0.01)
        self.params = default_params(ChooseREINFORCE.reinforce_with_TopK_correction) | params
        self.debug = {}

    def run_update(self, step, batch=BATCH, learn=True, writer=None):
        batch = batch._asdict() | {"action": np.eye(3)[batch.action]}
        return reinforce_update(batch, self.params, self.nets, self.optimizers, "cpu", self.debug, writer, learn, step)

    def get_flat_params(self, *names):
        return torch.cat([x.detach().flatten() for name in names or self.nets for x in self.nets[name].parameters()])


def compute_logit_gradients(estimator, pi):
    """Returns in row a the logits' ascent direction when a is sampled, for both π and β, with R = 1 and K = 3."""

    def compute_ascent_direction(action):
        call = Call(None, action[None], jnp.log(BETA)[action][None], None)
        return -jax.grad(lambda logits: compute_call_loss(estimator, logits[None], call, 3.0))(jnp.log(pi))

    return np.asarray(jax.jit(jax.vmap(compute_ascent_direction))(jnp.arange(3)))


def compute_window_returns(pseudo_rewards):
    calls = Call(None, None, None, np.asarray(pseudo_rewards, float))
    return np.asarray(jax.jit(Window.compute_returns)(Window(calls, len(pseudo_rewards))))


def test_k1_basic_estimator_has_zero_expected_gradient(float64):
    gradients = compute_logit_gradients("basic", PI)
    assert np.abs(gradients).min() > 0.05
    np.testing.assert_allclose(PI @ gradients, 0, atol=1e-15)


def test_k1_policy_loss_ignores_logged_actions_and_rewards():
    terms = []
    for batch in (BATCH, BATCH._replace(action=np.array([2, 2, 1, 1]), reward=-BATCH.reward)):
        run = TorchRun()
        run.run_update(0, batch)
        terms.append([run.debug[name] for name in ("pi_log_prob", "correction", "pseudo_reward")])
    torch.testing.assert_close(*terms, atol=0, rtol=0)


def test_k2_ratio_of_independent_samples_does_not_average_one():
    ratios = compute_corrections("off-policy", *np.meshgrid(np.log(PI), np.log(BETA), indexing="ij"), 1)["ratio"]
    assert PI @ ratios @ BETA == pytest.approx(3 * PI @ PI) == pytest.approx(1.38)


@pytest.mark.parametrize("estimator", ["off-policy", "top-k"])
def test_k3_differentiated_weights_reverse_gradient_of_rare_item(float64, estimator):
    pi = np.array([0.01, 0.3, 0.69])
    weight, factor = pi / BETA, 1 + np.log(pi)
    if estimator == "top-k":
        weight, factor = weight * 3 * (1 - pi) ** 2, 1 + np.log(pi) * (1 - 2 * pi / (1 - pi))
    intended = weight[:, None] * (np.eye(3) - pi)
    np.testing.assert_allclose(compute_logit_gradients(estimator, pi), factor[:, None] * intended, atol=1e-12)
    assert factor[0] < -3


@pytest.mark.parametrize("pseudo_reward", [1, 5])
def test_k4_return_depends_on_window_index(pseudo_reward):
    returns = compute_window_returns([pseudo_reward] * 10)
    assert (np.diff(returns) < 0).all()
    np.testing.assert_allclose(returns[[0, -1]], [1.466, -1.506], atol=1e-3)


def test_k5_policy_discount_ignores_gamma():
    run, rewards = TorchRun(gamma=0.1, policy_step=3), []
    for step in range(4):
        run.run_update(step)
        rewards.append(run.debug["pseudo_reward"].item())
    returns = np.array([np.dot(rewards[k:], 0.99 ** np.arange(4 - k)) for k in range(4)])
    expected = (returns - returns.mean()) / (returns.std(ddof=1) + 1e-4)
    np.testing.assert_allclose(
        [run.params["reinforce"].returns, compute_window_returns(rewards)], [expected] * 2, atol=1e-5
    )


def test_k6_first_window_has_one_extra_call():
    run = TorchRun()
    assert [len(run.params["reinforce"].returns) for step in range(31) if run.run_update(step)] == [11, 10, 10]


def test_k6_window_of_one_call_gives_nan():
    run, model = TorchRun(policy_step=1), RecNNModel(2, 3, (), (4,))
    updater = published_recnn(model, RecNNSettings(policy_step=1, estimator="basic", ranger=False), 4)

    def call(state, key):
        return updater.update(state, BATCH, updater.draw(key, BATCH))

    def compute_policy_losses(key):
        return jax.lax.scan(call, updater.init(model.init(key)), jax.random.split(key, 3))[1]["policy_loss"]

    assert np.isnan(jax.jit(compute_policy_losses)(jax.random.key(0))).tolist() == [False, False, True]
    assert [np.isnan(metrics["policy"]) for metrics in map(run.run_update, range(3)) if metrics] == [False, True]


@pytest.mark.parametrize(("dropout", "distinct_count"), [(0.5, 5), (0.0, 1)])
def test_k7_dropout_randomizes_pseudo_reward(dropout, distinct_count):
    run, rewards = TorchRun(dropout), set()
    for _ in range(5):
        run.run_update(0, learn=False)
        rewards.add(run.debug["pseudo_reward"].item())
    assert len(rewards) == distinct_count


def test_k8_double_softmax_distorts_logged_frequencies(float64):
    actions = np.repeat([0, 1, 2], [5, 3, 2])
    loss = jax.jit(jax.value_and_grad(lambda logits: compute_behaviour_loss(jnp.tile(logits, (10, 1)), actions)[0]))
    fitted = jax.nn.softmax(minimize(loss, np.zeros(3), jac=True, tol=1e-10).x)
    np.testing.assert_allclose(fitted, [0.764, 0.235, 0.001], atol=3e-3)


def test_k9_ratio_is_bounded_only_by_clamp():
    certain, impossible = compute_clamped_log(jnp.array([1.0, 0.0]))
    assert compute_corrections("off-policy", certain, impossible, 1)["ratio"] == pytest.approx(2**23, rel=1e-5)


def test_k10_target_networks_update_only_with_policy():
    run, targets = TorchRun(policy_step=3, soft_tau=0.25), ("target_policy_net", "target_value_net")
    initial_params = run.get_flat_params(*targets)
    for step in range(3):
        run.run_update(step)
        assert torch.equal(run.get_flat_params(*targets), initial_params)
    run.run_update(3)
    torch.testing.assert_close(
        run.get_flat_params(*targets), 0.75 * initial_params + 0.25 * run.get_flat_params("policy_net", "value_net")
    )


def test_k10_critic_target_is_clamped():
    run = TorchRun()
    values = run.nets["value_net"](torch.tensor(STATE), torch.eye(3)[BATCH.action])
    run.run_update(0, BATCH._replace(reward=np.full(4, 100.0)))
    torch.testing.assert_close(run.debug["value_loss"], (values - 10).square().mean().detach())


def test_k11_fixed_update_runs_on_cpu_and_obeys_learn():
    run, writer = TorchRun(policy_step=1), Mock()
    initial_params = run.get_flat_params()
    assert [run.run_update(step, learn=False) for step in range(3)] == [None] * 3
    assert torch.equal(run.get_flat_params(), initial_params)
    assert not run.nets["policy_net"].rewards
    run.run_update(0)
    metrics = run.run_update(1, writer=writer)
    assert not torch.equal(run.get_flat_params(), initial_params)
    scalars = [call.args for call in writer.add_scalar.call_args_list]
    assert scalars == [("loss/value", metrics["value"], 1), ("loss/policy", metrics["policy"], 1)]
    histograms = {call.args[0] for call in writer.add_histogram.call_args_list}
    assert histograms >= {"correction", "lambda_k", "pi_log_prob", "beta_log_prob", "pi_max"}
