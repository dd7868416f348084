import jax
import numpy as np
import pytest
import torch

import jaxpg
from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from tests.envs.stepping import run_steps
from tests.helpers import make_small_config
from tests.parity import corrected_cases as cases
from tests.suites.commands import run_commands
from torch_ref.corrected.networks import NetworkSpec

# The smallest frames that the Nature CNN takes.
SMALL_FRAMES = {"img_height": 36, "img_width": 36, "stack_num": 1, "num_envs": 2}


def test_atari_observations_are_bytes_that_the_model_decodes():
    def collect_features(allows_bytes):
        env = make_environment("atari:Pong", {"num_envs": 1}, allows_bytes=allows_bytes)
        features = run_steps(env, 2).next_observation.actor[:, 0]
        env.close()
        return features

    floats, integers = collect_features(False), collect_features(True)
    assert (integers.dtype, integers.shape) == (np.uint8, (2, 4 * 84 * 84))
    model = cases.make_model(NetworkSpec(4 * 84 * 84, 6, hidden=(2,)))
    compute_values = jax.jit(lambda x: model.apply(model.init(jax.random.key(0)), cases.Observation(x)).value)
    np.testing.assert_allclose(compute_values(integers), compute_values(floats), atol=1e-6)


def test_nature_cnn_matches_oracle(float64):
    spec = NetworkSpec(36 * 44, 3, kind="nature", hidden=(4,), activation="relu", shared_trunk=True, image=(36, 44, 1))
    case = cases.make_random_case("ppo", 5, spec)
    cases.assert_histories_match(cases.run_jaxpg(case)[0], cases.run_oracle(case))


def test_atari_run_resumes_evaluates_and_exports(tmp_path):
    settings = {"env": "atari:Pong", "env_param": SMALL_FRAMES, "max_episode_steps": 24, "num_envs": 2}
    jaxpg.fit(make_small_config(**settings, steps=64, out=tmp_path / "run"))
    result = jaxpg.resume(tmp_path / "run", steps=128)
    assert result.runs[0]["steps"] == 128
    frames = np.random.default_rng(0).integers(256, size=(32, 1, 36, 36), dtype=np.uint8)
    np.testing.assert_array_equal(run_commands(tmp_path / "run")(torch.tensor(frames)), result.policy().act(frames))


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [("Pongg", {}, "Did you mean 'Pong'"), ("ms_pacman", {"episodic_life": True}, "episodic_life")],
)
def test_make_environment_names_the_invalid_input(name, params, message):
    with pytest.raises(UserError, match=message):
        make_environment(f"atari:{name}", params)
