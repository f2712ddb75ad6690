"""Chebyshev interpolation over the signal levels of a scene, so that few need be evaluated.

Any expectation under a rule is a polynomial in the probability c of a detection. As a function of
θ = arcsin √c it varies no faster than a Gaussian of width 1/(2√depth). So the range of θ is cut
into panels a few such widths across, on which Chebyshev points reproduce it to about 1e-12.
"""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev

from pybernstop._checks import Floats
from pybernstop.stopping.posterior import detection_chance

_POINTS = 28
_ROOTS = chebyshev.chebpts1(_POINTS)
_TO_SERIES = chebyshev.chebvander(_ROOTS, _POINTS - 1).T * (2 / _POINTS)
_TO_SERIES[0] /= 2
_BATCH = 2**12  # levels whose basis functions fit in the cache


class Collocation:
    """Interpolation points for sorted distinct `levels`, for rules of at most `depth` trials.

    Attributes
    ----------
    signal
        The signal probabilities at which a function must be evaluated.
    """

    def __init__(self, levels: Floats, background: float, depth: int) -> None:
        angles = np.arcsin(np.sqrt(detection_chance(levels, background)))
        panels = np.floor(angles * math.sqrt(depth) / 2)
        # A panel has a slice of the levels, the signals to evaluate, and the levels' positions in
        # [−1, 1]. A panel with few levels is evaluated at those levels, and has no positions.
        self._panels: list[tuple[slice, Floats, Floats | None]] = []
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(panels)) + 1, levels.size]):
            span = slice(start, stop)
            low, half = angles[start], (angles[stop - 1] - angles[start]) / 2
            if stop - start <= _POINTS or half == 0:
                self._panels.append((span, levels[span], None))
            else:
                chances = np.sin(low + half * (_ROOTS + 1)) ** 2
                signal = np.clip((chances - background) / (1 - background), 0, 1)
                self._panels.append((span, signal, (angles[span] - low) / half - 1))
        self.signal = np.concatenate([signal for _, signal, _ in self._panels])

    def interpolate(self, values: Floats) -> Floats:
        """A function at every level, from its `values` at `signal`."""
        ends = np.cumsum([signal.size for _, signal, _ in self._panels])
        parts = []
        for (_, _, positions), known in zip(self._panels, np.split(values, ends[:-1]), strict=True):
            if positions is None:
                parts.append(known)
            else:
                series = _TO_SERIES @ known
                parts += [chebyshev.chebval(x, series) for x in _split_batches(positions)]
        return np.concatenate(parts)

    def compute_weights(self, shares: Floats) -> Floats:
        """Weights w such that Σ w·f(signal) = Σ shares·f(levels), for a smooth function f."""
        parts = []
        for span, _, positions in self._panels:
            if positions is None:
                parts.append(shares[span])
            else:
                pairs = zip(_split_batches(shares[span]), _split_batches(positions), strict=True)
                moments = [share @ chebyshev.chebvander(x, _POINTS - 1) for share, x in pairs]
                parts.append(np.sum(moments, axis=0) @ _TO_SERIES)
        return np.concatenate(parts)


def _split_batches(values: Floats) -> list[Floats]:
    return [values[start : start + _BATCH] for start in range(0, values.size, _BATCH)]
