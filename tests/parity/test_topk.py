"""The corrected top-K updater against its PyTorch oracle, over 100 consecutive updates."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict

from jaxpg.recommender.models.topk import TopKSettings, make_topk_updater
from torch_ref.corrected.topk import HistoryNetwork, TopK

pl = pytest.importorskip("polars")

from jaxpg.recommender.data.reading import read_log  # noqa: E402
from jaxpg.recommender.data.simulator import make_browsing_log  # noqa: E402
from jaxpg.recommender.models.batches import LogArrays, WindowSampler  # noqa: E402
from jaxpg.recommender.models.policy import make_history_model  # noqa: E402

torch.set_num_threads(1)

UPDATE_COUNT = 100
SETTINGS = TopKSettings(
    lr=5e-3, gamma=0.9, strength=0.7, cap=1.5, slate_size=3.0, dropout=0.3, entropy_weight=0.01, final_lr_share=0.1
)


def make_problem(logged=False, negative_count=0, constant_reward=False, saturated=False, mask_seen=False):
    """With `logged`, the log also has slates, missing context, and rows without a propensity."""
    frame, generator = make_browsing_log(30, 12, 6), np.random.default_rng(0)
    frame = frame.with_columns(
        context_age=generator.normal(40, 10, len(frame)),
        context_city=generator.choice(["Oslo", "Bern", "Lima"], len(frame)),
        rating=1 if constant_reward else pl.col("rating") - 2,
    )
    if logged:
        frame = frame.with_columns(
            pl.when(pl.int_range(pl.len()) % 7 > 0).then(pl.col("context_age", "context_city")),
            propensity=generator.uniform(0.01, 0.5, len(frame)),
            timestamp=pl.col("timestamp") // 10_000,
        )
    log, _ = read_log(frame)
    if logged:
        log = replace(log, propensity=np.where(log.user < 5, np.nan, log.propensity))
    model = make_history_model(log, width=6, window=4)
    params = jax.jit(model.init)(jax.random.key(0))
    if saturated:
        params["item_bias"] = params["item_bias"].at[0].set(1000).at[1].set(-1000)
    return model, params, WindowSampler(4, 5, 3, negative_count), LogArrays.from_interactions(log, mask_seen=mask_seen)


def run_updates(model, params, sampler, arrays, settings):
    updater = make_topk_updater(model, settings)

    def update_state(state, index):
        batch = sampler.sample_batch(arrays, jax.random.fold_in(jax.random.key(1), index))
        batch = batch._replace(progress=index.astype(float) / UPDATE_COUNT)
        draws = updater.draw(jax.random.fold_in(jax.random.key(2), index), batch)
        state, metrics = updater.update(state, batch, draws)
        return state, (state.params, metrics, batch, draws)

    return jax.lax.scan(update_state, updater.init(params), jnp.arange(UPDATE_COUNT))[1]


def to_tensor(array):
    tensor = torch.tensor(np.asarray(array))
    return tensor.long() if tensor.dtype in (torch.int32, torch.uint8) else tensor


def to_state_dict(params):
    tensors = {name: to_tensor(leaf) for name, leaf in flatten_dict(params, sep=".").items()}
    return {name.replace("kernel", "weight"): x.mT if "kernel" in name else x for name, x in tensors.items()}


def assert_oracle_agrees(model, initial_params, settings, history, tolerance):
    params, metrics, batches, draws = jax.device_get(history)
    initial, actual = to_state_dict(initial_params), to_state_dict(params)
    dtype = initial["gain"].dtype
    statistics = (torch.tensor(values, dtype=dtype) for values in (model.centres, model.spreads))
    network = HistoryNetwork(model.items, model.width, model.levels, *statistics).to(dtype)
    network.load_state_dict(network.state_dict() | initial)
    oracle = TopK(network, settings)
    fields = batches.events._asdict() | batches._asdict()
    if batches.negatives is not None:
        fields |= {f"negative_{name}": value for name, value in batches.negatives._asdict().items()}
    fields = {name: to_tensor(value) for name, value in fields.items() if isinstance(value, np.ndarray)}
    draws = to_tensor(draws)
    for index in range(UPDATE_COUNT):
        expected_metrics = oracle.update({name: value[index] for name, value in fields.items()}, draws[index])
        actual_metrics = {name: values[index] for name, values in metrics.items()}
        assert expected_metrics == pytest.approx(actual_metrics, rel=tolerance, abs=tolerance)
        for name, values in actual.items():
            assert (network.get_parameter(name) - values[index]).abs().max() <= tolerance, f"{name} at update {index}"
    trained_name = "behaviour_bias" if initial["item_bias"].max() > 100 and settings.strength else "item_embedding"
    assert (actual[trained_name][-1] - initial[trained_name]).abs().max() > 0.01


def assert_sweep_agrees(problem, sweep):
    model, params, *data = problem
    run_sweep = jax.jit(jax.vmap(lambda values: run_updates(model, params, *data, replace(SETTINGS, **values))))
    histories = jax.device_get(run_sweep({name: jnp.array(values) for name, values in sweep.items()}))
    for index in range(2):
        settings = replace(SETTINGS, **{name: values[index] for name, values in sweep.items()})
        assert_oracle_agrees(model, params, settings, jax.tree.map(lambda x, i=index: x[i], histories), 1e-9)


@pytest.mark.parametrize(
    ("estimator", "case"),
    [
        ("basic", {"constant_reward": True, "negative_count": 8}),
        ("off-policy", {"logged": True, "mask_seen": True}),
        ("top-k", {"negative_count": 512, "mask_seen": True}),
    ],
    ids=str,
)
def test_updater_matches_oracle_in_float64(float64, estimator, case):
    model, params, *data = make_problem(**case)
    settings = replace(SETTINGS, estimator=estimator, weight_decay=0.25)
    assert_oracle_agrees(model, params, settings, run_updates(model, params, *data, settings), 1e-9)


def test_updater_matches_oracle_with_saturated_logits(float64):
    """At a strength of 1 every weight is then 0, and only the behaviour head learns."""
    assert_sweep_agrees(make_problem(saturated=True), {"strength": [0.0, 1.0]})


def test_updater_matches_oracle_under_vmap(float64):
    sweep = {"lr": [1e-3, 1e-2], "strength": [0.0, 1.0], "cap": [20.0, 2.0], "slate_size": [1.0, 2.5]}
    assert_sweep_agrees(
        make_problem(), sweep | {"gamma": [0.0, 1.0], "dropout": [0.0, 0.4], "entropy_weight": [0.0, 0.1]}
    )


def test_updater_matches_oracle_in_float32():
    """Each update rounds parameters of size up to 4 by 2⁻²², and Adam's step is lr times a ratio that rounding changes
    by about 10⁻⁴ where a gradient nearly cancels. Together they are under 10⁻⁶ per update, so 10⁻⁴ in total.
    """
    model, params, *data = make_problem()
    assert_oracle_agrees(model, params, SETTINGS, run_updates(model, params, *data, SETTINGS), 1e-4)
