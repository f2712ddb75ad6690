"""What `diagnose` tells a user, on detectors and frames as people really have them."""

import json
import pickle
import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from cameras import decibels, expose
from matplotlib.figure import Figure
from scenes import X, Y, cells
from scipy import ndimage

import pybernstop as bs
from pybernstop import plots

TILES = Y // 8 * 12 + X // 8 + 1


def coverage(frames, truth):
    lower, upper = bs.measure(frames, TILES).interval()
    means = ndimage.mean(truth, TILES, np.arange(1, TILES.max() + 1))
    return np.mean((lower <= means) & (means <= upper))


def two_photon_movie(leak, seed):
    """A dull scene behind an amplifier that leaks into the next pixel, and its mean."""
    rng, scene = np.random.default_rng(seed), 1 + 0.5 * ndimage.gaussian_filter(cells(seed), 2)
    pulses = rng.gamma(8.0 * rng.poisson(scene, (9, *X.shape)), 1 / 8)
    movie, mean = (50 + 700 * ((1 - leak) * x + leak * np.roll(x, 1, -1)) for x in (pulses, scene))
    return np.rint(rng.normal(movie, 15)).clip(0).astype("u2"), mean


@pytest.mark.parametrize(("leak", "seed"), [(0, 0), (0.15, 1), (0.3, 2)])
def test_an_analogue_movie_is_denoised_and_has_honest_intervals(leak, seed):
    movie, truth = two_photon_movie(leak, seed)
    noise = bs.diagnose(movie).noise
    assert noise.correlation == pytest.approx(1 / (leak**2 + (1 - leak) ** 2), 0.2)
    assert noise.variance(truth.mean()) == pytest.approx(np.var(movie - truth), 0.15)
    assert decibels(bs.reconstruct(movie[0], noise=noise).image, movie[0], truth) > 10
    assert 0.91 < coverage(movie, truth) < 0.99


def test_an_analogue_movie_that_is_mostly_zeros():
    rng, scene = np.random.default_rng(0), np.where(cells() > 1.5, 0.2, 0.015)
    movie = rng.gamma(4 * rng.poisson(scene, (8, *X.shape)), 750).round()
    found = bs.diagnose(movie)
    assert found.noise.variance(600) == pytest.approx(1.25 * 3000 * 600, 0.25)
    assert not found.mask.any()


@pytest.mark.parametrize("shift", [(0.5, 0.5), (0.2, 0.4), (0, 0.5)])
@pytest.mark.parametrize("digitised", [False, True])
def test_registered_frames_have_correlated_noise(shift, digitised):
    frames, truth, _ = expose("EMCCD", np.stack([4 * cells()] * 6))
    frames, truth = (
        ndimage.shift(1.0 * x, (0, *shift), order=1, mode="nearest") for x in (frames, truth)
    )
    frames = np.rint(frames) if digitised else frames
    correlation = 1 / np.prod([s**2 + (1 - s) ** 2 for s in shift])
    assert bs.fit_noise(frames).correlation == pytest.approx(correlation, 0.3)
    image = bs.reconstruct(frames[0], **bs.diagnose(frames).options).image
    assert decibels(image, frames[0], truth[0]) > 5
    assert 0.92 < coverage(frames, truth[0]) < 0.995


@pytest.mark.parametrize("seed", range(3))
def test_counts_that_were_shifted_by_tenths_of_a_pixel_are_not_tenths_of_counts(seed):
    counts = np.random.default_rng(seed).poisson(4 * cells(), (4, *X.shape))
    noise = bs.diagnose(ndimage.shift(1.0 * counts, (0, 0.5, 0.4), order=1, mode="nearest")).noise
    assert noise.variance(4) * noise.correlation == pytest.approx(4, 0.3)


def test_a_correlation_widens_the_error_of_a_mean_by_its_root():
    counts = np.random.default_rng(0).poisson(5, X.shape)
    plain, wide = (bs.measure(counts, TILES, noise=bs.Noise(correlation=c)) for c in (1, 4))
    np.testing.assert_allclose(wide.error, 2 * plain.error)
    with pytest.raises(ValueError, match="correlation must be positive"):
        bs.Noise(correlation=0)


@pytest.mark.parametrize("level", [0.5, 3, 9])
def test_counts_that_were_stretched_to_eight_bits(level):
    counts = np.random.default_rng(0).poisson(level * cells())
    factor = 255 / counts.max()
    found = bs.diagnose(np.rint(factor * counts).astype("u1"))
    assert found.noise.variance(factor * level) == pytest.approx(factor**2 * level, 0.05)


def test_a_frame_less_its_minimum_is_still_a_cameras():
    frame, *_ = expose("sCMOS", 10 * cells())
    lowered, original = (bs.diagnose(x).noise for x in (frame - frame.min(), frame))
    assert lowered.variance(125 - frame.min()) == pytest.approx(original.variance(125), 0.1)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
@pytest.mark.parametrize(
    ("where", "value"),
    [
        (X == 20, 0),
        (Y == 20, 3000),
        ((X < 2) | (Y < 3), 0),
        (X < 0.2 * Y, 0),
        ((X // 3 == 5) & (Y // 3 == 5), -999),
        ((X % 31 == 7) & (Y % 29 == 7), 0),
        (abs(X - 40) < 3, 9999),
    ],
    ids=["dead line", "stuck line", "border", "wedge", "no data", "dead pixels", "gap"],
)
def test_a_defect_of_a_camera_spoils_only_itself(where, value, dtype):
    frames, *_ = expose("sCMOS", np.stack([5 * cells()] * 4))
    spoilt = np.where(where, value, frames.astype(dtype))
    for some in 0, slice(None):
        found, clean = bs.diagnose(spoilt[some]), bs.diagnose(frames[some], mask=where)
        assert np.all(found.mask == where)
        assert found.noise == clean.noise
    assert bs.fit_noise(spoilt).gain == pytest.approx(2.2, 0.1)


def test_a_blank_border_stays_blank_and_a_dead_column_is_filled():
    frame, truth, _ = expose("sCMOS", 5 * cells())
    with pytest.warns(bs.DataWarning, match="left out"):
        image = bs.reconstruct(frame * (Y > 2) * (X != 50)).image
    assert not image[:3].any()
    assert image[3:, 50].mean() == pytest.approx(truth[3:, 50].mean(), 0.02)


def test_a_noisy_hot_column_is_left_out_but_a_blurred_line_and_dark_bars_are_not():
    rng, line = np.random.default_rng(0), 60.0 * (X == 30)
    assert np.array_equal(bs.diagnose(rng.poisson(3 * cells() + line)).mask, X == 30)
    for scene in 3 * cells() + 20 * ndimage.gaussian_filter(line, 0.8), 20 * (X % 8 < 4):
        assert not bs.diagnose(rng.poisson(scene)).mask.any()


@pytest.mark.parametrize(("value", "dtype"), [(-1, "f4"), (-1, "i2"), (-999, "f8")])
def test_a_mark_for_no_data_leaves_counts_as_counts(value, dtype):
    counts, gap = np.random.default_rng(0).poisson(0.2 * cells()), abs(X - 21.5) < 2
    found = bs.diagnose(np.where(gap, value, counts).astype(dtype))
    assert list(found.options) == ["mask"]
    assert np.array_equal(found.mask, gap)


@pytest.mark.parametrize("side", [2, 3])
def test_hot_clusters_in_dark_frames(side):
    hot = (side > Y % 13) & (side > X % 17) & (X > 5) & (Y > 5)
    frames = np.random.default_rng(0).random((200, *X.shape)) < np.where(hot, 0.5, 0.002)
    assert np.array_equal(bs.find_defects(frames), hot)


@pytest.mark.parametrize("camera", ["sCMOS", "EMCCD", "PMT"])
def test_a_bright_frame_with_contrast_shows_its_line(camera):
    scenes = (expose(camera, 200 + 15.0 * X, seed) for seed in range(12))
    ratios = [bs.diagnose(x).noise.variance(m.mean()) / n.variance(m.mean()) for x, m, n in scenes]
    assert np.median(ratios) == pytest.approx(1, 0.15)


def test_a_doubtful_frame_leans_to_counts_warns_and_widens_intervals():
    """A flat field that is too bright to show its skewness is in doubt seven times in eight."""
    truth, noise = np.full(X.shape, 2e5), bs.Noise(6)
    frames = np.random.default_rng(0).normal(truth, noise.variance(truth) ** 0.5, (16, *X.shape))
    doubtful = [frame for frame in frames.round() if bs.diagnose(frame).alternative]
    assert len(doubtful) > 8
    with pytest.warns(bs.DataWarning, match="give (noise|dispersion)="):
        results = [bs.reconstruct(frame) for frame in doubtful]
    assert all(result.alternative for result in results)
    assert np.median([x.noise.variance(2e5) for x in results]) < 0.5 * noise.variance(2e5)
    assert np.mean([coverage(frame, truth) for frame in doubtful]) > 0.88


@pytest.mark.parametrize(
    ("alternative", "code"),
    [
        ({"dispersion": np.float64(100 / 3)}, "dispersion=33.33"),
        (
            {"noise": bs.Noise(20 / 3, 1000 / 7)},
            "noise=Noise(gain=6.667, offset=142.9, read=0, correlation=1)",
        ),
    ],
)
def test_the_doubt_ends_with_an_option_to_paste(alternative, code):
    assert bs.Diagnosis(alternative=alternative).doubt.endswith(f"give {code}.")


AMPLIFICATIONS = np.linspace(0, 1, 60)


@pytest.fixture(scope="module")
def excesses():
    """The logarithm of the variance found over Poisson's, as eight frames are amplified."""
    rng, rows = np.random.default_rng(0), []
    for counts in rng.poisson(10 * cells(), (8, *X.shape)):
        pulses = rng.gamma(counts)
        found = (bs.diagnose(np.rint(counts + x * pulses)) for x in AMPLIFICATIONS)
        rows.append([x.noise.variance(10) / 10 + 10 / x.dispersion for x in found])
    return np.log(rows)


def test_the_model_moves_from_counts_to_a_camera_through_models_between(excesses):
    x = AMPLIFICATIONS[1:]
    shares = excesses[:, 1:] / np.log(1 + x + x**2 / (1 + x))
    assert not excesses[:, 0].any()
    assert np.median(shares[:, -1]) == pytest.approx(1, abs=0.15)
    assert np.sum(np.any((shares > 0.2) & (shares < 0.8), axis=1)) >= 6


@pytest.mark.xfail(strict=True, reason="half of the frames have a step of 0.2 to 0.3")
def test_the_model_moves_in_small_steps(excesses):
    assert abs(np.diff(excesses)).max() < 0.2


def two_channels():
    scene = np.stack([4 * cells()] * 3)
    return np.stack([expose("EMCCD", scene)[0], np.random.default_rng(0).poisson(scene)], axis=1)


@pytest.mark.parametrize("array", [np.asarray, da.from_array], ids=["NumPy", "Dask"])
def test_each_named_channel_has_its_own_model(array):
    frames = xr.DataArray(array(two_channels()), dims=tuple("tcyx"))
    found = bs.diagnose(frames, axes=("y", "x"))
    assert found.channels[0].noise.variance(320) == pytest.approx(60 * 120 + 144, 0.15)
    assert found.channels[1].noise == bs.Noise()
    assert found.mask.dims == frames.dims
    assert "Channel 1" in str(found)
    auto, told = (bs.reconstruct(frames, axes=("y", "x"), **o) for o in ({}, found.options))
    np.testing.assert_allclose(auto.image, told.image)


@pytest.mark.parametrize("array", [np.asarray, da.from_array], ids=["NumPy", "Dask"])
def test_unnamed_frames_that_disagree_share_no_model(array):
    frames = two_channels()[0]
    apart = [bs.diagnose(frame).noise for frame in frames]
    assert [own.noise for own in bs.diagnose(array(frames)).channels] == apart
    assert list(bs.reconstruct(array(frames)).compute().noise) == apart


def test_a_long_lazy_stack_is_diagnosed_from_a_few_chunks():
    frames, loads = expose("sCMOS", np.stack([np.tile(5 * cells(), (2, 2))] * 40))[0], []
    lazy = da.from_array(frames, (1, -1, -1)).map_blocks(
        lambda block: loads.append(1) or block, meta=frames[:0, :0, :0]
    )
    assert bs.diagnose(lazy).noise == bs.diagnose(frames).noise
    assert len(loads) <= 12


def test_the_options_repeat_the_default_and_serve_a_named_method():
    frame, truth, _ = expose("sCMOS", 5 * cells())
    frame[:, 20] = 0
    found = pickle.loads(pickle.dumps(bs.diagnose(frame)))
    with pytest.warns(bs.DataWarning, match="left out"):
        default = bs.reconstruct(frame)
    assert np.array_equal(bs.reconstruct(frame, **found.options).image, default.image)
    smooth = bs.reconstruct(frame, method="tv", tol=1e-3, **found.options).image
    assert decibels(smooth, frame, truth, X != 20) > 3
    assert f"gain {found.noise.gain:.4g}" in str(found)
    assert json.loads(json.dumps(found.summary()))["ignored"] == 96


def test_what_is_given_is_kept():
    counts, noise = np.random.default_rng(0).poisson(3 * cells()), bs.Noise(2, read=np.ones(96))
    found = bs.diagnose(counts, noise=noise, dispersion=7, psf=1.0)
    assert (found.noise, found.dispersion, found.psf.ndim) == (noise, 7, 2)
    assert not bs.diagnose(counts, 100).options


def test_the_plot_shows_the_fitted_line_through_the_measured_points():
    frames, *_ = expose("EMCCD", np.stack([5 * cells()] * 4))
    frames[:, :, 20] = 0
    curve, mask = plots.plot_diagnosis(bs.diagnose(frames), axs=Figure().subplots(1, 2))
    points, line = curve.lines
    fitted = np.interp(points.get_xdata(), *line.get_data())
    np.testing.assert_allclose(points.get_ydata(), fitted, 0.3)
    assert np.array_equal(mask.images[0].get_array(), X == 20)


@pytest.mark.parametrize(("name", "least"), [("sima", 12.5), ("stem", 8.6), ("lls", 14.4)])
def test_recordings_of_real_detectors_are_denoised(measured_data, name, least):
    frames = np.load(measured_data / f"detectors/{name}.npz")["frames"]
    found, errors = bs.diagnose(frames), []
    for index in 1, len(frames) // 2, len(frames) - 2:
        others = np.delete(frames, index, 0).mean(axis=0)
        others *= frames[index].mean() / others.mean()
        with warnings.catch_warnings(action="ignore", category=bs.DataWarning):  # saturated pixels
            image = bs.reconstruct(frames[index], noise=found.noise).image
        raw, left = (np.mean((x - others) ** 2) for x in (frames[index], image))
        errors.append(np.array([raw, left]) - raw / len(frames))  # less the reference's own noise
    assert 10 * np.log10(np.divide(*np.sum(errors, axis=0))) > least


def test_the_intervals_of_a_real_two_photon_movie_cover_its_changes(measured_data):
    frames = np.load(measured_data / "detectors/sima.npz")["frames"][:, :96, :96]
    with pytest.warns(bs.DataWarning, match="saturated"):
        regions = bs.measure(frames, TILES)
    scores = np.diff(regions.mean, axis=0) / np.hypot(regions.error[1:], regions.error[:-1])
    assert 0.9 < np.mean(abs(scores) < 1.96) < 0.99
