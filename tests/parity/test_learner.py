"""A `Learner` that is given the oracle's batches as NumPy arrays makes the oracle's updates."""

import dataclasses

import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxpg
from tests.parity import corrected_bridge as bridge
from tests.parity.corrected_cases import MLP, assert_histories_match, make_random_case, run_oracle

UPDATE_COUNT = 20


def to_dict_observation(observation):
    mask = {} if observation.mask is None else {"action_mask": observation.mask}
    return {"features": observation.actor} | mask


def to_arguments(batch):
    if hasattr(batch, "truncated"):
        observations = map(to_dict_observation, (batch.observation, batch.next_observation))
        return next(observations), batch.action, batch.reward, batch.terminated, batch.truncated, next(observations)
    steps = (to_dict_observation(batch.observation), batch.action, batch.reward)
    ends = (batch.terminated, ~batch.terminated, to_dict_observation(batch.last_observation))
    episodes = [
        (*jax.tree.map(lambda x, n=n, length=length: x[:length, n], steps), *jax.tree.map(lambda x, n=n: x[n], ends))
        for n, length in enumerate(batch.length)
    ]
    return map(list, zip(*episodes, strict=True))


@pytest.mark.parametrize(
    ("algo", "actions"),
    [
        ("ppo", "discrete"),
        ("ppo", "continuous"),
        ("reinforce", "discrete"),
        ("baseline", "continuous"),
        ("uaas", "discrete"),
    ],
)
def test_learner_matches_the_oracle(algo, actions):
    spec, is_masked = dataclasses.replace(MLP, actions=actions), actions == "discrete"
    # One minibatch makes the shuffle irrelevant. Three episodes make the learner pad their count.
    case = make_random_case(
        algo, UPDATE_COUNT, spec, is_masked, env_count=3, **({"minibatches": 1} if algo == "ppo" else {})
    )
    config = jaxpg.Config(algo=algo, preset=False, hidden=spec.hidden, activation=spec.activation, steps=2000)
    config = config.replace(**{name: x for name, x in case.settings._asdict().items() if config.uses(name)})
    vector = spaces.Box(-np.inf, np.inf, (3,))
    observation_space = spaces.Dict(
        {"features": vector} | ({"action_mask": spaces.MultiBinary(3)} if is_masked else {})
    )
    learner = jaxpg.Learner(observation_space, spaces.Discrete(3) if is_masked else vector, config)
    case, history = case._replace(params=jax.device_get(learner.params)), []
    for index, batch in enumerate(case.batches):
        case.batches[index] = batch._replace(progress=np.float32(learner.step_count / config.steps))
        metrics = learner.update_policy(*to_arguments(batch))
        updater_metrics = {
            name: metrics[name] for name in set(metrics) - {"step", "episodes", "updates", "return", "length"}
        }
        history.append(updater_metrics | bridge.flatten_jaxpg_state(jax.device_get(learner._state.learner)))
    assert_histories_match(history, run_oracle(case))
