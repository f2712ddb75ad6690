"""The variance of the noise at each brightness, and the laws that fit it.

In one signal it is the power of the finest detail in the calmest blocks of each tone [1]. In
repeated frames it is half the squared difference between one and the next.

[1] Colom and Buades (2013), Image Processing On Line 3, 173. doi:10.5201/ipol.2013.45
"""

from __future__ import annotations

import math
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY

_BLOCKS = 1024  # enough for the variance of each tone to a few percent
_TONES = 8
_ROUNDING = 1e-20  # a variance under this share of the squared mean is rounding error
_FEET = np.geomspace(20, 1e-4, 400)  # from a line's foot to the darkest tone, in the data's span
_EXCESSES = np.geomspace(1e-5, 100, 200)  # 1/r


class Curve(NamedTuple):
    """Tone by tone, darkest first: the `variance` at a `mean`, and its relative standard `error`.

    Noise is white, and a scene has more power at lower frequencies: `texture` is the power of
    middle frequencies over that of fine ones, less 1. `least` is nearly the lowest value.
    """

    mean: Floats
    variance: Floats
    error: Floats
    texture: Floats
    skewness: Floats
    least: float

    def part(self, tones: Booleans) -> Curve:
        """Only these tones."""
        columns: tuple[Any, ...] = self[:-1]
        return Curve._make([*(column[tones] for column in columns), self.least])


def spatial_curve(pixels: Pixels, *, repeated: bool = False) -> Curve | None:
    """The curve of one signal, from a bounded sample of blocks; None if none of them varies.

    If `repeated`, it is that of the difference from the repeat, and None if the scene has changed.
    """
    sides = _block_sides(pixels.counts.shape)
    size = math.prod(sides)
    if size < 16:
        return None
    stride = max((pixels.counts.size / size / _BLOCKS) ** (1 / len(sides)), 0.5)
    every = tuple(slice(None, None, math.ceil(stride * side)) for side in sides)
    overlap = max(stride ** -sum(side > 1 for side in sides) / 2, 1)  # blocks share their pixels

    def blocks(values: NDArray[Any]) -> Floats:
        return sliding_window_view(values, sides)[every].astype(float, order="C").reshape(-1, size)

    own = detail = values = blocks(pixels.counts)
    mean, present = values.mean(axis=1), np.ones(len(values))
    if repeated:
        repeat = blocks(pixels.repeat)
        detail, mean = (values - repeat) / math.sqrt(2), (mean + repeat.mean(axis=1)) / 2
        shift = detail.sum(axis=1) ** 2 / size
    if any(pixels.exposure.strides + pixels.background.strides):  # they may vary
        lit = blocks(pixels.exposure)
        present = np.maximum(np.count_nonzero(lit, axis=1), 1) / size
        own = _residuals(values - blocks(pixels.background), lit)
        detail = _residuals(detail, lit) if repeated else own
        mean, values = mean / present, values[lit > 0]
    basis, bands, high_pass = _spectrum(sides)
    power = detail @ basis
    fine, middle, rest = (np.square(power, out=power) @ bands).T / present
    middle += (1 - present) * (rest - fine)  # holes scatter the scene's power over all frequencies
    used = np.flatnonzero((fine > _ROUNDING * mean**2) & (present > 0.3))
    if not used.size or (repeated and not _is_noise(power[used], shift[used], overlap)):
        return None

    tones = _tones(mean[used], used.size // 24)
    if repeated:  # for counts, the sum of two frames tells nothing of their difference but its tone
        rest = np.var(2 * own - math.sqrt(2) * detail, axis=1)
    calm = _lower_halves(rest[used], tones)
    tones, used = tones[calm], used[calm]
    number = np.bincount(tones)
    sharp = own[used] @ high_pass
    squares = sharp**2
    # Each block is scaled by its own spread, so that an edge cannot outweigh the rest.
    spread = squares.sum(axis=1) / np.vdot(high_pass, high_pass) + 1e-100
    columns = (
        mean[used],
        fine[used],
        fine[used] ** 2,
        middle[used],
        np.vecdot(squares, sharp) / spread**1.5,
    )
    mean, fine, square, middle, skewness = (np.bincount(tones, x) / number for x in columns)
    scatter = np.maximum(
        square / fine**2 - 1, 2 / np.count_nonzero(bands[:, 0])
    )  # Gaussian at least
    error = np.sqrt(scatter * overlap / number)
    return Curve(mean, fine, error, middle / fine - 1, skewness, _least(values))


def _residuals(blocks: Floats, exposure: Floats) -> Floats:
    """What an even scene leaves of each block, and 0 where there is no exposure."""
    seen = blocks * (exposure > 0)
    rates = seen.sum(axis=1) / np.maximum(exposure.sum(axis=1), TINY)
    return np.asarray(seen - exposure * rates[:, None])


def _is_noise(power: Floats, shift: Floats, overlap: float) -> bool:
    """Whether the blocks' spectrum is flat, to 8% and chance, and has no `shift` of their means."""
    usual = power.mean(axis=1)
    flat = np.mean(power / usual[:, None], axis=0).std() < 0.08 + 1.5 * math.sqrt(
        2 * overlap / usual.size
    )
    return bool(flat and np.mean(shift / usual) < 3)


def temporal_curve(frames: Pixels) -> Curve | None:
    """The curve of repeated frames, along the first axis; None if no pixel changes."""
    values, seen = frames.counts.astype(float), frames.exposure > 0
    usable = seen[1:] & seen[:-1]
    changes, means = np.diff(values, axis=0), (values[1:] + values[:-1]) / 2
    if not usable.any():
        return None
    guides = _predicted(means, values.sum(axis=0), usable)
    for change, guide, kept in zip(changes, guides, usable, strict=True):
        if kept.sum() > 50:  # enough pixels to tell bleaching or flicker from noise
            kept = kept & _usual(guide, kept, 0.99) & _usual(np.abs(change), kept, 0.999)
            design = np.stack([guide[kept], np.ones(kept.sum())], axis=1)
            change -= np.polyval(np.linalg.lstsq(design, change[kept])[0], guide)
    squares, means = changes[usable] ** 2 / 2, means[usable]
    tones, rows = _tones(guides[usable], squares.size // 200), []
    for tone in range(tones.max() + 1):
        own = np.flatnonzero(tones == tone)
        own = own[squares[own] <= 30 * np.quantile(squares[own], 0.995)]  # not a cosmic ray
        rows.append((means[own].mean(), squares[own].mean(), math.sqrt(3 / own.size), 0, 0))
    curve = Curve._make([*np.array(rows).T, _least(values[seen])])
    varies = curve.variance > _ROUNDING * curve.mean**2
    return curve.part(varies) if varies.any() else None


def _predicted(means: Floats, total: Floats, usable: Booleans) -> Floats:
    """Each pair's mean, up to a constant, by regression on the other frames and on its neighbours.

    Sorted by their own means, pairs would be sorted by their noise too, which biases the slope.
    """
    from scipy.ndimage import uniform_filter

    around = (uniform_filter(total, n, mode="mirror") * n**total.ndim - total for n in (3, 7))
    *clues, means = np.broadcast_arrays(total - 2 * means, *around, means)
    table = np.stack([x[usable][:: means.size // 10**5 | 1] for x in (*clues, means)], axis=1)
    table = np.minimum(table, np.quantile(table, 0.99, axis=0))  # hot pixels have no say
    table -= table.mean(axis=0)
    return np.tensordot(np.linalg.lstsq(table[:, :-1], table[:, -1])[0], clues, 1)


def _usual(values: Floats, among: Booleans, share: float) -> Booleans:
    return np.asarray(values <= np.quantile(values[among], share))


def _block_sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """8×8 in the two longest axes, or 32 along a line."""
    sides, order = [1] * len(shape), sorted(range(len(shape)), key=shape.__getitem__)
    flat = len(shape) > 1 and shape[order[-2]] >= 4
    for axis in order[-1 - flat :]:
        sides[axis] = min(shape[axis], 8 if flat else 32)
    return tuple(sides)


@cache
def _spectrum(sides: tuple[int, ...]) -> tuple[Floats, Floats, Floats]:
    """A block's cosine transform, less its mean, and weights that average its power in three bands.

    The first two hold the fine and the middle frequencies that are clear of the axes, where edges
    and stripes gather. Calm blocks are chosen by the rest, which does not bias those two. Last is
    a filter that drops the lowest frequencies, scaled so that its cubes sum to a third cumulant.
    """
    indices = [np.arange(side) for side in sides if side > 1]
    basis = reduce(np.kron, (np.cos(np.outer(i + 0.5, i) * np.pi / i.size) for i in indices))[:, 1:]
    heights = [(i + 0.5) / i.size for i in indices]
    oblique = reduce(np.minimum.outer, heights).ravel()[1:] > 0.25
    height = reduce(np.add.outer, heights).ravel()[1:] / len(heights)
    fine = oblique & (height > 0.6)
    bands = np.array([fine, oblique & ~fine, ~oblique]).T
    basis /= np.linalg.norm(basis, axis=0)
    high_pass = basis * (height > 0.3) @ basis.T
    return basis, bands / bands.sum(axis=0), high_pass / np.cbrt(np.sum(high_pass**3))


def _tones(means: Floats, most: int) -> Integers:
    """Classes by rank and value alike, so that a few bright pixels have some of their own."""
    order = np.argsort(means, kind="stable")  # or ties would fall differently on each processor
    rising = np.minimum(means[order], means[order[-1 - means.size // 100]]) - means[order[0]]
    place = np.arange(means.size) / means.size + rising / max(rising[-1], TINY)
    classes = (place * (min(most, _TONES) / 2)).astype(int)
    tones = np.zeros(means.size, int)
    tones[order[1:]] = np.cumsum(classes[1:] > classes[:-1])
    return tones


def _lower_halves(values: Floats, classes: Integers) -> Integers:
    """The indices of the lower half of the `values` in each class."""
    order, number = np.lexsort((values, classes)), np.bincount(classes)
    ends = number.cumsum() - number // 2
    return order.compress(np.arange(values.size) < ends[classes[order]])


def _least(values: Floats) -> float:
    sample = values.ravel()[:: values.size // 10_000 | 1]
    return float(np.partition(sample, sample.size // 500)[sample.size // 500])


def _weights(curve: Curve, excess: Floats) -> Floats:
    """Of each tone, for a law that it exceeds by the logarithm `excess`.

    Texture can only add to the variance. So above the law a tone's error grows with its `texture`,
    and one that lies far above adds at most 9 to χ².
    """
    detail = np.clip(curve.texture / 6, 0, 0.3) ** 2 + excess**2 / 9
    return np.asarray(1 / (curve.error**2 + (excess >= 0) * detail))


def fit_line(curve: Curve) -> tuple[Noise, float]:
    """The straight line that fits best, and its χ². It starts from zero if that fits as well."""
    darkest = curve.mean.min()
    offsets = darkest - _FEET * (np.ptp(curve.mean) + math.sqrt(curve.variance[0]))
    offsets = np.append(offsets, 0) if offsets[0] < 0 < darkest else offsets
    slopes = np.log(curve.variance / (curve.mean - offsets[:, None]))
    weights = _weights(curve, np.zeros(1))
    for _ in range(3):
        logs = np.vecdot(weights, slopes) / weights.sum(axis=-1)
        excess = slopes - logs[:, None]
        weights = _weights(curve, excess)
    gains, misfits = np.exp(logs), np.vecdot(weights, excess**2)
    # However strong the read noise, under one value in 500 lies 2.1 gains below the line's foot.
    possible = offsets - 2.1 * gains <= curve.least
    best = np.argmin(np.where(possible, misfits - 2 * (offsets == 0), math.inf))
    gain, offset = gains[best], offsets[best]
    return Noise(gain, max(offset, 0), math.sqrt(gain * max(0, -offset))), float(misfits[best])


def fit_parabola(curve: Curve) -> tuple[float, float]:
    """The r for which μ + μ²/r fits best, and its χ²."""
    excess = np.log(curve.variance / (curve.mean + np.outer(_EXCESSES, curve.mean**2)))
    misfits = np.vecdot(_weights(curve, excess), excess**2)
    return float(1 / _EXCESSES[np.argmin(misfits)]), float(misfits.min())
