import numpy as np
import pytest
from memory import traced
from numpy.testing import assert_allclose, assert_array_equal
from phasorpy.phasor import phasor_from_signal
from scipy.ndimage import convolve, gaussian_filter
from scipy.stats import exponnorm

import pybernstop as bs

PERIOD, BINS = 12.5, 256
LIFETIMES = [0.3, 0.7, 1.5, 3.0, 5.0]


def decay(tau, rise=1.03, width=0.1, bins=BINS):
    """The share of photons in each bin, summed pulse by pulse in closed form."""
    edges = np.linspace(0, PERIOD, bins + 1) + PERIOD * np.arange(-1, 30)[:, None]
    return np.diff(exponnorm.cdf(edges, tau / width, rise, width)).sum(0)


def stripes(**instrument):
    return np.repeat([decay(tau, **instrument) for tau in LIFETIMES], 24, 0) * np.ones((48, 1, 1))


def by_stripe(lifetime):
    return lifetime.reshape(48, 5, 24)[..., 4:-4].mean((0, 2))


def draw(mean, shape=None):
    return np.random.default_rng(0).poisson(mean, shape)


def found(histograms, **options):
    return bs.lifetime(histograms, period=PERIOD, **options)


@pytest.mark.parametrize(
    "instrument",
    [
        {},
        {"width": 0.03},
        {"rise": 0, "width": 1e-4},
        {"rise": 12.1, "width": 0.2},
        {"bins": 64},
        {"bins": 1000},
    ],
    ids=str,
)
def test_lifetimes_are_right_with_wrap_around_and_background(instrument):
    mean = stripes(**instrument)
    result = found(draw(200 * mean + 50 / mean.shape[-1]))
    assert_allclose(by_stripe(result.lifetime), LIFETIMES, rtol=0.03)
    assert_allclose(result.intensity.mean(), 250, rtol=0.01)


@pytest.mark.parametrize("kind", ["dark counts", "afterpulses", "uneven"])
def test_the_background_may_vary(kind):
    rows = np.arange(48)[:, None, None]
    brightness = np.where(rows % 24 < 12, 150, 600)
    background = {"dark counts": 100, "afterpulses": brightness / 4, "uneven": 6 * rows}[kind]
    result = found(draw(brightness * stripes() + background / BINS))
    assert_allclose(by_stripe(result.lifetime), LIFETIMES, rtol=0.03)


@pytest.mark.parametrize(("short", "long", "share"), [(0.5, 3, 0.5), (0.4, 2.5, 0.8), (1, 4, 0.5)])
def test_a_mixture_gives_its_intensity_weighted_mean(short, long, share):
    mean = share * decay(short) + (1 - share) * decay(long) + 0.2 / BINS
    result = found(draw(5000 * mean, (32, 32, BINS)))
    assert_allclose(result.lifetime.mean(), share * short + (1 - share) * long, rtol=0.03)


def test_dead_bins_and_a_short_window_are_not_taken_for_a_decay():
    counts = draw(200 * stripes() + 50 / BINS)
    counts[..., :10] = counts[..., 220:] = 0
    padded, short = found(counts), found(counts[..., :220], bin_width=PERIOD / BINS)
    assert_allclose(by_stripe(padded.lifetime), LIFETIMES, rtol=0.03)
    assert_allclose(short.lifetime, padded.lifetime, rtol=1e-3)
    assert_allclose(short.real, padded.real, atol=1e-4)


def test_a_window_of_two_periods_is_folded():
    result = found(draw(200 * np.tile(stripes(), 2)), bin_width=PERIOD / BINS)
    assert_allclose(by_stripe(result.lifetime), LIFETIMES, rtol=0.03)


def test_a_measured_response_takes_out_its_tail():
    response = 0.7 * decay(0.05) + 0.3 * decay(0.6)
    mean = np.fft.irfft(np.fft.rfft(response) * np.fft.rfft(decay(1, rise=0, width=1e-4)))
    counts = draw(100 * mean, (32, 32, BINS))
    assert found(counts).lifetime.mean() > 1.1
    measured = draw(1e6 * response + 30)
    assert_allclose(found(counts, response=measured).lifetime.mean(), 1, rtol=0.03)


def test_the_phasor_is_that_of_phasorpy():
    histogram = draw(300 * decay(2))
    mean, real, imag = phasor_from_signal(histogram)
    for counts in histogram, np.broadcast_to(histogram, (9, 11, BINS)):
        result = found(counts)
        assert_allclose(result.real, real, atol=1e-4)
        assert_allclose(result.imag, imag, atol=1e-4)
        assert_allclose(result.intensity, mean * BINS, rtol=1e-3)


def test_the_instrument_calibrates_the_phasor():
    result = found(draw(500 * decay(2), (16, 16, BINS)))
    calibrated = (result.real + 1j * result.imag) / result.instrument
    assert_allclose(calibrated, 1 / (1 - 2j * np.pi * 2 / PERIOD), atol=0.01)


def test_the_phasor_beats_the_best_blur_at_five_photons():
    rows, columns = np.ogrid[:96, :96]
    inside = (np.hypot(rows - 40, columns - 50) < 25) ^ (rows + columns > 120)
    mean = np.where(inside[..., None], decay(1), decay(3))
    counts, circle = draw(5 * mean), np.exp(2j * np.pi * np.arange(BINS) / BINS)
    result, sums, photons = found(counts), counts @ circle, counts.sum(-1, float)
    blurs = [gaussian_filter(sums, s) / gaussian_filter(photons, s) for s in np.arange(1, 5, 0.2)]
    *theirs, ours = (
        np.mean(abs(z - mean @ circle) ** 2) for z in [*blurs, result.real + 1j * result.imag]
    )
    assert 10 * np.log10(min(theirs) / ours) > 1.5


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 1), (17, 19), (2, 1, 5, 3)])
def test_maps_have_the_shape_of_the_pixels(shape):
    result = found(draw(1e5 * decay(2), (*shape, BINS)))
    assert result.intensity.shape == result.real.shape == result.lifetime.shape == shape
    assert result.instrument.shape == shape[:-2]
    assert_allclose(result.lifetime, 2, rtol=0.03)


def test_empty_or_flat_images_have_no_lifetime_and_change_no_other():
    stack = draw(np.array([20 * decay(2), np.zeros(BINS), np.ones(BINS)]), (12, 10, 3, BINS))
    stack = np.moveaxis(stack, 2, 0)
    result = found(stack, workers=2)
    assert_array_equal(result.lifetime[0], found(stack[0], workers=1).lifetime)
    assert np.isnan(result.lifetime[1:]).all()
    assert np.isnan(result.real[1]).all()
    assert not result.intensity[1].any()
    assert_allclose(result.real[2], 0, atol=0.02)
    assert len(repr(result).splitlines()) < 8


@pytest.mark.parametrize("photons", [1, 2, 5, 30])
def test_a_handful_of_photons_gives_a_phasor(photons):
    counts = np.zeros((32, 32, BINS), np.uint8)
    counts[3, 4] = np.random.default_rng(0).multinomial(photons, decay(2) / decay(2).sum())
    result = found(counts)
    assert (np.hypot(result.real, result.imag) <= 1.001).all()


def test_every_type_and_layout_gives_one_answer():
    counts = draw(2000 * decay(2), (9, 8, BINS))
    expected = found(counts).lifetime
    for same in *(counts.astype(t) for t in ("u1", ">u2", "f4")), counts.copy("F"), counts.tolist():
        assert_allclose(found(same).lifetime, expected, rtol=1e-4)


def test_missing_pixels_are_filled_from_their_neighbours():
    counts = draw(50 * decay(2), (24, 24, BINS)).astype(float)
    counts[5:8, 5:8, :100] = np.nan
    for holed in counts, np.ma.masked_invalid(counts):
        result = found(holed)
        assert_allclose([result.intensity[6, 6], result.lifetime[6, 6]], [50, 2], rtol=0.05)


@pytest.mark.parametrize(
    ("histograms", "options", "message"),
    [
        (np.ones((5, 3)), {}, "4 or more bins"),
        ([1, 2, -1, 4], {}, r"histograms\[2\] is -1"),
        ([1, 2, np.inf, 4], {}, "finite"),
        ([[1, 2, 0.5, 4]], {}, r"whole numbers of photons, but histograms\[0, 2\]"),
        (np.ones(8), {"period": 0}, "period must be positive"),
        (np.ones(8), {"bin_width": 1e-9}, "does not suit 8 bins"),
        (np.ones(8), {"response": np.ones(8)}, "no peak"),
        (np.ones(8), {"response": np.ones((2, 8))}, "one histogram"),
        (np.ones(8), {"response": np.arange(32)}, "32 bins, but a period has 8"),
        (np.ones(8), {"reference": 4}, "give its histogram as response"),
        (np.ones(8), {"trials": 7}, "at most trials"),
    ],
)
def test_bad_input_is_refused(histograms, options, message):
    with pytest.raises(ValueError, match=message):
        bs.lifetime(histograms, **{"period": PERIOD, **options})


TOO_MUCH = pytest.mark.xfail(strict=True, reason="the prior's buffers alone take 420 bytes a pixel")


@pytest.mark.parametrize("dtype", [np.uint16, pytest.param(np.uint8, marks=TOO_MUCH)])
def test_memory_stays_within_three_times_the_histograms(dtype):
    counts = np.tile(draw(5 * decay(2), (64, 64, BINS)).astype(dtype), (4, 4, 1))
    found(counts[:8, :8])  # loads the weights
    with traced() as memory:
        found(counts, workers=1)
    assert counts.nbytes + memory.peak < 3 * counts.nbytes


TILES = 1 + np.arange(48)[:, None] // 12 * 4 + np.arange(48) // 12
COARSE = {"bins": 64}


def covered(found_regions, truth):
    low, high = found_regions.interval(0.95)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("mixture", [{0.5: 1}, {3: 1}, {0.5: 0.5, 3: 0.5}, {1: 0.7, 3.5: 0.3}])
def test_errors_cover_the_truth_and_are_of_the_size_of_the_scatter(mixture):
    truth = sum(tau * share for tau, share in mixture.items())
    mean = sum(share * decay(tau, **COARSE) for tau, share in mixture.items()) + 0.05 / 64
    result = found(draw(10 * mean, (3, 48, 48, 64)), labels=TILES)
    assert result.regions.mean.shape == (3, 16)
    assert covered(result.regions, truth) >= 0.9
    assert np.mean(abs(result.lifetime - truth) < 2 * result.error) >= 0.85
    assert np.median(result.regions.error) < 4 * result.regions.mean.std()


def test_the_error_of_a_dim_region_is_close_to_its_shot_noise():
    labels = 1 + np.arange(24 * 24).reshape(24, 24) // 4
    counts = draw(30 * decay(3, **COARSE), (4, 24, 24, 64))
    regions = found(counts, labels=labels).regions
    assert 0.85 < np.median(regions.error) / regions.mean.std() < 1.15


def test_a_region_has_the_lifetime_of_its_own_photons_only():
    labels = np.zeros((24, 24), int)
    labels[:12], labels[18:20, 10:12] = 1, 3
    mean = np.where(labels[..., None] == 3, decay(3, **COARSE), decay(1, **COARSE))
    regions = found(draw(200 * mean), labels=labels).regions
    assert_allclose(regions.mean, [1, np.nan, 3], rtol=0.15)
    assert_array_equal(regions.pixels, [288, 0, 4])


def test_repeats_scatter_as_their_photons_allow():
    mixture = {0.15: 0.15, 0.6: 0.25, 1.6: 0.4, 3.5: 0.2}
    mean = sum(share * decay(tau, bins=128) for tau, share in mixture.items())
    delays = (np.arange(128) - 6) % 128 * PERIOD / 128
    shot_noise = np.sqrt(np.cov(delays, aweights=mean, ddof=0) / (100 * 24 * 24))
    result = found(draw(100 * mean, (8, 24, 24, 128)), labels=np.ones((24, 24), int))
    assert np.ptp(result.instrument) == 0
    assert result.lifetime.mean((1, 2)).std() < 3 * shot_noise


def test_subsets_of_a_real_image_agree(measured_data):
    scan = bs.read(measured_data / "lifetime/receptacle.sdt", "histograms")
    left, rng = scan.values[140:204, 130:226].astype(int), np.random.default_rng(0)
    summed, means = left.sum((0, 1)), []
    for remaining in range(6, 0, -1):
        subset = rng.binomial(left, 1 / remaining)
        left -= subset
        result = bs.lifetime(subset, period=scan.period, labels=np.ones(left.shape[:2], int))
        means.append(result.regions.mean[0])
    delays = (np.arange(256) - 22) % 256 * scan.period / 256
    assert np.std(means) < 4 * np.sqrt(6 * np.cov(delays, fweights=summed) / summed.sum())


def test_channels_have_their_own_instruments_even_without_a_name():
    mean = np.array([decay(1, rise, **COARSE) for rise in (1.0, 1.4)])
    result = found(draw(100 * mean[:, None, None, None], (2, 2, 12, 12, 64)))
    assert_allclose(result.lifetime.mean((1, 2, 3)), 1, rtol=0.03)
    assert_array_equal(result.instrument[:, 0], result.instrument[:, 1])


@pytest.mark.parametrize("kind", ["scaled", "binned"])
def test_histograms_that_are_no_longer_single_photons(kind):
    counts = draw(5 * (decay(3, **COARSE) + 0.03 / 64), (40, 40, 64))
    changed = 4 * counts if kind == "scaled" else convolve(counts, np.ones((3, 3, 1), int))
    result = found(changed, labels=TILES[:40, :40])
    assert np.mean(abs(result.lifetime - 3) > 1) < 0.02
    assert_allclose(result.intensity.mean(), changed.sum(-1).mean(), rtol=0.02)
    expected = found(counts, labels=TILES[:40, :40]).regions.error
    assert_allclose(result.regions.error.mean(), expected.mean(), rtol=0.3)


@pytest.mark.parametrize(
    "fault", ["speck", "first bin", "before the rise", "later bin", "weak ends"]
)
def test_a_local_fault_does_not_move_every_lifetime(fault):
    mean = np.tile(30 * (decay(3, 1.5, **COARSE) + 0.03 / 64), (40, 40, 1))
    if fault == "speck":
        mean[2:5, 2:5] += 0.3 * mean.sum() / 9 * decay(0.02, **COARSE)
    elif fault == "weak ends":
        mean[..., [0, 1, 61, 62, 63]] *= 0.05
    else:
        mean[..., {"first bin": 0, "before the rise": 5, "later bin": 40}[fault]] += 2
    assert_allclose(np.median(found(draw(mean)).lifetime[16:, 16:]), 3, rtol=0.05)


def test_a_few_bright_beads_in_the_dark():
    mean = np.full((48, 48, 64), 3 / 64)
    mean[::12, ::12] += 2000 * decay(2, **COARSE)
    assert_allclose(found(draw(mean)).lifetime[::12, ::12].mean(), 2, rtol=0.05)


@pytest.mark.parametrize("tau", [0.3, 3])
def test_reversed_time_is_refused(tau):
    with pytest.raises(ValueError, match="reversed"):
        found(draw(30 * decay(tau, **COARSE)[::-1], (16, 16, 64)))


@pytest.mark.parametrize("kind", ["short, with a floor", "dye"])
def test_the_response_may_be_cut_short_or_recorded_on_a_dye(kind):
    def recorded(tau):
        response = 0.7 * decay(0.05) + 0.3 * decay(0.3)
        return np.fft.irfft(np.fft.rfft(response) * np.fft.rfft(decay(tau, rise=0, width=1e-4)))

    if kind == "dye":
        options = {"response": draw(1e6 * recorded(4) + 50), "reference": 4}
    else:
        options = {"response": draw(1e5 * recorded(1e-3) + 150)[:96]}
    result = found(draw(300 * recorded(1), (16, 16, BINS)), **options)
    assert_allclose(result.lifetime.mean(), 1, rtol=0.04)


def test_trials_remove_pile_up_and_efficiency_uneven_bins():
    widths = 1 + 0.5 * np.sin(np.arange(64) / 4)
    rate = 0.8 * decay(2, **COARSE) * widths / widths.mean()
    first = -np.diff(np.exp(-np.cumsum(rate)), prepend=1, append=0)
    counts = np.random.default_rng(0).multinomial(300, first, (20, 20))[..., :-1]
    assert found(counts, efficiency=widths).lifetime.mean() < 1.8
    result = found(counts, trials=300, efficiency=widths)
    assert_allclose([result.lifetime.mean(), result.intensity.mean()], [2, 240], rtol=0.03)
