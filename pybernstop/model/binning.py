"""Blocks of neighbouring pixels: their sums, and the way back to single pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray


def sum_blocks(
    values: NDArray[Any], sides: ArrayLike, dtype: DTypeLike | None = None
) -> NDArray[Any]:
    """The sums over blocks with these `sides`. The last block along an axis may be smaller.

    Examples
    --------
    >>> sum_blocks(np.ones((3, 4)), 2)
    array([[4., 4.],
           [2., 2.]])
    """
    for axis, side in enumerate(np.broadcast_to(sides, values.ndim).tolist()):
        if side > 1:
            along = values.swapaxes(0, axis)
            sums = along[::side].astype(dtype or values.dtype, "K")
            for start in range(1, min(side, len(along))):
                part = along[start::side]
                sums[: len(part)] += part
            values = sums.swapaxes(0, axis)
    return np.asarray(values, dtype)


def fill_blocks(values: NDArray[Any], sides: ArrayLike, shape: Sequence[int]) -> NDArray[Any]:
    """An array of this `shape`, with each block's value in all its pixels.

    Examples
    --------
    >>> fill_blocks(np.array([4, 2]), 2, (3,))
    array([4, 4, 2])
    """
    for axis, side in enumerate(np.broadcast_to(sides, values.ndim).tolist()):
        if side > 1:
            values = values.take(np.arange(shape[axis]) // side, axis)
    return values
