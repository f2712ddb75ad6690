"""Over-relaxed primal-dual solvers (Chambolle and Pock; Condat), with steps that set themselves.

Steps are measured in units of each pixel's own variance, so neither the brightness of the scene
nor the scale of the exposure or the operator changes the course of a solve.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels.data_dual import DataDual
from pybernstop._threads import check_abandoned
from pybernstop.recovery.grid import aligned, dot
from pybernstop.recovery.iteration import Solution
from pybernstop.recovery.likelihoods import Likelihood
from pybernstop.recovery.penalties import Dual, Iterate, TotalVariation
from pybernstop.recovery.problem import Problem
from pybernstop.recovery.smoothing import box_mean


def _signal_variance(likelihood: Likelihood, signal: Floats, floor: float) -> Floats:
    """The variance of each pixel's own estimate, kept away from 0 and infinity by a `floor`."""
    typical = likelihood.typical
    level = (signal + floor * typical) / (1 + floor)
    gain = np.maximum(likelihood.gain, 0.3 * likelihood.gain.mean())
    return likelihood.unit_variance(level) / gain


def _first_precision(problem: Problem) -> DTypeLike:
    """Single precision, unless the noise or the penalty is too fine for it to resolve."""
    strength = problem.weight / problem.likelihood.gain.mean()
    moderate = strength == 0 or 1e-9 < strength < 1e9
    return np.float32 if moderate and problem.likelihood.counts.max() < 1e5 else np.float64


def _movement(image: Floats, earlier: Floats, iterations: int, dtype: np.dtype) -> Floats:
    """How far each pixel has come, or could have without rounding."""
    return np.abs(image - earlier) + iterations * float(np.finfo(dtype).eps) / 8 * image


def _stages(problem: Problem, count: int, relaxation: float) -> Iterator[Floats]:
    """The relaxations of `count` iterations, in stages that each solve one convex problem.

    A stage ends on a plain step, which makes the iterate feasible and its zeros exact again.
    """
    length = 256 if problem.likelihood.convex else 24
    for done in range(0, count, length):
        stage = np.full(min(length, count - done), relaxation)
        stage[-1] = 1
        yield stage


class DirectTV:
    """TV on directly counted pixels: the kernel takes the data term's proximal step itself."""

    first_check, decay = 48, 4.0

    def __init__(self, problem: Problem, workers: int, start: Solution | None):
        assert isinstance(problem.penalty, TotalVariation)
        self.problem, self.penalty, self.workers = problem, problem.penalty, workers
        guess = problem.first_guess.reshape(problem.operator.shape)
        # Neighbours with very unlike steps hold each other back, so meet the mean half way.
        variance = np.sqrt(_signal_variance(problem.likelihood, guess, 0.3)).ravel()
        self.steps = variance * np.exp(np.log(variance).mean())
        self.checked = problem.first_guess if start is None else start.image.ravel()
        self.age = 4 if start is None else 12
        self._allocate(
            _first_precision(problem), self.checked, start and start.state and start.state.dual
        )

    def _allocate(self, dtype: DTypeLike, image: Floats, dual: Dual | None) -> None:
        self.image, self.dual = aligned(image.size, dtype, image), self.penalty.dual(dtype, dual)
        self._bind()

    def _bind(self) -> None:
        problem, image = self.problem, self.image
        term = problem.likelihood.convexified(image.reshape(problem.operator.shape))
        self.kernel = self.dual.flows.kernel(
            image,
            aligned(image.size, image.dtype),
            self.steps,
            problem.weight,
            term=term.kernel_term(image.dtype),
        )

    def refine(self) -> None:
        self._allocate(np.float64, self.image, self.dual)
        self.age = 4

    def advance(self, count: int) -> None:
        for relaxations in _stages(self.problem, count, 1.85):
            # Long steps first fit the pixels; ever shorter ones then level ever larger regions.
            primal = 7 / (self.age + np.arange(relaxations.size)) + 0.01
            schedule = np.column_stack([primal, 1 / primal, np.ones(primal.size), relaxations])
            self.penalty.grid.sweep(self.kernel, schedule, self.image.itemsize, self.workers)
            self.age += relaxations.size
            if not self.problem.likelihood.convex:
                self._bind()
        self.span = count

    def assess(self) -> tuple[Floats, float]:
        earlier, self.checked = self.checked, self.image.astype(np.float64)
        movement = _movement(self.checked, earlier, self.span, self.image.dtype)
        return self.problem.assess(self.checked, self.dual, 1 / self.steps, movement)


class PrimalDual:
    """Any operator and penalty, with a dual variable for each count.

    At every check the steps follow the current image, and their length is set so that the primal
    and dual variables have about equally far to go.
    """

    first_check, decay = 20, 12.0

    def __init__(self, problem: Problem, workers: int, start: Solution | None):
        self.problem = problem
        earlier = start.state if start and isinstance(start.state, PrimalDual) else None
        self.length = 0.5 if earlier is None else math.sqrt(0.5 * earlier.length)
        self.data_share = 0.5 if earlier is None else earlier.data_share
        image = problem.first_guess if start is None else start.image.ravel()
        self._allocate(_first_precision(problem), image, earlier)
        self.checked = self._snapshot()

    def _allocate(self, dtype: DTypeLike, image: Floats, earlier: PrimalDual | None) -> None:
        problem, size = self.problem, self.problem.likelihood.counts.size
        self.dual = problem.penalty.dual(dtype, earlier and earlier.dual)
        self.data_dual = aligned(size, dtype, 0 if earlier is None else earlier.data_dual)
        self.fitted = aligned(size, dtype, problem.signal(image))
        self.iterate = Iterate(*(aligned(image.size, dtype, image) for _ in range(3)))

    def refine(self) -> None:
        if self.fitted.dtype != np.float64:
            self._allocate(np.float64, self.iterate.image, self)

    def _snapshot(self) -> list[Floats]:
        return [
            v.astype(np.float64) for v in (self.iterate.image, self.data_dual, *self.dual.values)
        ]

    def _choose_steps(self) -> None:
        """For any positive s, steps s/Aᵀ(A s/variance) are stable; s ≈ x makes them EM's."""
        problem, operator = self.problem, self.problem.operator
        likelihood, image = problem.likelihood, self.checked[0].reshape(operator.shape)
        if not problem.penalty.local:
            image = np.full(operator.shape, likelihood.typical)
        elif self.dual.values:
            image = np.maximum(box_mean(image, 3), 0)
        self.variance = _signal_variance(likelihood, problem.signal(image), 0.05)
        scale = image + 0.05 * likelihood.typical
        load = operator.adjoint(operator.forward(scale) / self.variance) / scale
        self.steps = (
            1
            / np.maximum(load, 0.01 * load.mean() if problem.penalty.local else load.max()).ravel()
        )

    def advance(self, count: int) -> None:
        self._choose_steps()
        problem, operator, iterate = self.problem, self.problem.operator, self.iterate
        variance = aligned(self.fitted.size, self.fitted.dtype, self.variance)
        likelihood = problem.likelihood
        step = self.dual.stepper(iterate, self.steps, problem.weight, problem.upper)
        data_dual = self.data_dual.reshape(likelihood.counts.shape)
        probe, gradient = (
            iterate.probe.reshape(operator.shape),
            iterate.gradient.reshape(operator.shape),
        )
        for relaxations in _stages(problem, count, 1.9):
            term = likelihood.convexified(problem.signal(iterate.image)).kernel_term(variance.dtype)
            data = DataDual(self.data_dual, self.fitted, variance, term)
            for relaxation in relaxations.tolist():
                check_abandoned()
                gradient[...] = operator.adjoint(data_dual)
                step(self.length, (1 - self.data_share) / self.length, relaxation)
                predicted = operator.forward(probe).ravel()
                data.ascend(predicted, self.length / self.data_share, relaxation)
        self.span = count

    def assess(self) -> tuple[Floats, float]:
        earlier, self.checked = self.checked, self._snapshot()
        image, data_dual = self.checked[:2]
        self._balance([now - then for now, then in zip(self.checked, earlier, strict=True)])
        movement = _movement(image, earlier[0], self.span, self.fitted.dtype)
        shape = self.problem.likelihood.counts.shape
        tangent = self.fitted.astype(np.float64).reshape(shape), data_dual.reshape(shape)
        return self.problem.assess(image, self.dual, 1 / self.steps, movement, tangent)

    def _balance(self, changes: list[Floats]) -> None:
        image, data, *duals = changes
        primal = math.sqrt(dot(image, image / self.steps))
        fit = math.sqrt(dot(data, data * self.variance.ravel()))
        penalty = self.problem.weight * math.sqrt(
            self.dual.spread * sum(dot(change, change * self.steps) for change in duals)
        )
        if primal > 0 and fit > 0:
            share = self.data_share = (
                self.data_share + min(max(fit / (fit + penalty), 0.05), 0.95)
            ) / 2
            balanced = primal / math.sqrt(fit**2 / share + penalty**2 / (1 - share))
            self.length *= min(max(math.sqrt(balanced / self.length), 0.25), 4)
