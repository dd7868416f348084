"""The models in a checkpoint, as parameters and as scorers."""

from functools import cache
from typing import NamedTuple

import jax

from jaxpg.networks.published import RecNNModel
from jaxpg.recommender.data.interactions import Interactions
from jaxpg.recommender.evaluation.ranking import Scorer
from jaxpg.recommender.models.blending import blend_with_counts, count_transitions
from jaxpg.recommender.models.cold_start import impute_cold_items
from jaxpg.recommender.models.frames import EMBEDDING_WIDTH, make_frame_scorer
from jaxpg.recommender.models.history import HistoryModel
from jaxpg.recommender.models.policy import make_policy_scorer
from jaxpg.recommender.pipeline.dataset import Dataset
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.types import Params

type LogModel = HistoryModel | RecNNModel


@cache
def get_abstract_params(model: LogModel) -> Params:
    """Return the shapes and dtypes of the model's parameters."""
    return jax.eval_shape(lambda: model.init(jax.random.key(0)))


class StoredModel(NamedTuple):
    """The model at index `row` of the checkpoint's stage `stage_name`, which was trained on the rows `train`."""

    checkpoint: Checkpoint
    stage_name: str
    row: int
    dataset: Dataset
    train: Interactions

    def get_model(self) -> LogModel:
        stored = self.checkpoint.record["stages"][self.stage_name]["model"]
        model_type = RecNNModel if "state_size" in stored else HistoryModel
        return model_type(**{name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()})  # type: ignore[arg-type]

    def get_params(self) -> Params:
        """Return the corrected recommender's parameters, with embeddings for the items that have only features."""
        params = self._restore_params("", get_abstract_params(self.get_model()))
        return impute_cold_items(params, self.train, self.dataset.features) if self.dataset.features else params

    def make_policy(self, count_share: float = 0.0) -> Scorer:
        """Return the policy's log-probabilities, blended with the reward-weighted transition counts."""
        return self._blend(self._make_scorer("policy"), count_share, self.dataset.recipe.weights_counts_by_reward)

    def make_behaviour(self, count_share: float = 0.0) -> Scorer:
        """Return the estimated log-probabilities of the logging policy.

        It is blended like the policy, whose importance weights would otherwise be inflated on frequent transitions.
        """
        return self._blend(self._make_scorer("behaviour"), count_share, is_reward_weighted=False)

    def _blend(self, scorer: Scorer, count_share: float, is_reward_weighted: bool) -> Scorer:
        if not count_share:
            return scorer
        return blend_with_counts(scorer, count_transitions(self.train, is_reward_weighted), count_share)

    def _make_scorer(self, network_name: str) -> Scorer:
        model = self.get_model()
        if isinstance(model, HistoryModel):
            return make_policy_scorer(model, self.get_params(), behaviour=network_name == "behaviour")
        params = self._restore_params(f"/{network_name}", get_abstract_params(model)[network_name])
        abstract_embeddings = jax.ShapeDtypeStruct((model.items, EMBEDDING_WIDTH), "float32")
        embeddings = self.checkpoint.restore_row(f"{self.stage_name}/collector", abstract_embeddings, self.row)
        return make_frame_scorer(model, network_name, params, embeddings)

    def _restore_params(self, path: str, abstract_params: Params) -> Params:
        return self.checkpoint.restore_row(f"{self.stage_name}/learner/params{path}", abstract_params, self.row)
