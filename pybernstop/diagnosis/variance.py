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
from dataclasses import replace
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

_SIDE = _BINS = 8
_TO_ZERO = 1.37  # cos 0, less the mean of cos ω over the finest frequencies
DEBUG=False
_LEAD = 4  # a clear difference in χ²
# Each pair runs from no evidence to full evidence, so that no small change flips the result.
_HARMLESS = 0.1, 0.3  # the logarithm of the variance over Poisson's
_DEPARTURE = 0.3, 0.2  # from the spectrum of noise, relative to the excess
_MISFIT = 4, 2.5  # χ² for each bin
_CONTRAST = 1.4, 2  # the variance of the bins' means, over that of chance
_STARS = 1.3, 1.7  # skewness
_TEXTURE = 0.05, 0.08  # 1/r; grass that was sampled without a filter reaches the first
_INEXACT = 0.05  # the relative error of any law of variance
_OFFSET_GRID = np.geomspace(30, 1e-3, 200)  # below the darkest bin, in units of the data's range
_DISPERSION_GRID = np.geomspace(0.01, 1e5, 200)


class Curve(NamedTuple):
    """For each bin of brightness, the `mean` value and the `power` of the finest detail.

    `error` is the relative standard error of the power, which grows where a bin holds texture.
    `sums` is the power of the blocks' sums, relative to `power`. `colour` and `fall` are two
    estimates of a for each axis, from the low frequencies and from the highest.
    """

    mean: Floats
    power: Floats
    error: Floats
    skewness: Floats
    sums: Floats
    colour: Floats
    fall: Floats
    stars: Floats
    tails: float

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
    lowest = float(values.min(initial=0))
    step = find_step(values) if lowest == 0 else 0.0
    found = Diagnosis(Noise(step or 1.0, lowest), dispersion or math.inf)
    if not (is_noisy(values) and (image or not step) and (own := measure_curve(runs, False))):
        return replace(found, reason="The data are too few or too smooth to show their noise.")
    curve = measure_curve(runs, True) or own
    per_pixel, correlation = estimate_correlation(curve, curve is not own)
    mean, variance, error = curve.mean, per_pixel * curve.power, curve.error
    line, misfit = fit_line(mean, variance, error, correlation)
    if not step:
        reason = "The values are negative, or are not multiples of one step, so they are not counts."
        return replace(found, noise=line, reason=reason, mean=mean, variance=variance)

    # Counts have at least Poisson's power at every frequency, whatever the scene.
    excess = np.log(curve.power / (step * mean))
    fall = max(curve.average(curve.fall).max() / 3 - 4 * curve.chance, 0)
    deficit = _ramp(np.min(excess - fall + 4 * error, where=mean > step, initial=0), -0.05, -0.25)
    belief = doubt = lead = strong = 0.0
    if deficit < 1 and dispersion in (None, math.inf):
        logs = np.log(variance / (step * mean + mean**2 / _DISPERSION_GRID[:, None]))
        scores = _score_misfit(logs, error); misfits = scores.sum(axis=1)
        r, lead = float(_DISPERSION_GRID[misfits.argmin()]), misfits.min() - misfit.sum()
        strong = _ramp(1 / r, *_TEXTURE)
        fits = _ramp(min(curve.average(misfit), curve.average(scores[misfits.argmin()])), *_MISFIT)
        belief, doubt = _weigh_excess(own, curve, excess, fits, lead, strong, np.mean(values == 0))
    dispersed = lead < _LEAD * (strong - 0.5) and belief >= deficit and (curve is own or correlation == 1) and doubt > 0
    belief = max(belief, deficit)

    alternative: dict[str, Noise | float] = {"dispersion": r} if dispersed else {"noise": line}
    found = replace(found, alternative=alternative if doubt - belief > 1 / 3 else {})
    reason = "The variance is that of counts, or exceeds it only as a scene's texture does."
    if belief and dispersed:
        found = replace(found, dispersion=r / belief)
        reason = "The variance exceeds that of counts by a constant fraction of the squared mean."
    elif belief:  # under partial belief, a geometric mean with the variance of counts
        between = variance**belief * (step * mean) ** (1 - belief)
        found = replace(found, noise=fit_line(mean, between, error, correlation**belief)[0])
        reason = "The variance follows a straight line, and exceeds that of counts as noise does."
        reason = "The values vary less than counts could." if belief == deficit else reason
    return replace(found, reason=reason, mean=mean, variance=variance)


def _weigh_excess(
    own: Curve, curve: Curve, excess: Floats, fits: float, lead: float, strong: float, zeros: float
) -> tuple[float, float]:
    """How sure it is, from 0 to 1, that an `excess` over Poisson's variance is noise, and how
    possible.

    The `curve` is that of differences in time, or else the frames' `own`. A line fits it better
    than a dispersion by the χ² `lead`. A `strong` excess is more than any natural texture has.
    """
    excess, chance = curve.average(excess), 2 * curve.chance
    fraction = max(1 - math.exp(-excess), TINY)  # of the variance, that would be texture

    def is_slight(departure: float) -> float:
        return _ramp(math.hypot(departure, chance) / fraction, *_DEPARTURE)

    # Bins differ in brightness by chance too. If by more, the scene has dim and bright parts.
    sums = curve.power * (1 if curve is own else curve.sums) / _SIDE**2
    spread = np.cov(curve.mean, aweights=curve.error**-2, bias=True) / curve.average(sums)
    graded = _ramp(spread, *_CONTRAST)
    # In one frame, noise is white along one axis at least, and is skewed as photons are. A grain
    # has less skewness. Point sources have more, and look the same as rare, amplified photons.
    colours = np.minimum(own.average(own.colour), own.average(own.fall) + chance)
    white, skewness = is_slight(np.maximum(colours, -colours / 2).min()), own.average(own.skewness)
    least = max(own.average(np.sqrt(own.power) / own.mean), 5 * own.chance)
    skewed = _ramp(skewness / least, 0.5, 0.8)
    rise = own.stars.mean()
    sparse = _ramp(max(skewness / (1 + max(graded, lead < _LEAD, zeros < 0.1)), 2.4 * rise), *_STARS)
    lawful = max(strong, _ramp(lead / _LEAD + 1.5 * graded, 0.5, 1.25))
    belief, doubt = fits * white * skewed * (1 - sparse) * lawful, fits * max(white, skewed * graded)
    if curve is not own:
        # Between frames of one scene, noise may have any colour. Motion has a colour too, but it
        # changes the blocks' sums by more or less than that colour implies.
        colours = curve.average(curve.colour)
        mismatch = math.log(max(curve.average(curve.sums), TINY)) - _TO_ZERO * colours.clip(0).sum()
        belief = max(belief, graded * max(fits * is_slight(mismatch), is_slight(abs(colours).max())))
    if DEBUG: print(f"e={excess:.2f} white={white:.2f} skewed={skewed:.2f} sk={skewness:.2f} sparse={sparse:.2f} lawful={lawful:.2f} graded={graded:.2f} lead={lead:.1f} fits={fits:.2f} rise={rise:.2f} b={belief:.2f}",colours)
    clear = _ramp(excess - chance, *_HARMLESS)
    return clear * belief, _ramp(excess - chance, *2 * np.array(_HARMLESS)) * max(belief, doubt * (skewness < 5))


def disagree(runs: Sequence[Pixels]) -> bool:
    """Whether no one line gives the variance of every frame to within a quarter."""
    frames = [run.part(np.s_[i : i + 1]) for run in runs for i in range(len(run.counts))]
    curves = [curve for frame in frames if (curve := measure_curve([frame], temporal=False))]
    if len(curves) < 2:
        return False
    line = fit_line(*np.concatenate([curve[:3] for curve in curves], axis=1))[0]

    def miss(curve: Curve, line: Noise) -> float:
        return float(curve.average(abs(np.log(curve.power / line.variance(curve.mean)))))

    return any(miss(c, line) - miss(c, fit_line(*c[:3])[0]) > 0.2 + 3 * c.chance for c in curves)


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
        if (rounded - 1) * common.sum() > 2.5 and not (exact and gaps.min() > 1):
            return rounded
    return float(gaps.sum() / multiples.sum()) if exact else float(whole)


def measure_curve(runs: Sequence[Pixels], temporal: bool) -> Curve | None:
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
    everywhere = np.array([np.bincount(bins, x) / number for x in (mean[used], *powers[used].T)])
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
    # The noise has one colour at every brightness, so a bin with more of it holds texture.
    texture = slopes[:2].mean(axis=0)
    texture -= np.quantile(texture, 0.25) + error
    stars = np.maximum(skewness - np.minimum.accumulate(skewness + 4 * error), 0) * _ramp(texture.mean(), 0, 0.15)
    error = np.hypot(error, np.maximum(texture, stars / 2))
    level, power, _, *low = everywhere[:5]
    texture = np.mean(low - power * np.array(edges[:2]) / fine, axis=0)
    ratios = (power - 1.5 * np.maximum(texture, 0)) / np.interp(level, mean, fine)
    tails = float(np.clip(np.quantile(ratios, 0.5, weights=error**-2, method="inverted_cdf"), 1, 2))
    return Curve(mean, fine, error, skewness, sums / fine, slopes[:2], slopes[2:], stars, tails)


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


def estimate_correlation(curve: Curve, temporal: bool) -> tuple[float, float]:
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
    return float(curve.tails * whole / fine), correlation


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
    return noise, scores[best]


def _score_misfit(logs: Floats, error: Floats) -> Floats:
    """χ² with Cauchy's tails, since texture or hot pixels can spoil a whole bin."""
    return np.asarray(4 * np.log1p(logs**2 / (4 * (error**2 + _INEXACT**2))))


def _ramp(value: float, none: float, full: float) -> float:
    """0 at `none` and 1 at `full`, so that no small change of the `value` flips a decision."""
    return min(max((value - none) / (full - none), 0.0), 1.0)
