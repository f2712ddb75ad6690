"""Weighted TV denoising, by FISTA on the dual problem (Beck and Teboulle)."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels import tv_line
from pybernstop.recovery.grid import Flows, Grid, aligned, dot
from pybernstop.recovery.iteration import Control, Solution, iterate, relative_gap


def denoise(
    data: Floats,
    masses: float | Floats,
    weight: float,
    grid: Grid,
    control: Control,
    start: Solution | None = None,
) -> Solution:
    """Minimise Σ masses/2·(x − data)² + weight·TV(x), for positive masses.

    Bounds on x are met exactly by clipping this minimiser, since TV treats each level set alone.
    """
    if weight == 0 or data.min() == data.max():
        return Solution(data.astype(np.float64))
    if len(grid.strides) == 1:
        bounds = grid.bounds[0] if grid.bounds[0].size == grid.size else 1.0
        line = denoise_lines(data.reshape(1, -1), masses, np.float64(weight) * bounds)
        return Solution(line.reshape(data.shape))
    flows = None if start is None or start.state is None else start.state.flows
    return iterate(Fista(data, masses, weight, grid, control.workers, flows), control)


def denoise_lines(lines: Floats, masses: float | Floats, weights: float | Floats) -> Floats:
    """The exact minimiser for each row of `lines`."""
    length = lines.shape[1]
    return tv_line.denoise_lines(
        np.ascontiguousarray(lines, np.float64),
        np.broadcast_to(np.ravel(masses), length),
        np.broadcast_to(weights, length),
    )


class Fista:
    """Projected ascent on the flows, with momentum; x = data + weight·div(flows)/masses."""

    first_check, decay = 64, 7.0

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
        self._allocate(np.float32 if 1e-12 < self.weight < 1e12 else np.float64, start)

    def _allocate(self, dtype: DTypeLike, flows: Flows | None) -> None:
        grid = self.grid
        self.flows, self.ahead = Flows(grid, dtype, flows), Flows(grid, dtype, flows)
        data, probe = aligned(grid.size, dtype, self.data), aligned(grid.size, dtype)
        self.kernel = self.flows.kernel(data, probe, 1 / self.masses, self.weight, ahead=self.ahead)

    def refine(self) -> None:
        if self.flows.values[0].dtype != np.float64:
            del self.kernel
            self._allocate(np.float64, self.flows)
        self.age = 0

    def advance(self, count: int) -> None:
        iteration = self.age + np.arange(count)
        self.age += count
        schedule = np.ones((count, 4))
        schedule[:, 2] = iteration / (iteration + 3.5)
        self.grid.sweep(self.kernel, schedule, self.flows.values[0].itemsize, self.workers)

    def assess(self) -> tuple[Floats, float]:
        image = self._change()
        misfit = self._energy(image)
        bound = -misfit - dot(image, self._weighted(self.data))
        image += self.data
        value = misfit + self.weight * self.grid.variation(image)
        self.flows.flatten(image, self.masses)
        level = self._energy(image - self.data) + self.weight * self.grid.variation(image)
        if value < level:  # early on, regions that should be apart are still joined
            np.add(self._change(), self.data, out=image)
        image *= self.unit
        image += self.centre
        return image.reshape(self.grid.shape), relative_gap(min(value, level), bound, 1e-15 * bound)

    def _change(self) -> Floats:
        change = self.flows.divergence(self.weight)
        return change / self.masses if isinstance(self.masses, np.ndarray) else change

    def _weighted(self, values: Floats) -> Floats:
        return values * self.masses if isinstance(self.masses, np.ndarray) else values

    def _energy(self, change: Floats) -> float:
        return dot(change, self._weighted(change)) / 2
