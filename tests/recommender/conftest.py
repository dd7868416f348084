import jax
import jax.numpy as jnp
import polars as pl
import pytest

import jaxpg
from benchmarks import datasets
from jaxpg.recommender.data.reading import read_log
from jaxpg.recommender.data.simulator import make_browsing_log
from jaxpg.recommender.models.topk import make_topk_updater

SMALL_SETTINGS = {"algo": "topk", "width": 8, "window": 4, "batch_rows": 32, "lr": 0.02, "log_every": 8000}


@pytest.fixture(scope="session")
def make_config():
    return lambda log, **settings: jaxpg.Config(log=log, **SMALL_SETTINGS | settings)


@pytest.fixture(scope="session")
def frame():
    """Every item id looks like a formula, and every user id has a leading zero."""
    log = make_browsing_log(150, 60, 12).unique(["user", "item"], keep="first", maintain_order=True)
    return log.with_columns(user="0" + pl.col("user").cast(str), item="=é" + pl.col("item").cast(str))


@pytest.fixture(scope="session")
def trained(make_config, frame, tmp_path_factory):
    """A finished run on `frame`, which tests only read. Tests that keep its sizes share its compiled programs."""
    directory = tmp_path_factory.mktemp("topk")
    frame.write_csv(directory / "log.csv")
    return jaxpg.fit(make_config(directory / "log.csv", out=directory / "run"))


@pytest.fixture
def read_public_log():
    def read(name, *arguments):
        try:
            return read_log(getattr(datasets, name)(*arguments))[0]
        except datasets.DownloadError as error:
            pytest.skip(str(error))

    return read


@pytest.fixture
def train_params():
    """Trains the updater alone, and returns its parameters."""

    def train(model, settings, sampler, update_count, arrays, seed):
        updater = make_topk_updater(model, settings)
        init_key, sample_key, draw_key = jax.random.split(jax.random.key(seed), 3)

        def update(state, index):
            batch = sampler.sample_batch(arrays, jax.random.fold_in(sample_key, index))
            batch = batch._replace(progress=index / update_count)
            return updater.update(state, batch, updater.draw(jax.random.fold_in(draw_key, index), batch))[0], None

        return jax.lax.scan(update, updater.init(model.init(init_key)), jnp.arange(update_count))[0].params

    return train
