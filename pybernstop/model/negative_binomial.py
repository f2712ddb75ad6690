"""Poisson counts, and overdispersed ones."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop.model.arrays import pixelwise
from pybernstop.model.likelihood import POISSON, TINY, Likelihood, log_sum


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
        return pixelwise(lambda b, e: b * (e > 0), self.background, self.exposure)

    @cached_property
    def curvature(self) -> float | Floats:
        return self.exposure / self.dispersion if self.dispersion < math.inf else 0.0

    @cached_property
    def saturated(self) -> float:
        return self._value(self.counts)

    @cached_property
    def strictly_convex(self) -> Booleans:
        return self.counts > 0

    def _value(self, mean: Floats) -> float:
        attraction = log_sum(self.counts, mean)
        if self.dispersion == math.inf:
            return float(mean.sum()) - attraction
        return log_sum(self.dispersion + self.counts, mean, 1, 1 / self.dispersion) - attraction

    def value(self, signal: Floats) -> float:
        return self._value(self.mean(signal))

    def gradient(self, signal: Floats) -> Floats:
        mean = self.mean(signal)
        poisson = 1 - self.counts / np.maximum(mean, 1e-30)
        return self.exposure * poisson / (1 + mean / self.dispersion)

    def convexified(self, signal: Floats) -> Likelihood:
        """Poisson's term, with each pixel's part multiplied by its `poisson_share`."""
        if self.dispersion == math.inf:
            return self
        share = poisson_share(self, signal)
        baseline = share * self.baseline if np.ndim(self.baseline) else 0.0
        return NegativeBinomial(share * self.counts, share * self.exposure, baseline)

    def minimiser(self, linear: Floats) -> Floats:
        slope = self.exposure + linear
        level = np.full(slope.shape, math.inf)
        np.divide(self.counts, slope, out=level, where=slope > 1e-100)
        return np.asarray(level - self.offset)


def poisson_share(data: Likelihood, signal: Floats) -> Floats:
    """The share of the variance that is not overdispersion: 1/(1 + μ/r)."""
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
