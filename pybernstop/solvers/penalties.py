"""Penalties of the form ‖K x‖₁, each with the dual variables that solvers keep for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Floats
from pybernstop._threads import map_blocks
from pybernstop.model.arrays import as_field, dot
from pybernstop.model.likelihoods import LINEAR
from pybernstop.solvers.grid import Flows, Grid, schedule, sweep
from pybernstop.solvers.wavelets import WaveletBasis

# Takes the scales of the primal and dual steps, and the relaxation.
Step: TypeAlias = Callable[[float, float, float], None]


class KernelTerm(NamedTuple):
    """A data term as in ``src/data_terms.pxd``."""

    kind: int
    counts: Floats
    exposure: Floats
    offset: Floats
    upper: float


def linear_term(gradient: Floats, upper: float) -> KernelTerm:
    """The term ⟨gradient, x⟩ on 0 ≤ x ≤ upper."""
    unused = as_field(0, gradient.size, gradient.dtype)
    return KernelTerm(LINEAR, gradient, unused, unused, upper)


class Iterate(NamedTuple):
    """The flat arrays on which a primal-dual step works in place."""

    image: Floats
    x_bar: Floats  # 2·(new image) − (old image), at which the duals are updated
    gradient: Floats  # of the data term; the solver fills it before each step


class Dual(ABC):
    """Variables p with |p| ≤ 1 (or an edge's weight), so that ⟨p, K x⟩ ≤ penalty(x)."""

    values: Sequence[Floats] = ()
    squared_norm: float = 1.0  # a bound on ‖K‖²
    flows: Flows | None = None  # if the TV kernel can update them

    @abstractmethod
    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        """weight·Kᵀp in float64, as a function of a block of the flat image."""

    @abstractmethod
    def stepper(self, iterate: Iterate, steps: Floats, weight: float, upper: float) -> Step:
        """One primal-dual iteration on `iterate` and these variables."""

    @abstractmethod
    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        """Approach the x in [0, upper] that minimises ½‖x − target‖² + weight·penalty(x)."""

    def polish(self, image: Floats, steps: Floats) -> Floats | None:
        """A better guess than flat `image`, if these variables suggest one."""
        return None


class Penalty(ABC):
    """A function of images of one `shape`."""

    shape: tuple[int, ...]
    local = True  # whether K joins only near pixels, so that each may have a step of its own
    grid: Grid | None = None  # if it is total variation, which has kernels of its own

    @abstractmethod
    def value(self, image: Floats, workers: int = 1) -> float: ...

    @abstractmethod
    def dual(self, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1) -> Dual:
        """Its variables, with the `values` of earlier ones if there is a `start`."""


class TotalVariation(Penalty):
    """The sum of absolute differences between neighbours, each times its edge's weight."""

    grid: Grid

    def __init__(self, shape: tuple[int, ...], edge_weights: Sequence[Floats] | None = None):
        self.shape, self.grid = shape, Grid(shape, edge_weights)

    def value(self, image: Floats, workers: int = 1) -> float:
        flat = np.ascontiguousarray(image, np.float64).reshape(-1)
        return sum(map_blocks(partial(self.grid.variation, flat), flat.size, workers))

    def dual(self, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1) -> Dual:
        return FlowDual(Flows(self.grid, dtype, start, workers))


class FlowDual(Dual):
    flows: Flows

    def __init__(self, flows: Flows):
        self.flows, self.values, self.squared_norm = flows, flows.values, 4 * len(flows.values)

    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        return partial(self.flows.divergence, -weight)

    def stepper(self, iterate: Iterate, steps: Floats, weight: float, upper: float) -> Step:
        term = linear_term(iterate.gradient, upper)
        kernel = self.flows.kernel(iterate.image, steps, weight, x_bar=iterate.x_bar, term=term)
        return lambda primal, dual, relaxation: sweep(
            kernel, schedule(relaxation, primal, dual), self.flows.workers
        )

    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        """FISTA on the flows (Beck and Teboulle 2009, doi:10.1109/TIP.2009.2028250)."""
        flows, size, ages = self.flows, target.size, np.arange(iterations)
        ahead, steps = Flows(flows.grid, flows.dtype, self.values), as_field(1, size, flows.dtype)
        kernel = flows.kernel(target, steps, weight, ahead=ahead)
        sweep(kernel, schedule(np.ones(iterations), momentum=ages / (ages + 3.5)), 1)
        plain = target + flows.divergence(weight, slice(0, size))

        def objective(x: Floats) -> float:
            return dot(x - target, x - target) / 2 + weight * flows.grid.variation(
                x, slice(0, size)
            )

        best: Floats = min(plain, flows.average_regions(plain, steps), key=objective)
        return np.clip(best, 0, upper)

    def polish(self, image: Floats, steps: Floats) -> Floats:
        return self.flows.average_regions(image, steps)


class L1(Penalty):
    """The sum of the pixels, which are non-negative."""

    def __init__(self, shape: tuple[int, ...]):
        self.shape = shape

    def value(self, image: Floats, workers: int = 1) -> float:
        return float(image.sum())

    def dual(self, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1) -> Dual:
        return UnitDual()


class UnitDual(Dual):
    """On non-negative images the ℓ1 norm is linear, and p is 1 throughout."""

    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        return lambda block: np.full(block.stop - block.start, float(weight))

    def stepper(self, iterate: Iterate, steps: Floats, weight: float, upper: float) -> Step:
        return lambda primal, _, relaxation: _descend(
            iterate, primal * steps * (iterate.gradient + weight), upper, relaxation
        )

    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        return np.asarray(np.clip(target - weight, 0, upper))


class WaveletL1(Penalty):
    """The ℓ1 norm of all the coefficients in an orthonormal wavelet basis."""

    local = False

    def __init__(self, basis: WaveletBasis):
        self.shape, self.basis = basis.shape, basis

    def value(self, image: Floats, workers: int = 1) -> float:
        return float(np.abs(self.basis.analyse(image)).sum())

    def dual(self, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1) -> Dual:
        signs = start[0] if start else np.zeros(self.shape).reshape(-1)
        return CoefficientDual(self.basis, signs.astype(dtype))


class CoefficientDual(Dual):
    def __init__(self, basis: WaveletBasis, signs: Floats):
        self.basis, self.signs, self.values = basis, signs, (signs,)

    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        whole = weight * self.basis.synthesise(self.signs.astype(np.float64))
        return lambda block: whole[block]

    def stepper(self, iterate: Iterate, steps: Floats, weight: float, upper: float) -> Step:
        length, signs = float(steps.min()), self.signs

        def step(primal: float, dual: float, relaxation: float) -> None:
            gradient = iterate.gradient + weight * self.basis.synthesise(signs)
            _descend(iterate, primal * length * gradient, upper, relaxation)
            moved = signs + dual / (weight * length) * self.basis.analyse(iterate.x_bar)
            signs[:] += relaxation * (np.clip(moved, -1, 1) - signs)

        return step

    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        # Alternate between the multipliers of the bounds and of the norm; each step is exact.
        def implied() -> Floats:
            return np.clip(target - weight * self.basis.synthesise(self.signs), 0, upper)

        image = implied()
        for _ in range(max(iterations // 8, 1)):
            np.clip(self.signs + self.basis.analyse(image) / weight, -1, 1, out=self.signs)
            previous, image = image, implied()
            if dot(image - previous, image - previous) <= 1e-24 * dot(image, image):
                break
        return image


def _descend(iterate: Iterate, descent: Floats, upper: float, relaxation: float) -> None:
    new = np.clip(iterate.image - descent, 0, upper)
    change = new - iterate.image
    np.add(new, change, out=iterate.x_bar)
    np.add(new, (relaxation - 1) * change, out=iterate.image)
