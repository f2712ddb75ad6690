"""SPIRAL, the solver that Lu and Marcia use: quadratic subproblems with Barzilai-Borwein steps.

References
----------
Harmany, Marcia and Willett (2012), IEEE Trans. Image Process. 21, 1084.
doi:10.1109/TIP.2011.2168410
Barzilai and Borwein (1988), IMA J. Numer. Anal. 8, 141. doi:10.1093/imanum/8.1.141
"""

from __future__ import annotations

from collections import deque

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import check_abandoned
from pybernstop.model.arrays import dot
from pybernstop.solvers.iteration import Solution, WarmStart
from pybernstop.solvers.problem import Problem

_MEMORY = 10  # a step may rise to the highest of this many recent objectives
_SUFFICIENT_DECREASE = 0.1
_INNER_ITERATIONS = (16, 512)
_ATTEMPTS = 60


class Spiral:
    """x ← argmin ½‖x − (x − ∇F/α)‖² + (weight/α)·penalty(x), with α·I standing for the Hessian.

    The negative binomial term is not convex, so the Barzilai-Borwein α can be negative or far too
    small. It is kept within a factor of its last value, and doubled until the objective falls.
    """

    first_check, decay = 20, 12.0

    def __init__(self, problem: Problem, start: Solution | None):
        self.problem, likelihood = problem, problem.likelihood
        self.dual = problem.penalty.dual(np.float64, () if start is None else start.state.duals)
        # The first guess gives every count a positive mean. Adding 0.1% of it ensures the same of
        # any start.
        self.image = problem.first_guess()
        if start is not None:
            self.image = 0.999 * start.image.ravel() + 0.001 * self.image
        self.at_last_check = self.image
        self.gradient = problem.adjoint(problem.data.gradient(problem.signal(self.image)))
        self.recent = deque([problem.objective(self.image)], _MEMORY)
        level = np.full(likelihood.counts.shape, likelihood.typical)
        self.curvature = float(np.mean(likelihood.sensitivity / likelihood.unit_variance(level)))
        self.inner_iterations = _INNER_ITERATIONS[0]

    def use_double_precision(self) -> None:
        """This solver always works in double precision."""

    def warm_start(self) -> WarmStart:
        return WarmStart(self.dual.values)

    def advance(self, count: int) -> None:
        for _ in range(count):
            self._step()

    def _step(self) -> None:
        problem, curvature = self.problem, self.curvature
        for attempt in range(_ATTEMPTS):
            check_abandoned()
            target, weight = self.image - self.gradient / curvature, problem.weight / curvature
            image = self.dual.prox(target, weight, problem.upper, self.inner_iterations)
            change, value = image - self.image, problem.objective(image)
            distance = dot(change, change)
            allowed = max(self.recent) - _SUFFICIENT_DECREASE * curvature * distance / 2
            if value <= allowed:
                slopes = problem.data.gradient(problem.signal(image))
                if np.abs(slopes).max() < 1e20:  # a count with a mean of 0 has an infinite slope
                    break
            curvature *= 2
            if attempt % 4 == 3:  # the subproblem may have been solved too roughly
                self.inner_iterations = min(2 * self.inner_iterations, _INNER_ITERATIONS[1])
        else:
            return
        if attempt == 0:
            self.inner_iterations = max(self.inner_iterations * 7 // 8, _INNER_ITERATIONS[0])
        gradient = problem.adjoint(slopes)
        measured = dot(gradient - self.gradient, change) / distance if distance > 0 else curvature
        self.curvature = min(max(measured, curvature / 100), curvature * 1e4)
        self.image, self.gradient = image, gradient
        self.recent.append(value)

    def measure_gap(self) -> tuple[Floats, float]:
        problem, image = self.problem, self.image
        earlier, self.at_last_check = self.at_last_check, image
        signal = problem.signal(image)
        gradient = problem.data.gradient(signal)
        # A short step does not show that the minimum is near, so the lower bound is sought within a
        # further 0.1% of each pixel.
        tangent = signal, lambda block: gradient[block]
        return problem.measure_gap(image, earlier, 1e-3, self.dual, np.ones(image.size), tangent)
