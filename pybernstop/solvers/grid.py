"""The pixels and edges of total variation, its dual variables, and the threading of its kernel."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels import regions
from pybernstop._kernels.tv import FIELD_BLOCK, Sweep
from pybernstop._threads import THREAD_PIXELS, block_size, check_abandoned, map_blocks, thread_map
from pybernstop.model.arrays import LANES, aligned, as_field, from_blocks

_CACHE_BYTES = 1 << 23  # for the iterations that run together; about a core's share of L3 cache
_CALL_WORK = 1 << 27  # pixel updates after which a kernel returns, so that Ctrl-C can act
_BAND = 16  # the fewest rows or planes whose regions are labelled together


class Grid:
    """The pixels of one signal and the edges between neighbours, with a weight on each edge.

    `edge_weights` has, for each axis, an array shaped like ``np.diff`` along that axis.
    """

    def __init__(self, shape: tuple[int, ...], edge_weights: Sequence[Floats] | None = None):
        self.shape, self.size, self.edge_weights = shape, math.prod(shape), edge_weights
        self.axes = [axis for axis, length in enumerate(shape) if length > 1] or [len(shape) - 1]
        self.strides = [math.prod(shape[axis + 1 :]) for axis in self.axes]
        # Each flow is bounded by the weight of its edge. The bounds are always float32, so that the
        # problem stays the same when a solver changes its precision.
        self.bounds = [
            self._make_uniform_bounds(index)
            if edge_weights is None
            else self._make_weighted_bounds(axis, edge_weights[axis])
            for index, axis in enumerate(self.axes)
        ]

    def _make_uniform_bounds(self, index: int) -> Floats:
        if index == 0:  # the kernels stop before the last edges of the first axis
            return as_field(1, self.size, np.float32)
        period, stride = self.strides[index - 1], self.strides[index]
        size = min(self.size, period + FIELD_BLOCK)
        return aligned(size, np.float32, np.arange(size) % period < period - stride)

    def _make_weighted_bounds(self, axis: int, weights: Floats) -> Floats:
        bounds = aligned(self.size, np.float32)
        bounds.reshape(self.shape)[(slice(None),) * axis + (slice(-1),)] = weights
        return bounds

    def variation(self, image: Floats, block: slice) -> float:
        """The total variation along the edges that leave a `block` of a flat float64 image."""
        along = partial(regions.sum_variation, image, block.start, block.stop)
        return sum(map(along, self.strides, self.bounds))


class Flows:
    """The dual variables of TV: one for each edge, no larger than the edge's weight.

    `values` has a flat array for each axis, as does a `start`. Its entry i is the flow from pixel i
    to the next along that axis, and entry i of `entering` is the flow from the one before.
    """

    def __init__(
        self, grid: Grid, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1
    ):
        self.grid, self.dtype, self.workers = grid, np.dtype(dtype), workers
        self._bounds = [
            bound if bound.dtype == dtype else aligned(bound.size, dtype, bound, workers)
            for bound in grid.bounds
        ]
        lead = -(-grid.strides[0] // LANES) * LANES  # padding: no flow enters the first pixels
        self._padded = [aligned(lead + grid.size, dtype, 0, workers) for _ in grid.strides]
        self.values = [padded[lead:] for padded in self._padded]
        self.entering = [p[lead - s : -s] for p, s in zip(self._padded, grid.strides, strict=True)]
        axes = list(zip(grid.strides, self._padded, self._bounds, strict=True))
        self._edges = regions.Edges(grid.size, axes)
        if start:
            for values, old in zip(self.values, start, strict=True):
                values[:] = old
            self.clip_to_bounds()

    def clip_to_bounds(self) -> None:
        """Bring flows that came from another grid within the weights of these edges."""
        if self.grid.edge_weights is not None:
            for values, bound in zip(self.values, self._bounds, strict=True):
                np.clip(values, -bound, bound, out=values)

    def make_kernel(
        self,
        image: Floats,
        steps: Floats,
        weight: float,
        *,
        x_bar: Floats | None = None,
        ahead: Flows | None = None,
        data: Floats | None = None,
        term: object = None,
        blur: tuple[object, ...] | None = None,
    ) -> Sweep:
        """The kernel that `sweep` runs on these flows.

        Given `ahead`, the extrapolated flows, it runs FISTA. Otherwise it takes primal-dual steps,
        on the squared distance from `data` or on a `term`. `steps` is a field of the pixels' steps.
        An edge's step is the longest that is stable with the steps of its two pixels.
        """
        grid, scale = self.grid, 1 / (2 * len(self.values) * weight)

        def choose_edge_steps(stride: int) -> Floats:
            if steps.size < grid.size:
                return as_field(scale / (2 * float(steps[0])), grid.size, self.dtype)

            def longest_stable(block: slice) -> Floats:
                sums, far = steps[block].copy(), steps[block.start + stride : block.stop + stride]
                sums[: far.size] += far
                return scale / sums

            return from_blocks(longest_stable, grid.size, self.dtype, self.workers)

        fields = (
            self._padded,
            (ahead or self)._padded,
            map(choose_edge_steps, grid.strides),
            self._bounds,
        )
        axes = list(zip(grid.strides, *fields, strict=True))
        x_bar = aligned(grid.size, self.dtype, None) if x_bar is None else x_bar
        return Sweep(image, x_bar, steps, axes, weight, data, term, blur)

    def divergence(self, scale: float, block: slice) -> Floats:
        """`scale` times the net flow out of each pixel of a `block`, in float64."""
        return self._edges.compute_divergence(scale, block.start, block.stop)

    def average_regions(self, image: Floats, steps: Floats) -> Floats:
        """`image` in float64, with each region set to its mean weighted by 1/`steps`.

        A region is joined by edges whose flows are within their bounds; see ``src/regions.pyx``.
        """
        size, stride = self.grid.size, self.grid.strides[0]
        labels, out = np.empty(size, np.int32), aligned(size, np.float64, None)
        band = max(block_size(size) // stride, _BAND) * stride

        def label(block: slice) -> Floats:
            return self._edges.label_band(labels, image, steps, block.start, block.stop)

        sums = map_blocks(label, size, self.workers, band)
        firsts = np.cumsum([0, *map(len, sums)])
        means = self._edges.join_bands(
            labels, np.concatenate(sums), np.arange(0, size, band), firsts
        )

        def fill(block: slice) -> None:
            means[firsts[block.start // band] :].take(labels[block], out=out[block], mode="clip")

        map_blocks(fill, size, self.workers, band)
        return out


def make_schedule(
    relaxation: ArrayLike,
    primal: ArrayLike = 1,
    dual: ArrayLike = 1,
    momentum: ArrayLike = 0,
    data: ArrayLike = 1,
) -> Floats:
    """A row of coefficients for each iteration. There is one iteration for each `relaxation`.

    `primal` and `dual` multiply the steps of the pixels and the flows, and `data` divides those of
    the counts' duals. `momentum` is FISTA's.
    """
    rows = np.empty((np.size(relaxation), 5))
    for column, values in zip(rows.T, (primal, dual, relaxation, momentum, data), strict=True):
        column[:] = values
    return rows


def sweep(kernel: Sweep, coefficients: Floats, workers: int) -> None:
    """One iteration for each row from `make_schedule`. The result is the same for any `workers`.

    Each thread runs a batch of iterations on one strip of the image. Near a cut between strips the
    pixels depend on both, so they are updated in a second pass.
    """
    count, slabs = len(coefficients), kernel.slabs
    strips = max(min(workers, kernel.size * count // THREAD_PIXELS, slabs // (16 * kernel.lag)), 1)
    depth = min(max(_CACHE_BYTES // kernel.iteration_bytes, 4), 16)
    batch = max(_CALL_WORK // kernel.size, depth)
    if strips > 1:  # the second pass grows with the batch, and leaves one thread idle
        batch = min(batch, max(slabs // (32 * strips * kernel.lag), 8))
    cuts = [slabs * strip // strips for strip in range(strips + 1)]
    for start in range(0, count, batch):
        check_abandoned()
        rows = coefficients[start : start + batch]
        for spans in (pairwise(cuts), zip(cuts[1:-1], cuts[1:-1], strict=True)):
            if runs := [partial(kernel.run, rows, depth, *span) for span in spans]:
                thread_map(operator.call, runs, strips)
