"""TV on directly counted pixels, where the kernel takes the data term's proximal step itself."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop.recovery.model.arrays import aligned
from pybernstop.recovery.solvers.iteration import Solution
from pybernstop.recovery.solvers.penalties import Dual, TotalVariation
from pybernstop.recovery.solvers.problem import Problem
from pybernstop.recovery.solvers.stepping import Stages, first_precision, movement, signal_variance


class DirectTV:
    """Primal-dual steps: long ones first fit the pixels, and ever shorter ones level regions."""

    first_check, decay = 48, 4.0

    def __init__(self, problem: Problem, workers: int, start: Solution | None):
        assert isinstance(problem.penalty, TotalVariation)
        self.problem, self.penalty, self.workers = problem, problem.penalty, workers
        likelihood, guess = problem.likelihood, problem.first_guess.reshape(problem.operator.shape)
        # Neighbours with very unlike steps hold each other back, so meet the mean half way.
        spread = np.sqrt(signal_variance(likelihood, guess, likelihood.typical, 0.3)).ravel()
        self.steps = spread * np.exp(np.log(spread).mean())
        self.checked = problem.first_guess if start is None else start.image.ravel()
        self.stages = Stages(likelihood, self.checked.reshape(guess.shape), 1.85)
        self.age = 3 if start is None else 9
        dual = getattr(start and start.state, "dual", None)
        self._allocate(first_precision(problem), self.checked, dual)

    def _allocate(self, dtype: DTypeLike, image: Floats, dual: Dual | None) -> None:
        self.image, self.dual = aligned(image.size, dtype, image), self.penalty.dual(dtype, dual)
        self._bind()

    def _bind(self) -> None:
        image, self.term = self.image, self.stages.term
        probe, term = aligned(image.size, image.dtype), self.term.kernel_term(image.dtype)
        self.kernel = self.dual.flows.kernel(
            image, probe, self.steps, self.problem.weight, term=term
        )

    def refine(self) -> None:
        self._allocate(np.float64, self.image, self.dual)
        self.age = 3

    def advance(self, count: int) -> None:
        for relaxations in self.stages(count, lambda: self.problem.signal(self.image)):
            if self.term is not self.stages.term:
                self._bind()
            primal = 5 / (self.age + np.arange(relaxations.size)) + 0.008
            schedule = np.column_stack([primal, 1 / primal, np.ones(primal.size), relaxations])
            self.penalty.grid.sweep(self.kernel, schedule, self.image.itemsize, self.workers)
            self.age += relaxations.size
        self.span = count

    def assess(self) -> tuple[Floats, float]:
        earlier, self.checked = self.checked, self.image.astype(np.float64)
        moved = movement(self.checked, earlier, self.span, self.image.dtype)
        return self.problem.assess(self.checked, self.dual, 1 / self.steps, moved)
