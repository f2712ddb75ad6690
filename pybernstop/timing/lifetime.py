"""Fluorescence lifetime: the prior chooses how to average, and the phasor and the gates follow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Booleans, Floats, as_finite, as_number
from pybernstop._printing import summarise
from pybernstop._threads import count_workers
from pybernstop.denoiser import denoise
from pybernstop.timing.decays import fit_decays, live_bins
from pybernstop.timing.delays import Gated, mean_delays, time_gates
from pybernstop.timing.histograms import for_each_image, weighted_sums


@dataclass(frozen=True, eq=False, repr=False)
class Lifetime:
    """What `lifetime` found. Each map has the shape of the histograms without their last axis.

    Attributes
    ----------
    intensity
        The mean number of photons in a pixel, background included.
    real, imag
        The phasor (G, S) of the first harmonic, not calibrated. NaN in an image with no photons.
    lifetime
        The intensity-weighted mean lifetime. NaN in an image that shows no decay.
    instrument
        For each image, the fitted phasor G + iS of a lifetime of zero. Divide by it to calibrate.
    """

    intensity: Floats
    real: Floats
    imag: Floats
    lifetime: Floats
    instrument: NDArray[np.complex128]

    def __repr__(self) -> str:
        return summarise("Lifetime", vars(self))


def lifetime(
    histograms: ArrayLike,
    *,
    period: float,
    bin_width: float | None = None,
    response: ArrayLike | None = None,
    workers: int | None = None,
) -> Lifetime:
    """Intensity, phasor and mean fluorescence lifetime, from a few photons a pixel.

    The phasor is G + iS = Σ hₖ·exp(2πik/K) / Σ hₖ over the K bins of a period, as in phasorpy, with
    the sums taken over neighbours that the learned prior finds alike. The lifetime is the mean
    delay after the rise, free of wrap-around and of background that is even in time.

    Parameters
    ----------
    histograms
        Photon counts, (..., rows, columns, bins), a line of histograms, or one. Each image of a
        stack is analysed on its own. NaN or a mask marks a missing pixel.
    period
        The time between laser pulses. The lifetime has its unit.
    bin_width
        In the same unit; needed only if the bins do not cover exactly one period.
    response
        The measured instrument response, in the same bins. By default a Gaussian is fitted.
    workers
        Threads; by default one for each core.

    Examples
    --------
    >>> decay = np.exp(-np.arange(64) * (12.5 / 64) / 2.0)
    >>> histograms = np.random.default_rng(0).poisson(decay, (32, 32, 64))  # 11 photons a pixel
    >>> print(lifetime(histograms, period=12.5).lifetime.mean().round(1))
    2.0
    """
    period, threads = as_number("period", period, positive=True), count_workers(workers)
    step = None if bin_width is None else as_number("bin_width", bin_width, positive=True)

    def analyse(counts: NDArray[Any], seen: Booleans) -> tuple[Any, ...]:
        size = counts.shape[-1]
        width = step or period / size
        if not 3.5 < period / width <= 100 * size:
            raise ValueError(f"period {period:g} does not suit {size} bins of {width:g} each")
        *maps, delays, zero = _analyse(counts, seen, period / width, response, threads)
        return *maps, delays * width, zero

    return Lifetime(*for_each_image(histograms, analyse))


def _analyse(
    counts: NDArray[Any], seen: Booleans, period: float, response: ArrayLike | None, workers: int
) -> tuple[Any, ...]:
    """The fields of a `Lifetime` for one image, with times in bins."""
    summed, bins = counts.sum((0, 1), float), round(period)
    instrument, unknown = _as_response(response, bins), np.full(seen.shape, np.nan)
    if not summed.any():
        return np.zeros(seen.shape), unknown, unknown, unknown, complex(np.nan)
    times, live = np.arange(len(summed)), live_bins(summed)
    phases, angles = np.rint(times % period).astype(int) % bins, 2 * np.pi * times / period
    decays = fit_decays(summed[live], phases[live], instrument)
    gates = np.ones((1, bins)) if decays is None else time_gates(decays)
    weights = np.vstack([np.cos(angles), np.sin(angles), np.ones(len(times)), gates[:, phases]])
    sums = weighted_sums(counts, weights)
    photons = sums[2].copy()
    intensity = denoise(photons, seen * 1.0, workers=workers).mean
    dimness = 1 / np.maximum(intensity, 1e-9)
    sums[2] *= dimness

    # A photon's rank among all arrivals tells lifetimes apart on any time scale. It has the mean
    # 1/2 and the variance 1/12, as the share of successes in three fair trials has.
    gated = gates[:, phases] @ summed / summed.sum()
    ranks = np.einsum("g,gyx->yx", np.float32(3 * (np.cumsum(gated) - gated / 2)), sums[3:])
    _, variance, shares = denoise(ranks, 3 * photons, -1.0, sums=sums, workers=workers)
    assert shares is not None
    shares = np.divide(shares, shares[3:].sum(0), dtype=np.float32)
    delays, zero = unknown, complex(np.nan)
    if decays is not None:
        size = 1 / 12 / float(np.average(variance, weights=photons))
        own, averaged = Gated(dimness, sums[3:]), Gated(shares[2], shares[3:])
        delays = mean_delays(decays, gates * np.bincount(phases, live, bins), own, averaged, size)
        zero = decays.curves([0])[0] @ np.exp(2j * np.pi * np.arange(bins) / bins)
    return intensity, *shares[:2].astype(float), delays, zero


def _as_response(response: ArrayLike | None, bins: int) -> Floats:
    """One period of the response without its floor, with a sum of 1 and its peak at index 0."""
    shape = np.ones(1) if response is None else as_finite("response", response).squeeze()
    if shape.ndim != 1 or shape.min() < 0:
        raise ValueError("response must be one histogram, with no negative value")
    folded = np.bincount((np.arange(len(shape)) - shape.argmax()) % bins, shape, bins)
    peak = folded - np.median(folded)
    if peak.sum() <= 0:
        raise ValueError("response has no peak")
    return np.asarray(peak / peak.sum())
