import numpy as np
import pytest
from memory import traced
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from scipy.stats import exponnorm, norm

import pybernstop as bs

BINS, SIGMA = 400, 1.7
TIMES, (ROWS, COLUMNS) = np.arange(BINS), np.mgrid[:48, :48]
WALL = np.ones((48, 48, 1))


def echo(depth, sigma=SIGMA):
    """One photon from each pixel's depth, wrapping round the range."""
    shape = norm.pdf((TIMES - np.asarray(depth)[..., None] + BINS / 2) % BINS, BINS / 2, sigma)
    return shape / shape.sum(-1, keepdims=True)


def draw(mean, background=10, seed=0):
    return np.random.default_rng(seed).poisson(mean + background / BINS)


def found(histograms, pulse=SIGMA, **options):
    return bs.depth(histograms, pulse=pulse, **options)


@pytest.mark.parametrize("sigma", [0.7, SIGMA, 6])
@pytest.mark.parametrize(("signal", "background"), [(2, 0), (2, 50), (1e4, 1e3)])
def test_a_wall_has_its_depth_and_signal(signal, background, sigma):
    wall = np.ones((96, 96, 1))  # so that 5% is four standard errors at two photons
    result = found(draw(signal * wall * echo(100.3, sigma), background), sigma, bin_width=0.5)
    assert_allclose(np.median(result.depth), 50.15, atol=0.05 * sigma)
    assert_allclose(result.signal.mean(), signal, rtol=0.05)


def test_it_beats_the_best_blur_and_matched_filter():
    truth = np.where(np.hypot(ROWS - 20, COLUMNS - 25) < 14, 100, 150) + COLUMNS / 4
    counts, widths = draw(2 * echo(truth), 20), np.arange(0.5, 3, 0.25)
    blurs = (gaussian_filter(1.0 * counts, (s, s, SIGMA)).argmax(-1) for s in widths)
    *theirs, ours = (np.mean((d - truth) ** 2) for d in [*blurs, found(counts).depth])
    assert 10 * np.log10(min(theirs) / ours) > 3


@pytest.mark.parametrize("measured", [False, True])
def test_a_skewed_pulse_leaves_no_offset(measured):
    pulse = exponnorm.pdf(np.arange(60), 5, 10, 1.2)
    mean = np.roll(np.pad(pulse, (0, BINS - 60)), 200 - pulse.argmax())
    if measured:  # a whole histogram, with its own delay and floor
        pulse = draw(1e6 * np.roll(mean, 77), 1e5)
    result = found(draw(50 * WALL * mean), pulse)
    assert_allclose(result.depth, 200, atol=0.1)
    assert_allclose(result.signal.mean(), 50, rtol=0.02)


@pytest.mark.parametrize(("stronger", "weaker"), [(3, 2), (20, 18), (1, 0.5)])
@pytest.mark.parametrize("depths", [(300, 100), (100, 300)])
def test_of_two_surfaces_the_stronger_is_given(stronger, weaker, depths):
    result = found(draw(WALL * (stronger * echo(depths[0]) + weaker * echo(depths[1]))))
    assert np.mean(abs(result.depth - depths[0]) < 1) > 0.99
    assert_allclose(result.signal.mean(), stronger, rtol=0.05)


@pytest.mark.parametrize(("side", "signal"), [(1, 60), (3, 6), (5, 3)])
@pytest.mark.parametrize("wall", [0, 3])
def test_a_small_distant_object_is_found(side, signal, wall):
    mean, box = wall * WALL * echo(80), np.s_[23 : 23 + side, 23 : 23 + side]
    mean[box] = signal * echo(350)
    assert_allclose(np.median(found(draw(mean)).depth[box]), 350, atol=1.5)


@pytest.mark.xfail(strict=True, reason="beside a wall, 27 photons are found in 7 draws of 10")
def test_a_small_distant_object_of_few_photons_is_always_found():
    mean, box = 3 * WALL * echo(80), np.s_[23:26, 23:26]
    mean[box] = 3 * echo(350)
    for seed in range(20):
        assert_allclose(np.median(found(draw(mean, seed=seed)).depth[box]), 350, atol=1.5)


@pytest.mark.parametrize("signal", [2, 200])
def test_only_the_sky_has_no_depth(signal):
    truth = 100 + 2 * COLUMNS
    result = found(draw(signal * echo(truth) * (ROWS >= 28)[..., None]))
    assert np.median(abs(result.depth - truth)[28:]) < 0.5
    assert np.isnan(result.depth[:16]).all()
    assert not result.signal[:16].any()


def test_a_faint_wall_is_found_everywhere():
    assert_allclose(found(draw(0.1 * WALL * echo(100))).depth, 100, atol=1)


BACKGROUNDS = {
    "none": 0 * TIMES,
    "even": 50 + 0 * TIMES,
    "strong": 1e4 + 0 * TIMES,
    "uneven": np.where(COLUMNS > 20, 100, 1)[..., None] + 0 * TIMES,
    "haze": 150 * np.exp(-TIMES / 150),
    "dead bins": 50 * ((TIMES > 20) & (TIMES < 370)),
}


@pytest.mark.parametrize("background", BACKGROUNDS.values(), ids=BACKGROUNDS)
def test_background_is_no_surface_and_does_not_move_one(background):
    assert np.isnan(found(draw(0 * WALL, background)).depth).all()
    assert_allclose(found(draw(20 * WALL * echo(250), background)).depth, 250, atol=0.5)


@pytest.mark.parametrize("depth", [0, 1, BINS - 1])
def test_a_surface_at_the_end_of_the_range(depth):
    mean = 5 * WALL * echo(depth)
    assert_allclose(found(draw(mean)).depth, depth, atol=0.3)
    cut_off = mean * (abs(TIMES - depth) < BINS / 2)
    assert_allclose(found(draw(cut_off)).depth, depth, atol=0.7 * SIGMA)


def test_surfaces_may_fill_the_whole_range():
    truth = 4 + 1.15 * COLUMNS
    result = found(draw(5 * echo(truth), 50)[..., :64])
    assert np.sqrt(np.mean((result.depth - truth) ** 2)) < 0.5
    assert_allclose(result.signal.mean(), 5, rtol=0.1)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 1), (17, 19), (2, 1, 5, 3)])
def test_maps_have_the_shape_of_the_pixels(shape):
    result = found(draw(100 * echo(np.full(shape, 77.4))).astype(np.uint8))
    assert result.depth.shape == result.signal.shape == shape
    assert_allclose(result.depth, 77.4, atol=0.5)
    assert len(repr(result).splitlines()) == 4


def test_images_of_a_stack_stay_apart_and_threads_change_nothing():
    stack = draw(3 * np.array([WALL * echo(50), 0 * WALL * TIMES, echo(90 + ROWS / 9)]))
    result = found(stack, workers=2)
    for image, depth in zip(stack, result.depth, strict=True):
        assert_array_equal(depth, found(image.astype(">f4"), workers=1).depth)


def test_missing_pixels_are_filled_from_their_neighbours():
    counts = draw(5 * WALL * echo(100)).astype(float)
    counts[5:8, 5:8] = np.nan
    result = found(counts)
    assert_allclose([result.depth[6, 6], result.signal[6, 6]], [100, 5], atol=0.3)


@pytest.mark.parametrize(
    ("pulse", "message"),
    [
        (0, "pulse must be positive"),
        (135, "less than 50"),
        (np.nan, "finite"),
        ([0, 0, 0], "one histogram with a peak"),
        ([1, -1, 0], "none below 0"),
        (np.ones((3, 3)), "one histogram"),
        (np.ones(BINS), "too wide"),
    ],
)
def test_a_bad_pulse_is_refused(pulse, message):
    with pytest.raises(ValueError, match=message):
        found(np.ones(BINS), pulse)


def test_memory_stays_within_three_times_the_histograms():
    counts = np.tile(draw(2 * WALL * echo(100)).astype(np.uint8), (6, 6, 1))
    found(counts[:8, :8])  # loads the weights
    with traced() as memory:
        found(counts, workers=1)
    assert counts.nbytes + memory.peak < 3 * counts.nbytes


def first_photons(rate, pulses):
    """What a detector records that is blind after its first photon of each pulse."""
    first = -np.diff(np.exp(-np.cumsum(rate, -1)), prepend=1, append=0)
    return np.random.default_rng(0).multinomial(pulses, first)[..., :-1]


@pytest.mark.parametrize(("trials", "unit"), [(2000, 1), (None, 2000)])
def test_daylight_does_not_hide_a_far_wall(trials, unit):
    truth = np.where(COLUMNS < 12, 30, 100)[:24, :24]
    result = found(first_photons(0.1 * echo(truth)[..., :128] + 5 / 128, 2000), trials=trials)
    assert np.mean(abs(result.depth - truth) < 3) > 0.98
    assert_allclose(np.median(result.signal), 0.1 * unit, rtol=0.1)


def test_a_strong_return_does_not_seem_nearer():
    result = found(first_photons(2 * WALL[:8, :8] * echo(50)[:128], 1000), trials=1000)
    assert_allclose([result.depth.mean(), result.signal.mean()], [50, 2], atol=0.1)


def test_first_photon_lidar_has_its_brightness_from_the_trials():
    rng, chance = np.random.default_rng(0), np.where(COLUMNS < 24, 0.001, 0.01)
    counts = rng.multinomial(1, echo(32 + 0 * COLUMNS))[..., :64]
    signal = found(counts, trials=rng.geometric(chance)).signal
    assert_allclose([signal[:, :20].mean(), signal[:, 28:].mean()], [0.001, 0.01], rtol=0.15)


@pytest.mark.parametrize("given", [False, True])
def test_uneven_bins_make_no_wall_of_the_sky(given):
    widths = np.random.default_rng(1).normal(1, 0.2, 128).clip(0.05)
    mean = (10 * echo(70)[:128] * (ROWS >= 32)[..., None] + 1) * widths
    result = found(draw(mean, 0), efficiency=widths if given else None)
    assert np.isnan(result.depth[:16]).all()
    assert_allclose(np.median(result.depth[32:]), 70, atol=0.1 if given else 0.5)


def test_histograms_times_a_factor_give_the_same_depth():
    truth = np.where(COLUMNS < 12, 20, 45)[:24, :24]
    counts = draw(3 * echo(truth), 30)[..., :64]
    once, thrice = found(counts), found(3 * counts)
    assert np.mean(abs(thrice.depth - truth) < 3) > 0.95
    assert_allclose(np.median(thrice.signal / once.signal), 3, rtol=0.03)


def test_the_error_marks_the_pixels_between_two_surfaces():
    truth = np.where(np.hypot(ROWS - 20, COLUMNS - 25) < 14, 30, 70)
    result = found(draw(1.5 * echo(truth), 40)[..., :100], bin_width=0.5)
    wrong = abs(result.depth - truth / 2)
    assert np.mean(wrong < 2 * result.error) > 0.85
    assert np.mean(result.error[wrong > 2] > 1) > 0.9
    assert np.median(result.error) < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": BINS - 1}, "at most trials"),
        ({"trials": [900, 900, 900]}, r"trials has shape \(3,\)"),
        ({"efficiency": np.ones(7)}, "there are 400 bins"),
        ({"efficiency": -np.ones(BINS)}, "negative in none"),
    ],
)
def test_bad_trials_or_efficiency_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        found(np.ones((2, BINS)), **options)
