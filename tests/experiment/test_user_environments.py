"""`fit`, `resume` and `load` with the environments that users bring."""

import sys

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper

import jaxpg
from jaxpg.experiment import group_trainer
from tests.helpers import get_weights, make_small_config
from tests.support import get_checkpoint_bytes, read_files


class Corridor(gymnasium.Env):
    """Terminates after `length` steps and then pays 100. It counts its instances, and fails at `failure_step`."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    open_count = max_open_count = total_step_count = failure_step = 0
    failure = None

    def __init__(self, length=5):
        self.length = length
        Corridor.open_count += 1
        Corridor.max_open_count = max(Corridor.max_open_count, Corridor.open_count)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        Corridor.total_step_count += 1
        observation, terminated = np.float32([self.step_count / self.length]), self.step_count == self.length
        if Corridor.total_step_count == Corridor.failure_step:
            if Corridor.failure:
                raise Corridor.failure
            observation[0] = np.nan
        return observation, 100.0 * terminated, terminated, False, {}

    def close(self):
        Corridor.open_count -= 1


@pytest.fixture(autouse=True)
def reset_corridor():
    Corridor.open_count = Corridor.max_open_count = Corridor.total_step_count = Corridor.failure_step = 0
    Corridor.failure = None


def test_fit_keeps_open_only_the_simulators_of_the_run_in_progress(tmp_path):
    result = jaxpg.fit(make_small_config(env=Corridor, seeds=3, steps=256, eval_episodes=30, out=tmp_path))
    assert [run["best_eval_return"] for run in result.runs] == [100] * 3
    assert jaxpg.load(tmp_path, env=Corridor).evaluate(9).tolist() == [[100] * 9] * 3
    assert (Corridor.max_open_count, Corridor.open_count) == (8, 0)
    assert not np.allclose(get_weights(result, 1), get_weights(result, 2))


@pytest.mark.parametrize("failure", [RuntimeError("the simulator lost its state"), None])
def test_fit_saves_the_last_good_state_when_the_environment_fails(failure, tmp_path):
    Corridor.failure_step, Corridor.failure = 1000, failure
    with pytest.raises(RuntimeError if failure else jaxpg.UserError) as caught:
        jaxpg.fit(make_small_config(env=Corridor, steps=2048, eval_every=0, out=tmp_path))
    assert caught.value is failure if failure else "nan" in str(caught.value) and "observation" in str(caught.value)
    assert Corridor.open_count == 0
    (run,) = jaxpg.load(tmp_path).runs
    assert run["status"] == "unfinished" and 512 <= run["steps"] < 1000
    result = jaxpg.resume(tmp_path, env=Corridor)
    assert (result.runs[0]["status"], result.metrics["step"].tolist()) == ("ok", list(range(256, 2049, 256)))


def test_fit_grows_the_episode_buffer_for_long_episodes(monkeypatch):
    config = make_small_config(algo="reinforce", env=Corridor, env_param={"length": 12_000}, num_envs=1)
    monkeypatch.setattr(group_trainer, "BUFFER_GROWTH", 16)  # one compilation fewer
    result = jaxpg.fit(config.replace(eval_episodes=1, eval_every=0))
    assert (result.metrics["return"].tolist(), result.metrics["length"].tolist()) == ([100], [12_000])
    assert (result.runs[0]["eval_return"], result.runs[0]["cut_episodes"]) == (100, 0)


def test_fit_reports_that_an_endless_episode_was_cut(caplog):
    config = make_small_config(env=Corridor, env_param={"length": 10**9}, steps=64, eval_episodes=1, eval_every=0)
    assert jaxpg.fit(config).runs[0]["cut_episodes"] == 2
    assert "had not ended after 100,000 steps" in caplog.text


def test_resume_rejects_another_environment_object(tmp_path):
    def make_factory(gravity):
        return lambda: gymnasium.make("Pendulum-v1", g=gravity)

    def make_pendulum():
        return gymnasium.make("Pendulum-v1")

    jaxpg.fit(make_small_config(env=make_factory(10), steps=64, eval_every=0, eval_episodes=1, out=tmp_path))
    files = read_files(tmp_path)
    for env, message in ((make_factory(30), "other observations or rewards"), (make_pendulum, "cannot change env")):
        with pytest.raises(jaxpg.UserError, match=message):
            jaxpg.resume(tmp_path, env=env, steps=128)
    assert read_files(tmp_path) == files
    assert jaxpg.resume(tmp_path, env=make_factory(10), steps=128).runs[0]["steps"] == 128
    with pytest.raises(jaxpg.UserError, match="does not fit this environment"):
        jaxpg.load(tmp_path, env="CartPole-v1").evaluate(2)
    assert jaxpg.load(tmp_path, env="Pendulum-v1").evaluate(2).max() < 0


@struct.dataclass
class NestedState(environment.EnvState):
    extras: dict


class KeyInState(environment.Environment):
    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=10)

    def reset_env(self, key, params):
        extras = {"key": key, "a/b": jnp.zeros(0), "a": {"b": jnp.ones(2, jnp.bfloat16)}}
        return jnp.zeros(2), NestedState(time=0, extras=extras)

    def step_env(self, key, state, action, params):
        next_key, noise_key = jax.random.split(state.extras["key"])
        state = state.replace(time=state.time + 1, extras=state.extras | {"key": next_key})
        return jax.random.normal(noise_key, (2,)), state, action * 1.0, False, {}

    def observation_space(self, params):
        return spaces.Box(-9, 9, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)


def test_resume_restores_any_pytree_in_the_environments_state(tmp_path):
    config = make_small_config(env=KeyInState, lr_end=1, eval_every=0)
    jaxpg.fit(config.replace(steps=256, out=tmp_path))
    resumed = jaxpg.resume(tmp_path, env=KeyInState, steps=1024)
    assert get_checkpoint_bytes(resumed) == get_checkpoint_bytes(jaxpg.fit(config))


def test_resume_continues_a_run_that_a_compiled_environment_stopped(tmp_path):
    def make_factory(penalty):
        class LateFailure(KeyInState):
            default_params = environment.EnvParams(max_steps_in_episode=500)

            def step_env(self, key, state, action, params):
                observation, state, reward, *results = super().step_env(key, state, action, params)
                return observation, state, reward + jnp.where(state.time == 100, penalty, 0), *results

        return LateFailure

    (run,) = jaxpg.fit(make_small_config(env=make_factory(jnp.nan), out=tmp_path)).runs
    assert (run["status"], run["steps"]) == ("diverged", 384) and "a reward of NaN" in run["cause"]
    result = jaxpg.resume(tmp_path, env=make_factory(-1.0))
    assert (result.runs[0]["status"], result.metrics["step"].tolist()) == ("ok", [256, 384, 512, 768, 1024])


class CountSteps(GymnaxWrapper):
    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, (state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        observation, inner_state, *results = self._env.step(key, state[0], action, params)
        return observation, (inner_state, state[1] + 1), *results


def test_episodic_training_keeps_a_wrappers_state_between_batches():
    agent = jaxpg.make_agent(make_small_config(algo="reinforce", env=CountSteps(gymnax.make("CartPole-v1")[0])))
    train_step, state = jax.jit(agent.train_step), jax.jit(agent.init_state)(jax.random.key(0))
    for _ in range(3):
        state, metrics = train_step(state)
    counters = [leaf for leaf in jax.tree.leaves(state.collector.env_carry.state) if leaf.dtype == jnp.int32]
    assert metrics["episodes"] == 12 and max(int(leaf.sum()) for leaf in counters) == metrics["step"]


def test_stored_code_is_imported_only_with_consent(tmp_path, monkeypatch):
    (tmp_path / "received_env.py").write_text("import gymnax\ndef make_env(): return gymnax.make('CartPole-v1')\n")
    monkeypatch.chdir(tmp_path)
    jaxpg.fit(make_small_config(env="received_env:make_env", steps=256, out="run"))
    del sys.modules["received_env"]
    with pytest.raises(jaxpg.UserError, match="--trust-code"):
        jaxpg.resume("run")
    # The checkpoint names the module even when config.toml does not.
    config_path = tmp_path / "run" / "config.toml"
    config_path.write_text(config_path.read_text().replace("received_env:make_env", "CartPole-v1"))
    result = jaxpg.load("run")
    assert result.policy().act(np.zeros(4)) in (0, 1)
    for use_env in (result.evaluate, lambda: result.record_gif("episode.gif")):
        with pytest.raises(jaxpg.UserError, match="--trust-code"):
            use_env()
    assert "received_env" not in sys.modules
    trusted, repeated_reference = jaxpg.load("run", trust_code=True), jaxpg.load("run", env="received_env:make_env")
    np.testing.assert_array_equal(trusted.evaluate(4), repeated_reference.evaluate(4))
    del sys.modules["received_env"]
