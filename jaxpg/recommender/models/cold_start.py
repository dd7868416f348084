"""Embeddings for items without interactions, by regression on their features (Gantner et al., 2010)."""

import numpy as np
from jaxtyping import Float, Int

from jaxpg.recommender.data.features import ItemFeatures
from jaxpg.recommender.data.interactions import UNKNOWN, Interactions, find_codes
from jaxpg.types import Params

MAX_REGRESSION_ITEMS = 10_000
RIDGE_PENALTIES = np.logspace(-2, 4, 13)


def impute_cold_items(params: Params, train: Interactions, features: ItemFeatures) -> Params:
    """Predict the embedding and bias of each item that has features but no row in `train`.

    Args:
        params: The parameters of a `HistoryModel` that was trained on `train`.
        train: The training rows. Their catalogue includes the items of `features`.
        features: The item features.

    Returns:
        `params`, with those items' rows of `item_embedding` and `item_bias` replaced.
    """
    feature_rows, row_counts = find_codes(train.vocabulary.items, features.items), train.item_row_counts
    cold_items = np.flatnonzero((feature_rows != UNKNOWN) & (row_counts == 0))
    warm_items = np.flatnonzero((feature_rows != UNKNOWN) & (row_counts > 0))
    table = np.column_stack([params["item_embedding"], params["item_bias"]])
    if not (len(cold_items) and len(warm_items) and np.isfinite(table).all()):
        return params
    warm_items = warm_items[np.argsort(-row_counts[warm_items], kind="stable")[:MAX_REGRESSION_ITEMS]]
    inputs = features.matrix[feature_rows[warm_items]].toarray().astype(np.float64)
    coefficients, intercept = _fit_ridge(inputs, table[warm_items], row_counts[warm_items])
    table[cold_items] = features.matrix[feature_rows[cold_items]] @ coefficients.astype(table.dtype) + intercept
    return params | {"item_embedding": table[:, :-1], "item_bias": table[:, -1]}


def _fit_ridge(
    inputs: Float[np.ndarray, "n features"], targets: Float[np.ndarray, "n outputs"], counts: Int[np.ndarray, " n"]
) -> tuple[Float[np.ndarray, "features outputs"], Float[np.ndarray, " outputs"]]:
    """Fit a ridge regression weighted by `counts`, with the penalty that has the lowest leave-one-out error."""
    weights = counts / counts.mean()
    input_mean, target_mean = np.average(inputs, 0, weights), np.average(targets, 0, weights)
    scale = np.sqrt(weights)[:, None]
    inputs, targets = scale * (inputs - input_mean), scale * (targets - target_mean)
    eigenvalues, eigenvectors = np.linalg.eigh(inputs.T @ inputs)
    rotated = inputs @ eigenvectors
    projections = rotated.T @ targets

    def compute_leave_one_out_error(penalty: float) -> float:
        leverage = rotated**2 @ (1 / (eigenvalues + penalty))
        residuals = targets - rotated @ (projections / (eigenvalues + penalty)[:, None])
        return float(np.sum((residuals / (1 - leverage)[:, None]) ** 2))

    penalty = min(RIDGE_PENALTIES, key=compute_leave_one_out_error)
    coefficients = eigenvectors @ (projections / (eigenvalues + penalty)[:, None])
    return coefficients, target_mean - input_mean @ coefficients
