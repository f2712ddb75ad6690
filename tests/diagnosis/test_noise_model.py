"""What the default finds out about a detector, and what it must not imagine."""

import math
from functools import partial

import dask.array as da
import numpy as np
import pytest
from cameras import CAMERAS, decibels, expose
from scenes import PSF, X, best_blur_error, cells, error
from scipy import ndimage

import pybernstop as bs
from pybernstop.methods.selection import excerpt
from pybernstop.tiling import blocks

COUNTS = np.random.default_rng(0).poisson(3 * cells())


def are_counts(values, **options):
    found = bs.diagnose(values, **options)
    return (found.noise, found.dispersion) == (bs.Noise(), math.inf)


def texture(width, contrast=0.3, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(128, 128)), width)
    return np.exp(contrast * field / field.std())


def stars(density, width, sky, seed=0):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(
        rng.lognormal(size=(128, 128)) * (rng.random((128, 128)) < density), width
    )
    return (field / field.mean() + sky) / (1 + sky)


@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize(
    "scene", [2 * cells(), 20 * cells(), 2 * stars(0.004, 1.5, 0.3)], ids=["2", "20", "spots"]
)
def test_one_frame_is_nearly_as_good_as_the_known_model(camera, scene):
    frame, truth, noise = expose(camera, scene)
    found = bs.reconstruct(frame).image
    assert decibels(found, bs.reconstruct(frame, noise=noise).image, truth) > -0.4
    assert error(found, truth) < best_blur_error(frame, 1, truth)


@pytest.mark.parametrize("factor", [2, 16, 100, 0.37, 1 / 255, np.float32(1e-6)])
@pytest.mark.parametrize("level", [0.02, 3, 300])
def test_a_common_factor_is_divided_out(factor, level):
    counts = np.random.default_rng(0).poisson(level * cells())
    found = bs.reconstruct(factor * counts.astype(np.result_type(factor, "f4")))
    assert found.noise.gain == pytest.approx(factor, 1e-5)
    np.testing.assert_allclose(
        found.image / factor, bs.reconstruct(counts).image, 1e-3, level / 1e3
    )


def test_a_camera_whose_bits_were_shifted():
    frame, truth, _ = expose("sCMOS", 2 * cells())
    assert (
        decibels(bs.reconstruct(16 * frame).image / 16, bs.reconstruct(frame).image, truth) > -0.1
    )


@pytest.mark.parametrize(
    "values",
    [
        np.full((40, 40), 8),
        np.full((40, 40), 0.3),
        np.full((40, 40), -2.5),
        np.kron([[10, 40], [40, 0]], np.ones((20, 20), int)),
        np.where(COUNTS > 3, np.nan, 8),
        np.pad([[1000]], 20),
        [[0, 0, 4, 4]],
    ],
)
def test_no_gain_is_taken_from_values_that_do_not_scatter(values):
    found = bs.reconstruct(values)
    assert found.noise.gain == 1
    if np.ptp(values) == 0:
        np.testing.assert_allclose(found.image, values, 1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (2,), (1, 7), (3, 3), (5, 40), (300,), (17, 19)])
def test_a_small_frame_of_any_values_gives_an_image(shape):
    values = np.random.default_rng(0).normal(1, 3, shape)
    image = bs.reconstruct(values).image
    assert np.all((image >= values.min() - 3) & (image <= values.max() + 3))


def test_nothing_is_guessed_with_trials_or_by_a_named_method():
    assert bs.reconstruct(4 * COUNTS, 200).noise == bs.Noise()
    assert bs.reconstruct(4 * COUNTS, method="learned").noise == bs.Noise()
    assert bs.reconstruct(4 * COUNTS, noise=bs.Noise()).noise == bs.Noise()
    assert bs.reconstruct(COUNTS > 1).noise == bs.Noise()


SCENES = {
    "cells": cells(),
    "phantom": 8 * bs.shepp_logan(128),
    "checks": 0.5 + np.indices((96, 96)).sum(axis=0) % 2,
    "grain": np.random.default_rng(0).uniform(0.7, 1.3, (128, 128)),
    **{f"texture {width}": texture(width) for width in (0.8, 2)},
    **{f"stars {d, w, s}": stars(d, w, s) for d in (0.003, 0.05) for w in (0, 0.8) for s in (0, 5)},
}

del SCENES["stars (0.05, 0, 5)"], SCENES["stars (0.003, 0.8, 0)"]
HARD_SCENES = {
    "skewed grain": partial(texture, 0.5, 0.3),
    "pixel stars on a sky": partial(stars, 0.05, 0, 5),
    "sparse stars on black": partial(stars, 0.003, 0.8, 0),
}


def find_alarms(scene, seed=0):
    """Whether two frames, one, and a masked one raise an alarm, at each of eight levels."""
    rng = np.random.default_rng(seed)
    for level in 0.01, 0.1, 1, 5, 30, 200, 3000, 1e5:
        frames = rng.poisson(level * scene, (2, *scene.shape))
        yield not are_counts(frames)
        yield not are_counts(frames[0])
        yield not are_counts(frames[0], mask=rng.random(scene.shape) < 0.2)


@pytest.mark.parametrize("name", SCENES)
def test_true_counts_raise_no_alarm(name):
    assert not any(find_alarms(SCENES[name]))


@pytest.mark.parametrize("name", HARD_SCENES)
def test_hard_scenes_seldom_raise_an_alarm(name):
    assert np.mean([list(find_alarms(HARD_SCENES[name](seed), seed)) for seed in range(4)]) < 0.1


@pytest.mark.xfail(strict=True, reason="1 to 2% of the images raise one")
@pytest.mark.parametrize("name", HARD_SCENES)
def test_hard_scenes_raise_no_alarm(name):
    for seed in range(60):
        assert not any(find_alarms(HARD_SCENES[name](seed), seed))


@pytest.mark.parametrize("density", [0.15, 0.25, 0.5])
@pytest.mark.parametrize("level", [2, 20, 200])
def test_a_crowd_of_like_stars_is_no_amplifier(level, density):
    rng = np.random.default_rng(0)
    for field in (rng.random((3, 128, 128)) < density) * rng.uniform(2, 6, (3, 128, 128)):
        assert are_counts(rng.poisson(level * field))


@pytest.mark.parametrize("level", [2, 20, 200])
@pytest.mark.filterwarnings("ignore:.*noise or fine texture:pybernstop.DataWarning")
def test_the_crowd_that_is_most_like_an_amplifier_keeps_its_image(level):
    """At the lowest level, half of such frames are given a slight gain."""
    rng = np.random.default_rng(0)
    truth = level * (rng.random((128, 128)) < 0.35) * rng.uniform(2, 6, (128, 128))
    counts = rng.poisson(truth)
    found, known = (bs.reconstruct(counts, noise=noise).image for noise in ("auto", bs.Noise()))
    assert decibels(found, known, truth) > -0.4


def test_an_amplifier_is_found_in_a_flat_field_with_many_zeros():
    frame, truth, noise = expose("PMT", np.full((128, 128), 1.2))
    found, mean = bs.diagnose(frame), truth.mean()
    variance = found.noise.variance(mean) + mean**2 / found.dispersion
    assert variance == pytest.approx(noise.variance(mean), 0.2)


def test_a_known_flat_field_and_background_are_not_noise():
    rng = np.random.default_rng(0)
    exposure, background = rng.gamma(2, 20, X.shape), rng.gamma(1, 30, X.shape)
    counts = rng.poisson(exposure * cells() + background)
    assert not are_counts(counts)
    assert not bs.diagnose(counts, exposure=exposure, background=background).options


@pytest.mark.parametrize("name", ["exposure", "background"])
def test_known_spikes_are_not_a_gain(name):
    rng = np.random.default_rng(0)
    model = {"exposure": 5, "background": 1, name: 1 + 1e4 * (rng.random(X.shape) < 0.01)}
    counts = bs.simulate_counts(cells(), **model, rng=rng)
    assert not bs.diagnose(counts, **model).options


@pytest.mark.parametrize("r", [9, 30])
def test_blurred_overdispersed_counts_have_no_offset_and_seldom_a_gain(r):
    """At r = 30, a line through zero fits about one draw in a hundred better."""
    scene = 370 * bs.shepp_logan(128)
    draws = (bs.simulate_counts(scene, psf=PSF, dispersion=r, rng=seed) for seed in range(12))
    noises = [bs.diagnose(counts).noise for counts in draws]
    assert all(noise.offset == 0 for noise in noises)
    assert noises.count(bs.Noise()) >= 10


def test_dispersion_too_strong_for_texture_is_used():
    truth = 2 + 18 * bs.shepp_logan(128)
    found = bs.reconstruct(bs.simulate_counts(truth, dispersion=1, rng=0))
    assert found.dispersion == pytest.approx(1, 0.25)
    assert error(found.image, truth) < 3


def mildly_dispersed_stacks(seed=0):
    """Twelve stacks, and the variance found in each at 40 counts, where the truth is 93."""
    scene = np.broadcast_to(40 * cells(seed), (12, 3, 96, 96))
    stacks = bs.simulate_counts(scene, dispersion=30, rng=seed)
    return stacks, [x.noise.variance(40) + 40**2 / x.dispersion for x in map(bs.diagnose, stacks)]


def test_mild_dispersion_is_sure_from_repeated_frames_and_seldom_missed_in_one():
    stacks, variances = mildly_dispersed_stacks()
    assert min(variances) > 0.8 * 93
    assert np.median(variances) == pytest.approx(93, 0.2)
    alone = [bs.diagnose(frames[0]) for frames in stacks]
    assert sum(found.dispersion < 40 or bool(found.alternative) for found in alone) >= 9


@pytest.mark.xfail(strict=True, reason="some stacks give 20 to 60% too much")
def test_mild_dispersion_is_never_overstated():
    for seed in range(30):
        assert max(mildly_dispersed_stacks(seed)[1]) < 1.2 * 93


def test_a_stack_has_one_model_in_memory_on_dask_and_as_a_volume():
    frames, *_ = expose("sCMOS", np.stack([5 * cells()[:64, :64]] * 7))
    result, lazy = bs.reconstruct(frames), bs.reconstruct(da.from_array(frames, (2, 40, 64)))
    assert set(result.noise) == {
        bs.diagnose(frames).noise,
        bs.diagnose(frames, axes=(0, 1, 2)).noise,
    }
    assert result.noise.shape == (7,)
    assert np.array_equal(lazy.image.compute(), result.image)


def test_repeated_frames_show_the_noise_under_any_texture():
    frames, _, noise = expose("EMCCD", np.stack([50 * texture(0.5)] * 2))
    result = bs.reconstruct(frames)
    variance = result.noise[0].variance(1700) + 1700**2 / result.dispersion[0]
    assert variance == pytest.approx(noise.variance(1700), 0.1)


@pytest.mark.parametrize("width", [0.5, 0.8])
@pytest.mark.parametrize("shift", [(0, 1), (1, 1), (5, 9)])
def test_a_moving_texture_is_not_a_repeat(width, shift):
    scene = 300 * texture(width)
    frames = np.random.default_rng(0).poisson([scene, np.roll(scene, shift, (0, 1))])
    assert are_counts(frames)


def frames_that_differ():
    rng, shape = np.random.default_rng(0), (3, *X.shape)
    scene, exposure = 300 * cells(), rng.uniform(0.5, 1.5, shape)
    counts, holes = rng.poisson(scene, shape), rng.random(shape) < 0.2
    grain = rng.uniform(0.7, 1.3, shape)
    return {
        "NaN": (np.where(holes, np.nan, counts), {}),
        "mask": (counts * ~holes, {"mask": holes}),
        "exposure": (rng.poisson(scene * exposure), {"exposure": exposure}),
        "background": (rng.poisson(scene + 100 * exposure), {"background": 100 * exposure}),
        "bleaching": (rng.poisson(grain[0] * (1 + X / 96) * [[[2000]], [[1400]], [[0]]]), {}),
        "unrelated": (rng.poisson(200 * grain), {}),
    }


@pytest.mark.parametrize("name", frames_that_differ())
@pytest.mark.parametrize("array", [np.asarray, da.from_array], ids=["NumPy", "Dask"])
def test_other_differences_between_frames_are_not_noise(name, array):
    frames, options = frames_that_differ()[name]
    assert are_counts(array(frames), **options)


def test_counts_that_were_stretched_to_sixteen_bits():
    factor = 65535 / COUNTS.max()
    found = bs.reconstruct((factor * COUNTS).astype("u2"))
    assert found.noise.gain == pytest.approx(factor, 1e-3)
    assert decibels(found.image / factor, bs.reconstruct(COUNTS).image, 3 * cells()) > -0.1


def test_a_camera_is_always_found_under_a_psf():
    for seed in range(24):
        scene = 5 * cells(seed)
        frame, _, noise = expose("EMCCD", ndimage.convolve(scene, PSF / PSF.sum()), seed)
        found, known = (bs.reconstruct(frame, psf=PSF, noise=n).image for n in ("auto", noise))
        assert decibels(found, known, 200 + 30 * scene) > -0.4


def test_the_tiles_of_a_mosaic_share_one_noise(monkeypatch):
    monkeypatch.setattr(excerpt, "_PIXELS", 16_000)
    monkeypatch.setitem(excerpt._SIDES, 2, (64, 64))
    monkeypatch.setitem(blocks._LONGEST_TILE, 2, 128)
    frame, truth, noise = expose("EMCCD less its dark frame", np.tile(3 * cells(), (3, 3)))
    whole, tiled = bs.reconstruct(frame), bs.reconstruct(da.from_array(frame))
    assert tiled.noise.compute() == whole.noise
    known = bs.reconstruct(frame, noise=noise).image
    assert min(decibels(np.asarray(x.image), known, truth) for x in (whole, tiled)) > -0.3


@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize("scene", [2 * cells(), 20 * texture(0.3)], ids=["cells", "rough"])
def test_the_gain_of_frames_that_bleach_and_catch_a_cosmic_ray(camera, scene):
    frames, truth, noise = expose(camera, scene * np.linspace(1.1, 0.9, 20)[:, None, None])
    frames[3, 5, 5] = 60_000
    found = bs.fit_noise(frames)
    assert found.gain == pytest.approx(noise.gain, 0.05)
    assert found.variance(truth.mean()) == pytest.approx(noise.variance(truth.mean()), 0.03)


@pytest.mark.parametrize("shape", [(96, 96), (96 * 96,), (4, 48, 48), (9, 32, 32)])
def test_the_gain_of_one_signal(shape):
    for seed in range(10):
        frame, _, noise = expose("sCMOS", np.linspace(1, 40, 96 * 96).reshape(shape), seed)
        assert bs.fit_noise(frame, axes=range(len(shape))).gain == pytest.approx(noise.gain, 0.15)


@pytest.mark.parametrize(
    "frames",
    [np.full((20, 20), 7), np.stack([COUNTS] * 3), np.indices((3, 20, 20))[0], [[1, 5, 2]]],
)
def test_no_noise_is_fitted_where_there_is_none(frames):
    with pytest.raises(ValueError, match="no noise to fit"):
        bs.fit_noise(frames)


def test_measured_counts_are_counts_and_an_analogue_detector_is_not(measured_data):
    frames = bs.read(measured_data / "cells/cells.tif").values
    pulses = np.unpackbits(np.load(measured_data / "pulses/plant.npz")["bits"], axis=0)
    chandra = np.load(measured_data / "xray/chandra.npz")["counts"]
    for counts in frames, frames[0], pulses.sum(axis=0), chandra, chandra[0]:
        found = bs.diagnose(counts)
        assert not found.options
        assert not found.alternative
    assert bs.fit_noise(frames).gain == pytest.approx(1, 0.15)
    channel = bs.read(measured_data / "formats/spectral38.lsm").values.squeeze()[10]
    assert 4 < bs.diagnose(channel).noise.gain < 7
