import io
from functools import partial

import jax
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

from jaxpg.envs.spaces import Spaces
from jaxpg.errors import UserError
from jaxpg.experiment.policy import Policy
from jaxpg.interop.exporting import export_policy
from jaxpg.networks.actor_critic import ActorCritic, Architecture
from jaxpg.networks.model import Model
from jaxpg.networks.published import EpisodicNetwork, PPONetwork, UAASNetwork
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import PolicyState

BATCH_SIZE = 1000
VECTOR = Box(-50, 50, (5,))
HALF_BOUNDED = Box(np.float32([[-2, 0], [-np.inf, 1]]), np.float32([[2, 10], [np.inf, np.inf]]))
MASKED = Dict(action_mask=MultiBinary(4), cell=Discrete(5, start=2), secret=VECTOR, view=VECTOR)
NESTED = Dict(action_mask=MultiBinary(5), a=Tuple([MultiDiscrete([3, 2], start=[-1, 4]), Dict(z=VECTOR, b=VECTOR)]))
IMAGE_AND_SCALAR = Dict(image=Box(0, 255, (14, 17, 3), np.uint8), fuel=Box(0, 1, ()))

# The network, the observation space, the action space, and whether observations are normalized.
CASES = {
    "mlp, bounds": (Architecture("mlp", (16, 8), "tanh"), VECTOR, HALF_BOUNDED, True),
    "shared mlp, nested": (Architecture("mlp", (16,), "elu", True), NESTED, MultiDiscrete([2, 3], start=[1, -1]), True),
    "mlp, integer actions": (Architecture("mlp", (16,), "swish"), Discrete(40), Box(-5, 5, (2,), np.int32), False),
    "cnn, uint8": (Architecture("cnn", (8,), "relu"), IMAGE_AND_SCALAR, MultiBinary(6), True),
    "cnn, channels first": (Architecture("cnn", (8,), "relu", True), Box(-1, 1, (9, 20, 26)), Discrete(4), False),
    "cnn, stacked frames": (
        Architecture("cnn", (8,), "relu"),
        Box(0, 255, (4, 12, 14, 3), np.uint8),
        Discrete(4),
        False,
    ),
    "gru, mask": (Architecture("gru", (8, 6), "tanh"), MASKED, Discrete(4, start=-1), True),
    "published episodic": (EpisodicNetwork, VECTOR, Discrete(3), False),
    "published uaas": (UAASNetwork, VECTOR, Discrete(3), False),
    "published ppo": (partial(PPONetwork, hidden=(16, 8)), VECTOR, Discrete(3), False),
}


def sample_observations(space, seed):
    batch = batch_space(space, BATCH_SIZE)
    batch.seed(seed)
    observation = batch.sample()
    if isinstance(observation, dict):
        observation.pop("secret", None)
        if "action_mask" in observation:
            observation["action_mask"] = observation["action_mask"] != 0
            observation["action_mask"][:, 1:3] |= ~observation["action_mask"][:, [0, 3]]
    return observation


def make_random_policy(make_network, observation_space, action_space, normalize):
    """Biases and statistics are far from their initial values, so omitting one changes the actions."""
    spaces = Spaces.of(observation_space, action_space, ["secret"] if observation_space is MASKED else [])
    model, generator = Model.of(make_network, spaces.sizes, spaces.head()), np.random.default_rng(0)

    def sample_leaf(leaf):
        std = 2 / np.sqrt(np.prod(leaf.shape[:-1])) if leaf.ndim > 1 else 0.2
        return generator.normal(0, std, leaf.shape).astype(np.float32)

    params, normalizer = jax.tree.map(sample_leaf, jax.eval_shape(model.init, jax.random.key(0))), NormalizerState()
    if normalize:
        features = spaces._replace(critic_only=()).encode(sample_observations(observation_space, 99), np).actor
        moments = NormalizerState.create(spaces.sizes, True, False).actor
        # The first feature's variance is too small, so its normalized values are clipped.
        variance = features.var(0) * np.where(np.arange(features.shape[1]), 1, 1e-3).astype(np.float32)
        moments = moments._replace(
            mean=moments.mean._replace(value=features.mean(0)), variance=moments.variance._replace(value=variance)
        )
        normalizer = NormalizerState(moments)
    return Policy(model, spaces, PolicyState(params, normalizer))


def export_bytes(policy, file_format):
    network = policy.model.module(policy.params)
    return export_policy(network, policy.spaces, policy.normalizer, file_format).content


def load_torch(content):
    module = torch.export.load(io.BytesIO(content)).module()

    def run_policy(*arguments):
        # Not jax.tree.map, which would sort the keys of dicts: their order must not matter.
        results = module(*torch.utils._pytree.tree_map(torch.from_numpy, arguments))
        return [x.numpy() for x in (results if isinstance(results, tuple) else [results])]

    return run_policy


def load_onnx(content):
    session = onnxruntime.InferenceSession(content)
    assert {x.shape[0] for x in (*session.get_inputs(), *session.get_outputs())} == {"batch"}

    def run_policy(observation, *state):
        inputs = jax.tree.leaves_with_path({"observation": observation, "state": state[0] if state else None})
        return session.run(None, {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in inputs})

    return run_policy


@pytest.mark.parametrize("case", CASES)
def test_export_policy_reproduces_actions(case):
    policy, space = make_random_policy(*CASES[case]), CASES[case][1]
    steps, hidden_state = [], policy.initial_state(BATCH_SIZE)
    for seed in range(3 if policy.model.recurrent else 1):
        observation = sample_observations(space, seed)
        action, hidden_state = policy.step(observation, hidden_state)
        steps.append((observation, action, hidden_state))
    assert len(np.unique(action, axis=0)) > 1

    for file_format, load_file in (("torch", load_torch), ("onnx", load_onnx)):
        run_policy = load_file(export_bytes(policy, file_format))
        state = [np.zeros((BATCH_SIZE, 6), np.float32)] * policy.model.recurrent
        single_action = run_policy(*jax.tree.map(lambda x: x[:1], (steps[0][0], *state)))[0]
        np.testing.assert_allclose(single_action, steps[0][1][:1], atol=1e-4)
        for observation, action, hidden_state in steps:
            exported_action, *state = run_policy(observation, *state)
            assert (exported_action.shape, exported_action.dtype.kind == "f") == (
                action.shape,
                action.dtype.kind == "f",
            )
            np.testing.assert_allclose(exported_action, action, atol=1e-4)
            if state:
                np.testing.assert_allclose(state[0], hidden_state[0], atol=1e-5)


def test_torch_export_accepts_any_input_dtype():
    policy = make_random_policy(*CASES["published ppo"])
    run_policy = load_torch(export_bytes(policy, "torch"))
    observation = sample_observations(VECTOR, 0).round()
    for dtype in (np.float64, np.int32):
        np.testing.assert_array_equal(run_policy(observation.astype(dtype))[0], policy.act(observation))


def test_exported_actions_stay_within_float64_bounds():
    action_space = Box(-0.1, 0.1, (2,), np.float64)  # float32(0.1) exceeds 0.1
    policy = make_random_policy(Architecture("mlp", (16,), "relu"), VECTOR, action_space, False)
    (actions,) = load_torch(export_bytes(policy, "torch"))(sample_observations(VECTOR, 0))
    assert -0.1 <= actions.min().item() < -0.0999999 and 0.0999999 < actions.max().item() <= 0.1


def test_export_policy_rejects_subclass_of_built_in_network():
    class Negated(ActorCritic):
        def __call__(self, observation, critic_observation):
            return super().__call__(-observation, critic_observation)

    policy = make_random_policy(lambda sizes, rngs: Negated(sizes, Architecture(), rngs), VECTOR, Discrete(2), False)
    with pytest.raises(UserError, match="Negated is your own"):
        export_bytes(policy, "torch")
