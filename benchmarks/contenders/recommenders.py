"""The rows a second of the recommender's updaters, on one synthetic log."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Sample

RECNN_ROWS, RECNN_STATE = 1270, 1290
# One period of RecNN: ten calls, of which the last steps the policy.
RECNN_CALL_COUNT = 10


class Catalogue(NamedTuple):
    items: int = 5000
    recnn_width: int = 2048


def _prepare_fit(workload: Catalogue, **settings: object) -> Callable[[], Sample]:
    import jaxpg
    from jaxpg.recommender.data.simulator import make_browsing_log

    log = make_browsing_log(4000, workload.items, 50)
    # With nothing to select there is no search, and the rate is that of one run's other fits.
    config = jaxpg.Config(algo="topk", log=log, **settings)

    def take_sample() -> Sample:
        summary = jaxpg.fit(config).summary
        return Sample(summary["steps_per_second"], summary["compile_seconds"])

    return take_sample


def prepare_corrected(workload: Catalogue) -> Callable[[], Sample]:
    return _prepare_fit(workload, steps=200_000, strength=0.25, count_share=0)


def prepare_published(workload: Catalogue) -> Callable[[], Sample]:
    """The updater alone, at RecNN's own network and batch."""
    import jax

    from jaxpg.networks.published import RecNNModel
    from jaxpg.updaters.published.recnn import RecNNSettings, Transitions, published_recnn

    model = RecNNModel(RECNN_STATE, workload.items, (workload.recnn_width,), (workload.recnn_width,) * 2)
    updater, key = published_recnn(model, RecNNSettings(), RECNN_ROWS), jax.random.key(0)
    batch = Transitions(**jax.device_put(_make_transitions(workload)))
    state, start_time = updater.init(model.init(key)), time.perf_counter()
    step = jax.jit(lambda state, batch: updater.update(state, batch, updater.draw(key, batch))[0], donate_argnums=0)
    compiled = step.lower(state, batch).compile()
    compile_seconds = time.perf_counter() - start_time

    def run_update() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, batch))

    return _make_period_sampler(run_update, compile_seconds)


def prepare_torch_recnn(workload: Catalogue) -> Callable[[], Sample]:
    import torch

    from torch_ref.published import recnn
    from torch_ref.published.recnn_networks import Beta, Critic, DiscreteActor, make_nets, make_optimizers

    sizes, hidden = (RECNN_STATE, workload.items), (workload.recnn_width,)
    nets = make_nets(DiscreteActor(*sizes, hidden), Critic(*sizes, hidden * 2), Beta(*sizes))
    optimizers, params = (
        make_optimizers(nets),
        recnn.default_params(recnn.ChooseREINFORCE.reinforce_with_TopK_correction),
    )
    batch = {name: torch.as_tensor(x) for name, x in _make_transitions(workload).items()}
    batch["action"] = torch.nn.functional.one_hot(batch["action"].long(), workload.items).float()
    call_indices = iter(range(2**31))
    return _make_period_sampler(
        lambda: recnn.reinforce_update(batch, params, nets, optimizers, step=next(call_indices))
    )


def _make_period_sampler(call: Callable[[], object], compile_seconds: float = 0.0) -> Callable[[], Sample]:
    def take_sample() -> Sample:
        start_time = time.perf_counter()
        for _ in range(RECNN_CALL_COUNT):
            call()
        return Sample(RECNN_CALL_COUNT * RECNN_ROWS / (time.perf_counter() - start_time), compile_seconds)

    call()  # the first period is one call longer
    return take_sample


def _make_transitions(workload: Catalogue) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    state, next_state = generator.standard_normal((2, RECNN_ROWS, RECNN_STATE), np.float32)
    reward, done = generator.standard_normal(RECNN_ROWS, np.float32), np.zeros(RECNN_ROWS, np.float32)
    action = generator.integers(workload.items, size=RECNN_ROWS, dtype=np.int32)
    return {"state": state, "action": action, "reward": reward, "next_state": next_state, "done": done}
