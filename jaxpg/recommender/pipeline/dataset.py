"""What a run learns from. The run directory keeps a copy, so that resuming and serving need no other file."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from jaxpg.config.files import OBJECT_PREFIX
from jaxpg.config.schema import Config
from jaxpg.config.setting import AUTO
from jaxpg.errors import UserError, summarize_exception
from jaxpg.recommender.data import splits, storage
from jaxpg.recommender.data.columns import LogFormat, format_names
from jaxpg.recommender.data.features import ItemFeatures, read_item_features
from jaxpg.recommender.data.interactions import UNKNOWN, Interactions, find_codes
from jaxpg.recommender.data.merging import add_items, merge_logs
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.simulator import Simulator
from jaxpg.recommender.data.splits import Split
from jaxpg.recommender.data.values import parse_timestamp
from jaxpg.recommender.models.recipe import FORMAT_1_RECIPE, Recipe
from jaxpg.storage.atomic import write_directory_atomically
from jaxpg.types import PyTree

INTERACTIONS = "interactions"
_MAPPING, _WARM_START, _RECIPE = "mapping.txt", "earlier.npz", "recipe.json"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The inputs of a run, as they were read when it started.

    Attributes:
        interactions: The log, after the rows of `--init-from`.
        mapping: The lines that say which column had which role.
        recipe: The run's training defaults.
        features: The item features, if any.
        warm_start: The parameters of `--init-from` in this log's codes, by key; NaN where that model had none.
    """

    interactions: Interactions
    mapping: str
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    features: ItemFeatures | None = None
    warm_start: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, config: Config, earlier: "Dataset | None" = None) -> Self:
        """Read `config.log` and `config.item_features`, and append them to the dataset of an `earlier` run."""
        for name in ("log", "item_features"):
            if isinstance(source := getattr(config, name), str) and source.startswith(OBJECT_PREFIX):
                raise UserError(f"These settings were made with a Python object as {name}. Pass {name} again.")
        vocabulary, features = (earlier.interactions.vocabulary, earlier.features) if earlier else (None, None)
        log_format = make_log_format(vars(config))
        if simulator := get_simulator(config):
            interactions = read_log(simulator.sample_log(), earlier=vocabulary)[0]
            lines = ["No --log: a simulated shop, whose true click rates are known."]
        else:
            interactions, mapping = read_log(config.log, log_format, vocabulary)
            lines = [str(mapping)]
        if earlier:
            require_known_items(interactions, earlier.interactions)
            interactions = merge_logs(earlier.interactions, interactions)
            lines.append(f"The {len(earlier.interactions):,} rows of --init-from are kept, and are never held out.")
        if not _is_unset(config.item_features):
            features, description = read_item_features(config.item_features, log_format)
            if (find_codes(features.items, interactions.vocabulary.items) == UNKNOWN).all():
                examples = format_names(interactions.vocabulary.items.head(3).to_list())
                raise UserError(f"No item of --item-features is in the log, whose ids look like {examples}.")
            interactions = add_items(interactions, features.items)
            lines.append(description)
        return cls(interactions, "\n".join(lines), features=features)

    @classmethod
    def load(cls, run_directory: Path) -> Self:
        """Read what `save` wrote."""
        path = run_directory / INTERACTIONS
        try:
            recipe, features = FORMAT_1_RECIPE, None
            if (path / _RECIPE).exists():
                stored = json.loads((path / _RECIPE).read_bytes())
                features = storage.load_item_features(path) if stored.pop("has_item_features") else None
                recipe = Recipe(**stored)
            mapping = (path / _MAPPING).read_text(encoding="utf-8")
            with np.load(path / _WARM_START, allow_pickle=False) as warm_start:
                return cls(storage.load_interactions(path), mapping, recipe, features, dict(warm_start))
        except MemoryError:
            raise
        except Exception as error:  # NumPy, Polars and zipfile each have their own errors for a damaged file
            raise UserError(
                f"The run's copy of its log, {path}, is missing or damaged ({summarize_exception(error)}). Restore it "
                "from a backup, or train again."
            ) from error

    def save(self, run_directory: Path) -> None:
        """Write the dataset into the run directory, atomically."""
        with write_directory_atomically(run_directory / INTERACTIONS) as path:
            storage.save_interactions(self.interactions, path)
            if self.features:
                storage.save_item_features(self.features, path)
            stored = dataclasses.asdict(self.recipe) | {"has_item_features": self.features is not None}
            (path / _RECIPE).write_text(json.dumps(stored), encoding="utf-8")
            (path / _MAPPING).write_text(self.mapping, encoding="utf-8")
            np.savez(path / _WARM_START, allow_pickle=False, **self.warm_start)

    def make_split(self, config: Config) -> Split:
        """Return the split that `config` asks for."""
        test_from = parse_timestamp(config.test_from) if config.test_from else None
        method = None if config.split == "auto" else config.split
        if method is None and test_from is None and not self.recipe.splits_impressions_by_time:
            method = "last" if splits.has_long_histories(self.interactions) else "time"
        return splits.split_log(self.interactions, method, test_from, config.held_out_share)

    def make_time_split(self, config: Config, split: Split) -> Split | None:
        """Return the global time split that is reported beside a leave-last-out `split`, if the log allows one."""
        log = self.interactions
        if split.method != "last" or config.as_published or not self.recipe.reports_time_split:
            return None
        if not (log.has_times or splits.is_impression_log(log)):
            return None
        try:
            time_split = splits.split_by_time(log, fraction=config.held_out_share)
        except UserError:
            return None
        return time_split if time_split.method == "time" or splits.is_impression_log(log) else None


def make_log_format(settings: Mapping[str, PyTree]) -> LogFormat:
    """Return the format that these settings of a `Config` describe. Other settings are ignored."""
    names = {field.name for field in dataclasses.fields(LogFormat)}
    options = {name: value for name, value in settings.items() if name in names and value}
    if settings.get("header", AUTO) != AUTO:
        options["header"] = "yes" if settings["header"] else "no"
    return LogFormat(**options)


def require_known_items(later: Interactions, earlier: Interactions) -> None:
    """Raise a `UserError` if two logs have no item in common, which suggests the wrong column."""
    if (find_codes(later.vocabulary.items, earlier.vocabulary.items) == UNKNOWN).all():
        examples = format_names(earlier.vocabulary.items.head(3).to_list())
        raise UserError(
            f"The earlier model knows none of this log's items. Its ids look like {examples}. Check --item-column."
        )


def get_simulator(config: Config) -> Simulator | None:
    """Return the simulator that a config without a log trains on."""
    return Simulator.create() if _is_unset(config.log) else None


def _is_unset(source: object) -> bool:
    return isinstance(source, str) and not source
