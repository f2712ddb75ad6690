"""The shift of counts against a reference, on scenes that can be moved exactly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import Binomial, NegativeBinomial
from pybernstop.model.registration import find_shift, is_clear, move, subpixel_gain

SHAPE = (48, 56)


def spots(shift=(0, 0), seed=0):
    """Gaussian spots on a floor, with a mean near 1."""
    centres = np.random.default_rng(seed).uniform(-10, 66, (70, 2, 1, 1))
    away = np.indices(SHAPE) - centres - np.reshape(shift, (2, 1, 1))
    return 0.2 + 5 * np.exp(-np.sum(away**2, axis=1) / 4).sum(axis=0)


def observe(scene, rng, exposure=1.0, background=0.0):
    exposure = np.broadcast_to(exposure, scene.shape)
    counts = rng.poisson(exposure * scene + background) * (exposure > 0)
    return NegativeBinomial(1.0 * counts, exposure, background)


@pytest.mark.parametrize("case", ["even", "adaptive", "holes", "background", "pulses"])
def test_shifts_are_found_to_within_their_errors(case):
    rng, scores = np.random.default_rng(0), []
    for shift in rng.uniform(-4, 4, (25, 2)):
        exposure = {"adaptive": np.sqrt(spots()), "holes": 2.0 * (rng.random(SHAPE) < 0.4)}
        background = 3 * spots(seed=1) if case == "background" else 0.0
        data = observe(spots(shift), rng, exposure.get(case, 1.0), background)
        if case == "pulses":
            data = Binomial(1.0 * rng.binomial(40, spots(shift) / 40), np.full(SHAPE, 40.0))
        found, variance = find_shift(data, 7 * spots())
        assert np.all(variance < 0.2**2)
        scores.append((found - shift) ** 2 / variance)
    assert 0.4 < np.mean(scores) < 2


@pytest.mark.parametrize("level", [0.02, 1, 1000])
def test_a_still_scene_shows_no_clear_shift_against_a_denoised_reference(level):
    rng, alarms = np.random.default_rng(0), 0
    for seed in range(30):
        before, after = (observe(spots(seed=seed), rng, level) for _ in range(2))
        alarms += is_clear(*find_shift(after, posterior(before).mean))
    assert alarms <= 1  # any test of significance has a false alarm now and then


def test_a_third_of_a_pixel_is_clear_at_a_few_counts():
    assert is_clear(*find_shift(observe(spots((0.3, 0)), np.random.default_rng(0), 3), spots()))


@pytest.mark.parametrize("level", [0, 1])
def test_a_blank_scene_leaves_the_shift_unknown(level):
    flat = np.full(SHAPE, 1.0 * level)
    shift, variance = find_shift(observe(flat, np.random.default_rng(0)), flat, near=(1, 0))
    np.testing.assert_allclose(shift, (1, 0), atol=1e-6)
    assert np.all(variance > 1)


def test_counts_are_placed_in_a_larger_reference():
    part = observe(spots()[20:44, 9:39], np.random.default_rng(0), 20)
    np.testing.assert_allclose(find_shift(part, spots(), (-18, -11))[0], (-20, -9), atol=0.1)


@given(st.tuples(st.integers(-7, 7), st.integers(-7, 7)), st.sampled_from(["zero", "edge"]))
def test_moving_by_whole_pixels_agrees_with_scipy(shift, fill):
    values, mode = np.arange(1, 21).reshape(4, 5), {"zero": "constant", "edge": "nearest"}[fill]
    expected = ndimage.shift(values, shift, order=0, mode=mode)
    np.testing.assert_array_equal(move(values, shift, fill=fill), expected)


def test_the_gain_accounts_for_a_fraction_of_a_pixel():
    fraction = np.array([0.4, -0.3])
    moved = spots() * subpixel_gain(spots(), fraction)
    inner = np.s_[3:-3, 3:-3]  # at the edges, light comes in that the image does not show
    after, before = (np.std((x - spots(fraction))[inner]) for x in (moved, spots()))
    assert after < 0.2 * before


def test_points_on_a_background_show_no_false_shift_under_very_uneven_exposure():
    points = (np.indices(SHAPE) % 12 == 5).all(axis=0)
    exposure = 20 + 2000 * ndimage.gaussian_filter(5.0 * points, 1)
    # The reference is too dim at the points, and slightly lopsided.
    reference = 1e-4 + 0.02 * points + 0.002 * move(points, (1, 0))
    data = observe(1e-4 + 0.05 * points, np.random.default_rng(0), exposure, 0.01 * exposure)
    assert np.abs(find_shift(data, reference, reach=8)[0]).max() < 0.3
