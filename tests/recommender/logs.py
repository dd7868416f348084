"""Synthetic logs whose ground truth is known."""

import numpy as np
import polars as pl

from jaxpg.recommender.data.reading import read_log

START = 1_700_000_000


def make_interactions(users, items, **columns):
    return read_log(pl.DataFrame({"user": list(users), "item": list(items), **columns}))[0]


def join_item_ids(interactions, rows=slice(None)):
    return "".join(interactions.vocabulary.items.gather(interactions.item[rows]))


def make_session_log(session_count, generator):
    """Ten uniformly logged items, each with a click rate of 0.1. A session ends at its first click, or at 20 rows."""
    attempts = generator.geometric(0.1, session_count)
    lengths = np.minimum(attempts, 20)
    session = np.repeat(np.arange(session_count), lengths)
    step = np.arange(len(session)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    columns = {"session_id": session, "item_id": generator.integers(10, size=len(session))}
    columns |= {"timestamp": START + 100 * session + step, "click": (step == attempts[session] - 1).astype(int)}
    return pl.DataFrame(columns).with_columns(propensity=0.1)


def make_feedback_log(user_count=1000):
    """Ten `bad` items have 70% of the rows and 5% likes. Forty `good` items have 80% likes."""
    generator, row_count = np.random.default_rng(0), 10 * user_count
    is_bad = generator.random(row_count) < 0.7
    item = [f"bad{generator.integers(10)}" if bad else f"good{generator.integers(40)}" for bad in is_bad]
    event = np.where(generator.random(row_count) < np.where(is_bad, 0.05, 0.8), "like", "dislike")
    user = np.arange(row_count) // 10
    return pl.DataFrame({"user": user, "item": item, "timestamp": START + np.arange(row_count), "event": event})


def make_noise_log(user_count=1000, item_count=300):
    """Eight uniformly random items for each user, so that no model can beat chance."""
    generator = np.random.default_rng(0)
    item = np.concatenate([generator.choice(item_count, 8, replace=False) for _ in range(user_count)])
    return pl.DataFrame({"user": np.arange(len(item)) // 8, "item": item, "timestamp": START + np.arange(len(item))})
