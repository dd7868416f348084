"""Batches, the network, the sampled softmax and RecNN's frames."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxpg.errors import UserError
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.simulator import make_browsing_log
from jaxpg.recommender.data.splits import split_log
from jaxpg.recommender.evaluation.held_out import select_test_rows
from jaxpg.recommender.evaluation.metrics import Evaluator
from jaxpg.recommender.models.batches import LogArrays, WindowSampler, sample_negatives
from jaxpg.recommender.models.frames import FrameArrays, FrameSampler, compute_svd_embeddings, make_frame_states
from jaxpg.recommender.models.history import DROPOUT_SITE_COUNT, SoftmaxHead
from jaxpg.recommender.models.policy import make_history_model, make_policy_scorer, transfer_params
from jaxpg.recommender.models.topk import TopKSettings, compute_log_prob_and_entropy
from tests.recommender.logs import make_interactions

# Each row has its own item, whose code is the row's index.
LOG = make_interactions("a" + "b" * 12 + "ccc", "ABCDEFGHIJKLMNOP", rating=4, time=np.arange(16))


def sample_batch(sampler, arrays, seed=0):
    return jax.device_get(jax.jit(sampler.sample_batch)(arrays, jax.random.key(seed)))


def make_random_params(model, seed=0):
    generator = np.random.default_rng(seed)
    abstract_params = jax.eval_shape(model.init, jax.random.key(0))
    return jax.tree.map(lambda leaf: generator.normal(size=leaf.shape).astype(leaf.dtype), abstract_params)


def test_window_sampler_covers_rows_evenly_and_depends_only_on_key():
    sampler, arrays = WindowSampler(4, 4000, lookahead=1), LogArrays.from_interactions(LOG)
    batch = sample_batch(sampler, arrays)
    assert np.bincount(batch.action.ravel()) == pytest.approx(np.full(16, 1000), rel=0.15)
    assert (batch.events.previous_item == (batch.action - 1) % 16).all()
    assert (batch.events.is_first == np.isin(batch.action, [0, 1, 13])).all()
    assert (batch.is_last[:4] == np.isin(batch.action, [0, 12, 15])).all()
    assert (sample_batch(sampler, arrays).action == batch.action).all()
    assert (sample_batch(sampler, arrays, seed=1).action != batch.action).any()


def test_window_sampler_lookahead_covers_discount_up_to_longest_history():
    assert [WindowSampler.from_log(LOG, 4, gamma).lookahead for gamma in (0, 0.2, 0.99, 1)] == [0, 5, 11, 11]


def test_window_sampler_predicts_slate_from_state_before_it():
    log = make_interactions("aaaaaa", "ABCDEF", time=[1, 1, 1, 2, 2, 2], click=[1, 0] * 3, propensity=0.1)
    batch = sample_batch(WindowSampler(3, 50), LogArrays.from_interactions(log, mask_seen=True))
    is_first, previous_item = (
        np.take_along_axis(x, batch.state_index, 0) for x in (batch.events.is_first, batch.events.previous_item)
    )
    is_second_slate = batch.action >= 3
    assert (is_first == ~is_second_slate).all() and (previous_item[is_second_slate] == 2).all()
    assert (batch.is_seen == is_second_slate[..., None] & (np.arange(6) < 3)).all()


@pytest.mark.parametrize("method", ["last", "time"])
def test_window_sampler_reads_nothing_from_held_out_rows(method):
    log = read_log(make_browsing_log(50, 20))[0]
    is_train = split_log(log, method).is_train
    altered = replace(log, item=np.where(is_train, log.item, 19 - log.item), reward=np.where(is_train, log.reward, 1e6))
    sampler, batches = WindowSampler(4, 200, lookahead=3, negative_count=8), []
    for interactions in (log, altered):
        arrays = LogArrays.from_interactions(interactions, [is_train], mask_seen=True)
        batch = sample_batch(sampler, arrays._replace(event_start=None))
        # A user's first row ignores the row before it.
        previous = [np.where(batch.events.is_first, 0, x) for x in batch.events[:2]]
        batches.append((previous, batch._replace(events=None)))
    np.testing.assert_equal(*batches)


def test_policy_scorer_matches_training_window_across_users():
    model = make_history_model(LOG, width=4, window=16)
    params, batch = make_random_params(model), sample_batch(WindowSampler(16, 200), LogArrays.from_interactions(LOG))
    states = jax.jit(model.compute_states)(params, batch.events, np.ones((DROPOUT_SITE_COUNT, 16, 200, 4)))
    whole_log_window = int(np.flatnonzero(batch.action[0] == 0)[0])
    logits = model.get_policy_head(params).compute_logits(np.asarray(states)[:, whole_log_window])
    scores = make_policy_scorer(model, params)(LOG.get_histories_before(np.arange(16)))
    np.testing.assert_allclose(scores, jax.nn.log_softmax(logits), atol=1e-5)


def test_sampled_softmax_estimates_normalizer_without_bias():
    log, generator = read_log(make_browsing_log(50, 40))[0], np.random.default_rng(0)
    cdf = LogArrays.from_interactions(log).negative_cdfs[0]
    head = SoftmaxHead(
        *jax.device_put((generator.normal(size=(log.item_count, 2)), generator.normal(size=log.item_count)))
    )

    @jax.jit
    @jax.vmap
    def compute_ratio(key):
        sampled, exact = (
            compute_log_prob_and_entropy(head, np.ones((1, 2)), log.item[:1], negatives)[0]
            for negatives in (sample_negatives(cdf, key, 9), None)
        )
        return exact - sampled

    ratios = np.exp(compute_ratio(jax.random.split(jax.random.key(0), 20_000)))
    assert ratios.mean() == pytest.approx(1, abs=4 * float(ratios.std()) / 20_000**0.5)


@pytest.mark.parametrize("negative_count", [0, 64], ids=["exact softmax", "sampled softmax"])
def test_policy_beats_popularity(negative_count, train_params):
    log = read_log(make_browsing_log(600, 120))[0]
    split = split_log(log)
    train, rows = log.select_rows(split.is_train), select_test_rows(log, split.is_test)
    model, sampler = make_history_model(train, width=32, window=8), WindowSampler(8, 32, negative_count=negative_count)
    train_once = jax.jit(lambda arrays: train_params(model, TopKSettings(strength=0.0), sampler, 390, arrays, 0))
    policy, evaluator = (
        make_policy_scorer(model, train_once(LogArrays.from_interactions(train))),
        Evaluator(train, False),
    )
    popularity = evaluator.evaluate_baselines(rows)["popularity"]
    assert evaluator.compute_test_figures(policy, rows)["ndcg_at_10"] > 1.5 * popularity["ndcg_at_10"]


def test_transfer_params_matches_items_by_id():
    later = make_interactions("xxx", "0CP")
    earlier, target = (
        make_random_params(make_history_model(log, width=4), seed) for seed, log in enumerate((LOG, later))
    )
    params = transfer_params(target, later.vocabulary, earlier, LOG.vocabulary)
    expected = [target["item_embedding"][0], earlier["item_embedding"][2], earlier["item_embedding"][15]]
    np.testing.assert_array_equal(params["item_embedding"], expected)
    np.testing.assert_array_equal(params["widen"]["kernel"], earlier["widen"]["kernel"])
    with pytest.raises(UserError, match="--width 4"):
        transfer_params({"item_embedding": np.zeros((3, 8))}, later.vocabulary, earlier, LOG.vocabulary)


def test_frame_sampler_gives_ten_embeddings_and_ten_ratings():
    embeddings = np.arange(16, dtype=np.float32)[:, None]
    arrays = FrameArrays.from_interactions(LOG, embeddings)
    batch = jax.device_get(jax.jit(FrameSampler(50).sample_batch)(arrays, jax.random.key(0), 0))
    assert set(batch.action) == {11, 12} and (batch.done == (batch.action == 12)).all() and (batch.reward == 3).all()
    np.testing.assert_array_equal(batch.state[batch.action == 11][0], [*range(1, 11), *[3] * 10])
    np.testing.assert_array_equal(batch.next_state[batch.action == 11][0], [*range(2, 12), *[3] * 10])
    np.testing.assert_array_equal(batch.state, make_frame_states(embeddings, LOG.get_histories_before(batch.action)))
    short_state = make_frame_states(embeddings, LOG.get_histories_before(np.array([14])))[0]
    np.testing.assert_array_equal(short_state, [*[0] * 9, 13, *[0] * 9, 3])


@pytest.mark.parametrize("width", [2, 8])
def test_svd_embeddings_are_equal_for_items_with_same_users(width):
    embeddings = compute_svd_embeddings(LOG, width)
    assert embeddings.shape == (16, width)
    np.testing.assert_allclose(embeddings[1], embeddings[12], atol=1e-4)
    assert embeddings[1] @ embeddings[13] == pytest.approx(0, abs=1e-4) and np.abs(embeddings[13]).max() > 0.5


@pytest.mark.parametrize("negative_count", [0, 8])
def test_window_sampler_marks_exactly_users_earlier_items(negative_count):
    log = read_log(make_browsing_log(20, 10, 6))[0]
    # The context carries each row's index into the batch.
    log = replace(log, numbers=np.arange(len(log), dtype=np.float32)[:, None])
    batch = sample_batch(WindowSampler(8, 30, 0, negative_count), LogArrays.from_interactions(log, mask_seen=True))
    histories = log.get_histories_before(batch.events.numbers.ravel().astype(int))
    expected = histories.to_indicator_matrix().toarray().reshape(8, 30, -1) > 0
    np.testing.assert_array_equal(batch.is_seen, expected[..., batch.negatives.item] if negative_count else expected)
