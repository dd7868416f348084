"""The training defaults that have no flag. A run stores them, so that a resume is not affected when they change."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxpg.recommender.data.interactions import Interactions

MIN_UPDATE_COUNT = 500
MIN_EPOCH_COUNT = 2
MAX_DEFAULT_BUDGET = 4_000_000
LARGE_CATALOGUE_ITEMS = 2048
FULL_DECAY_UPDATES_PER_EPOCH = 200
# With estimated propensities, 0.5 and above rank worse on MovieLens, and 1 worse than popularity.
IMITATION_STRENGTHS = (0.0, 0.25)


@dataclass(frozen=True)
class Recipe:
    """Training defaults.

    Attributes:
        epoch_count: The default budget, in passes over the training rows.
        max_exact_items: The largest catalogue that has an exact softmax by default.
        max_weight_decay: AdamW's weight decay on a small log.
        feedback_strengths: The strengths to search if the log has negative feedback but no propensities.
        masks_seen_items: Whether training excludes a user's seen items from the softmax where serving does.
        weights_counts_by_reward: Whether the blended transition counts are weighted by reward.
        splits_impressions_by_time: Whether `--split auto` avoids leave-last-out for a log of impressions.
        reports_time_split: Whether a leave-last-out run also trains a model for a global time split.
    """

    epoch_count: int = 14
    max_exact_items: int = 1024
    max_weight_decay: float = 0.25
    feedback_strengths: Sequence[float] = (0.0, 0.25, 0.5, 1.0)
    masks_seen_items: bool = True
    weights_counts_by_reward: bool = True
    splits_impressions_by_time: bool = True
    reports_time_split: bool = True

    def compute_budget(self, row_count: int, rows_per_update: int) -> int:
        """Return the default number of training rows in each fit, for a log of `row_count` training rows."""
        budget = min(self.epoch_count * row_count, MAX_DEFAULT_BUDGET)
        return max(MIN_UPDATE_COUNT * rows_per_update, budget, MIN_EPOCH_COUNT * row_count)

    def compute_weight_decay(self, row_count: int, rows_per_update: int) -> float:
        """Return the weight decay. On a large log it is lower, so that a rare item is not forgotten within a pass."""
        return self.max_weight_decay * min(1.0, FULL_DECAY_UPDATES_PER_EPOCH * rows_per_update / row_count)

    def count_negatives(self, item_count: int) -> int:
        """Return the default size of the sampled softmax, or 0 for the exact one."""
        return 0 if item_count <= self.max_exact_items else 512 if item_count <= LARGE_CATALOGUE_ITEMS else 1024

    def list_strengths(self, train: Interactions) -> Sequence[float]:
        """Return the exponents of π/β to search."""
        if train.propensity is not None:
            return (1.0,)
        return self.feedback_strengths if train.has_negative_feedback else IMITATION_STRENGTHS


FORMAT_1_RECIPE = Recipe(
    epoch_count=24,
    max_exact_items=2048,
    max_weight_decay=0.0,
    feedback_strengths=IMITATION_STRENGTHS,
    masks_seen_items=False,
    weights_counts_by_reward=False,
    splits_impressions_by_time=False,
    reports_time_split=False,
)
"""The defaults of the run directories that store no recipe."""
