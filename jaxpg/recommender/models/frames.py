"""A log in the form that RecNN's updater takes: a state is the last ten items' fixed embeddings and ratings."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse
from scipy.sparse.linalg import svds

from jaxpg.errors import UserError
from jaxpg.networks.published import RecNNModel
from jaxpg.recommender.data.features import ItemFeatures
from jaxpg.recommender.data.interactions import UNKNOWN, Histories, Interactions, find_codes
from jaxpg.recommender.evaluation.ranking import Scorer
from jaxpg.types import Params, PRNGKey
from jaxpg.updaters.published.recnn import Transitions

FRAME_SIZE = 10
EMBEDDING_WIDTH = 128
STATE_SIZE = FRAME_SIZE * (EMBEDDING_WIDTH + 1)

type Embeddings = Float[np.ndarray, "items width"]


def compute_svd_embeddings(train: Interactions, width: int = EMBEDDING_WIDTH) -> Embeddings:
    """Return V·√Σ from the truncated SVD of the users × items rewards, with a root mean square of 1."""
    shape = (train.user[-1] + 1, train.item_count)
    rewards = sparse.csr_array((train.reward.astype(np.float32), (train.user, train.item)), shape)
    singular_values, right_vectors = _compute_truncated_svd(rewards, width)
    return _pad_and_scale(right_vectors.T * np.sqrt(singular_values), width)


def compute_feature_embeddings(train: Interactions, features: ItemFeatures, width: int = EMBEDDING_WIDTH) -> Embeddings:
    """Return the item features, projected onto their top `width` singular vectors if they are wider than that."""
    matrix = features.matrix
    values = matrix.toarray() if matrix.shape[1] <= width else matrix @ _compute_truncated_svd(matrix, width)[1].T
    rows = find_codes(train.vocabulary.items, features.items)
    return _pad_and_scale(values[rows] * (rows != UNKNOWN)[:, None], width)


def _compute_truncated_svd(matrix: sparse.csr_array, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `rank` singular values, largest first, and the right singular vectors as rows."""
    if min(matrix.shape) <= rank:
        _, singular_values, right_vectors = np.linalg.svd(matrix.toarray(), full_matrices=False)
    else:
        generator = np.random.default_rng(0)
        _, singular_values, right_vectors = svds(matrix, rank, rng=generator, return_singular_vectors="vh")
    order = np.argsort(-singular_values)
    return singular_values[order], right_vectors[order]


def _pad_and_scale(embeddings: np.ndarray, width: int) -> Embeddings:
    padded = np.pad(embeddings, [(0, 0), (0, width - embeddings.shape[1])])
    return (padded / np.sqrt(np.mean(padded**2))).astype(np.float32)


def rescale_ratings(stars: np.ndarray) -> np.ndarray:
    """Return RecNN's reward for a number of stars."""
    return 2 * (stars - 2.5)


def find_target_rows(train: Interactions) -> Int[np.ndarray, " targets"]:
    """Return the rows that follow a whole frame of their user's rows. Raises UserError if there are none."""
    rows = FRAME_SIZE + np.flatnonzero(train.user[FRAME_SIZE:] == train.user[:-FRAME_SIZE])
    if not len(rows):
        raise UserError(f"RecNN needs users with more than {FRAME_SIZE} training rows. Leave out --as-published.")
    return rows


class FrameArrays(NamedTuple):
    """What `FrameSampler` reads on the device."""

    embeddings: Float[Array, "items width"]
    item: Int[Array, " rows"]
    rating: Float[Array, " rows"]
    is_last: Bool[Array, " rows"]
    target_rows: Int[Array, " targets"]

    @classmethod
    def from_interactions(cls, train: Interactions, embeddings: Embeddings) -> Self:
        is_last = np.roll(train.is_first, -1)
        arrays = (embeddings, train.item, rescale_ratings(train.reward), is_last, find_target_rows(train))
        return cls(*jax.device_put(arrays))


@dataclass(frozen=True)
class FrameSampler:
    """Samples RecNN's transitions uniformly."""

    rows_per_update: int = 1270

    def sample_batch(self, arrays: FrameArrays, key: PRNGKey, update_index: Array | int) -> Transitions:
        """Return the batch of one update, which depends only on `key` and `update_index`."""
        rows = jax.random.choice(jax.random.fold_in(key, update_index), arrays.target_rows, (self.rows_per_update,))
        frame_rows = rows[:, None] + jnp.arange(-FRAME_SIZE, 0)[None]
        state, next_state = (
            _make_states(arrays.embeddings[arrays.item[frame]], arrays.rating[frame])
            for frame in (frame_rows, frame_rows + 1)
        )
        done = arrays.is_last[rows].astype(state.dtype)
        return Transitions(state, arrays.item[rows], arrays.rating[rows], next_state, done)


def make_frame_states(embeddings: Embeddings, histories: Histories) -> Float[Array, "n features"]:
    """Return the state of each history. A short history is padded with zeros at its start."""
    rows = histories.stop[:, None] + np.arange(-FRAME_SIZE, 0)
    is_in_history, rows = rows >= histories.start[:, None], np.maximum(rows, 0)
    item, rating = histories.interactions.item[rows], rescale_ratings(histories.interactions.reward[rows])
    return _make_states(embeddings[item] * is_in_history[..., None], rating * is_in_history)


def make_frame_scorer(model: RecNNModel, network_name: str, params: Params, embeddings: Embeddings) -> Scorer:
    """Return a scorer that gives the log-probabilities of RecNN's `policy` or `behaviour` network with `params`."""
    params = jax.device_put(params)
    compute_log_probs = jax.jit(lambda params, states: jax.nn.log_softmax(model.logits(network_name, params, states)))
    return lambda histories: np.asarray(compute_log_probs(params, make_frame_states(embeddings, histories)))


def _make_states(embeddings: Array | np.ndarray, ratings: Array | np.ndarray) -> Array:
    return jnp.concatenate([embeddings.reshape(len(ratings), -1), ratings], -1)
