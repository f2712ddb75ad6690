"""What the default achieves on lines and images, where it is the learned prior."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import (
    COLUMNS,
    PHANTOM,
    PSF,
    ROWS,
    RULES,
    STRIPES,
    X,
    Y,
    best_blur_error,
    cells,
    error,
)
from scipy import ndimage

import pybernstop as bs

CELLS = cells()
MISSES = {("first photon", "phantom", "all"), ("first photon", "phantom", "corner")}
rng = np.random.default_rng


def image(*data, **options):
    return bs.reconstruct(*data, **options).image


def decibels(worse, better, truth, where=...):
    truth = np.broadcast_to(truth, np.shape(better))[where]
    return 10 * np.log10(error(worse[where], truth) / error(better[where], truth))


@pytest.mark.parametrize("truth", [PHANTOM, STRIPES], ids=["phantom", "stripes"])
@pytest.mark.parametrize("rule", RULES)
def test_it_beats_the_best_blur(rule, truth):
    counts, trials = bs.simulate(RULES[rule], truth, rng=0)
    assert error(image(counts, trials), truth) < 0.95 * best_blur_error(counts, trials, truth)


@pytest.mark.parametrize("region", ["all", "corner", "dark", "grey"])
@pytest.mark.parametrize("scene", ["phantom", "stripes"])
@pytest.mark.parametrize("rule", RULES)
def test_a_region_keeps_its_light(rule, scene, region, request):
    """To 2%, or to three standard errors of its pooled counts."""
    draws = 1
    if (rule, scene, region) in MISSES:
        draws = 8  # the noise of one draw can hide the loss
        request.applymarker(
            pytest.mark.xfail(
                strict=True, reason="a thin bright shell loses light to its dark surroundings"
            )
        )
    truth = {"phantom": PHANTOM, "stripes": STRIPES}[scene]
    # A pixel at a 100:1 edge can be taken for the other side, so a region keeps clear of edges.
    levels = {"dark": 0.001, "grey": 0.021}
    where = {"all": ROWS >= 0, "corner": (ROWS < 32) & (COLUMNS < 32)}.get(region)
    if where is None:
        level = np.isclose(PHANTOM, levels[region])
        where = ndimage.binary_erosion(level, iterations=2, border_value=1)
    images = [image(*bs.simulate(RULES[rule], truth, rng=seed)) for seed in range(draws)]
    found = np.mean(images, axis=0)[where].sum()
    variance = np.sum((truth / RULES[rule].expected_trials(truth))[where]) / draws
    assert found == pytest.approx(truth[where].sum(), rel=0.02, abs=3 * np.sqrt(variance))


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 40), st.floats(-2, 4))
def test_it_stays_within_the_pixels_own_rates_and_scales_with_exposure(seed, rows, columns, level):
    exposure = rng(seed).lognormal(size=(rows, columns))
    counts = rng(seed).poisson(10**level * CELLS[:rows, :columns] * exposure)
    one, other = (
        bs.reconstruct(counts, exposure=scale * exposure, method="learned") for scale in (1, 3e7)
    )
    rates = counts / exposure
    assert (
        rates.min() * (1 - 1e-3) <= one.image.min() <= one.image.max() <= rates.max() * (1 + 1e-3)
    )
    np.testing.assert_allclose(3e7 * other.image, one.image, rtol=1e-5)
    np.testing.assert_allclose(3e7 * other.error, one.error, rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"trials": 40},
        {"background": 3.0},
        {"background": X / 16},
        {"exposure": np.exp(X / 30)},
        {"dispersion": 4},
    ],
    ids=["Poisson", "binomial", "background", "sloping background", "exposure", "overdispersed"],
)
def test_the_error_bars_are_as_large_as_the_error(model):
    truth = 0.05 * CELLS if "trials" in model else 4 * CELLS
    counts = (
        rng(0).binomial(40, truth)
        if "trials" in model
        else bs.simulate_counts(truth, rng=0, **model)
    )
    result = bs.reconstruct(counts, **model)
    assert 1 / 1.5 < np.mean(result.error**2) / error(result.image, truth) < 1.5
    assert np.mean(abs(result.image - truth) < 1.96 * result.error) > 0.85


def test_the_result_says_what_was_used():
    mask = X == 7
    result = bs.reconstruct(rng(0).poisson(CELLS), mask=mask)
    assert (result.method, result.blend, result.objective) == ("learned", {"learned": 1.0}, None)
    np.testing.assert_array_equal(result.ignored, mask)
    assert (result.summary()["dispersion"], result.summary()["ignored"]) == ("inf", 96)
    assert "96 pixels ignored" in repr(result)
    assert bs.reconstruct(rng(0).poisson(CELLS), method="log-tv", weight=1).error is None


@pytest.mark.parametrize("stated", [0.98, 1, 1.02])
@pytest.mark.parametrize("binomial", [False, True])
def test_a_background_that_is_slightly_off_does_not_dim_a_source(stated, binomial):
    source = (abs(X - 30.5) < 3) & (abs(Y - 60.5) < 3)
    if binomial:
        counts = rng(0).binomial(200, 1 - (1 - 0.2 * source) * 0.95)
        found = image(counts, 200, background=0.05 * stated) / 0.2
    else:
        found = image(rng(0).poisson(40 * source + 10), background=10 * stated) / 40
    assert found[source].mean() == pytest.approx(1, 0.1)
    assert found[~source].mean() < 0.01


BACKGROUNDS = {
    "slope": X / 16,
    "step": np.where(X < 48, 0.5, 6),
    "stripes": 6.0 * (X % 4 < 2),
    "another scene": 3 * cells(1),
    "hot pixels": np.where(rng(1).random(X.shape) < 0.03, 100, 0.3),
}


@pytest.mark.parametrize("pattern", BACKGROUNDS)
@pytest.mark.parametrize("binomial", [False, True])
def test_a_patterned_background_does_no_more_harm_than_an_even_one(pattern, binomial):
    def found(background):
        if not binomial:
            return image(rng(0).poisson(3 * CELLS + background), background=background)
        counts = rng(0).binomial(200, 1 - (1 - 0.015 * CELLS) * (1 - background / 200))
        return 200 * image(counts, 200, background=background / 200)

    patterned = found(BACKGROUNDS[pattern])
    assert decibels(found(BACKGROUNDS[pattern].mean()), patterned, 3 * CELLS) > -0.7
    assert patterned.mean() == pytest.approx(3, 0.04)


def test_a_faint_source_shows_where_the_background_is_locally_bright():
    source, glare = (abs(X - 70) < 3) & (abs(Y - 40) < 3), np.where(X > 48, 100, 0.1)
    found = image(rng(0).poisson(40 * source + glare), background=glare)
    assert found[source].mean() == pytest.approx(40, 0.2)


@pytest.mark.parametrize("stated", [0.97, 1, 1.03])
@pytest.mark.parametrize("side", [96, 320])
def test_outside_a_beam_the_background_is_not_taken_for_signal(side, stated):
    beam = np.exp(-np.sum((np.indices((side, side)) - 50) ** 2, axis=0) / 250)
    result = bs.reconstruct(rng(0).poisson(10 * beam + 1), exposure=beam, background=stated)
    assert result.image[beam > 0.5].mean() == pytest.approx(10, 0.07)
    assert result.image.max() < 30
    assert np.median(result.error[beam < 1e-3]) > 3 * np.median(result.error[beam > 0.5])


STRIP = abs(X - 47.5) < 8


def loss_from_strip(ratio, where, background, seed):
    """The dB lost in a region because the exposure in `STRIP` is `ratio` times that elsewhere."""
    truth = 3 * cells(seed)
    plain, other = (rng(seed).poisson(truth * dwell + background) for dwell in (1, ratio))
    mixed, dwell = np.where(STRIP, other, plain), np.where(STRIP, ratio, 1)
    uneven = image(mixed, exposure=dwell, background=background)
    counts, exposure = (other, ratio) if where is STRIP else (plain, 1)
    even = image(counts, exposure=exposure, background=background)
    return decibels(uneven, even, truth, where)


@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize(
    ("ratio", "where"),
    [(1e-3, ~STRIP), (1e3, STRIP), (1e3, abs(X - 47.5) > 24)],
    ids=["outside a dim one", "in a bright one", "16 pixels from a bright one"],
)
def test_a_strip_of_another_exposure_does_not_spoil_the_rest(ratio, where, background):
    assert np.mean([loss_from_strip(ratio, where, background, seed) for seed in range(4)]) < 0.7


@pytest.mark.xfail(strict=True, reason="some scenes lose over 1 dB, most of it beside the strip")
@pytest.mark.parametrize("background", [0, 1])
def test_no_scene_is_spoilt_outside_a_bright_strip(background):
    assert all(loss_from_strip(1e3, ~STRIP, background, seed) < 0.7 for seed in range(30))


@pytest.mark.parametrize("glare", [1e3, 1e5])
def test_a_bright_patch_does_not_spoil_the_rest(glare):
    counts, far = rng(0).poisson(2 * CELLS), (X < 60) | (Y < 60)
    glaring = np.where((X > 75) & (Y > 75), rng(1).poisson(glare, X.shape), counts)
    assert decibels(image(counts), image(glaring), 2 * CELLS, far) > -1


def test_faint_spots_keep_most_of_their_light():
    spots = ndimage.gaussian_filter(30.0 * (X % 24 == 9) * (Y % 24 == 14), 1.3)
    found = image(rng(0).poisson(spots + 1))
    assert (found - np.median(found))[spots > 0.01].sum() > 0.6 * spots.sum()


def test_a_photon_does_not_darken_its_pixel():
    frame = rng(0).random((192, 192)) < np.where(np.arange(192) < 60, 0.02, 0.3)
    for found in (image(1 * frame), image(frame, 1)):
        assert found[:, 80:][frame[:, 80:]].mean() > 0.995 * found[:, 80:][~frame[:, 80:]].mean()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((16, 20, 3), (0, 1)), ((2, 16, 16, 1), (1, 2)), ((16, 16, 5), (1, 2)), ((15, 16, 4), (1, 2))],
)
def test_a_short_last_axis_holds_channels(shape, axes):
    counts = rng(0).poisson(3, shape)
    np.testing.assert_array_equal(image(counts), image(counts, axes=axes))


@pytest.mark.parametrize("level", [0.2, 2, 200])
def test_a_flat_scene_comes_back_flat(level):
    image = bs.reconstruct(rng(0).poisson(level, (80, 80))).image
    assert np.abs(image - level).max() < 0.25 * np.sqrt(level)
    assert image.std() < 0.04 * np.sqrt(level)


@pytest.mark.parametrize("psf", [None, PSF], ids=["sharp", "blurred"])
@pytest.mark.parametrize("trials", [1, None], ids=["one binary frame", "Poisson"])
def test_a_few_hundred_photons_are_not_made_into_detail(trials, psf):
    truth = 0.05 + 0.02 * np.sin(ROWS / 15)
    rng, shape = np.random.default_rng(0), (4, 80, 80)
    draws = rng.binomial(trials, truth, shape) if trials else rng.poisson(truth, shape)
    ours = sum(error(bs.reconstruct(k, trials, psf=psf).image, truth) for k in draws)
    assert ours < 1.5 * sum(error(ndimage.gaussian_filter(1.0 * k, 10), truth) for k in draws)


@pytest.mark.parametrize("scene", [np.full((80, 80), 2.0), 50 * STRIPES])
def test_a_point_source_survives(scene):
    truth = scene.copy()
    truth[33, 47] = 30
    counts = rng(0).poisson(truth)
    assert bs.reconstruct(counts).image[33, 47] > 0.7 * counts[33, 47]


@pytest.mark.parametrize("method", ["auto", "patch", "reweighted-tv"])
def test_each_pixel_counts_as_much_as_its_exposure(method):
    rng = np.random.default_rng(0)
    exposure, truth = rng.choice([0, 0.01, 4], (80, 80), p=[0.1, 0.4, 0.5]), 50 * STRIPES
    counts = bs.simulate_counts(truth, exposure=exposure, background=0.5, rng=rng)
    even = bs.simulate_counts(truth, exposure=2, background=0.5, rng=rng)
    uneven = bs.reconstruct(counts, exposure=exposure, background=0.5, method=method).image
    reference = bs.reconstruct(even, exposure=2, background=0.5, method=method).image
    assert error(uneven, truth) < 2 * error(reference, truth)


def test_a_background_leaves_no_glow_where_there_is_no_signal():
    truth = 20 * bs.shepp_logan(96)
    image = bs.reconstruct(bs.simulate_counts(truth, background=3, rng=0), background=3).image
    dark = ndimage.binary_erosion(truth == 0, iterations=2, border_value=1)
    assert image[dark].mean() < 3 * np.sqrt(3 / dark.sum())


@pytest.mark.parametrize("shape", [(3000,), (20, 21, 22)])
def test_lines_and_volumes_are_denoised(shape):
    truth = 3 + 2 * np.sin(np.indices(shape).sum(axis=0) / 6)
    counts = rng(0).poisson(truth)
    for method in ("auto", "patch"):
        image = bs.reconstruct(counts, method=method, axes=range(len(shape))).image
        assert error(image, truth) < error(counts, truth) / 5


def test_real_pulses_are_better_spent_by_a_fitted_rule(measured_data):
    pulses = bs.read_pulses(measured_data / "pulses/plant.ptu").values[:, 150:350, 150:350]
    even, reference = pulses[::2], pulses[1::2].mean(axis=0)
    prior = bs.fit_prior(even.sum(axis=0), len(even))
    adaptive = bs.replay(bs.design(prior, 24, max_trials=len(even)), even, rng=0)
    fixed = bs.replay(bs.Rule.fixed(adaptive[1].mean()), even, rng=0)
    assert error(bs.reconstruct(*adaptive).image, reference) < error(
        bs.reconstruct(*fixed).image, reference
    )


@pytest.mark.parametrize("psf", [None, PSF])
@pytest.mark.parametrize("mask", [COLUMNS > 40, np.hypot(ROWS - 40, COLUMNS - 40) < 12, ROWS > 0])
def test_a_wide_mask_is_filled(mask, psf):
    image = bs.reconstruct(rng(0).poisson(20, (80, 80)), mask=mask, psf=psf).image
    np.testing.assert_allclose(image, 20, rtol=0.15)


def test_nearly_certain_detection_is_denoised_too():
    counts = rng(0).binomial(100, 0.999, (48, 48))
    assert error(bs.reconstruct(counts, 100).image, 0.999) < error(counts / 100, 0.999) / 100


@pytest.mark.parametrize("method", ["auto", "tv", "reweighted-tv"])
@pytest.mark.parametrize("peak", [1e6, 1e9])
def test_very_many_counts_are_not_made_worse(method, peak):
    truth = peak * bs.shepp_logan(48)
    counts = rng(0).poisson(truth)
    assert error(bs.reconstruct(counts, method=method).image, truth) < 1.05 * error(counts, truth)


def test_the_depths_of_a_wide_hole_are_no_darker_than_the_pixels_around_it():
    hole = np.pad(np.ones((300, 300), bool), 10)
    np.testing.assert_allclose(image(np.full(hole.shape, 50), mask=hole), 50, rtol=1e-3)
    assert image([[7]]).item() == pytest.approx(7)


@pytest.mark.parametrize("dispersion", [0.05, 0.2])
@pytest.mark.parametrize("background", [0, np.linspace(0, 1, 96)], ids=["none", "ramp"])
def test_heavy_tailed_counts_keep_their_flux(dispersion, background):
    truth = np.broadcast_to(np.linspace(10, 30, 96), (96, 96))
    model = {"dispersion": dispersion, "background": background}
    image = bs.reconstruct(bs.simulate_counts(truth, rng=0, **model), **model).image
    assert image.mean() == pytest.approx(truth.mean(), 0.15)


def test_no_counts_leave_an_error_of_one_count_in_all_the_exposure():
    result = bs.reconstruct(np.zeros((32, 32)), exposure=5)
    np.testing.assert_allclose(result.error, 1 / (5 * 32 * 32), rtol=0.01)


@pytest.mark.parametrize(("name", "value"), [("trials", 99), ("exposure", 2), ("background", 0.1)])
def test_nan_in_any_map_is_missing(name, value):
    counts, outside = rng(0).poisson(CELLS), X < 9
    found = bs.reconstruct(counts, **{name: np.where(outside, np.nan, value)})
    np.testing.assert_allclose(found.image, image(counts, mask=outside, **{name: value}), 1e-4)
    assert (found.ignored == outside).all()
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        bs.reconstruct(counts, **{name: np.nan})
