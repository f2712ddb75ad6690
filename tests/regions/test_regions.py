import numpy as np
import pytest
from cameras import expose
from scenes import X, cells
from scipy import stats

import pybernstop as bs

LABELS = np.kron(np.arange(1, 2501).reshape(50, 50), np.ones((4, 4), int))


def coverage(regions, truth):
    lower, upper = regions.interval()
    return np.mean((lower <= truth) & (truth <= upper))


@pytest.mark.parametrize("total", [0, 1, 12, 40])
def test_intervals_are_the_exact_ones(total):
    counts, labels = [total // 2, total - total // 2, 7], [1, 1, 0]
    binomial = bs.measure(counts, labels, 20)
    expected = stats.binomtest(total, 40).proportion_ci(0.9)
    np.testing.assert_allclose(np.ravel(binomial.interval(0.9)), expected, atol=1e-9)
    poisson = bs.measure(counts, labels, exposure=2, background=0.5)
    ends = np.nan_to_num(stats.chi2.ppf([0.05, 0.95], [2 * total, 2 * total + 2]) / 2)
    np.testing.assert_allclose(np.ravel(poisson.interval(0.9)), (ends - 1) / 4, atol=1e-9)
    assert poisson.mean == pytest.approx((total - 1) / 4)
    assert poisson.error == pytest.approx(max(total, 1) ** 0.5 / 4)


@pytest.mark.parametrize("photons", [12, 300, 10_000])
@pytest.mark.parametrize("dispersion", [np.inf, 2])
def test_coverage_with_exposure_background_and_dispersion(photons, dispersion):
    rng = np.random.default_rng(0)
    model = {"exposure": rng.uniform(0.5, 1.5, LABELS.shape), "dispersion": dispersion}
    model["background"] = photons * rng.uniform(0, 0.05, LABELS.shape)
    counts = bs.simulate_counts(np.full(LABELS.shape, photons / 16), **model, rng=rng)
    regions = bs.measure(counts, LABELS, **model, mask=rng.random(LABELS.shape) < 0.1)
    assert 0.94 < coverage(regions, photons / 16) < 0.98
    assert np.std(regions.mean) == pytest.approx(np.mean(regions.error), 0.1)


@pytest.mark.parametrize("background", [0, 0.02])
def test_coverage_at_fixed_dwell(background):
    scene = np.full(LABELS.shape, 0.03)
    counts, trials = bs.simulate(bs.Rule.fixed(40), scene, background=background, rng=0)
    assert 0.94 < coverage(bs.measure(counts, LABELS, trials, background=background), 0.03) < 0.98


def test_intervals_allow_for_correlated_noise():
    photons = np.random.default_rng(0).poisson(20, (200, 100))
    frame = np.repeat(photons, 2, axis=1)  # each pixel's noise is that of one neighbour
    assert coverage(bs.measure(frame, LABELS, noise=bs.Noise()), 20) < 0.88
    assert 0.93 < coverage(bs.measure(frame, LABELS, noise=bs.Noise(correlation=2)), 20) < 0.98


def test_a_mean_that_is_not_of_counts_has_a_symmetric_interval():
    regions = bs.Regions(np.array([2.0]), np.array([0.1]), np.array([9]))
    np.testing.assert_allclose(np.ravel(regions.interval(0.9)), stats.norm.interval(0.9, 2, 0.1))


@pytest.mark.parametrize("camera", ["sCMOS", "EMCCD", "PMT"])
@pytest.mark.parametrize("known", [True, False])
def test_coverage_on_a_camera(camera, known):
    frame, truth, noise = expose(camera, np.where(LABELS > 1250, 6, 1.5))
    regions = bs.measure(frame, LABELS, noise=noise if known else "auto")
    assert 0.94 < coverage(regions, truth[::4, ::4].ravel()) < 0.98


@pytest.mark.parametrize("camera", ["sCMOS", "EMCCD"])
def test_coverage_on_a_bright_camera_frame_that_could_be_grainy_counts(camera):
    frame, truth, _ = expose(camera, np.where(LABELS > 1250, 900, 300))
    assert 0.94 < coverage(bs.measure(frame, LABELS), truth[::4, ::4].ravel()) < 0.98


def test_an_uneven_region_is_not_biased_by_where_the_pulses_went():
    scene, labels = np.where(X < 48, 0.005, 0.05), np.ones(X.shape, bool)
    counts, trials = bs.simulate(bs.Rule.until_detections(1, max_trials=10_000), scene, rng=0)
    assert counts.sum() / trials.sum() < 0.4 * scene.mean()
    assert bs.measure(counts, labels, trials).mean == pytest.approx(scene.mean(), 0.04)
    exposure = np.where(X < 48, 1000, 100)
    counts = np.random.default_rng(0).poisson(exposure * scene)
    assert bs.measure(counts, labels, exposure=exposure).mean == pytest.approx(scene.mean(), 0.02)


def test_frames_are_measured_apart_and_a_region_without_data_is_nan():
    frames = np.random.default_rng(0).poisson(3 * cells(), (3, 96, 96)).astype(float)
    labels = np.select([X < 10, X > 80, X == 50], [1, 3, 4])
    frames[:, X == 50] = np.nan
    regions = bs.measure(frames, labels)
    np.testing.assert_allclose(regions.mean[:, 2], frames[:, X > 80].mean(axis=1))
    assert regions.pixels[0].tolist() == [960, 0, 1440, 0]
    for values in regions.mean, regions.error, *regions.interval():
        assert np.array_equal(np.isnan(values), regions.pixels == 0)


def test_flags_are_left_out_and_saturation_is_reported():
    counts = np.random.default_rng(0).poisson(250, X.shape)
    flagged = bs.measure(np.where(X == 5, 65535, counts), X < 9)
    assert (flagged.mean, flagged.pixels) == (pytest.approx(250, 0.01), 8 * 96)
    with pytest.warns(UserWarning, match="saturated, as in region 1"):
        bs.measure(np.minimum(counts, 255), X < 9)


def test_an_excess_that_may_be_noise_widens_the_intervals():
    counts = bs.simulate_counts(np.full(LABELS.shape, 60.0), dispersion=30, rng=0)
    assert 0.94 < coverage(bs.measure(counts, LABELS), 60) < 0.98


def test_texture_does_not():
    rng = np.random.default_rng(0)
    scene = rng.uniform(50, 150, LABELS.shape)
    means = scene.reshape(50, 4, 50, 4).mean(axis=(1, 3)).ravel()
    assert 0.94 < coverage(bs.measure(rng.poisson(scene), LABELS), means) < 0.98


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 1], {}, r"labels has shape \(2,\)"),
        ([1, 0.5, 1], {}, r"labels\[1\] is 0.5"),
        ([1, -1, 1], {}, "non-negative"),
        ([0, 0, 0], {}, "largest label"),
        ([0, 0, 10**12], {}, "largest label"),
        ([1, 1, 1], {"trials": 9, "exposure": 2}, "takes no exposure"),
    ],
)
def test_bad_input_is_refused_with_its_cause(labels, options, message):
    with pytest.raises(ValueError, match=message):
        bs.measure([1, 2, 3], labels, **options)
