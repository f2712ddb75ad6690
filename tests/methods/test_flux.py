"""Trials with an exposure, as on a SPAD array: the image is the flux."""

import dask.array as da
import numpy as np
import pytest
from scenes import cells, error
from scipy import ndimage

import pybernstop as bs

SCENE = cells()[:64, :64] / cells()[:64, :64].max()
FLAT = np.random.default_rng(1).uniform(0.7, 1.3, SCENE.shape) * np.linspace(0.5, 1, 64)


def detect(flux, trials, exposure, background=0.0):
    return np.random.default_rng(0).binomial(
        trials, 1 - (1 - background) * np.exp(-exposure * flux)
    )


@pytest.mark.parametrize("method", ["auto", "learned"])
def test_an_even_exposure_converts_the_probability(method):
    counts = detect(SCENE, 20, 2.0)
    chance, flux = (bs.reconstruct(counts, 20, exposure=e, method=method) for e in (None, 2.0))
    np.testing.assert_allclose(flux.image, -np.log1p(-chance.image) / 2)
    np.testing.assert_allclose(flux.error, chance.error / (1 - chance.image) / 2)


@pytest.mark.parametrize(("peak", "trials"), [(0.01, 1000), (1, 8), (4.6, 8), (4.6, 255)])
def test_a_flat_field_and_hot_pixels_leave_no_trace(peak, trials):
    truth = peak * (0.3 + 0.7 * SCENE)
    hot = min(peak, 0.5) * np.where(np.random.default_rng(2).random(SCENE.shape) < 0.03, 1, 0.05)
    found = bs.reconstruct(detect(truth, trials, FLAT, hot), trials, exposure=FLAT, background=hot)
    even = bs.reconstruct(detect(truth, trials, 0.75), trials, exposure=0.75)
    assert found.image.mean() == pytest.approx(truth.mean(), 0.04)
    assert error(found.image, truth) < 1.6 * error(even.image, truth)
    assert 0.4 < error(found.image, truth) / np.mean(found.error**2) < 2.5


def test_one_bit_frames_near_saturation_give_their_flux():
    bits = detect(np.full((16, 32, 32), 4.6), 1, 1.0)  # p = 0.99
    image = bs.reconstruct(bits, 1, exposure=1.0, axes=(0, 1, 2)).image
    assert np.median(image) == pytest.approx(4.6, 0.1)


def test_pixels_that_always_detect_or_see_nothing_stay_finite():
    exposure = np.ones((32, 32))
    exposure[5] = 0
    result = bs.reconstruct(10 * exposure.astype(int), 10, exposure=exposure)
    assert np.all((result.image > 3) & np.isfinite(result.image + result.error))
    with pytest.raises(ValueError, match="0 where there is no exposure"):
        bs.reconstruct(np.ones((32, 32), int), 10, exposure=exposure)


@pytest.mark.parametrize("method", ["auto", "learned"])
def test_a_psf_blurs_the_flux(method):
    truth = 4 * SCENE
    counts = detect(ndimage.gaussian_filter(truth, 1.5), 255, FLAT)
    sharp, plain = (
        bs.reconstruct(counts, 255, exposure=FLAT, psf=psf, method=method).image
        for psf in (1.5, None)
    )
    assert sharp.mean() == pytest.approx(truth.mean(), 0.02)
    assert error(sharp, truth) < 0.7 * error(plain, truth)


def test_dask_gives_the_same_flux():
    counts = detect(np.array([SCENE, SCENE]), 8, FLAT)
    lazy, eager = (bs.reconstruct(x, 8, exposure=FLAT) for x in (da.from_array(counts), counts))
    np.testing.assert_allclose(lazy.image.compute(), eager.image)
