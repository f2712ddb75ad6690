"""Expectation maximisation (Richardson–Lucy, MLEM), with Nesterov's momentum.

Shepp and Vardi (1982), doi:10.1109/TMI.1982.4307558. The extrapolation is like that of Biggs and
Andrews (1997), doi:10.1364/AO.36.001766.
"""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats
from pybernstop._kernels import em
from pybernstop._threads import check_abandoned
from pybernstop.model.operators import Operator

_ROUNDING = 1e-6  # of the largest rate: above the errors of a transform in single precision


class EM:
    """Steps on Σ weights·KL(rates | A x + offset) + Σ pull·KL(centre | x), for x between bounds.

    They start from `image`, and keep their momentum from one `advance` to the next. The work is in
    single precision, so the rates and the weights should be near 1.
    """

    def __init__(
        self,
        operator: Operator,
        rates: Floats,
        weights: Floats,
        image: Floats,
        offset: float | Floats = 0.0,
        upper: float = math.inf,
    ):
        self._operator, self._upper, self._age = operator, upper, 0
        self._tiny = _ROUNDING * (float(rates.max()) or 1.0)
        self._counts = _single(weights * (rates + self._tiny))
        self._offset = _single(np.broadcast_to(offset + self._tiny, rates.shape))
        self.sensitivity: Floats = np.maximum(operator.adjoint(_single(weights)), 0)
        self.image = _single(image + self._tiny)
        self._ahead = self.image.copy()

    def advance(
        self, steps: int, centre: Floats, pull: float | Floats, lower: float | Floats = 0.0
    ) -> Floats:
        """The image after so many more steps. A pixel that no count sees takes the `centre`."""
        operator, ahead = self._operator, self._ahead
        pull = pull + 1e-5 * float(self.sensitivity.mean()) + 1e-30
        scale = _single(1 / (self.sensitivity + pull)).ravel()
        base = _single(pull * (centre + self._tiny)).ravel() * scale
        bounds = _single(np.broadcast_to(lower, ahead.shape)).ravel(), self._upper
        for _ in range(steps):
            check_abandoned()
            self._age += 1
            ratios = np.ascontiguousarray(operator.forward(ahead))
            em.divide(ratios.ravel(), self._counts.ravel(), self._offset.ravel())
            back, momentum = operator.adjoint(ratios).ravel(), self._age / (self._age + 3)
            em.update(self.image.ravel(), ahead.ravel(), back, scale, base, *bounds, momentum)
        return self.image.copy()


def _single(values: float | Floats) -> Floats:
    return np.ascontiguousarray(values, np.float32)
