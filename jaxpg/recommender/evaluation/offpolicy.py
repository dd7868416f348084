"""The expected reward per displayed item of a target policy, estimated from rows that another policy logged."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

type RowValues = Float[np.ndarray, " rows"]

CONFIDENCE = 0.95
MIN_EFFECTIVE_SAMPLE_SIZE = 100
MIN_REWARDED_ROWS = 10
MIN_USERS = 10
MAX_MEAN_WEIGHT_FACTOR = 2
MAX_UNSUPPORTED_FRACTION = 0.1


class Estimate(NamedTuple):
    """A point estimate and its confidence interval."""

    value: float
    low: float
    high: float


class OffPolicyValue(NamedTuple):
    """Estimates of one value, and their diagnostics. The field names are the keys of `off_policy` in summary.json.

    Attributes:
        logging_policy: The mean logged reward on the same rows.
        effective_sample_size: (Σw)²/Σw², before any cap on the weights, like `largest_weight`.
        too_thin: Why the estimates are unreliable, or None.
    """

    ips: Estimate
    snips: Estimate
    doubly_robust: Estimate
    logging_policy: Estimate
    effective_sample_size: float
    largest_weight: float
    rows: int
    too_thin: str | None


def estimate_policy_value(
    reward: RowValues,
    probability: RowValues,
    propensity: RowValues,
    predicted_reward: RowValues,
    predicted_value: RowValues,
    *,
    cap: float = np.inf,
    user: Int[np.ndarray, " rows"] | None = None,
) -> OffPolicyValue:
    """Estimate the target policy's mean reward. With w = min(probability/propensity, cap):

        IPS = mean w·r,   SNIPS = Σ w·r / Σ w,   doubly robust = mean (v̂ + w·(r − r̂))

    Importance weights are skewed: the rows that matter most are those that a sample most often lacks, and then both
    the estimate and its standard error are too low. So each end of an interval allows for one more row with the
    largest weight and the most extreme reward, after Fay and Feuer (1997), and for any significant shortfall of the
    mean weight below 1, which is probability on items that the log never displays.

    Args:
        reward: r, the logged reward.
        probability: The target policy's probability of the logged item.
        propensity: The logging policy's probability of the logged item.
        predicted_reward: r̂, a reward model's prediction for the logged item.
        predicted_value: v̂, the expectation of that prediction under the target policy.
        cap: The maximum weight.
        user: Each row's user. Users are independent, and one user's rows need not be. By default all rows are.
    """
    if len({array.shape for array in (reward, probability, propensity, predicted_reward, predicted_value)}) > 1:
        raise ValueError("reward, probability, propensity and the predictions must have one shape")
    row_count = len(reward)
    uncapped = probability.astype(np.float64) / propensity
    weight = np.minimum(uncapped, cap)
    cluster = np.arange(row_count) if user is None else np.unique(user, return_inverse=True)[1]
    unsupported = max(float(1 - weight.mean() - _compute_margin(weight, cluster, 0.0)), 0.0)

    def make_estimate(terms: RowValues, reference: float, row_weight: float, missing_weight: float) -> Estimate:
        """`reference` is the reward that the estimator implicitly assigns to weight that is not in the sample."""
        if np.isnan(mean := float(terms.mean())):
            return Estimate(mean, float(reward.min()), float(reward.max()))
        low, high = (
            (row_weight + missing_weight) * gap + _compute_margin(terms, cluster, row_weight * gap)
            for gap in (max(reference - reward.min(), 0), max(reward.max() - reference, 0))
        )
        return Estimate(mean, float(mean - low), float(mean + high))

    # If the target policy displays no logged item, SNIPS is NaN and the log is reported as too thin.
    with np.errstate(invalid="ignore", divide="ignore"):
        snips = np.sum(weight * reward) / weight.sum()
        snips_terms = snips + weight * (reward - snips) / weight.mean()  # the delta method
        robust_terms = predicted_value + weight * (reward - predicted_reward)
        effective_size = float(np.nan_to_num(uncapped.sum() ** 2 / np.sum(uncapped**2)))
        row_weight = weight.max() / row_count
        return OffPolicyValue(
            ips=make_estimate(weight * reward, 0.0, row_weight, unsupported),
            snips=make_estimate(snips_terms, snips, row_weight / weight.mean(), unsupported),
            doubly_robust=make_estimate(robust_terms, float(predicted_value.mean()), row_weight, unsupported),
            logging_policy=make_estimate(reward, float(reward.mean()), 1 / row_count, 0.0),
            effective_sample_size=effective_size,
            largest_weight=float(uncapped.max()),
            rows=row_count,
            too_thin=_diagnose_sample(uncapped, reward, effective_size, int(cluster.max()) + 1, unsupported),
        )


def _compute_margin(terms: RowValues, cluster: Int[np.ndarray, " rows"], extra_error: float) -> float:
    """Return the half-width of a t interval for the mean of `terms`: by cluster, but no less than by row."""
    margins = []
    residuals = terms - terms.mean()
    for sums, sizes in ((residuals, np.ones(len(terms))), (np.bincount(cluster, residuals), np.bincount(cluster))):
        if len(sums) > 1:
            # The jackknife and the effective number of clusters allow for a few users with most of the rows.
            variance = np.sum((sums / (len(terms) - sizes)) ** 2) * (len(sums) - 1) / len(sums)
            degrees_of_freedom = max(len(terms) ** 2 / np.sum(sizes**2.0) - 1, 1)
            margins.append(stats.t.ppf((1 + CONFIDENCE) / 2, degrees_of_freedom) * np.sqrt(variance + extra_error**2))
    return float(max(margins, default=np.inf))


def _diagnose_sample(
    weight: RowValues, reward: RowValues, effective_size: float, user_count: int, unsupported: float
) -> str | None:
    if effective_size < MIN_EFFECTIVE_SAMPLE_SIZE:
        return f"the effective sample size of the {len(weight):,} rows is only {effective_size:.1f}"
    is_mean_plausible = 1 / MAX_MEAN_WEIGHT_FACTOR <= weight.mean() <= MAX_MEAN_WEIGHT_FACTOR
    if not is_mean_plausible or unsupported > MAX_UNSUPPORTED_FRACTION:
        return (
            f"the weights average {weight.mean():.2g}, not 1: the log lacks served items, or its propensities are wrong"
        )
    if (rewarded_count := np.count_nonzero(reward * weight)) < MIN_REWARDED_ROWS:
        return f"only {rewarded_count} rows have both a served item and a reward"
    if user_count < MIN_USERS:
        return f"the rows come from only {user_count} users"
    return None
