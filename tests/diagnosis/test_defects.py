import dask.array as da
import numpy as np
import pytest
from cameras import CAMERAS, decibels, expose
from scenes import X, Y, cells

import pybernstop as bs
from pybernstop.diagnosis.defects import leave_out_defects
from pybernstop.inputs.pixels import as_pixels

COUNTS = np.random.default_rng(1).poisson(3 * cells())
GAP, SCATTERED = abs(X - 45.5) < 2, (X % 37 == 12) & (Y % 41 == 20)


@pytest.mark.parametrize(
    ("where", "flag"),
    [
        (GAP, np.uint16(65535)),
        (GAP, np.uint8(255)),
        (GAP, np.int32(-1)),
        (GAP, np.float32(2**32 - 1)),
        (SCATTERED, np.uint32(2**20 - 1)),
        ((X == 9) & (Y == 9), np.uint32(2**32 - 1)),
    ],
    ids=lambda x: repr(x)[:20] if np.ndim(x) == 0 else "",
)
def test_a_flag_is_as_good_as_a_mask(where, flag):
    flagged = np.where(where, flag, COUNTS.astype(flag.dtype))
    with pytest.warns(UserWarning, match="left out"):
        found = bs.reconstruct(flagged)
    assert np.array_equal(found.ignored, where)
    assert np.array_equal(found.image, bs.reconstruct(COUNTS, mask=where).image)


def test_a_gap_is_found_on_dask_and_in_a_bright_camera_frame():
    frame, truth, _ = expose("EMCCD", 20 * cells())
    with pytest.warns(UserWarning, match="left out"):
        found = bs.reconstruct(da.from_array(np.where(GAP, 65535, frame))).image.compute()
    assert abs(decibels(found, bs.reconstruct(frame, mask=GAP).image, truth)) < 0.01


@pytest.mark.parametrize(("ceiling", "width"), [(255, 1), (255, 4), (4095, 2), (65520, 2)])
def test_a_saturated_spot_stays_a_spot(ceiling, width):
    spot = 5 * ceiling * np.exp(-((X - 50) ** 2 + (Y - 60) ** 2) / (2 * width**2))
    counts = np.minimum(np.random.default_rng(0).poisson(3 * cells() + spot), ceiling)
    with pytest.warns(UserWarning, match="left out"):
        found = bs.reconstruct(counts)
    assert np.array_equal(found.ignored, counts == ceiling)
    assert found.image[60, 50] > 0.95 * ceiling
    assert found.image[found.ignored].min() > 0.85 * ceiling
    assert decibels(found.image, bs.reconstruct(COUNTS).image, 3 * cells(), spot < 0.01) > -1


def test_a_scene_just_under_the_ceiling_is_not_speckled():
    with pytest.warns(UserWarning, match="left out"):
        found = bs.reconstruct(np.minimum(np.random.default_rng(0).poisson(12, X.shape), 15))
    assert abs(found.image - 12).max() < 1.2


def at_ceiling(values):
    return leave_out_defects(as_pixels(values), bs.Noise()).ignored.any()


@pytest.mark.parametrize("gain", [1, 16])
def test_a_gap_in_a_frame_with_few_counts(gain):
    counts = gain * np.random.default_rng(0).poisson(0.01, X.shape)
    assert np.array_equal(
        leave_out_defects(as_pixels(np.where(GAP, 65535, counts)), bs.Noise()).ignored, GAP
    )


def test_values_that_merely_reach_a_ceiling_are_kept():
    rng = np.random.default_rng(0)
    for level in 6, 18, 45, 200:
        assert not any(at_ceiling(rng.poisson(level, (32, 32))) for _ in range(200))
    for values in 255 * (COUNTS > 2), 85 * np.minimum(COUNTS, 3), np.full(X.shape, 255), COUNTS - 1:
        assert not at_ceiling(values)


def test_only_auto_without_trials_looks_for_a_ceiling():
    flagged = np.where(GAP, 255, COUNTS)
    assert not bs.reconstruct(flagged, 255).ignored.any()
    assert not bs.reconstruct(flagged, method="learned").ignored.any()


def test_a_lone_bright_pixel_may_be_a_star():
    found = bs.reconstruct(np.where(SCATTERED, 2000, COUNTS))
    assert not found.ignored.any()
    assert found.image[SCATTERED].min() > 1900


@pytest.mark.parametrize("camera", [None, "sCMOS", "EMCCD", "EMCCD less its dark frame"])
def test_hot_pixels_and_columns_in_dark_frames(camera):
    hot = SCATTERED | (X == 70) | ((Y == 21) & (X == 12)) | ((Y == 0) & (X % 50 == 0))
    rates = np.broadcast_to(np.where(hot, 4, 0.02), (30, *X.shape))
    frames = np.random.default_rng(0).poisson(rates) if camera is None else expose(camera, rates)[0]
    frames[4, 7, 7] = 3000  # a cosmic ray
    assert np.array_equal(bs.find_defects(frames), hot)


@pytest.mark.parametrize("level", [0, 100])
def test_hot_pixels_in_frames_without_noise(level):
    assert np.array_equal(bs.find_defects(level + 900 * SCATTERED), SCATTERED)


@pytest.mark.parametrize("seed", range(4))
def test_read_noise_makes_no_dead_pixels(seed):
    frames = expose("sCMOS", np.broadcast_to(40.0 * SCATTERED, (20, *X.shape)), seed)[0]
    assert np.array_equal(bs.find_defects(frames), SCATTERED)


def test_a_fixed_pattern_is_no_defect():
    frames = expose("sCMOS", np.zeros((50, *X.shape)))[0]
    assert not bs.find_defects(frames + np.random.default_rng(0).normal(0, 3, X.shape)).any()


def test_hot_dead_and_flagged_pixels_in_data():
    frames = np.random.default_rng(0).poisson(20 * cells(), (20, *X.shape)).astype(float)
    dead, missing = (X == 30) | ((X == 60) & (Y == 9)) | (abs(Y - 80) < 3), (X == 2) & (Y == 3)
    for where, value in (SCATTERED, 400), (dead, 0), (missing, np.nan), (GAP, 65535):
        frames[:, where] = value
    assert np.array_equal(bs.find_defects(frames), SCATTERED | dead | missing | GAP)


def test_a_dead_column_in_one_dim_frame():
    assert np.array_equal(bs.find_defects(COUNTS * (X != 30)), X == 30)


@pytest.mark.parametrize("camera", [None, *CAMERAS])
@pytest.mark.parametrize("level", [0.1, 5, 100])
def test_a_sound_image_has_no_defects(camera, level):
    photons = np.stack([level * cells()] * 5)
    frames = (
        np.random.default_rng(0).poisson(photons) if camera is None else expose(camera, photons)[0]
    )
    assert not bs.find_defects(frames).any()
