"""The names of axes count in every argument of every function that takes data."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pybernstop as bs

SIZES = {"t": 4, "y": 20, "x": 20, "h": 32}  # a square image, so that a transposed one would fit
RNG = np.random.default_rng(0)


def named(dims, draw):
    return xr.DataArray(draw([SIZES[name] for name in dims]), dims=tuple(dims))


SCENE = named("yx", lambda shape: np.broadcast_to(np.geomspace(2, 30, shape[1]), shape))
COUNTS = named("tyx", lambda shape: RNG.poisson(SCENE, shape))
COUNTS[:, 3, 9] = 400
TRIALS = named("yx", lambda shape: RNG.integers(400, 800, shape))
EXPOSURE = named("yx", lambda shape: RNG.uniform(0.5, 2, shape))
MASK = named("yx", lambda shape: RNG.random(shape) < 0.05)
LABELS = named("yx", lambda shape: np.indices(shape)[1] // 7)
PSF = xr.DataArray(np.outer([1, 4, 1], [1, 2, 3, 2, 1]), dims=("y", "x"))
TIMES = np.arange(SIZES["h"])
DECAYS = named("tyxh", lambda s: RNG.poisson(SCENE.data[..., None] * np.exp(-TIMES / 4), s))
ECHOES = named(
    "yxh", lambda s: RNG.poisson(2 * np.exp(-((TIMES - 8 - 4 * LABELS.data[..., None]) ** 2) / 4))
)

# Each takes a function that may transpose its arguments.
CALLS = {
    "reconstruct": lambda t: (
        bs.reconstruct(t(COUNTS), exposure=t(EXPOSURE), mask=t(MASK), method="learned").image
    ),
    "trials": lambda t: bs.reconstruct(t(COUNTS), t(TRIALS), background=t(EXPOSURE / 1000)).image,
    "psf": lambda t: bs.reconstruct(t(COUNTS[0]), psf=t(PSF), method="learned").image,
    "noise": lambda t: (
        bs.reconstruct(t(COUNTS[0] + TRIALS), noise=bs.Noise(1, t(TRIALS), t(EXPOSURE))).image
    ),
    "measure": lambda t: bs.measure(t(COUNTS), t(LABELS), exposure=t(EXPOSURE), mask=t(MASK)).error,
    "measure with trials": lambda t: bs.measure(t(COUNTS), t(LABELS), t(TRIALS)).mean,
    "lifetime": lambda t: bs.lifetime(t(DECAYS), period=12.5).lifetime,
    "lifetime of regions": lambda t: (
        bs.lifetime(t(DECAYS[0]), period=12.5, labels=t(LABELS), trials=t(TRIALS)).regions.mean
    ),
    "depth": lambda t: bs.depth(t(ECHOES), pulse=1.4).depth,
    "depth with trials": lambda t: bs.depth(t(ECHOES), pulse=1.4, trials=t(TRIALS)).signal,
    "fit_noise": lambda t: bs.fit_noise(t(3 * COUNTS), mask=t(MASK)).gain,
    "fit_dispersion": lambda t: bs.fit_dispersion(t(COUNTS), exposure=t(EXPOSURE * COUNTS**0.1)),
    "find_defects": lambda t: bs.find_defects(t(COUNTS)),
    "prox_tv": lambda t: bs.prox_tv(t(COUNTS), 2.0),
}


@pytest.mark.filterwarnings("ignore::pybernstop.DataWarning")
@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=5)
@given(data=st.data())
def test_transposing_any_argument_changes_nothing(name, data):
    expected = CALLS[name](lambda array: array)
    found = CALLS[name](lambda array: array.transpose(*data.draw(st.permutations(array.dims))))
    if isinstance(expected, xr.DataArray):
        found = found.transpose(*expected.dims)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_an_exposure_along_one_named_axis_belongs_to_that_axis():
    dwell = xr.DataArray(np.linspace(1, 4, 20), dims="y")
    counts = (100 * dwell).round().broadcast_like(SCENE)
    regions = bs.measure(counts, LABELS, exposure=dwell, noise=bs.Noise())
    np.testing.assert_allclose(regions.mean, 100, rtol=0.005)


def test_channels_may_stand_between_the_image_and_its_arrival_times():
    channels = xr.concat([DECAYS, DECAYS[::-1]], "c").transpose("t", "y", "x", "c", "h")
    found = bs.lifetime(channels, period=12.5)
    assert found.lifetime.dims == ("t", "y", "x", "c")
    assert found.instrument.shape == (4, 2)
    np.testing.assert_allclose(found.lifetime.mean(("y", "x")), 4 * 12.5 / 32, rtol=0.05)


def test_labels_along_time_are_regions_of_each_frame_and_those_along_z_are_one_region():
    labels = xr.concat([LABELS.roll(x=shift) for shift in range(4)], "t")
    tracked = bs.measure(COUNTS, labels, noise=bs.Noise())
    np.testing.assert_allclose(tracked.mean[:, 1], COUNTS.where(labels == 2).mean(("y", "x")))
    volume = bs.measure(COUNTS.rename(t="z"), labels.rename(t="z"), noise=bs.Noise())
    assert volume.mean[1] == pytest.approx(COUNTS.where(labels == 2).mean())


def test_plain_labels_fit_an_image_whose_channels_come_last():
    counts = np.random.default_rng(0).poisson([1, 4, 9], (20, 20, 3))
    expected = [counts[LABELS.data == label].mean(axis=0) for label in (1, 2)]
    np.testing.assert_allclose(bs.measure(counts, LABELS.data).mean.T, expected)


def test_a_warning_about_the_data_points_at_the_callers_line():
    with pytest.warns(bs.DataWarning, match="corner") as said:
        bs.reconstruct(COUNTS[0], psf=np.eye(1, 9).reshape(3, 3), method="learned")
    assert said[0].filename == __file__


def test_so_does_one_that_arises_in_a_worker_thread():
    frames = np.random.default_rng(0).poisson(20, (2, 32, 32))
    frames[:, 8:12, 8:12] = -999
    with pytest.warns(bs.DataWarning, match="left out") as said:
        bs.reconstruct(frames, workers=2)
    assert {warning.filename for warning in said} == {__file__}
