"""Sampling slates without replacement (the Plackett–Luce model), and each item's probability at its position."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from jaxpg.recommender.data.interactions import UNKNOWN
from jaxpg.recommender.evaluation.ranking import Scores

MAX_SLATE_SIZE = 100
MIN_EXACT_ITEMS = 128
MIN_LOG_RATIO = -60.0
"""No eligible item is less probable than the most probable one by more than this."""
_MIN_LOG_TIME = -9.0
_MAX_COEFFICIENTS_PER_BLOCK = 2**16

type Polynomials = Float[np.ndarray, "k n nodes"]


class Slates(NamedTuple):
    """Items in the order drawn. Where fewer than k are eligible, the rest are UNKNOWN with a propensity of 0."""

    item: Int[np.ndarray, "n k"]
    propensity: Float[np.ndarray, "n k"]


def sample_slates(scores: Scores, k: int, generator: np.random.Generator) -> Slates:
    """Draw k distinct items for each row of `scores`, each with a probability proportional to exp(score).

    Args:
        scores: Log-probabilities, up to a constant; -inf for an item that is not eligible.
        k: The slate size, at most the number of items.
        generator: The source of randomness.
    """
    is_eligible = np.isfinite(scores)
    best_scores = np.max(scores, 1, keepdims=True, where=is_eligible, initial=np.finfo(np.float32).min)
    probability = np.exp(np.maximum(scores - best_scores.astype(np.float64), MIN_LOG_RATIO)) * is_eligible
    probability /= np.maximum(probability.sum(1, keepdims=True), 1)
    with np.errstate(divide="ignore"):
        arrival_times = generator.standard_exponential(scores.shape) / probability
    first_k = np.argpartition(arrival_times, k - 1, axis=1)[:, :k]
    item = np.take_along_axis(first_k, np.take_along_axis(arrival_times, first_k, 1).argsort(1), 1)
    propensity = compute_position_probabilities(probability, item)
    return Slates(np.where(np.take_along_axis(is_eligible, item, 1), item, UNKNOWN), propensity)


def compute_position_probabilities(
    probability: Float[np.ndarray, "n items"], item: Int[np.ndarray, "n k"]
) -> Float[np.ndarray, "n k"]:
    """Return the marginal probability that `item[:, j]` is at position j of a slate drawn without replacement.

    Drawing without replacement is sorting independent exponential arrival times with rates p. So item i is at the
    0-based position j with probability

        ∫ pᵢ·exp(−pᵢt) · P(exactly j other items arrive before t) dt.

    That P is the coefficient of zʲ in Π(exp(−pt) + z·(1 − exp(−pt))) over the other items. The trapezoidal rule in
    log t converges exponentially. Beyond the most probable max(MIN_EXACT_ITEMS, 8k) items, the remainder is replaced
    by equally probable items with the same first two moments.

    Args:
        probability: p, with rows that sum to 1, or to 0 if no item is eligible.
        item: Distinct items in each row.
    """
    k = item.shape[1]
    slate_rates = np.take_along_axis(probability, item, 1)
    other_rates = probability.copy()
    np.put_along_axis(other_rates, item, 0, 1)
    exact_count = min(max(MIN_EXACT_ITEMS, 8 * k), probability.shape[1])
    other_rates = -np.partition(-other_rates, exact_count - 1, axis=1)
    head_rates, tail_rates = other_rates[:, :exact_count], other_rates[:, exact_count:]
    tail_mass = tail_rates.sum(1)
    tail_count = np.maximum(np.rint(tail_mass**2 / np.maximum(np.sum(tail_rates**2, 1), np.finfo(float).tiny)), 1)

    # Until the slate is full, arrivals have at least the total rate of all but the k − 1 most probable items.
    leading_rates = -np.sort(-np.hstack([slate_rates, head_rates]), 1)
    remaining_rates = np.cumsum(leading_rates[:, ::-1], 1)[:, ::-1][:, :k] + tail_mass[:, None]
    slowest_rate = np.min(remaining_rates, 1, where=remaining_rates > 0, initial=1.0)
    max_log_time = np.log((k + 6 * np.sqrt(k) + 20) / slowest_rate)
    step = min(0.3, k**-0.5)
    block_size = max(int(_MAX_COEFFICIENTS_PER_BLOCK * step / (k * (max_log_time.max() - _MIN_LOG_TIME))), 1)
    result = np.empty(item.shape)
    for start in range(0, len(item), block_size):
        block = slice(start, start + block_size)
        times = np.exp(np.arange(_MIN_LOG_TIME, max_log_time[block].max() + step, step))[None]
        arrivals = _compute_binomial(tail_count[block, None], (tail_mass / tail_count)[block, None] * times, k)
        for rates in head_rates[block].T:
            arrivals = _add_item(arrivals, rates[:, None] * times)
        result[block] = step * _integrate_positions(arrivals, slate_rates[block].T[..., None] * times[None])
    result[:, 0] = slate_rates[:, 0]
    return np.minimum(result, 1)


def _compute_binomial(count: np.ndarray, hazard: Float[np.ndarray, "n nodes"], k: int) -> Polynomials:
    """Return the probabilities that 0 to k − 1 of `count` items have arrived, given each item's pt."""
    arrived = np.arange(k)[:, None, None]
    waiting = np.maximum(count - arrived, 0)
    log_combinations = special.gammaln(count + 1) - special.gammaln(arrived + 1) - special.gammaln(waiting + 1)
    log_probability = log_combinations + special.xlogy(arrived, -np.expm1(-hazard)) - waiting * hazard
    return np.exp(log_probability) * (arrived <= count)


def _add_item(arrivals: Polynomials, hazard: Float[np.ndarray, "n nodes"]) -> Polynomials:
    """Return the distribution of the number of arrivals with one more item."""
    result = arrivals * np.exp(-hazard)
    result[1:] -= arrivals[:-1] * np.expm1(-hazard)
    return result


def _integrate_positions(arrivals: Polynomials, hazards: Polynomials) -> Float[np.ndarray, "n k"]:
    """Sum the integrand over the nodes, given the `arrivals` of the items outside the slate and the slate's pt."""
    later_arrivals = [np.zeros_like(arrivals)]
    later_arrivals[0][0] = 1
    for hazard in hazards[:0:-1]:
        later_arrivals.append(_add_item(later_arrivals[-1], hazard))
    sums = []
    for position, hazard in enumerate(hazards):
        exact_count_probability = np.sum(arrivals[: position + 1] * later_arrivals.pop()[position::-1], 0)
        sums.append(np.sum(hazard * np.exp(-hazard) * exact_count_probability, 1))
        arrivals = _add_item(arrivals, hazard)
    return np.stack(sums, 1)
