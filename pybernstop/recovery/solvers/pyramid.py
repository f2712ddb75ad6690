"""Moving images and flows between a grid and one of half its resolution."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from pybernstop._checks import Floats
from pybernstop.recovery.solvers.grid import Flows, Grid


def _along(axis: int, start: int | None, stop: int | None, step: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop, step),)


def halved(values: Floats, axes: Iterable[int] | None = None) -> Floats:
    """The means of pairs along each of the `axes`. An odd last pixel stands alone."""
    for axis in range(values.ndim) if axes is None else axes:
        means, second = values[_along(axis, 0, None, 2)].copy(), values[_along(axis, 1, None, 2)]
        paired = means[_along(axis, 0, second.shape[axis], 1)]
        paired += second
        paired *= 0.5
        values = means
    return values


def coarser_grid(grid: Grid) -> Grid:
    """The grid of `halved` images; an edge has the mean weight of those that it stands for."""
    shape = tuple(-(-length // 2) for length in grid.shape)
    if grid.edge_weights is None:
        return Grid(shape)
    axes = set(range(len(shape)))
    between = (w[_along(axis, 1, None, 2)] for axis, w in enumerate(grid.edge_weights))
    return Grid(shape, [halved(w, axes - {axis}) for axis, w in enumerate(between)])


def finer_flows(coarse: Flows, fine: Flows) -> None:
    """Set `fine` to flows that carry what `coarse` does, spread evenly within each coarse pixel."""
    for axis, values in zip(coarse.grid.axes, coarse.values, strict=True):
        flows = values.reshape(coarse.grid.shape)
        for other, length in reversed(list(enumerate(fine.grid.shape))):
            doubled = np.empty_like(
                flows, shape=np.multiply(flows.shape, 1 + np.eye(flows.ndim, dtype=int)[other])
            )
            doubled[_along(other, 0, None, 2)] = doubled[_along(other, 1, None, 2)] = flows
            if other == axis:  # inside a coarse pixel, the mean of what enters and what leaves
                doubled[_along(axis, 2, None, 2)] += flows[_along(axis, 0, -1, 1)]
                doubled[_along(axis, 0, None, 2)] *= 0.5
                doubled[_along(axis, length - 1, None, 1)] = 0
            flows = doubled[_along(other, 0, length, 1)]
        fine.values[fine.grid.axes.index(axis)].reshape(flows.shape)[...] = flows
    fine.confine()
