import math

import numpy as np
import pytest
from scipy import ndimage, sparse

import pybernstop as bs

PSF = np.outer(*[np.exp(-(np.arange(-2, 3) ** 2) / 2)] * 2)


@pytest.mark.parametrize("r", [0.3, 2, 9, 30])
def test_r_is_recovered_from_one_blurred_image(r):
    counts = bs.simulate_counts(300 * bs.shepp_logan(160), psf=PSF, dispersion=r, rng=0)
    assert bs.fit_dispersion(counts) == pytest.approx(r, 0.25)
    assert bs.reconstruct(
        counts, psf=PSF, method="tv", weight=0.01, tol=0.1
    ).dispersion == pytest.approx(r, 0.25)


@pytest.mark.parametrize("r", [0.05, 2, 30])
@pytest.mark.parametrize("level", [1.5, 100])
def test_r_is_recovered_from_frames_of_any_scene_that_bleaches(r, level):
    scene = (
        np.random.default_rng(0).gamma(2, level / 2, (64, 64))
        * np.linspace(1.2, 0.8, 20)[:, None, None]
    )
    assert bs.fit_dispersion(bs.simulate_counts(scene, dispersion=r, rng=1)) == pytest.approx(
        r, 0.25
    )


@pytest.mark.parametrize("shape", [(20_000,), (30, 30, 30)])
def test_r_is_recovered_from_a_line_and_from_a_volume(shape):
    counts = bs.simulate_counts(np.full(shape, 20.0), dispersion=4, rng=0)
    assert bs.fit_dispersion(counts, axes=range(len(shape))) == pytest.approx(4, 0.25)


def structures():
    rng = np.random.default_rng(0)
    sources = np.where(rng.random((128, 128)) < 0.005, 500.0, 5.0)
    blobs = np.exp(3 + 10 * ndimage.gaussian_filter(rng.standard_normal((128, 128)), 3))
    ramp = 1e3 * (1 + np.add.outer(np.arange(128), np.arange(128)))
    return [np.full((128, 128), 0.2), 1 + 300 * bs.shepp_logan(128), sources, blobs, ramp]


@pytest.mark.parametrize("scene", structures())
def test_structure_is_not_taken_for_dispersion(scene):
    assert bs.fit_dispersion(bs.simulate_counts(scene, rng=0)) > 200


@pytest.mark.parametrize(
    "counts",
    [
        np.zeros((20, 20)),
        np.full((20, 20), 7),
        np.full((4, 20, 20), 7),
        [[3]],
        np.random.default_rng(0).binomial(20, 0.6, (64, 64)),
        bs.simulate_counts(np.full((64, 64), 30.0), dispersion=1e12, rng=0),
    ],
)
def test_counts_without_excess_variance_are_poisson(counts):
    assert bs.fit_dispersion(counts) == math.inf


def test_uneven_exposure_and_masked_pixels_are_allowed_for():
    rng = np.random.default_rng(0)
    exposure, mask = rng.uniform(0.5, 2, (96, 96)), rng.random((96, 96)) < 0.02
    counts = np.where(mask, 0, rng.poisson(30 * exposure))
    assert bs.fit_dispersion(counts) < 20
    assert bs.fit_dispersion(counts, exposure=exposure, mask=mask) == math.inf


@pytest.mark.parametrize("psf", [None, [[1.0]], [[0, 0.01, 0], [0.01, 1, 0.01], [0, 0.01, 0]]])
def test_texture_that_no_blur_rules_out_is_left_alone(psf):
    counts = bs.simulate_counts(np.full((48, 48), 30.0), dispersion=3, rng=0)
    assert bs.reconstruct(counts, psf=psf, method="tv", weight=0.01).dispersion == math.inf


@pytest.mark.parametrize("r", [2, math.inf])
def test_an_operator_shows_dispersion(r):
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((3000, 1500), density=0.01, rng=rng)
    counts = bs.simulate_counts(matrix @ (50.0 * (rng.random(1500) < 0.1)), dispersion=r, rng=rng)
    result = bs.reconstruct(counts, operator=matrix, method="l1", weight=0.01, tol=1e-2)
    assert result.dispersion == pytest.approx(r, 0.25)


def test_an_operator_that_can_fit_anything_shows_none():
    counts = bs.simulate_counts(np.full(500, 30.0), dispersion=2, rng=0)
    result = bs.reconstruct(counts, operator=sparse.eye_array(500), method="l1", weight=0.01)
    assert result.dispersion == math.inf


def test_measured_cells_are_near_poisson(measured_data):
    frames = bs.read(measured_data / "cells/cells.tif").values
    assert min(bs.fit_dispersion(frames), bs.fit_dispersion(frames[0])) > 50


def test_a_cosmic_ray_and_a_very_bright_scene_are_not_dispersion():
    frames = np.random.default_rng(0).poisson(5, (10, 48, 48))
    frames[3, 5, 5] = 5000
    bright = bs.simulate_counts(1e9 * bs.shepp_logan(64), psf=ndimage.zoom(PSF, 2, order=1), rng=0)
    assert bs.fit_dispersion(frames) == bs.fit_dispersion(bright) == math.inf


def test_a_hot_pixel_on_black_is_not_dispersion():
    counts = np.pad([[900]], 16)
    assert bs.reconstruct(counts, psf=PSF, method="tv", weight=1, tol=0.1).dispersion == math.inf


def test_a_mask_that_leaves_only_rows_still_gives_r():
    counts = bs.simulate_counts(np.full((96, 96), 20.0), dispersion=3, rng=0)
    rows = np.arange(96)[:, None] % 2 == 0
    assert bs.fit_dispersion(counts, mask=rows) == pytest.approx(3, 0.25)
    with pytest.raises(ValueError, match="cannot tell"):
        bs.fit_dispersion(counts, mask=rows | rows.T)


def test_too_few_counts_are_not_simply_called_poisson():
    with pytest.warns(UserWarning, match="cannot tell"):
        bs.fit_dispersion(bs.simulate_counts(np.full((32, 32), 0.03), dispersion=2, rng=0))
