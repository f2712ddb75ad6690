import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pybernstop.methods.selection.splitting import splits
from pybernstop.model.likelihoods import Binomial, LeastSquares, NegativeBinomial, draw_counts

RNG = np.random.default_rng(0)
TRIALS = RNG.integers(5, 40, 12).astype(float)
COUNTS = np.append(RNG.integers(0, 5, 11), TRIALS[-1]).astype(float)
SIGNAL, OTHER = RNG.uniform(0.05, 0.9, (2, 12))
TERMS = [
    Binomial(COUNTS, TRIALS),
    Binomial(COUNTS, TRIALS, RNG.uniform(0, 0.1, 12)),
    *(NegativeBinomial(COUNTS, TRIALS, 0.3, r) for r in (0.05, 2, 1e12, math.inf)),
]


def log_probabilities(term, signal):
    mean = term.mean(signal)
    if isinstance(term, Binomial):
        return stats.binom.logpmf(COUNTS, TRIALS, mean / TRIALS)
    if term.dispersion > 1e9:
        return stats.poisson.logpmf(COUNTS, mean)
    return stats.nbinom.logpmf(COUNTS, term.dispersion, 1 / (1 + mean / term.dispersion))


@pytest.mark.parametrize("term", TERMS)
def test_the_misfit_is_scipys_likelihood(term):
    expected = np.sum(log_probabilities(term, OTHER) - log_probabilities(term, SIGNAL))
    assert term.misfit(SIGNAL) - term.misfit(OTHER) == pytest.approx(expected, 1e-8)


@pytest.mark.parametrize("term", TERMS)
def test_the_variance_is_the_inverse_of_the_fisher_information(term):
    expected = replace(term, counts=term.mean(SIGNAL))
    information = (expected.gradient(SIGNAL + 1e-6) - expected.gradient(SIGNAL - 1e-6)) / 2e-6
    np.testing.assert_allclose(term.sensitivity / term.unit_variance(SIGNAL), information, 1e-6)


@pytest.mark.parametrize("term", [*TERMS, LeastSquares(COUNTS, TRIALS)])
def test_the_gradient_agrees_with_finite_differences(term):
    slopes = [(term.misfit(SIGNAL + d) - term.misfit(SIGNAL - d)) / 2e-6 for d in 1e-6 * np.eye(12)]
    np.testing.assert_allclose(term.gradient(SIGNAL), slopes, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(term.convexified(SIGNAL).gradient(SIGNAL), term.gradient(SIGNAL))


@pytest.mark.parametrize(
    "term",
    [
        Binomial(np.zeros(200_000), np.full(200_000, 30.0), 0.05),
        NegativeBinomial(np.zeros(200_000), np.full(200_000, 30.0), 1.0),
        NegativeBinomial(np.zeros(200_000), np.full(200_000, 30.0), 1.0, 3.0),
    ],
)
def test_held_out_counts_are_independent_of_the_rest_and_follow_the_model(term):
    rng, signal = np.random.default_rng(1), np.full(200_000, 0.4)
    if isinstance(term, Binomial):
        drawn = replace(term, counts=1.0 * rng.binomial(30, term.mean(signal) / 30))
    else:
        drawn = replace(term, counts=1.0 * draw_counts(term.mean(signal), term.dispersion, rng))
    pairs = list(splits(drawn, rng))
    np.testing.assert_array_equal(sum(held.counts for _, held in pairs), drawn.counts)
    for parts in pairs:
        residuals = [part.counts - part.mean(signal) for part in parts]
        assert abs(np.corrcoef(residuals)[0, 1]) < 0.01
        for part, residual in zip(parts, residuals, strict=True):
            variance = np.mean(part.sensitivity * part.unit_variance(signal))
            assert np.mean(residual**2) == pytest.approx(variance, 0.04)


@pytest.mark.parametrize("cap", [10, 50, 10_000])
def test_first_photon_data_split_into_parts_that_know_nothing_of_each_other(cap):
    rng = np.random.default_rng(2)
    waits = rng.geometric(0.02, 200_000)
    training, held = next(splits(Binomial(1.0 * (waits <= cap), 1.0 * np.minimum(waits, cap)), rng))
    surprise = held.counts - 0.02 * held.exposure
    for seen in (training.counts, training.exposure):
        assert abs(np.corrcoef(seen, surprise)[0, 1]) < 0.01
    assert held.pooled() == pytest.approx(0.02, 0.04)
