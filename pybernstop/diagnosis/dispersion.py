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

_LEAST_R = 0.01  # smaller estimates are raised to this
_MOST_WINDOWS = 2**18  # more would take time, and hardly improve the estimate
# Windows that share pixels raise the variance of the estimate by this factor, by their length.
_OVERLAP_FACTOR = {2: 3 / 2, 3: 70 / 36}
_LARGEST_RESIDUAL = (
    4.0  # deviance residuals beyond this mark a window as holding an edge or a source
)
_CURVATURE = 3e-5  # in a bright image, a 1/r this small could be the scene's own curvature
# Under a PSF that passes more than this fraction of the scene's pixel-scale texture, that texture
# cannot be told from dispersion.
_MOST_TEXTURE = 0.15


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

    Excess variance within three standard errors of zero is ignored. If the counts are too few to
    show even r = 1, a warning says so, and if none of them can be compared, an error does.

    Parameters
    ----------
    counts
        One signal, or a stack of repeated measurements of it.
    exposure, mask, axes
        As for `reconstruct`.

    Returns
    -------
    float
        r, which `reconstruct` takes as its `dispersion`. It is at least 0.01.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> round(fit_dispersion(rng.negative_binomial(5, 0.1, (256, 256))))
    5
    >>> fit_dispersion(rng.poisson(40, (10, 64, 64)))
    inf
    """
    data = prepare(counts, axes, exposure=exposure, mask=mask)
    pixels, stack = data.pixels(), data.stack
    require_counts(pixels.counts)
    if np.unique(pixels.counts[pixels.exposure > 0]).size == 1:
        return math.inf
    compare = _compare_frames if stack.count > 1 else _compare_neighbours
    shape = (stack.count, -1) if stack.count > 1 else stack.shape
    found = compare(pixels.counts.reshape(shape), pixels.exposure.reshape(shape))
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
    """r, if the `operator` lets dispersion be told from the scene's texture; otherwise infinity."""
    if not likelihood.counts.any():
        return math.inf
    if operator.psf is None:
        return _match_simulated_misfit(likelihood, operator, rng)
    # The second differences of the PSF show how much pixel-scale texture it lets into a window.
    texture = operator.psf
    for axis in np.flatnonzero(np.greater_equal(operator.shape, 3)):
        texture = np.diff(np.diff(texture, 1, axis, 0, 0), 1, axis, 0, 0) / math.sqrt(6)
    if np.sum(texture**2) > _MOST_TEXTURE * np.sum(operator.psf**2):
        return math.inf
    found = _compare_neighbours(likelihood.counts, likelihood.mean(np.array(likelihood.typical)))
    # An estimate at the lower limit comes from hot pixels on a dark field, and not from dispersion.
    return found[0] if found and found[0] > _LEAST_R else math.inf


def _compare_frames(counts: Floats, exposure: Floats) -> tuple[float, float] | None:
    """`_fit_windows` on pairs of successive frames, which are rows and may differ in brightness."""
    step = -(-counts.size // (4 * _MOST_WINDOWS))
    counts, exposure = counts[:, ::step], exposure[:, ::step]
    totals = counts.sum(axis=0, dtype=float)
    if np.count_nonzero(totals) >= 50:  # enough pixels to tell bleaching or flicker from noise
        # The brightest tenth are weighted down, so that a cosmic ray cannot set a frame's level.
        weights = np.minimum(np.quantile(totals[totals > 0], 0.9) / np.maximum(totals, 1), 1)
        rates = weights * totals / np.maximum(exposure.sum(axis=0), TINY)
        exposure = exposure * (counts @ weights / np.maximum(exposure @ rates, TINY))[:, None]
    return _fit_windows(counts, exposure, [2, 1])


def _compare_neighbours(counts: Floats, expected: Floats) -> tuple[float, float] | None:
    """`_fit_windows` on 3 pixels a side or, if a mask leaves no such window, on 3 in a line."""
    sides = np.where(np.greater_equal(counts.shape, 3), 3, 1)
    windows = sides, *np.where(np.eye(counts.ndim)[::-1], sides, 1)
    return next(filter(None, (_fit_windows(counts, expected, w.tolist()) for w in windows)), None)


def _fit_windows(counts: Floats, expected: Floats, window: list[int]) -> tuple[float, float] | None:
    """r, and the largest r that could have been detected; None if no counts can be compared.

    The contrast is the difference of highest order that fits in the `window`. Within a window, the
    means are taken to be in proportion to `expected`.
    """
    size = math.prod(window)
    contrast = outer([np.diff(np.eye(n), n - 1)[:, 0] for n in window]).ravel()
    step = math.ceil((counts.size / _MOST_WINDOWS) ** (1 / max(window.count(3), 1)))
    every = tuple(slice(None, None, step if n > 1 else 1) for n in window)
    views = (np.lib.stride_tricks.sliding_window_view(a, window)[every] for a in (counts, expected))
    members, relative_means = (view.reshape(-1, size).astype(float) for view in views)
    used = (members.sum(axis=1) > 1) & (relative_means.min(axis=1) > 0)
    if size == 1 or not used.any():
        return None
    members, relative_means = members[used], relative_means[used]
    totals = members.sum(axis=1)
    means = relative_means * (totals / relative_means.sum(axis=1))[:, None]
    ratios = (((members - means) / np.sqrt(means)) @ contrast) ** 2 / np.sum(np.square(contrast))

    # Which windows are outliers depends on ρ. So ρ starts at 0, and is raised until the windows
    # that are not outliers give no higher estimate.
    columns = np.stack([np.argmin(members / means, 1), np.argmax(members / means, 1)], axis=1)
    extremes, their_means = (np.take_along_axis(x, columns, 1) for x in (members, means))
    assumed = rho = error = 0.0
    for _ in range(60):
        deviance = count_deviance(extremes, their_means, _r_from_rho(assumed, size))
        if (smooth := deviance.max(axis=1) < _LARGEST_RESIDUAL**2).mean() < 0.2:
            rho = assumed = max(2 * assumed, 1 / float(np.median(totals)))
            continue  # nearly all were outliers, so ρ is far higher
        # Weighted least squares give ρ, and its standard error if the counts are Poisson.
        others = totals[smooth] - 1  # T − 1
        weights = others / (1 + others * rho) ** 2
        rho = float(np.clip(weights @ (ratios[smooth] - 1) / (weights @ others), 0, 1))
        overlap = math.prod(_OVERLAP_FACTOR[n] for n in window if n > step)
        error = math.sqrt(2 * overlap * weights @ weights) / (weights @ others)
        error = max(error, _CURVATURE / size)
        if rho <= 1.02 * assumed:
            break
        assumed = rho
    rho = _shrink_excess(rho, error)
    return _r_from_rho(rho, size), _r_from_rho(3 * error, size)


def _r_from_rho(rho: float, members: int) -> float:
    """The r that gives this ρ among so many `members`."""
    return max((1 / rho - 1) / members, _LEAST_R) if rho else math.inf


def _shrink_excess(excess: float, error: float) -> float:
    """The `excess`, shrunk smoothly: to 0 below three standard errors, and by under 2% from six."""
    return excess * (1 - (3 * error / excess) ** 6) if excess > 3 * error else 0.0


def _match_simulated_misfit(
    data: Likelihood, operator: Operator, rng: np.random.Generator
) -> float:
    """The r at which the best image misfits simulated counts as much as it does the real ones."""

    def fit_image(likelihood: Likelihood) -> tuple[Floats, float]:
        problem = Problem(likelihood, operator, L1(operator.shape), 0.0)
        signal = problem.signal(solve(problem, Control(1e-3, 400)).image).reshape(data.counts.shape)
        return signal, 2 * likelihood.misfit(signal)

    def simulate_misfit(dispersion: float) -> float:
        drawn = draw_counts(data.mean(signal), dispersion, rng)
        return fit_image(replace(data, counts=1.0 * drawn))[1]

    signal, observed = fit_image(data)
    poisson = simulate_misfit(math.inf)
    # A deviance has a variance of twice its mean. Ten are added in case the fit is nearly exact.
    if not (excess := _shrink_excess(observed - poisson, 2 * math.sqrt(poisson + 10))):
        return math.inf
    means = data.mean(signal)
    dispersion = float(np.mean(means[means > 0])) * (poisson + 10) / excess
    for _ in range(4):
        ratio = (simulate_misfit(dispersion) - poisson) / excess
        dispersion = max(dispersion * min(max(ratio, 0.2), 5), _LEAST_R)
    return dispersion
