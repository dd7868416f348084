"""Running normalization of observations and rewards."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxpg.maths.statistics import NORMALIZED_LIMIT, RunningMoments
from jaxpg.networks.model import Observation, Sizes


class NormalizerState(NamedTuple):
    """Running moments of each normalized quantity; None for one that is not normalized.

    A batch's observations are normalized with the statistics from before that batch, so the updater sees exactly
    the inputs that the policy acted on.
    """

    actor: RunningMoments | None = None
    critic_only: RunningMoments | None = None
    returns: RunningMoments | None = None

    @classmethod
    def create(cls, sizes: Sizes, normalize_observations: bool, normalize_rewards: bool) -> Self:
        """Return the state before any sample."""
        critic_only_size = sizes.critic_observation - sizes.observation
        return cls(
            RunningMoments.create((sizes.observation,)) if normalize_observations else None,
            RunningMoments.create((critic_only_size,)) if normalize_observations and critic_only_size else None,
            RunningMoments.create() if normalize_rewards else None,
        )

    def normalize_observation(self, observation: Observation) -> Observation:
        """Standardize and clip each feature. The action mask is unchanged."""
        if self.actor:
            observation = observation._replace(actor=self.actor.normalize(observation.actor))
        if self.critic_only and observation.critic_only is not None:
            observation = observation._replace(critic_only=self.critic_only.normalize(observation.critic_only))
        return observation

    def scale_reward(self, reward: Array) -> Array:
        """Divide by the discounted return's standard deviation, or by a tenth of its mean if that is larger."""
        if not self.returns:
            return reward
        return reward / jnp.maximum(self.returns.std, jnp.abs(self.returns.mean.value) / NORMALIZED_LIMIT)

    def update_statistics(self, observation: Observation, returns: Array, mask: Array | None = None) -> Self:
        """Merge in a batch.

        Args:
            observation: Raw features, of shape (*batch, features).
            returns: Discounted returns, of shape (*batch,).
            mask: Which samples count, of shape (*batch,); all by default.
        """

        def update_moments(moments: RunningMoments | None, samples: Array | None) -> RunningMoments | None:
            return moments if moments is None or samples is None else moments.update_statistics(samples, mask)

        return self._replace(
            actor=update_moments(self.actor, observation.actor),
            critic_only=update_moments(self.critic_only, observation.critic_only),
            returns=update_moments(self.returns, returns),
        )
