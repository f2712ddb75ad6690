"""The named methods: their automatic weights, and what each is good at."""

import numpy as np
import pytest
from scenes import PHANTOM, RULES, STRIPES, X, Y, error
from scipy import ndimage

import pybernstop as bs


@pytest.mark.parametrize("method", ["tv", "log-tv", "reweighted-tv", "wavelet", "patch"])
@pytest.mark.parametrize(
    ("rule", "allowed"), [("fixed", 0.3), ("adaptive", 0.7), ("first photon", 0.7)]
)
def test_the_automatic_weight_is_near_the_best(method, rule, allowed):
    truth = ndimage.gaussian_filter(PHANTOM, 1) + STRIPES / 4
    scan = bs.simulate(RULES[rule], truth, rng=1)
    chosen = bs.reconstruct(*scan, method=method, tol=1e-3)
    others = (
        bs.reconstruct(*scan, method=method, weight=factor * chosen.weight, tol=1e-3).image
        for factor in (0.4, 0.7, 1.4, 2.5)
    )
    assert error(chosen.image, truth) < 10 ** (allowed / 10) * min(error(x, truth) for x in others)


def test_the_automatic_weight_is_valid_for_overdispersed_counts():
    truth = 1000 * PHANTOM
    counts, options = (
        bs.simulate_counts(truth, dispersion=3, rng=0),
        {"method": "tv", "dispersion": 3},
    )
    chosen = bs.reconstruct(counts, tol=1e-3, **options)
    others = (
        bs.reconstruct(counts, weight=f * chosen.weight, tol=1e-3, **options) for f in (0.5, 2)
    )
    assert error(chosen.image, truth) < 1.07 * min(error(x.image, truth) for x in others)
    assert error(bs.reconstruct(counts, dispersion=3).image, truth) < error(chosen.image, truth)


@pytest.mark.parametrize("method", ["auto", "tv", "log-tv", "reweighted-tv"])
@pytest.mark.parametrize(("detections", "cap"), [(1, 12), (1, 60), (3, 100)])
def test_a_cap_on_the_trials_is_not_taken_for_detail(method, detections, cap):
    rule = bs.Rule.until_detections(detections, max_trials=cap)
    image = bs.reconstruct(*bs.simulate(rule, np.full(X.shape, 0.03), rng=1), method=method).image
    assert np.sqrt(error(image, 0.03)) < 0.1 * 0.03


@pytest.mark.parametrize("options", [{"psf": np.ones((3, 3))}, {"axes": (0, 1, 2)}])
def test_nor_is_it_through_a_psf_or_in_a_volume(options):
    truth = np.full((80, 80) if "psf" in options else (16, 24, 24), 0.03)
    scan = bs.simulate(bs.Rule.until_detections(1, max_trials=25), truth, rng=0)
    assert np.sqrt(error(bs.reconstruct(*scan, method="tv", **options).image, truth)) < 0.1 * 0.03


@pytest.mark.parametrize("side", [4, 8, 24])
def test_wavelets_fill_a_hole_to_the_level_around_it(side):
    hole = (abs(X - 29.5) < side / 2) & (abs(Y - 39.5) < side / 2)
    counts = np.random.default_rng(0).poisson(10, X.shape)
    image = bs.reconstruct(counts, mask=hole, method="wavelet", tol=1e-3).image
    assert image[hole].mean() == pytest.approx(image[~hole].mean(), 0.04)


def test_patches_beat_tv_on_texture_and_reweighting_beats_it_on_edges():
    for truth, method in ((STRIPES, "patch"), (PHANTOM, "reweighted-tv")):
        counts = np.random.default_rng(0).binomial(200, truth)
        ours, plain = (bs.reconstruct(counts, 200, method=m).image for m in (method, "tv"))
        assert error(ours, truth) < error(plain, truth) / 2


def test_a_small_object_on_a_wide_dark_field_decides_the_weight():
    truth = np.full((900, 900), 0.001)
    truth[500:580, 700:780] = 100 * PHANTOM
    counts, near = np.random.default_rng(0).poisson(truth), np.s_[500:580, 700:780]
    whole, alone = (bs.reconstruct(c, method="log-tv", tol=1e-2) for c in (counts, counts[near]))
    assert error(whole.image[near], truth[near]) < 1.2 * error(alone.image, truth[near])


@pytest.mark.parametrize("seed", range(4))
def test_tv_keeps_the_light_of_a_few_counts(seed):
    counts = np.random.default_rng(seed).poisson(0.002, (48, 48))
    assert bs.reconstruct(counts, method="tv").image.sum() == pytest.approx(counts.sum(), 0.2)
