import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from stopping.trellis_oracles import backgrounds, posterior, priors

import pybernstop as bs

PRIOR = bs.Beta(2, 152)


@given(priors, backgrounds, st.integers(0, 60), st.integers(0, 60))
def test_moments_match_the_binomial_expansion(prior, background, k, misses):
    result = bs.estimate(k, k + misses, prior, background=background)
    expected = posterior(prior, k, k + misses, background)
    assert result.mean == pytest.approx(expected["mean"], rel=1e-11)
    assert result.variance == pytest.approx(expected["squared"], rel=1e-10)


@pytest.mark.parametrize("background", [0, 1e-3, 0.1])
@pytest.mark.parametrize(
    ("alpha", "k", "m"), [(2, 0, 0), (0.3, 4, 30), (2, 9, 9), (0.3, 5200, 50_000), (2, 800, 50_000)]
)
def test_intervals_match_quadrature(alpha, k, m, background):
    result = bs.estimate(k, m, bs.Beta(alpha, 20), background=background)

    def log_density(p):  # of p^α, which removes the pole at 0
        return k * np.log(background + (1 - background) * p) + (19 + m - k) * np.log1p(-p)

    def mass(start, end):
        peak = log_density(result.mean)
        return integrate.quad(
            lambda u: np.exp(log_density(u ** (1 / alpha)) - peak),
            start**alpha,
            end**alpha,
            epsabs=0,
            epsrel=1e-10,
        )[0]

    lower, upper = result.interval(0.9)
    reach = 40 * np.sqrt(result.variance)
    edges = [max(lower - reach, 0), lower, upper, min(upper + reach, 1)]
    masses = np.array([mass(*edges[i : i + 2]) for i in range(3)])
    np.testing.assert_allclose(masses / masses.sum(), [0.05, 0.9, 0.05], rtol=1e-6)


def test_intervals_cover_the_truth_after_adaptive_stopping():
    scene = np.random.default_rng(0).beta(2, 152, (200, 200))
    counts, trials = bs.simulate(bs.design(PRIOR, 100, background=0.01), scene, rng=1)
    lower, upper = bs.estimate(counts, trials, PRIOR, background=0.01).interval(0.9)
    assert np.mean((lower < scene) & (scene < upper)) == pytest.approx(0.9, abs=0.006)


def test_each_pixel_may_have_its_own_background():
    counts, background = [5, 5, 2, 7], [0.2, 0.0, 0.2, 0.01]
    together = bs.estimate(counts, 20, PRIOR, background=background)
    for i, (k, b) in enumerate(zip(counts, background, strict=True)):
        alone = bs.estimate(k, 20, PRIOR, background=b)
        assert together.mean[i] == pytest.approx(alone.mean)
        assert together.interval()[0][i] == pytest.approx(alone.interval()[0])


@pytest.mark.parametrize("most", [6, 2**50], ids=["small", "large"])
def test_pixels_that_share_their_work_keep_their_own_answers(most):
    rng = np.random.default_rng(0)
    trials = rng.choice(rng.integers(0, most, 9), (40, 30)).T
    counts = trials // rng.integers(1, 5, trials.shape)
    mean = bs.estimate(counts, trials, PRIOR).mean
    np.testing.assert_allclose(mean, (2 + counts) / (154 + trials), rtol=1e-15)


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i8", "f4"])
def test_no_dtype_overflows(dtype):
    result = bs.estimate(np.array([40], dtype), np.array([43_636], dtype), PRIOR)
    assert result.mean == pytest.approx(42 / 43_790)


def test_huge_trials_and_masked_pixels():
    counts = np.ma.array([2**30, -1], mask=[0, 1])
    result = bs.estimate(counts, 2**31, bs.Beta(1, 3))
    np.testing.assert_allclose(result.mean, [0.5, 0.25])
    np.testing.assert_allclose(result.variance, [0.25 / 2**31, 0.0375])


def test_refusals_give_the_reason():
    with pytest.raises(ValueError, match=r"counts\[1\] is 9"):
        bs.estimate([1, 9], 5, PRIOR)
    with pytest.raises(ValueError, match="less than 1"):
        bs.estimate(1, 5, PRIOR, background=1)
    with pytest.raises(ValueError, match="limit"):
        bs.estimate(2**40, 2**41, PRIOR, background=0.1)
    with pytest.raises(ValueError, match="level"):
        bs.estimate(1, 5, PRIOR).interval(95)
    with pytest.raises(ValueError, match="nothing to fit"):
        bs.fit_prior([0, 0], 0)


@pytest.mark.parametrize("background", [0, 0.02])
@pytest.mark.parametrize(
    "rule", [bs.Rule.fixed(150), bs.Rule.until_detections(4, max_trials=400)], ids=repr
)
def test_the_fit_recovers_the_prior(rule, background):
    scene = np.random.default_rng(0).beta(0.7, 20, 40_000)
    data = bs.simulate(rule, scene, background=background, rng=1)
    fitted = bs.fit_prior(*data, background=background)
    assert (fitted.alpha, fitted.beta) == pytest.approx((0.7, 20), rel=0.05)


def test_the_fit_is_within_a_hair_of_maximum_likelihood():
    rng = np.random.default_rng(0)
    trials = rng.integers(0, 80, 5000)
    counts = rng.binomial(trials, rng.beta(3, 9, 5000))
    fitted = bs.fit_prior(counts, trials)
    alpha, beta = np.meshgrid(*[np.linspace(0.9, 1.1, 11)] * 2)
    likelihood = stats.betabinom.logpmf(
        counts[:, None, None], trials[:, None, None], fitted.alpha * alpha, fitted.beta * beta
    ).sum(axis=0)
    assert likelihood.argmax() == likelihood.size // 2


@pytest.mark.parametrize(
    ("counts", "trials", "mean"),
    [
        (np.zeros((32, 32)), 100, 0),
        (np.eye(1, 1024), 100, 0),
        (np.full((32, 32), 100), 100, 1),
        (np.full((256, 256), 5), 100, 0.05),
        ([10, 20, 40], [100, 200, 400], 0.1),
        (np.arange(1000) % 4 == 0, 1, 0.25),
    ],
    ids=["dark", "one count", "saturated", "flat", "equal ratios", "single trials"],
)
def test_degenerate_pilots_give_a_usable_prior(counts, trials, mean):
    prior = bs.fit_prior(counts, trials)
    assert prior.mean == pytest.approx(mean, rel=0.15, abs=1e-4)
    assert bs.design(prior, 50, max_trials=500).expected_trials() == pytest.approx(50)
