"""Weighted TV denoising: minimise Σ masses/2·(x − data)² + weight·TV(x), for positive masses."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels import regions, tv_line
from pybernstop._kernels.tv import Sweep
from pybernstop.recovery.model.arrays import aligned, as_field
from pybernstop.recovery.solvers.grid import Flows, Grid
from pybernstop.recovery.solvers.iteration import Control, Solution, iterate, relative_gap
from pybernstop.recovery.solvers.pyramid import coarser_grid, finer_flows, halved

_COARSEST = 5000  # pixels, below which a coarse start saves less than it costs


def denoise(
    data: Floats,
    masses: float | Floats,
    weight: float,
    grid: Grid,
    control: Control,
    start: Solution | None = None,
) -> Solution:
    """The minimiser. Clipping it meets bounds on x exactly, since TV treats each level alone."""
    if weight == 0 or data.min() == data.max():
        return Solution(data.astype(np.float64))
    if len(grid.strides) == 1:
        bounds = grid.bounds[0] if grid.bounds[0].size == grid.size else 1.0
        line = denoise_lines(data.reshape(1, -1), masses, np.float64(weight) * bounds)
        return Solution(line.reshape(data.shape))
    flows = getattr(start and start.state, "flows", None)
    return iterate(Cascade(data, masses, weight, grid, control.workers, flows), control)


def denoise_lines(lines: Floats, masses: float | Floats, weights: float | Floats) -> Floats:
    """The exact minimiser for each row of `lines`."""
    length = lines.shape[1]
    return tv_line.denoise_lines(
        np.ascontiguousarray(lines, np.float64),
        np.broadcast_to(np.ravel(masses), length),
        np.broadcast_to(weights, length),
    )


class _Denoiser(ABC):
    """An iteration on flows along the edges; at the end, x = data + weight·div(flows)/masses."""

    first_check, decay = 64, 6.0
    flows: Flows
    kernel: Sweep

    def __init__(
        self,
        data: Floats,
        masses: float | Floats,
        weight: float,
        grid: Grid,
        workers: int = 1,
        start: Flows | None = None,
    ):
        # In units of the data's range and the mean mass, any input fits single precision.
        self.centre = float(data.mean(dtype=np.float64))
        self.data = np.subtract(data, self.centre, dtype=np.float64, order="C").ravel()
        self.unit = float(max(self.data.max(), -self.data.min())) or 1.0
        self.data /= self.unit
        mean_mass = float(np.mean(masses))
        self.masses = masses.ravel() / mean_mass if isinstance(masses, np.ndarray) else 1.0
        self.weight = weight / (self.unit * mean_mass)
        self.grid, self.workers, self.age = grid, workers, 0
        self._checked = np.empty(grid.size)
        self._fields = [as_field(m, grid.size, np.float64) for m in (self.masses, 1 / self.masses)]
        self._allocate(np.float32 if 1e-12 < self.weight < 1e12 else np.float64, start)

    @abstractmethod
    def _allocate(self, dtype: DTypeLike, flows: Flows | None) -> None:
        """Make `flows` and the `kernel` that works on them."""

    @abstractmethod
    def _schedule(self, ages: Floats) -> Floats:
        """The kernel's coefficients for iterations of these `ages`."""

    @abstractmethod
    def _copy_image(self, out: Floats) -> None:
        """Put the current image in a flat float64 array."""

    def refine(self) -> None:
        if self.flows.values[0].dtype != np.float64:
            del self.kernel
            self._allocate(np.float64, self.flows)
        self.age = 0

    def advance(self, count: int) -> None:
        schedule = self._schedule(self.age + np.arange(float(count)))
        self.age += count
        self.grid.sweep(self.kernel, schedule, self.flows.values[0].itemsize, self.workers)

    def assess(self) -> tuple[Floats, float]:
        """The image, with the regions that should be level made so, and its certified gap.

        The image is overwritten by the next call: fresh memory would cost more than the check.
        """
        masses, inverses = self._fields
        bound = regions.dual_value(self.data, inverses, self.flows.axes, self.weight)
        image = self._checked

        def objective(flattened: bool) -> float:
            self._copy_image(image)
            if flattened:
                regions.flatten(image, masses, self.flows.axes)
            misfit = regions.misfit(image, self.data, masses)
            return misfit + self.weight * self.grid.variation(image)

        value = objective(True)
        if value - bound > 1e-3 * bound:  # early on, regions that should be apart are still joined
            plain = objective(False)
            value = plain if plain < value else objective(True)
        image *= self.unit
        image += self.centre
        return image.reshape(self.grid.shape), relative_gap(value, bound, 1e-15 * bound)


class Fista(_Denoiser):
    """Projected gradient ascent on the flows, with momentum (Beck and Teboulle)."""

    def _allocate(self, dtype: DTypeLike, flows: Flows | None) -> None:
        grid = self.grid
        self.flows, ahead = Flows(grid, dtype, flows), Flows(grid, dtype, flows)
        data, probe = aligned(grid.size, dtype, self.data), aligned(grid.size, dtype)
        self.kernel = self.flows.kernel(data, probe, 1 / self.masses, self.weight, ahead=ahead)

    def _schedule(self, ages: Floats) -> Floats:
        schedule = np.ones((ages.size, 4))
        schedule[:, 2] = ages / (ages + 3.5)
        return schedule

    def _copy_image(self, out: Floats) -> None:
        regions.divergence(out, self.flows.axes, self.weight)
        out /= self.masses
        out += self.data


class Cascade(_Denoiser):
    """Over-relaxed primal-dual steps that shorten as they go, from the flows of a coarser image.

    It needs under half of FISTA's iterations: long-range flows cost little on the coarse grid, and
    flows that do not overshoot show sooner where the regions of the minimiser end.
    """

    def _allocate(self, dtype: DTypeLike, flows: Flows | None) -> None:
        grid = self.grid
        data = aligned(grid.size, dtype, self.data)
        self.flows = Flows(grid, dtype, flows)
        if flows is None and grid.size > _COARSEST:
            self._start_from_coarse(data.reshape(grid.shape))
        self.image, probe = aligned(grid.size, dtype), aligned(grid.size, dtype)
        self.kernel = self.flows.kernel(self.image, probe, 1 / self.masses, self.weight, data=data)
        # One endless primal step sets the image to what the flows imply.
        grid.sweep(self.kernel, np.array([[1e30, 0, 0, 1]]), data.itemsize, 1)

    def _start_from_coarse(self, data: Floats) -> None:
        masses = self.masses
        if isinstance(masses, np.ndarray):
            fine = masses.reshape(data.shape)
            masses = halved(fine)
            means = halved(fine * data) / masses
        else:
            means = halved(data)
        coarse = Cascade(means, masses, self.weight / 2, coarser_grid(self.grid), self.workers)
        coarse.advance(60)
        finer_flows(coarse.flows, self.flows)

    def _schedule(self, ages: Floats) -> Floats:
        steps = 2 / (4 + ages)
        schedule = np.column_stack([steps, 1 / steps, np.ones(ages.size), np.full(ages.size, 1.9)])
        schedule[-1, 3] = 1  # a plain step leaves the flows within their bounds
        return schedule

    def _copy_image(self, out: Floats) -> None:
        out[:] = self.image
