"""Reconstructing under a `Noise` that is given."""

import dask.array as da
import numpy as np
import pytest
from cameras import CAMERAS, decibels, expose
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scenes import PSF, X, Y, best_blur_error, cells, error
from scipy import ndimage, sparse

import pybernstop as bs
from pybernstop.inputs.pixels import as_pixels
from pybernstop.methods.selection.splitting import splits
from pybernstop.model.counting import remove_negatives, round_keeping_sums
from pybernstop.model.observation import observe
from pybernstop.model.operators import Identity

COUNTS = np.random.default_rng(0).poisson(3 * cells())
VALUES = arrays(float, array_shapes(max_dims=3, max_side=9), elements=st.floats(-5, 20))


@given(VALUES)
def test_negatives_are_paid_for_by_other_pixels(values):
    found = remove_negatives(values)
    assert np.all((found >= 0) & (found <= np.maximum(values, 0) * (1 + 1e-12)))
    assert found.sum() == pytest.approx(max(values.sum(), 0), abs=1e-9)


@given(VALUES.map(np.abs))
def test_rounding_keeps_running_sums_and_whole_numbers(values):
    found = round_keeping_sums(values)
    assert np.all((found >= 0) & (found % 1 == 0) & (abs(np.cumsum(found - values, -1)) < 1))
    assert np.array_equal(round_keeping_sums(found), found)


@pytest.mark.parametrize("method", ["auto", "learned", "tv", "log-tv", "patch", "wavelet"])
def test_every_method_undoes_a_gain_and_an_offset(method):
    counts, noise = COUNTS[:48, :48], bs.Noise(gain=4, offset=100)
    plain = bs.reconstruct(counts, method=method)
    kept = bs.reconstruct(100 + 4 * counts, noise=noise, method=method)
    assert kept.noise == noise
    np.testing.assert_allclose(kept.image, 100 + 4 * plain.image, 1e-4)
    if method != "log-tv":
        taken = bs.reconstruct(100 + 4 * counts, noise=noise, background=100, method=method)
        np.testing.assert_allclose(taken.image, 4 * plain.image, atol=0.01)
    if plain.error is not None:
        np.testing.assert_allclose(kept.error, 4 * plain.error, 1e-4)


def test_maximum_likelihood_gives_fractional_values_back():
    values = np.random.default_rng(0).uniform(99, 120, (8, 9))
    found = bs.reconstruct(values, noise=bs.Noise(2, 100, 3), method="tv", weight=0)
    np.testing.assert_allclose(found.image, values)


@pytest.mark.parametrize(
    ("camera", "options"),
    [
        ("sCMOS", {"method": "tv"}),
        ("PMT", {"method": "tv"}),
        ("sCMOS", {"psf": PSF}),
        ("EMCCD less its dark frame", {"psf": PSF}),
        ("EMCCD", {"axes": (0, 1, 2)}),
    ],
)
def test_choices_by_held_out_counts_suit_a_camera(camera, options):
    """They gain about as much as on counts with the same ratio of signal to noise."""
    scene = 4 * (np.stack([cells()[:48, :48]] * 4) if "axes" in options else cells())
    blurred = ndimage.convolve(scene, PSF / PSF.sum()) if "psf" in options else scene
    frame, _, noise = expose(camera, blurred)
    unit, offset = CAMERAS[camera][:2]
    found = (bs.reconstruct(frame, noise=noise, **options).image - offset) / unit
    share = unit / noise.gain
    counts = np.random.default_rng(1).poisson(share * blurred + (noise.read / noise.gain) ** 2)
    model = {"exposure": share, "background": (noise.read / noise.gain) ** 2}
    assert decibels(found, bs.reconstruct(counts, **model, **options).image, scene) > -1


def test_the_parts_of_a_camera_frame_are_uncorrelated():
    frame, _, noise = expose("EMCCD", np.full((200, 200), 6.0))
    data = observe(as_pixels(frame).with_noise(noise), False, Identity(frame.shape)).likelihood
    training, held = next(splits(data, np.random.default_rng(0)))
    assert abs(np.corrcoef(training.counts.ravel(), held.counts.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("camera", ["sCMOS", "EMCCD less its dark frame"])
@pytest.mark.parametrize("method", ["auto", "tv"])
def test_dark_regions_are_not_biased(camera, method):
    """The mean of one frame's dark part scatters by 0.01 photons, so several are averaged."""
    photons, shifts = np.where(X < 64, 0.05, 5), []
    for seed in range(10 if method == "auto" else 1):
        frame, _, noise = expose(camera, photons, seed)
        shifts.append((bs.reconstruct(frame, noise=noise, method=method).image - frame)[X < 56])
    assert abs(np.mean(shifts)) < 0.03 * CAMERAS[camera][0] * (1 + (method == "tv"))


def test_the_image_goes_negative_only_with_the_data():
    frame, _, noise = expose("EMCCD less its dark frame", np.where(X < 48, 0.0, 5))
    assert bs.reconstruct(frame - 40, noise=noise).image[X < 40].mean() == pytest.approx(-40, 0.05)
    frame, _, noise = expose("sCMOS", np.where(X < 48, 0.0, 5))
    assert bs.reconstruct(frame, noise=noise, background=100).image.min() >= 0


def scmos_with_maps(frames=()):
    rng = np.random.default_rng(0)
    gain, offset = rng.normal(2, 0.1, X.shape), rng.normal(100, 4, X.shape)
    read = np.where(rng.random(X.shape) < 0.03, 20, 2.0)
    photons = rng.poisson(2 * cells(), (*frames, *X.shape))
    frame = offset + gain * photons + read * rng.standard_normal(photons.shape)
    return frame, bs.Noise(gain, offset, read)


def test_maps_weigh_each_pixel_by_its_own_noise():
    frame, noise = scmos_with_maps()
    model = {"exposure": noise.gain, "background": noise.offset}
    mapped = bs.reconstruct(frame, noise=noise, **model)
    even = bs.reconstruct(frame, noise=bs.Noise(2, 100, 2), **model)
    assert decibels(mapped.image, even.image, 2 * cells()) > 3
    assert mapped.summary()["noise"] == {
        "gain": "map",
        "offset": "map",
        "read": "map",
        "correlation": 1,
    }
    with_pattern = bs.reconstruct(frame, noise=noise).image
    assert error((with_pattern - noise.offset) / 2, 2 * cells()) < 1.3 * error(
        mapped.image, 2 * cells()
    )


def test_maps_serve_a_stack_in_memory_and_on_dask():
    frames, noise = scmos_with_maps((2,))
    found = bs.reconstruct(frames, noise=noise)
    assert np.array_equal(found.image[1], bs.reconstruct(frames[1], noise=noise).image)
    assert np.array_equal(
        found.image, bs.reconstruct(da.from_array(frames), noise=noise).image.compute()
    )
    assert "gain 1." in str(found)


def test_a_beam_profile_under_an_offset():
    beam = np.exp(-((X - 48) ** 2 + (Y - 48) ** 2) / 400)
    frame, _, noise = expose("sCMOS", 10 * beam)
    for known in noise, "auto":
        found = bs.reconstruct(frame, noise=known, exposure=2.2 * beam, background=100).image
        assert found[beam > 0.5].mean() == pytest.approx(10, 0.05)
        assert found.max() < 40


def test_a_gain_and_a_dispersion_together():
    counts = bs.simulate_counts(20 * cells(), dispersion=4, rng=0)
    plain = bs.reconstruct(counts, dispersion=4).image
    np.testing.assert_allclose(bs.reconstruct(8 * counts, dispersion=4).image, 8 * plain, 1e-4)


def test_an_operator_sees_a_camera():
    rng = np.random.default_rng(0)
    matrix, truth = sparse.random_array((600, 30), density=0.1, rng=rng), rng.uniform(20, 60, 30)
    frame, _, noise = expose("sCMOS", matrix @ truth)
    model = {"operator": 2.2 * matrix, "background": 100, "noise": noise}
    found = bs.reconstruct(frame, **model, method="l1", weight=0).image
    np.testing.assert_allclose(found, truth, 0.2)


@pytest.mark.parametrize("trials", [None, 60])
def test_nan_is_missing(trials):
    mask = np.random.default_rng(1).random(X.shape) < 0.05
    found = bs.reconstruct(np.where(mask, np.nan, COUNTS), trials)
    assert np.array_equal(found.ignored, mask)
    assert np.array_equal(found.image, bs.reconstruct(COUNTS, trials, mask=mask).image)


def test_a_masked_camera_frame_is_filled_at_its_level():
    frame, truth, _ = expose("sCMOS", 4 * cells())
    mask = np.random.default_rng(1).random(X.shape) < 0.2
    found = bs.reconstruct(np.where(mask, np.nan, frame))
    assert found.noise.variance(truth.mean()) == pytest.approx(np.var(frame - truth), 0.25)
    assert error(found.image, truth) < best_blur_error(frame * ~mask, ~mask, truth)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.Noise(gain=0), "gain must be positive"),
        (lambda: bs.Noise(read=[1, -1]), r"read\[1\] is -1"),
        (lambda: bs.Noise(offset=np.nan), "offset must be finite"),
        (lambda: bs.reconstruct(COUNTS, noise=2.0), "noise must be a Noise"),
        (lambda: bs.reconstruct(COUNTS, noise=bs.Noise(np.ones(5))), r"gain has shape \(5,\)"),
        (lambda: bs.reconstruct(COUNTS, 50, noise=bs.Noise(2)), "either trials or noise"),
        (lambda: bs.reconstruct(COUNTS / 2, 50), "whole numbers"),
        (lambda: bs.reconstruct(COUNTS / 2, method="learned"), "noise="),
        (lambda: bs.reconstruct(np.full((4, 4), np.nan)), "no pixel"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
