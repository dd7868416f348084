"""Parity for every action distribution, network and option. Each row changes several, to limit compilations."""

import jax
import numpy as np
import pytest

from tests.parity import corrected_bridge as bridge
from tests.parity import corrected_cases as cases
from torch_ref.corrected.networks import NetworkSpec

SMALL = {"features": 3, "outputs": 5, "hidden": (4,)}
GRU = SMALL | {"kind": "gru", "hidden": (3, 4)}
CNN = SMALL | {"kind": "cnn", "shared_trunk": True}
# Name: updater, network, and the other arguments of `random_case`.
VARIANTS = {
    "masked discrete, critic-only features, value clipping": (
        "ppo",
        SMALL | {"critic_only_features": 2, "activation": "relu"},
        {"masked": True, "value_clip": 0.01},
    ),
    "masked multi-discrete, shared trunk": (
        "ppo",
        SMALL | {"actions": "multi_discrete", "choices": (2, 3), "shared_trunk": True, "activation": "elu"},
        {"masked": True},
    ),
    "gaussian, raw advantages": ("ppo", SMALL | {"actions": "continuous"}, {"standardise": False}),
    "multi-binary, cnn with features after the image": (
        "ppo",
        CNN | {"actions": "multi_binary", "image": (4, 5, 2), "features": 42},
        {},
    ),
    "gru with masks and critic-only features": ("ppo", GRU | {"critic_only_features": 2}, {"masked": True}),
    "gaussian, strided cnn, raw returns": (
        "reinforce",
        CNN | {"actions": "continuous", "image": (27, 2, 1), "features": 54},
        {"standardise": False, "steps": 5},
    ),
    "gae, masked multi-binary, critic-only features": (
        "baseline",
        SMALL | {"actions": "multi_binary", "critic_only_features": 2, "activation": "swish"},
        {"masked": True, "advantage": "gae"},
    ),
    "reverse direction, multi-discrete": (
        "uaas",
        SMALL | {"actions": "multi_discrete", "choices": (3, 2)},
        {"bootstrap_on": "small-error"},
    ),
    "shared gru with masks, past the 64-step truncation": (
        "uaas",
        GRU | {"shared_trunk": True},
        {"masked": True, "steps": 90},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_network_variant_matches_oracle(name, float64):
    algo, spec, options = VARIANTS[name]
    case = cases.make_random_case(algo, 5, NetworkSpec(**spec), **options)
    if "64-step" in name:
        assert max(batch.length.max() for batch in case.batches) > 65
    cases.assert_histories_match(cases.run_jaxpg(case)[0], cases.run_oracle(case))


@pytest.mark.parametrize(
    ("actions", "choices", "mask", "only_action"),
    [
        ("discrete", (), [0, 0, 1, 0, 0], 2),
        ("multi_discrete", (2, 3), [0, 1, 0, 0, 1], [1, 2]),
        ("multi_binary", (), [0, 0, 0, 0, 0], [0, 0, 0, 0, 0]),
    ],
)
def test_single_legal_action_has_probability_one_and_zero_gradient(actions, choices, mask, only_action):
    model = cases.make_model(NetworkSpec(**SMALL, actions=actions, choices=choices))
    # The illegal actions have much larger logits than the legal ones.
    params = bridge.make_random_params(model, np.random.default_rng(0))
    params = bridge.set_constant_head(params, "policy", 50 - 100 * np.array(mask))
    observation = cases.Observation(np.ones((1000, 3), np.float32), mask=np.tile(np.bool_(mask), (1000, 1)))

    def compute_objective(params):
        distribution = model.apply(params, observation).distribution
        action = distribution.sample(model.sample_noise(jax.random.key(0), (1000,)))
        terms = distribution.entropy(), distribution.log_prob(action)
        return sum(terms).sum(), (terms, action, distribution.mode())

    gradients, (terms, *actions_and_modes) = jax.jit(jax.grad(compute_objective, has_aux=True))(params)
    assert (np.array(actions_and_modes) == only_action).all()
    for values in jax.tree.leaves((terms, gradients)):
        np.testing.assert_array_equal(values, 0)
