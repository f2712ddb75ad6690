"""Arrays as the kernels like them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels.tv import FIELD_BLOCK

LANES = 16  # float32 values in the widest vector


def aligned(size: int, dtype: DTypeLike, values: ArrayLike | None = 0) -> Floats:
    """A flat array of `values` that starts on a cache line, where vector loads are fastest."""
    raw = np.empty(size + LANES, dtype)
    first = -raw.__array_interface__["data"][0] % 64 // raw.itemsize
    array = raw[first : first + size]
    if values is not None:
        array[:] = np.ravel(values)
    return array


def dot(a: Floats, b: Floats) -> float:
    """The sum of a·b. BLAS would start its own threads, and round differently for each number."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def outer(profiles: Iterable[Floats]) -> Floats:
    """The array whose entries are products of one value from the profile of each axis."""
    return np.asarray(reduce(np.multiply.outer, profiles))


def as_field(values: ArrayLike, size: int, dtype: DTypeLike) -> Floats:
    """A scalar or one value a pixel, as the kernels read it (see ``src/fields.pxd``)."""
    return aligned(size if np.ndim(values) else min(size, LANES + FIELD_BLOCK), dtype, values)
