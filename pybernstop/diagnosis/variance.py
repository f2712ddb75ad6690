"""The noise model of one channel, from the variance of its values at each brightness.

Blocks of 8×8 pixels are sorted into bins by brightness, and the half of each bin that has the least
coarse detail gives a spectrum [1]. With several frames it is that of their differences in time, in
which a still scene cancels. The finest frequencies hold the least of the scene, so a line is fitted
to their power. Along each axis the spectrum of the noise is taken to be exp(a·cos ω) [2], which
gives the variance of one pixel and that of a sum.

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
from pybernstop.diagnosis.defects import is_noisy
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY

_BINS = 8
_INEXACT = 0.05  # the relative error of any law of variance
_OFFSET_GRID = np.geomspace(30, 1e-3, 200)  # below the darkest bin, in units of the data's range
_DISPERSION_GRID = np.geomspace(0.01, 1e5, 200)


class Curve(NamedTuple):
    """For each bin of brightness, the `mean` value and the `power` of the finest detail.

    `error` is the relative standard error of the power. `colour` and `fall` are two estimates of a
    for each axis, from low and from high frequencies. `sums` is the power of the blocks' sums and
    `coarse` that of their coarse detail, both relative to `power`.
    """

    mean: Floats
    power: Floats
    error: Floats
    skewness: Floats
    sums: Floats
    coarse: Floats
    colour: Floats
    fall: Floats

    def average(self, values: Floats) -> Any:
        """The mean of `values` over the bins, weighted by their precision."""
        return np.average(values, axis=-1, weights=self.error**-2)

    @property
    def chance(self) -> float:
        """The standard error of such an average, for a logarithm of a power."""
        return float(np.sum(self.error**-2) ** -0.5)


def identify_noise(
    runs: Sequence[Pixels], dispersion: float | None, *, image: bool = True
) -> Diagnosis:
    """The noise of these `runs` of successive frames. A `dispersion` that is given is kept."""
    values = np.concatenate([run.counts[run.exposure > 0] for run in runs])
    lowest, step = float(values.min(initial=0)), find_step(values)
    counts = Noise(step or 1.0, min(lowest, 0))
    own = (
        measure_curve(runs, temporal=False)
        if is_noisy(values) and (image or not step or lowest < 0)
        else None
    )
    if own is None:
        reason = "The data are too few or too smooth to show their noise."
        return Diagnosis(counts, dispersion or math.inf, reason=reason)
    curve = measure_curve(runs, temporal=True) or own
    per_pixel, correlation = estimate_correlation(curve, temporal=curve is not own)
    variance = per_pixel * curve.power
    line = fit_line(curve.mean, variance, curve.error, correlation)[0]
    seen: dict[str, Any] = {"mean": curve.mean, "variance": variance}
    if not step or lowest < 0:
        reason = "The values are not counts: they are negative, or not multiples of one step."
        return Diagnosis(line, dispersion or math.inf, reason=reason, **seen)
    poisson = step * curve.mean
    excess = np.log(curve.power / poisson)
    deficit = np.min(excess + 4 * curve.error, where=curve.mean > step, initial=0)
    belief = _ramp(deficit, -0.05, -0.25)
    reason = "The values vary less than counts could."
    if belief < 1 and dispersion in (None, math.inf):
        share = max(1 - math.exp(-curve.average(excess)), 1e-9)
        doubt = math.hypot(max(own.average(own.colour).min(), 0), 2 * own.chance) / share
        skew = own.average(own.skewness)
        belief = max(belief, _ramp(doubt, 0.3, 0.2) * _ramp(skew, 0.05, 0.1) * _ramp(skew, 3, 2))
    if not belief:
        reason = "The variance is that of counts, or exceeds it only as a scene's texture does."
        return Diagnosis(counts, dispersion or math.inf, reason=reason, **seen)
    between = variance**belief * poisson ** (1 - belief)
    noise = fit_line(curve.mean, between, curve.error, correlation**belief)[0]
    return Diagnosis(noise, dispersion or math.inf, reason=reason, **seen)


def disagree(runs: Sequence[Pixels]) -> bool:
    """Whether no one line gives the variance of every frame to within a quarter."""
    frames = [run.part(np.s_[i : i + 1]) for run in runs for i in range(len(run.counts))]
    curves = [curve for frame in frames if (curve := measure_curve([frame], temporal=False))]
    if len(curves) < 2:
        return False
    line = fit_line(*np.concatenate([curve[:3] for curve in curves], axis=1))[0]
    misses = (abs(np.log(c.power / line.variance(c.mean))) - 2 * c.error for c in curves)
    return any(np.median(miss) > math.log(1.25) for miss in misses)


def find_step(values: NDArray[Any]) -> float:
    """The step between values that could be scaled counts, even rounded ones; otherwise 0."""
    sample = values[:: values.size // 2**15 | 1]
    levels, number = np.unique(sample, return_counts=True)
    whole = np.sum(number[levels % 1 == 0]) >= 0.9 * sample.size  # the rest were interpolated
    if levels.size < 2 or np.count_nonzero(sample) < 20 or not is_noisy(values):
        return float(whole)
    gaps, common = np.diff(levels.astype(float)), np.minimum(number[1:], number[:-1]) >= 8
    multiples = np.rint(gaps / gaps.min())
    exact = 2 * levels.size <= sample.size and np.all(abs(gaps / gaps.min() / multiples - 1) < 0.01)
    if whole and common.any():  # no level is missing by chance between two common ones
        rounded = float(np.mean(gaps[common & (gaps <= gaps[common].min() + 1)]))
        if rounded > 1.05 and not (exact and gaps.min() > 1):
            return rounded
    return float(gaps.sum() / multiples.sum()) if exact else float(whole)


def measure_curve(runs: Sequence[Pixels], *, temporal: bool) -> Curve | None:
    """The curve of the frames themselves, or of their differences; None if too few blocks vary."""
    frames, *plane = runs[0].counts.shape
    sides = (8, 8) if min(plane) >= 8 else (1, 32) if plane[1] >= plane[0] else (32, 1)
    if (temporal and frames == 1) or np.any(np.less(plane, sides)):
        return None
    overlap = 2 if len(runs) * math.prod(plane) < 2**16 else 1
    taps = np.diff(np.eye(frames), (frames - 1) * temporal, axis=0)
    taps /= np.linalg.norm(taps, axis=1, keepdims=True)
    parts = (_cut_blocks(run, sides, overlap, taps) for run in runs)
    detail, mean, level, present, shift = map(np.concatenate, zip(*parts, strict=True))
    basis, bands, cosines, high_pass = _make_transform(sides)
    powers = (detail @ basis) ** 2 @ bands / present[:, None]
    used = np.flatnonzero(powers[:, 0] > 1e-20 * mean**2)
    if used.size < 4:
        return None

    bins = sort_into_bins(level[used], used.size // 48)
    order, number = np.lexsort((powers[used, 1], bins)), np.bincount(bins)
    calm = order[np.arange(used.size) < (number.cumsum() - number // 2)[bins[order]]]
    bins, used = bins[calm], used[calm]
    sharp = detail[used] @ high_pass
    squares = sharp**2
    # Each block is scaled by its own variance, so that an edge cannot outweigh the rest.
    skewness = np.vecdot(squares, sharp) / (squares.sum(axis=1) / np.sum(high_pass**2)) ** 1.5
    columns = mean[used], skewness, shift[used] ** 2, powers[used, 0] ** 2, *powers[used].T
    number = np.bincount(bins)
    mean, skewness, sums, square, fine, coarse, *edges = (
        np.bincount(bins, column) / number for column in columns
    )
    scatter = np.maximum(square / fine**2 - 1, 2 / np.count_nonzero(bands[:, 0]))
    slopes = np.log(np.maximum(edges / fine, TINY)) / cosines[:, None]
    error = np.sqrt(scatter * overlap / number)
    return Curve(mean, fine, error, skewness, sums / fine, coarse / fine, slopes[:2], slopes[2:])


def _cut_blocks(
    run: Pixels, sides: tuple[int, int], overlap: int, taps: Floats
) -> tuple[Floats, ...]:
    """Of each block, with each row of `taps` applied in time: its detail, the mean that sets its
    variance, its mean over all frames, the fraction of it that has data, and its sum."""

    def cut(values: NDArray[Any]) -> Floats:
        down, along = (max(side // overlap, 1) for side in sides)
        blocks = sliding_window_view(values, sides, (1, 2))[:, ::down, ::along]
        return blocks.astype(float, order="C").reshape(len(values), -1, math.prod(sides))

    values = cut(run.counts)
    detail, present = values, np.ones(values.shape[1])
    if any(run.exposure.strides + run.background.strides):
        exposure, background = cut(run.exposure), cut(run.background)
        seen = (exposure > 0) & ~cut(run.ignored).astype(bool)
        for known in exposure, background:  # a spike in either would outweigh its block
            seen &= known <= 8 * known.mean(axis=-1, keepdims=True)
        seen = seen.all(axis=0)
        seen &= seen.mean(axis=-1, keepdims=True) > 0.5
        values, exposure = values * seen, exposure * seen
        light, present = values - background * seen, np.maximum(seen.mean(axis=-1), TINY)
        rates = light.sum(axis=-1) / np.maximum(exposure.sum(axis=-1), TINY)
        detail = light - exposure * rates[..., None]
    means = values.mean(axis=-1) / present
    level, shift = means.mean(axis=0), taps @ means * np.sqrt(values.shape[-1] * present)
    # Flicker changes the sums of all blocks in proportion to their level, or alike.
    design = np.sqrt(present)[:, None] * np.stack([level - level.mean(), level * 0 + 1], axis=1)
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
    indices = [np.arange(side) for side in sides]
    basis = np.kron(*(np.cos(np.outer(i + 0.5, i) * np.pi / i.size) for i in indices))
    basis /= np.linalg.norm(basis, axis=0)
    heights = np.reshape(np.meshgrid(*(i / i.size for i in indices), indexing="ij"), (2, -1))
    heights[np.equal(sides, 1)] = 1
    high = heights >= 3 / 8
    fine, low = high.all(axis=0), (heights >= 1 / 8) & ~high & high[::-1]
    coarse = ~fine & ~low.any(axis=0) & (np.arange(fine.size) > 0)
    bands = np.array([fine, coarse, *low, *(fine & (heights >= 5 / 8))], float)
    bands[~bands.any(axis=1)] = fine
    bands /= bands.sum(axis=1, keepdims=True)
    cosines = np.vecdot(bands[2:] - bands[0], np.cos(np.pi * heights[[0, 1, 0, 1]]))
    high_pass = basis * (fine | low.any(axis=0)) @ basis.T
    cosines[abs(cosines) < 1e-9] = 1  # along an axis of one pixel
    return basis, bands.T, cosines, high_pass / np.cbrt(np.sum(high_pass**3))


def sort_into_bins(levels: Floats, most: int) -> Integers:
    """Bins by rank and by value alike, so that a few bright values have some of their own."""
    order = np.argsort(levels, kind="stable")  # or ties would fall differently on each processor
    rise = np.minimum(levels[order], levels[order[-1 - levels.size // 100]]) - levels[order[0]]
    place = np.arange(levels.size) / levels.size + rise / max(rise[-1], TINY)
    bins = np.zeros(levels.size, int)
    bins[order[1:]] = np.cumsum(np.diff((place * min(most, _BINS) / 2).astype(int)) > 0)
    return bins


def estimate_correlation(curve: Curve, *, temporal: bool) -> tuple[float, float]:
    """The variance of one pixel over the curve's power, and the `Noise.correlation`.

    A scene raises the low frequencies too, but only filtered noise keeps falling at the highest.
    """
    colour, fall = curve.average(curve.colour), curve.average(curve.fall)
    slopes = np.minimum(colour, fall + 4 * curve.chance)
    slopes *= [_ramp(slope / curve.chance, 4, 8) for slope in np.minimum(colour, 2 * fall)]
    spectra = np.exp(np.outer(slopes, np.cos(np.arange(8) * np.pi / 8)))
    fine, whole = spectra[:, 3:].mean(axis=1).prod(), np.i0(slopes).prod()
    correlation = float(np.exp(slopes.sum()) / whole)
    if temporal:  # the blocks' sums show correlations that reach further, but motion too
        measured = curve.average(curve.sums) * fine / whole
        correlation = float(np.clip(measured, correlation, correlation**3))
    return float(whole / fine), correlation


def fit_line(
    mean: Floats, variance: Floats, error: Floats, correlation: float = 1.0
) -> tuple[Noise, float]:
    """The line through the `variance`, and its χ². It starts from zero if that fits as well."""
    darkest = mean.min()
    offsets = darkest - _OFFSET_GRID * (np.ptp(mean) + math.sqrt(variance[mean.argmin()]))
    offsets = np.append(offsets, 0) if darkest > 0 else offsets
    logs = np.log(variance / (mean - offsets[:, None]))
    scores = np.zeros(logs.shape)
    for _ in range(3):
        gains = np.average(logs, 1, np.exp(-scores / 4) / (error**2 + _INEXACT**2))
        scores = _score_misfit(logs - gains[:, None], error)
    best = np.argmin(scores.sum(axis=1) - 2 * (offsets == 0))
    gain, offset = math.exp(gains[best]), offsets[best]
    noise = Noise(gain, max(offset, 0), math.sqrt(gain * max(0, -offset)), correlation)
    return noise, float(scores[best].sum())


def _score_misfit(logs: Floats, error: Floats) -> Floats:
    """χ² with Cauchy's tails, since texture or hot pixels can spoil a whole bin."""
    return np.asarray(4 * np.log1p(logs**2 / (4 * (error**2 + _INEXACT**2))))


def _ramp(value: float, none: float, full: float) -> float:
    """0 at `none` and 1 at `full`, so that no small change of the `value` flips a decision."""
    return min(max((value - none) / (full - none), 0.0), 1.0)
