import gymnax
import numpy as np
import pytest
from gymnax.wrappers.compat import LegacyStepAPIWrapper

from jaxpg.envs.registry import make_environment
from tests.envs.legacy import AutoResetWalk, NoAutoResetWalk, ScaleWrapper
from tests.envs.stepping import run_steps


@pytest.mark.parametrize(
    ("source", "scale"), [(AutoResetWalk(), 1), (NoAutoResetWalk(), 1), (ScaleWrapper(AutoResetWalk()), 10)]
)
def test_five_value_step_truncates_with_the_final_observation(source, scale):
    steps = run_steps(make_environment(source, {"max_timesteps": 2}, check=False), 6, count=2)
    assert steps.time_step.truncated[:, 0].tolist() == [False, True] * 3 and not steps.time_step.terminated.any()
    assert steps.time_step.observation.actor[:, 0, 1].tolist() == [scale, 2 * scale] * 3
    assert steps.next_observation.actor[:, 0, 1].tolist() == [scale, 0] * 3
    np.testing.assert_allclose(steps.time_step.reward, steps.time_step.observation.actor[..., 0], rtol=1e-6)
    assert len(np.unique(steps.time_step.reward)) == 6  # Each episode has its own initial position.


def test_five_value_step_reports_a_termination_at_the_time_limit():
    steps = run_steps(make_environment(AutoResetWalk, {"max_timesteps": 3}), 3, action=1)
    assert steps.time_step.terminated[:, 0].tolist() == [False, False, True]


def test_gymnax_legacy_wrapper_is_removed():
    env, _ = gymnax.make("CartPole-v1")
    assert make_environment(LegacyStepAPIWrapper(env), check=False).env is env
