"""Train, validation and test splits. No split divides an event or holds out a row that a warm start has seen."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxpg.errors import UserError
from jaxpg.recommender.data.interactions import Interactions, RowMask

type SplitMethod = Literal["last", "time"]

MIN_HISTORY_EVENTS = 3
MAX_Z_SCORE = 4


@dataclass(frozen=True, eq=False)
class Split:
    """A partition of a log. Within each user, training rows precede validation rows, which precede test rows."""

    interactions: Interactions
    is_validation: RowMask
    is_test: RowMask
    description: str
    method: Literal["last", "time", "user"]

    @property
    def is_train(self) -> RowMask:
        return ~(self.is_validation | self.is_test)


def select_split_method(interactions: Interactions, has_test_from: bool = False) -> SplitMethod:
    """Return the default method: `last` for long histories of positive feedback, and otherwise `time`.

    In a log of impressions a history often ends because of its last reward, as a session ends at a click.
    Leave-last-out would then select the test rows by their outcome.
    """
    if has_test_from or is_impression_log(interactions) or interactions.is_inherited is not None:
        return "time"
    return "last" if has_long_histories(interactions) else "time"


def is_impression_log(interactions: Interactions) -> bool:
    """Return whether the log records what was displayed, and not only what users chose."""
    return interactions.propensity is not None or interactions.has_negative_feedback


def is_selected_by_reward(split: Split) -> bool:
    """Return whether the rewards of a leave-last-out split's test rows differ from the others' beyond chance."""
    reward, is_test = split.interactions.reward, split.is_test
    standard_error = reward.std() * np.sqrt(1 / is_test.sum() + 1 / (~is_test).sum())
    return (
        split.method == "last" and abs(reward[is_test].mean() - reward[~is_test].mean()) > MAX_Z_SCORE * standard_error
    )


def has_long_histories(interactions: Interactions) -> bool:
    """Return whether users with at least MIN_HISTORY_EVENTS events have half of the log's events."""
    event_counts = np.bincount(interactions.user[interactions.is_event_start])
    return bool(event_counts[event_counts >= MIN_HISTORY_EVENTS].sum() >= event_counts.sum() / 2)


def split_log(
    interactions: Interactions, method: SplitMethod | None = None, test_from: float | None = None, fraction: float = 0.1
) -> Split:
    """Split a log.

    Args:
        interactions: The log.
        method: `last` for `leave_last_out`, `time` for `split_by_time`, or None for `select_split_method`.
        test_from: The start of the test period, in seconds since 1970.
        fraction: The fraction of rows in each held-out part of a time split.
    """
    if method == "last" and test_from is not None:
        raise UserError("--test-from splits at a time, but --split last splits each user's history. Give only one.")
    if (method or select_split_method(interactions, test_from is not None)) == "last":
        return leave_last_out(interactions)
    return split_by_time(interactions, test_from, fraction)


def find_unseen_rows(interactions: Interactions) -> RowMask:
    """Return the rows that may be held out: those whose event follows all of its user's inherited rows."""
    if interactions.is_inherited is None:
        return np.ones(len(interactions), bool)
    inherited = np.flatnonzero(interactions.is_inherited)
    last_inherited = np.full(interactions.user[-1] + 1, -1)
    np.maximum.at(last_inherited, interactions.user[inherited], inherited)
    is_unseen = interactions.event_start > last_inherited[interactions.user]
    if not is_unseen.any():
        raise UserError(
            "The earlier model was trained on all of this log, so no row can be held out to evaluate it. Give a "
            "--log with newer rows."
        )
    return is_unseen


def leave_last_out(interactions: Interactions) -> Split:
    """Test on each user's last event and validate on the one before it. Shorter histories are only trained on."""
    starts = np.flatnonzero(interactions.is_event_start)
    is_first, is_unseen = interactions.is_first[starts], find_unseen_rows(interactions)[starts]
    is_test = np.roll(is_first, -1) & ~is_first & np.roll(~is_first & is_unseen, 1)
    if not is_test.any():
        raise UserError("No user has a training event followed by two to hold out. Use --split time.")
    lengths = np.diff(starts, append=len(interactions))
    description = "each user's last event tests, the one before it validates"
    return Split(
        interactions, np.repeat(np.roll(is_test, -1), lengths), np.repeat(is_test, lengths), description, "last"
    )


def split_by_time(interactions: Interactions, test_from: float | None = None, fraction: float = 0.1) -> Split:
    """Test on the rows from `test_from` on, by default the latest `fraction`, and validate on the `fraction` before.

    A log with too few distinct times, such as one day's rows with only a date, is split between random users.
    """
    if test_from is not None and not interactions.has_times:
        raise UserError("--test-from needs times, and the log has none. Name their column with --time-column.")
    is_unseen, time = find_unseen_rows(interactions), interactions.time[interactions.event_start]
    unseen_times = time[is_unseen]
    if test_from is None and not ((unseen_times > unseen_times.min()) & (unseen_times < unseen_times.max())).any():
        return _split_by_user(interactions, is_unseen, fraction)
    is_test = is_unseen & (time >= (_find_threshold(unseen_times, fraction, 2) if test_from is None else test_from))
    is_earlier = is_unseen & ~is_test
    # A warm start has inherited rows to train on, so it may hold out even the earliest new rows.
    is_validation = is_earlier & (time >= _find_threshold(time[is_earlier], fraction, int(is_unseen.all())))
    return _make_split(interactions, is_validation, is_test, "time")


def _split_by_user(interactions: Interactions, is_unseen: RowMask, fraction: float) -> Split:
    key = np.random.default_rng(0).permutation(interactions.user[-1] + 1)[interactions.user].astype(np.float64)
    is_test = is_unseen & (key >= _find_threshold(key[is_unseen], fraction, 2))
    is_remaining = is_unseen & ~is_test
    is_validation = is_remaining & (key >= _find_threshold(key[is_remaining], fraction, 1))
    return _make_split(interactions, is_validation, is_test, "user")


def _make_split(
    interactions: Interactions, is_validation: RowMask, is_test: RowMask, method: Literal["time", "user"]
) -> Split:
    validation_count, test_count = int(is_validation.sum()), int(is_test.sum())
    train_count = len(interactions) - validation_count - test_count
    if not (train_count and validation_count and test_count):
        raise UserError(
            f"The time split leaves {train_count} rows to train, {validation_count} to validate and {test_count} to "
            "test. Give a --test-from inside the span of the log's new rows, or a log with more distinct times."
        )
    descriptions = {
        "time": f"the latest {test_count:,} rows test, the {validation_count:,} before them validate",
        "user": f"for lack of distinct times, {test_count:,} rows of random users test, {validation_count:,} validate",
    }
    return Split(interactions, is_validation, is_test, descriptions[method], method)


def _find_threshold(keys: np.ndarray, fraction: float, reserved_count: int) -> float:
    """Return the smallest key of the top `fraction`, but above the `reserved_count` smallest distinct keys."""
    candidates = keys
    for _ in range(reserved_count):
        candidates = candidates[candidates > candidates.min(initial=np.inf)]
    if not len(candidates):
        return np.inf
    return max(float(np.quantile(keys, 1 - fraction, method="higher")), float(candidates.min()))
