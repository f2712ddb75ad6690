"""TV denoising: minimise Σ w/2·(x − data)² + weight·TV(x), for positive data weights w.

References
----------
Chambolle and Pock (2011), J. Math. Imaging Vis. 40, 120. doi:10.1007/s10851-010-0251-1
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels import tv_line
from pybernstop._threads import map_blocks, thread_pool
from pybernstop.model.arrays import aligned, as_field, dot, from_blocks
from pybernstop.solvers.grid import Flows, Grid, make_schedule, sweep
from pybernstop.solvers.iteration import Control, Solution, WarmStart, iterate, relative_gap
from pybernstop.solvers.pyramid import coarsen_grid, prolong, restrict

_COARSEST = 5000  # pixels, below which a coarse start saves less than it costs


def denoise_tv(
    data: Floats,
    data_weights: float | Floats,
    weight: float,
    grid: Grid,
    control: Control,
    start: Solution | None = None,
) -> Solution:
    """The minimiser. Under bounds on x, the exact minimiser is this one, clipped to them."""
    if weight == 0:
        return Solution(data.astype(np.float64))
    if len(grid.strides) == 1:
        bounds = grid.bounds[0] if grid.bounds[0].size == grid.size else 1.0
        line = denoise_lines(data.reshape(1, -1), data_weights, np.float64(weight) * bounds)
        return Solution(line.reshape(data.shape))
    flows = () if start is None else start.state.duals
    with thread_pool(control.workers):
        solver = Multilevel(data, data_weights, weight, grid, control.workers, flows)
        return iterate(solver, control)


def denoise_lines(lines: Floats, data_weights: float | Floats, weights: float | Floats) -> Floats:
    """The exact minimiser for each row of `lines`."""
    length = lines.shape[1]
    return tv_line.denoise_lines(
        np.ascontiguousarray(lines, np.float64),
        np.broadcast_to(np.ravel(data_weights), length),
        np.broadcast_to(weights, length),
    )


class Multilevel:
    """Accelerated, over-relaxed primal-dual steps, starting from the flows of a coarser image.

    Long-range flows converge in fewer and cheaper steps on the coarse grid. At the minimum,
    x = data + weight·div(flows)/w.
    """

    first_check, decay = 64, 6.0

    def __init__(
        self,
        data: Floats,
        data_weights: float | Floats,
        weight: float,
        grid: Grid,
        workers: int = 1,
        start: Sequence[Floats] = (),
    ):
        self.grid, self.workers, self.iterations = grid, workers, 0
        flat = data.reshape(-1)

        def extent(block: slice) -> tuple[float, ...]:
            return flat[block].min(), flat[block].max(), flat[block].sum(dtype=np.float64)

        # In units of the data's range and their mean weight, any input fits single precision.
        lows, highs, sums = np.array(map_blocks(extent, grid.size, workers), np.float64).T
        self.centre = np.clip(sums.sum() / grid.size, lows.min(), highs.max())
        self.unit = max(highs.max() - self.centre, self.centre - lows.min()) or np.float64(1)
        self.data = from_blocks(
            lambda block: (flat[block] - self.centre) / self.unit, grid.size, np.float64, workers
        )
        mean_weight = float(np.mean(data_weights))
        self.weighted = np.ndim(data_weights) > 0
        self.data_weights = np.reshape(data_weights, -1) / mean_weight
        self.weight = weight / float(self.unit * mean_weight)
        self._allocate(np.float32 if 1e-12 < self.weight < 1e12 else np.float64, start)

    def _allocate(self, dtype: DTypeLike, flows: Sequence[Floats]) -> None:
        grid, workers = self.grid, self.workers
        data = aligned(grid.size, dtype, self.data, workers)
        self.flows = Flows(grid, dtype, flows, workers)
        if not flows and grid.size > _COARSEST:
            self._start_from_coarse(data.reshape(grid.shape))
        self.steps = as_field(1 / self.data_weights if self.weighted else 1, grid.size, dtype)
        self.image = aligned(grid.size, dtype, 0, workers)
        self.kernel = self.flows.make_kernel(self.image, self.steps, self.weight, data=data)
        # A primal step of infinite length sets x = data + weight·div(flows)/w.
        sweep(self.kernel, make_schedule([1], primal=1e30, dual=0), workers)

    def _start_from_coarse(self, data: Floats) -> None:
        weights: float | Floats = 1.0
        if self.weighted:
            fine = self.data_weights.reshape(data.shape)
            weights = restrict(fine, self.workers)
            means: Floats = restrict(fine * data, self.workers) / weights
        else:
            means = restrict(data, self.workers)
        coarse = Multilevel(means, weights, self.weight / 2, coarsen_grid(self.grid), self.workers)
        coarse.advance(60)
        prolong(coarse.flows, self.flows)

    def use_double_precision(self) -> None:
        if self.flows.dtype != np.float64:
            del self.kernel
            self._allocate(np.float64, self.flows.values)
        self.iterations = 0

    def advance(self, count: int) -> None:
        steps, relaxation = 2 / (4 + self.iterations + np.arange(count)), np.full(count, 1.9)
        relaxation[-1] = 1  # a step without over-relaxation leaves the flows within their bounds
        sweep(self.kernel, make_schedule(relaxation, steps, 1 / steps), self.workers)
        self.iterations += count

    def measure_gap(self) -> tuple[Floats, float]:
        """The image, with each flat region set to its mean, and a bound on its relative gap."""
        size, workers = self.grid.size, self.workers

        def dual_value(block: slice) -> float:
            outflow = self.flows.divergence(self.weight, block)
            shift = outflow / self.data_weights[block] if self.weighted else outflow
            return -dot(outflow, self.data[block]) - dot(outflow, shift) / 2

        bound = sum(map_blocks(dual_value, size, workers))
        image = self.flows.average_regions(self.image, self.steps)
        value = self._objective(image)
        if value - bound > 1e-3 * bound:  # early on, regions that should be apart are still joined
            plain = aligned(size, np.float64, self.image, workers)
            if (other := self._objective(plain)) < value:
                image, value = plain, other

        def restore_units(block: slice) -> None:
            image[block] *= self.unit
            image[block] += self.centre

        map_blocks(restore_units, size, workers)
        return image.reshape(self.grid.shape), relative_gap(value, bound, 1e-15 * bound)

    def warm_start(self) -> WarmStart:
        return WarmStart(self.flows.values)

    def _objective(self, image: Floats) -> float:
        def part(block: slice) -> float:
            residual = image[block] - self.data[block]
            weighted = residual * self.data_weights[block] if self.weighted else residual
            return dot(residual, weighted) / 2 + self.weight * self.grid.variation(image, block)

        return sum(map_blocks(part, self.grid.size, self.workers))
