"""A likelihood, an operator and a penalty together, and how near an image is to their minimum."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import map_blocks
from pybernstop.model.arrays import aligned, dot, from_blocks
from pybernstop.model.likelihoods import Likelihood, poisson_fraction
from pybernstop.model.operators import Operator
from pybernstop.model.smoothing import back_project
from pybernstop.solvers.iteration import relative_gap
from pybernstop.solvers.penalties import Dual, Penalty

Blockwise = Callable[[slice], Floats]


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise likelihood(operator(x)) + weight·penalty(x) over 0 ≤ x ≤ `upper`.

    The image is x, and the signal is operator(x). Both are flat arrays here. They are worked on in
    blocks, which stay in the cache and are shared among the `workers`.
    """

    likelihood: Likelihood
    operator: Operator
    penalty: Penalty
    weight: float
    workers: int = 1

    @property
    def upper(self) -> float:
        return self.likelihood.upper if self.operator.averages else math.inf

    @property
    def convex(self) -> bool:
        return self.likelihood.dispersion == math.inf

    @cached_property
    def data(self) -> Likelihood:
        """The likelihood, with flat arrays."""
        data = self.likelihood
        background = (
            np.reshape(data.background, -1) if np.ndim(data.background) else data.background
        )
        counts, exposure = data.counts.reshape(-1), data.exposure.reshape(-1)
        return replace(data, counts=counts, exposure=exposure, background=background)

    @cached_property
    def mean_sensitivity(self) -> float:
        total = self._sum_blocks(lambda block: float(self.data[block].sensitivity.sum()))
        return total / self.data.counts.size

    @cached_property
    def shrinkage(self) -> float:
        """Roughly the factor by which the penalty dims the image. For TV it is 1."""
        if self.penalty.grid is not None:
            return 1.0
        flat = np.full(math.prod(self.operator.shape), self.likelihood.typical)
        signal = self.signal(flat)
        information = float(np.sum(self.data.mean(signal) * poisson_fraction(self.data, signal)))
        return 1 / (1 + self.weight * self.penalty.value(flat) / information)

    def first_guess(self) -> Floats:
        guess = back_project(self.likelihood, self.operator, self.workers).reshape(-1)
        return guess if self.shrinkage == 1 else self.shrinkage * guess

    def forward(self, image: Floats) -> Floats:
        return self.operator.forward(image.reshape(self.operator.shape)).reshape(-1)

    def adjoint(self, values: Floats) -> Floats:
        return self.operator.adjoint(values.reshape(self.likelihood.counts.shape)).reshape(-1)

    def signal(self, image: Floats) -> Floats:
        """A x in float64, without the rounding errors that take it out of its range."""
        raw, upper = self.forward(image), self.data.upper
        return from_blocks(lambda b: np.clip(raw[b], 0, upper), raw.size, np.float64, self.workers)

    def objective(self, image: Floats) -> float:
        """The function that is minimised, at a float64 `image`."""
        signal, data = self.forward(image), self.data
        fit = self._sum_blocks(
            lambda block: data[block].value(np.clip(signal[block], 0, data.upper))
        )
        return fit + self.weight * self.penalty.value(image, self.workers)

    def measure_gap(
        self,
        image: Floats,
        earlier: Floats,
        slack: float,
        dual: Dual,
        steps: Floats,
        tangent: tuple[Floats, Blockwise] | None = None,
    ) -> tuple[Floats, float]:
        """The better of `image` and its average within regions, and its relative duality gap.

        The variables in `dual` give a function that lies below the objective. With an operator, the
        likelihood in it is replaced by its `tangent`, given as (signal, gradient). The gap is
        measured to the minimum of that function. Where the function is linear, its minimum can be
        infinitely far away, so it is sought only within |image − earlier| + slack·image of the
        image. `earlier` is the image at the last check. The gap is then only an estimate.
        """

        def radius(block: slice) -> Floats:
            return np.asarray(np.abs(image[block] - earlier[block]) + slack * image[block])

        linear, (perfect_fit, rounding) = dual.subgradient(self.weight), self._perfect_fit
        if tangent is None or self.operator.direct:
            bound = self._sum_blocks(lambda b: self._pointwise_bound(image, radius, linear(b), b))
        else:  # an operator may allow a perfect fit, so 1 is added to the gap's denominator
            bound, perfect_fit = (
                self._tangent_bound(image, radius, linear, *tangent),
                perfect_fit - 1,
            )
        best = dual.average_regions(image, steps)
        value = math.inf if best is None else self.objective(best)
        if best is None or not abs(value - bound) < 1e-4 * (bound - perfect_fit):
            plain = aligned(image.size, np.float64, image, self.workers)
            if (other := self.objective(plain)) < value or best is None:
                best, value = plain, other
        gap = relative_gap(value - perfect_fit, bound - perfect_fit, rounding)
        return best.reshape(self.operator.shape), gap

    @cached_property
    def _perfect_fit(self) -> tuple[float, float]:
        """The likelihood of a perfect fit, and the rounding error of sums of that size."""
        value = self._sum_blocks(lambda block: self.data[block].perfect_fit)
        counts = self._sum_blocks(lambda block: float(self.data.counts[block].sum()))
        return value, 1e-14 * (abs(value) + counts + 1)

    def _sum_blocks(self, part: Callable[[slice], float]) -> float:
        """The total over the blocks of the counts."""
        return sum(map_blocks(part, self.data.counts.size, self.workers))

    def _pointwise_bound(
        self, image: Floats, radius: Blockwise, linear: Floats, block: slice
    ) -> float:
        """The minimum over x of likelihood(x) + ⟨linear, x⟩, in one block."""
        data, x = self.data[block], image[block]
        x = x if self.convex else x.astype(np.float64)
        convex = data.convexified(x)
        best = convex.minimiser(linear)
        curved = convex.strictly_convex if self.penalty.local else convex.counts > 0
        if not curved.all():
            near = radius(block).astype(np.float64)
            best = np.where(curved, best, np.clip(best, x - near, x + near))
        # If the likelihood is not convex, the convex term approximates it only near the image.
        np.clip(best, 0, min(data.upper, 1e100) if self.convex else 2 * x + radius(block), out=best)
        bound = convex.value(best) + dot(linear, best)
        return bound if self.convex else bound + data.value(x) - convex.value(x)

    def _tangent_bound(
        self, image: Floats, radius: Blockwise, linear: Blockwise, signal: Floats, slope: Blockwise
    ) -> float:
        """The minimum near `image` of the likelihood's tangent at `signal`, plus ⟨linear, x⟩."""
        gradient = from_blocks(slope, signal.size, np.float64, self.workers)
        image_gradient = self.adjoint(gradient)

        def intercept(block: slice) -> float:
            z = signal[block].astype(np.float64)
            return self.data[block].value(z) - dot(gradient[block], z)

        def least(block: slice) -> float:
            total = image_gradient[block] + linear(block)
            best = np.clip(image[block] - np.copysign(radius(block), total), 0, self.upper)
            return dot(total, best)

        return self._sum_blocks(intercept) + sum(map_blocks(least, image.size, self.workers))
