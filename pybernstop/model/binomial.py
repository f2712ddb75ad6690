"""Detections in a number of pulses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pybernstop._checks import Floats
from pybernstop.model.arrays import pixelwise
from pybernstop.model.likelihood import BINOMIAL, TINY, Likelihood, log_sum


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

    @cached_property
    def offset(self) -> float | Floats:
        return self.background / (1 - self.background)

    @cached_property
    def misses(self) -> Floats:
        return self.exposure - self.counts

    @cached_property
    def saturated(self) -> float:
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
        # s·d² − (s + m)·d + k = 0. Every check of the gap comes here, so arrays are reused.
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
