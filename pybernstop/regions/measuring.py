"""The mean of each labelled region, with its uncertainty, from the counts themselves."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._warnings import warn
from pybernstop.diagnosis.defects import leave_out_defects
from pybernstop.diagnosis.examining import diagnose_signals
from pybernstop.estimation import Options
from pybernstop.inputs.labels import match_labels
from pybernstop.inputs.noise import COUNTS, Noise, as_noise
from pybernstop.inputs.pixels import as_dispersion
from pybernstop.inputs.preparation import prepare
from pybernstop.regions.estimators import estimate_means
from pybernstop.regions.result import Regions, stack_regions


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

    Returns
    -------
    Regions
        Each region's `mean`, its standard `error` and its `interval()`. The last axis is for the
        labels 1, 2, …, and the others are the further axes of `counts`.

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
    if trials is not None:
        if exposure is not None or given not in (None, COUNTS) or r not in (None, math.inf):
            raise ValueError(
                "binomial counts have no exposure, noise or dispersion: leave out trials, or those"
            )
        return measure_detections(counts, labels, trials, background=background, mask=mask)
    numbered, axes = match_labels(labels, counts)
    data = prepare(counts, axes, noise=given, exposure=exposure, background=background, mask=mask)
    pixels, stack, count = data.pixels(), data.stack, int(numbered.max())
    findings, signals = diagnose_signals(pixels, stack, Options(noise=given, dispersion=r)), []
    for index in np.ndindex(stack.outer):
        # Where the excess variance is in doubt, the wider interval is the safer.
        found = replace(findings[index], **findings[index].alternative)
        own = leave_out_defects(pixels.part(index), found.noise)
        own_labels = stack.split(numbered)[index]
        if (saturated := own_labels[own.saturated & (own_labels > 0)]).size:
            warn(f"means are too low where pixels are saturated, as in region {saturated[0]}")
        regions = estimate_means(
            own.with_noise(found.noise), own_labels, count, dispersion=found.dispersion
        )
        signals.append(replace(regions, noise=found.noise, dispersion=found.dispersion))
    return stack_regions(signals, stack.outer)


def measure_detections(
    counts: ArrayLike,
    labels: ArrayLike,
    trials: ArrayLike,
    *,
    efficiency: ArrayLike = 1.0,
    background: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
) -> Regions:
    """`measure` for binomial counts whose probability is b + (1 − b)·efficiency·signal.

    The `efficiency` is known and positive, and is not checked. For a sample that bleaches, it is
    the share of its first brightness that a pixel had, on average over its trials.
    """
    numbered, axes = match_labels(labels, counts)
    data = prepare(counts, axes, trials=trials, background=background, mask=mask)
    pixels, stack, count = data.pixels(), data.stack, int(numbered.max())
    signals = []
    for index in np.ndindex(stack.outer):
        own_labels, own_efficiency = (stack.split(x)[index] for x in (numbered, efficiency))
        regions = estimate_means(pixels.part(index), own_labels, count, efficiency=own_efficiency)
        signals.append(replace(regions, noise=COUNTS, dispersion=math.inf))
    return stack_regions(signals, stack.outer)
