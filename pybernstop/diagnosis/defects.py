"""A mask of the pixels that do not measure the scene: hot, dead and flagged ones."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Booleans, Floats
from pybernstop.diagnosis.ceilings import without_ceiling
from pybernstop.diagnosis.variance import fit_line, spatial_curve
from pybernstop.inputs.noise import COUNTS
from pybernstop.inputs.pixels import as_pixels
from pybernstop.inputs.preparation import Axes, prepare
from pybernstop.model.smoothing import neighbours

_SIGMAS = 5.5  # chance passes this in one pixel of fifty million


def find_defects(frames: ArrayLike, *, axes: Axes = None) -> Booleans:
    """A `mask` of hot, dead and flagged pixels, from dark frames or from data.

    A pixel is hot or dead if its sum over the frames lies 5.5 standard deviations beyond all but
    two of its neighbours, and more abruptly than a blurred spot would. That takes in single rows
    and columns. A row or column without any counts, between lit ones, is dead. A pixel is flagged
    if it is NaN, or at the ceiling of its counter, in most frames.

    In data, a star or a line that is narrower than a pixel looks the same as a defect. Use dark
    frames where there may be any.

    Parameters
    ----------
    frames
        One signal, or a stack of them from one detector. The mask has the shape of one.
    axes
        As for `reconstruct`.

    Examples
    --------
    >>> dark = np.random.default_rng(0).poisson(0.1, (50, 32, 32))
    >>> dark[:, 3, 4] += 2
    >>> np.argwhere(find_defects(dark))
    array([[3, 4]])
    """
    data = prepare(frames, axes)
    signals, stack = data.pixels(), data.stack
    total, taken = np.zeros(stack.shape), np.zeros(stack.shape)
    brightest = np.full(stack.shape, -math.inf)
    for index in np.ndindex(stack.outer):
        frame = without_ceiling(signals.part(index))
        total += frame.counts * ~frame.ignored
        taken += ~frame.ignored
        np.maximum(brightest, frame.counts, out=brightest, where=~frame.ignored)
    flagged = taken <= stack.count / 2
    if flagged.all():
        return data.label_signal(flagged)
    if stack.count > 2:  # a cosmic ray strikes one frame
        total, taken = total - np.where(flagged, 0, brightest), taken - 1
    total *= taken.max() / np.maximum(taken, 1)
    total[flagged] = np.median(total[~flagged])
    return data.label_signal(flagged | _outliers(total) | _dead_lines(total * ~flagged))


def _outliers(total: Floats) -> Booleans:
    """Pixels that leap beyond their third highest neighbour, or their third lowest."""
    from scipy.ndimage import median_filter, rank_filter

    # Where nearly all neighbours are equal, the only variance to be fitted is the defects' own.
    varies = np.mean(np.diff(total.ravel(), append=0) != 0) > 0.1
    curve = spatial_curve(as_pixels(total)) if varies else None
    noise = COUNTS if curve is None else fit_line(curve)[0]
    # Anscombe's transform makes the noise 1, but a pattern of rows or columns may add to that.
    level = 2 * np.sqrt(np.maximum(noise.variance(total) / noise.gain**2, 0) + 3 / 8)
    spread = np.quantile(np.abs(level - median_filter(level, 5, mode="mirror")), 0.9) / 1.645
    ring, rank = neighbours(total.ndim), 1 - 2 * min(total.ndim, 2)
    found, corners = np.zeros(total.shape, bool), np.ix_(*[[0, -1]] * total.ndim)
    for signed in level, -level:
        # Mirrored, a slope at the border is a ridge; repeated, a corner outvotes its neighbours.
        near = rank_filter(signed, rank, footprint=ring, mode="nearest")
        near[corners] = rank_filter(signed, rank, footprint=ring, mode="mirror")[corners]
        flank = near - rank_filter(
            signed, 5**total.ndim // 4, 5, mode="mirror"
        )  # of a blurred spot
        leap = signed - near
        if signed is not level:  # read noise has a longer lower tail than counts: undo the root
            leap *= 1 + (total != 0) * leap / (2 * near)
        found |= leap > np.maximum(_SIGMAS * max(spread, 1), 2 * flank)
    return found


def _dead_lines(total: Floats) -> Booleans:
    """Rows and columns without counts, where the nearest others have too many for chance."""
    found = np.zeros(total.shape, bool)
    for axis in range(total.ndim * (total.ndim > 1)):
        lit = np.count_nonzero(np.moveaxis(total, axis, 0).reshape(total.shape[axis], -1), axis=1)
        if (live := np.flatnonzero(lit)).size:
            after = np.searchsorted(live, np.arange(lit.size))
            sides = lit[live.take([after - 1, after], mode="clip")].min(axis=0)
            np.moveaxis(found, axis, 0)[(lit == 0) & (sides > _SIGMAS**2)] = True
    return found
