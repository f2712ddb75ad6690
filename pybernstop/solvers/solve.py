"""Choosing the solver for a problem, and running it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pybernstop._threads import thread_pool
from pybernstop.model.likelihoods import GAUSSIAN
from pybernstop.solvers import denoising
from pybernstop.solvers.direct_tv import DirectTV
from pybernstop.solvers.iteration import Control, Solution, iterate
from pybernstop.solvers.penalties import L1
from pybernstop.solvers.primal_dual import PrimalDual
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.spiral import Spiral

SOLVERS = ("auto", "spiral")


def solve(problem: Problem, control: Control, start: Solution | None = None) -> Solution:
    """Minimise `problem`, from the solution of a similar one if there is a `start`."""
    with thread_pool(control.workers):
        return _solve(replace(problem, workers=control.workers), control, start)


def _solve(problem: Problem, control: Control, start: Solution | None) -> Solution:
    likelihood, penalty, direct = problem.likelihood, problem.penalty, problem.operator.direct
    if not likelihood.counts.any():
        return Solution(np.zeros(penalty.shape))
    if problem.weight == 0:
        if direct:
            guess = problem.first_guess().reshape(penalty.shape)
            return Solution(np.where(likelihood.sensitivity > 0, likelihood.pointwise(), guess))
        problem = replace(problem, penalty=L1(penalty.shape))
    if control.solver == "spiral":
        return iterate(Spiral(problem, start), control)
    if not direct or (grid := problem.penalty.grid) is None:
        return iterate(PrimalDual(problem, start), control)
    if likelihood.kind == GAUSSIAN and likelihood.strictly_convex.all():
        data, weights = likelihood.counts / likelihood.sensitivity, likelihood.sensitivity
        solution = denoising.denoise_tv(data, weights, problem.weight, grid, control, start)
        inside = np.clip(solution.image, data.min(), data.max())
        return solution._replace(image=np.clip(inside, 0, likelihood.upper, out=inside))
    return iterate(DirectTV(problem, grid, start), control)
