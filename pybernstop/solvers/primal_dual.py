"""The solver for any operator and penalty, with a dual variable for each count."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._kernels.data_dual import update_duals
from pybernstop._threads import map_blocks, thread_spans
from pybernstop.model.arrays import aligned, dot, from_blocks
from pybernstop.model.likelihoods import poisson_fraction
from pybernstop.model.smoothing import box_mean
from pybernstop.solvers.grid import make_schedule, sweep
from pybernstop.solvers.iteration import Solution, WarmStart
from pybernstop.solvers.penalties import KernelTerm, make_linear_term
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.stepping import (
    Stages,
    choose_precision,
    estimate_rounding,
    estimate_variance,
)

_SETTLED_GAP = 2e-3  # a gap below which the image no longer changes enough to need new steps
# The primal step is this fraction of the one at which the primal and dual variables move equally
# far. It converged fastest on a range of scenes.
_BALANCE = 0.8


class DataDual(NamedTuple):
    """The data term and its variables, which ``src/data_terms.pxd`` reads by these names."""

    term: KernelTerm
    dual: Floats
    fitted: Floats
    variance: Floats


class PrimalDual:
    """Primal-dual steps of automatic length; see `stepping` for references.

    The steps are scaled by the current image. At each check their `length` is set so that the
    primal and dual variables move about equally far. The counts' duals get a `data_fraction` of the
    stability limit, chosen so that they converge as fast as the penalty's duals.
    """

    first_check, decay = 20, 12.0

    def __init__(self, problem: Problem, start: Solution | None):
        state = WarmStart() if start is None else start.state
        self.problem = problem
        self.length, self.data_fraction = math.sqrt(0.5 * state.length), state.data_fraction
        image = problem.first_guess() if start is None else start.image.reshape(-1)
        self.stages = Stages(problem, image, 1.9)
        self._allocate(choose_precision(problem), image, state)

    def _allocate(self, dtype: DTypeLike, image: Floats, state: WarmStart) -> None:
        problem, size = self.problem, self.problem.data.counts.size
        copy = partial(aligned, dtype=dtype, workers=problem.workers)
        self.dual = problem.penalty.dual(dtype, state.duals, problem.workers)
        self.image, self.x_bar = copy(image.size, values=image), copy(image.size, values=None)
        self.data_state = DataDual(
            self.stages.allocate(dtype),
            copy(size, values=state.data_dual),
            copy(size, values=problem.signal(self.image)),
            copy(size, values=None),
        )
        self.at_last_check = [copy(values.size, values=values) for values in self._variables]
        self.residual = math.inf

    @property
    def _variables(self) -> list[Floats]:
        return [self.image, self.data_state.dual, *self.dual.values]

    def use_double_precision(self) -> None:
        if self.image.dtype != np.float64:
            self._allocate(np.float64, self.image, self.warm_start())

    def warm_start(self) -> WarmStart:
        return WarmStart(self.dual.values, self.data_state.dual, self.length, self.data_fraction)

    def _choose_steps(self) -> Floats:
        """Steps s/Aᵀ(A s/variance) are stable for any s > 0. With s ≈ x, they are those of EM."""
        problem, image, variance = self.problem, self.image, self.data_state.variance
        blockwise = partial(from_blocks, dtype=image.dtype, workers=problem.workers)
        local, typical = problem.penalty.local, problem.likelihood.typical * problem.shrinkage
        if not local:
            image = np.full_like(image, typical)
        elif problem.penalty.grid is not None:
            image = box_mean(image.reshape(problem.operator.shape), 3, problem.workers).reshape(-1)
        anchor, floor = self.stages.anchor if local else None, 0.05 * typical
        scale = blockwise(lambda block: image[block] + floor, image.size)
        blurred = problem.forward(scale)

        def ratio(block: slice) -> Floats:
            # Where the operator's rows sum to 1, A·image = A·scale − floor.
            signal = blurred[block] - floor if anchor is None else anchor[block]
            z = np.clip(signal, 0, problem.data.upper, dtype=np.float64)
            variance[block] = (
                estimate_variance(problem, z, block, typical, 0.05) * problem.shrinkage
            )
            return blurred[block] / variance[block]

        back = problem.adjoint(blockwise(ratio, variance.size))
        curvature = blockwise(lambda block: back[block] / scale[block], image.size)
        least = 0.01 * curvature.mean() if local else curvature.max()
        return blockwise(lambda block: 1 / np.maximum(curvature[block], least), image.size)

    def advance(self, count: int) -> None:
        if self.residual > _SETTLED_GAP:
            self.steps = self._choose_steps()
            self.run = self._make_fused_iteration() or self._make_stepwise_iteration()
        self.slack = estimate_rounding(count, self.image)
        dual, data = (1 - self.data_fraction) / self.length, self.length / self.data_fraction
        for relaxations in self.stages.split(count, self.image):
            self.run(make_schedule(relaxations, self.length, dual, data=data))

    def _make_fused_iteration(self) -> Callable[[Floats], None] | None:
        """Whole iterations in one kernel, for TV under a blur that works row by row."""
        problem, flows = self.problem, self.dual.flows
        if flows is None or not (filters := problem.operator.row_filters(self.image.dtype)):
            return None
        term, blur = make_linear_term(self.x_bar, problem.upper), (*filters, self.data_state)
        kernel = flows.make_kernel(
            self.image, self.steps, problem.weight, x_bar=self.x_bar, term=term, blur=blur
        )
        return lambda coefficients: sweep(kernel, coefficients, problem.workers)

    def _make_stepwise_iteration(self) -> Callable[[Floats], None]:
        """Iterations that call the operator, the penalty and the data term in turn."""
        problem, gradient = self.problem, aligned(self.image.size, self.image.dtype, None)
        step = self.dual.make_step(
            self.image, self.x_bar, gradient, self.steps, problem.weight, problem.upper
        )

        def run(coefficients: Floats) -> None:
            for primal, dual, relaxation, _, data in coefficients.tolist():
                gradient[:] = problem.adjoint(self.data_state.dual)
                step(primal, dual, relaxation)
                predicted = problem.forward(self.x_bar)
                span = partial(update_duals, self.data_state, predicted, data, relaxation)
                thread_spans(span, predicted.size, 1, problem.workers)

        return run

    def measure_gap(self) -> tuple[Floats, float]:
        state, anchor = self.data_state, self.stages.last_anchor

        def gradient(block: slice) -> Floats:
            """The likelihood's gradient at `fitted`, from the dual of its convex approximation."""
            if anchor is None:
                return state.dual[block]
            fraction = partial(poisson_fraction, self.problem.data[block])
            return state.dual[block] * (fraction(state.fitted[block]) / fraction(anchor[block]))

        tangent = state.fitted, gradient
        image, self.residual = self.problem.measure_gap(
            self.image, self.at_last_check[0], self.slack, self.dual, self.steps, tangent
        )
        self._balance_steps()
        return image, self.residual

    def _balance_steps(self) -> None:
        """Set the steps by how far each variable has moved since the last check."""

        def measure_change(now: Floats, then: Floats, weigh: np.ufunc, metric: Floats) -> float:
            """The squared, weighted distance from `then` to `now`, which is copied to `then`."""

            def part(block: slice) -> float:
                change = now[block] - then[block]
                then[block] = now[block]
                return dot(change, weigh(change, metric[block]))

            return sum(map_blocks(part, now.size, self.problem.workers))

        image, data, *duals = zip(self._variables, self.at_last_check, strict=True)
        primal = math.sqrt(measure_change(*image, np.divide, self.steps))
        fit = math.sqrt(measure_change(*data, np.multiply, self.data_state.variance))
        energy = sum(measure_change(*pair, np.multiply, self.steps) for pair in duals)
        penalty = self.problem.weight * math.sqrt(self.dual.squared_norm * energy)
        if primal > 0 and fit > 0:
            fraction = (self.data_fraction + min(max(fit / (fit + penalty), 0.05), 0.95)) / 2
            balanced = (
                _BALANCE * primal / math.sqrt(fit**2 / fraction + penalty**2 / (1 - fraction))
            )
            self.length *= min(max(math.sqrt(balanced / self.length), 0.25), 4)
            self.data_fraction = fraction
