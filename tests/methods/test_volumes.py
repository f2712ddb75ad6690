"""The default on movies and volumes: pooling, motion, real changes and error bars."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from scenes import EVEN_CELLS, cells, error
from scipy import ndimage

import pybernstop as bs
from pybernstop.methods import volumes
from pybernstop.methods.selection import excerpt
from pybernstop.tiling import blocks

AXES = (0, 1, 2)
STILL = np.broadcast_to(EVEN_CELLS[:48, :48], (12, 48, 48))


def moving(path, side=48):
    """A view of `side` pixels on a scene that moves along this `path`."""
    scene = np.tile(EVEN_CELLS, (2, 2))
    frames = (ndimage.shift(scene, shift, mode="nearest")[40:, 40:] for shift in path)
    return np.array([frame[:side, :side] for frame in frames]).clip(0)


def gain(counts, truth, **model):
    """The dB that joining the frames gains over frame by frame, and the joined result."""
    joined, apart = (bs.reconstruct(counts, axes=axes, **model) for axes in (AXES, (1, 2)))
    return 10 * np.log10(error(apart.image, truth) / error(joined.image, truth)), joined


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"background": np.linspace(0, 2, 48)},
        {"dispersion": 2},
        {"exposure": np.geomspace(0.2, 5, 12)[:, None, None]},
        {"mask": np.arange(12)[:, None, None] // 3 == 1},
    ],
    ids=["Poisson", "background", "overdispersed", "exposure", "lost frames"],
)
def test_still_frames_are_pooled(model):
    noise = {name: value for name, value in model.items() if name != "mask"}
    draws = [gain(bs.simulate_counts(STILL, rng=seed, **noise), STILL, **model) for seed in (0, 1)]
    assert np.mean([decibels for decibels, _ in draws]) > 4.5
    assert np.mean([result.image for _, result in draws]) == pytest.approx(STILL.mean(), 0.03)
    for decibels, result in draws:
        # The error bars are not too narrow, and at worst they are those of single frames.
        ratio = error(result.image, STILL) / np.mean(result.error**2)
        assert 0.5 / 10 ** (decibels / 10) < ratio < 2
        assert not result.shifts.any()


@pytest.mark.xfail(strict=True, reason="in about half of the draws they are up to twice too wide")
def test_the_error_bars_of_small_still_frames_are_not_too_wide():
    for seed in range(16):
        result = bs.reconstruct(bs.simulate_counts(STILL, rng=seed), axes=AXES)
        assert error(result.image, STILL) / np.mean(result.error**2) > 0.5


@pytest.mark.parametrize("rule", [bs.Rule.fixed(20), bs.Rule.until_detections(1, max_trials=25)])
def test_so_are_frames_of_pulses_under_any_rule(rule):
    counts, trials = bs.simulate(rule, 0.05 * STILL, rng=0)
    assert gain(counts, 0.05 * STILL, trials=trials)[0] > 3


def test_unrelated_frames_are_not_mixed():
    truth = 5 * np.array([cells(seed)[:48, :48] for seed in range(8)])
    decibels, result = gain(np.random.default_rng(0).poisson(truth), truth)
    assert decibels > -0.5
    assert not result.shifts.any()


def test_a_flash_stays_in_its_frame():
    truth = 2 * STILL.copy()
    truth[5, 20:26, 20:26] += 20
    image = bs.reconstruct(np.random.default_rng(0).poisson(truth), axes=AXES).image
    traces = (values[:, 20:26, 20:26].mean(axis=(1, 2)) for values in (image, truth))
    np.testing.assert_allclose(*traces, rtol=0.15, atol=0.5)


@pytest.mark.parametrize("frames", [3, slice(None)], ids=["cosmic ray", "bright patch"])
@pytest.mark.parametrize("seed", [4, 77, 1000])
def test_a_few_very_bright_pixels_do_not_spoil_the_rest(frames, seed):
    truth = np.repeat([cells(seed)[:32, :32]], 8, axis=0)
    truth[frames, :6, :6] = 1e5
    counts, rest = np.random.default_rng(seed).poisson(truth), np.s_[:, 8:]
    joined, apart = (bs.reconstruct(counts, axes=a, noise=bs.Noise()).image for a in (AXES, None))
    assert error(joined[rest], truth[rest]) < error(apart[rest], truth[rest]) / 1.5
    np.testing.assert_allclose(joined[frames, :6, :6], 1e5, 0.02)


def test_frames_may_be_on_the_last_axis():
    counts = np.random.default_rng(0).poisson(STILL)
    first, last = (bs.reconstruct(c, axes=AXES).image for c in (counts, np.moveaxis(counts, 0, 2)))
    np.testing.assert_allclose(np.moveaxis(last, 2, 0), first)


def test_the_learned_method_takes_a_volume_plane_by_plane():
    counts = np.random.default_rng(0).poisson(STILL[:3])
    volume, stack = (bs.reconstruct(counts, method="learned", axes=a) for a in (AXES, None))
    np.testing.assert_array_equal([volume.image, volume.error], [stack.image, stack.error])


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 3), (1, 20, 20), (20, 20, 1), (9, 9, 9)])
@pytest.mark.parametrize("level", [0, 0.01, 200])
def test_every_shape_comes_back_and_threads_change_nothing(shape, level):
    counts = np.random.default_rng(0).poisson(level, shape)
    one, two = (bs.reconstruct(counts, axes=AXES, workers=n).image for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    assert one.shape == shape
    assert one.sum() == pytest.approx(counts.sum(), rel=0.05, abs=np.sqrt(counts.sum()))


def test_thinned_frames_of_cells_gain_from_one_another(measured_data):
    frames = bs.read(measured_data / "cells/cells.tif").values[:12, 64:160, 64:160].astype(int)
    counts = np.random.default_rng(0).binomial(frames, 0.1)
    rest = (frames - counts) / 9
    joined, apart = (
        error(bs.reconstruct(counts, axes=axes).image, rest) - rest.mean() / 9
        for axes in (AXES, None)
    )
    assert 10 * np.log10(apart / joined) > 4.5


def test_a_long_series_gains_more_than_a_short_one():
    truth = np.broadcast_to(0.05 * STILL[0, :24, :24], (96, 24, 24))
    counts = np.random.default_rng(0).poisson(truth)
    short, long = (error(bs.reconstruct(counts[:n], axes=AXES).image, truth[:n]) for n in (8, 96))
    assert long < short / 3


@pytest.mark.parametrize("level", [0.3, 10])
@pytest.mark.parametrize("kind", ["jitter", "drift"])
def test_rigid_motion_is_found_and_followed(kind, level):
    rng = np.random.default_rng(0)
    path = rng.normal(0, 2, (12, 2)) if kind == "jitter" else np.outer(range(12), [0.4, -0.9])
    truth = level * moving(path)
    decibels, result = gain(rng.poisson(truth), truth)
    assert decibels > 2.5  # the same scene at rest gains 3.5 dB at 10 counts
    assert not result.shifts[0].any()
    assert np.std(result.shifts - path, axis=0).max() < 0.3 / np.sqrt(level)
    assert 0.5 < error(result.image, truth) / np.mean(result.error**2) < 2


def test_motion_is_followed_past_a_lost_frame_and_a_fixed_pattern():
    rng, path = np.random.default_rng(0), np.outer(range(10), [1.0, 0.5])
    model = {"exposure": rng.uniform(0.3, 2, (48, 48)), "background": 2 * cells(9)[:48, :48]}
    truth, lost = 3 * moving(path), np.arange(10)[:, None, None] == 4
    result = bs.reconstruct(
        bs.simulate_counts(truth, rng=0, **model), axes=AXES, mask=lost, **model
    )
    np.testing.assert_allclose(result.shifts, path, atol=0.35)
    assert error(result.image[4], truth[4]) < 0.2 * truth[4].var()


def test_an_axis_named_z_is_not_registered():
    counts = np.random.default_rng(0).poisson(5 * moving(np.outer(range(6), [1, 1]), 32))
    movie, volume = (bs.reconstruct(xr.DataArray(counts, dims=(name, "Y", "X"))) for name in "TZ")
    assert movie.shifts.any()
    np.testing.assert_array_equal(volume.shifts, np.zeros((6, 2)))


def test_no_motion_is_invented_in_a_smooth_volume():
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.normal(size=(16, 40, 40)), 3)
    truth = 2 * np.exp(field / field.std())
    decibels, result = gain(rng.poisson(truth), truth)
    assert decibels > 1.5
    assert not result.shifts.any()


def test_cells_that_double_their_brightness_keep_their_height():
    rows, columns = np.indices((32, 32))
    centres, onsets = [(8, 8), (8, 23), (23, 9), (22, 22)], [7, 10, 13, 16]
    regions = [np.hypot(rows - y, columns - x) < 3.8 for y, x in centres]
    truth = np.full((24, 32, 32), 0.6)
    for region, onset in zip(regions, onsets, strict=True):
        age = np.arange(24)[:, None] - onset
        truth[:, region] = 2 + 2 * (age >= 0) * np.exp(-np.abs(age) / 3)
    counts = np.random.default_rng(0).poisson(truth)

    def height(movie):
        traces = [movie[:, region].mean(axis=1) for region in regions]
        return sum(x[t] / x[: t - 2].mean() - 1 for x, t in zip(traces, onsets, strict=True))

    decibels, result = gain(counts, truth)
    assert height(result.image) > 0.75 * height(counts)
    assert decibels > 2


@pytest.mark.parametrize("level", [1, 10])
def test_cells_that_flash_take_their_outlines_from_all_frames(level):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((32, 32))
    truth = np.full((24, 32, 32), 0.3 * level)
    for y, x in rng.uniform(4, 28, (6, 2)):
        age = np.arange(24)[:, None] - rng.integers(2, 20)
        trace = 1 + (age >= 0) * np.exp(-np.abs(age) / 3)
        truth[:, np.hypot(rows - y, columns - x) < 4] += level * trace
    assert gain(rng.poisson(truth), truth)[0] > 6


def test_motion_is_followed_past_a_flash():
    path = np.outer(range(10), [1.0, 0.5])
    counts = np.random.default_rng(0).poisson(3 * moving(path))
    counts[4, 16:24, 16:24] += np.random.default_rng(1).poisson(5000, (8, 8))
    result = bs.reconstruct(counts, axes=AXES, noise=bs.Noise())
    np.testing.assert_allclose(result.shifts, path, atol=0.35)


def test_a_faint_flash_of_the_whole_frame_is_kept():
    truth = 0.5 * STILL * np.where(np.arange(12) == 5, 1.4, 1)[:, None, None]
    counts = np.random.default_rng(0).poisson(truth)
    image = bs.reconstruct(counts, axes=AXES).image
    assert image[5].mean() == pytest.approx(counts[5].mean(), 0.06)


@pytest.mark.parametrize("lazy", [False, True], ids=["windows", "Dask"])
def test_a_long_movie_is_taken_in_parts_with_one_path(lazy, monkeypatch):
    monkeypatch.setattr(volumes, "_MOST_FRAMES", 64 if lazy else 16)
    monkeypatch.setattr(excerpt, "_PIXELS", 1)
    monkeypatch.setitem(excerpt._SIDES, 3, (4, 24, 24))
    monkeypatch.setitem(blocks._LONGEST_TILE, 3, 24)
    path = np.outer(range(48), [0.2, -0.1])
    truth = 4 * moving(path, 24)
    counts = np.random.default_rng(0).poisson(truth)
    result = bs.reconstruct(da.from_array(counts) if lazy else counts, axes=AXES)
    assert not lazy or result.image.numblocks == (2, 1, 1)
    result = result.compute()
    np.testing.assert_allclose(result.shifts, path, atol=0.5)
    apart = bs.reconstruct(counts[::6]).image
    assert error(result.image, truth) < error(apart, truth[::6]) / 3
    assert result.error.shape == truth.shape
