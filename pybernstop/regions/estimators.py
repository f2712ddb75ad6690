"""Estimating the mean of each region of one signal."""

from __future__ import annotations

import itertools
import math

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY
from pybernstop.regions.result import Regions


def estimate_means(
    pixels: Pixels,
    labels: Integers,
    count: int,
    *,
    dispersion: float = math.inf,
    efficiency: Floats | None = None,
) -> Regions:
    """The means of `count` regions. With an `efficiency`, the counts are binomial."""
    binomial = efficiency is not None
    used = (labels > 0) & (pixels.exposure > 0)
    region = labels[used] - 1
    values, exposure, baseline, gain, offset, read = (
        getattr(pixels, name)[used].astype(float)
        for name in ("counts", "exposure", "background", "gain", "offset", "read")
    )
    sensitivity = exposure
    if efficiency is not None:
        sensitivity, baseline = exposure * (1 - baseline) * efficiency[used], exposure * baseline

    def total(terms: Floats) -> Floats:
        return np.bincount(region, terms, count).astype(float)

    def shares(weights: float | Floats) -> Floats:
        """What each pixel's value is multiplied by, in its region's mean."""
        return weights / total(weights * sensitivity)[region]

    share = shares(1.0)
    if np.any(exposure != exposure[:1]):
        # Trials depend on a pixel's own counts, so weights must come from its neighbours' alone.
        even = shares(
            1 / (_trials_around(pixels.exposure, labels * used)[used] if binomial else exposure)
        )
        light = total(share * (values - baseline))[region] * sensitivity + baseline - offset
        spread = total((even - share) ** 2 * (gain * light + read**2 + light**2 / dispersion))
        differs = total((even - share) * (values - baseline)) ** 2 > 2.5**2 * spread
        share = np.where(differs[region], even, share)

    number, light = np.bincount(region, minlength=count), values - offset
    variances = gain * light + read**2
    step = np.where(number > 0, total(share**2 * gain * sensitivity), np.nan)
    events = np.maximum(total(share**2 * variances), 0) / step**2
    if binomial:
        chance = total(share * values) / np.maximum(total(share * exposure), TINY)
        curvature = -np.where(
            events > 0, chance / np.maximum(events, TINY), 1 / np.maximum(total(exposure), 1)
        )
    else:  # the term μ²/r is least where the region is even
        uneven = total(share**2 * (light**2 - variances)) / np.maximum(step**2 * events**2, 1e-30)
        curvature = np.maximum(
            uneven / (dispersion + 1), total((share * sensitivity) ** 2) / dispersion
        )
    variance = events * (1 + curvature * events)
    error = step * np.sqrt(np.where(variance > 1e-9, variance, 1))  # no counts are not no error
    mean = total(share * (values - baseline)) + 0 * step
    return Regions(mean, error, number, _equivalent_count=np.stack([events, step, curvature], -1))


def _trials_around(trials: Integers, labels: Integers) -> Floats:
    """The mean trials of each pixel's neighbours in its region, or else of the whole region."""
    sums, number = np.zeros(labels.shape), np.zeros(labels.shape)
    wide, names = np.pad(trials, 1), np.pad(labels, 1)
    for corner in itertools.product(range(3), repeat=labels.ndim):
        if set(corner) != {1}:
            window = tuple(slice(a, a + n) for a, n in zip(corner, labels.shape, strict=True))
            alike = names[window] == labels
            sums += wide[window] * alike
            number += alike
    usual = np.bincount(labels.ravel(), trials.ravel()) / np.maximum(np.bincount(labels.ravel()), 1)
    return np.where(number > 0, sums / np.maximum(number, 1), usual[labels])
