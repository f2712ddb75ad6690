"""The loop that every solver shares: advance, measure the gap, decide whether to go on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats
from pybernstop._threads import check_abandoned
from pybernstop._warnings import warn

MAX_ITER = 100_000


class ConvergenceWarning(RuntimeWarning):
    """A solve reached ``max_iter`` before it reached ``tol``."""


class WarmStart(NamedTuple):
    """The variables, besides the image, from which the solve of a similar problem can start."""

    duals: Sequence[Floats] = ()  # those of the penalty
    data_dual: Floats | float = 0.0  # one for each count
    length: float = 0.5  # this and the next are as in `PrimalDual`
    data_fraction: float = 0.5


class Solution(NamedTuple):
    """An image, how near it is to the minimiser, and what a later solve can start from."""

    image: Floats
    iterations: int = 0
    residual: float = 0.0
    state: WarmStart = WarmStart()


@dataclass(frozen=True)
class Control:
    """When a solve stops, how many threads it has, where it reports, and which solver it uses."""

    tol: float = 1e-5
    max_iter: int = MAX_ITER
    workers: int = 1
    report: Callable[[Solution], object] | None = None
    solver: str = "auto"

    def with_workers(self, workers: int) -> Control:
        return replace(self, workers=workers)


ROUGH = Control(tol=2e-3, max_iter=300)  # for an image that only guides another step


def warn_unconverged(residuals: ArrayLike, control: Control) -> None:
    """Warn if any of the solves stopped with a residual above ``control.tol``."""
    residuals = np.ravel(residuals)
    if missed := [residual for residual in residuals if not residual <= control.tol]:
        which = f"{len(missed)} of {len(residuals)} solves" if len(residuals) > 1 else "the solve"
        warn(
            f"{which} stopped at max_iter={control.max_iter} with a residual of {max(missed):.1e}, "
            f"above tol={control.tol:g}: raise max_iter, or raise tol if that is accurate enough",
            ConvergenceWarning,
        )


class Solver(Protocol):
    """An iterative solver. A check of the gap costs tens of iterations, so checks are rare."""

    first_check: int  # the iterations before the gap is first measured
    decay: float  # the residual falls about as fast as iterations**-decay

    def advance(self, count: int) -> None:
        """Run `count` more iterations."""

    def measure_gap(self) -> tuple[Floats, float]:
        """The best image so far, and its relative gap."""

    def use_double_precision(self) -> None:
        """Go on in double precision, and restart any schedule of step lengths."""

    def warm_start(self) -> WarmStart: ...


def relative_gap(value: float, lower_bound: float, rounding: float) -> float:
    """(value − bound)/bound, where a difference within `rounding` counts as none."""
    gap = abs(value - lower_bound) - rounding
    return 0.0 if gap <= 0 else gap / lower_bound if lower_bound > 0 else math.inf


def iterate(solver: Solver, control: Control) -> Solution:
    """Run `solver` until its residual is within ``control.tol``, or ``control.max_iter`` is spent.

    Single precision is twice as fast and usually enough, so it is kept until progress stalls.
    """
    done, until = 0, solver.first_check
    history: list[tuple[int, float]] = []
    while True:
        check_abandoned()
        until = min(until, control.max_iter)
        solver.advance(until - done)
        done = until
        image, residual = solver.measure_gap()
        solution = Solution(image, done, residual, solver.warm_start())
        if control.report is not None:
            control.report(solution)
        if residual <= control.tol or done == control.max_iter:
            return solution
        del image, solution  # a large image, which the next check replaces
        earlier = min((gap for when, gap in history if 2 * when <= done), default=math.inf)
        if residual < 1e-8 or (done >= 256 and residual >= 0.8 * earlier):
            solver.use_double_precision()
        history.append((done, residual))
        growth = (residual / control.tol) ** (1 / solver.decay)
        until = math.ceil(done * min(max(growth, 1.2), 2))
