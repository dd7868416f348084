import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import jaxpg
from jaxpg import Config, UserError, evaluate
from jaxpg.config.presets import resolve_config
from jaxpg.experiment.init_from import apply_imported_settings
from jaxpg.experiment.weight_file import load_weight_file
from tests.helpers import make_small_config
from torch_ref.published.episodic import REINFORCE
from torch_ref.published.uaas_episodes import ACModel

# Some exceed the clipping limit of normalized observations.
OBSERVATIONS = np.random.default_rng(0).normal(0, 8, (1000, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_mlp(*sizes, activation=nn.Tanh):
    layers = [x for a, b in pairwise(sizes) for x in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def save_state_dict(directory, content, name="weights.pt"):
    torch.save(content.state_dict() if isinstance(content, nn.Module) else content, directory / name)
    return directory / name


def apply_torch(network, observations=OBSERVATIONS):
    return network(torch.from_numpy(observations)).detach().numpy()


def compute_logits_and_values(policy, observations=OBSERVATIONS):
    features = policy.normalizer.normalize_observation(policy.spaces.encode(observations, np))
    distribution, value, _ = policy.model.apply(policy.params, features)
    return distribution[0], value


def import_policy(path, **settings):
    return load_weight_file(Config(init_from=path, **settings)).policy()


@pytest.fixture
def agent(tmp_path):
    agent = REINFORCE(4, 2, "cpu", 1e-3, weights_dir=tmp_path)
    with torch.no_grad():  # an untrained agent would always choose the same action
        agent.policy_net[-1].bias -= torch.from_numpy(np.median(apply_torch(agent.policy_net), 0))
    return agent.policy_net, agent.save_params("CartPole-v1", 7, 20)


@pytest.mark.parametrize("algo", ["ppo", "reinforce", "baseline", "uaas"])
@pytest.mark.parametrize("as_published", [False, True])
def test_import_reproduces_episodic_agent_logits(agent, algo, as_published):
    policy = import_policy(agent[1], algo=algo, as_published=as_published)
    np.testing.assert_allclose(compute_logits_and_values(policy)[0], apply_torch(agent[0]), atol=1e-5)


def test_imported_settings_override_preset(tmp_path):
    path = save_state_dict(tmp_path, make_mlp(6, 5, 7, 3), "agent.h5")
    preset = resolve_config(Config(env="Acrobot-v1"))
    assert preset.normalise_observations and preset.activation != "relu"
    config = resolve_config(apply_imported_settings(Config(env="Acrobot-v1", init_from=path)))
    assert (config.hidden, config.activation, config.network) == ((5, 7), "relu", "mlp")
    assert not config.normalise_observations


def test_fit_starts_from_state_dict_and_resumes_without_source_file(agent, tmp_path):
    network, path = agent
    config = make_small_config(init_from=path, hidden=None, lr=1e-30, seeds=2, steps=128, out=tmp_path / "run")
    first = jaxpg.fit(config)
    path.unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints")  # as if killed before its first checkpoint
    jaxpg.resume(tmp_path / "run")
    for policy in (first.policy(0), jaxpg.load(tmp_path / "run").policy(1)):
        np.testing.assert_allclose(compute_logits_and_values(policy)[0], apply_torch(network), atol=1e-5)
    assert not np.allclose(*(compute_logits_and_values(first.policy(run))[1] for run in (0, 1)))


def test_published_agent_continues_training_from_state_dict(agent):
    config = Config(algo="reinforce", as_published=True, init_from=agent[1], episodes=1, lr=1e-4, eval_episodes=1)
    first_layer = jaxpg.fit(config).policy().params["network"]["policy"]["layers"][0]["kernel"]
    # Adam's first step moves a weight by the learning rate at most.
    assert np.abs(first_layer.T - agent[0][0].weight.detach().numpy()).max() == pytest.approx(1e-4, rel=1e-2)


@pytest.mark.parametrize(
    ("actor", "critic"),
    [("actor", "critic"), ("ac.pi", "ac.v"), ("actor_critic.policy_net", "actor_critic.value_net")],
)
def test_import_maps_separate_actor_and_critic(tmp_path, actor, critic):
    networks = {critic: make_mlp(4, 4, 5, 1), actor: make_mlp(4, 4, 5, 2)}
    checkpoint = {name: network.state_dict() for name, network in networks.items()}
    checkpoint |= {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "epoch": 3}
    logits, values = compute_logits_and_values(import_policy(save_state_dict(tmp_path, checkpoint), activation="tanh"))
    np.testing.assert_allclose(logits, apply_torch(networks[actor]), atol=1e-5)
    np.testing.assert_allclose(values, apply_torch(networks[critic])[:, 0], atol=1e-5)


@pytest.mark.parametrize("shared_trunk", [None, False])
def test_import_maps_two_heads_on_shared_trunk(tmp_path, shared_trunk):
    layers = nn.ModuleDict({"fc": nn.Linear(4, 9, False), "value_head": nn.Linear(9, 1), "out": nn.Linear(9, 2)})
    policy = import_policy(save_state_dict(tmp_path, layers), activation="elu", shared_trunk=shared_trunk)
    assert ("critic" in policy.params["network"]) == (shared_trunk is False)
    for actual, head in zip(compute_logits_and_values(policy), ("out", "value_head"), strict=True):
        expected = apply_torch(nn.Sequential(layers["fc"], nn.ELU(), layers[head]))
        np.testing.assert_allclose(actual, expected.squeeze(), atol=1e-5)


@pytest.mark.parametrize("settings", [{"as_published": True}, {"activation": "relu"}])
def test_import_maps_uaas_actor_and_critic(tmp_path, settings):
    model = ACModel(4, 2, use_critic=True)
    policy = import_policy(save_state_dict(tmp_path, model), algo="uaas", **settings)
    for actual, head in zip(compute_logits_and_values(policy), (model.actor, model.critic), strict=True):
        np.testing.assert_allclose(actual, apply_torch(nn.Sequential(model.trunk, head)).squeeze(), atol=1e-5)


def test_import_omits_critic_of_other_sizes_with_warning(tmp_path, caplog):
    networks = nn.ModuleDict({"actor": make_mlp(4, 6, 2), "critic": make_mlp(4, 7, 1)})
    policy = import_policy(save_state_dict(tmp_path, networks), activation="tanh")
    np.testing.assert_allclose(compute_logits_and_values(policy)[0], apply_torch(networks["actor"]), atol=1e-5)
    assert "initialized randomly" in caplog.text


def test_import_preserves_units_of_continuous_actions(tmp_path):
    actor, observations = make_mlp(3, 8, 1, activation=nn.ReLU), 3 * OBSERVATIONS[:, :3]
    path = save_state_dict(tmp_path, {"actor_logstd": torch.full((1, 1), -1.0), "actor_mean": actor.state_dict()})
    policy, means = import_policy(path, env="Pendulum-v1", activation="relu"), apply_torch(actor, observations)
    assert 0.05 < (np.abs(means) > 2).mean() < 0.95
    np.testing.assert_allclose(policy.act(observations), means.clip(-2, 2), atol=1e-5)
    # Pendulum's torque has a half-width of 2.
    np.testing.assert_allclose(2 * np.exp(policy.params["log_std"]), np.exp(-1), rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (make_mlp(4, 8, 2), {"activation": None}, "Add --activation"),
        (make_mlp(4, 8, 2), {"hidden": 16}, r"needs hidden = \(8,\)"),
        (make_mlp(4, 8, 2), {"sweep": {"hidden": "8,16"}}, "Leave out --hidden"),
        (make_mlp(4, 8, 2), {"normalise_observations": True}, "Leave out --normalise-observations"),
        (make_mlp(4, 8, 2), {"network": "gru"}, "Leave out --network"),
        (make_mlp(4, 8, 2), {"as_published": True}, "needs activation = relu"),
        (make_mlp(4, 8, 8, 2), {"as_published": True, "algo": "uaas", "activation": None}, "cannot have hidden="),
        (make_mlp(6, 8, 3), {}, "input_size=6, output_size=3; .* needs input_size=4, output_size=2"),
        (make_mlp(4, 2), {}, "no actor with a hidden layer"),
        (nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)), {}, "1.weight.* is not part of a linear"),
        (nn.Sequential(nn.Linear(8, 2), nn.Linear(4, 8)), {}, "in call order"),
        ({"0.weight": torch.full((2, 2), torch.nan)}, {}, "0.weight.* is not finite"),
        ({"model": make_mlp(4, 8, 2)}, {}, "objects other than tensors"),
        ([1, 2], {}, "no actor"),
    ],
)
def test_import_rejects_incompatible_state_dict_or_settings(tmp_path, content, settings, message):
    with pytest.raises(UserError, match=message):
        import_policy(save_state_dict(tmp_path, content), **{"activation": "tanh"} | settings)


@pytest.mark.parametrize("content", [None, b"", b"\x89HDF\r\n\x1a\n" + bytes(64), b"PK\x03\x04 cut short"])
def test_import_rejects_missing_or_invalid_file(tmp_path, content):
    if content is not None:
        (tmp_path / "weights.h5").write_bytes(content)
    with pytest.raises(UserError, match=r"weights\.h5.*torch\.save"):
        jaxpg.fit(Config(init_from=tmp_path / "weights.h5"))


def test_evaluate_scores_state_dict_with_known_return(tmp_path, capsys):
    """Pushing in the direction of the pole's tilt balances it, and the negated policy fails within a few steps."""
    means = []
    for sign in (1, -1):
        tilt_weights = sign * torch.tensor([0.1, 0.5, 10, 2])
        path = save_state_dict(
            tmp_path, {"0.weight": torch.stack([-tilt_weights, tilt_weights]), "2.weight": torch.eye(2)}, "agent.h5"
        )
        assert evaluate.main([str(path), "--env", "CartPole-v1", "--max-episode-steps", "200", "--json"]) == 0
        means.append(json.loads(capsys.readouterr().out)["runs"][0]["mean"])
    assert means[0] == 200
    assert means[1] < 12
