"""Finding the rigid shift of counts against a reference image, and applying a shift.

A shift is how far the scene has moved along each axis: the counts at x show the reference at
x − shift. Counts are only ever moved by whole pixels, so they stay independent. The fraction of a
pixel that is left over becomes a factor in their exposure.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats
from pybernstop.model.binning import sum_blocks
from pybernstop.model.likelihoods import Likelihood

_FLOOR = 0.05  # this fraction of the mean is added before logarithms, as no pixel is surely dark
_BLOCK = 6  # pixels; the errors of a denoised reference are correlated over about this distance
_CLEAR = 4.0  # standard errors; a smaller shift is not significant


def find_shift(
    data: Likelihood, reference: Floats, near: ArrayLike = 0, reach: int = 4
) -> tuple[Floats, Floats]:
    """The likeliest shift of `data` within `reach` pixels of `near`, and its variance, by axis.

    The `reference` is a denoised image made from other counts. Its shape and brightness may differ
    from theirs. Whole pixels are searched by Poisson's likelihood, and Gauss–Newton steps find the
    fraction. The variance grows with any misfit, and with the probability of any other match.

    Examples
    --------
    >>> from pybernstop.model.likelihoods import NegativeBinomial
    >>> rng = np.random.default_rng(0)
    >>> scene = np.kron(rng.gamma(1, 5, (12, 12)), np.ones((4, 4)))
    >>> counts = rng.poisson(move(scene, (2, -1)))
    >>> find_shift(NegativeBinomial(counts, np.ones(scene.shape)), scene)[0].round(1)
    array([ 2., -1.])
    """
    from scipy import fft, ndimage

    shape, ndim = data.counts.shape, data.counts.ndim
    near = np.full(ndim, near, float)
    if not (data.counts.any() and reference.any()):
        return near, np.full(ndim, reach**2 + 1.0)
    # A uniform level replaces the background, whose pattern does not move with the scene.
    level = (np.sum(data.baseline) + _FLOOR * data.counts.sum()) / data.sensitivity.sum()
    counts = data.counts - data.baseline + level * data.sensitivity
    brightness = np.average(move(reference, np.rint(near), shape, "edge"), weights=data.sensitivity)
    logs = np.log(reference * (data.typical / (brightness or reference.mean())) + level)

    furthest = np.rint(near).astype(int) + reach
    window = move(logs, furthest, [length + 2 * reach for length in shape], "edge")
    size = [fft.next_fast_len(length, real=True) for length in window.shape]
    # For every shift at once: Σ counts·log(rate) and Σ sensitivity·rate.
    log_sums, expected = (
        fft.irfftn(fft.rfftn(image, size) * fft.rfftn(weights, size).conj(), size)[
            (slice(2 * reach + 1),) * ndim
        ].ravel()
        for image, weights in ((window, counts), (np.exp(window), data.sensitivity))
    )
    log_likelihood = log_sums - counts.sum() * np.log(expected)  # at the best brightness
    shifts = furthest - np.argwhere(np.ones((2 * reach + 1,) * ndim))
    prior = -1.5 * np.log1p(np.sum((shifts - near) ** 2, axis=1))  # Cauchy's distribution
    whole = shifts[np.argmax(log_likelihood + prior)]

    inside = move(np.ones(logs.shape), whole, shape)
    logs = move(logs, whole, shape, "edge")
    fraction = np.zeros(ndim)
    for longest in 0.5, 0.25, 0.125:  # on points of one pixel, full steps would overshoot
        moved = _interpolate(logs, fraction)
        # The derivatives of the log of the mean, by each shift and by the brightness.
        by_shift = [ndimage.correlate1d(moved, [-1, 6, 0, -6, 1], axis) / 8 for axis in range(ndim)]
        slopes = np.array([*by_shift, inside])
        mean = inside * data.sensitivity * np.exp(moved)
        mean *= np.sum(inside * counts) / (mean.sum() or 1)
        information = np.inner(*(x.reshape(ndim + 1, -1) for x in (slopes * mean, slopes)))
        inverse = np.linalg.inv(information + np.eye(ndim + 1))[:ndim]
        scores = sum_blocks(slopes * (inside * counts - mean), (1, *[_BLOCK] * ndim))
        steps = inverse @ scores.reshape(ndim + 1, -1)
        fraction += np.clip(steps.sum(axis=1), -longest, longest)

    # The blocks scatter by more than counting noise if the reference is noisy or has changed.
    excess = np.maximum(np.sum(steps**2, axis=1) / inverse.diagonal(), 1)
    probabilities = np.exp((log_likelihood - log_likelihood.max()) / excess.max() + prior)
    distances = np.maximum(np.abs(shifts - whole - fraction) - 1, 0)
    ambiguity = probabilities @ distances**2 / probabilities.sum()
    return whole + fraction, excess * inverse.diagonal() + ambiguity


def is_clear(shift: Floats, variance: Floats) -> bool:
    """Whether a shift is significantly different from zero."""
    return bool(np.sum(shift**2 / variance) > _CLEAR**2)


def move(
    values: NDArray[Any], shift: ArrayLike, shape: Sequence[int] | None = None, fill: str = "zero"
) -> NDArray[Any]:
    """`values` moved by a `shift` of whole pixels, in an array of their own or the given `shape`.

    What comes in from outside is zero or, if `fill` is ``"edge"``, the nearest value.

    Examples
    --------
    >>> move(np.array([1, 2, 3]), [1]), move(np.array([1, 2, 3]), [-1], [4], "edge")
    (array([0, 1, 2]), array([2, 3, 3, 3]))
    """
    for axis, step in enumerate(np.asarray(shift, int)):
        sources = np.arange((shape or values.shape)[axis]) - step
        outside = (sources < 0) | (sources >= values.shape[axis])
        values = values.take(sources, axis, mode="clip")
        values.swapaxes(0, axis)[outside & (fill == "zero")] = 0
    return values


def subpixel_gain(image: Floats, fraction: Floats) -> Floats:
    """The factor by which each pixel of `image` changes if the scene moves by up to one pixel."""
    logs = np.log(image + (_FLOOR * image.mean() or 1))
    return np.asarray(np.exp(_interpolate(logs, fraction) - logs))


def _interpolate(values: Floats, fraction: Floats) -> Floats:
    """`values` moved by up to one pixel along each axis, with Lanczos's kernel."""
    from scipy.ndimage import correlate1d

    for axis, distances in enumerate(fraction[:, None] + np.arange(-3, 4)):
        kernel = np.sinc(distances) * np.sinc(distances / 4)
        values = correlate1d(values, kernel / kernel.sum(), axis, mode="nearest")
    return values
