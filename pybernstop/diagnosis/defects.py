"""Pixels that do not measure the scene: flags, ceilings, blank borders, and hot or dead ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY, Likelihood, count_deviance
from pybernstop.model.smoothing import box_mean

_CHANCE = 30  # a deviance, or squared standard score, that one pixel in twenty million exceeds
_RARE = 0.1  # at most this fraction of the pixels or lines of a working detector is defective
_ABRUPT = 0.1  # optics put more than this fraction of a peak's excess into its neighbours
_RUN = 7  # so many equal pixels in a row are part of a line or an area


def leave_out_defects(pixels: Pixels, noise: Noise | None, *, image: bool = True) -> Pixels:
    """The pixels without no-data values, flags and bad lines; the same object if there are none.

    Saturated pixels are marked, but keep their values. A pile of zeros is a defect only if the
    `noise` could not give it, or is not known yet. Only an `image` has lines and rims.
    """
    values, seen = pixels.counts, pixels.exposure > 0
    if values.dtype == bool or not seen.any():
        return pixels
    low, high = _find_no_data(values, seen), _find_ceiling(values, seen)
    if noise is not None and not (np.any(noise.offset) or np.any(noise.read)):
        low &= values != 0
    lines, borders = np.zeros((2, *values.shape), bool)
    for axis in (-1, -2) if image and values.ndim > 1 else ():
        _mark_bad_lines(pixels, axis, lines, borders)
    if not (bad := (low | high | lines | borders) & seen).any():
        return pixels
    from scipy.ndimage import binary_propagation, maximum_filter

    # Light that saturates some pixels nearly saturates others beside them. A flag has no such rim.
    rim = maximum_filter(~high & (values > 2 * _ABRUPT * values.max()), 3)
    saturated = binary_propagation(high & rim & ~lines, mask=high & ~lines & ~borders) & ~borders
    blank = pixels.blank | _keep_runs(bad & (values == 0) & (borders | ~lines))
    return pixels.without(bad ^ saturated)._replace(ignored=pixels.ignored | bad, blank=blank)


def leave_out_sharp(pixels: Pixels, data: Likelihood, psf: Floats | None) -> Pixels:
    """The pixels without those that are too unlike their neighbours to have come through a `psf`.

    `data` are the same pixels as counts. Without a PSF, the optics are taken to spread light by
    about a pixel, so a narrower star is left out too.
    """
    abrupt = _ABRUPT
    if psf is not None:  # the PSF may be too wide, so its own steepest fall is squared
        core = psf > psf.max() / 2
        near = _sort_neighbours(np.pad(psf, 1), np.pad(core, 1))
        abrupt = min(float(np.min(near[:, psf.ndim] / psf[core])) ** 2, _ABRUPT)
    if not abrupt:
        return pixels
    outliers = _find_outliers(data, abrupt, margin=psf is not None)
    blank = outliers & False if psf is None else _find_blank_areas(data.only(~outliers))
    bad = outliers | blank
    return pixels.without(bad)._replace(blank=pixels.blank | blank) if bad.any() else pixels


def is_noisy(values: NDArray[Any]) -> bool:
    """Whether successive values often differ, as those of a drawing without noise do not."""
    return bool(4 * np.count_nonzero(values[1:] != values[:-1]) > np.count_nonzero(values))


def _find_no_data(values: NDArray[Any], seen: Booleans) -> Booleans:
    """Where the lowest value stands apart from the others, and is rare or forms lines and areas."""
    lowest = float(np.min(values, where=seen, initial=values.max()))
    # Some detectors mark their gaps with −1 and their faulty pixels with −2.
    marks = seen & (values <= (-1 if lowest == -2 else lowest))
    rest = values[seen & ~marks]
    sample, step = _sample_levels(rest)
    number, gap = int(np.count_nonzero(marks)), float(rest.min()) - lowest if step else 0
    if not step or (lowest >= 0 and gap <= 4 * step):
        return np.zeros_like(marks, bool)
    tail = sample[: max(sample.size // 100, 20)]  # of noise, the next values are as far apart
    if gap > 4 * (np.ptp(tail) + step) and number < _RARE * rest.size:
        return np.asarray(marks)
    ends = (np.count_nonzero(np.diff(marks, axis=a)) for a, n in enumerate(marks.shape) if n > 1)
    return np.asarray(marks & (min(ends) * _RUN < 2 * min(number, rest.size)))


def _find_ceiling(values: NDArray[Any], seen: Booleans) -> Booleans:
    """Where the highest value is held by far more pixels than the values just below it.

    A few equal pixels could be stars, unless their value is 2ⁿ − 1, which fills a counter.
    """
    top = float(values.max())
    piled, full = seen & (values == top), int(top) - (top in (2**31, 2**32))  # float32 rounds up
    if (number := np.count_nonzero(piled)) <= _RUN and (full & (full + 1) or top % 1):
        return np.zeros_like(piled, bool)
    sample, step = _sample_levels(rest := values[seen & ~piled])
    span = (top - sample[0]) / 10 if step else 0  # the top tenth of the range tells what to expect
    if span <= step:
        return np.zeros_like(piled, bool)
    expected = (np.count_nonzero(rest >= top - span) + 1) * step / span
    surprise = count_deviance(np.array(number), np.array(expected), math.inf)
    return np.asarray(piled & (number > 2 * expected and surprise > _CHANCE / 2))


def _sample_levels(rest: NDArray[Any]) -> tuple[Floats, float]:
    """A sorted sample of these values, and their least step, which is 0 if they have no noise."""
    sample = np.sort(rest[:: rest.size // 4096 | 1]).astype(float)
    steps = np.diff(np.unique(sample))
    return sample, float(steps.min()) if steps.size and is_noisy(rest) else 0.0


def _mark_bad_lines(pixels: Pixels, axis: int, lines: Booleans, borders: Booleans) -> None:
    """Mark the rows or columns along `axis` that are stuck, or offset from both their neighbours.

    Stuck ones at the edge of the frame are `borders`.
    """
    arrays: Any = pixels.counts, pixels.exposure, pixels.background, pixels.offset, lines, borders
    values, exposure, background, offset, lines, borders = (x.swapaxes(axis, -1) for x in arrays)
    if min((count := values.shape[-2]) * _RARE, values.shape[-1] / _CHANCE) < 1:
        return
    differs = values[..., 1:] != values[..., :-1]
    if any(exposure.strides):  # the edge of a masked area is no change
        differs &= (exposure[..., 1:] > 0) & (exposure[..., :-1] > 0)
    changes = np.count_nonzero(differs, axis=-1)
    lit, live = exposure.sum(axis=-1), changes > 0
    # A line is stuck if it never changes, while the nearest live lines on both sides often do.
    before = np.maximum.accumulate(np.where(live, np.arange(count), -1), axis=-1)
    after = np.minimum.accumulate(np.where(live, np.arange(count), count)[..., ::-1], axis=-1)
    sides = np.stack([before, after[..., ::-1]])
    outside = (sides < 0) | (sides == count)
    rates = np.take_along_axis((changes / np.maximum(lit, TINY))[None], sides % count, -1)
    bad = ~live & (lit * np.min(rates, 0, where=~outside, initial=1e30) > _CHANCE)

    every = np.s_[..., :: max(values.shape[-1] // _CHANCE, 1)]
    light = values[every] - np.maximum(background[every], offset[every])
    light = light / np.where(exposure[every] > 0, exposure[every], np.nan)
    far, near, own, *other = (light[..., i : count - 4 + i, :] for i in range(5))
    leap, flank = np.sum([2 * own - near - other[0], near + other[0] - far - other[1]], axis=-1)
    beyond = (np.sign(leap)[..., None] * np.stack([own - near, own - other[0]]) > 0).all(axis=0)
    bad[..., 2:-2] |= (beyond.mean(axis=-1) > 1 - _RARE) & (abs(flank) < _ABRUPT * abs(leap))

    # If many lines are so, they are part of the scene.
    bad &= bad.mean(axis=-1, keepdims=True) <= _RARE
    lines[bad & ~outside.any(axis=0)] = borders[bad & outside.any(axis=0)] = True


def _find_blank_areas(data: Likelihood) -> Booleans:
    """Runs of zeros whose rims are bright at once. Blurred light would rise gradually."""
    from scipy.ndimage import label

    regions, count = label(_keep_runs((data.counts == 0) & (data.sensitivity > 0)))
    near, far = (data.sensitivity * _average_nearby(data.only(regions == 0), n) for n in (3, _RUN))
    edge = (regions > 0) & (near > 0.5)
    rim, beyond, number = (
        np.bincount(regions[edge], x[edge], count + 1) for x in (near, far, edge)
    )
    surprise = _RUN * count_deviance(0.0 * rim, rim / np.maximum(2 * number, 1), data.dispersion)
    return np.asarray(((surprise > _CHANCE) & (rim > 0.8 * beyond))[regions])


def _find_outliers(data: Likelihood, abrupt: float, margin: bool) -> Booleans:
    """Pixels and small clusters that are far above or below their surroundings, with sharp edges.

    An edge is sharp if a few neighbours of a pixel show less than the fraction `abrupt` of its
    excess. With a `margin`, they are allowed a standard deviation of noise, and the pixel must
    differ from its surroundings by a factor of two.
    """
    from scipy.ndimage import binary_propagation

    level, ndim = _average_nearby(data, 9) - data.offset, data.counts.ndim
    suspects = count_deviance(data.counts, data.mean(level), data.dispersion) > _CHANCE / 3
    rates = np.where(data.sensitivity > 0, data.pointwise(), level)
    own, found = data[suspects], np.zeros(rates.shape, bool)
    low, high = np.quantile(_windows(rates, 9, suspects), [0.25, 0.75], axis=1)
    near = _sort_neighbours(np.where(data.sensitivity > 0, rates, np.nan), suspects)
    scatter = np.sqrt(own.unit_variance(np.maximum(high, data.typical)) / own.sensitivity)
    # No scene has a pit as narrow as a star can be, so a dead pixel need be less abrupt.
    for sign, base, limit, fraction in (1, low, high, abrupt), (-1, high, low, abrupt**0.5):
        outlying, edges = np.zeros((2, *rates.shape), bool)
        expected = np.maximum(own.mean(limit) * 2.0 ** (sign * margin), 0.5)
        far = count_deviance(own.counts, expected, data.dispersion) > _CHANCE
        far &= sign * (own.counts - expected) > 0
        ranked, excess = sign * (near[:, ::sign] - base[:, None]), sign * (rates[suspects] - base)
        sharp = ranked[:, ndim] + margin * scatter < fraction * excess
        edges[suspects] = far & sharp & (2 * excess > ranked[:, -1])
        outlying[suspects] = far & (excess > 4 * (high - low))  # Tukey's "far out"
        found |= binary_propagation(edges, np.ones((3,) * ndim, bool), outlying)
    return found


def _windows(values: Floats, side: int, places: Booleans) -> Floats:
    """A row for each of the `places`, with the values in a box of this `side` around it."""
    boxes = sliding_window_view(np.pad(values, side // 2, "reflect"), (side,) * values.ndim)
    return np.asarray(boxes[places].reshape(-1, side**values.ndim))


def _sort_neighbours(values: Floats, places: Booleans) -> Floats:
    """A row for each of the `places`, with the values that touch it in rising order.

    One that is NaN is taken to equal the centre.
    """
    around = np.delete(_windows(values, 3, places), 3**values.ndim // 2, axis=1)
    return np.sort(np.where(np.isnan(around), values[places][:, None], around), axis=1)


def _keep_runs(marks: Booleans) -> Booleans:
    """Those of the `marks` that lie in a run along any axis."""
    from scipy.ndimage import maximum_filter1d, minimum_filter1d

    middles = (minimum_filter1d(marks, _RUN, axis, mode="constant") for axis in range(marks.ndim))
    runs = [maximum_filter1d(x, _RUN, axis) if x.any() else x for axis, x in enumerate(middles)]
    return np.asarray(np.any(runs, axis=0))


def _average_nearby(data: Likelihood, side: int) -> Floats:
    """The counts for each unit of sensitivity in a box of this `side`; 0 where it has no data."""
    counts, weights = box_mean(data.counts, side), box_mean(data.sensitivity, side)
    return np.asarray(np.maximum(counts, 0) / np.maximum(weights, 1e-6 * weights.max() + TINY))
