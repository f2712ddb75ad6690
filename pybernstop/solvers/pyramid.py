"""Restriction and prolongation, between a grid and one of half its resolution."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import block_size, map_blocks
from pybernstop.solvers.grid import Flows, Grid


def _slice_along(axis: int, start: int | None, stop: int | None, step: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop, step),)


def _average_pairs(values: Floats, axes: Iterable[int]) -> Floats:
    """The means of pairs along each of the `axes`. An odd last pixel is kept as it is."""
    for axis in axes:
        means, second = (
            values[_slice_along(axis, 0, None, 2)].copy(),
            values[_slice_along(axis, 1, None, 2)],
        )
        paired = means[_slice_along(axis, 0, second.shape[axis], 1)]
        paired += second
        paired *= 0.5
        values = means
    return values


def _map_bands(work: Callable[[slice], Floats | None], fine: Floats, workers: int) -> list[Any]:
    """`work` on bands of the first axis of `fine`, which each start at an even index."""
    row = fine.size // len(fine)
    band = 2 * row * max(block_size(fine.size) // (2 * row), 1)
    return map_blocks(
        lambda b: work(slice(b.start // row, b.stop // row)), fine.size, workers, band
    )


def restrict(values: Floats, workers: int) -> Floats:
    """The image of half the resolution."""
    axes = range(values.ndim)
    return np.concatenate(
        _map_bands(lambda rows: _average_pairs(values[rows], axes), values, workers)
    )


def coarsen_grid(grid: Grid) -> Grid:
    """The grid of half the resolution. An edge has the mean weight of those that it replaces."""
    shape = tuple(-(-length // 2) for length in grid.shape)
    if grid.edge_weights is None:
        return Grid(shape)
    axes = set(range(len(shape)))
    between = (w[_slice_along(axis, 1, None, 2)] for axis, w in enumerate(grid.edge_weights))
    return Grid(shape, [_average_pairs(w, axes - {axis}) for axis, w in enumerate(between)])


def prolong(coarse: Flows, fine: Flows) -> None:
    """Set the `fine` flows by linear interpolation of the `coarse` ones along their own axis."""
    for axis, *flat in zip(coarse.grid.axes, coarse.entering, coarse.values, strict=True):
        entering, leaving = (flows.reshape(coarse.grid.shape) for flows in flat)
        out = fine.values[fine.grid.axes.index(axis)].reshape(fine.grid.shape)
        _prolong_axis(axis, entering, leaving, out, fine.workers)
    fine.clip_to_bounds()


def _prolong_axis(axis: int, entering: Floats, leaving: Floats, out: Floats, workers: int) -> None:
    def fill(rows: slice) -> None:
        # The edge inside a coarse pixel has the mean of what enters and what leaves that pixel.
        coarse = slice(rows.start // 2, (rows.stop + 1) // 2)
        flows = (entering[coarse] + leaving[coarse]) / 2, leaving[coarse]
        for corner in np.ndindex((2,) * out.ndim):
            part = out[rows][tuple(slice(c, None, 2) for c in corner)]
            part[...] = flows[corner[axis]][tuple(map(slice, part.shape))]

    _map_bands(fill, out, workers)
    out[_slice_along(axis, -1, None, 1)] = 0
