"""The distributions of counts, given a signal z = A x.

A filter needs only their mean and variance. The solvers also minimise their negative logarithm. A
pixel with no exposure, or no trials, contributes to neither.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop._kernels import log_sum as _kernel
from pybernstop.model.arrays import dot, pixelwise

LINEAR, GAUSSIAN, POISSON, BINOMIAL = range(4)  # as in src/data_terms.pxd
TINY = 1e-300
LEAST_FANO_FACTOR = 0.05  # the variance over the mean of binomial counts, as in training the prior


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """Counts of mean μ = sensitivity·z + baseline and variance μ·(1 + curvature·μ/sensitivity).

    For Poisson counts the sensitivity is the exposure, the baseline is the background, and the
    curvature is 0. `counts` and `exposure` share one shape. The signal z lies between 0 and
    `upper`. The "term" is the negative log-likelihood, which is convex at infinite dispersion.
    """

    counts: Floats
    exposure: Floats
    background: float | Floats = 0.0
    dispersion: float = math.inf
    upper: float = math.inf

    binomial: ClassVar[bool] = False  # whether the exposure is a number of trials
    kind: ClassVar[int]  # which of the kernels' convex data terms it is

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
        """The variance's quadratic coefficient: negative for binomial counts, 0 for Poisson's."""
        return 0.0

    @property
    def offset(self) -> float | Floats:
        """The background in units of the signal: baseline/sensitivity."""
        if not np.ndim(self.baseline):
            return 0.0
        return pixelwise(lambda b, s: b / np.maximum(s, TINY), self.baseline, self.sensitivity)

    @cached_property
    def typical(self) -> float:
        """About the signal's mean, but strictly between 0 and `upper` whatever the counts."""
        total = float(self.counts.sum())
        net_counts = max(total - float(np.sum(self.baseline)), math.sqrt(abs(total)), 1.0)
        return min(net_counts / float(self.sensitivity.sum()), 0.9 * self.upper)

    def mean(self, signal: Floats) -> Floats:
        mean = self.sensitivity * signal
        return mean + self.baseline if np.ndim(self.baseline) else mean

    def unit_variance(self, signal: Floats) -> Floats:
        """The variance of the counts divided by the sensitivity."""
        rate = signal + self.offset
        return np.asarray(rate * (1 + self.curvature * rate))

    def fano_factor(self, signal: Floats) -> Floats:
        """The variance of the counts over their mean. Divided by it, they are like Poisson's."""
        rate = signal + self.offset
        return np.asarray(np.maximum(1 + self.curvature * rate, LEAST_FANO_FACTOR))

    def pooled(self) -> float:
        """The uniform signal whose mean total equals that of the counts."""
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

    @property
    @abstractmethod
    def perfect_fit(self) -> float:
        """The term's value if the means equalled the counts."""

    @abstractmethod
    def value(self, signal: Floats) -> float: ...

    @abstractmethod
    def gradient(self, signal: Floats) -> Floats: ...

    @abstractmethod
    def minimiser(self, linear: Floats) -> Floats:
        """The z that minimises the (convex) term plus linear·z; it may lie outside [0, upper]."""

    def misfit(self, signal: Floats) -> float:
        """The term's value less that of a perfect fit, which is half the deviance."""
        return self.value(signal) - self.perfect_fit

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


@dataclass(frozen=True, eq=False)
class Binomial(Likelihood):
    """k detections in m = `exposure` trials, each with probability 1 − (1 − z)(1 − background).

    The likelihood is the same whatever stopping rule set the trials.
    """

    upper: float = 1.0

    binomial, kind = True, BINOMIAL

    @cached_property
    def sensitivity(self) -> Floats:
        if not np.any(self.background):
            return self.exposure
        return pixelwise(np.multiply, self.exposure, 1 - self.background)

    @cached_property
    def baseline(self) -> float | Floats:
        if not np.any(self.background):
            return 0.0
        return pixelwise(np.multiply, self.exposure, self.background)

    @property
    def curvature(self) -> float | Floats:
        return self.background - 1

    @property
    def offset(self) -> float | Floats:
        return self.background / (1 - self.background)

    @cached_property
    def misses(self) -> Floats:
        return self.exposure - self.counts

    @cached_property
    def perfect_fit(self) -> float:
        return self._value(self.counts / np.maximum(self.exposure, TINY))

    def _value(self, chance: Floats) -> float:
        return -log_sum(self.counts, chance) - log_sum(self.misses, chance, 1, -1)

    def value(self, signal: Floats) -> float:
        if np.any(self.background):
            signal = self.background + (1 - self.background) * signal
        return self._value(signal)

    def gradient(self, signal: Floats) -> Floats:
        hit = np.maximum(signal + self.offset, 1e-30)
        return np.asarray(self.misses / np.maximum(1 - signal, 1e-30) - self.counts / hit)

    def minimiser(self, linear: Floats) -> Floats:
        # With s = linear/(1 − background), the detection probability d solves
        # s·d² − (s + m)·d + k = 0. This runs at every test of convergence, so arrays are reused.
        slope = linear / (1 - self.background)
        middle, root = slope + self.exposure, slope * self.counts
        root *= -4
        root += middle**2
        np.sqrt(np.maximum(root, 0, out=root), out=root)
        root += np.abs(middle)
        rising = middle > 0
        detection = np.divide(2 * self.counts, root, out=root, where=rising)
        if not rising.all():
            detection[~rising] /= np.maximum(-2 * slope[~rising], TINY)
        detection -= self.background
        detection /= 1 - self.background
        return detection

    @property
    def coefficients(self) -> tuple[Floats, Floats, float | Floats]:
        return self.counts, self.misses, self.offset


@dataclass(frozen=True, eq=False)
class LeastSquares(Likelihood):
    """Σ exposure/2·(z − counts/exposure)², whose TV minimiser is also that of "log-tv"."""

    kind, perfect_fit = GAUSSIAN, 0.0

    @classmethod
    def like(cls, other: Likelihood) -> LeastSquares:
        """The term that has the mean and the range of `other`."""
        return cls(other.counts - other.baseline, other.sensitivity, upper=other.upper)

    def unit_variance(self, signal: Floats) -> Floats:
        return np.ones(signal.shape)

    def value(self, signal: Floats) -> float:
        residual = self.gradient(signal)
        return dot(residual, residual / np.maximum(self.exposure, TINY)) / 2

    def gradient(self, signal: Floats) -> Floats:
        return self.exposure * signal - self.counts

    def minimiser(self, linear: Floats) -> Floats:
        return (self.counts - linear) / np.maximum(self.exposure, 1e-100)


@dataclass(frozen=True, eq=False)
class NegativeBinomial(Likelihood):
    """Counts of mean μ = exposure·z + background and variance μ + μ²/r, where r is `dispersion`.

    The term is (r + y)·log(1 + μ/r) − y·log μ, which tends to Poisson's μ − y·log μ.
    """

    kind = POISSON

    @cached_property
    def baseline(self) -> float | Floats:
        if not np.any(self.background):
            return 0.0
        return pixelwise(lambda b, e: b if e.all() else b * (e > 0), self.background, self.exposure)

    @cached_property
    def curvature(self) -> float | Floats:
        return self.exposure / self.dispersion if self.dispersion < math.inf else 0.0

    @cached_property
    def perfect_fit(self) -> float:
        return self._value(self.counts)

    @cached_property
    def strictly_convex(self) -> Booleans:
        return self.counts > 0

    def _value(self, mean: Floats) -> float:
        logs = log_sum(self.counts, mean)
        if self.dispersion == math.inf:
            return float(mean.sum()) - logs
        return log_sum(self.dispersion + self.counts, mean, 1, 1 / self.dispersion) - logs

    def value(self, signal: Floats) -> float:
        return self._value(self.mean(signal))

    def gradient(self, signal: Floats) -> Floats:
        mean = self.mean(signal)
        poisson = 1 - self.counts / np.maximum(mean, 1e-30)
        return self.exposure * poisson / (1 + mean / self.dispersion)

    def convexified(self, signal: Floats) -> Likelihood:
        """Poisson's term, with each pixel's part multiplied by its `poisson_fraction`."""
        if self.dispersion == math.inf:
            return self
        fraction = poisson_fraction(self, signal)
        baseline = fraction * self.baseline if np.ndim(self.baseline) else 0.0
        return NegativeBinomial(fraction * self.counts, fraction * self.exposure, baseline)

    def minimiser(self, linear: Floats) -> Floats:
        slope = self.exposure + linear
        level = np.full(slope.shape, math.inf)
        np.divide(self.counts, slope, out=level, where=slope > 1e-100)
        return np.asarray(level - self.offset)


def poisson_fraction(data: Likelihood, signal: Floats) -> Floats:
    """The fraction of the variance that is not overdispersion: 1/(1 + μ/r)."""
    return 1 / (1 + data.mean(signal) / data.dispersion)


def count_deviance(counts: Floats, mean: Floats, dispersion: float) -> Floats:
    """Twice the log-likelihood that each count loses by having this `mean`, and not its own."""
    spread = counts - mean
    if dispersion < math.inf:
        spread = (counts + dispersion) * np.log1p(spread / (mean + dispersion))
    logs = np.log(np.maximum(counts, TINY)) - np.log(np.maximum(mean, TINY))
    return np.asarray(2 * (counts * logs - spread))


def draw_counts(mean: Floats, dispersion: float, rng: np.random.Generator) -> Integers:
    """Poisson counts whose rates are gamma-distributed about `mean`, with shape `dispersion`."""
    if dispersion < math.inf:
        mean = mean * (rng.standard_gamma(dispersion, mean.shape) / dispersion)
    return np.asarray(rng.poisson(mean))


def log_sum(weights: Floats, values: Floats, base: float = 0, scale: float = 1) -> float:
    """Σ weights·log(base + scale·values)."""
    flat = np.ravel(values).astype(np.float64, copy=False)
    return _kernel.sum_logs(weights.ravel(), flat, base, scale)
