import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from jaxpg.maths.counters import KahanSum, UInt64
from jaxpg.maths.quantile import MIN_STEP_SIZE, QuantileTracker, flag_episodes
from jaxpg.networks.actor_critic import Architecture
from jaxpg.networks.model import Model, Observation, Sizes
from jaxpg.updaters.episodic import EpisodicSettings
from jaxpg.updaters.protocol import Episodes
from jaxpg.updaters.uaas import uaas

ALPHAS = np.float32([0.01, 0.02, 0.05, 0.1, 0.2])
SCORE_COUNT = 300_000


@jax.jit
def track_quantiles(scores):
    def track_quantile(alpha):
        tracker, flags = flag_episodes(QuantileTracker.create(), scores[:, None], jnp.array([SCORE_COUNT]), alpha, 0.1)
        return tracker.threshold.value, flags[:, 0]

    return jax.vmap(track_quantile)(ALPHAS)


def compute_flags(scores):
    return np.asarray(track_quantiles(np.float32(scores))[1])


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize("family", ["exponential", "squared normal", "squared cauchy"])
def test_flag_episodes_flags_fraction_alpha_of_stationary_scores(scale, family):
    rng = np.random.default_rng(0)
    draw = {"exponential": rng.exponential, "squared normal": rng.normal, "squared cauchy": rng.standard_cauchy}[family]
    flags = compute_flags(scale * draw(size=SCORE_COUNT) ** (2 if "squared" in family else 1))
    np.testing.assert_allclose(flags[:, :5000].mean(1), ALPHAS, atol=0.02)
    np.testing.assert_allclose(flags.mean(1), ALPHAS, atol=0.002)


def test_threshold_converges_to_the_quantile():
    thresholds, _ = track_quantiles(np.float32(np.random.default_rng(0).exponential(size=SCORE_COUNT)))
    np.testing.assert_allclose(thresholds, -np.log(ALPHAS), rtol=0.1)


def test_flags_are_invariant_to_score_scale():
    scores = np.random.default_rng(0).exponential(size=SCORE_COUNT)
    np.testing.assert_array_equal(compute_flags(scores * 2.0**-40), compute_flags(scores * 2.0**40))


def test_flag_episodes_tracks_drifting_correlated_heavy_tailed_scores():
    rng = np.random.default_rng(0)
    errors = signal.lfilter([1], [1, -0.98], rng.standard_t(3, SCORE_COUNT))
    scale = 10 ** np.interp(np.arange(SCORE_COUNT), [0, SCORE_COUNT / 2, SCORE_COUNT], [0, 4, 0])
    for half in np.split(compute_flags(scale * errors**2), 2, axis=1):
        np.testing.assert_allclose(half.mean(1), ALPHAS, atol=0.02)


def test_tracker_recovers_after_many_zero_scores():
    scores = np.random.default_rng(0).exponential(size=SCORE_COUNT)
    scores[1000:150_000] = 0
    np.testing.assert_allclose(compute_flags(scores)[:, 200_000:].mean(1), ALPHAS, atol=0.002)


def test_flag_episodes_matches_observe_score_and_ignores_padding():
    scores, counts = np.float32(np.random.default_rng(0).exponential(size=(6, 4))), np.array([3, 0, 6, 1])
    observe_score, expected = jax.jit(QuantileTracker.observe_score), QuantileTracker.create()
    expected_flags = np.zeros(scores.shape, bool)
    for episode, count in enumerate(counts):
        scores[count:, episode] = np.nan
        for time in range(count):
            expected, expected_flags[time, episode] = observe_score(expected, scores[time, episode], 0.2, 0.1)
    tracker, flags = jax.jit(flag_episodes)(QuantileTracker.create(), scores, counts, 0.2, 0.1)
    np.testing.assert_array_equal(flags, expected_flags)
    np.testing.assert_allclose(tracker.threshold.value, expected.threshold.value, rtol=1e-6)
    assert tracker.counter.to_numpy() == expected.counter.to_numpy() == 11


@pytest.mark.parametrize("initial_count", [2**31 - 4, 2**32 - 4, 2**40])
def test_tracker_counts_and_adapts_beyond_32_bits(initial_count):
    late_tracker = QuantileTracker(KahanSum.from_value(jnp.ones(())), UInt64.from_int(initial_count))
    tracker, _ = jax.jit(flag_episodes)(late_tracker, np.zeros((6, 4), np.float32), np.full(4, 6), 0.01, 0.1)
    assert tracker.counter.to_numpy() == initial_count + 24
    np.testing.assert_allclose(tracker.threshold.value, (1 - 0.01 * MIN_STEP_SIZE) ** 24, rtol=1e-6)


def test_uaas_flags_fraction_alpha_on_cartpole(optimized):
    env, env_params = gymnax.make("CartPole-v1")
    model, env_count, update_count = Model.of(Architecture(hidden=(16,)), Sizes(4, 4, 2)), 4, 300

    def collect_episodes(params, key):
        def step(carry, key):
            observation, env_state = carry
            action_key, step_key = jax.random.split(key)
            action = model.apply(params, Observation(observation)).distribution.sample(
                model.sample_noise(action_key, (env_count,))
            )
            *next_carry, reward, done, _ = jax.vmap(env.step_env, (0, 0, 0, None))(
                jax.random.split(step_key, env_count), env_state, action, env_params
            )
            return tuple(next_carry), (observation, action, reward, done)

        keys = jax.random.split(key, env_count + env_params.max_steps_in_episode)
        (last_observation, _), (observations, action, reward, done) = jax.lax.scan(
            step, jax.vmap(env.reset)(keys[:env_count]), keys[env_count:]
        )
        length = jnp.where(done.any(0), done.argmax(0) + 1, len(done))
        return Episodes(
            Observation(observations), action, reward, length, done.any(0), Observation(last_observation), jnp.zeros(())
        )

    @jax.jit
    def train(alpha):
        updater = uaas(model, EpisodicSettings(lr=0.02, alpha=alpha))

        def update(state, key):
            batch = collect_episodes(state.params, key)
            state, metrics = updater.update(state, batch, None)
            return state, (batch.length.sum() - env_count, metrics["flagged_share"], metrics["threshold"])

        keys = jax.random.split(jax.random.key(0), update_count + 1)
        return jax.lax.scan(update, updater.init(model.init(keys[0])), keys[1:])[1]

    for alpha in ALPHAS:
        score_counts, flagged_fraction, threshold = map(np.asarray, train(alpha))
        assert threshold.max() > 10 * threshold.min()
        mean_fraction = np.average(flagged_fraction, weights=score_counts)
        print(f"\nα = {alpha:.2f}: {mean_fraction:.4f} of {score_counts.sum()} scores flagged")
        assert score_counts.max() > 10 * score_counts[0], "the policy must learn, or the scores would not drift"
        assert abs(mean_fraction - alpha) < 0.02
