"""The mean of each region of one signal, from the sum of its counts or from a fitted prior."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.inputs.noise import COUNTS
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import LEAST_FANO_FACTOR, TINY, Binomial, NegativeBinomial
from pybernstop.regions.adaptive import fit_rates
from pybernstop.regions.result import Regions

# A region is simply summed if every dwell is within this fraction of the region's mean dwell.
# The sum's relative bias is then at most as large.
_EVEN = 0.01
_CLEAR_DIFFERENCE = 2.5  # standard deviations


def estimate_means(
    pixels: Pixels, labels: Integers, count: int, found: Diagnosis | None, workers: int
) -> Regions:
    """The means of the regions 1 to `count`. `found` is None for binomial counts.

    Each mean is described by an equivalent count, from which its interval follows. That count is
    `events`, each of which adds `step` to the mean, with the variance events + curvature·events².
    """
    binomial = found is None
    noise, dispersion = (COUNTS, math.inf) if found is None else (found.noise, found.dispersion)
    used = (labels > 0) & (pixels.exposure > 0)
    region, dwell = labels[used] - 1, pixels.exposure[used]
    total = partial(np.bincount, region, minlength=count)
    sizes = total()
    mean, events, step, curvature = _sum_counts(pixels, used, region, sizes, binomial, dispersion)

    fitted = np.zeros(count, bool)
    poisson = noise == COUNTS and dispersion == math.inf
    if np.any(dwell != dwell[:1]) and (binomial or (poisson and _depends_on_counts(pixels))):
        uneven = np.abs(dwell / total(dwell)[region] * sizes[region] - 1) > _EVEN
        fitted = (total(uneven) > 0) & (events > 0)
    if fitted.any():
        kind = Binomial if binomial else NegativeBinomial
        data = kind(1.0 * pixels.counts, 1.0 * pixels.exposure, pixels.background)
        rate, variance = fit_rates(data, labels * (used & fitted[labels - 1]), workers)
        offset, excess = (
            total(np.broadcast_to(x, used.shape)[used])[fitted] / sizes[fitted]
            for x in (data.offset, data.curvature)
        )
        rate = np.minimum(rate, data.upper + offset)
        equivalent = np.maximum(1 + excess * rate, LEAST_FANO_FACTOR) * rate**2 / variance
        mean[fitted], events[fitted] = rate - offset, equivalent
        step[fitted], curvature[fitted] = rate / equivalent, excess * rate / equivalent

    variance = events * (1 + curvature * events)
    error = step * np.sqrt(np.where(variance > 1e-9, variance, 1))  # zero counts get the error of 1
    return Regions(mean, error, sizes, noise, dispersion, np.stack([events, step, curvature], -1))


def _sum_counts(
    pixels: Pixels,
    used: Booleans,
    region: Integers,
    sizes: Integers,
    binomial: bool,
    dispersion: float,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each region's mean from a weighted sum, and the events, step and curvature of its count.

    `region` has an entry for each `used` pixel, and `sizes` counts them in each region.
    """
    values, exposure, baseline, gain, offset, read = (
        getattr(pixels, name)[used].astype(float)
        for name in ("counts", "exposure", "background", "gain", "offset", "read")
    )
    sensitivity = exposure
    if binomial:
        sensitivity, baseline = exposure * (1 - baseline), exposure * baseline

    def total(terms: Floats) -> Floats:
        return np.bincount(region, terms, sizes.size).astype(float)

    weight = 1 / total(sensitivity)[region]
    if not binomial and np.any(exposure != exposure[:1]):
        # The plain sum is the most precise, but favours pixels with more exposure. The mean of the
        # pixels' own rates replaces it where the two differ clearly.
        equal = 1 / (exposure * sizes[region])
        light = total(weight * (values - baseline))[region] * exposure + baseline - offset
        spread = total((equal - weight) ** 2 * (gain * light + read**2 + light**2 / dispersion))
        differs = total((equal - weight) * (values - baseline)) ** 2 > _CLEAR_DIFFERENCE**2 * spread
        weight = np.where(differs[region], equal, weight)

    light = values - offset
    variances = gain * light + read**2
    step = np.where(sizes > 0, total(weight**2 * gain * sensitivity), np.nan)
    events = np.maximum(total(weight**2 * variances), 0) / step**2
    if binomial:
        curvature = -1 / np.maximum(total(exposure), 1)
    else:  # the term μ²/r is at least that of an even region
        squares = total(weight**2 * (light**2 - variances)) / np.maximum(step**2 * events**2, 1e-30)
        curvature = np.maximum(
            squares / (dispersion + 1), total((weight * exposure) ** 2) / dispersion
        )
    mean = np.where(sizes > 0, total(weight * (values - baseline)), np.nan)
    return mean, events, step, curvature


def _depends_on_counts(pixels: Pixels) -> bool:
    """Whether the exposure seems to have been planned from the counts, as by a `Scan`.

    Of two adjacent pixels, the brighter then tends to have the longer exposure, or the shorter.
    That is not so for a flat field or a beam's profile. The covariance of exposure and rate within
    such pairs must exceed five standard errors, plus 0.1% of the signal.
    """
    signal, exposure = (
        np.ravel(x)[: x.size // 2 * 2].reshape(-1, 2).T
        for x in (pixels.counts - pixels.background, pixels.exposure)
    )
    share = exposure[0] / np.maximum(exposure[0] + exposure[1], TINY)
    terms = (2 * share - 1) * (signal[0] - share * (signal[0] + signal[1])) * (share % 1 > 0)
    return bool(abs(terms.sum()) > 5 * np.linalg.norm(terms) + 1e-3 * abs(signal.sum()))
