"""Weighted least squares, as a data term."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pybernstop._checks import Floats
from pybernstop.model.arrays import dot
from pybernstop.model.likelihood import GAUSSIAN, TINY, Likelihood


@dataclass(frozen=True, eq=False)
class LeastSquares(Likelihood):
    """Σ exposure/2·(z − counts/exposure)², whose TV minimiser is also that of "log-tv"."""

    kind, saturated = GAUSSIAN, 0.0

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
