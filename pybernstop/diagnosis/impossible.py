"""Pixels that no PSF like the given one could make: hot ones, dead ones and blank borders."""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop.model.likelihoods import TINY, Likelihood
from pybernstop.model.psf import box_around
from pybernstop.model.smoothing import box_mean

_ERRORS = 3.0  # standard errors by which each of three pixels is given the benefit of the doubt
_RUNS = 15, 61  # lengths at which a line without counts is sought; it expects no more than 4
_NEVER_EMPTY = 15  # a pixel that expects so many counts has none once in three million times


def impossible_pixels(data: Likelihood, mean: Floats, variance: Floats, psf: Floats) -> Booleans:
    """Where a signal with this `mean` and `variance` bends more sharply than light could.

    If three neighbours of the PSF always have √(h₋·h₊) ≥ ρ·h₀, then by Cauchy–Schwarz so has every
    blurred scene. For a Gaussian ρ is exp(−1/2σ²). Here ρ is the cube of that and at most a half,
    so that a PSF that is merely too wide condemns no star.
    """
    from scipy import ndimage

    doubt, seen = _ERRORS * np.sqrt(variance), data.sensitivity > 0
    least, most, empty = mean - doubt, mean + doubt, seen & (data.counts == 0)
    lines, peaks, pits = np.zeros((3, *mean.shape), bool)
    for axis, length in enumerate(mean.shape):  # the prior is unsure how dark a dark line is
        for run in (run for run in _RUNS if run <= length):
            if (middles := ndimage.minimum_filter1d(empty, run, axis)).any():
                most[middles] = np.minimum(most[middles], 4 / (run * data.sensitivity[middles]))
                lines |= ndimage.maximum_filter1d(middles, run, axis)
    most, kernel, ratios = np.sqrt(most), np.pad(psf / psf.max(), 1), []
    for axis in range(mean.ndim):
        before, at, after = ((slice(None),) * axis + (s,) for s in np.s_[:-2, 1:-1, 2:])
        sides = np.sqrt(kernel[before] * kernel[after])
        ratios.append(float(sides.flat[kernel[at].argmax()]) ** 3)
        ratio = min(ratios[-1], 0.5)
        shortfall = ratio * least[at] - most[before] * most[after]
        if not np.any(shortfall > 0):
            continue
        # Where the PSF is cut off or has dark rings, it makes such bends itself.
        slack = np.max(ratio * kernel[at] - sides) * ndimage.maximum_filter(mean, psf.shape)[at]
        sharp = (shortfall > slack) & seen[at]
        peaks[at] |= sharp
        pits[before] |= sharp & (mean[before] <= mean[after])
        pits[after] |= sharp & (mean[after] <= mean[before])

    def expected(signal: Floats) -> Floats:
        """The least counts, as Poisson counts, that a pixel among such neighbours can expect."""
        signal = max(ratios) * signal
        return data.sensitivity * signal**2 / np.maximum(data.unit_variance(signal), TINY)

    dead = empty & (expected(box_mean(mean, 3)) > _NEVER_EMPTY)
    if not (peaks.any() or dead.any()):
        return np.asarray(dead)
    # Of a peak and the pit beside it, the one that is unlike its surroundings is at fault.
    usual = _median_around(mean, peaks | pits | dead)
    hot = peaks & (mean > 2 * usual)
    pits &= seen & ~ndimage.maximum_filter(hot, 3)
    dead = dead & (expected(usual) > _NEVER_EMPTY) | pits & empty
    dead = ndimage.binary_dilation(dead, iterations=max(box_around(psf, 2)), mask=lines)
    return np.asarray(hot | dead | pits & (2 * mean < usual))


def _median_around(values: Floats, places: Booleans) -> Floats:
    """At the `places`, the median of a box of side 5; elsewhere 0."""
    padded, medians = np.pad(values, 2, "reflect"), np.zeros(values.shape)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5,) * values.ndim)[places]
    medians[places] = np.median(windows.reshape(-1, 5**values.ndim), axis=1)
    return medians
