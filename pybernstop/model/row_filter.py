"""The tables with which ``src/row_filter.pxd`` convolves an array row by row."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop._kernels.convolve import convolve_rows
from pybernstop._threads import thread_spans
from pybernstop.model.arrays import aligned


class RowFilter(NamedTuple):
    """The fields of the kernel's struct, which ``src/row_filter.pxd`` describes."""

    rows: int
    width: int
    margin: int  # no row reads from further away than this many rows
    lead: int
    starts: Integers
    offsets: Integers
    weights: Floats
    taps: Floats
    shifts: Integers
    extras: Integers

    def apply(self, flat: Floats, workers: int) -> Floats:
        out = aligned(flat.size, flat.dtype, None)
        thread_spans(partial(convolve_rows, self, out, flat), self.rows, self.width, workers)
        return out


def mirrored(index: Any, length: int) -> Any:
    """The pixel that stands at `index` when the array is extended as c b a | a b c."""
    index = index % (2 * length)
    return np.minimum(index, 2 * length - 1 - index)


def row_filter(
    shape: tuple[int, ...],
    mixes: Floats,
    taps: Floats,
    *,
    reflect: bool,
    dtype: np.dtype[Any],
    adjoint: bool,
) -> RowFilter:
    """Convolution with Σ_t mixes[t] ⊗ taps[t]: `mixes` act across rows, and `taps` along them."""
    *leading, width = shape
    rows, (terms, length) = math.prod(leading), taps.shape

    # Across rows it is a sparse matrix, with an entry for each target row and non-zero of a mix.
    term, *places = np.nonzero(mixes)
    targets = np.broadcast_to(np.arange(rows)[:, None], (rows, term.size))
    sources, kept = np.zeros_like(targets), np.ones(targets.shape, bool)
    for axis, (n, place) in enumerate(zip(leading, places, strict=True)):
        index = targets[:, :1] // math.prod(leading[axis + 1 :]) % n
        index = index + mixes.shape[axis + 1] // 2 - place
        sources = sources * n + mirrored(index, n)
        kept &= reflect | ((index >= 0) & (index < n))
    margin = int(np.abs(sources - targets).max())
    if adjoint:
        targets, sources = sources, targets
    keys = (targets * terms + term)[kept]
    order = np.argsort(keys, kind="stable")
    starts = np.searchsorted(keys[order], np.arange(rows * terms + 1))
    weights = np.broadcast_to(mixes[mixes != 0], kept.shape)[kept][order]

    # Along a row the kernel pads with zeros, so taps that read mirrored pixels are listed apart.
    lead, shifts = (length - 1) // 2, np.arange(length)
    near_ends = np.union1d(shifts[:width], width - 1 - shifts[:width])
    output, tap = np.meshgrid(near_ends, shifts)
    reads = output + tap - lead
    beyond = reflect & ((reads < 0) | (reads >= width))
    extras = output[beyond], tap[beyond], mirrored(reads[beyond], width)
    if adjoint:
        lead, extras = length // 2, (extras[2], length - 1 - extras[1], extras[0])
    return RowFilter(
        rows,
        width,
        margin,
        lead,
        starts,
        sources[kept][order] * width,
        np.append(weights, 0).astype(dtype),  # never empty
        (taps if adjoint else taps[:, ::-1]).astype(dtype).ravel(),
        shifts,
        np.column_stack(extras).ravel(),
    )
