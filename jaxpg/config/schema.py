"""Every setting of a run, declared once. The flags, the config files and the Python API derive from `Config`."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from jaxpg.config.algorithms import ALGORITHMS, COMMON_SETTINGS, PUBLISHED_PREFIX, AlgorithmSpec, list_algorithm_names
from jaxpg.config.encoding import OBJECT_PREFIX, decode_value, find_placeholder
from jaxpg.config.immutable import FrozenDict, make_comparison_key, unfreeze_value
from jaxpg.config.recommender import LogSettings
from jaxpg.config.setting import AUTO, ParseWith, Setting, collect_settings, make_section, normalize_keyword
from jaxpg.config.value_types import (
    Auto,
    Factory,
    Float,
    Fraction,
    Integer,
    LayerWidths,
    LocalPath,
    NameOrObject,
    Names,
    NetworkFactory,
    NonNegativeFloat,
    NonNegativeInt,
    Parameters,
    PathString,
    PositiveFloat,
    PositiveInt,
    freeze_parameter,
    parse_assignments,
    parse_literal,
)
from jaxpg.errors import UserError, make_unknown_name_error

MAX_RUNS = 65_536
BUDGET_UNITS = ("steps", "episodes")


def _parse_algorithm(value: object) -> object:
    if normalize_keyword(value) not in list_algorithm_names():
        raise make_unknown_name_error("algorithm", str(value), list_algorithm_names())
    return normalize_keyword(value)


def _names_object(value: object) -> bool:
    return value.startswith(OBJECT_PREFIX) if isinstance(value, str) else find_placeholder(value) is not None


def _parse_sweep_values(name: str, values: object) -> tuple[object, ...]:
    """Validates the values of one swept setting or environment parameter."""
    setting = SETTINGS.get(name)
    if setting and not setting.sweepable:
        remedy = "Use --seeds N" if name.startswith("seed") else "Train once for each, and compare with jaxpg.report"
        raise UserError(f"{name} cannot be swept. {remedy}.")
    if isinstance(values, str):
        parts = [part for part in re.split(r",(?![^\[(]*[\])])", values) if part.strip()]  # commas outside brackets
        values = parts if setting else map(parse_literal, parts)
    items = values if isinstance(values, Iterable) else [values]
    parsed = tuple(setting.read(name, item) if setting else freeze_parameter(item) for item in items)
    # Different objects may have been stored under one name.
    keys = [index if _names_object(item) else make_comparison_key(item) for index, item in enumerate(parsed)]
    if not parsed or len(set(keys)) < len(parsed):
        raise UserError(f"--sweep {name} needs one or more different values, as in --sweep lr=1e-4,3e-4.")
    return parsed


def _parse_sweep(value: object) -> dict[str, tuple[object, ...]]:
    sweep = {}
    for spelling, values in parse_assignments(value).items():
        name = spelling.removeprefix("--").replace("-", "_")
        if name in sweep:
            raise ValueError(f"must name {name} only once")
        sweep[name] = _parse_sweep_values(name, values)
    return sweep


Budget = Annotated[Integer, Interval(ge=1, le=2**53)]
Period = Annotated[Integer, Interval(ge=0, le=2**53)]
BatchSize = Annotated[Integer, Interval(ge=1, le=2**20)]
RepeatCount = Annotated[Integer, Interval(ge=1, le=256)]

_task = make_section("what to train", sweepable=False)
_env = make_section("environment")
_network = make_section("network")
_batch = make_section("batches")
_hyperparameter = make_section("learning", traced=True)
_learning = make_section("learning")
_output = make_section("output", sweepable=False, operational=True)
_device = make_section("devices", sweepable=False, operational=True)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Config(LogSettings):
    """The settings of a run: `Config(algo="ppo", env="CartPole-v1", seeds=8)`.

    A config is immutable, hashable and picklable; `replace` returns a modified copy. It holds a user's environment,
    network, updater or data frame by reference. Training takes the settings that were not given from the preset.

    Args:
        **settings: Any field, named as its flag with underscores. A value may also be the flag's text, such as
            `steps="500k"`. None counts as not given.

    Raises:
        UserError: A setting is unknown or has an invalid value.
    """

    algo: Annotated[str, ParseWith(_parse_algorithm)] = _task("ppo", ", ".join(list_algorithm_names()))
    env: NameOrObject = _task(
        "CartPole-v1",
        "a gymnax name; gymnasium:, playground:, brax:, jumanji: or atari:NAME; or module:factory",
        names_code=True,
    )
    steps: Budget = _task(0, "environment steps, or rows of a log, per run: 500000, 5e5, 500k or 2M")
    episodes: Budget = _task(0, "a budget in episodes, instead of --steps")
    seed: Annotated[Integer, Interval(ge=0, le=2**32 - 1 - MAX_RUNS)] = _task(0, "the first seed")
    seeds: Budget = _task(1, "the number of seeds, trained in parallel")
    sweep: Annotated[Mapping[str, tuple[object, ...]], ParseWith(_parse_sweep)] = _task(
        FrozenDict(), "name=a,b,c; repeatable, crossed with the seeds"
    )
    preset: bool = _task(True, "start from the tuned settings; --no-preset gives the plain algorithm")
    as_published: bool = _task(False, "the original updater, with its defects, network and defaults")
    variant: Literal["column", "flat", "uaas-rewards", "uaas-returns"] = _task(
        "column", "column or flat; for reinforce also uaas-rewards or uaas-returns"
    )
    updater: Factory = _task("", "module:factory of your own updater, given the batches of --algo", names_code=True)

    env_param: Parameters = _env(FrozenDict(), "name=value; repeatable", sweepable=False)
    critic_keys: Names = _env((), "Dict observation keys that only the critic receives", sweepable=False)
    max_episode_steps: NonNegativeInt = _env(
        0, "truncate episodes at this length; 0: the environment's limit", defines_task=True
    )
    frame_stack: RepeatCount = _env(1, "the number of latest observations that the policy receives")
    action_repeat: RepeatCount = _env(1, "apply each action this many times, which counts as one step")
    finite_horizon: bool = _env(False, "treat the time limit as termination: never bootstrap")
    normalise_observations: bool = _env(False, "by their running mean and standard deviation")
    normalise_rewards: bool = _env(False, "by the running standard deviation of the return")

    network: NetworkFactory = _network(
        "mlp", "mlp, cnn, nature, gru, auto (cnn for images, else mlp) or module:Class", names_code=True
    )
    hidden: LayerWidths = _network((64, 64), "layer widths; in a sweep 64x64,128x128")
    activation: Literal["tanh", "relu", "elu", "swish"] = _network("tanh", "tanh, relu, elu or swish")
    shared_trunk: bool = _network(False, "the actor and the critic share their hidden layers")
    initial_std: PositiveFloat = _network(1.0, "of continuous actions, in half-widths of their bounds", traced=True)
    init_from: PathString = _network(
        "", "start from this PyTorch state_dict; for topk, from this run directory", sweepable=False
    )

    num_envs: BatchSize = _batch(4, "environments per run; also the episodes in a batch")
    rollout_steps: BatchSize = _batch(128, "steps of each environment per update")
    epochs: Annotated[Integer, Interval(ge=1, le=1000)] = _batch(4, "passes over each rollout")
    minibatches: BatchSize = _batch(4, "minibatches per epoch")
    batch_size: BatchSize = _batch(32, "steps in a minibatch")

    lr: PositiveFloat = _hyperparameter(3e-4, "Adam's learning rate")
    lr_end: NonNegativeFloat = _hyperparameter(1.0, "the fraction of --lr at the end of the budget")
    gamma: Fraction = _hyperparameter(0.99, "the discount factor")
    gae_lambda: Fraction = _hyperparameter(0.95, "GAE's λ")
    clip: PositiveFloat = _hyperparameter(0.2, "the clipping range of the probability ratio")
    clip_end: NonNegativeFloat = _hyperparameter(1.0, "the fraction of --clip at the end of the budget")
    entropy_weight: NonNegativeFloat = _hyperparameter(0.01, "the coefficient of the entropy bonus")
    entropy_end: NonNegativeFloat = _hyperparameter(1.0, "the fraction of --entropy-weight at the end of the budget")
    value_weight: NonNegativeFloat = _hyperparameter(0.5, "the coefficient of the value loss")
    value_clip: NonNegativeFloat = _hyperparameter(0.0, "the clipping range of the value; 0: no clipping")
    max_grad_norm: PositiveFloat = _hyperparameter(0.5, "clip the gradient to this global norm")
    alpha: Annotated[Float, Interval(gt=0, lt=1)] = _hyperparameter(0.1, "the fraction of steps that UAAS flags")
    epsilon: Annotated[Float, Interval(ge=0, le=0.5)] = _hyperparameter(
        0.1, "ε in the exponent of the threshold's step size"
    )
    standardise: bool = _learning(True, "standardise returns or advantages")
    advantage: Literal["monte-carlo", "gae"] = _learning("monte-carlo", "monte-carlo or gae")
    bootstrap_on: Literal["large-error", "small-error"] = _learning("large-error", "large-error or small-error")

    out: LocalPath = _output("", "the run directory")
    log_every: Period = _output(0, "steps (or episodes) between rows of metrics; 0: 1% of the budget")
    eval_every: Period | Auto = _output(
        AUTO, "steps (or episodes) between evaluations; auto (default): about 5% of a long run; 0: only at the end"
    )
    eval_episodes: Annotated[Integer, Interval(ge=1, le=100_000)] = _output(100, "episodes per evaluation")
    checkpoint_seconds: NonNegativeFloat = _output(60.0, "the interval between checkpoints")
    keep_checkpoints: Annotated[PositiveInt, Interval(ge=2)] = _output(3, "the number of latest checkpoints to keep")

    devices: Annotated[Integer, Interval(ge=0, le=4096)] = _device(0, "the number of devices; 0: from the workload")
    slice_runs: NonNegativeInt = _device(0, "the maximum number of runs on a device at once; 0: as many as fit")
    precision: Literal["default", "high", "highest"] = _device(
        "default",
        "of matrix multiplications: default (float32 on CPU, TF32 on GPU, bfloat16 on TPU), high or highest",
        operational=False,
    )
    deterministic: bool = _device(False, "bitwise reproducible results on a GPU too, at some cost in speed")
    num_workers: Annotated[Integer, Interval(ge=0, le=1024)] | Auto = _device(
        AUTO, "processes that step a Gymnasium environment; 0: none; auto (default): from the cost of a step"
    )
    worker_timeout: Annotated[Float, Interval(gt=0, le=1e6)] = _device(
        60.0, "the seconds after which a worker's step or reset counts as hung"
    )
    coordinator: str = _device("", "HOST:PORT of process 0, for multi-host training")
    processes: PositiveInt = _device(1, "the number of processes")
    process_id: NonNegativeInt = _device(0, "the index of this process")

    def __init__(self, /, **settings: object) -> None:
        self._assign_values(_validate_settings(settings))

    def _assign_values(self, explicit_values: Mapping[str, object]) -> None:
        if all(unit in explicit_values for unit in BUDGET_UNITS):
            raise UserError("Give the budget as --steps or as --episodes, not both.")
        values = {name: FrozenDict(x) if name in _TABLES else x for name, x in explicit_values.items()}  # type: ignore[call-overload]
        vars(self).update(_DEFAULTS, **values, _explicit_values=FrozenDict(values))

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The validated settings that were given, as a read-only dict of keyword arguments for `Config`."""
        return vars(self)["_explicit_values"]

    @classmethod
    def from_stored_settings(cls, settings: Mapping[str, object]) -> Self:
        """Inverts `get_stored_settings`, also after a round trip through JSON or TOML.

        Args:
            settings: Stored settings of any format up to the current one.

        Returns:
            A config in which the string "object:Name" stands for each of the user's objects. Nothing is imported.
        """
        values = {name: decode_value(value) for name, value in settings.items()}
        if isinstance(values.get("env"), list):  # format 1 stored a pair from `gymnax.make` as two names
            values["env"] = find_placeholder(values["env"]) or values["env"]
        return cls(**values)

    def replace(self, /, **settings: object) -> Self:
        """Returns a copy with `settings` applied.

        A setting that is given is removed from the sweep, `steps` and `episodes` replace each other, and `env_param`
        is merged with the current parameters. None resets a setting.

        Raises:
            UserError: A setting is unknown or has an invalid value.
        """
        changes = _validate_settings(settings)
        replaced = {*settings, *BUDGET_UNITS} if settings.keys() & BUDGET_UNITS else settings.keys()
        values = {name: value for name, value in self.explicit_values.items() if name not in replaced}
        if "sweep" in values:
            values["sweep"] = {name: swept for name, swept in self.sweep.items() if name not in settings}
        if isinstance(env_param := changes.get("env_param"), Mapping):
            changes["env_param"] = {**self.env_param, **env_param}
        config = object.__new__(type(self))
        config._assign_values(values | changes)
        return config

    __replace__ = replace

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.explicit_values.items())})"

    def _get_comparison_key(self) -> Hashable:
        return make_comparison_key(self.explicit_values), tuple(self.sweep)  # a sweep's order numbers its runs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._get_comparison_key() == other._get_comparison_key()

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return partial(type(self), **self.explicit_values), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def get_env_params(self) -> dict[str, object]:
        """Returns `env_param` in new, mutable containers, for the environment's factory.

        Raises:
            UserError: The config was read from storage, and a parameter was an object that could not be stored.
        """
        for name, value in self.env_param.items():
            if placeholder := find_placeholder(value):
                raise UserError(
                    f"env_param[{name!r}] held the object {placeholder.removeprefix(OBJECT_PREFIX)}, which a stored"
                    f" config only names. Pass it again: env_param={{{name!r}: ...}}."
                )
        return {name: unfreeze_value(value) for name, value in self.env_param.items()}

    @property
    def family(self) -> str:
        """The key of `ALGORITHMS`: `algo`, prefixed with "published-" if `as_published` is set."""
        return PUBLISHED_PREFIX + self.algo if self.as_published else self.algo

    @property
    def algorithm(self) -> AlgorithmSpec:
        """The registry entry of `family`."""
        if self.family not in ALGORITHMS:
            raise UserError(f"--algo {self.algo} has no published form. Remove --as-published.")
        return ALGORITHMS[self.family]

    def uses(self, name: str) -> bool:
        """Whether the setting `name` affects this algorithm."""
        return name in COMMON_SETTINGS or name in self.algorithm.settings

    @property
    def unit(self) -> str:
        """The unit of `budget`: "steps" or "episodes"."""
        return "episodes" if self.episodes else "steps"

    @property
    def budget(self) -> int:
        """The length of each run in `unit`; 0 if it is left to the preset."""
        return self.episodes or self.steps


def _validate_settings(settings: Mapping[str, object]) -> dict[str, object]:
    for name in settings:
        if name not in SETTINGS:
            raise make_unknown_name_error("setting", name, SETTINGS)
    return {name: SETTINGS[name].read(name, value) for name, value in settings.items() if value is not None}


# A dataclass lists inherited fields first, but the recommender's belong last in --help and in config.toml.
_LOG_SETTINGS = collect_settings(LogSettings)
SETTINGS: dict[str, Setting] = dict(sorted(collect_settings(Config).items(), key=lambda item: item[0] in _LOG_SETTINGS))
_DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}
_TABLES = {name for name, default in _DEFAULTS.items() if isinstance(default, Mapping)}
