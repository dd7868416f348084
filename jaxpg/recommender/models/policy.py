"""The history network applied to a log: its sizes, its scores, and its initialization from an earlier model."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxpg.errors import UserError
from jaxpg.recommender.data.interactions import UNKNOWN, Histories, Interactions, Vocabulary, find_codes, find_indices
from jaxpg.recommender.evaluation.ranking import Scorer, Scores
from jaxpg.recommender.models.history import Events, HistoryModel
from jaxpg.types import Params

_ITEM_PARAMS = ("item_embedding", "item_bias", "behaviour_embedding", "behaviour_bias")


def make_history_model(
    train: Interactions, width: int = HistoryModel.width, window: int = HistoryModel.window
) -> HistoryModel:
    """Return the model for a log. The context is standardized with the statistics of `train`."""
    numbers = np.ma.masked_invalid(train.numbers)
    mean, std = (np.ma.filled(statistic(0, dtype=np.float64), 0) for statistic in (numbers.mean, numbers.std))
    return HistoryModel(
        items=train.item_count,
        width=width,
        window=window if train.has_users else 1,
        behaviour_head=train.propensity is None,
        levels=len(train.vocabulary.levels),
        centres=tuple(mean.tolist()),
        spreads=tuple(np.where(std > 0, std, 1).tolist()),
    )


def make_policy_scorer(model: HistoryModel, params: Params, behaviour: bool = False) -> Scorer:
    """Return a scorer that gives the log-probabilities of the policy, or with `behaviour` of the behaviour head."""
    params = jax.device_put(params)

    def score_items(histories: Histories) -> Scores:
        count = len(histories)
        padded_histories = histories[np.arange(_round_batch_size(count)) % count]
        events = _get_latest_events(padded_histories, model.window)
        return np.asarray(_compute_log_probs(model, behaviour, params, events))[:count]

    return score_items


def _round_batch_size(count: int) -> int:
    """Round up to a power of two, and small batches to 64, so that few shapes are compiled."""
    return count if count.bit_count() == 1 else max(2 ** count.bit_length(), 64 if count > 8 else 8)


def _get_latest_events(histories: Histories, window: int) -> Events:
    """Return windows that end where each history does. A short history is padded with first rows."""
    rows = np.maximum(histories.stop + np.arange(1 - window, 1)[:, None], histories.start)
    item, reward = histories.interactions.item[rows - 1], histories.interactions.reward[rows - 1]
    return Events(item, reward, rows == histories.start, histories.numbers[None], histories.categories[None])  # type: ignore[arg-type]


@partial(jax.jit, static_argnums=(0, 1))
def _compute_log_probs(model: HistoryModel, behaviour: bool, params: Params, events: Events) -> Float[Array, "n items"]:
    head = model.get_behaviour_head(params) if behaviour else model.get_policy_head(params)
    return jax.nn.log_softmax(head.compute_logits(model.compute_last_states(params, events)))


def transfer_params(target: Params, vocabulary: Vocabulary, earlier: Params, earlier_vocabulary: Vocabulary) -> Params:
    """Copy an earlier model's parameters into `target`, matching items and context by id.

    Args:
        target: Parameters for `vocabulary`. They are kept for new items and new context.
        vocabulary: The ids of the new model.
        earlier: The earlier model's parameters.
        earlier_vocabulary: The ids of the earlier model.

    Raises:
        UserError: The widths differ.
    """
    width, earlier_width = target["item_embedding"].shape[1], earlier["item_embedding"].shape[1]
    if width != earlier_width:
        raise UserError(
            f"The earlier model has width {earlier_width} and this one {width}. Pass --width {earlier_width}."
        )
    source_rows = dict.fromkeys(_ITEM_PARAMS, find_codes(vocabulary.items, earlier_vocabulary.items)) | {
        "level_embedding": find_indices(vocabulary.levels, earlier_vocabulary.levels),
        "number_embedding": find_indices(vocabulary.numbers, earlier_vocabulary.numbers),
    }
    params = dict(target)
    for name in target.keys() & earlier.keys():
        if name in source_rows:
            is_known = source_rows[name] != UNKNOWN
            params[name] = np.array(target[name])
            params[name][is_known] = np.asarray(earlier[name])[source_rows[name][is_known]]
        else:
            params[name] = earlier[name]
    return params
