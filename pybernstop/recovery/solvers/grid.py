"""The memory layout of the TV kernels, and the sharing of their sweeps between threads."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels import regions
from pybernstop._kernels.tv import FIELD_BLOCK, Sweep
from pybernstop._threads import THREAD_PIXELS, check_abandoned, thread_map
from pybernstop.recovery.model.arrays import LANES, aligned, as_field

_CACHE_BYTES = 1 << 19  # what the iterations in flight may occupy: half of a usual L2 cache
_CALL_WORK = 1 << 27  # pixel updates after which a kernel returns, so that Ctrl-C is heard


class Grid:
    """The pixels of one signal and the edges between neighbours, with a weight on each edge.

    `edge_weights` has, for each axis, an array shaped like ``np.diff`` along that axis.
    """

    def __init__(self, shape: tuple[int, ...], edge_weights: Sequence[Floats] | None = None):
        self.shape, self.size, self.edge_weights = shape, math.prod(shape), edge_weights
        self.axes = axes = [axis for axis, length in enumerate(shape) if length > 1] or [
            len(shape) - 1
        ]
        self.strides = [math.prod(shape[axis + 1 :]) for axis in axes]
        self.slab = max(-(-self.strides[0] // LANES) * LANES, FIELD_BLOCK)
        self.slabs = -(-self.size // self.slab)
        # Single precision in every solve, so that the problem does not depend on the solver's.
        self.bounds = [
            self._uniform_bounds(index)
            if edge_weights is None
            else self._weighted_bounds(axis, edge_weights[axis])
            for index, axis in enumerate(axes)
        ]

    def _uniform_bounds(self, index: int) -> Floats:
        if index == 0:  # the kernels stop before the last edges of the first axis
            return as_field(1, self.size, np.float32)
        period, stride = self.strides[index - 1], self.strides[index]
        bounds = aligned(min(self.size, period + FIELD_BLOCK), np.float32)
        bounds[:] = np.arange(bounds.size) % period < period - stride
        return bounds

    def _weighted_bounds(self, axis: int, weights: Floats) -> Floats:
        bounds = aligned(self.size, np.float32)
        bounds.reshape(self.shape)[(slice(None),) * axis + (slice(-1),)] = weights
        return bounds

    def variation(self, image: Floats) -> float:
        """The total variation of `image`."""
        flat = np.ascontiguousarray(image, np.float64).ravel()
        return sum(map(partial(regions.variation, flat), self.strides, self.bounds))

    def edge_steps(self, steps: float | Floats, scale: float, dtype: DTypeLike) -> list[Floats]:
        """`scale` times the longest flow steps that are stable with these flat pixel `steps`."""
        scale /= 2 * len(self.strides)
        if not isinstance(steps, np.ndarray):
            return [as_field(scale / (2 * steps), self.size, dtype)] * len(self.strides)
        fields = [aligned(self.size, dtype) for _ in self.strides]
        for field, stride in zip(fields, self.strides, strict=True):
            field[:-stride] = scale / (steps[:-stride] + steps[stride:])
        return fields

    def sweep(self, kernel: Sweep, schedule: Floats, itemsize: int, workers: int) -> None:
        """One iteration for each row of `schedule`. The result is the same for any `workers`."""
        slabs = self.slabs
        slab_bytes = (2 + 2 * len(self.strides)) * self.slab * itemsize
        strips = min(workers, self.size * len(schedule) // THREAD_PIXELS, slabs // 8)
        depth = min(max(_CACHE_BYTES // slab_bytes, 4), 16)
        if strips <= 1:
            batch = max(_CALL_WORK // self.size, depth)
            for start in range(0, len(schedule), batch):
                check_abandoned()
                kernel.run(schedule[start : start + batch], depth, 0, slabs)
            return
        # Strips run ahead of their seams as far as their width allows, then the seams catch up.
        cuts = [slabs * strip // strips for strip in range(strips + 1)]
        batch = min(max(_CALL_WORK // self.size, depth), cuts[1] // 2)
        for start in range(0, len(schedule), batch):
            rows = schedule[start : start + batch]
            for spans in (pairwise(cuts), zip(cuts[1:-1], cuts[1:-1], strict=True)):
                runs = [partial(kernel.run, rows, depth, *span) for span in spans]
                thread_map(operator.call, runs, strips)


class Flows:
    """The dual variables of TV: one for each edge, no larger than the edge's weight."""

    def __init__(self, grid: Grid, dtype: DTypeLike, start: Flows | None = None):
        self.grid = grid
        self.bounds = [
            bound if bound.dtype == dtype else aligned(bound.size, dtype, bound)
            for bound in grid.bounds
        ]
        self.padded = [aligned(grid.slab + grid.size, dtype) for _ in grid.strides]
        self.values = [padded[grid.slab :] for padded in self.padded]
        if start is not None:
            for values, old in zip(self.values, start.values, strict=True):
                values[:] = old
            self.confine()

    def confine(self) -> None:
        """Bring flows that came from another grid within the weights of these edges."""
        if self.grid.edge_weights is not None:
            for values, bound in zip(self.values, self.bounds, strict=True):
                np.clip(values, -bound, bound, out=values)

    def kernel(
        self,
        image: Floats,
        probe: Floats,
        steps: float | Floats,
        weight: float,
        *,
        ahead: Flows | None = None,
        data: Floats | None = None,
        term: object = None,
    ) -> Sweep:
        """FISTA with flows `ahead`, or primal-dual steps on squares about `data` or on a `term`."""
        grid = self.grid
        edge_steps = grid.edge_steps(steps, 1 / weight, image.dtype)
        axes = zip(
            grid.strides, self.padded, (ahead or self).padded, edge_steps, self.bounds, strict=True
        )
        pixel_steps = as_field(steps, grid.size, image.dtype)
        return Sweep(image, probe, pixel_steps, list(axes), weight, grid.slab, data, term)

    @property
    def axes(self) -> list[tuple[int, Floats, Floats]]:
        """What the kernels of ``src/regions.pyx`` take."""
        return list(zip(self.grid.strides, self.padded, self.bounds, strict=True))

    def divergence(self, scale: float) -> Floats:
        """`scale` times the net flow out of each pixel, as a flat float64 array."""
        total = np.empty(self.grid.size)
        regions.divergence(total, self.axes, scale)
        return total
