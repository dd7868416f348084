"""What training needs of the published updaters beyond the recordings: draws, defaults, and 64-bit types off."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.stats import chisquare

from jaxpg.errors import UserError
from jaxpg.networks.actor_critic import Architecture
from jaxpg.networks.model import Head, Model, Sizes
from jaxpg.networks.published import EpisodicNetwork, PPONetwork, RecNNModel, UAASNetwork, make_uniform_linear
from jaxpg.updaters.published.episodic import PublishedEpisodicSettings, published_episodic
from jaxpg.updaters.published.ppo import PublishedPPOSettings, published_ppo, shuffle_steps
from jaxpg.updaters.published.recnn import RecNNSettings, Transitions, published_recnn, sample_items
from jaxpg.updaters.published.uaas import PublishedUAASSettings, published_uaas
from tests.parity.replay_jaxpg import make_padded_episode
from torch_ref.published import ppo, recnn_networks
from torch_ref.published.episodic import REINFORCE
from torch_ref.published.uaas_episodes import ACModel

KEY, SIZES = jax.random.key(0), Sizes(4, 4, 2)
EPISODE = {"obs": np.zeros((3, 4)), "action": np.zeros(3, int), "reward": np.ones(3)}
ON_POLICY = {
    "episodic": (published_episodic, EpisodicNetwork, PublishedEpisodicSettings()),
    "uaas": (published_uaas, UAASNetwork, PublishedUAASSettings()),
    "ppo": (published_ppo, PPONetwork, PublishedPPOSettings()),
}
TORCH_NETWORKS = {
    "episodic": lambda: [REINFORCE(4, 2, "cpu", 0.1).policy_net],
    "uaas": lambda: [ACModel(4, 2)],
    "ppo": lambda: [ppo.ActorModel(4, 2), ppo.CriticModel(4)],
    "recnn": lambda: [net(6, 5) for net in (recnn_networks.DiscreteActor, recnn_networks.Critic, recnn_networks.Beta)],
}


def make_default_updater(family):
    if family == "recnn":
        model, state = RecNNModel(6, 5), np.zeros((8, 6))
        batch = Transitions(state, np.zeros(8, int), np.zeros(8), state, np.zeros(8, bool))
        return model, published_recnn(model, RecNNSettings(), 8), batch
    factory, network, settings = ON_POLICY[family]
    model = Model.of(network, SIZES)
    return model, factory(model, settings), make_padded_episode(EPISODE, 500)


@pytest.mark.parametrize("family", TORCH_NETWORKS)
def test_default_updater_has_oracle_sizes_and_lowers_for_accelerators(family):
    model, updater, batch = make_default_updater(family)
    state = jax.eval_shape(lambda: updater.init(model.init(KEY)))
    torch_shapes = [x.shape[::-1] for network in TORCH_NETWORKS[family]() for x in network.parameters()]
    assert sorted(x.shape for x in jax.tree.leaves(state.params)) == sorted(map(tuple, torch_shapes))

    traced = jax.jit(lambda state, batch, key: updater.update(state, batch, updater.draw(key, batch)))
    lowered = traced.trace(state, batch, KEY).lower(lowering_platforms=("cuda", "tpu"))
    next_state, metrics = lowered.out_info
    assert "f64" not in lowered.as_text()
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(next_state)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(state)
    ]
    assert {x.shape for x in metrics.values()} == {()}


@pytest.mark.parametrize(("bound", "limit"), [(None, 0.1), (0.54, 0.54)])
def test_make_uniform_linear_matches_pytorch_initialization(bound, limit):
    layer = make_uniform_linear(100, 1000, nnx.Rngs(0), bound)
    for weights in (layer.kernel[...], layer.bias[...]):
        np.testing.assert_allclose(np.quantile(weights, [0, 0.25, 1]), [-limit, -limit / 2, limit], atol=limit / 10)


def test_shuffle_steps_is_uniform_and_independent_of_padding():
    shuffle, keys = jax.jit(jax.vmap(shuffle_steps, (0, None))), jax.random.split(KEY, 6000)
    short, long = (np.asarray(shuffle(keys, make_padded_episode(EPISODE, steps)).order)[:, :3] for steps in (3, 9))
    np.testing.assert_array_equal(short, long)
    orders, counts = np.unique(long, axis=0, return_counts=True)
    assert np.sort(orders).tolist() == [[0, 1, 2]] * 6
    assert chisquare(counts).pvalue > 1e-4


def test_sample_items_follows_probabilities():
    noise = np.arange(1000) / 1000 + 1e-4
    items = jax.jit(sample_items)(np.tile([0, 0.6, 0, 0.3, 0.1, 0], (1000, 1)), noise)
    assert np.bincount(items, minlength=6).tolist() == [0, 600, 0, 300, 100, 0]


def test_recnn_draw_returns_independent_dropout_masks():
    _, updater, batch = make_default_updater("recnn")
    draws = jax.jit(updater.draw)(KEY, batch)
    masks = np.reshape([*draws.reward_kept, *draws.critic_kept], (4, -1)).astype(float)
    np.testing.assert_allclose(masks @ masks.T / masks.shape[1], 0.25 + 0.25 * np.eye(4), atol=0.02)
    assert (draws.policy != draws.behaviour).all()


def test_published_updaters_reject_unsupported_input():
    model, updater, batch = make_default_updater("episodic")
    with pytest.raises(UserError, match="one episode at a time"):
        updater.update(None, batch._replace(length=np.array([3, 3])), None)
    with pytest.raises(UserError, match="recurrent"):
        published_episodic(Model.of(Architecture("gru"), SIZES), PublishedEpisodicSettings())
    with pytest.raises(UserError, match="discrete actions"):
        published_ppo(Model.of(PPONetwork, SIZES, Head("continuous")), PublishedPPOSettings())
    with pytest.raises(UserError, match="'switching'"):
        published_uaas(model, PublishedUAASSettings(variant="switch"))
    with pytest.raises(UserError, match="'top-k'"):
        published_recnn(RecNNModel(), RecNNSettings(estimator="topk"), 8)
