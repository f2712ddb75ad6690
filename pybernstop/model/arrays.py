"""Flat arrays as the kernels read them, made a block at a time on several threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels.tv import FIELD_BLOCK
from pybernstop._threads import map_blocks

LANES = 16  # float32 values in the widest vector


def aligned(size: int, dtype: DTypeLike, values: ArrayLike | None = 0, workers: int = 1) -> Floats:
    """A flat array of `values` that starts on a cache line, where vector loads are fastest."""
    raw = np.empty(size + LANES, dtype)
    first = -raw.ctypes.data % 64 // raw.itemsize
    array = raw[first : first + size]
    if values is not None:
        flat = np.asarray(values).reshape(-1)
        map_blocks(
            lambda b: array.__setitem__(b, flat[b] if flat.size > 1 else flat), size, workers
        )
    return array


def from_blocks(
    values: Callable[[slice], ArrayLike], size: int, dtype: DTypeLike, workers: int
) -> Floats:
    """An aligned flat array, given a function for the `values` in each of its blocks."""
    array = aligned(size, dtype, None)
    map_blocks(lambda block: array.__setitem__(block, values(block)), size, workers)
    return array


def as_field(values: ArrayLike, size: int, dtype: DTypeLike) -> Floats:
    """A constant, or one value for each pixel, as in ``src/fields.pxd``."""
    return aligned(size if np.ndim(values) else min(size, LANES + FIELD_BLOCK), dtype, values)


def pixelwise(function: Callable[..., Any], *arrays: float | Floats) -> Floats:
    """`function` of arrays that may be broadcast, with each distinct value computed only once."""
    whole = np.broadcast_arrays(*arrays)
    distinct = (x[tuple(slice(None if step else 1) for step in x.strides)] for x in whole)
    return np.broadcast_to(function(*distinct), whole[0].shape)


def dot(a: Floats, b: Floats) -> float:
    """The sum of a·b. BLAS would start its own threads, and round differently for each number."""
    return float(np.einsum("i,i", a.reshape(-1), b.reshape(-1)))


def outer(profiles: Iterable[Floats]) -> Floats:
    """The array whose entries are products of one value from the profile of each axis."""
    return np.asarray(reduce(np.multiply.outer, profiles))
