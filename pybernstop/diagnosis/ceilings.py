"""Pixels at the ceiling of their counter: flags for a gap or a fault, and saturated light."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Booleans
from pybernstop.inputs.pixels import Pixels

_SPILL = 1 / 256  # optics spill more than this share of a saturated spot's value onto its rim
_BAND = 0.25  # a gap between modules is narrower than this share of the frame, and its rim darker
_SURPRISE = 14  # twice the logarithm of a likelihood ratio that chance passes once in 10,000 times


def without_ceiling(pixels: Pixels) -> Pixels:
    """With the flagged ones left out and the saturated ones marked; the same object if none."""
    marks, piled = _negative_marks(pixels.counts), _piled(pixels.counts)
    if marks is piled is None:
        return pixels
    saturated = False if piled is None else _lit(pixels.counts, piled)
    found = np.any([pixels.ignored, *(x for x in (marks, piled) if x is not None)], axis=0)
    return pixels if found.all() else pixels.without(found ^ saturated)._replace(ignored=found)


def _piled(values: NDArray[Any]) -> Booleans | None:
    """Where the values are at their top, if that is a ceiling and has many more than its share.

    A ceiling is 2ⁿ − 1 with n ≥ 4, or with n ≥ 8 and shifted to higher bits.
    """
    top = values.max()
    full = int(top) - (values.dtype == np.float32 and top in (2**31, 2**32))  # these round up
    step = full & -full  # the lowest bit that is set
    if top < 15 or top % 1 or (full + step) & full or full // step < (15 if step == 1 else 255):
        return None
    piled = values == top
    rest, number = values[~piled], np.count_nonzero(piled)
    levels = max(full // step // 10, 1)  # the top tenth of the range tells how many to expect
    expected = (np.count_nonzero(rest >= full - levels * step) + 1) / levels
    surprise = 2 * (number * math.log(number / expected) - number + expected)
    if not rest.size or number <= 2 * expected or surprise <= _SURPRISE:
        return None
    # Counts that were stretched to fill the range reach its top too, but in wide and even steps.
    gaps = np.diff(np.unique(rest).astype(float), append=float(top))
    multiples = gaps / gaps.min()
    even = multiples[-1] < 20 and np.all(abs(multiples - np.rint(multiples)) < 0.1)
    return None if even and gaps.min() > 4 * step else piled


def _lit(values: NDArray[Any], piled: Booleans) -> Booleans:
    """Those regions of `piled` whose rims show light. The rest are flags."""
    from scipy.ndimage import find_objects, label, maximum_filter

    regions, count = label(piled)
    shares = np.where(piled, -1, np.maximum(values / float(values.max()), 0))
    beside = maximum_filter(shares.astype(np.float32), 3)
    rims = piled & (beside >= 0)
    light = np.bincount(regions[rims], beside[rims]) / np.maximum(np.bincount(regions[rims]), 1)
    lit = light >= _SPILL
    for region, box in enumerate(find_objects(regions) if count < 1000 else (), 1):
        sides = np.divide([side.stop - side.start for side in box], values.shape)
        lit[region] &= sides.max() < 1 or max(sides.min(), light[region]) >= _BAND
    return np.asarray(piled & lit[regions])


def _negative_marks(values: NDArray[Any]) -> Booleans | None:
    """Lines of one or two negative whole numbers, with which some detectors mark their gaps."""
    if values.dtype.kind != "i" or (lowest := values.min()) >= 0:
        return None
    marks = values < 0
    if np.any(values[marks] > lowest + 1):
        return None
    inside = max(
        np.count_nonzero(marks & np.roll(marks, 1, axis) & np.roll(marks, -1, axis))
        for axis in range(values.ndim)
        if values.shape[axis] > 1 or values.size == 1
    )
    return marks if inside > 0.7 * np.count_nonzero(marks) else None
