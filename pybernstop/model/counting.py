"""Making a detector's rescaled values non-negative and whole, without changing their local sums."""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.model.binning import sum_blocks

_GOLDEN = (5**0.5 - 1) / 2


def remove_negatives(counts: Floats) -> Floats:
    """Non-negative counts with the same sums, over the smallest blocks that allow it.

    Read noise takes dark pixels below zero, and clipping them would add light. So whatever clipping
    adds is taken from the other pixels of a block of side 2, or else of side 4, and so on.
    """
    positive = np.maximum(counts, 0)
    if counts.size == 1 or counts.min() >= 0:
        return positive
    scale = remove_negatives(sum_blocks(counts, 2)) / np.maximum(sum_blocks(positive, 2), 1e-300)
    for axis in range(counts.ndim):
        scale = scale.repeat(2, axis)
    return np.asarray(positive * scale[tuple(map(slice, counts.shape))])


def round_keeping_sums(counts: Floats) -> Floats:
    """Whole numbers that keep the running sum of each row, to within one.

    The learned prior was trained on whole counts, and only whole counts can be split at random.
    """
    # Each row starts from another fraction, so that rounding makes no vertical stripes.
    start = np.arange(counts.size // counts.shape[-1]) * _GOLDEN % 1
    sums = np.cumsum(counts, axis=-1)
    sums += 0.001 + 0.998 * start.reshape(*counts.shape[:-1], 1)
    return np.diff(np.floor(sums, out=sums), axis=-1, prepend=0)
