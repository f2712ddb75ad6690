"""A search along one variable, for when every evaluation is dear."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_STRIDE = 0.6
_LIMITS = (-9.0, 6.0)


def descend(error: Callable[[float], float]) -> float:
    """The factor near 1 at which `error` is least: walk downhill, then fit a parabola."""
    octaves, stride = [0.0, _STRIDE], _STRIDE
    values = [error(2**point) for point in octaves]
    if values[1] > values[0]:
        octaves, values, stride = octaves[::-1], values[::-1], -stride
    while values[-1] <= values[-2]:
        if octaves[-1] in _LIMITS or (len(values) > 3 and values[-1] == values[-3]):
            return float(2 ** octaves[-1])
        stride *= 1.3 if len(values) > 4 else 1
        octaves.append(float(np.clip(octaves[-1] + stride, *_LIMITS)))
        values.append(error(2 ** octaves[-1]))
    curvature, slope, _ = np.polyfit(octaves[-3:], np.subtract(values[-3:], values[-2]), 2)
    return float(2 ** (-slope / (2 * curvature)))
