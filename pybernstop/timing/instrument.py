"""The instrument's time zero and response, and their fit to a summed histogram.

Times are in bins, and bin k covers [k, k + 1).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Booleans, Floats, Integers

LEAST_SIGNIFICANCE = 4.5  # the signal-to-noise ratio below which a histogram shows no decay
_SAMPLES = 2048  # in a period, at least, so that the curves resolve a rise within one bin
_MODEL_ERROR = 0.025  # how closely the fit can be expected to follow a real histogram
_OUTLIER = 16  # the squared residual, in standard errors, beyond which a bin does not fit
_REWEIGHTINGS = 4


@dataclass(frozen=True, eq=False)
class Instrument:
    """A `response`, blurred by a Gaussian of σ = `width` and delayed by `zero`.

    Attributes
    ----------
    response
        One period long, with a sum of 1 and its peak at index 0.
    phases, live
        For each recorded bin, the bin of the period that it falls in, and whether to use it.
    zero, zero_error
        Time zero, and its standard error.
    misfit
        The model's squared relative error, from the bins that differ from it by over four standard
        errors. It has a low upper limit, so repeated recordings usually give the same value.
    """

    response: Floats
    phases: Integers
    live: Booleans
    zero: float = 0.5
    width: float = 0.0
    zero_error: float = 0.0
    misfit: float = 0.0

    def compute_decays(self, lifetimes: ArrayLike, delay: float = 0.0) -> Floats:
        """The fraction of the photons in each bin of the period, for each lifetime."""
        bins = len(self.response)
        oversampling = -(-_SAMPLES // bins)
        harmonics = np.arange(bins * oversampling // 2 + 1)
        w = 2 * np.pi * harmonics / bins
        pulse = np.fft.fft(self.response)[harmonics % bins] * np.sinc(harmonics / bins)
        pulse *= np.exp(-1j * w * (self.zero + delay - 0.5) - (w * self.width) ** 2 / 2)
        decays = np.fft.irfft(
            pulse / (1 + 1j * np.multiply.outer(lifetimes, w)), bins * oversampling
        )
        return np.maximum(oversampling * decays[..., ::oversampling], 0)

    @property
    def sigma(self) -> float:
        """The σ of a Gaussian that is as high as the whole response."""
        return float(min(0.4 / self.compute_decays(0).max(), len(self.response) / 12))

    @property
    def phasor(self) -> complex:
        """The phasor of a lifetime of zero, with bin k taken to be at the time k."""
        w = 2 * np.pi / len(self.response)
        blur = np.exp(1j * w * (self.zero - 0.5) - (w * self.width) ** 2 / 2)
        return complex(np.fft.fft(self.response)[-1] * np.sinc(1 / len(self.response)) * blur)

    @property
    def delays(self) -> Floats:
        """The time from the nearest time zero to the middle of each recorded bin."""
        bins = len(self.response)
        return np.asarray((self.phases + 0.5 - self.zero + bins / 2) % bins - bins / 2)


def find_recorded_bins(summed: Floats) -> Booleans:
    """Every bin, less the empty ones at the ends if the photons stop there abruptly.

    They stop abruptly if the last eighth of their span holds over 30, which a decay that has simply
    died away does not.
    """
    recorded, filled = np.ones(len(summed), bool), np.flatnonzero(summed)
    if len(filled) > 8 and summed[filled[-1] - np.ptp(filled) // 8 :].sum() > 30:
        recorded[: filled[0]] = recorded[filled[-1] + 1 :] = False
    return recorded


def find_rise(summed: Floats, guess: Instrument) -> tuple[float, float]:
    """The time zero at which a typical decay best matches, and its signal-to-noise ratio."""
    bins = len(guess.response)
    live = guess.live & find_recorded_bins(summed)
    typical = replace(guess, zero=0.0, width=bins / 200).compute_decays(bins / 10)
    level = summed[live].mean()
    excess = np.bincount(guess.phases, live * (summed - level), bins)
    match = np.fft.irfft(np.fft.rfft(excess) * np.fft.rfft(typical).conj(), bins)
    return float(match.argmax()), match.max() / (np.sqrt(level * live.sum()) * typical.std() + 1e-9)


def fit_instrument(summed: Floats, guess: Instrument) -> Instrument | None:
    """Fit time zero and the width, and leave out faulty bins. None if there is no decay."""
    significance = find_rise(summed, guess)[1]
    backwards = find_rise(summed[::-1], replace(guess, live=guess.live[::-1]))[1]
    if len(summed) >= 16 and backwards > 1.05 * significance + 5:
        raise ValueError(
            "the histograms rise slowly and fall quickly, so time seems to be reversed: "
            "flip their axis of time"
        )
    if significance < LEAST_SIGNIFICANCE:
        return None
    # A component much shorter than the peak is wide could not be told from an earlier time zero.
    bins = len(guess.response)
    peak_width = np.sum(summed > (summed.max() + summed.mean()) / 2)
    shortest = np.clip(peak_width / 3, 0.3, max(bins / 128, 1.5))
    return fit_decays(summed, guess, np.geomspace(shortest, bins, 20))[0]


def fit_decays(summed: Floats, guess: Instrument, lifetimes: Floats) -> tuple[Instrument, Floats]:
    """The instrument, and the photons of each of the `lifetimes`, above a constant background.

    The photons are found by non-negative least squares for each trial of time zero and width, so
    the fit has only those two free parameters. Cauchy's weights keep faulty bins out of it.
    """
    from scipy.ndimage import median_filter, uniform_filter1d
    from scipy.optimize import least_squares, nnls

    def fit_photons(x: Floats) -> tuple[Floats, Floats]:
        """The model histogram and each lifetime's photons, for x = (time zero, width)."""
        decays = replace(guess, zero=x[0], width=x[1]).compute_decays(lifetimes)
        columns = np.c_[decays.T[guess.phases], np.full(len(summed), 1 / bins)]
        photons = nnls(columns * weights[:, None], summed * weights, maxiter=1000)[0]
        return columns @ photons, photons[:-1]

    def weigh_residuals(x: Floats) -> Floats:
        return np.asarray(weights * (fit_photons(x)[0] - summed))

    bins = len(guess.response)
    live = guess.live & find_recorded_bins(summed)
    # Before the first fit, the smoothed histogram takes the place of the model.
    mean, median = uniform_filter1d(summed, 3, mode="wrap"), median_filter(summed, 5, mode="wrap")
    misfit = (summed - median) ** 2 / (mean + 1 + (0.2 * median) ** 2)
    x = np.array([find_rise(summed, guess)[0], bins / 100 + 0.2])
    bounds = [x[0] - bins / 4, 0.02], [x[0] + bins / 4, bins / 4]
    for _ in range(_REWEIGHTINGS):
        weights = live / np.sqrt((mean + 1 + (_MODEL_ERROR * mean) ** 2) * (1 + misfit / _OUTLIER))
        fit = least_squares(weigh_residuals, x, bounds=bounds, ftol=1e-4, xtol=1e-5)
        x = fit.x
        mean, photons = fit_photons(x)
        misfit = (summed - mean) ** 2 / (mean + 1 + (_MODEL_ERROR * mean) ** 2)
    slopes = np.asarray(fit.jac)
    zero_variance = np.linalg.inv(slopes.T @ slopes + np.eye(2) / max(x[1], 0.3) ** 2)[0, 0]
    found = replace(guess, zero=x[0], width=x[1], zero_error=np.sqrt(zero_variance))
    live &= ~_find_faulty_bins(summed, mean, median, found)
    excess = np.sum(np.maximum((summed - mean) ** 2 / (mean + 1) - _OUTLIER, 0), where=live)
    relative_misfit = min(15 * excess / summed.sum(), _MODEL_ERROR**2)  # the factor is empirical
    return replace(found, live=live, misfit=relative_misfit), photons


def _find_faulty_bins(summed: Floats, mean: Floats, median: Floats, found: Instrument) -> Booleans:
    """The narrow spikes and the nearly dead bins, given the fitted `mean` and a running `median`.

    Near time zero, a misfit is more likely to come from the shape of the response. There, only a
    spike that comes before the rise is taken for a fault.
    """
    margin = 0.3 * mean + 5 * np.sqrt(mean + 1)
    spike = summed > np.maximum(mean, median) + margin
    dead = summed < mean - margin
    early = spike & (found.delays < 0) & (summed > np.roll(summed, -1))
    return np.asarray(early | ((spike | dead) & (abs(found.delays) > 4 * found.sigma)))
