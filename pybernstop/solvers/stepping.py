"""What the two over-relaxed, diagonally preconditioned primal-dual solvers share.

Steps are measured in units of each pixel's own variance, so neither the brightness of the scene
nor the scale of the exposure or the operator changes the course of a solve.

References
----------
Chambolle and Pock (2011), J. Math. Imaging Vis. 40, 120. doi:10.1007/s10851-010-0251-1
Pock and Chambolle (2011), ICCV, 1762. doi:10.1109/ICCV.2011.6126441
Condat (2013), J. Optim. Theory Appl. 158, 460. doi:10.1007/s10957-012-0245-9
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._threads import map_blocks
from pybernstop.model.arrays import aligned, as_field, from_blocks
from pybernstop.solvers.penalties import KernelTerm
from pybernstop.solvers.problem import Problem


def estimate_variance(
    problem: Problem, signal: Floats, block: slice, typical: float, floor: float
) -> Floats:
    """The variance of each pixel's unsmoothed estimate, at a signal raised by `floor`·`typical`."""
    data = problem.data[block]
    sensitivity = np.maximum(data.sensitivity, 0.3 * problem.mean_sensitivity)
    return np.asarray(data.unit_variance((signal + floor * typical) / (1 + floor)) / sensitivity)


def choose_precision(problem: Problem) -> DTypeLike:
    """Single precision, unless the counts are very large or the weight is extreme."""
    strength = problem.weight / problem.mean_sensitivity
    moderate = strength == 0 or 1e-9 < strength < 1e9
    return np.float32 if moderate and problem.likelihood.counts.max() < 1e5 else np.float64


def estimate_rounding(iterations: int, image: Floats) -> float:
    """The relative change of a pixel that rounding can hide in so many `iterations`."""
    return iterations * float(np.finfo(image.dtype).eps) / 8


class Stages:
    """Splits iterations into stages that each work on one convex data term.

    A negative binomial term is not convex. It is replaced by a convex one with the same value and
    slope at a reference signal, the `anchor`. Between stages the anchor moves only part of the way
    to the current signal. Otherwise a pixel that passed near 0 would get a thousand times its
    proper weight in the next stage.
    """

    term: KernelTerm

    def __init__(self, problem: Problem, image: Floats, relaxation: float):
        self.problem, self.relaxation = problem, relaxation
        self.anchor = self.last_anchor = None if problem.convex else problem.signal(image)

    def allocate(self, dtype: DTypeLike) -> KernelTerm:
        """The term for the kernels. Its arrays are updated in place when the anchor moves."""
        data, size = self.problem.data, self.problem.data.counts.size
        empty, first = partial(aligned, size, dtype, None), self._coefficients(slice(0, 2))[1]
        # A constant is stored in a few entries, which stay in the cache.
        exposure = empty() if any(first.strides) else as_field(first[0], size, dtype)
        offset = empty() if np.any(data.background) else as_field(0, size, dtype)
        self.term = KernelTerm(data.kind, empty(), exposure, offset, data.upper)
        self._fill_term()
        return self.term

    def _coefficients(self, block: slice) -> tuple[Floats, Floats, float | Floats]:
        data = self.problem.data[block]
        return (data if self.anchor is None else data.convexified(self.anchor[block])).coefficients

    def _fill_term(self) -> None:
        size = self.problem.data.counts.size

        def fill(block: slice) -> None:
            for field, values in zip(self.term[1:4], self._coefficients(block), strict=True):
                if field.size == size:
                    field[block] = values

        map_blocks(fill, size, self.problem.workers)

    def split(self, count: int, image: Floats) -> Iterator[Floats]:
        """The relaxation of each iteration, stage by stage, while the caller updates `image`.

        A stage's last step is not over-relaxed, so the image ends within its bounds, with exact 0s.
        """
        length = 256 if self.anchor is None else 20
        for done in range(0, count, length):
            stage = np.full(min(length, count - done), self.relaxation)
            stage[-1] = 1
            yield stage
            if self.anchor is not None:
                self._move_anchor(self.anchor, self.problem.forward(image))

    def _move_anchor(self, anchor: Floats, signal: Floats) -> None:
        """Move two thirds of the way to the signal, but at most halve or double 1 + μ/r."""

        def moved(block: slice) -> Floats:
            data, old = self.problem.data[block], anchor[block]
            limit = (data.dispersion + data.baseline) / np.maximum(data.exposure, 1e-30) + old
            step: Floats = np.clip((np.maximum(signal[block], 0) - old) / 1.5, -limit / 2, limit)
            return old + step

        self.last_anchor = anchor
        self.anchor = from_blocks(moved, anchor.size, np.float64, self.problem.workers)
        self._fill_term()
