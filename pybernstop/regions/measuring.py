"""The mean of each labelled region, with its uncertainty, from the counts themselves."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._threads import count_workers, with_one_blas_thread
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


@with_one_blas_thread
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
    workers: int | None = None,
) -> Regions:
    """The mean of each labelled region, with its standard error and confidence interval.

    The mean is Σ(counts − background)/Σ exposure or, with trials m and a background b,
    Σ(counts − m·b)/Σ m·(1 − b). It is not clipped at zero. Where the exposure clearly favours the
    dim or the bright part of a region, pixels are weighted so that all parts count alike.

    Where a region's trials are uneven, as after a `Scan` or a stopping rule, those sums are biased.
    Each pixel then gets its posterior mean, under a prior that is fitted to the region, and these
    are averaged. The same is done for counts whose exposure was planned from them.

    Parameters
    ----------
    counts, trials, exposure, background, noise, dispersion, mask, workers
        As for `reconstruct`. But where an excess of variance could be either noise or fine texture,
        ``"auto"`` here takes it for noise.
    labels
        1, 2, … for the pixels of each region, and 0 for the rest. Any further axes of `counts`
        index signals that are measured separately. An xarray is matched by the names of its axes.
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
    given = as_noise(noise)
    r = None if dispersion == "auto" else as_dispersion(dispersion)
    binomial = trials is not None
    workers = count_workers(workers)
    if binomial and (
        exposure is not None or given not in (None, COUNTS) or r not in (None, math.inf)
    ):
        raise ValueError(
            "with trials, measure gives the probability of a detection, and takes no exposure, "
            "noise or dispersion: leave out trials, or those"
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
    pixels, stack = data.pixels(), data.stack
    count = int(numbered.max())
    findings = (
        None if binomial else diagnose_signals(pixels, stack, Options(noise=given, dispersion=r))
    )
    signals = []
    for index in np.ndindex(stack.outer):
        own, own_labels = pixels.part(index), stack.split(numbered)[index]
        found = None
        if findings is not None:
            # Variance that could be either noise or texture is taken for noise, to be safe.
            found = replace(findings.item(index), **findings.item(index).alternative)
            own = leave_out_defects(own, found.noise).with_noise(found.noise).as_independent()
            if (saturated := own_labels[own.saturated & (own_labels > 0)]).size:
                warn(f"means are too low where pixels are saturated, as in region {saturated[0]}")
        signals.append(estimate_means(own, own_labels, count, found, workers))
    return stack_regions(signals, stack.outer)
