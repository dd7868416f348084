"""The registry of algorithms. To add one, write its updater in one file and add an entry to `ALGORITHMS`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal

from jaxpg.config import recommender

if TYPE_CHECKING:
    from jaxpg.config.schema import Config

PUBLISHED_PREFIX = "published-"


@dataclasses.dataclass(frozen=True)
class AlgorithmSpec:
    """What generic code knows about an algorithm. Code is named as "module:name", so the registry imports no JAX.

    Attributes:
        batch: What one update consumes: a fixed-length rollout, whole episodes, or rows of a log.
        settings: The settings that the algorithm uses, besides `COMMON_SETTINGS`.
        preset_groups: The groups of presets.toml that apply, from the most general to the most specific.
        updater: The factory `(model, settings) -> Updater`; None if the pipeline builds the updater.
        settings_type: The named tuple that `updater` takes, whose fields are settings.
        pipeline: The class that trains the algorithm and opens its runs.
        variant_preset_groups: Replaces `preset_groups` for these values of `variant`.
        validate_config: Raises UserError for a combination of settings that the algorithm cannot run.
    """

    batch: Literal["rollout", "episodes", "log"]
    settings: frozenset[str]
    preset_groups: tuple[str, ...]
    updater: str | None = None
    settings_type: str | None = None
    pipeline: str = "jaxpg.experiment.on_policy:OnPolicyPipeline"
    variant_preset_groups: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict, hash=False)
    validate_config: "Callable[[Config], None] | None" = None


COMMON_SETTINGS = frozenset(
    {"algo", "steps", "seed", "seeds", "sweep", "preset", "as_published", "init_from", "lr", "gamma"}
    | {"out", "log_every", "checkpoint_seconds", "keep_checkpoints"}
    | {"devices", "slice_runs", "precision", "deterministic", "coordinator", "processes", "process_id"}
)
_ON_POLICY_SETTINGS = frozenset(
    {"env", "episodes", "env_param", "critic_keys", "max_episode_steps", "hidden", "eval_every", "eval_episodes"}
    | {"frame_stack", "action_repeat", "num_workers", "worker_timeout"}
)
_CORRECTED_SETTINGS = (
    _ON_POLICY_SETTINGS
    | {"updater", "finite_horizon", "normalise_observations", "normalise_rewards", "num_envs"}
    | {"network", "activation", "shared_trunk", "initial_std"}
    | {"lr_end", "entropy_weight", "entropy_end", "max_grad_norm", "standardise"}
)
_EPISODIC_SETTINGS_TYPE = "jaxpg.updaters.episodic:EpisodicSettings"
_RECOMMENDER_PIPELINE = "jaxpg.recommender.pipeline.training:RecommenderPipeline"

ALGORITHMS: dict[str, AlgorithmSpec] = {
    "ppo": AlgorithmSpec(
        batch="rollout",
        settings=_CORRECTED_SETTINGS
        | {"rollout_steps", "epochs", "minibatches", "gae_lambda", "clip", "clip_end", "value_weight", "value_clip"},
        preset_groups=("ppo",),
        updater="jaxpg.updaters.ppo:ppo",
        settings_type="jaxpg.updaters.ppo:PPOSettings",
    ),
    "reinforce": AlgorithmSpec(
        batch="episodes",
        settings=_CORRECTED_SETTINGS,
        preset_groups=("episodic", "reinforce"),
        updater="jaxpg.updaters.reinforce:reinforce",
        settings_type=_EPISODIC_SETTINGS_TYPE,
    ),
    "baseline": AlgorithmSpec(
        batch="episodes",
        settings=_CORRECTED_SETTINGS | {"value_weight", "gae_lambda", "advantage"},
        preset_groups=("episodic", "baseline"),
        updater="jaxpg.updaters.baseline:baseline",
        settings_type=_EPISODIC_SETTINGS_TYPE,
    ),
    "uaas": AlgorithmSpec(
        batch="episodes",
        settings=_CORRECTED_SETTINGS | {"value_weight", "alpha", "epsilon", "bootstrap_on"},
        preset_groups=("episodic", "uaas"),
        updater="jaxpg.updaters.uaas:uaas",
        settings_type=_EPISODIC_SETTINGS_TYPE,
    ),
    "topk": AlgorithmSpec(
        batch="log",
        settings=recommender.TOPK_SETTINGS,
        preset_groups=("topk",),
        pipeline=_RECOMMENDER_PIPELINE,
        validate_config=recommender.validate_config,
    ),
    "published-ppo": AlgorithmSpec(
        batch="episodes",
        settings=_ON_POLICY_SETTINGS | {"batch_size", "clip", "entropy_weight"},
        preset_groups=("published-ppo",),
    ),
    "published-reinforce": AlgorithmSpec(
        batch="episodes",
        settings=_ON_POLICY_SETTINGS | {"variant"},
        preset_groups=("published-reinforce",),
        variant_preset_groups=dict.fromkeys(
            ("uaas-rewards", "uaas-returns"), ("published-uaas", "published-uaas-reinforce")
        ),
    ),
    "published-baseline": AlgorithmSpec(
        batch="episodes",
        settings=_ON_POLICY_SETTINGS | {"variant", "max_grad_norm", "gae_lambda", "advantage"},
        preset_groups=("published-uaas",),
    ),
    "published-uaas": AlgorithmSpec(
        batch="episodes",
        settings=_ON_POLICY_SETTINGS | {"variant", "max_grad_norm", "alpha", "epsilon"},
        preset_groups=("published-uaas",),
    ),
    "published-topk": AlgorithmSpec(
        batch="log",
        settings=recommender.PUBLISHED_TOPK_SETTINGS,
        preset_groups=("published-topk",),
        pipeline=_RECOMMENDER_PIPELINE,
        validate_config=recommender.validate_config,
    ),
}


def list_algorithm_names() -> list[str]:
    """Returns the values that `--algo` accepts."""
    return [family for family in ALGORITHMS if not family.startswith(PUBLISHED_PREFIX)]
