"""Where further trials most reduce the error of the reconstructed image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import Binomial
from pybernstop.stopping.posterior import detection_chance

_DECAY = 0.5  # a pixel's squared error falls as trials^−0.5, since ever more detail comes to light
_CELL = 4  # a block up to this long is binned whole, and a longer one in pairs, to see into it
_HIDDEN = 0.1  # the error from texture that a large bin hides, over the bin's own counting noise
_WIDEST = 6.0  # pixels; a wider blur costs time and changes little
_FLOOR = 0.04  # the least dwell, over that where most trials go, so that unseen points can show
_SPURIOUS = 0.07  # dB; about what a flat scene promises


def binned(values: NDArray[Any], block: tuple[int, ...], by: np.ufunc = np.add) -> NDArray[Any]:
    """The sum (or other reduction) over each block. The last along an axis may be short."""
    for axis, side in reversed(list(enumerate(block))):
        if side > 1:
            values = by.reduceat(values, np.arange(0, values.shape[axis], side), axis)
    return values


def spread(values: NDArray[Any], block: tuple[int, ...], shape: tuple[int, ...]) -> NDArray[Any]:
    """Each block's value in all its pixels."""
    for axis, side in enumerate(block):
        if side > 1:
            values = values.take(np.arange(shape[axis]) // side, axis)
    return values


def looks_flat(data: Binomial, image: Floats) -> bool:
    """Whether an `image` of the data departs from one level by under five standard deviations."""
    precision = data.sensitivity / data.unit_variance(np.array(data.typical))
    return bool(np.sum(precision * (image - data.pooled()) ** 2) < 25)


def best_dwell(
    data: Binomial,
    active: Booleans,
    block: tuple[int, ...],
    detection_cost: float,
    rough: bool,
    workers: int,
) -> tuple[Floats, Floats]:
    """For each block with active pixels: what its dwell should be in proportion to, and the price
    of a trial of one of its pixels. A `rough` plan is made on counts binned twice as far."""
    grid = tuple(side if side <= _CELL else math.gcd(side, 2) for side in block)
    pixels, coarser = binned(active, grid), (1 + rough,) * len(block)
    cell, sizes = tuple(np.multiply(grid, coarser)), binned(pixels, coarser)
    stray = data.background
    if np.ndim(stray):
        stray = binned(stray * active, cell) / np.maximum(sizes, 1)
    data = Binomial(1.0 * binned(data.counts, cell), 1.0 * binned(data.exposure, cell), stray)
    maps = _dwell_and_price(data, sizes, detection_cost, workers)

    block = tuple(np.floor_divide(block, grid))
    sizes = binned(pixels, block)
    wanted, price = (
        binned(pixels * spread(values, coarser, pixels.shape), block)[sizes > 0] / sizes[sizes > 0]
        for values in maps
    )
    wanted = np.maximum(wanted / np.average(wanted, weights=wanted), _FLOOR)
    # Part of the gain that the model promises is only noise in the variance. Shrinking towards
    # fixed dwell by that share is James and Stein's estimator.
    fixed = np.mean(wanted ** (1 + _DECAY) * price) * price.mean() ** _DECAY
    promised = 10 * math.log10(fixed / np.mean(wanted * price) ** (1 + _DECAY))
    return wanted ** (1 - _SPURIOUS / max(promised, _SPURIOUS)), price


def _dwell_and_price(
    data: Binomial, sizes: Integers, detection_cost: float, workers: int
) -> tuple[Floats, Floats]:
    """At m trials in place of the present m₀, the error is Σ variance·(m/m₀)^−a. For a given
    Σ price·m it is least at m ∝ (variance·m₀^a / price)^(1/(1+a))."""
    from scipy.ndimage import gaussian_filter

    mean, variance = posterior(data, workers)
    price = 1 + detection_cost * detection_chance(mean, data.background)
    if looks_flat(data, mean):
        return np.ones_like(price), price
    variance += _HIDDEN * (sizes > 4) * data.unit_variance(mean) / np.maximum(data.exposure, 1)
    variance, power = (variance + 1e-30) * (sizes > 0), 1 / (1 + _DECAY)
    need = (variance * np.maximum(data.exposure / np.maximum(sizes, 1), 1) ** _DECAY) ** power
    # The variance of one trial, taken high so that a pixel which may be bright is not passed over.
    high = np.clip(mean + np.sqrt(variance), 1e-12, 0.99)
    noise = data.unit_variance(high) / (1 - data.background)

    # An estimate is as good as a mean of noise/(variance·trials) pixels, and gains from trials in
    # any of them. So its need is shared among those, in proportion to their noise.
    averaged = 1 / (np.average(variance * data.exposure / noise, weights=variance) + 1e-30)
    width, shares = min(math.sqrt(max(averaged - 1, 0)), _WIDEST), noise**power * (sizes > 0)
    need, around = (gaussian_filter(values, width, truncate=2.5) for values in (need, shares))
    return need * shares / (around + 1e-30) / price**power, price


def share_out(
    amount: float, wanted: Floats, had: Floats, room: Floats, price: Floats, offset: float
) -> Floats:
    """Whole further steps, each within its `room`, that cost up to `amount` at their `price` and
    bring the totals as near to being in proportion to `wanted` as they can get.

    `offset`, from 0 to 1, decides which of the fractions are rounded up.
    """
    from scipy.optimize import brentq

    if amount >= price @ room:
        return room

    def extra(log_scale: float) -> Floats:
        return np.asarray(np.clip(math.exp(log_scale) * wanted - had, 0, room))

    scant = math.log(amount / (price @ wanted) / 2)
    ample = math.log(2 * (had.max() + amount / price.min()) / wanted.min())
    exact = extra(brentq(lambda x: float(price @ extra(x)) - amount, scant, ample, xtol=1e-13))
    whole = np.floor(exact + 1e-9)
    # Fractions are carried along the scan, so that a region's total stays near its due.
    raised = np.diff(np.floor(np.cumsum(np.maximum(exact - whole, 0)) + offset), prepend=0)
    affordable = np.cumsum(price * raised) <= amount - price @ whole
    return np.asarray(whole + raised * affordable)
