"""The spectrum of the noise at each brightness, measured in small blocks of pixels.

Blocks of 8×8 pixels are sorted into bins by brightness, and the half of each bin that has the least
coarse detail gives a spectrum [1]. With several frames it is that of their differences in time, in
which a still scene cancels. The finest frequencies hold the least of the scene, so their power is
taken for the noise. Along each axis its spectrum is taken to be exp(a·cos ω) [2], which gives the
variance of one pixel and that of a sum. The slope a is 0 for white noise, and positive for noise or
texture that has been smoothed.

[1] Colom and Buades (2013), Image Processing On Line 3, 173. doi:10.5201/ipol.2013.45
[2] Bloomfield (1973), Biometrika 60, 217. doi:10.1093/biomet/60.2.217
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pybernstop._checks import Floats, Integers
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY

SIGNIFICANT = 4  # standard errors
_TEXTURED = 0.2  # a mean excess of the slope, over the smoothest bins', that surely shows texture
_BLOCKS_PER_BIN = 48  # on average, at least
_GAUSSIAN_SCATTER = 2 / 25  # the relative variance of the power in a block's 25 finest cosines


class Curve(NamedTuple):
    """For each bin of brightness, the `mean` value and the `power` of the finest detail.

    Attributes
    ----------
    error
        The relative standard error of the power. It is raised where a bin holds texture.
    skewness, source_skewness
        The skewness of the fine detail, and the part of it that is due to point sources.
    low_slope, high_slope
        The slope a along each axis, from the low frequencies and from the highest.
    sum_power
        For differences in time, the power of the blocks' sums over `power`. Otherwise it is 1.
    selection_bias
        The factor by which keeping the smoother blocks has lowered the power of heavy-tailed noise.
    temporal
        Whether it was measured on differences in time.
    """

    mean: Floats
    power: Floats
    error: Floats
    skewness: Floats
    source_skewness: Floats
    low_slope: Floats
    high_slope: Floats
    sum_power: Floats
    selection_bias: Floats
    temporal: bool

    def average(self, values: Floats) -> Any:
        """The mean of `values` over the bins, weighted by their precision."""
        return np.sum(values / self.error**2, axis=-1) * self.pooled_error**2

    def median(self, values: Floats) -> float:
        """Their median, weighted likewise."""
        order = np.argsort(values)  # np.quantile with weights takes ten times as long
        weights = np.cumsum(self.error[order] ** -2)
        return float(values[order[np.searchsorted(weights, weights[-1] / 2)]])

    @property
    def pooled_error(self) -> float:
        """The standard error of such an average, for the logarithm of a power."""
        return float(np.sum(self.error**-2) ** -0.5)


def measure_curve(runs: Sequence[Pixels], temporal: bool) -> Curve | None:
    """The curve of the frames themselves, or of their differences; None if too few blocks vary."""
    frames, *plane = runs[0].counts.shape
    sides = (8, 8) if min(plane) >= 8 else (1, 32) if plane[1] >= plane[0] else (32, 1)
    if (temporal and frames == 1) or np.any(np.less(plane, sides)):
        return None
    overlap = 2 if len(runs) * math.prod(plane) < 2**16 else 1  # few blocks overlap by half
    filters = np.diff(np.eye(frames), min(frames - 1, 2) * temporal, axis=0)
    parts = (_cut_blocks(run, sides, overlap, filters / np.linalg.norm(filters[0])) for run in runs)
    detail, mean, brightness, filled, sums = map(np.concatenate, zip(*parts, strict=True))
    basis, bands, cosines, high_pass = _make_transform(sides)
    spectra = (detail @ basis) ** 2
    # Holes lower the power at every frequency, and scatter some of the block's over all of them.
    powers, scattered = (spectra @ bands).T / filled, (1 / filled - 1) * spectra.mean(axis=1)
    fine, coarse, *others = np.maximum((powers - scattered) / filled, powers / 4)
    if (varying := np.flatnonzero(fine > 1e-20 * mean**2)).size < 4:
        return None

    bins = sort_into_bins(brightness[varying], varying.size // _BLOCKS_PER_BIN)
    order, sizes = np.lexsort((coarse[varying], bins)), np.bincount(bins)
    smoother = order[np.arange(varying.size) < (sizes.cumsum() - sizes // 2)[bins[order]]]
    all_mean, all_fine, *all_low = (
        np.bincount(bins, x[varying]) / sizes for x in (mean, fine, *others[:2])
    )
    kept, bins, sizes = varying[smoother], bins[smoother], sizes - sizes // 2
    # Each block is scaled by its own variance, so that an edge cannot outweigh the rest.
    filtered = detail[kept] @ high_pass
    variances = np.vecdot(filtered, filtered) / np.sum(high_pass**2) + TINY
    skewness = np.bincount(bins, np.vecdot(filtered**2, filtered) / variances**1.5) / sizes
    mean, sums, square, fine, *others = (
        np.bincount(bins, x[kept]) / sizes for x in (mean, sums**2, fine**2, fine, *others)
    )
    low, high = np.split(np.log(np.maximum(others / fine, TINY)) / cosines[:, None], 2)
    error = np.sqrt(np.maximum(square / fine**2 - 1, _GAUSSIAN_SCATTER) * overlap / sizes)

    # Noise has one slope at every brightness, so a bin with more holds texture. If its skewness
    # also rises with the brightness, where that of photons falls, the texture is point sources.
    texture = low.mean(axis=0) - np.quantile(low.mean(axis=0), 0.25) - error
    rise = np.maximum(skewness - np.minimum.accumulate(skewness + SIGNIFICANT * error), 0)
    sources = rise * np.clip(texture.mean() / _TEXTURED, 0, 1)
    error = np.hypot(error, np.maximum(texture, sources / 2))
    # Power that the rougher blocks have in addition is noise too, as far as it has the same slope.
    of_scene = 1.5 * np.maximum(np.mean(all_low - all_fine * (others[:2] / fine), axis=0), 0)
    bias = np.maximum((all_fine - of_scene) / np.interp(all_mean, mean, fine), 1)
    sums = sums / fine if temporal else np.ones(fine.size)
    return Curve(mean, fine, error, skewness, sources, low, high, sums, bias, temporal)


def _cut_blocks(
    run: Pixels, sides: tuple[int, int], overlap: int, filters: Floats
) -> tuple[Floats, ...]:
    """The blocks of a run of frames, after each row of `filters` has been applied in time.

    Returns
    -------
    detail
        A row for each block: its values, less any known pattern of exposure and background.
    mean, brightness
        The mean that sets its variance, and its plain mean over the frames that it was made from.
    filled
        The fraction of it that has data.
    sums
        The sum of its values, scaled so that white noise gives it the variance of one pixel.
    """

    def cut(values: NDArray[Any]) -> Floats:
        down, along = (max(side // overlap, 1) for side in sides)
        blocks = sliding_window_view(values, sides, (1, 2))[:, ::down, ::along]
        return blocks.astype(float, order="C").reshape(len(values), -1, math.prod(sides))

    detail = values = cut(run.counts)
    filled = np.ones(values.shape[1])
    if any(run.exposure.strides + run.background.strides):  # one number has no strides
        known = np.array([cut(run.exposure * ~run.ignored), cut(run.background)])
        # A spike in the exposure or the background would outweigh the rest of its block.
        seen = np.all((known[0] > 0) & (known <= 8 * known.mean(-1, keepdims=True)), axis=(0, 1))
        seen &= seen.mean(axis=-1, keepdims=True) > 0.5
        values, (exposure, background) = values * seen, known * seen
        rates = np.sum(values - background, axis=-1) / np.maximum(exposure.sum(axis=-1), TINY)
        detail = values - background - exposure * rates[..., None]
        filled = np.maximum(seen.mean(axis=-1), TINY)
    means = values.mean(axis=-1) / filled
    brightness = (filters != 0) @ means / np.count_nonzero(filters[0])
    sums = filters @ means * np.sqrt(values.shape[-1] * filled)
    # Flicker changes the sums of all blocks alike, or in proportion to their brightness.
    flicker = np.sqrt(filled)[:, None] * np.vander(means.mean(axis=0) - means.mean(), 2)
    sums -= (flicker @ np.linalg.lstsq(flicker, sums.T)[0]).T
    figures = np.broadcast_arrays(filters**2 @ means, brightness, filled, sums)
    return np.tensordot(filters, detail, 1).reshape(-1, values.shape[-1]), *map(np.ravel, figures)


@cache
def _make_transform(sides: tuple[int, int]) -> tuple[Floats, Floats, Floats, Floats]:
    """The matrices that analyse a block with these `sides`.

    Returns
    -------
    basis
        The cosine transform.
    bands
        Weights that average the power over six bands: fine along both axes; coarse; low along
        the first axis, or the second, and fine along the other; and highest along each axis.
    cosines
        The mean of cos ω in each of the last four bands, less that in the fine one.
    high_pass
        A filter, scaled so that the cubes of its output sum to the third cumulant of the noise.
    """
    basis: Any = np.kron(
        *(np.cos(np.outer(np.arange(n) + 0.5, range(n)) * np.pi / n) for n in sides)
    )
    basis /= np.linalg.norm(basis, axis=0)
    lengths = np.array(sides)[:, None]
    frequencies = np.where(lengths > 1, np.indices(sides).reshape(2, -1) / lengths, 1)  # ω/π
    high = frequencies >= 3 / 8
    fine, low = high.all(axis=0), (frequencies >= 1 / 8) & ~high & high[::-1]
    coarse = ~fine & ~low.any(axis=0) & (np.arange(fine.size) > 0)
    bands = np.array([fine, coarse, *low, *(fine & (frequencies >= 5 / 8))])
    bands = np.where(bands.any(axis=1, keepdims=True), bands, fine)  # an axis may have one pixel
    bands = bands / bands.sum(axis=1, keepdims=True)
    cosines = np.vecdot(bands[2:] - bands[0], np.cos(np.pi * frequencies[[0, 1, 0, 1]]))
    high_pass = basis * (fine | low.any(axis=0)) @ basis.T
    return basis, bands.T, np.where(cosines, cosines, 1), high_pass / np.cbrt(np.sum(high_pass**3))


def sort_into_bins(levels: Floats, most: int) -> Integers:
    """The bin of each of the `levels`. There are up to eight, and no more than `most`.

    They are spaced half by rank and half by value, so that a few bright values have their own.
    """
    order = np.argsort(levels, kind="stable")  # or ties would fall differently on each processor
    rise = np.minimum(levels[order], levels[order[-1 - levels.size // 100]]) - levels[order[0]]
    place = np.arange(levels.size) / levels.size + rise / max(rise[-1], TINY)
    bins = np.zeros(levels.size, int)
    bins[order[1:]] = np.cumsum(np.diff((place * min(most, 8) / 2).astype(int)) > 0)
    return bins


def find_pixel_variance(curve: Curve) -> tuple[Floats, float]:
    """The variance of one pixel in each bin, and the `Noise.correlation`.

    A scene raises the low frequencies too, but only filtered noise keeps falling at the highest.
    So a slope counts only as far as it is significant at both.
    """
    low, high = curve.average(curve.low_slope), curve.average(curve.high_slope)
    margin = SIGNIFICANT * curve.pooled_error
    slopes = np.minimum(low, high + margin) * np.clip(np.minimum(low, 2 * high) / margin - 1, 0, 1)
    # These are the mean powers of the fine band and of all frequencies, over that of a large sum.
    fine, overall = predict_fine_power(slopes), np.prod(np.i0(slopes) / np.exp(slopes))
    # The blocks' sums show correlations that reach further, but also changes in the scene.
    correlation = np.clip(curve.average(curve.sum_power) * fine, 1, overall**-2) / overall
    return curve.power * min(curve.median(curve.selection_bias), 2) * overall / fine, float(
        correlation
    )


def predict_fine_power(slopes: Floats) -> float:
    """The power of the fine band over that of a block's sum, given the slope along each axis."""
    spectra = np.exp(np.outer(slopes, np.cos(np.arange(3, 8) * np.pi / 8) - 1))
    return float(spectra.mean(axis=1).prod())
