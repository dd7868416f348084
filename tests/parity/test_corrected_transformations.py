"""The updaters under a caller's own differentiation and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tests.parity import corrected_cases as cases
from torch_ref.corrected.networks import NetworkSpec

FEEDFORWARD = NetworkSpec(3, 3, hidden=(4,))
RECURRENT = NetworkSpec(3, 3, kind="gru", hidden=(4,))


@pytest.mark.parametrize("algo", ["reinforce", "ppo"])
def test_update_gradient_matches_finite_difference(algo, float64):
    """The batch is a NumPy constant. REINFORCE leaves the critic's gradient at 0, where √ in Adam is singular."""
    case = cases.make_random_case(algo, 1, FEEDFORWARD)
    params, [batch], [draws] = cases.cast_floats((case.params, case.batches, case.draws))

    def compute_objective(shift):
        settings = case.settings._replace(lr=case.settings.lr * (1 + shift))
        updater = cases.UPDATERS[algo](cases.make_model(case.spec), settings)
        state, _ = updater.update(updater.init(optax.tree.scale(1 + shift, params)), batch, draws)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(state))

    compute_value_and_gradient, step = jax.jit(jax.value_and_grad(compute_objective)), 1e-6
    (upper, _), (_, gradient), (lower, _) = map(compute_value_and_gradient, (step, 0.0, -step))
    np.testing.assert_allclose(gradient, (upper - lower) / (2 * step), rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
@pytest.mark.parametrize(("algo", "spec"), [("ppo", FEEDFORWARD), ("uaas", RECURRENT)], ids=["ppo-mlp", "uaas-gru"])
def test_runs_sharded_across_devices_match_oracle(algo, spec, mode):
    runs = [cases.make_random_case(algo, 1, spec, seed=seed, steps=6) for seed in range(2)]
    updater = cases.UPDATERS[algo](cases.make_model(spec), runs[0].settings)

    @jax.vmap
    def update_once(params, batch, draws):
        return updater.update(updater.init(params), batch, draws)

    device_count = min(len(runs), jax.device_count())
    mesh, by_run = jax.make_mesh((device_count,), ("run",), devices=jax.devices()[:device_count]), PartitionSpec("run")
    if mode == "shard_map":
        update_once = jax.shard_map(update_once, mesh=mesh, in_specs=by_run, out_specs=by_run)
    inputs = [(run.params, run.batches[0], run.draws[0]) for run in runs]
    inputs = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *inputs), NamedSharding(mesh, by_run))
    with jax.set_mesh(mesh):
        outputs = jax.device_get(jax.jit(update_once)(*inputs))

    for index, run in enumerate(runs):
        state, metrics = jax.tree.map(lambda leaf, index=index: leaf[index], outputs)
        cases.assert_histories_match([metrics | cases.bridge.flatten_jaxpg_state(state)], cases.run_oracle(run))
