"""The training step's components for a log: the corrected recommender, or RecNN's as published."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpg.config.setting import AUTO
from jaxpg.experiment.sweeps import RunGroup
from jaxpg.networks.published import RecNNModel
from jaxpg.parallel.sharding import WorkloadSize
from jaxpg.recommender.data.interactions import Interactions, RowMask
from jaxpg.recommender.models import frames
from jaxpg.recommender.models.batches import LogArrays, WindowSampler
from jaxpg.recommender.models.policy import make_history_model
from jaxpg.recommender.models.topk import LoggedWindows, TopKSettings, make_topk_updater
from jaxpg.recommender.pipeline.dataset import Dataset
from jaxpg.recommender.pipeline.stored_models import LogModel, get_abstract_params
from jaxpg.storage.checkpoints import flatten_with_keys
from jaxpg.training.state import CollectionStatistics, Collector, Hyperparameters
from jaxpg.training.step import Components
from jaxpg.types import Metrics, Params, PRNGKey, PyTree
from jaxpg.updaters.protocol import LearnerState
from jaxpg.updaters.published.recnn import RecNNSettings, Transitions, published_recnn

WARM_START_PREFIX = "earlier"


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingData:
    """The data that all groups of a job train on.

    Attributes:
        train: The training split.
        subsets: The rows that each `Fit` trains on, in order. TIME_SPLIT may be absent.
        filter_seen: Whether serving excludes a user's seen items.
    """

    dataset: Dataset
    train: Interactions
    subsets: Sequence[RowMask]
    filter_seen: bool

    @cached_property
    def arrays(self) -> LogArrays:
        mask_seen = self.filter_seen and self.dataset.recipe.masks_seen_items
        return LogArrays.from_interactions(self.dataset.interactions, self.subsets, mask_seen)


class LogLearner(Protocol):
    """Trains on subsets of a log's rows. Every size comes from the training rows, and none from held-out rows.

    Attributes:
        update_count: The number of updates in the whole budget.
    """

    rows_per_update: int
    update_count: int
    workload: WorkloadSize

    @property
    def model(self) -> LogModel: ...

    def get_shared_arrays(self, subset: int) -> PyTree:
        """Return the arrays that the runs of a stage read, to train on the rows of `subset`."""

    def make_components(self, shared: PyTree, hyperparameters: Hyperparameters) -> Components:
        """Return one run's components. `hyperparameters` include its `subset` and its `update_count`."""


class CorrectedLearner:
    """All subsets share one set of arrays, so that one compiled program can train on any of them."""

    def __init__(self, group: RunGroup, data: TrainingData) -> None:
        config = self._config = group.config
        self._data, train = data, data.train
        recipe = data.dataset.recipe
        self.model = make_history_model(train, config.width, config.window)
        self._sampler = WindowSampler.from_log(
            train,
            self.model.window,
            gamma=float(np.max(group.runs.hyperparameters.get("gamma", config.gamma))),
            batch_rows=config.batch_rows,
            negative_count=recipe.count_negatives(train.item_count)
            if config.negatives == AUTO
            else int(config.negatives),
        )
        self.rows_per_update = self._sampler.rows_per_update
        self._weight_decay = recipe.compute_weight_decay(len(train), self.rows_per_update)
        budget = config.steps or recipe.compute_budget(len(train), self.rows_per_update)
        self.update_count = math.ceil(budget / self.rows_per_update)
        floats_per_row = (self._sampler.negative_count or self.model.items) + 8 * config.width
        self.workload = _estimate_workload(self.model, self.rows_per_update, floats_per_row)

    def get_shared_arrays(self, subset: int) -> PyTree:
        return self._shared_arrays

    def make_components(self, shared: PyTree, hyperparameters: Hyperparameters) -> Components:
        arrays, warm_start, total_update_count = shared
        values: dict[str, PyTree] = vars(self._config) | dict(hyperparameters)
        values |= {"final_lr_share": values["lr_end"], "weight_decay": self._weight_decay}
        settings = TopKSettings(**{field.name: values[field.name] for field in dataclasses.fields(TopKSettings)})

        def init_params(key: PRNGKey) -> Params:
            params = self.model.init(key)
            if warm_start is None:
                return params
            return jax.tree.map(lambda earlier, new: jnp.where(jnp.isnan(earlier), new, earlier), warm_start, params)

        def collect_batch(
            state: None, params: Params, key: PRNGKey, update_index: Array, progress: Array
        ) -> tuple[None, LoggedWindows, CollectionStatistics]:
            batch = self._sampler.sample_batch(arrays, jax.random.fold_in(key, update_index), hyperparameters["subset"])
            # The schedule spans the whole budget, even in a stage that stops early.
            batch = batch._replace(progress=update_index.astype(float) / total_update_count)
            return state, batch, CollectionStatistics(self.rows_per_update)

        def update_params(state: LearnerState, batch: LoggedWindows, draws: Array) -> tuple[LearnerState, Metrics]:
            # Runs advance together, so one that has reached its stopping point continues with a learning rate of 0.
            is_active = batch.progress < (hyperparameters["update_count"] - 0.5) / total_update_count
            updater = make_topk_updater(self.model, dataclasses.replace(settings, lr=settings.lr * is_active))
            return updater.update(state, batch, draws)

        updater = make_topk_updater(self.model, settings)._replace(update=update_params)
        return Components(init_params, Collector(lambda key, params: None, collect_batch), updater)

    @cached_property
    def _shared_arrays(self) -> PyTree:
        warm_start = None
        if self._data.dataset.warm_start:
            abstract_params = get_abstract_params(self.model)
            leaves = [
                self._data.dataset.warm_start[key] for key in flatten_with_keys(WARM_START_PREFIX, abstract_params)
            ]
            warm_start = jax.tree.unflatten(jax.tree.structure(abstract_params), leaves)
        return self._data.arrays, warm_start, np.float32(self.update_count)


class PublishedLearner:
    """The collector's state is the item embeddings, so that checkpoints store them."""

    def __init__(self, group: RunGroup, data: TrainingData) -> None:
        config = self._config = group.config
        self._data, train = data, data.train
        frames.find_target_rows(train)
        self.model = RecNNModel(frames.STATE_SIZE, train.item_count, config.hidden, config.hidden * 2)
        self.rows_per_update = config.batch_rows or frames.FrameSampler.rows_per_update
        # One pass over the log, and enough calls for the policy's first step.
        default_budget = max(len(train), self.rows_per_update * (RecNNSettings().policy_step + 1))
        self.update_count = math.ceil((config.steps or default_budget) / self.rows_per_update)
        self.workload = _estimate_workload(self.model, self.rows_per_update, train.item_count + 4 * frames.STATE_SIZE)

    def get_shared_arrays(self, subset: int) -> frames.FrameArrays:
        train, features = (
            self._data.dataset.interactions.select_rows(self._data.subsets[subset]),
            self._data.dataset.features,
        )
        embeddings = (
            frames.compute_feature_embeddings(train, features) if features else frames.compute_svd_embeddings(train)
        )
        return frames.FrameArrays.from_interactions(train, embeddings)

    def make_components(self, shared: frames.FrameArrays, hyperparameters: Hyperparameters) -> Components:
        values: dict[str, PyTree] = vars(self._config) | dict(hyperparameters)
        settings = RecNNSettings(
            lr=values["lr"],
            k=values["slate_size"],
            gamma=values["gamma"],
            estimator=values["estimator"],
            shared=values["shared_draws"],
        )
        updater, sampler = (
            published_recnn(self.model, settings, self.rows_per_update),
            frames.FrameSampler(self.rows_per_update),
        )

        def collect_batch(
            embeddings: Array, params: Params, key: PRNGKey, update_index: Array, progress: Array
        ) -> tuple[Array, Transitions, CollectionStatistics]:
            batch = sampler.sample_batch(shared._replace(embeddings=embeddings), key, update_index)
            return embeddings, batch, CollectionStatistics(self.rows_per_update)

        def update_params(state: PyTree, batch: Transitions, draws: PyTree) -> tuple[PyTree, Metrics]:
            # A sweep over estimators shares one CSV header, and the basic estimator has no behaviour model.
            state, metrics = updater.update(state, batch, draws)
            return state, {"behaviour_loss": jnp.zeros(())} | metrics

        collector = Collector(lambda key, params: shared.embeddings, collect_batch)
        return Components(self.model.init, collector, updater._replace(update=update_params))


def _estimate_workload(model: LogModel, row_count: int, floats_per_row: int) -> WorkloadSize:
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(get_abstract_params(model)))
    return WorkloadSize(1, row_count, parameter_count, 4 * (4 * row_count * floats_per_row + 8 * parameter_count))
