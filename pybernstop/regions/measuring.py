"""The mean of each labelled region, with its uncertainty, from the counts themselves."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, Integers, as_number
from pybernstop._warnings import warn
from pybernstop.diagnosis.calibration import examine
from pybernstop.diagnosis.ceilings import without_ceiling
from pybernstop.diagnosis.verdict import Diagnosis
from pybernstop.inputs.labels import match_labels
from pybernstop.inputs.noise import COUNTS, Noise, as_noise
from pybernstop.inputs.pixels import Pixels, as_dispersion
from pybernstop.inputs.preparation import prepare
from pybernstop.model.likelihoods import TINY


@dataclass(frozen=True, eq=False)
class Regions:
    """What `measure` found. Entry i of the last axis is for label i + 1, and NaN if it has no data.

    Attributes
    ----------
    mean, error
        The mean and its standard error, in the units of a reconstructed image.
    pixels
        How many of the region's pixels had data.
    noise, dispersion
        As used, whether given or found. For a stack, arrays with one for each signal.
    """

    mean: Floats
    error: Floats
    pixels: Integers
    noise: Any
    dispersion: Any
    # The mean moves by `_step` for each of `_events`, whose variance is n + `_curvature`·n².
    _step: Floats = field(repr=False)
    _events: Floats = field(repr=False)
    _curvature: Floats = field(repr=False)

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and upper ends of a confidence interval for each mean.

        It is the exact one for the region's total: Garwood's for Poisson counts, Clopper and
        Pearson's for binomial ones, and their like for the negative binomial.
        """
        from scipy.special import betaincinv, gammaincinv

        tail = (1 - as_number("level", level, positive=True, below=1)) / 2
        size = 1 / np.maximum(np.abs(self._curvature), 1e-15)  # the trials, or r
        ends = []
        for shape, share in (self._events, tail), (self._events + 1, 1 - tail):
            binomial, shape = self._curvature < 0, np.maximum(shape, 1e-9)
            chance = betaincinv(
                shape, np.where(binomial, np.maximum(size + 1 - shape, 1e-9), size), share
            )
            end = size * chance / np.where(binomial, 1, np.maximum(1 - chance, 1e-15))
            end = np.where(size > 1e14, gammaincinv(shape, share), end)
            ends.append(self.mean + self._step * (end - self._events))
        return ends[0], ends[1]


def measure(
    counts: ArrayLike,
    labels: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    noise: Noise | str = "auto",
    dispersion: float | str = "auto",
    mask: ArrayLike | None = None,
) -> Regions:
    """The mean of each labelled region, with its standard error and confidence interval.

    The mean is Σ(counts − background)/Σ exposure or, with trials m and a background b,
    Σ(counts − m·b)/Σ m·(1 − b), which holds under any stopping rule. It is not clipped at zero.
    Where the exposure or the trials clearly favour the dim or the bright part of a region, pixels
    are weighted so that all parts count alike.

    Parameters
    ----------
    counts, trials, exposure, background, noise, dispersion, mask
        As for `reconstruct`. But where an excess of variance could be either noise or fine texture,
        ``"auto"`` here takes it for noise.
    labels
        1, 2, … for the pixels of each region, and 0 for the rest. Any further axes of `counts`
        index signals that are measured apart. An xarray is matched by the names of its axes.
        Labels along its T or C give each frame or channel regions of its own.

    Examples
    --------
    >>> regions = measure([[3, 5, 40], [4, 4, 50]], [[1, 1, 2], [1, 1, 0]])
    >>> regions.mean, regions.error.round(2)
    (array([ 4., 40.]), array([1.  , 6.32]))
    >>> np.round(regions.interval(0.95), 1)
    array([[ 2.3, 28.6],
           [ 6.5, 54.5]])
    """
    given, r = as_noise(noise), None if dispersion == "auto" else as_dispersion(dispersion)
    if trials is not None and (
        exposure is not None or given not in (None, COUNTS) or r not in (None, math.inf)
    ):
        raise ValueError(
            "binomial counts have no exposure, noise or dispersion: leave out trials, or those"
        )
    numbered, axes = match_labels(labels, counts)
    data = prepare(
        counts,
        axes,
        noise=given,
        trials=trials,
        exposure=exposure,
        background=background,
        mask=mask,
    )
    pixels, stack, count = data.pixels(), data.stack, int(numbered.max())
    rows: list[tuple[Any, ...]] = []
    for index in np.ndindex(stack.outer):
        own, found = pixels.part(index), Diagnosis(given or COUNTS, r or math.inf)
        names = stack.split(numbered)[index]
        if trials is None:
            own = without_ceiling(own)
            if (struck := names[own.saturated & (names > 0)]).size:
                message = f"means are too low where pixels are saturated, as in region {struck[0]}"
                warn(message)
        if trials is None and given is None:
            if stack.count > 1:
                own = own.beside(pixels.part(stack.neighbour(index)))
            found = examine(own, r)
            if r is None or "noise" in (found.alternative or {}):
                found = found._replace(**found.alternative or {})  # the wider interval is the safer
        mean, error, number, *rest = _pooled(
            own.with_noise(found.noise), names, count, trials is not None, found.dispersion
        )
        rows.append((mean, error, number, found.noise, found.dispersion, *rest))
    if not stack.outer:
        return Regions(*rows[0])
    return Regions(*(np.reshape(c, stack.outer + np.shape(c[0])) for c in zip(*rows, strict=True)))


def _pooled(
    pixels: Pixels, labels: Integers, count: int, binomial: bool, dispersion: float
) -> tuple[Any, ...]:
    """The arrays of `Regions` for one signal."""
    used = (labels > 0) & (pixels.exposure > 0)
    region = labels[used] - 1
    values, exposure, baseline, gain, offset, read = (
        getattr(pixels, name)[used].astype(float)
        for name in ("counts", "exposure", "background", "gain", "offset", "read")
    )
    sensitivity = exposure
    if binomial:
        sensitivity, baseline = exposure * (1 - baseline), exposure * baseline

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
    return total(share * (values - baseline)) + 0 * step, error, number, step, events, curvature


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
