"""Pixels that do not measure the scene: flags, ceilings, blank borders, and hot or dead ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats
from pybernstop.inputs.noise import Noise, is_zero_in_the_dark
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY, Likelihood, count_deviance
from pybernstop.model.smoothing import box_mean

_UNLIKELY = 30  # a deviance, or squared standard score, that one pixel in twenty million exceeds
_RARE = 0.1  # at most this fraction of the pixels or lines of a working detector is defective
_SPREAD = 0.1  # optics put more than this fraction of a peak's excess into its neighbours
_STREAK = 7  # so many equal pixels in a row are part of a line or an area
_LINE_SAMPLES = 30  # the pixels of a line that are compared with the lines beside it
_NOWHERE = np.asarray(False)


def leave_out_defects(pixels: Pixels, noise: Noise | None, *, image: bool = True) -> Pixels:
    """The pixels without no-data values, flags and bad lines; the same object if there are none.

    Saturated pixels are marked, but keep their values. A pile of zeros is a defect only if the
    `noise` could not give it, or is not known yet. Only an `image` has lines.
    """
    values, seen = pixels.counts, pixels.exposure > 0
    if values.dtype == bool or not seen.any():
        return pixels
    has_zeros = noise is not None and is_zero_in_the_dark(noise)
    low, high = _find_no_data(values, seen, has_zeros), _find_ceiling(values, seen)
    lines, borders = np.zeros((2, *values.shape), bool)
    for axis in (-1, -2) if image and values.ndim > 1 else ():
        _mark_bad_lines(pixels, axis, lines, borders)
    if not (bad := (lines | borders | low | high) & seen).any():
        return pixels
    from scipy.ndimage import binary_propagation, maximum_filter

    # Light that saturates some pixels also brightens others beside them. A flag has no such rim.
    rim = maximum_filter(~high & (values > values.max() / 5), 3)
    saturated = binary_propagation(high & rim & ~lines, mask=high & ~lines & ~borders) & ~borders
    blank = pixels.blank | _keep_streaks(bad & (values == 0) & (borders | ~lines))
    return pixels.without(bad ^ saturated)._replace(ignored=pixels.ignored | bad, blank=blank)


def leave_out_sharp(pixels: Pixels, data: Likelihood, psf: Floats | None) -> Pixels:
    """The pixels without those that are too unlike their neighbours to have come through a `psf`.

    `data` are the same pixels as counts. Without a PSF, the optics are taken to spread light by
    about a pixel, so a narrower star is left out too.
    """
    spread = _SPREAD
    if psf is not None:  # the PSF may be too wide, so its own steepest fall is squared
        core = psf > psf.max() / 2
        near = _sort_neighbours(np.pad(psf, 1), np.pad(core, 1))
        spread = min(float(np.min(near[:, psf.ndim] / psf[core])) ** 2, _SPREAD)
    if not spread:
        return pixels
    outliers = _find_outliers(data, spread, cautious=psf is not None)
    blank = _NOWHERE if psf is None else _find_blank_areas(data.only(~outliers))
    bad = outliers | blank
    return pixels.without(bad)._replace(blank=pixels.blank | blank) if bad.any() else pixels


def is_noisy(values: NDArray[Any]) -> bool:
    """Whether successive values often differ, as those of a drawing without noise do not."""
    return bool(4 * np.count_nonzero(values[1:] != values[:-1]) > np.count_nonzero(values))


def _find_no_data(values: NDArray[Any], seen: Booleans, has_zeros: bool) -> Booleans:
    """Where the lowest value stands apart from the others, and is rare or forms lines and areas.

    If the detector `has_zeros` among its true values, they are never taken for no data.
    """
    lowest = float((known := values[seen]).min())
    adjoins_the_rest = values.dtype.kind != "f" and lowest >= 0 and int(lowest) + 1 in known
    if adjoins_the_rest or (has_zeros and lowest == 0):
        return _NOWHERE
    # Some detectors mark their gaps with −1 and their faulty pixels with −2.
    marks = seen & (values <= (-1 if lowest == -2 else lowest))
    sample, step = _sample_levels(rest := values[seen & ~marks])
    if not step or ((gap := float(rest.min()) - lowest) <= 4 * step and lowest >= 0):
        return _NOWHERE
    number = known.size - rest.size
    tail = sample[: max(sample.size // 100, 20)]  # in the tail of noise, all values lie far apart
    if gap > 4 * (np.ptp(tail) + step) and number < _RARE * rest.size:
        return np.asarray(marks)
    # Each streak of marks has two ends, so few ends along some axis mean long streaks.
    ends = (np.count_nonzero(np.diff(marks, axis=a)) for a, n in enumerate(marks.shape) if n > 1)
    return np.asarray(marks & (min(ends) * _STREAK < 2 * min(number, rest.size)))


def _find_ceiling(values: NDArray[Any], seen: Booleans) -> Booleans:
    """Where the highest value is held by far more pixels than the values just below it.

    A few equal pixels could be stars, unless their value is 2ⁿ − 1, which fills a counter.
    """
    top = float(values.max())
    piled, bits = seen & (values == top), int(top) - (top in (2**31, 2**32))  # float32 rounds up
    if (number := np.count_nonzero(piled)) <= _STREAK and (bits & (bits + 1) or top % 1):
        return _NOWHERE
    sample, step = _sample_levels(rest := values[seen & ~piled])
    # The top tenth of the range tells how many pixels to expect at one level.
    if not step or (span := (top - sample[0]) / 10) <= step:
        return _NOWHERE
    expected = (np.count_nonzero(rest >= top - span) + 1) * step / span
    deviance = count_deviance(np.array(number), np.array(expected), math.inf)
    return np.asarray(piled & (number > 2 * expected and deviance > _UNLIKELY / 2))


def _sample_levels(values: NDArray[Any]) -> tuple[Floats, float]:
    """A sorted sample of these values, and their least step, which is 0 if they have no noise."""
    sample = np.sort(values[:: values.size // 4096 | 1]).astype(float)
    steps = np.diff(np.unique(sample))
    return sample, float(steps.min()) if steps.size and is_noisy(values) else 0.0


def _mark_bad_lines(pixels: Pixels, axis: int, lines: Booleans, borders: Booleans) -> None:
    """Mark the rows or columns along `axis` that are stuck, or offset from both their neighbours.

    Stuck ones at the edge of the frame are marked in `borders`, and all others in `lines`.
    """
    arrays: Any = pixels.counts, pixels.exposure, pixels.background, pixels.offset, lines, borders
    values, exposure, background, offset, lines, borders = (x.swapaxes(axis, -1) for x in arrays)
    count, length = values.shape[-2:]
    if count * _RARE < 1 or length < _LINE_SAMPLES:
        return
    differs = values[..., 1:] != values[..., :-1]
    if any(exposure.strides):  # the edge of a masked area is no change
        differs &= (exposure[..., 1:] > 0) & (exposure[..., :-1] > 0)
    bad, at_edge = ~differs.any(axis=-1), _NOWHERE
    if bad.any():
        # A constant line is stuck if the nearest varying lines, on both sides, often change.
        before = np.maximum.accumulate(np.where(bad, -1, np.arange(count)), axis=-1)
        after = np.minimum.accumulate(np.where(bad, count, np.arange(count))[..., ::-1], axis=-1)
        sides, dwell = np.stack([before, after[..., ::-1]]), exposure.sum(axis=-1)
        outside, rates = (sides < 0) | (sides == count), differs.sum(-1) / np.maximum(dwell, TINY)
        rates = np.take_along_axis(rates[None], sides % count, -1)
        bad = bad & (dwell * np.min(rates, 0, where=~outside, initial=1e30) > _UNLIKELY)
        at_edge = outside.any(axis=0)

    # A line is offset if nearly all its pixels lie beyond both neighbours, and those neighbours
    # show less of that step, over the lines next to them, than optics would spread there.
    sample = np.s_[..., :: length // _LINE_SAMPLES]
    light = values[sample] - np.maximum(background[sample], offset[sample])
    steps = np.diff(light / np.where(exposure[sample] > 0, exposure[sample], np.nan), axis=-2)
    sums = steps.sum(axis=-1)
    peak, shoulders = sums[..., 1:-2] - sums[..., 2:-1], sums[..., :-3] - sums[..., 3:]
    sign = np.sign(peak)[..., None]
    beyond = (sign * steps[..., 1:-2, :] > 0) & (sign * steps[..., 2:-1, :] < 0)
    bad[..., 2:-2] |= (beyond.mean(axis=-1) > 1 - _RARE) & (abs(shoulders) < _SPREAD * abs(peak))

    # If many lines are so, they are part of the scene.
    bad &= bad.mean(axis=-1, keepdims=True) <= _RARE
    lines[bad & ~at_edge] = borders[bad & at_edge] = True


def _find_blank_areas(data: Likelihood) -> Booleans:
    """Streaks of zeros whose rims are bright at once. Blurred light would rise gradually."""
    from scipy.ndimage import label

    regions, count = label(_keep_streaks((data.counts == 0) & (data.sensitivity > 0)))
    near, far = (
        data.sensitivity * _average_nearby(data.only(regions == 0), n) for n in (3, _STREAK)
    )
    edge = (regions > 0) & (near > 0.5)
    rim, beyond, number = (
        np.bincount(regions[edge], x[edge], count + 1) for x in (near, far, edge)
    )
    deviance = _STREAK * count_deviance(0.0 * rim, rim / np.maximum(2 * number, 1), data.dispersion)
    return np.asarray(((deviance > _UNLIKELY) & (rim > 0.8 * beyond))[regions])


def _find_outliers(data: Likelihood, spread: float, cautious: bool) -> Booleans:
    """Pixels and small clusters that are far above or below their surroundings, with sharp edges.

    An edge is sharp if a few neighbours of a pixel show less than the fraction `spread` of its
    excess. If `cautious`, they are allowed a standard deviation of noise, and the pixel must
    differ from its surroundings by a factor of two.
    """
    from scipy.ndimage import binary_propagation

    level, ndim = _average_nearby(data, 9) - data.offset, data.counts.ndim
    suspects = count_deviance(data.counts, data.mean(level), data.dispersion) > _UNLIKELY / 3
    rates = np.where(data.sensitivity > 0, data.pointwise(), level)
    suspect, found = data[suspects], np.zeros(rates.shape, bool)
    low, high = np.quantile(_windows(rates, 9, suspects), [0.25, 0.75], axis=1)
    near = _sort_neighbours(np.where(data.sensitivity > 0, rates, np.nan), suspects)
    scatter = np.sqrt(suspect.unit_variance(np.maximum(high, data.typical)) / suspect.sensitivity)
    # First hot pixels, then dead ones. A scene may have narrow peaks but hardly narrow holes, so
    # the neighbours of a dead pixel may show more of its deficit.
    for sign, base, limit, fraction in (1, low, high, spread), (-1, high, low, spread**0.5):
        outlying, edges = np.zeros((2, *rates.shape), bool)
        expected = np.maximum(suspect.mean(limit) * 2.0 ** (sign * cautious), 0.5)
        far = count_deviance(suspect.counts, expected, data.dispersion) > _UNLIKELY
        far &= sign * (suspect.counts - expected) > 0
        ranked, excess = sign * (near[:, ::sign] - base[:, None]), sign * (rates[suspects] - base)
        sharp = ranked[:, ndim] + cautious * scatter < fraction * excess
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


def _keep_streaks(marks: Booleans) -> Booleans:
    """Those of the `marks` that lie in a streak along any axis."""
    from scipy.ndimage import maximum_filter1d, minimum_filter1d

    middles = (
        minimum_filter1d(marks, _STREAK, axis, mode="constant") for axis in range(marks.ndim)
    )
    streaks = [
        maximum_filter1d(x, _STREAK, axis) if x.any() else x for axis, x in enumerate(middles)
    ]
    return np.asarray(np.any(streaks, axis=0))


def _average_nearby(data: Likelihood, side: int) -> Floats:
    """The counts for each unit of sensitivity in a box of this `side`; 0 where it has no data."""
    counts, weights = box_mean(data.counts, side), box_mean(data.sensitivity, side)
    return np.asarray(np.maximum(counts, 0) / np.maximum(weights, 1e-6 * weights.max() + TINY))
