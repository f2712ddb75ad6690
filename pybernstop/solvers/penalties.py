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
from pybernstop.solvers.grid import Flows, Grid, make_schedule, sweep
from pybernstop.solvers.wavelets import WaveletBasis

# One iteration. Its arguments scale the primal and the dual steps, and give the over-relaxation.
Step: TypeAlias = Callable[[float, float, float], None]


class KernelTerm(NamedTuple):
    """A data term in the form that the kernels read; see ``src/data_terms.pxd``."""

    kind: int
    counts: Floats
    exposure: Floats
    offset: Floats
    upper: float


def make_linear_term(gradient: Floats, upper: float) -> KernelTerm:
    """The term ⟨gradient, x⟩ on 0 ≤ x ≤ upper."""
    unused = as_field(0, gradient.size, gradient.dtype)
    return KernelTerm(LINEAR, gradient, unused, unused, upper)


class Dual(ABC):
    """Variables p with |p| ≤ 1 (or an edge's weight), so that ⟨p, K x⟩ ≤ penalty(x)."""

    values: Sequence[Floats] = ()
    squared_norm: float = 1.0  # a bound on ‖K‖²
    flows: Flows | None = None  # given for TV, whose kernel updates them

    @abstractmethod
    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        """weight·Kᵀp in float64, as a function of a block of the flat image."""

    @abstractmethod
    def make_step(
        self,
        image: Floats,
        x_bar: Floats,
        gradient: Floats,
        steps: Floats,
        weight: float,
        upper: float,
    ) -> Step:
        """A function that does one primal-dual iteration in place, on flat arrays.

        The caller fills `gradient` with that of the data term before each iteration. The iteration
        updates `image`, sets `x_bar` to 2·(new image) − (old image), and updates these variables.
        """

    @abstractmethod
    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        """Approach the x in [0, upper] that minimises ½‖x − target‖² + weight·penalty(x)."""

    def average_regions(self, image: Floats, steps: Floats) -> Floats | None:
        """The flat `image` averaged within its constant regions. Only TV has such regions."""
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
        """The dual variables. A `start` holds the `values` of earlier ones, to begin from."""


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
    """The dual variables of TV, which are its flows."""

    flows: Flows

    def __init__(self, flows: Flows):
        self.flows, self.values, self.squared_norm = flows, flows.values, 4 * len(flows.values)

    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        return partial(self.flows.divergence, -weight)

    def make_step(
        self,
        image: Floats,
        x_bar: Floats,
        gradient: Floats,
        steps: Floats,
        weight: float,
        upper: float,
    ) -> Step:
        term = make_linear_term(gradient, upper)
        kernel = self.flows.make_kernel(image, steps, weight, x_bar=x_bar, term=term)
        return lambda primal, dual, relaxation: sweep(
            kernel, make_schedule(relaxation, primal, dual), self.flows.workers
        )

    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        """FISTA on the flows (Beck and Teboulle 2009, doi:10.1109/TIP.2009.2028250)."""
        flows, size, ages = self.flows, target.size, np.arange(iterations)
        ahead, steps = Flows(flows.grid, flows.dtype, self.values), as_field(1, size, flows.dtype)
        kernel = flows.make_kernel(target, steps, weight, ahead=ahead)
        sweep(kernel, make_schedule(np.ones(iterations), momentum=ages / (ages + 3.5)), 1)
        plain = target + flows.divergence(weight, slice(0, size))

        def objective(x: Floats) -> float:
            return dot(x - target, x - target) / 2 + weight * flows.grid.variation(
                x, slice(0, size)
            )

        best: Floats = min(plain, flows.average_regions(plain, steps), key=objective)
        return np.clip(best, 0, upper)

    def average_regions(self, image: Floats, steps: Floats) -> Floats:
        return self.flows.average_regions(image, steps)


class L1(Penalty, Dual):
    """The sum of the pixels, which are non-negative.

    That is linear, so p is 1 throughout. With no variables to keep, it serves as its own `Dual`.
    """

    def __init__(self, shape: tuple[int, ...]):
        self.shape = shape

    def value(self, image: Floats, workers: int = 1) -> float:
        return float(image.sum())

    def dual(self, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1) -> Dual:
        return self

    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        return lambda block: np.full(block.stop - block.start, float(weight))

    def make_step(
        self,
        image: Floats,
        x_bar: Floats,
        gradient: Floats,
        steps: Floats,
        weight: float,
        upper: float,
    ) -> Step:
        return lambda primal, _, relaxation: _step_image(
            image, x_bar, primal * steps * (gradient + weight), upper, relaxation
        )

    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        return np.asarray(np.clip(target - weight, 0, upper))


class WaveletL1(Penalty):
    """The ℓ1 norm of all the coefficients in an orthonormal wavelet basis."""

    local = False

    def __init__(self, basis: WaveletBasis):
        self.shape, self.basis = basis.shape, basis

    def value(self, image: Floats, workers: int = 1) -> float:
        return float(np.abs(self.basis.analyse(image, workers)).sum())

    def dual(self, dtype: DTypeLike, start: Sequence[Floats] = (), workers: int = 1) -> Dual:
        signs = start[0] if start else np.zeros(self.shape).reshape(-1)
        return CoefficientDual(self.basis, signs.astype(dtype), workers)


class CoefficientDual(Dual):
    """One variable for each wavelet coefficient, which tends to the sign of that coefficient."""

    def __init__(self, basis: WaveletBasis, signs: Floats, workers: int):
        self.signs, self.values = signs, (signs,)
        self.analyse = partial(basis.analyse, workers=workers)
        self.synthesise = partial(basis.synthesise, workers=workers)

    def subgradient(self, weight: float) -> Callable[[slice], Floats]:
        whole = weight * self.synthesise(self.signs.astype(np.float64))
        return lambda block: whole[block]

    def make_step(
        self,
        image: Floats,
        x_bar: Floats,
        gradient: Floats,
        steps: Floats,
        weight: float,
        upper: float,
    ) -> Step:
        length, signs = float(steps.min()), self.signs

        def step(primal: float, dual: float, relaxation: float) -> None:
            total = gradient + weight * self.synthesise(signs)
            _step_image(image, x_bar, primal * length * total, upper, relaxation)
            moved = signs + dual / (weight * length) * self.analyse(x_bar)
            signs[:] += relaxation * (np.clip(moved, -1, 1) - signs)

        return step

    def prox(self, target: Floats, weight: float, upper: float, iterations: int) -> Floats:
        # Alternate between the multipliers of the bounds and of the norm; each step is exact.
        def compute_image() -> Floats:
            return np.clip(target - weight * self.synthesise(self.signs), 0, upper)

        image = compute_image()
        for _ in range(max(iterations // 8, 1)):
            np.clip(self.signs + self.analyse(image) / weight, -1, 1, out=self.signs)
            previous, image = image, compute_image()
            if dot(image - previous, image - previous) <= 1e-24 * dot(image, image):
                break
        return image


def _step_image(
    image: Floats, x_bar: Floats, descent: Floats, upper: float, relaxation: float
) -> None:
    """The primal half of an iteration: subtract `descent`, clip, and over-relax."""
    new = np.clip(image - descent, 0, upper)
    change = new - image
    np.add(new, change, out=x_bar)
    np.add(new, (relaxation - 1) * change, out=image)
