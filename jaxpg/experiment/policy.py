"""A trained policy, with NumPy arrays in and out."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.envs.spaces import Spaces
from jaxpg.errors import UserError
from jaxpg.networks.model import Model, Observation
from jaxpg.training.acting import choose_action
from jaxpg.training.observations import check_observation_values, encode_observations, get_batch_shape
from jaxpg.training.state import PolicyState
from jaxpg.types import HiddenState, PyTree


class Policy:
    """Takes the environment's raw observations, one or a batch, and returns actions that its `step` accepts.

    Attributes:
        params: The network's parameters, as nested dicts of arrays.
        normalizer: The observation statistics that the policy applies.
    """

    def __init__(self, model: Model, spaces: Spaces, policy_state: PolicyState, seed: int = 0) -> None:
        self.model, self.params, self.normalizer = model, policy_state.params, policy_state.normalizer
        # Acting needs nothing that only the critic sees.
        self.spaces = spaces._replace(critic_only=())
        self._generator = np.random.default_rng(seed)
        # A flat list is cheaper to pass to a jitted function than a nested one.
        self._leaves, structure = jax.tree.flatten(jax.device_put(policy_state, jax.local_devices()[0]))

        @jax.jit
        def choose_actions(
            leaves: list[jax.Array], observation: Observation, hidden_state: HiddenState, seed: jax.Array | None
        ) -> tuple[jax.Array, HiddenState]:
            key = None if seed is None else jax.random.key(seed)
            return choose_action(model, jax.tree.unflatten(structure, leaves), observation, hidden_state, key)

        self._choose_actions, self._initial_hidden_state = choose_actions, self.initial_state()

    def act(self, observation: PyTree, greedy: bool = True) -> PyTree:
        """Return the action of a policy that is not recurrent.

        Args:
            observation: A raw observation, behind any number of batch axes.
            greedy: Take the mode of the action distribution; otherwise sample from it.

        Returns:
            The action, behind the same batch axes.
        """
        if self.model.recurrent:
            raise UserError(
                "This policy has a hidden state. Use `action, state = policy.step(observation, state)`, starting from"
                " `policy.initial_state()`."
            )
        return self.step(observation, None, greedy)[0]

    def initial_state(self, batch_size: int | None = None) -> HiddenState:
        """Return the hidden state at the start of an episode, for one environment or `batch_size` of them.

        It is None for a policy that is not recurrent.
        """
        if not self.model.recurrent:
            return None
        hidden_state = self.model.initial_hidden_state(jax.tree.map(jnp.asarray, self.params), batch_size or 1)
        return jax.tree.map(lambda x: np.array(x if batch_size else x[0]), hidden_state)

    def step(self, observation: PyTree, state: HiddenState, greedy: bool = True) -> tuple[PyTree, HiddenState]:
        """Return the action and the next hidden state.

        Args:
            observation: A raw observation, behind any number of batch axes.
            state: From `initial_state` or the previous step. None starts an episode.
            greedy: As for `act`.
        """
        batch_shape = get_batch_shape(self.spaces, observation)
        check_observation_values(self.spaces, observation)
        features = encode_observations(self.spaces, observation, np)
        if self.model.recurrent:
            state = jax.tree.map(
                lambda x, single: np.broadcast_to(x, batch_shape + single.shape).reshape(-1, *single.shape),
                self._initial_hidden_state if state is None else state,
                self._initial_hidden_state,
            )
        seed = None if greedy else self._generator.integers(2**32, dtype=np.uint32)
        outputs = self._choose_actions(self._leaves, features, state, seed)
        action, state = jax.tree.map(lambda x: np.array(x).reshape(batch_shape + x.shape[1:]), outputs)
        return self.spaces.actions.decode(action, np)[()], state
