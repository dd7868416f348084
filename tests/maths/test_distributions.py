import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from scipy import stats

from jaxpg.maths.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical, mask_logits
from tests.maths.strategies import bool_arrays, float_arrays, seeded_settings

# Each family takes five logits, and is listed with all its actions.
FAMILIES = {
    "discrete": (Categorical, np.arange(5)),
    "multi-discrete": (lambda x: MultiCategorical.from_logits(x, (2, 3)), np.array(list(np.ndindex(2, 3)))),
    "multi-binary": (Bernoulli, np.array(list(itertools.product((0, 1), repeat=5)))),
}
SAMPLE_COUNT = 20_000


@jax.jit(static_argnums=0)
def evaluate_distribution(family, logits, mask):
    make_distribution, actions = FAMILIES[family]
    logits = mask_logits(logits, mask)
    entropy_gradient = jax.grad(lambda x: make_distribution(x).entropy())(logits)
    return (
        jax.vmap(make_distribution(logits).log_prob)(actions),
        make_distribution(logits).entropy(),
        entropy_gradient,
        make_distribution(logits).mode(),
    )


@jax.jit(static_argnums=0)
def draw_samples(family, logits, mask):
    distribution = FAMILIES[family][0](mask_logits(logits, mask))
    return jax.vmap(distribution.sample)(distribution.sample_noise(jax.random.key(0), (SAMPLE_COUNT, 5)))


def test_categorical_matches_known_values():
    log_probs, entropy, _, mode = evaluate_distribution(
        "discrete", np.log(np.float32([1, 2, 1, 9, 9])), np.bool_([1, 1, 1, 0, 0])
    )
    np.testing.assert_allclose(np.exp(log_probs), [0.25, 0.5, 0.25, 0, 0], rtol=1e-6)
    assert entropy == pytest.approx(1.5 * np.log(2))
    assert mode == 1


@pytest.mark.parametrize("family", FAMILIES)
@seeded_settings
@given(float_arrays(5, limit=200), bool_arrays(5))
def test_discrete_distribution_is_consistent_when_saturated_or_masked(family, logits, mask):
    mask[[0, 2]] = True
    log_probs, entropy, entropy_gradient, mode = map(np.asarray, evaluate_distribution(family, logits, mask))
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)
    assert entropy == pytest.approx(-np.exp(log_probs) @ log_probs, abs=1e-5)
    assert np.isfinite(entropy_gradient).all()
    assert log_probs[FAMILIES[family][1].tolist().index(mode.tolist())] == log_probs.max()


@pytest.mark.parametrize("family", FAMILIES)
def test_discrete_samples_follow_probabilities_and_respect_mask(family):
    logits, mask = np.float32([0.5, -0.5, 1, 80, 0]), np.bool_([1, 1, 1, 0, 1])
    samples, actions = np.asarray(draw_samples(family, logits, mask)), FAMILIES[family][1]
    counts = np.array([(samples == action).reshape(SAMPLE_COUNT, -1).all(1).sum() for action in actions])
    probabilities = np.exp(np.float64(evaluate_distribution(family, logits, mask)[0]))
    is_possible = probabilities > 0
    assert not is_possible.all()
    assert counts[is_possible].sum() == SAMPLE_COUNT
    assert (
        stats.chisquare(counts[is_possible], SAMPLE_COUNT * probabilities[is_possible] / probabilities.sum()).pvalue
        > 1e-3
    )


@seeded_settings
@given(float_arrays(3), float_arrays(3, limit=3), float_arrays(3))
def test_gaussian_matches_scipy(mean, log_std, action):
    actual, expected = Gaussian(mean, log_std), stats.norm(mean, np.exp(np.float64(log_std)))
    assert jax.jit(Gaussian.log_prob)(actual, action) == pytest.approx(
        expected.logpdf(action).sum(), rel=1e-5, abs=1e-5
    )
    assert jax.jit(Gaussian.entropy)(actual) == pytest.approx(expected.entropy().sum(), abs=1e-5)


def test_gaussian_samples_have_expected_mean_and_std():
    gaussian = Gaussian(np.full(SAMPLE_COUNT, 3, np.float32), np.full(SAMPLE_COUNT, np.log(0.5), np.float32))
    samples = gaussian.sample(Gaussian.sample_noise(jax.random.key(0), (SAMPLE_COUNT,)))
    assert stats.kstest(np.asarray(samples), stats.norm(3, 0.5).cdf).pvalue > 1e-3
