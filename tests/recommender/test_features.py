import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxpg.errors import UserError
from jaxpg.recommender.data.features import read_item_features
from jaxpg.recommender.data.merging import add_items
from jaxpg.recommender.models.cold_start import impute_cold_items
from jaxpg.recommender.models.frames import compute_feature_embeddings
from tests.recommender.logs import make_interactions

EMBEDDINGS = {"07": [1.0, 0.5], "b": [-1.0, 0.5], "a": [0.0, -1.0]}


@pytest.fixture
def read_text(tmp_path):
    def read(content):
        (tmp_path / "items.csv").write_text(content)
        return read_item_features(tmp_path / "items.csv")

    return read


def test_read_item_features_encodes_numbers_and_shared_categories(read_text):
    content = "title,movieId,genres,price,brand_id\nUp,2,Comedy|Drama,10,5\nIt,1,Drama,,5\nUs,3,Comedy|Horror,30,7\n"
    features, description = read_text(content)
    assert features.items.to_list() == ["1", "2", "3"]
    price = np.arcsinh(1)
    expected = [[0, 0, 1, 1], [-price, 1, 1, 1], [price, 1, 0, 0]]
    np.testing.assert_allclose(features.matrix.toarray(), expected, rtol=1e-6)
    assert description == "features   numbers 'price'; categories 'genres', 'brand_id'; unused 'title'"


def test_read_item_features_reads_every_form_of_embeddings(read_text, tmp_path):
    frame = pl.DataFrame({"item": list(EMBEDDINGS), "vector": list(EMBEDDINGS.values())})
    frame.cast({"vector": pl.Array(pl.Float32, 2)}).write_parquet(tmp_path / "items.parquet")
    pandas_frame = pd.DataFrame({"item": list(EMBEDDINGS), "vector": list(map(np.array, EMBEDDINGS.values()))})
    results = [read_item_features(x) for x in (EMBEDDINGS, frame, pandas_frame, tmp_path / "items.parquet")]
    results.append(read_text(pandas_frame.to_csv()))
    results.append(read_text("id,vector\n" + "".join(f'{item},"{x}"\n' for item, x in EMBEDDINGS.items())))
    expected = np.array([EMBEDDINGS[item] for item in sorted(EMBEDDINGS)])
    for features, _ in results:
        assert features.items.to_list() == ["07", "a", "b"]
        np.testing.assert_allclose(features.matrix.toarray(), expected / expected.std(), atol=1e-6)
    for header in ("", "item_id,0,1\n"):
        features, _ = read_text(header + "".join(f"{item},{x},{y}\n" for item, (x, y) in EMBEDDINGS.items()))
        np.testing.assert_array_equal(np.sign(features.matrix.toarray()), np.sign(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item,genre\na,x\nb,x\na,y\n", "Line 4 .*'a' in 'item'.*earlier row"),
        ("item,genre\na,x\n,x\n", "Line 3 .*needs an item"),
        ("item,price\na,1\nb,$2\nc,3\n", "Line 3 .*'price'"),
        ('item,vector\na,"[1, 2]"\nb,"[1]"\nc,"[3, 4]"\n', "Line 3 .*2 numbers"),
        ("item,title\na,Up\nb,It\n", "no feature"),
    ],
)
def test_read_item_features_names_invalid_cell(read_text, content, message):
    with pytest.raises(UserError, match=message):
        read_text(content)


def test_impute_cold_items_predicts_only_items_without_rows():
    features, _ = read_item_features(pl.DataFrame({"item": list("abcdefgh"), "genre": list("xyxyxyxy")}))
    log = add_items(make_interactions("111111", "abcdef"), features.items)
    embedding = np.array([[1, 0], [0, 1]] * 3 + [[9, 9]] * 2, np.float32)
    params = impute_cold_items({"item_embedding": embedding, "item_bias": embedding[:, 0]}, log, features)
    np.testing.assert_array_equal(params["item_embedding"][:6], embedding[:6])
    np.testing.assert_allclose(params["item_embedding"][6:], [[1, 0], [0, 1]], atol=0.01)
    np.testing.assert_allclose(params["item_bias"][6:], [1, 0], atol=0.01)


def test_feature_embeddings_for_recnn_keep_given_vectors():
    features, _ = read_item_features(EMBEDDINGS)
    embeddings = compute_feature_embeddings(add_items(make_interactions("11", "az"), features.items), features, 4)
    np.testing.assert_allclose(embeddings[:, :2] / embeddings[0, 0], [[1, 0.5], [0, -1], [-1, 0.5], [0, 0]], atol=1e-6)
    assert not embeddings[:, 2:].any()
