"""Expectation maximisation (Richardson–Lucy, MLEM), with Nesterov's momentum.

Shepp and Vardi (1982), doi:10.1109/TMI.1982.4307558. The extrapolation is like that of Biggs and
Andrews (1997), doi:10.1364/AO.36.001766.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from pybernstop._checks import Floats
from pybernstop._kernels import em
from pybernstop._threads import check_abandoned
from pybernstop.model.operators import Operator

_ROUNDING = 1e-6  # this fraction of the largest rate exceeds an FFT's single-precision errors


class EM:
    """Steps that minimise Σ weights·KL(rates | A x + offset) + Σ penalty·KL(target | x).

    A applies the `operators` in turn. The steps start from `image`, and keep their momentum from
    one `advance` to the next. They are in single precision, so the rates should be near 1.
    """

    def __init__(
        self,
        operators: Sequence[Operator],
        rates: Floats,
        weights: Floats,
        image: Floats,
        offset: float | Floats = 0.0,
    ):
        self._operators = operators
        self._steps = 0
        self._tiny = _ROUNDING * (float(rates.max()) or 1.0)
        self._counts = _as_float32(weights * (rates + self._tiny))
        self._offset = _as_float32(np.broadcast_to(offset + self._tiny, rates.shape))
        self.sensitivity: Floats = np.maximum(self._adjoint(_as_float32(weights)), 0)
        self.image = _as_float32(image + self._tiny)
        self._extrapolated = self.image.copy()  # where the next step starts

    def advance(
        self, steps: int, target: Floats, penalty: float | Floats, lower: float | Floats = 0.0
    ) -> Floats:
        """The image after so many more `steps`, kept at or above `lower`.

        A pixel that contributes to no count takes the value of the `target`.
        """
        extrapolated = self._extrapolated
        penalty = penalty + 1e-5 * float(self.sensitivity.mean()) + 1e-30
        scale = _as_float32(1 / (self.sensitivity + penalty)).ravel()
        base = _as_float32(penalty * (target + self._tiny)).ravel() * scale
        lower = _as_float32(np.broadcast_to(lower, extrapolated.shape)).ravel()
        for _ in range(steps):
            check_abandoned()
            self._steps += 1
            ratios = _as_float32(
                reduce(lambda x, each: each.forward(x), self._operators, extrapolated)
            )
            em.divide_counts(ratios.ravel(), self._counts.ravel(), self._offset.ravel())
            factors = self._adjoint(ratios).ravel()
            momentum = self._steps / (self._steps + 3)
            em.update_image(
                self.image.ravel(), extrapolated.ravel(), factors, scale, base, lower, momentum
            )
        return self.image.copy()

    def _adjoint(self, values: Floats) -> Floats:
        return reduce(lambda y, each: each.adjoint(y), reversed(self._operators), values)


def _as_float32(values: float | Floats) -> Floats:
    return np.ascontiguousarray(values, np.float32)
