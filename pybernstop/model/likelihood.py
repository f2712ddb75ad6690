"""What a model of counts provides, for a signal z = A x.

`Moments`, the mean and variance, is all that a filter needs. `Likelihood` adds the data term that
the solvers minimise. A pixel with no exposure (or no trials) has no say in either.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop._kernels import log_sum as _kernel
from pybernstop.model.arrays import pixelwise

LINEAR, GAUSSIAN, POISSON, BINOMIAL = range(4)  # as in src/data_terms.pxd
TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Moments(ABC):
    """Counts of mean μ = sensitivity·z + baseline and variance μ·(1 + curvature·μ/sensitivity).

    `counts` and `exposure` share one shape. The signal z lies between 0 and `upper`.
    """

    counts: Floats
    exposure: Floats
    background: float | Floats = 0.0
    dispersion: float = math.inf
    upper: float = math.inf

    binomial: ClassVar[bool] = False  # whether the exposure is a number of trials

    @property
    def sensitivity(self) -> Floats:
        """The counts that one unit of signal adds."""
        return self.exposure

    @property
    def baseline(self) -> float | Floats:
        """The counts without any signal; the number 0 if there is no background."""
        return 0.0

    @property
    def curvature(self) -> float | Floats:
        """Negative for counts that vary less than Poisson counts do, and positive for more."""
        return 0.0

    @cached_property
    def offset(self) -> float | Floats:
        """The background in units of the signal: baseline/sensitivity."""
        if not np.ndim(self.baseline):
            return 0.0
        return pixelwise(lambda b, s: b / np.maximum(s, TINY), self.baseline, self.sensitivity)

    @cached_property
    def typical(self) -> float:
        """A level like the scene's that is strictly inside the range, whatever the counts."""
        total = float(self.counts.sum())
        surplus = max(total - float(np.sum(self.baseline)), math.sqrt(abs(total)), 1.0)
        return min(surplus / float(self.sensitivity.sum()), 0.9 * self.upper)

    def mean(self, signal: Floats) -> Floats:
        mean = self.sensitivity * signal
        return mean + self.baseline if np.ndim(self.baseline) else mean

    def unit_variance(self, signal: Floats) -> Floats:
        """The variance of the counts divided by the sensitivity."""
        rate = signal + self.offset
        return np.asarray(rate * (1 + self.curvature * rate))

    def pooled(self) -> float:
        """The one level that explains the total of the counts."""
        level = (self.counts.sum() - np.sum(self.baseline)) / max(np.sum(self.sensitivity), TINY)
        return float(np.clip(level, 0, self.upper))

    def pointwise(self) -> Floats:
        """Maximum likelihood, pixel by pixel; the pooled level where there are no data."""
        level, seen = np.full(self.counts.shape, self.pooled()), self.sensitivity > 0
        np.divide(self.counts - self.baseline, self.sensitivity, out=level, where=seen)
        return np.clip(level, 0, self.upper, out=level)

    def __getitem__(self, index: Any) -> Self:
        background = (
            self.background[index] if isinstance(self.background, np.ndarray) else self.background
        )
        return replace(
            self, counts=self.counts[index], exposure=self.exposure[index], background=background
        )

    def only(self, kept: bool | Booleans | Floats) -> Self:
        """The same data, with each pixel's counts and exposure multiplied by `kept`."""
        return replace(self, counts=self.counts * kept, exposure=self.exposure * kept)


@dataclass(frozen=True, eq=False)
class Likelihood(Moments):
    """A negative log-likelihood that is a sum over pixels. It is convex at infinite dispersion."""

    kind: ClassVar[int]  # of the (convex) term, for the kernels

    @property
    @abstractmethod
    def saturated(self) -> float:
        """Its value for the saturated model, whose means equal the counts."""

    @abstractmethod
    def value(self, signal: Floats) -> float: ...

    @abstractmethod
    def gradient(self, signal: Floats) -> Floats: ...

    @abstractmethod
    def minimiser(self, linear: Floats) -> Floats:
        """The z that minimises the (convex) term plus linear·z; it may lie outside [0, upper]."""

    def misfit(self, signal: Floats) -> float:
        """Its value less that of the saturated model: half the deviance."""
        return self.value(signal) - self.saturated

    @property
    def coefficients(self) -> tuple[Floats, Floats, float | Floats]:
        """The counts, exposure and offset of its `kind` of term in ``src/data_terms.pxd``."""
        return self.counts, self.exposure, self.offset

    @cached_property
    def strictly_convex(self) -> Booleans:
        """Where the term has curvature, so that its conjugate is smooth."""
        return self.exposure > 0

    def convexified(self, signal: Floats) -> Likelihood:
        """A convex term with the same gradient and Fisher information at `signal`."""
        return self


def log_sum(weights: Floats, values: Floats, base: float = 0, scale: float = 1) -> float:
    """Σ weights·log(base + scale·values)."""
    flat = np.ravel(values).astype(np.float64, copy=False)
    return _kernel.log_sum(weights.ravel(), flat, base, scale)
