"""The stored copy of a log and its item features, which makes a run independent of the user's files."""

import json
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

from jaxpg.recommender.data.features import ItemFeatures
from jaxpg.recommender.data.interactions import ROW_FIELDS, Interactions, Vocabulary

_ROWS, _METADATA, _FEATURES = "rows.npz", "log.json", "item_features.npz"


def save_interactions(interactions: Interactions, directory: Path) -> None:
    """Write `interactions` into an existing directory."""
    vocabulary = interactions.vocabulary
    arrays = {name: array for name in ROW_FIELDS if (array := getattr(interactions, name)) is not None}
    np.savez(directory / _ROWS, **arrays)
    _save_ids(vocabulary.items, directory, "items")
    if vocabulary.users is not None:
        _save_ids(vocabulary.users, directory, "users")
    metadata = {
        "numbers": vocabulary.numbers,
        "categories": vocabulary.categories,
        "has_users": interactions.has_users,
        "has_times": interactions.has_times,
    }
    (directory / _METADATA).write_text(json.dumps(metadata), encoding="utf-8")


def load_interactions(directory: Path) -> Interactions:
    """Read what `save_interactions` wrote."""
    metadata = json.loads((directory / _METADATA).read_text(encoding="utf-8"))
    users = _load_ids(directory, "users") if metadata["has_users"] else None
    vocabulary = Vocabulary(_load_ids(directory, "items"), users, tuple(metadata["numbers"]), metadata["categories"])
    with np.load(directory / _ROWS, allow_pickle=False) as arrays:
        return Interactions(vocabulary, **arrays, has_times=metadata["has_times"])


def save_item_features(features: ItemFeatures, directory: Path) -> None:
    """Write `features` into an existing directory."""
    sparse.save_npz(directory / _FEATURES, features.matrix, compressed=False)
    _save_ids(features.items, directory, "feature_items")


def load_item_features(directory: Path) -> ItemFeatures:
    """Read what `save_item_features` wrote."""
    return ItemFeatures(_load_ids(directory, "feature_items"), sparse.load_npz(directory / _FEATURES))


def _save_ids(ids: pl.Series, directory: Path, name: str) -> None:
    ids.to_frame("id").write_parquet(directory / f"{name}.parquet")


def _load_ids(directory: Path, name: str) -> pl.Series:
    return pl.read_parquet(directory / f"{name}.parquet", glob=False).to_series().rechunk().rename("")
