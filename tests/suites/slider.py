"""A small Playground environment that needs no downloaded assets."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

XML = """
<mujoco><worldbody><light pos="0 0 3"/>
  <body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1" contype="0" conaffinity="0"/></body>
</worldbody><actuator><motor joint="x"/></actuator></mujoco>
"""


class Slider(MjxEnv):
    """A mass that terminates outside [-1, 1]. Only `privileged_state` holds the mass."""

    xml_path, action_size = "", 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self):
        super().__init__(config_dict.create(ctrl_dt=0.3, sim_dt=0.3, episode_length=6))
        self._mj_model = mujoco.MjModel.from_xml_string(XML)
        self._mjx_model = mjx.put_model(self._mj_model, impl="jax")

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="jax")
        return self.make_state(data.replace(qpos=jax.random.uniform(rng, (1,), minval=-0.9, maxval=0.9)))

    def step(self, state, action):
        # Euler integration by hand, because `mjx.step` takes seconds to compile.
        velocity = state.data.qvel + self.dt * action / self.mjx_model.body_mass[1]
        return self.make_state(state.data.replace(qpos=state.data.qpos + self.dt * velocity, qvel=velocity))

    def make_state(self, data):
        observation = {"state": jnp.append(data.qpos, data.qvel), "privileged_state": self.mjx_model.body_mass[1:]}
        distance = jnp.sqrt(data.qpos @ data.qpos)
        return State(data, observation, 1 - distance, (distance > 1).astype(float), {}, {})


def randomize_mass(model, rng):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=1, maxval=2))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), in_axes


def make_randomized_slider():
    return Slider(), randomize_mass
