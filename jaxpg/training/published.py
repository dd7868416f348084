"""Which original network and updater `--as-published` selects."""

from collections.abc import Callable
from functools import partial

from flax import nnx

from jaxpg.config.schema import Config
from jaxpg.networks.model import Model, Sizes
from jaxpg.networks.published import EpisodicNetwork, PPONetwork, UAASNetwork
from jaxpg.types import PyTree
from jaxpg.updaters.protocol import Updater
from jaxpg.updaters.published.episodic import PublishedEpisodicSettings, published_episodic
from jaxpg.updaters.published.ppo import PublishedPPOSettings, published_ppo
from jaxpg.updaters.published.uaas import PublishedUAASSettings, published_uaas

_NETWORKS: dict[str, Callable[..., nnx.Module]] = {"ppo": PPONetwork, "episodic": EpisodicNetwork, "uaas": UAASNetwork}


def _get_source(config: Config) -> str:
    """Return the original code base that implements the config's algorithm and variant."""
    if config.algo == "ppo":
        return "ppo"
    return "episodic" if config.algo == "reinforce" and not config.variant.startswith("uaas") else "uaas"


def get_published_network(config: Config) -> Callable[[Sizes, nnx.Rngs], nnx.Module]:
    """Return the constructor of the original's network."""
    return partial(_NETWORKS[_get_source(config)], hidden=config.hidden)


def get_published_hidden(config: Config, actor_widths: tuple[int, ...]) -> tuple[int, ...]:
    """Return the `hidden` setting that gives the original's actor these widths. UAAS's adds one layer of its own."""
    return actor_widths[:-1] if _get_source(config) == "uaas" and len(actor_widths) > 1 else actor_widths


def make_published_updater(config: Config, model: Model, make_settings: Callable[..., PyTree]) -> Updater:
    """Build the original's updater. `make_settings(settings_type, **overrides)` fills in the config's values."""
    source, column = _get_source(config), config.variant != "flat"
    if source == "ppo":
        return published_ppo(model, make_settings(PublishedPPOSettings))
    if source == "episodic":
        return published_episodic(model, make_settings(PublishedEpisodicSettings, column=column))
    settings = make_settings(
        PublishedUAASSettings,
        variant="switching" if config.algo == "uaas" else config.algo,
        use_gae=config.advantage == "gae",
        use_returns=config.variant == "uaas-returns",
        column=column,
    )
    return published_uaas(model, settings)
