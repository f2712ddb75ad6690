"""The spectrum of the noise at each brightness, measured in small blocks of pixels.

Blocks of 8×8 pixels are sorted into bins by brightness, and the half of each bin that has the least
coarse detail gives a spectrum [1]. With several frames it is that of their differences in time, in
which a still scene cancels. The finest frequencies hold the least of the scene, so their power is
taken for the noise. Along each axis its spectrum is taken to be exp(a·cos ω) [2], which gives the
variance of one pixel and that of a sum.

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

CLEAR = 4  # standard errors, or a difference in χ², that chance does not explain
_TEXTURED = 0.2  # a mean excess of a, over the smoothest bins', that surely shows texture


class Curve(NamedTuple):
    """For each bin of brightness, the `mean` value and the `power` of the finest detail.

    Attributes
    ----------
    error
        The relative standard error of the power. It is raised where a bin holds texture.
    skewness, stars
        The skewness of the fine detail, and the part of it that is due to point sources.
    colour, fall
        Two estimates of a for each axis: from the low frequencies, and from the highest.
    sums
        The power of the blocks' sums over `power`, for differences in time. Otherwise it is 1.
    tails
        The factor by which the choice of blocks has lowered the power of heavy-tailed noise.
    """

    mean: Floats
    power: Floats
    error: Floats
    skewness: Floats
    stars: Floats
    colour: Floats
    fall: Floats
    sums: Floats
    tails: Floats

    def average(self, values: Floats) -> Any:
        """The mean of `values` over the bins, weighted by their precision."""
        precision = self.error**-2
        return np.sum(values * precision, axis=-1) / precision.sum()

    def median(self, values: Floats) -> float:
        """Their median, weighted likewise."""
        return float(np.quantile(values, 0.5, weights=self.error**-2, method="inverted_cdf"))

    @property
    def chance(self) -> float:
        """The standard error of such an average, for the logarithm of a power."""
        return float(np.sum(self.error**-2) ** -0.5)


def measure_curve(runs: Sequence[Pixels], temporal: bool) -> Curve | None:
    """The curve of the frames themselves, or of their differences; None if too few blocks vary."""
    frames, *plane = runs[0].counts.shape
    sides = (8, 8) if min(plane) >= 8 else (1, 32) if plane[1] >= plane[0] else (32, 1)
    if (temporal and frames == 1) or np.any(np.less(plane, sides)):
        return None
    overlap = 2 if len(runs) * math.prod(plane) < 2**16 else 1
    taps = np.diff(np.eye(frames), min(frames - 1, 2) * temporal, axis=0)
    parts = (_cut_blocks(run, sides, overlap, taps / np.linalg.norm(taps[0])) for run in runs)
    detail, mean, level, present, shift = map(np.concatenate, zip(*parts, strict=True))
    basis, bands, cosines, high_pass = _make_transform(sides)
    spectra = (detail @ basis) ** 2
    # Holes lower the power at every frequency, and scatter some of the block's over all of them.
    powers, scattered = (
        (spectra @ bands).T / present,
        (1 - present) * spectra.mean(axis=1) / present,
    )
    table = np.vstack([mean, shift**2, np.maximum((powers - scattered) / present, powers / 4)])
    if (used := np.flatnonzero(table[2] > 1e-20 * mean**2)).size < 4:
        return None

    bins, table = sort_into_bins(level[used], used.size // 48), table[:, used]
    order, number = np.lexsort((table[3], bins)), np.bincount(bins)
    calm = order[np.arange(used.size) < (number.cumsum() - number // 2)[bins[order]]]
    sharp, number = detail[used[calm]] @ high_pass, number - number // 2
    # Each block is scaled by its own variance, so that an edge cannot outweigh the rest.
    sharp /= np.sqrt(np.vecdot(sharp, sharp) + TINY)[:, None]
    skewness = np.vecdot(sharp**2, sharp) * np.sum(high_pass**2) ** 1.5
    columns = skewness, np.vecdot(sharp**2, sharp**2), table[2, calm] ** 2, *table[:, calm]
    averages = np.array([np.bincount(bins[calm], x) / number for x in columns])
    (skewness, peaked, square, mean, sums, fine), edges = averages[:6], averages[7:] / averages[5]
    slopes = np.log(np.maximum(edges, TINY)) / cosines[:, None]
    # The power of a block scatters at least as the few pixels do that hold most of it.
    error = np.sqrt(np.maximum(square / fine**2 - 1, 2 * peaked) * overlap / number)

    # Noise has one colour at every brightness, so a bin with more holds texture. If its skewness
    # also rises with the brightness, where that of photons falls, the texture is point sources.
    texture = slopes[:2].mean(axis=0) - np.quantile(slopes[:2].mean(axis=0), 0.25) - error
    rise = np.maximum(skewness - np.minimum.accumulate(skewness + CLEAR * error), 0)
    stars = rise * np.clip(texture.mean() / _TEXTURED, 0, 1)
    error = np.hypot(error, np.maximum(texture, stars / 2))
    # Power that the other blocks have in addition is noise too, as far as it has the same colour.
    level, _, power, _, *low = (np.bincount(bins, row) / np.bincount(bins) for row in table[:6])
    power = power - 1.5 * np.maximum(np.mean(low - power * edges[:2], axis=0), 0)
    tails = np.maximum(power / np.interp(level, mean, fine), 1)
    sums = sums / fine if temporal else np.ones(fine.size)
    return Curve(mean, fine, error, skewness, stars, slopes[:2], slopes[2:], sums, tails)


def _cut_blocks(
    run: Pixels, sides: tuple[int, int], overlap: int, taps: Floats
) -> tuple[Floats, ...]:
    """Five arrays that describe each block, with each row of `taps` applied in time.

    They are its detail, the mean that sets its variance, its mean over all the frames, the fraction
    of it that has data, and its sum.
    """

    def cut(values: NDArray[Any]) -> Floats:
        down, along = (max(side // overlap, 1) for side in sides)
        blocks = sliding_window_view(values, sides, (1, 2))[:, ::down, ::along]
        return blocks.astype(float, order="C").reshape(len(values), -1, math.prod(sides))

    detail = values = cut(run.counts)
    present = np.ones(values.shape[1])
    if any(run.exposure.strides + run.background.strides):
        known = np.array([cut(run.exposure * ~run.ignored), cut(run.background)])
        # A spike in the exposure or the background would outweigh the rest of its block.
        seen = np.all((known[0] > 0) & (known <= 8 * known.mean(-1, keepdims=True)), axis=(0, 1))
        seen &= seen.mean(axis=-1, keepdims=True) > 0.5
        values, (exposure, background) = values * seen, known * seen
        rates = np.sum(values - background, axis=-1) / np.maximum(exposure.sum(axis=-1), TINY)
        detail = values - background - exposure * rates[..., None]
        present = np.maximum(seen.mean(axis=-1), TINY)
    means = values.mean(axis=-1) / present
    level, shift = means.mean(axis=0), taps @ means * np.sqrt(values.shape[-1] * present)
    # Flicker changes the sums of all blocks alike, or in proportion to their level.
    design = np.sqrt(present)[:, None] * np.vander(level - level.mean(), 2)
    shift -= (design @ np.linalg.lstsq(design, shift.T)[0]).T
    each = np.broadcast_arrays(taps**2 @ means, level, present, shift)
    return np.tensordot(taps, detail, 1).reshape(-1, values.shape[-1]), *map(np.ravel, each)


@cache
def _make_transform(sides: tuple[int, int]) -> tuple[Floats, Floats, Floats, Floats]:
    """A block's cosine transform, and weights that average its power over each of six bands.

    The first band is fine along both axes. The second is coarse, and chooses the blocks. The next
    two are low along one axis and fine along the other, and the last two are highest along one
    axis. The third result is the mean of cos ω in each of those four, less that in the fine band.
    The last is a high-pass filter, scaled so that its cubes sum to a third cumulant.
    """
    basis: Any = np.kron(
        *(np.cos(np.outer(np.arange(n) + 0.5, range(n)) * np.pi / n) for n in sides)
    )
    basis /= np.linalg.norm(basis, axis=0)
    lengths = np.array(sides)[:, None]
    heights = np.where(lengths > 1, np.indices(sides).reshape(2, -1) / lengths, 1)  # ω/π
    high = heights >= 3 / 8
    fine, low = high.all(axis=0), (heights >= 1 / 8) & ~high & high[::-1]
    coarse = ~fine & ~low.any(axis=0) & (np.arange(fine.size) > 0)
    bands = np.array([fine, coarse, *low, *(fine & (heights >= 5 / 8))])
    bands = np.where(bands.any(axis=1, keepdims=True), bands, fine)  # an axis may have one pixel
    bands = bands / bands.sum(axis=1, keepdims=True)
    cosines = np.vecdot(bands[2:] - bands[0], np.cos(np.pi * heights[[0, 1, 0, 1]]))
    high_pass = basis * (fine | low.any(axis=0)) @ basis.T
    return basis, bands.T, np.where(cosines, cosines, 1), high_pass / np.cbrt(np.sum(high_pass**3))


def sort_into_bins(levels: Floats, most: int) -> Integers:
    """Up to eight bins, by rank and by value alike, so that a few bright values have their own."""
    order = np.argsort(levels, kind="stable")  # or ties would fall differently on each processor
    rise = np.minimum(levels[order], levels[order[-1 - levels.size // 100]]) - levels[order[0]]
    place = np.arange(levels.size) / levels.size + rise / max(rise[-1], TINY)
    bins = np.zeros(levels.size, int)
    bins[order[1:]] = np.cumsum(np.diff((place * min(most, 8) / 2).astype(int)) > 0)
    return bins


def estimate_variance(curve: Curve) -> tuple[Floats, float]:
    """The variance of one pixel in each bin, and the `Noise.correlation`.

    A scene raises the low frequencies too, but only filtered noise keeps falling at the highest.
    """
    colour, fall, doubt = curve.average(curve.colour), curve.average(curve.fall), curve.chance
    clear = np.clip(np.minimum(colour, 2 * fall) / (CLEAR * doubt) - 1, 0, 1)
    slopes = clear * np.minimum(colour, fall + CLEAR * doubt)
    fine, whole = (
        model_spectrum(slopes)[:, 3:].mean(axis=1).prod(),
        np.prod(np.i0(slopes) / np.exp(slopes)),
    )
    # The blocks' sums show correlations that reach further, but also changes in the scene.
    correlation = np.clip(curve.average(curve.sums) * fine / whole, 1 / whole, 1 / whole**3)
    return curve.power * min(curve.median(curve.tails), 2) * whole / fine, float(correlation)


def model_spectrum(slopes: Floats) -> Floats:
    """The power of a block's eight cosines, relative to the first, for each axis's a."""
    return np.exp(np.outer(slopes, np.cos(np.arange(8) * np.pi / 8) - 1))
