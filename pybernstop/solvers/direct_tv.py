"""TV without a blur or any other operator, so that the kernel treats the data term pixelwise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._threads import map_blocks
from pybernstop.model.arrays import aligned, from_blocks
from pybernstop.solvers.grid import Flows, Grid, make_schedule, sweep
from pybernstop.solvers.iteration import Solution, WarmStart
from pybernstop.solvers.penalties import FlowDual
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.stepping import (
    Stages,
    choose_precision,
    estimate_rounding,
    estimate_variance,
)


class DirectTV:
    """Primal-dual steps that shorten: long ones fit the counts, and short ones flatten regions."""

    first_check, decay = 48, 4.0

    def __init__(self, problem: Problem, grid: Grid, start: Solution | None):
        self.problem, self.grid, self.iterations = problem, grid, 3 if start is None else 9
        guess, typical = problem.first_guess(), problem.likelihood.typical
        self.at_last_check = guess if start is None else start.image.reshape(-1)
        self.stages = Stages(problem, self.at_last_check, 1.85)

        def deviation(block: slice) -> Floats:
            return np.sqrt(estimate_variance(problem, guess[block], block, typical, 0.3))

        # Convergence is slow where neighbours have very different steps. So a pixel's step is the
        # geometric mean of its own variance and the image's.
        dtype = choose_precision(problem)
        own = from_blocks(deviation, grid.size, dtype, problem.workers)
        logs = map_blocks(lambda block: float(np.log(own[block]).sum()), grid.size, problem.workers)
        overall = math.exp(sum(logs) / grid.size)
        map_blocks(lambda b: np.multiply(own[b], overall, out=own[b]), grid.size, problem.workers)
        self.steps = own
        self._allocate(dtype, self.at_last_check, () if start is None else start.state.duals)

    def _allocate(self, dtype: DTypeLike, image: Floats, duals: Sequence[Floats]) -> None:
        problem = self.problem
        flows = Flows(self.grid, dtype, duals, problem.workers)
        self.image, self.dual = aligned(image.size, dtype, image, problem.workers), FlowDual(flows)
        self.steps = self.steps.astype(dtype, copy=False)
        term = self.stages.allocate(dtype)
        self.kernel = flows.make_kernel(self.image, self.steps, problem.weight, term=term)

    def use_double_precision(self) -> None:
        self._allocate(np.float64, self.image, self.dual.values)
        self.iterations = 3

    def advance(self, count: int) -> None:
        for relaxations in self.stages.split(count, self.image):
            primal = 5 / (self.iterations + np.arange(relaxations.size)) + 0.008
            sweep(self.kernel, make_schedule(relaxations, primal, 1 / primal), self.problem.workers)
            self.iterations += relaxations.size
        self.slack = estimate_rounding(count, self.image)

    def measure_gap(self) -> tuple[Floats, float]:
        image, earlier = self.image, self.at_last_check
        self.at_last_check = aligned(image.size, image.dtype, image, self.problem.workers)
        return self.problem.measure_gap(image, earlier, self.slack, self.dual, self.steps)

    def warm_start(self) -> WarmStart:
        return WarmStart(self.dual.values)
