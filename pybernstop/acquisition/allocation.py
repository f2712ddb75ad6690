"""Where further trials most reduce the error of the reconstructed image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop.acquisition.sample import Sample, move_map
from pybernstop.denoiser.posterior import Posterior
from pybernstop.model.binning import fill_blocks, sum_blocks
from pybernstop.model.likelihoods import Binomial
from pybernstop.stopping.posterior import detection_chance

_ERROR_EXPONENT = 0.5  # a in squared error ∝ trials^−a; below 1, since finer detail becomes visible
_POWER = 1 / (1 + _ERROR_EXPONENT)  # the best dwell grows as this power of the variance
_UNRESOLVED = 0.1  # the variance of texture within a large cell, over that of its counting noise
_WIDEST_BLUR = 6.0  # pixels; a wider blur costs time and changes little
_LEAST_DWELL = 0.04  # of the dwell where most trials go, so that dim points can still be found
_CHANCE_GAIN = 0.07  # dB; about the gain that would be predicted for a flat scene, from noise alone


def find_block_maxima(values: NDArray[Any], block: tuple[int, ...]) -> NDArray[Any]:
    """The largest value in each block. The last block along an axis may be smaller."""
    for axis, side in enumerate(block):
        if side > 1:
            values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], side), axis)
    return values


def is_flat(data: Binomial, image: Floats) -> bool:
    """Whether an `image` of the data departs from one level by under five standard deviations."""
    precision = data.sensitivity / data.unit_variance(np.array(data.typical))
    return bool(np.sum(precision * (image - data.pooled()) ** 2) < 25)


def choose_dwell(
    sample: Sample,
    cell: tuple[int, ...],
    block: tuple[int, ...],
    active: Booleans,
    detection_cost: float,
) -> tuple[Floats, Floats]:
    """The best relative dwell, and the price of a trial, in each block with `active` pixels.

    The price is a trial's mean cost: 1 + `detection_cost` · the probability of a detection.
    Both come from the sample's image, binned in cells with the sides `cell`, and are given in the
    instrument's frame.
    """
    data, image = sample.reconstruct(cell)
    price = 1 + detection_cost * detection_chance(image.mean, data.background)
    if is_flat(data, image.mean):
        dwell = np.ones_like(price)
    else:
        sizes = sum_blocks(move_map(active, -sample.shift, "edge"), cell, np.uint16)
        dwell = _choose_dwell_at_equal_prices(data, image, sizes) / price**_POWER

    common = np.gcd(cell, block)  # the largest bins that divide both cells and blocks
    pixels = sum_blocks(active, common, np.uint16)
    sizes = sum_blocks(active, block, np.int32)

    def average_over_blocks(values: Floats) -> Floats:
        values = fill_blocks(values, cell // common, pixels.shape)
        sums = sum_blocks(
            pixels * move_map(values, sample.shift, "edge"),
            block // common,
            float,
        )
        return np.asarray(sums[sizes > 0] / sizes[sizes > 0])

    dwell, price = average_over_blocks(dwell), average_over_blocks(price)
    dwell = np.maximum(dwell / np.average(dwell, weights=dwell), _LEAST_DWELL)
    # Part of the predicted gain over fixed dwell comes from noise in the variance. The plan is
    # shrunk towards fixed dwell by that part, as in James and Stein's estimator.
    fixed = np.mean(dwell ** (1 + _ERROR_EXPONENT) * price) * price.mean() ** _ERROR_EXPONENT
    gain = 10 * math.log10(fixed / np.mean(dwell * price) ** (1 + _ERROR_EXPONENT))
    return dwell ** (1 - _CHANCE_GAIN / max(gain, _CHANCE_GAIN)), price


def _choose_dwell_at_equal_prices(data: Binomial, image: Posterior, sizes: Integers) -> Floats:
    """The best relative dwell of cells that have `sizes` pixels each.

    At m trials in place of the present m₀, the error is Σ variance·(m/m₀)^−a. For a given Σ price·m
    it is least at m ∝ (variance·m₀^a / price)^(1/(1+a)).
    """
    from scipy.ndimage import gaussian_filter

    mean = image.mean
    variance = _UNRESOLVED * (sizes > 4) * data.unit_variance(mean) / np.maximum(data.exposure, 1)
    variance = (variance + image.variance + 1e-30) * (sizes > 0)
    wanted = (
        variance * np.maximum(data.exposure / np.maximum(sizes, 1), 1) ** _ERROR_EXPONENT
    ) ** _POWER
    # The variance of one trial, at one standard error above the mean in case the pixel is bright.
    noise = data.unit_variance(np.clip(mean + np.sqrt(variance), 1e-12, 0.99)) / (
        1 - data.background
    )

    # A pixel's estimate is as precise as a mean of noise/(variance·trials) pixels, and trials in
    # any of those improve it. So its dwell is spread over them, with more for the noisier ones.
    averaged = 1 / (np.average(variance * data.exposure / noise, weights=variance) + 1e-30)
    width = min(math.sqrt(max(averaged - 1, 0)), _WIDEST_BLUR)
    weights = noise**_POWER * (sizes > 0)
    wanted = gaussian_filter(wanted, width, truncate=2.5) * weights
    return np.asarray(wanted / (gaussian_filter(weights, width, truncate=2.5) + 1e-30))


def allocate_steps(
    amount: float,
    dwell: Floats,
    made: Floats,
    room: Floats,
    price: Floats,
    phase: float,
    bleaching: float = 0.0,
) -> Floats:
    """The whole numbers of further steps that bring the totals nearest to the relative `dwell`.

    A step is the smallest number of trials that can be planned. For each block, `made` is the steps
    so far, `room` is the most further ones, and `price` is the cost of one. The whole cost is at
    most `amount`. The `phase`, from 0 to 1, sets which fractions are rounded up. Each step dims the
    signal by the fraction `bleaching`.
    """
    from scipy.optimize import brentq

    if amount >= price @ room:
        return room

    most = made.max() + amount / price.min()
    low = math.log(amount / (price @ dwell) / 2)
    high = math.log(2 * most / dwell.min()) + bleaching * most
    # The arrays go in as arguments, because brentq keeps its function in a reference cycle.
    arguments = dwell, made, room, bleaching
    log_scale = brentq(
        lambda x, price, *rest: price @ _count_further_steps(x, *rest) - amount,
        low,
        high,
        (price, *arguments),
        xtol=1e-13,
    )
    exact = _count_further_steps(log_scale, *arguments)
    whole = np.floor(exact + 1e-9)
    # Fractions are carried along the scan, so that each region's total stays near its exact value.
    raised = np.diff(np.floor(np.cumsum(np.maximum(exact - whole, 0)) + phase), prepend=0) > 0
    affordable = np.cumsum(price * raised) <= amount - price @ whole
    return np.asarray(whole + (raised & affordable))


def _count_further_steps(
    log_scale: float, dwell: Floats, made: Floats, room: Floats, bleaching: float
) -> Floats:
    """The steps, not yet whole, that bring the totals m to exp(`log_scale`)·dwell.

    With bleaching b, later steps give less light. The error is then least if the dwell is
    proportional to (1 − exp(−b·m))·exp(2·b·m/3)/b, in place of m. That is close to
    2·(exp(b·m/2) − 1)/b, which can be solved for m.
    """
    if bleaching:
        totals = np.logaddexp(0, log_scale + np.log(bleaching / 2 * dwell)) * (2 / bleaching)
    else:
        totals = math.exp(log_scale) * dwell
    return np.asarray(np.clip(totals - made, 0, room))
