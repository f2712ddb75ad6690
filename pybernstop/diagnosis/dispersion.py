"""Estimating the negative binomial's r, from counts that should agree with one another.

Given their total T, n counts of one mean are Dirichlet-multinomial, and any contrast between them
has 1 + (T − 1)·ρ times its Poisson variance, where ρ = 1/(n·r + 1). Conditioning on T removes the
unknown mean, so the estimate needs no image and has no bias at low counts.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats
from pybernstop._warnings import warn
from pybernstop.inputs.pixels import require_counts
from pybernstop.inputs.preparation import Axes, prepare
from pybernstop.model.arrays import outer
from pybernstop.model.likelihoods import TINY, Likelihood, count_deviance, draw_counts
from pybernstop.model.operators import Operator
from pybernstop.solvers.iteration import Control
from pybernstop.solvers.penalties import L1
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.solve import solve

_LEAST = 0.01
_MOST_WINDOWS = 2**18
_OVERLAP = {2: 3 / 2, 3: 70 / 36}  # by which windows that share pixels add to the error's variance
_OUTLIER = 4.0  # deviance residuals beyond this mark a window as holding an edge or a source
_BEND = 3e-5  # in a bright image, a 1/r this small could be the scene's own curvature
_LEAK = 0.15  # a PSF that lets less than this share of pixel-scale texture through hides it


def fit_dispersion(
    counts: ArrayLike,
    *,
    exposure: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axes: Axes = None,
) -> float:
    """The r for which counts of mean μ have variance μ + μ²/r; ``math.inf`` for Poisson counts.

    Repeated frames are compared pixel by pixel, allowing for a change in overall brightness. One
    image is taken to be smooth within 3×3 pixels, except at edges and isolated sources, which are
    left out. Texture at the scale of a pixel cannot be told from dispersion in one image.

    An excess of variance that could be chance fades smoothly to none. If the counts are too few to
    show even r = 1, a warning says so, and if none of them can be compared, an error does.

    Parameters
    ----------
    counts
        One signal, or a stack of repeated measurements of it.
    exposure, mask, axes
        As for `reconstruct`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> round(fit_dispersion(rng.negative_binomial(5, 0.1, (256, 256))))
    5
    >>> fit_dispersion(rng.poisson(40, (10, 64, 64)))
    inf
    """
    data = prepare(counts, axes, exposure=exposure, mask=mask)
    (detections, gain, *_), stack = data.pixels(), data.stack
    require_counts(detections)
    if np.unique(detections[gain > 0]).size == 1:
        return math.inf
    if stack.count > 1:
        found = _from_frames(detections.reshape(stack.count, -1), gain.reshape(stack.count, -1))
    else:
        found = _from_neighbours(detections.reshape(stack.shape), gain.reshape(stack.shape))
    if found is None:
        raise ValueError(
            "cannot tell the dispersion: no unmasked neighbours, or frames of a pixel, "
            "have two counts between them"
        )
    dispersion, detectable = found
    if dispersion == math.inf and detectable < 1:
        warn("cannot tell these few counts from overdispersed ones")
    return dispersion


def identify_dispersion(
    likelihood: Likelihood, operator: Operator, rng: np.random.Generator
) -> float:
    """r, as far as `operator` separates it from the scene; otherwise infinity."""
    if operator.psf is None:
        return _from_refitting(likelihood, operator, rng) if likelihood.counts.any() else math.inf
    texture = operator.psf
    for axis in np.flatnonzero(np.greater_equal(operator.shape, 3)):
        texture = np.diff(np.diff(texture, 1, axis, 0, 0), 1, axis, 0, 0) / math.sqrt(6)
    if np.sum(texture**2) > _LEAK * np.sum(operator.psf**2) or not likelihood.counts.any():
        return math.inf
    found = _from_neighbours(likelihood.counts, likelihood.mean(np.array(likelihood.typical)))
    # Hot pixels on black give the least dispersion.
    return found[0] if found and found[0] > _LEAST else math.inf


def _from_frames(counts: Floats, exposure: Floats) -> tuple[float, float] | None:
    """From successive values of each pixel. Frames are rows, and may differ in brightness."""
    step = -(-counts.size // (4 * _MOST_WINDOWS))
    counts, exposure = counts[:, ::step], exposure[:, ::step]
    totals = counts.sum(axis=0, dtype=float)
    if np.count_nonzero(totals) >= 50:  # enough pixels to tell bleaching or flicker from noise
        weights = np.minimum(np.quantile(totals[totals > 0], 0.9) / np.maximum(totals, 1), 1)
        rates = weights * totals / np.maximum(exposure.sum(axis=0), TINY)
        exposure = exposure * (counts @ weights / np.maximum(exposure @ rates, TINY))[:, None]
    return _from_windows(counts, exposure, [2, 1])


def _from_neighbours(counts: Floats, expected: Floats) -> tuple[float, float] | None:
    """From windows of three pixels a side or, if a mask leaves none whole, of three in a line."""
    sides = np.where(np.greater_equal(counts.shape, 3), 3, 1)
    windows = sides, *np.where(np.eye(counts.ndim)[::-1], sides, 1)
    return next(filter(None, (_from_windows(counts, expected, w.tolist()) for w in windows)), None)


def _from_windows(
    counts: Floats, expected: Floats, window: list[int]
) -> tuple[float, float] | None:
    """r, and the largest r that could have been detected; None if no counts can be compared.

    Both come from the highest difference in windows whose means are in proportion to `expected`.
    """
    size = math.prod(window)
    contrast = outer([np.diff(np.eye(n), n - 1)[:, 0] for n in window]).ravel()
    step = math.ceil((counts.size / _MOST_WINDOWS) ** (1 / max(window.count(3), 1)))
    every = tuple(slice(None, None, step if n > 1 else 1) for n in window)
    views = (np.lib.stride_tricks.sliding_window_view(a, window)[every] for a in (counts, expected))
    members, shares = (view.reshape(-1, size).astype(float) for view in views)
    used = (members.sum(axis=1) > 1) & (shares.min(axis=1) > 0)
    if size == 1 or not used.any():
        return None
    members, shares = members[used], shares[used]
    totals = members.sum(axis=1)
    means = shares * (totals / shares.sum(axis=1))[:, None]
    ratios = (((members - means) / np.sqrt(means)) @ contrast) ** 2 / np.sum(np.square(contrast))

    # Start from Poisson and widen, to find the least dispersion that explains the smooth windows.
    columns = np.stack([np.argmin(members / means, 1), np.argmax(members / means, 1)], axis=1)
    extremes, their_means = (np.take_along_axis(x, columns, 1) for x in (members, means))
    allowed = correlation = error = 0.0
    for _ in range(60):
        deviance = count_deviance(extremes, their_means, _dispersion(allowed, size))
        if (smooth := deviance.max(axis=1) < _OUTLIER**2).mean() < 0.2:
            correlation = allowed = max(2 * allowed, 1 / float(np.median(totals)))
            continue
        # Weighted least squares give ρ, and its standard error if the counts are Poisson.
        pairs = totals[smooth] - 1
        weights = pairs / (1 + pairs * correlation) ** 2
        correlation = float(np.clip(weights @ (ratios[smooth] - 1) / (weights @ pairs), 0, 1))
        overlap = math.prod(_OVERLAP[n] for n in window if n > step)
        error = max(math.sqrt(2 * overlap * weights @ weights) / (weights @ pairs), _BEND / size)
        if correlation <= 1.02 * allowed:
            break
        allowed = correlation
    return _dispersion(_beyond_chance(correlation, error), size), _dispersion(3 * error, size)


def _dispersion(correlation: float, members: int) -> float:
    """The r that gives this ρ among so many `members`."""
    return max((1 / correlation - 1) / members, _LEAST) if correlation else math.inf


def _beyond_chance(excess: float, error: float) -> float:
    """0 up to three standard errors, and within 2% of `excess` from six."""
    return excess * (1 - (3 * error / excess) ** 6) if excess > 3 * error else 0.0


def _from_refitting(data: Likelihood, operator: Operator, rng: np.random.Generator) -> float:
    """The r whose simulated counts are as hard for any image to fit as the real ones are."""

    def best_fit(likelihood: Likelihood) -> tuple[Floats, float]:
        problem = Problem(likelihood, operator, L1(operator.shape), 0.0)
        signal = problem.signal(solve(problem, Control(1e-3, 400)).image).reshape(data.counts.shape)
        return signal, 2 * likelihood.misfit(signal)

    def simulated(dispersion: float) -> float:
        drawn = draw_counts(data.mean(signal), dispersion, rng)
        return best_fit(replace(data, counts=1.0 * drawn))[1]

    signal, observed = best_fit(data)
    poisson = simulated(math.inf)
    if not (excess := _beyond_chance(observed - poisson, 2 * math.sqrt(poisson + 10))):
        return math.inf
    means = data.mean(signal)
    dispersion = float(np.mean(means[means > 0])) * (poisson + 10) / excess
    for _ in range(4):
        ratio = (simulated(dispersion) - poisson) / excess
        dispersion = max(dispersion * min(max(ratio, 0.2), 5), _LEAST)
    return dispersion
