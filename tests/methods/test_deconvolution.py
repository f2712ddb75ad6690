"""What the default achieves through a PSF or an operator, also where the model is wrong."""

import warnings

import dask.array as da
import numpy as np
import pytest
from scenes import EVEN_CELLS, PHANTOM, PSF, STRIPES, X, Y, cells, error
from scipy import ndimage, signal, sparse, special

import pybernstop as bs
from pybernstop.methods.selection import excerpt
from pybernstop.model.operators import Matrix
from pybernstop.model.psf import as_psf
from pybernstop.solvers.em import EM
from pybernstop.tiling import blocks

TRUTH = 20 * cells()
COUNTS = bs.simulate_counts(TRUTH, psf=1.8, rng=1)
LATTICE = (X % 24 == 12) & (Y % 24 == 12)


def image(*data, **options):
    return bs.reconstruct(*data, **options).image


def gain(ours, other, truth, where=...):
    """By how many dB `ours` is the better."""
    return 10 * np.log10(error(other[where], truth[where]) / error(ours[where], truth[where]))


def richardson_lucy(counts, width, truth):
    """At its best iteration count."""
    current, images = np.ones(counts.shape), []
    for _ in range(60):
        ratio = counts / ndimage.gaussian_filter(current, width)
        images.append(current := current * ndimage.gaussian_filter(ratio, width))
    return min(images, key=lambda tried: error(tried, truth))


def test_em_finds_the_minimum_of_its_objective():
    rng = np.random.default_rng(0)
    matrix, (rates, weights), centre = rng.random((12, 6)), rng.random((2, 12)), rng.random(6)
    x = EM([Matrix(matrix, (6,), (12,))], rates, weights, centre, 0.1).advance(300, centre, 0.5)
    gradient = matrix.T @ (weights * (1 - rates / (matrix @ x + 0.1))) + 0.5 * (1 - centre / x)
    np.testing.assert_allclose(gradient, 0, atol=1e-3)


@pytest.mark.parametrize("level", [0.1, 2, 200, 1e4])
def test_it_beats_richardson_lucy_and_keeps_the_flux(level):
    counts = bs.simulate_counts(truth := level * cells(), psf=1.5, rng=0)
    ours = image(counts, psf=1.5)
    assert gain(ours, richardson_lucy(counts, 1.5, truth), truth) > 0
    assert ours.sum() == pytest.approx(counts.sum(), 0.03)


@pytest.mark.parametrize(("shape", "level"), [((96, 96), 2000), ((16, 32, 32), 20)])
def test_a_smooth_scene_is_mixed_with_a_smooth_image(shape, level):
    field = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(shape), 3)
    truth, options = (
        level * np.exp(0.6 * field / field.std()),
        {"psf": 1.5, "axes": range(len(shape))},
    )
    counts = bs.simulate_counts(truth, rng=0, **options)
    ours = image(counts, **options)
    assert gain(ours, image(counts, method="learned", **options), truth) > 0.5
    assert gain(ours, richardson_lucy(counts, 1.5, truth), truth) > 0


@pytest.mark.parametrize("truth", [2000 * PHANTOM, 500 * STRIPES], ids=["phantom", "stripes"])
def test_it_beats_tv(truth):
    counts = bs.simulate_counts(truth, psf=PSF, rng=0)
    assert gain(image(counts, psf=PSF), image(counts, psf=PSF, method="tv"), truth) > 0.5


def _observed(kind):
    rng, signal = np.random.default_rng(0), ndimage.gaussian_filter(TRUTH, 1.8)
    if kind == "binomial":
        return (rng.binomial(300, 1 - 0.9 * (1 - signal / 400)), 300), {"background": 0.1}, 400
    if kind == "stopped":
        return (
            bs.simulate(bs.Rule.until_detections(10, max_trials=5000), signal / 400, rng=0),
            {},
            400,
        )
    if kind == "dispersed":
        return (bs.simulate_counts(signal, dispersion=8, rng=0),), {}, 1
    model = {"exposure": rng.uniform(0.5, 2, X.shape), "background": 30.0 * (X > 40)}
    return (bs.simulate_counts(signal, **model, rng=0),), model | {"mask": X % 7 == Y % 5}, 1


@pytest.mark.parametrize("kind", ["binomial", "stopped", "dispersed", "uneven"])
def test_it_sharpens_under_every_likelihood(kind):
    data, options, unit = _observed(kind)
    assert gain(image(*data, psf=1.8, **options), image(*data, **options), TRUTH / unit) > 1


@pytest.mark.parametrize("method", ["auto", "learned"])
def test_with_trials_only_the_blurred_scene_is_a_probability(method):
    truth = 0.002 + 4.0 * LATTICE[:48, :48]
    chance = ndimage.gaussian_filter(truth, 1.5)
    result = bs.reconstruct(
        np.random.default_rng(0).binomial(500, chance), 500, psf=1.5, method=method
    )
    assert not result.psf_change
    assert result.image[LATTICE[:48, :48]].min() > 1
    np.testing.assert_allclose(ndimage.gaussian_filter(result.image, 1.5), chance, atol=0.04)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("stars", "counts", "width"), [(150, 2, 1), (400, 20, 1.5), (40, 0.5, 2)])
def test_a_right_psf_is_left_alone_on_a_field_of_stars(stars, counts, width, seed):
    rng, truth = np.random.default_rng(seed), np.full((72, 72), 0.2)
    truth[tuple(rng.integers(72, size=(2, stars)))] += rng.uniform(5, 50, stars)
    frame = bs.simulate_counts(counts * truth / truth.mean(), psf=width, rng=rng)
    assert not bs.reconstruct(frame, psf=width).psf_change


def test_it_sharpens_a_line():
    counts = bs.simulate_counts(truth := 100 * EVEN_CELLS[::6].ravel(), psf=1.8, rng=0)
    assert gain(image(counts, psf=1.8), image(counts), truth) > 2


def test_a_thin_volume_keeps_the_flux_of_its_middle_plane():
    truth = np.multiply.outer([0.6, 0.8, 1, 0.8, 0.6], TRUTH[:48, :48])
    counts = bs.simulate_counts(truth, psf=1.2, axes=(0, 1, 2), rng=0)
    ours = image(counts, psf=1.2, axes=(0, 1, 2))
    assert ours[2].sum() == pytest.approx(truth[2].sum(), 0.04)
    assert gain(ours, richardson_lucy(counts, 1.2, truth), truth) > 0.5


def test_tiles_share_a_narrowed_psf(monkeypatch):
    monkeypatch.setattr(excerpt, "_PIXELS", 16_000)
    monkeypatch.setitem(excerpt._SIDES, 2, (64, 64))
    monkeypatch.setitem(blocks._LONGEST_TILE, 2, 128)
    counts = bs.simulate_counts(truth := np.tile(5 * TRUTH, (2, 2)), psf=1.5, rng=0)
    with pytest.warns(UserWarning, match="narrowed"):
        whole = image(counts, psf=2.2)
    tiled = image(da.from_array(counts, 96), psf=2.2)
    with pytest.warns(UserWarning, match="narrowed"):
        assert abs(gain(tiled.compute(), whole, truth)) < 0.05
    assert tiled.numblocks == (2, 2)


def test_the_number_of_threads_changes_nothing():
    np.testing.assert_array_equal(*(image(COUNTS, psf=1.8, workers=n) for n in (1, 3)))


@pytest.mark.parametrize("factor", [1.3, 1.6, 2.5])
def test_a_psf_that_is_too_wide_is_narrowed(factor):
    with pytest.warns(UserWarning, match=r"narrowed to \d+% of its width"):
        result = bs.reconstruct(COUNTS, psf=1.8 * factor)
    assert gain(result.image, image(COUNTS), TRUTH) > 1
    assert result.psf.max() == pytest.approx(as_psf(1.8, 2).max(), 0.4)
    assert result.psf_change in str(result)


@pytest.mark.parametrize("factor", [1.15, 1.2, 1.3, 1.45])
def test_a_wide_psf_cannot_hide_behind_dark_rings_in_the_sky(factor):
    rng, truth = np.random.default_rng(0), np.full(X.shape, 100.0)
    for width in np.linspace(0.5, 2.5, 25):
        y, x = rng.integers(96, size=2)
        truth += ndimage.gaussian_filter(2500.0 * width**2 * (y == Y) * (x == X), width)
    counts = bs.simulate_counts(truth, psf=2, rng=0)
    with warnings.catch_warnings(action="ignore"):
        assert gain(image(counts, psf=2 * factor), counts, truth) > 0
    assert not bs.reconstruct(counts, psf=2).psf_change


def test_a_wide_psf_is_narrowed_on_a_crowded_field_of_soft_stars():
    rng, points = np.random.default_rng(0), np.zeros(X.shape)
    points[tuple(rng.integers(96, size=(2, 150)))] = rng.uniform(5, 50, 150) ** 2
    truth = 3 + ndimage.gaussian_filter(points, 1.2)
    counts = bs.simulate_counts(truth, psf=2, rng=0)
    with pytest.warns(UserWarning, match="narrowed"):
        assert gain(image(counts, psf=2.6), counts, truth) > 0


def test_the_troughs_of_a_texture_are_not_taken_for_dark_rings():
    truth = 1000 * (1.1 + np.sin(X / 1.5 + Y / 4))
    counts = bs.simulate_counts(truth, psf=1.8, rng=0)
    assert gain(image(counts, psf=1.8, method="learned"), counts, truth) > 7


@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_flat_image_stays_flat(seed):
    counts = np.random.default_rng(seed).poisson(9, (8, 8))
    assert image(counts, psf=1).std() < 0.2 * counts.std()


def test_a_named_method_takes_the_psf_and_the_pixels_as_given():
    result = bs.reconstruct(np.where(X == 30, 0, COUNTS), psf=3, method="learned")
    np.testing.assert_array_equal(result.psf, as_psf(3, 2))
    assert result.error is None
    assert not result.ignored.any()


@pytest.mark.parametrize(
    ("truth", "psf"),
    [
        (1e6 * LATTICE, 1.5),
        (10 + 1500.0 * LATTICE, 2),
        (1e5 * LATTICE + 1, PSF),
        (10 * TRUTH + 1e4 * LATTICE, np.ones((5, 5))),
        (10 * TRUTH, np.pad(as_psf(1.5, 2), 6) + 5e-4),
    ],
    ids=["bright stars", "stars on a sky", "truncated", "box", "haze"],
)
def test_a_right_psf_is_left_alone(truth, psf):
    result = bs.reconstruct(bs.simulate_counts(truth, psf=psf, rng=0), psf=psf)
    np.testing.assert_array_equal(result.psf, as_psf(psf, 2))
    assert not result.ignored.any()


def test_light_from_outside_the_image_does_not_narrow_the_psf():
    counts = bs.simulate_counts(100 * TRUTH, psf=1.8, rng=0)
    assert not bs.reconstruct(counts[9:-9, 9:-9], psf=1.8).psf_change


@pytest.mark.parametrize("measured", [True, False])
def test_a_false_floor_is_removed(measured):
    bead = 4e4 * np.pad(as_psf(1.8, 2), 7) + 40
    with pytest.warns(UserWarning, match="floor"):
        ours = image(COUNTS, psf=np.random.default_rng(0).poisson(bead) if measured else bead)
    assert gain(ours, image(COUNTS, psf=1.8), TRUTH) > -0.5


@pytest.mark.parametrize(
    ("bad", "value"),
    [
        ((X % 37 == 12) & (Y % 41 == 20), 2000),
        ((X // 2 == 20) & (Y // 2 == 9), 500),
        ((X == Y + 5) & (Y < 20), 800),
        (X == 30, 0),
        (X < 0.4 * Y, 0),
    ],
    ids=["hot pixels", "hot cluster", "track", "dead column", "blank border"],
)
def test_impossible_pixels_are_left_out(bad, value):
    spoilt = np.where(bad, value, COUNTS)
    with pytest.warns(UserWarning, match="left out"):
        result = bs.reconstruct(spoilt, psf=1.8)
    assert gain(result.image, image(spoilt, psf=1.8, mask=bad), TRUTH, ~bad) > -0.7
    assert np.count_nonzero(result.ignored & ~bad) < 0.02 * bad.sum() + 1


@pytest.mark.parametrize("width", [0, 1.3], ids=["point", "soft"])
def test_a_saturated_spot_is_not_a_ring(width):
    spot = ndimage.gaussian_filter(30_000.0 * (X == 50) * (Y == 60), width)
    counts = np.minimum(bs.simulate_counts(TRUTH + spot, psf=1.8, rng=0), 255).astype(np.uint8)
    with pytest.warns(UserWarning, match="ceiling"):
        ours = image(counts, psf=1.8)
    assert ours[60, 50] > 0.7 * ours.max()
    assert (ours - TRUTH)[54:67, 44:57].sum() == pytest.approx(30_000, 0.35)


@pytest.mark.parametrize(("flux", "tolerance"), [(20, 0.25), (200, 0.05)])
def test_stars_keep_their_flux(flux, tolerance):
    counts = bs.simulate_counts(flux * LATTICE, psf=1.5, background=0.2, rng=0)
    ours = image(counts, psf=1.5, background=0.2)[ndimage.maximum_filter(LATTICE, 11)]
    assert ours.sum() == pytest.approx(flux * LATTICE.sum(), tolerance)


@pytest.mark.parametrize(("sky", "flux"), [(0.3, 100), (10, 20_000)])
def test_stars_get_no_dark_rings(sky, flux):
    ours = image(bs.simulate_counts(sky + flux * LATTICE, psf=1.5, rng=0), psf=1.5)
    radius = np.hypot(X % 24 - 12, Y % 24 - 12).round()
    assert min(ours[radius == r].mean() for r in range(12)) > 0.85 * sky


def test_a_psf_that_is_off_centre_leaves_no_dark_edge():
    counts = np.random.default_rng(0).poisson(20, (48, 48))
    np.testing.assert_allclose(image(counts, psf=np.pad(PSF[1:4, 1:4], (1, 5))), 20, rtol=0.2)


def test_an_operator_finds_sparse_signals_from_few_measurements():
    rng = np.random.default_rng(0)
    matrix, truth = sparse.random_array((600, 1200), density=0.03, rng=rng), np.zeros(1200)
    truth[rng.choice(1200, 20, replace=False)] = 100
    ours = image(rng.poisson(matrix @ truth), operator=matrix)
    assert np.linalg.norm(ours - truth) < 0.1 * np.linalg.norm(truth)


def test_an_operator_keeps_a_smooth_scene_smooth():
    rng, (y, x) = np.random.default_rng(0), np.indices((24, 24))
    matrix = sparse.random_array((800, 576), density=0.02, rng=rng)
    truth = 30 * np.exp(-((y - 10) ** 2 + (x - 13) ** 2) / 30)
    model = {"counts": rng.poisson(matrix @ truth.ravel()), "operator": matrix, "shape": (24, 24)}
    assert gain(image(**model), image(**model, method="tv"), truth) > 3


@pytest.mark.xfail(strict=True, reason="stars through the wider PSF would give the same counts")
def test_a_psf_that_is_too_wide_for_equal_soft_spots_is_no_worse_than_the_counts():
    truth = ndimage.gaussian_filter(2000.0 * LATTICE, 1.3)
    counts = bs.simulate_counts(truth, psf=1.5, rng=0)
    assert gain(image(counts, psf=1.9), counts, truth) > 0


@pytest.mark.parametrize("seed", [0, 2])
def test_the_sources_of_an_x_ray_field_do_not_pass_for_hard_edges(measured_data, seed):
    with np.load(measured_data / "xray/chandra.npz") as data:
        for counts, psf in zip(data["counts"], data["psf"], strict=True):
            assert bs.reconstruct(counts, psf=psf, rng=seed).blend == {"learned": 1.0}


@pytest.mark.parametrize(
    ("own", "most"),
    [(0, 0.622), pytest.param(1, 0.624, marks=pytest.mark.xfail(strict=True, reason="0.62405"))],
)
def test_one_x_ray_observation_predicts_the_other(measured_data, own, most):
    with np.load(measured_data / "xray/chandra.npz") as data:
        counts, psfs, other = data["counts"], data["psf"], 1 - own
    scene = np.pad(image(counts[own], psf=psfs[own]), 24, "symmetric")
    mean = signal.fftconvolve(scene, np.pad(psfs[other] / psfs[other].sum(), (0, 1)), "valid")
    mean = np.maximum(mean, 1e-9) * counts[other].sum() / counts[own].sum()
    assert 2 * special.kl_div(counts[other], mean).mean() <= most
