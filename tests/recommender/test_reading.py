import csv
import gzip
import io
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpg.errors import UserError
from jaxpg.recommender.data import reading
from jaxpg.recommender.data.columns import LogFormat
from jaxpg.recommender.data.escaping import escape_formulas, unescape_formulas
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.storage import load_interactions, save_interactions
from jaxpg.recommender.data.values import parse_timestamp

DAY, START = 86_400, 1_710_460_800  # 15 March 2024
HEADER = ("user", "item", "rating", "timestamp")
ROWS = [
    ("007", "034545104X", 4.5, START + 2 * DAY),
    ("7", "0155061224", 3.0, START),
    ("007", "0155061224", 1.0, START),
    ("a" * 64, "NA", 5.0, START + DAY),
    ("007", "0155061224", 2.5, START + 2 * DAY),
    ("007", "0155061224", 2.5, START + 2 * DAY),
]
EXPECTED = [ROWS[n] for n in (2, 0, 4, 5, 1, 3)]


def make_text(header=HEADER, separator=",", cell=str, time=str, order=(0, 1, 2, 3)):
    lines = [*([header] if header else []), *([cell(u), cell(i), cell(r), time(t)] for u, i, r, t in ROWS)]
    return "".join(separator.join(line[n] for n in order) + "\n" for line in lines)


def make_dated_text(pattern, zone=UTC):
    return make_text(time=lambda t: datetime.fromtimestamp(t, zone).strftime(pattern))


def list_rows(log):
    names = log.vocabulary
    return list(zip(names.users.gather(log.user), names.items.gather(log.item), log.reward, log.time, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "log [1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, LogFormat(**flags))

    return read


FORMS = {
    "comma": make_text(),
    "tab": make_text(separator="\t"),
    "pipe": make_text(separator="|"),
    "spaces": make_text(None, " "),
    "space after comma": make_text(separator=", "),
    "quoted semicolon": make_text(separator=";", cell='"{}"'.format),
    "decimal comma": make_text(separator=";").replace(".", ","),
    "double colon": make_text(None, "::"),
    "double colon with clocks": make_dated_text("%Y-%m-%d %H:%M:%S").replace(",", "::"),
    "gzip": gzip.compress(make_text().encode()),
    "gzipped double colon": gzip.compress(make_text(None, "::").encode()),
    "crlf": make_text().replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + make_text(),
    "byte-order mark, no header": "\ufeff" + make_text(None),
    "blank rows": "\n" + make_text().replace("\n", "\n\n,,,\n"),
    "title": "Ratings, March\n\n" + make_text(),
    "padded title": "Ratings,,,\n" + make_text(),
    "title, no header": "Ratings\n" + make_text(None),
    "no header": make_text(None),
    "no header, time first": make_text(None, order=(0, 1, 3, 2)),
    "MovieLens names": make_text(("userId", "movieId", "rating", "timestamp")),
    "spaced names": make_text(("User ID", "Item ID", "Stars", "Date")),
    "Book-Crossing names": make_text(("User-ID", "ISBN", "Book-Rating", "Time")),
    "RecBole names": make_text(("user_id:token", "item_id:token", "rating:float", "timestamp:float"), "\t"),
    "session": make_text(("session_id", *HEADER[1:])),
    "index column": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(make_text().splitlines())),
    "column order": make_text(order=(3, 1, 2, 0)),
    "milliseconds": make_text(time=lambda t: str(1000 * t)),
    "ISO with Z": make_dated_text("%Y-%m-%dT%H:%M:%SZ"),
    "ISO with offset": make_dated_text("%Y-%m-%dT%H:%M:%S.%f+05:30", timezone(timedelta(hours=5.5))),
    "ISO without zone": make_dated_text("%Y-%m-%d %H:%M:%S"),
    "date": make_dated_text("%Y-%m-%d"),
    "day first": make_dated_text("%d.%m.%Y"),
    "month first": make_dated_text("%m/%d/%Y %I:%M %p"),
    "date and clock": make_dated_text("%Y-%m-%d,%H:%M:%S").replace("timestamp", "date,time"),
    "order date": make_dated_text("%Y-%m-%d").replace("timestamp", "order_date"),
    "watch time beside the date": make_dated_text("%Y-%m-%d,310").replace("timestamp", "date,time"),
    "release date beside the time": make_text(time="{},1999-01-01".format).replace(
        "timestamp", "rated_at,release_date"
    ),
    "column named as a pattern": make_text(time="{},x,y".format).replace("timestamp", "timestamp,*,^note$"),
    "carriage returns": make_text().replace("\n", "\r"),
    "JSON Lines": pl.DataFrame(ROWS, HEADER, orient="row").write_ndjson(),
    "gzipped JSON Lines": gzip.compress(pl.DataFrame(ROWS, HEADER, orient="row").write_ndjson().encode()),
    "JSON array": pl.DataFrame(ROWS, HEADER, orient="row").write_json(),
}


@pytest.mark.parametrize("form", FORMS)
def test_read_log_gives_same_rows_for_every_text_form(read, form):
    assert list_rows(read(FORMS[form])[0]) == EXPECTED


def test_read_log_gives_same_rows_for_parquet_and_frames(tmp_path):
    polars = pl.DataFrame(ROWS, HEADER, orient="row")
    polars.write_parquet(tmp_path / "log.parquet")
    pandas = pd.DataFrame(ROWS, columns=HEADER)
    typed = pandas.assign(
        timestamp=pd.to_datetime(pandas.timestamp, unit="s", utc=True).dt.tz_convert("Asia/Tokyo"),
        item=pandas["item"].astype("category"),
        rating=pandas.rating.astype("Float64"),
    )
    dates = polars.with_columns(pl.from_epoch("timestamp").dt.date())
    for source in (tmp_path / "log.parquet", polars, polars.lazy(), dates, pandas, typed, pandas.set_index("user")):
        assert list_rows(read_log(source)[0]) == EXPECTED


def test_read_log_formats_integral_floats_as_integer_ids():
    log, _ = read_log(pd.DataFrame({"user": [1.0, 20.0], "item": [10, 2**60 + 1]}))
    assert log.vocabulary.users.to_list() == ["1", "20"]
    assert log.vocabulary.items.to_list() == ["10", str(2**60 + 1)]


def test_read_log_finds_columns_by_name_or_index(read):
    flags = {"user_column": "who", "item_column": "2", "reward_column": "How Good", "time_column": "when"}
    log, mapping = read(make_text(("who", "what", "how_good", "when")), **flags)
    assert list_rows(log) == EXPECTED
    assert "item       'what'" in str(mapping)


def test_read_log_reports_defaults_of_missing_roles(read):
    log, mapping = read("user,item,note\nb,x,\na,y,\nb,w,\n")
    assert list_rows(log) == [("a", "y", 1, 1), ("b", "x", 1, 0), ("b", "w", 1, 2)]
    assert all(words in str(mapping) for words in ("file order", "1 for every row", "estimated", "'note'"))


def test_read_log_keeps_literal_quote_in_id(read):
    log, _ = read('user\titem\n1\t12" single\n2\talbum\n')
    assert log.vocabulary.items.to_list() == ['12" single', "album"]


def test_read_log_maps_event_names_to_rewards(read):
    log, _ = read("visitorid,event,itemid\n1,view,a\n1,Purchase,b\n", event_rewards=["view=1", "purchase=5"])
    assert log.reward.tolist() == [1, 5]


def test_save_interactions_round_trips_bandit_log_with_context(read, tmp_path):
    content = "item,click,pscore,age,city,os\na,true,0.5,30,Oslo,x\nb,false,1e-3,41,Bern,x\n"
    log, _ = read(content, context_columns=["age", "city", "os"])
    save_interactions(log, tmp_path)
    for each in (log, load_interactions(tmp_path)):
        assert not each.has_users and not each.has_times and each.is_first.all()
        assert (each.reward.tolist(), each.propensity.tolist()) == ([1, 0], [0.5, 0.001])
        assert each.numbers.tolist() == [[30], [41]]
        assert [each.vocabulary.levels[code] for code in each.categories[0]] == [("city", "Oslo"), ("os", "x")]


def test_read_log_resolves_ambiguous_values_by_flag(read):
    content = "user;item;reward;date\n1;a;1,250;01/02/2024\n1;b;2;03/02/2024\n"
    log, _ = read(content, decimal_mark="comma", time_format="%d/%m/%Y")
    assert log.reward.tolist() == [1.25, 2]
    assert log.time.tolist() == [parse_timestamp("2024-02-01"), parse_timestamp("2024-02-03")]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", {}, "is empty"),
        ("user,item\n", {}, "no rows of data"),
        ("user\n1\n2\n", {}, "only one column"),
        ('{"user": 1, "item": 2}\n{"user": \n', {}, "Line 2 .*not valid JSON"),
        ('{"user": 1, "item": 2}\n\n{"user": 1}\n', {}, "Line 3 .*empty cell in 'item'"),
        ("user,item,context_price\n1,a,$10.50\n1,b,$7.25\n", {}, "Line 2 .*--categorical-columns"),
        ("user,item\n1,caf\xe9\n2,b\n".encode("latin-1"), {}, "Line 2 .*UTF-8.*--encoding"),
        ("user,item\n1,a\n2,b\n".encode("utf-16"), {}, "--encoding"),
        ("user,item\n1,a\n2,b\n".encode("utf-16-le"), {}, "--encoding"),
        (make_text(), {"encoding": "klingon"}, "--encoding 'klingon'"),
        (b"PK\x03\x04 not a workbook", {}, "archive"),
        ("anna,mug\nben,pot\n", {"user_column": "1", "item_column": "2"}, "Line 1 .*--header"),
        ("user,item,when\n1,a,2024-03-01\n1,b,2024-03-02\n", {}, "'when'.*--time-column"),
        ("user,item,event_type,weight\n1,sofa,view,42.5\n1,pen,buy,0.02\n", {}, "--reward-column.*--event-rewards"),
        ("user,item,weight\n1,sofa,42.5\n1,pen,0.02\n2,sofa,42.5\n", {}, "each item.*--reward-column"),
        ("user,item,action_type\n1,a,0\n1,b,2\n", {}, "codes.*--event-rewards"),
        ("user,item,context_price\n1,a,10\n1,b,$1250.5\n2,a,7.5\n", {}, r"Line 3 .*'\$1250.5' in 'context_price'"),
        ("user,item,context_age\n1,a,10\n1,b,ten\n2,a,7\n", {}, "Line 3 .*'ten'.*--categorical-columns"),
        ("user,item,rank,score\n1,a,1,-0.5\n1,b,2,-0.9\n", {}, "no reward column"),
        ("user,item,propensity\n1,a,0.5\n1,b,0.5\n", {}, "no reward column"),
        ("a,b,c\n1,2,3\n", {}, "--item-column"),
        ("who,item\n1,2\n1,3\n", {}, "--user-column"),
        ("user,item,item\n1,2,3\n", {}, "--item-column"),
        ("1,2,3,4\n5,6,7,8\n", {}, "no header.*--user-column 2"),
        (make_text(), {"user_column": "usr"}, "Did you mean 'user'"),
        (make_text(), {"user_column": "item", "item_column": "item"}, "two roles"),
        (make_text() + "\n9,,1,5\n", {}, "Line 9 .* empty cell in 'item'"),
        ("Title\n" + make_text() + "9,x,five,5\n", {}, "Line 9 .*'five' in 'rating'"),
        (make_text() + "9,x,inf,5\n", {}, "Line 8 .*finite"),
        (make_text() + "9,x,1\n", {}, "Line 8 .*--time-column"),
        (make_text() + "9,x,4,5,1710460800\n", {}, "Line 8 .*more than the 4 fields"),
        (make_text() + make_text(), {}, "Line 8 .*header is repeated"),
        ('user,item,review\n1,a,"two\nlines"\n2,,c\n', {}, "Line 4 .*'item'"),
        ('user,item,note\n1,a,x\n2,"b,x,y\n3,c,y\n', {}, "Line 3 .*quote"),
        ("item,click,propensity\na,1,0.5\nb,0,0\n", {}, "Line 3 .*above 0"),
        ("user,item,click\n1,a,0\n1,b,0\n", {}, "Every reward in 'click' is 0"),
        ("user,item,event\n1,a,view\n1,b,buy\n", {}, "'buy', 'view'.*--event-rewards"),
        ("user,item,event\n1,a,view\n1,b,buy\n", {"event_rewards": ["view=1"]}, "Line 3 .*'buy'.*--event-rewards"),
        ("user,item,event\n1,a,view\n1,b,buy\n", {"event_rewards": ["view"]}, "name=number"),
        ("user,item,date\n1,a,01/02/2024\n1,b,03/02/2024\n", {}, "Line 2 .*--time-format"),
        ("user;item;reward\n1;a;1,250\n1;b;2\n", {}, "Line 2 .*--decimal-mark"),
    ],
)
def test_read_log_names_cause_of_invalid_log(read, content, flags, message):
    with pytest.raises(UserError, match=message) as error:
        read(content, **flags)
    assert len(str(error.value).splitlines()) <= 2


def test_read_log_names_invalid_frame_row_and_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"Row 1 .*'item'"):
        read_log(pd.DataFrame({"user": ["a", "b"], "item": [1, np.nan]}))
    with pytest.raises(UserError, match="lost digits"):
        read_log(pd.DataFrame({"user": [2.0**60, np.nan], "item": ["a", "b"]}))
    with pytest.raises(UserError, match="no file"):
        read_log(tmp_path / "absent.csv")


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_ITEMS"])
def test_read_log_enforces_limits(read, monkeypatch, limit):
    monkeypatch.setattr(reading, limit, 2)
    with pytest.raises(UserError, match="limit"):
        read(make_text())


def test_read_log_reads_workbook_and_parquet_directory(tmp_path):
    frame = pl.DataFrame(ROWS, HEADER, orient="row")
    frame.with_columns(pl.from_epoch("timestamp")).write_excel(tmp_path / "log.xlsx")
    for number, rows in ((2, slice(0, 3)), (10, slice(3, None))):
        (tmp_path / "parts [1]" / f"batch={number}").mkdir(parents=True)
        frame[rows].write_parquet(tmp_path / "parts [1]" / f"batch={number}" / "part-0.parquet")
    (tmp_path / "parts [1]" / "_SUCCESS").touch()
    for name in ("log.xlsx", "parts [1]"):
        assert list_rows(read_log(tmp_path / name)[0]) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_log_decodes_named_encoding(read, encoding):
    log, _ = read("user,item\r\n1,café\r\n2,€5\r\n".encode(encoding), encoding=encoding)
    assert log.vocabulary.items.to_list() == ["café", "€5"]


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize(
    "titles",
    [
        ('"Heroes"', '"Weird Al live', "Lamp", 'Vinyl 12"', "Lamp"),
        ('TV 32" black', "Lamp", 'TV 40" grey', "Lamp", "x"),
        ('"Weird Al', 'Vinyl 12"', '"Heroes" live', '"a\nb"', '"open'),
    ],
)
def test_read_log_keeps_every_row_with_stray_quotes(read, separator, titles):
    rows = [("user", "item", "title", "rating"), *((f"u{n}", f"i{n}", x, f"{n + 1}") for n, x in enumerate(titles))]
    log, _ = read("".join(separator.join(row) + "\n" for row in rows))
    assert log.reward.tolist() == [1, 2, 3, 4, 5]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text('a ,"\n;', max_size=6), min_size=2, max_size=5))
def test_read_log_parses_what_csv_module_writes(tmp_path_factory, notes):
    text = io.StringIO()
    csv.writer(text).writerows([("user", "item", "note", "rating"), *((n, n, x, n + 1) for n, x in enumerate(notes))])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_log(path)[0].reward.tolist() == list(range(1, len(notes) + 1))


def test_read_log_keeps_first_row_of_headerless_text(read):
    for flags in ({}, {"user_column": "1", "item_column": "2"}):
        assert len(read("u1,A10\nu2,B20\nu2,C30\nu3,B20\n", **flags)[0]) == 4
    assert len(read("u1,book\nu2,pen\nu3,book\n", user_column="1", item_column="2")[0]) == 3


def test_read_log_gives_same_ids_for_file_and_pandas_frame_with_blank_row(read):
    content = "user,item,context_shop_id\n1,10,3\n,,\n2,11,4\n"
    expected = read(content, categorical_columns=["context_shop_id"])[0].vocabulary
    for options in ({}, {"dtype": object}, {"dtype": "Int64"}):
        frame = pd.read_csv(io.StringIO(content), **options)
        for source in (frame, frame.astype(object)):
            actual = read_log(source, LogFormat(categorical_columns=["context_shop_id"]))[0].vocabulary
            assert actual.users.to_list() == expected.users.to_list() == ["1", "2"]
            assert actual.items.equals(expected.items) and actual.categories == expected.categories


def test_read_log_makes_each_guest_row_anonymous(read):
    log, mapping = read("user,item\nu1,a\nNULL,b\n\\N,a\nNULL,a\nnan,b\n,b\nu1,b\n")
    assert log.vocabulary.users.to_list() == ["u1"] and log.user.tolist() == [0, 0, 1, 2, 3, 4, 5]
    assert "5 rows have no user id" in str(mapping)


def test_read_log_accepts_missing_context(read):
    log, _ = read("user,item,context_age,context_city\n1,a,20,Oslo\n2,b,,\n3,a,NULL,Bern\n")
    np.testing.assert_array_equal(log.numbers[:, 0], [20, np.nan, np.nan])
    assert log.categories[:, 0].tolist() == [1, -1, 0]


def test_read_log_maps_event_codes_and_ignores_row_ids(read):
    content = "user,item,event_id,action_type\n1,a,901,0\n1,b,902,2\n"
    assert read(content, event_rewards=["0=1", "2=5"])[0].reward.tolist() == [1, 5]
    assert read("user,item,click_id\n1,a,901\n1,b,902\n")[0].reward.tolist() == [1, 1]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("'-=+@;\t\n 5a", max_size=6), min_size=1, max_size=20))
def test_escape_formulas_is_reversible_and_leaves_no_formula(cells):
    escaped = pl.select(escape_formulas(pl.lit(pl.Series(cells)))).to_series()
    assert unescape_formulas(escaped).to_list() == cells
    assert not (escaped.str.contains(r"(^|[;\t\n])\s*[-=+@]") & ~escaped.str.contains(r"^[-+]\d+$")).any()
