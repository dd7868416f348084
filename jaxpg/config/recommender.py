"""The settings that only `--algo topk` uses, which `Config` inherits, and their validation."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from annotated_types import Interval

from jaxpg.config.setting import AUTO, ParseWith, collect_settings, make_section
from jaxpg.config.value_types import (
    Auto,
    Float,
    Fraction,
    Integer,
    Label,
    Names,
    PathOrObject,
    PositiveFloat,
    parse_names,
)
from jaxpg.errors import UserError, make_unknown_name_error

if TYPE_CHECKING:
    from jaxpg.config.schema import Config

_MODEL_SECTION = "the recommender (topk)"

_log = make_section("reading a log (topk)", sweepable=False, defines_task=True)
_items = make_section("item features (topk)", sweepable=False)
_split = make_section("held-out rows (topk)", sweepable=False, defines_task=True)
_model = make_section(_MODEL_SECTION)


def _declare_column(role: str) -> Any:
    return _log("", f"the {role} column: a name, a 1-based index, or none; default: detected by name")


def _parse_event_rewards(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{event}={reward}" for event, reward in value.items()]
    # A comma separates assignments. Within a single assignment it belongs to the event's name.
    items = value if isinstance(value, list | tuple) else [value]
    return [part for item in items for part in ([item] if str(item).count("=") == 1 else parse_names(item))]


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class LogSettings:
    """The fields of `Config` that describe a log and the recommender."""

    log: PathOrObject = _log("", "a CSV, TSV, Parquet, JSON Lines or Excel file; default: the built-in simulator")
    user_column: Label = _declare_column("user")
    item_column: Label = _declare_column("item")
    time_column: Label = _declare_column("time")
    reward_column: Label = _declare_column("reward")
    propensity_column: Label = _declare_column("propensity")
    context_columns: Names = _log((), "columns of context features, or none")
    categorical_columns: Names = _log((), "context or item feature columns whose numbers are category codes")
    event_rewards: Annotated[tuple[str, ...], ParseWith(_parse_event_rewards)] = _log(
        (), "the reward of each event: view=1 purchase=5"
    )
    time_format: str = _log("", "a strftime pattern such as %d/%m/%Y, for ambiguous dates")
    decimal_mark: Literal["auto", "point", "comma"] = _log(AUTO, "auto, point or comma")
    header: bool | Auto = _log(AUTO, "whether the first row names the columns: auto, yes or no")
    encoding: str = _log("", "of a text file, such as cp1252 or utf-16; default: UTF-8")

    item_features: PathOrObject = _items("", "a table of categories, numbers or embeddings, one row for each item")

    split: Literal["auto", "last", "time"] = _split(AUTO, "last (each user's last rows), time (the log's) or auto")
    test_from: Label = _split("", "test on the rows from this time on, such as 2024-03-31")
    held_out_share: Annotated[Float, Interval(gt=0, lt=0.5)] = _split(
        0.1, "the fraction of rows in each of the test and validation splits, under --split time"
    )
    filter_seen: bool | Auto = _split(AUTO, "exclude a user's seen items: yes, no, or auto (unless repeats are common)")

    estimator: Literal["basic", "off-policy", "top-k"] = _model("top-k", "basic, off-policy or top-k")
    strength: Fraction | Auto = _model(
        AUTO, "the exponent of π/β; auto: 1 if β was logged, else selected on validation", traced=True
    )
    cap: PositiveFloat = _model(20.0, "the maximum importance weight", traced=True)
    slate_size: Annotated[Float, Interval(ge=1)] = _model(
        10.0, "K, in the top-K factor and the off-policy value", traced=True
    )
    count_share: Fraction | Auto = _model(
        AUTO, "the weight of item-to-item counts in the scores; auto: selected on validation", traced=True
    )
    dropout: Annotated[Float, Interval(ge=0, le=0.95)] = _model(0.1, "the dropout rate", traced=True)
    width: Annotated[Integer, Interval(ge=1, le=4096)] = _model(64, "the size of the item embeddings and the state")
    window: Annotated[Integer, Interval(ge=1, le=4096)] = _model(32, "how many of a user's latest rows are the input")
    batch_rows: Annotated[Integer, Interval(ge=0, le=2**20)] = _model(0, "rows per update; 0: from the log's size")
    negatives: Annotated[Integer, Interval(ge=0, le=2**20)] | Auto = _model(
        AUTO, "items in the sampled softmax; 0: all; auto: 512 or 1024 above 1024 items"
    )
    shared_draws: bool = _model(False, "RecNN scores the action that the behaviour model sampled")


_SETTINGS = collect_settings(LogSettings)
_DATA_SETTINGS = frozenset(name for name, setting in _SETTINGS.items() if setting.section != _MODEL_SECTION)
TOPK_SETTINGS = frozenset(_SETTINGS) - {"shared_draws"} | {"lr_end", "entropy_weight", "max_grad_norm"}
PUBLISHED_TOPK_SETTINGS = _DATA_SETTINGS | {"estimator", "slate_size", "batch_rows", "shared_draws", "hidden"}


def validate_config(config: "Config") -> None:
    """Raises UserError for a combination of settings that the recommender cannot run."""
    settings = collect_settings(type(config))
    for name, values in config.sweep.items():
        if name not in settings:
            raise make_unknown_name_error("setting in --sweep", name, filter(config.uses, settings))
        if AUTO in values and settings[name].traced:
            raise UserError(f"--sweep {name} takes numbers. For auto, leave {name} out of the sweep.")
    if config.episodes:
        raise UserError("A log has no episodes to count. Give the budget in rows, with --steps.")
    if config.as_published and config.init_from:
        raise UserError("RecNN's weights fit only the embeddings of their own log. Leave out --init-from.")
