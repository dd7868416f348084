"""Consecutive updates of jaxpg against the oracle. `pytest -s` prints the largest errors."""

import functools

import jax
import numpy as np
import pytest

from jaxpg.updaters.episodic import compute_episodic_gradients, estimate_values, get_block_length
from jaxpg.updaters.ppo import compute_ppo_loss, make_rows, ppo
from tests.parity import corrected_bridge as bridge
from tests.parity import corrected_cases as cases
from tests.parity.corrected_cases import assert_histories_match, cast_floats, make_random_case, run_jaxpg, run_oracle

ALGOS = ["reinforce", "baseline", "uaas", "ppo"]


@pytest.fixture(params=["float64", "float32"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@functools.cache
def make_long_runs(algo):
    """Returns two different runs and the oracle's histories. Only the first has its gradients clipped."""
    runs = (
        make_random_case(algo, 100, max_grad_norm=0.2),
        make_random_case(algo, 100, seed=1, max_grad_norm=1e3, gamma=0.97),
    )
    return runs, [run_oracle(run) for run in runs]


@pytest.mark.parametrize("mode", ["jitted", "vmapped"])
@pytest.mark.parametrize("algo", ALGOS)
def test_hundred_updates_match_oracle(algo, mode, precision):
    runs, expected = make_long_runs(algo)
    assert np.mean([update["grad_norm"] > 0.2 for update in expected[0]]) > 0.1
    assert algo != "ppo" or np.mean([update["clip_fraction"] for update in expected[0]]) > 0.01
    actual = run_jaxpg(*runs) if mode == "vmapped" else [run_jaxpg(run)[0] for run in runs]
    error = max(map(assert_histories_match, actual, expected))
    print(f"\n{algo}, {mode}, {precision}: largest error {error:.1e}")


def test_eager_ppo_updates_match_oracle(float64):
    case = make_random_case("ppo", 20, cases.NetworkSpec(3, 3, hidden=(3,)), steps=3, epochs=1)
    with jax.disable_jit():
        [actual] = run_jaxpg(case)
    print(f"\nppo, eager, float64: largest error {assert_histories_match(actual, run_oracle(case)):.1e}")


@pytest.mark.parametrize(
    ("algo", "episode_count", "block_length"), [("reinforce", 9, 28), ("baseline", 20, 12), ("uaas", 70, 4)]
)
@pytest.mark.parametrize("has_empty_episodes", [False, True])
def test_episodic_updates_in_short_blocks_match_oracle(algo, episode_count, block_length, has_empty_episodes, float64):
    """The oracle does not receive the episodes of length 0."""
    case = make_random_case(algo, 5, env_count=episode_count)
    if has_empty_episodes:
        is_empty = np.arange(episode_count) % 4 == 0
        case = edit_batches(case, lambda batch: batch._replace(length=np.where(is_empty, 0, batch.length)))
    assert get_block_length(cases.make_model(case.spec), episode_count) == block_length
    assert any(batch.length.max() > block_length for batch in case.batches)
    [actual] = run_jaxpg(case)
    assert_histories_match(actual, run_oracle(case))


def test_ppo_value_clip_of_zero_disables_clipping(float64):
    case = make_random_case("ppo", 1)
    model, new_params = cases.make_model(case.spec), make_random_case("ppo", 1, seed=1).params

    @jax.jit
    def compute_value_losses(old_params, new_params, batch, traced_zero):
        rows = make_rows(model, case.settings, old_params, batch)
        variants = [
            case.settings._replace(value_clip=clip) for clip in (0.01, None, 0, 0.0, np.float32(0), traced_zero)
        ]
        return [compute_ppo_loss(model, settings, new_params, rows)[1]["value_loss"] for settings in variants]

    clipped, unclipped, *zero_clipped = compute_value_losses(
        *cast_floats((case.params, new_params, case.batches[0], 0.0))
    )
    assert clipped > 1.01 * unclipped
    np.testing.assert_allclose(zero_clipped, unclipped, rtol=1e-12)


def edit_batches(case, edit):
    return case._replace(batches=[edit(batch) for batch in case.batches])


def use_one_step_episodes(case):
    if case.algo == "ppo":
        return edit_batches(case, lambda batch: batch._replace(truncated=~batch.terminated))
    return edit_batches(case, lambda batch: batch._replace(length=np.ones_like(batch.length)))


def use_constant_rewards(case):
    return edit_batches(case, lambda batch: batch._replace(reward=np.ones_like(batch.reward)))


def use_constant_returns(case):
    return use_one_step_episodes(use_constant_rewards(case))


def saturate_logits(case):
    return case._replace(params=bridge.set_constant_head(case.params, "policy", [0, -20, -120]))


def truncate_all_episodes(case):
    if case.algo == "ppo":
        case = edit_batches(case, lambda batch: batch._replace(truncated=batch.truncated | batch.terminated))
    return edit_batches(case, lambda batch: batch._replace(terminated=np.zeros_like(batch.terminated)))


def use_exact_critic(case):
    """With a constant reward of 1 and γ = ½, the critic's constant output of 2 is the exact value."""
    case = use_constant_rewards(truncate_all_episodes(case))
    params = bridge.set_constant_head(case.params, "value", 2)
    return case._replace(params=params, settings=case.settings._replace(gamma=0.5))


def corrupt_padding(case):
    def corrupt_batch(batch):
        padding = np.arange(len(batch.reward))[:, None] >= batch.length
        features = np.where(padding[..., None], 1e12 * batch.observation.actor, batch.observation.actor)
        return batch._replace(
            observation=batch.observation._replace(actor=features),
            action=np.where(padding, -7, batch.action),
            reward=np.where(padding, 1e30, batch.reward),
        )

    return edit_batches(case, corrupt_batch)


EDGE_CASES = [use_one_step_episodes, use_constant_rewards, use_constant_returns, saturate_logits, truncate_all_episodes]
EDGE_CASES += [use_exact_critic, corrupt_padding]


@functools.cache
def make_edge_case_run(algo, modify_case):
    run = modify_case(make_random_case(algo, 5, seed=2))
    return run, run_oracle(run)


@pytest.mark.parametrize(
    ("algo", "modify_case"), [(a, h) for a in ALGOS for h in EDGE_CASES if (a, h) != ("ppo", corrupt_padding)]
)
def test_edge_case_matches_oracle_with_and_without_vmap(algo, modify_case, precision):
    run, expected = make_edge_case_run(algo, modify_case)
    assert_histories_match(run_jaxpg(run)[0], expected)
    assert_histories_match(run_jaxpg(run, make_random_case(algo, 5))[0], expected)
    if modify_case is use_exact_critic and algo != "reinforce":
        assert [update["value_loss"] for update in expected] == [0] * 5


@pytest.mark.parametrize("algo", ALGOS[:3])
def test_episodic_update_does_not_recompile_for_other_lengths(algo):
    compilations = []

    def record_event(event, duration, **_):
        compilations.extend([event] if "compile" in event else [])

    case = make_random_case(algo, 4)
    run_jaxpg(case)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        run_jaxpg(use_one_step_episodes(case))
        run_jaxpg(
            edit_batches(case, lambda batch: batch._replace(length=np.full_like(batch.length, len(batch.reward))))
        )
        assert not compilations
        jax.jit(lambda x: x + 1)(0)
        assert compilations, "the listener must detect a compilation"
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def test_ppo_loss_and_gradient_match_oracle_off_policy(float64):
    case = make_random_case("ppo", 1, standardise=False, clip=0.2, value_clip=0.3)
    model, new_params = cases.make_model(case.spec), make_random_case("ppo", 1, seed=1).params

    @jax.jit
    def differentiate_loss(old, new, batch):
        rows = make_rows(model, case.settings, old, batch)
        return jax.value_and_grad(lambda params: compute_ppo_loss(model, case.settings, params, rows)[0])(new)

    loss, gradients = differentiate_loss(*cast_floats((case.params, new_params, case.batches[0])))
    rollout, oracle = bridge.to_oracle_rollout(case.batches[0]), cases.make_oracle(case._replace(params=new_params))
    all_rows = bridge.to_tensor(np.arange(rollout.reward.numel()))
    expected, metrics = oracle.compute_loss(rollout, cases.make_oracle(case).compute_targets(rollout), all_rows, 0)
    assert 0 < metrics["clip_fraction"] < 1
    assert_histories_match(
        [{"loss": loss} | bridge.to_torch_layout(gradients)],
        [{"loss": expected.item()} | bridge.compute_oracle_gradients(oracle.model, expected)],
    )


def test_episodic_gradients_match_oracle(float64):
    case = make_random_case("baseline", 1, standardise=False)
    model, oracle = cases.make_model(case.spec), cases.make_oracle(case)

    @jax.jit
    def differentiate_loss(params, batch):
        estimates = estimate_values(model, params, batch, case.settings.gamma)
        advantages = estimates.returns - estimates.values
        gradients, _ = compute_episodic_gradients(model, case.settings, params, batch, advantages, estimates.returns)
        return gradients

    loss, _ = oracle.compute_loss(bridge.to_oracle_episodes(case.batches[0]), 0)
    gradients = differentiate_loss(*cast_floats((case.params, case.batches[0])))
    assert_histories_match([bridge.to_torch_layout(gradients)], [bridge.compute_oracle_gradients(oracle.model, loss)])


@pytest.mark.parametrize(("kind", "rows"), [("mlp", 6 * cases.ENV_COUNT), ("gru", cases.ENV_COUNT)])
def test_ppo_draw_returns_permutations_in_oracle_format(kind, rows):
    case = make_random_case("ppo", 1, cases.NetworkSpec(3, 3, kind=kind, hidden=(4,)))
    draws = jax.jit(ppo(cases.make_model(case.spec), case.settings).draw)(jax.random.key(0), case.batches[0])
    assert draws.shape == case.draws[0].shape
    np.testing.assert_array_equal(np.sort(np.reshape(draws, (2, rows))), [np.arange(rows)] * 2)
