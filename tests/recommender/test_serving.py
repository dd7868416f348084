import csv
import itertools

import numpy as np
import polars as pl
import pytest

from jaxpg.errors import UserError
from jaxpg.recommender.data.columns import LogFormat
from jaxpg.recommender.data.id_lists import read_id_list
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.serving import recommender as recommender_module
from jaxpg.recommender.serving import slates
from jaxpg.recommender.serving.output import require_output_path, write_recommendations
from jaxpg.recommender.serving.recommender import Recommender, ServingOptions
from jaxpg.recommender.serving.requests import make_requests
from jaxpg.recommender.serving.slates import compute_position_probabilities, sample_slates

ROWS = {"user": ["007", "007", "42", "42", "=A1", "42"], "item": ["a", "b", "b", "-5", "b", "@x"]}
CONTEXT = {"context_city": ["Oslo"] * 5 + ["+Bern"], "context_age": [1, 2, 3, 4, 5, 6]}
LOG = read_log(pl.DataFrame(ROWS | CONTEXT))[0]


def score_items(histories):
    """Log-probabilities that depend on the history, its rewards and the context."""
    item_count = histories.interactions.item_count
    context = np.nan_to_num(histories.numbers).sum(1) + histories.categories.sum(1)
    logits = np.sin(np.outer(1 + context + histories.stop - histories.start, np.arange(1, item_count + 1)))
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def recommend(users=None, history=None, rewards=None, context=None, table=None, log=LOG, **options):
    requests = make_requests(log, users, history, rewards, context, table)
    return Recommender(score_items, log, filter_seen=True).recommend(requests, ServingOptions(**options))


def test_recommend_excludes_seen_items_by_default():
    assert recommend([42]).drop("score").rows() == [("42", "a", 1, "policy")]
    table = recommend("42", include_seen=True)
    assert table["rank"].to_list() == [1, 2, 3, 4] and table["score"].is_sorted(descending=True)
    assert np.exp(table["score"].to_numpy()).sum() == pytest.approx(1)


def test_recommend_applies_allow_and_deny_lists_to_all_users():
    assert recommend(allow=["a", "new in stock"]).select("user", "item").rows() == [("42", "a"), ("=A1", "a")]
    assert set(recommend(deny=["a", "delisted"], include_seen=True)["item"]) == {"b", "-5", "@x"}
    assert set(recommend(["unknown"], allow=["a", "b"], deny=["b"], sample=True)["item"]) == {"a"}


@pytest.mark.parametrize(
    ("event_rewards", "options", "expected"),
    [
        (["view=1", "cart=2", "purchase=5"], {"exclude_purchased": True}, {"viewed", "carted", "other"}),
        (["view=0", "cart=9", "purchase=1"], {"exclude_purchased": True}, {"viewed", "other"}),
        (["view=1", "cart=2", "purchase=5"], {"purchase_reward": 2}, {"viewed", "other"}),
        (["view=1", "cart=2", "purchase=5"], {}, {"viewed", "carted", "bought", "other"}),
    ],
)
def test_recommend_excludes_only_users_own_purchases(event_rewards, options, expected):
    rows = {"user": list("11112"), "item": ["viewed", "carted", "bought", "bought", "other"]}
    frame = pl.DataFrame(rows | {"event": ["view", "cart", "purchase", "view", "purchase"]})
    log = read_log(frame, LogFormat(event_rewards=event_rewards))[0]
    table = Recommender(score_items, log, False, event_rewards).recommend(
        make_requests(log, ["1"]), ServingOptions(**options)
    )
    assert set(table["item"]) == expected


def test_recommend_reads_requests_file_with_one_column(tmp_path):
    (tmp_path / "visits.csv").write_text("context_city\nOslo\nnever seen\n")
    assert recommend(table=tmp_path / "visits.csv", k=1)["request", "source"].rows() == [(0, "policy"), (1, "policy")]


def test_recommend_labels_fallback_for_unknown_user():
    table = recommend(["7", "007", "~"], k=1)
    assert table["source"].to_list() == ["popularity", "policy", "popularity"]
    assert table.row(0) == ("7", "b", 1, pytest.approx(np.log(0.5)), "popularity")


def test_recommend_gives_same_list_for_user_history_and_request():
    context = {"context_city": "+Bern", "context_age": 6}
    expected = recommend(["42"], include_seen=True).drop("user")
    assert recommend(history=["b", "-5", "@x"], context=context, include_seen=True).drop("user").equals(expected)
    visits = pl.DataFrame({"user_id": [42, 42]}).with_columns(
        context_city=pl.lit("+Bern"), context_age=np.array([6, 7])
    )
    first, second = (
        x.drop("request", "user") for x in recommend(table=visits, include_seen=True).partition_by("request")
    )
    assert first.equals(expected) and not second.equals(expected)
    assert recommend(history=[], k=1)["source"].to_list() == ["popularity"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": ["zz"]}, "does not know 'zz'"),
        ({"history": ["a"], "rewards": [1, 2]}, "one finite reward for each"),
        ({"k": 0}, "at least 1"),
        ({"allow": []}, "allow-list"),
        ({"allow": ["a"], "deny": ["a"]}, "deny-list"),
        ({"context": {"context_city": "Olso"}}, "Did you mean 'Oslo'"),
        ({"context": {"context_age": "old"}}, "holds numbers"),
        ({"table": pl.DataFrame({"city": ["Oslo"]})}, "neither a user column"),
    ],
)
def test_recommend_rejects_invalid_request(options, message):
    with pytest.raises(UserError, match=message):
        recommend(**options)


@pytest.mark.parametrize("concentration", [0.05, 1.0])
def test_position_probabilities_match_enumeration(concentration):
    probability = np.maximum(np.random.default_rng(0).dirichlet(np.full(6, concentration)), 1e-20)
    orders, expected = np.array(list(itertools.permutations(range(6), 4))), np.zeros((4, 6))
    for order in orders:
        remaining = [np.delete(probability, order[:position]).sum() for position in range(4)]
        expected[np.arange(4), order] += np.prod(probability[order] / remaining)
    actual = compute_position_probabilities(np.tile(probability, (len(orders), 1)), orders)
    np.testing.assert_allclose(actual, expected[np.arange(4), orders], rtol=1e-5, atol=1e-9)


def test_position_probabilities_approximate_large_catalogue_closely(monkeypatch):
    logits = np.random.default_rng(0).normal(size=(4, 2000)) * np.array([[0], [1], [2], [5]])
    approximate = sample_slates(logits, 10, np.random.default_rng(0))
    monkeypatch.setattr(slates, "MIN_EXACT_ITEMS", 2000)
    exact = sample_slates(logits, 10, np.random.default_rng(0))
    np.testing.assert_allclose(approximate.propensity, exact.propensity, rtol=1e-3)


def test_sample_slates_frequencies_match_propensities():
    scores = np.tile([0.0, -1, -np.inf, -2, 1], (5000, 1))
    item, propensity = sample_slates(scores, 5, np.random.default_rng(0))
    assert (np.sort(item, 1) == [-1, 0, 1, 3, 4]).all() and (item[:, -1] == -1).all()
    for position in range(4):
        _, rows, counts = np.unique(item[:, position], return_index=True, return_counts=True)
        np.testing.assert_allclose(counts / 5000, propensity[rows, position], atol=0.025)
    assert (sample_slates(np.full((1, 3), -np.inf), 2, np.random.default_rng(0)).item == -1).all()


def test_sample_is_repeatable_only_with_seed():
    first, second, third, fourth = (
        recommend(["42"] * 20, sample=True, include_seen=True, seed=x) for x in (1, 1, None, None)
    )
    assert first.equals(second) and not third.equals(fourth)


def test_csv_output_has_no_formulas(tmp_path):
    write_recommendations([recommend()], tmp_path / "top.csv", has_fallback=False)
    header, *rows = csv.reader((tmp_path / "top.csv").read_text().splitlines())
    assert header == ["user", "item", "rank", "score"]
    assert {cell for row in rows for cell in row[:2]} == {"007", "42", "'=A1", "a", "-5", "'@x"}
    write_recommendations([recommend(["x;=1+1"], k=1)], tmp_path / "top.csv", has_fallback=True)
    assert (tmp_path / "top.csv").read_text().splitlines()[1].split(",")[::4] == ["x;'=1+1", "popularity"]


@pytest.mark.parametrize("name", ["slates.csv", "slates.parquet"])
def test_sampled_output_reads_back_as_log(tmp_path, monkeypatch, name):
    monkeypatch.setattr(recommender_module, "MAX_BATCH_REQUESTS", 2)
    options, path = ServingOptions(3, include_seen=True, sample=True, seed=0), tmp_path / name
    tables = list(Recommender(score_items, LOG, True).iterate_tables(make_requests(LOG), options))
    assert len(tables) == 2 and write_recommendations(tables, path, has_fallback=False) == 9
    assert [entry.name for entry in tmp_path.iterdir()] == [name]
    require_output_path(path, CONTEXT)
    served, is_csv = pl.concat(tables), name.endswith(".csv")
    written = pl.read_csv(path, infer_schema=False) if is_csv else pl.read_parquet(path)
    assert is_csv or written.equals(served)
    joined = written.with_columns(reward=pl.int_range(9) % 2)
    (joined.write_csv if is_csv else joined.write_parquet)(path)
    with pytest.raises(UserError, match="not from jaxpg"):
        require_output_path(path, CONTEXT)
    log, _ = read_log(path)
    assert log.vocabulary.users.equals(LOG.vocabulary.users) and log.vocabulary.categories == LOG.vocabulary.categories
    assert log.vocabulary.items.gather(log.item).to_list() == served["item"].to_list()
    assert (
        log.reward.tolist() == joined["reward"].to_list() and log.propensity.tolist() == served["propensity"].to_list()
    )
    assert log.event_start.tolist() == [0, 0, 0, 3, 3, 3, 6, 6, 6]


@pytest.mark.parametrize(
    "content",
    [
        b"user,item\n1,a\n",
        b"user,item,rank,score\n1,a,1,4.5\n",
        b"user,item,rank,score\n1,a,3,-1\n",
        b"\xff\x00",
        b"PAR1",
    ],
)
def test_require_output_path_protects_foreign_files(tmp_path, content):
    (tmp_path / "top.csv").write_bytes(content)
    with pytest.raises(UserError, match="not from jaxpg"):
        require_output_path(tmp_path / "top.csv")


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("stock.txt", "\ufeffbook\r\nblue mug\r\n\r\nMug, red\r\n", None, ["book", "blue mug", "Mug, red"]),
        ("stock.txt", "a\rb\r", None, ["a", "b"]),
        ("stock.csv", 'sku,stock\np1,"1,200"\np2,0\n', None, ["p1"]),
        ("stock.csv", 'item_id\n007\n"a,b"\n', None, ["007", "a,b"]),
        ("stock.csv", "stock,item_id\n3,p1\n0,p2\n4,p3\n", None, ["p1", "p3"]),
        ("stock.csv", "sku;ean;in_stock\np1;01;true\np2;02;false\n", "ean", ["01"]),
        ("stock.csv", "p1,3\np2,4\n", None, ["p1", "p2"]),
        ("stock.jsonl", '{"id": 5, "qty": 1}\n{"id": 6, "qty": 0}\n', None, ["5"]),
    ],
)
def test_read_id_list_reads_lines_and_stock_tables(tmp_path, name, content, column, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert read_id_list(tmp_path / name, "item", "--allow", column, in_stock=True)[0].to_list() == expected
