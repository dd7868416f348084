"""How often the recommender's off-policy intervals cover the true value, on simulated logs of several shapes."""

from typing import NamedTuple

import numpy as np

from jaxpg.recommender.evaluation.offpolicy import estimate_policy_value

ITEM_COUNT, SLATE_SIZE, MAX_SESSION_LENGTH = 50, 10, 20
ESTIMATORS = ("ips", "snips", "doubly_robust")


class LogShape(NamedTuple):
    """A distribution of logs.

    Attributes:
        rows_per_user: The mean length of a history. Lengths are geometric, unless a history `ends_at_click`.
        skew: Item i is logged with a probability proportional to (i + 1)^-skew. The served items are the rarest.
        click_rate: The mean click rate of the served items, twice that of the others.
        user_effect: Each user's click rates are scaled by a uniform factor within 1 ± this.
    """

    user_count: int
    rows_per_user: int
    skew: float = 0.0
    click_rate: float = 0.2
    user_effect: float = 0.0
    ends_at_click: bool = False


LOG_SHAPES = {
    "sessions that end at a click": LogShape(300, MAX_SESSION_LENGTH, ends_at_click=True),
    "many users, one row each": LogShape(3000, 1),
    "skewed logging": LogShape(10_000, 1, skew=1.5),
    "very skewed logging": LogShape(3000, 1, skew=2.5),
    "skewed logging, rare clicks": LogShape(3000, 1, skew=1.0, click_rate=0.01),
    "300 unequal users": LogShape(300, 10, skew=0.5, user_effect=0.9),
    "12 unequal users": LogShape(12, 250, skew=0.5, user_effect=0.9),
    "4 unequal users": LogShape(4, 750, user_effect=0.9),
}


def measure_coverage(shape_name: str, log_count: int = 400, seed: int = 0) -> dict[str, float]:
    """Return each estimator's coverage, the median relative width of SNIPS's interval and the fraction too thin."""
    shape, generator = LOG_SHAPES[shape_name], np.random.default_rng(seed)
    logging_policy = (np.arange(ITEM_COUNT) + 1.0) ** -shape.skew
    logging_policy /= logging_policy.sum()
    is_served = np.arange(ITEM_COUNT) >= ITEM_COUNT - SLATE_SIZE
    item_rates = (
        shape.click_rate
        * np.where(is_served, 1, 0.5)
        * np.linspace(0.5, 1.5, SLATE_SIZE)[np.arange(ITEM_COUNT) % SLATE_SIZE]
    )
    true_value = item_rates[is_served].mean()
    is_covered, widths, is_thin = [], [], []
    for _ in range(log_count):
        lengths = (
            np.full(shape.user_count, shape.rows_per_user)
            if shape.ends_at_click
            else generator.geometric(1 / shape.rows_per_user, shape.user_count)
        )
        user = np.repeat(np.arange(shape.user_count), lengths)
        item = generator.choice(ITEM_COUNT, len(user), p=logging_policy)
        user_factor = 1 + shape.user_effect * generator.uniform(-1, 1, shape.user_count)
        click = (generator.random(len(user)) < item_rates[item] * user_factor[user]).astype(float)
        if shape.ends_at_click:
            sessions = click.reshape(shape.user_count, -1)
            is_logged = (sessions.cumsum(1) - sessions).ravel() == 0
            user, item, click = user[is_logged], item[is_logged], click[is_logged]
        # The reward model is deliberately wrong: it predicts the unserved items' rate for all.
        prediction = np.full(len(user), shape.click_rate / 2)
        value = estimate_policy_value(
            click, is_served[item] / SLATE_SIZE, logging_policy[item], prediction, prediction, user=user
        )
        is_covered.append([x.low <= true_value <= x.high for x in (value.ips, value.snips, value.doubly_robust)])
        widths.append((value.snips.high - value.snips.low) / true_value)
        is_thin.append(value.too_thin is not None)
    coverage = dict(zip(ESTIMATORS, np.array(is_covered, float).mean(0).tolist(), strict=True))
    return coverage | {"relative_width": float(np.nanmedian(widths)), "too_thin": float(np.mean(is_thin))}
