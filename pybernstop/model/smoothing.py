"""Quick, smooth estimates made by pooling counts and exposure over a neighbourhood.

Pooling as Σk/Σm stays right where the trials depend on the outcomes; a mean of k/m does not.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop.model.arrays import from_blocks, outer
from pybernstop.model.convolution import Convolution
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.operators import Operator


def box_mean(values: Floats, width: int, workers: int = 1) -> Floats:
    """The mean over a box of odd `width`, with the edges reflected."""
    return _box(values.shape, width, workers).forward(values)


@lru_cache(maxsize=16)
def _box(shape: tuple[int, ...], width: int, workers: int) -> Convolution:
    box = np.full((width,) * len(shape), 1 / width ** len(shape))
    return Convolution(box, shape, "reflect", "separable", workers)


def mean_where_seen(exposure: Floats, width: int) -> Floats:
    """The mean exposure of the neighbours that have any. Where none has, the overall mean."""
    seen = exposure > 0
    fraction = box_mean(1.0 * seen, width)
    overall = float(exposure[seen].mean()) if seen.any() else 1.0
    mean = np.divide(
        box_mean(exposure, width), fraction, out=np.full(seen.shape, overall), where=fraction > 1e-6
    )
    return np.asarray(np.maximum(mean, 1e-9 * overall))  # running sums leave rounding errors behind


def smooth_step(ratio: Floats, steepness: float) -> Floats:
    """A weight that rises from 0 to 1 as the `ratio` passes 1, where it is 1/2."""
    odds = np.clip(ratio, 0, 1e4) ** steepness
    return np.asarray(odds / (1 + odds))


def neighbours(ndim: int) -> Booleans:
    """The footprint of the pixels that touch one."""
    return np.asarray(np.arange(3**ndim).reshape((3,) * ndim) != 3**ndim // 2)


def effective_exposure(exposure: Floats, signal: Floats) -> Floats:
    """`exposure`, raised where a pixel has both less of it and fewer counts than its neighbours.

    Smoothing estimates such a pixel mostly from its neighbours, so their exposure sets its error.
    That does not hold for a pixel that is only dark, or that stopped early because it is bright.
    """
    around = np.minimum(box_mean(exposure, 5), box_mean(exposure * signal, 5) / signal)
    return np.maximum(exposure, 0.8 * around)


def filter_cosines(values: Floats, response: Floats) -> Floats:
    """`values`, reflected at their edges, with each cosine multiplied by its `response`."""
    from scipy.fft import dctn, idctn

    return np.asarray(idctn(response * dctn(values), overwrite_x=True))


def _gaussian(shape: tuple[int, ...], width: float) -> Floats:
    """The transfer function of a discrete Gaussian, for each cosine."""
    exponents = (np.cos(np.pi / length * np.arange(length)) - 1 for length in shape)
    return outer(np.exp(width**2 * exponent) for exponent in exponents)


def blurred(values: Floats, width: float) -> Floats:
    """A discrete Gaussian blur of standard deviation `width`, at one cost for any width."""
    return filter_cosines(values, _gaussian(values.shape, width))


def blur_risk(values: Floats, variance: float) -> Callable[[float], float]:
    """Stein's unbiased estimate of a blur's error, up to a constant, as a function of its width."""
    from scipy.fft import dctn

    power = dctn(values, norm="ortho") ** 2

    def risk(width: float) -> float:
        kept = _gaussian(values.shape, width)
        return float(np.sum((1 - kept) ** 2 * power + 2 * variance * kept))

    return risk


def back_project(likelihood: Likelihood, operator: Operator, workers: int = 1) -> Floats:
    """A first image: net counts over sensitivity, each pooled by the adjoint or over a box."""
    net_counts, gain, level = likelihood.counts, likelihood.sensitivity, likelihood.pooled()
    if np.ndim(likelihood.baseline):
        net_counts = net_counts - likelihood.baseline
    if np.ndim(operator.row_sums):
        gain = gain * operator.row_sums
    pool = partial(box_mean, width=5, workers=workers) if operator.direct else operator.adjoint
    net_counts, gain = pool(net_counts).reshape(-1), pool(gain).reshape(-1)
    # A little of the overall level fills the holes, and keeps every mean count positive.
    prior = 0.01 * gain.mean()

    def guess(block: slice) -> Floats:
        pooled = (np.maximum(net_counts[block], 0) + prior * level) / (gain[block] + prior)
        return np.asarray(np.minimum(pooled, likelihood.upper))

    return from_blocks(guess, gain.size, np.float64, workers).reshape(operator.shape)
