"""The default on volumes and time series, where it is a blend."""

import numpy as np
import pytest
from scenes import cells, error

import pybernstop as bs

AXES = (0, 1, 2)
STILL = np.broadcast_to(cells()[:48, :48], (12, 48, 48))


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
    counts = bs.simulate_counts(STILL, rng=0, **{k: v for k, v in model.items() if k != "mask"})
    decibels, result = gain(counts, STILL, **model)
    assert decibels > 4.5
    assert sum(result.blend.values()) == pytest.approx(1)
    assert result.image.mean() == pytest.approx(STILL.mean(), 0.03)
    assert result.error is None


@pytest.mark.parametrize("rule", [bs.Rule.fixed(20), bs.Rule.until_detections(1, max_trials=25)])
def test_so_are_frames_of_pulses_under_any_rule(rule):
    counts, trials = bs.simulate(rule, 0.05 * STILL, rng=0)
    assert gain(counts, 0.05 * STILL, trials=trials)[0] > 3


def test_unrelated_frames_are_not_mixed():
    truth = 5 * np.array([cells(seed)[:48, :48] for seed in range(8)])
    assert gain(np.random.default_rng(0).poisson(truth), truth)[0] > -0.2


def test_a_flash_stays_in_its_frame():
    truth = 2 * STILL.copy()
    truth[5, 20:26, 20:26] += 20
    image = bs.reconstruct(np.random.default_rng(0).poisson(truth), axes=AXES).image
    traces = (values[:, 20:26, 20:26].mean(axis=(1, 2)) for values in (image, truth))
    np.testing.assert_allclose(*traces, rtol=0.15, atol=0.5)


@pytest.mark.parametrize("frames", [3, slice(None)], ids=["cosmic ray", "bright patch"])
def test_a_few_very_bright_pixels_do_not_spoil_the_rest(frames):
    truth = STILL[:8, :32, :32].copy()
    truth[frames, :6, :6] = 1e5
    counts, rest = np.random.default_rng(0).poisson(truth), np.s_[:, 8:]
    joined, apart = (bs.reconstruct(counts, axes=axes).image for axes in (AXES, None))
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
    frames = bs.read(measured_data / "cells/cells.tif").values[:12, 64:192, 64:192].astype(int)
    counts = np.random.default_rng(0).binomial(frames, 0.1)
    rest = (frames - counts) / 9
    joined, apart = (
        error(bs.reconstruct(counts, axes=axes).image, rest) - rest.mean() / 9
        for axes in (AXES, None)
    )
    assert 10 * np.log10(apart / joined) > 4.5


def test_a_long_series_gains_more_than_a_short_one():
    truth = np.broadcast_to(0.05 * STILL[0, :24, :24], (128, 24, 24))
    counts = np.random.default_rng(0).poisson(truth)
    short, long = (error(bs.reconstruct(counts[:n], axes=AXES).image, truth[:n]) for n in (8, 128))
    assert long < short / 3
