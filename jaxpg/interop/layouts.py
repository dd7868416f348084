"""The layers of each built-in network, in the order in which they are applied."""

from typing import NamedTuple

from flax import nnx

from jaxpg.errors import UserError
from jaxpg.networks.actor_critic import ActorCritic, RecurrentActorCritic
from jaxpg.networks.layers import GRU, Convolutions
from jaxpg.networks.published import EpisodicNetwork, PPONetwork, UAASNetwork


class NetworkLayout(NamedTuple):
    """The actor applies `convolutions`, `actor[:-1]` with `activation` after each layer, `cell`, then `actor[-1]`.

    `critic` lists the linear layers from the observation to the value, including those shared with the actor.
    """

    actor: list[nnx.Linear]
    critic: list[nnx.Linear]
    activation: str = "relu"
    convolutions: Convolutions | None = None
    cell: GRU | None = None


def get_network_layout(network: nnx.Module) -> NetworkLayout:
    """Return the layers of a built-in network.

    Raises:
        UserError: `network` has another type. That includes subclasses, which may compute anything.
    """
    if type(network) is ActorCritic or type(network) is RecurrentActorCritic:
        actor_trunk, critic_trunk = network.actor, network.critic or network.actor
        return NetworkLayout(
            actor=[*actor_trunk.dense.layers, network.policy],
            critic=[*critic_trunk.dense.layers, network.value],
            activation=actor_trunk.dense.activation,
            convolutions=actor_trunk.convolutions,
            cell=actor_trunk.cell,
        )
    if type(network) is EpisodicNetwork:
        return NetworkLayout(actor=[*network.policy.layers], critic=[])
    if type(network) is UAASNetwork:
        trunk = network.trunk.layers
        return NetworkLayout(actor=[*trunk, *network.actor.layers], critic=[*trunk, *network.critic.layers])
    if type(network) is PPONetwork:
        return NetworkLayout(actor=[*network.actor.layers], critic=[*network.critic.layers])
    raise make_custom_network_error(type(network).__name__)


def make_custom_network_error(name: str) -> UserError:
    """Return the error for an attempt to export the user-defined network `name`."""
    return UserError(
        f"Only the built-in networks can be exported, and {name} is your own. Read its parameters from"
        " jaxpg.load(...).policy().params; for an MLP, jaxpg.interop.port_check.copy_weights copies them to PyTorch."
    )
