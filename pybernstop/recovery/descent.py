"""A search along one variable, for when every evaluation is dear."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def descend(error: Callable[[float], float], stride: float, reach: float = 10.0) -> float:
    """The minimum of `error` nearest 0: walk downhill, then fit a parabola to the last three."""
    points = [0.0, stride]
    values = [error(point) for point in points]
    if values[1] > values[0]:
        points, values, stride = points[::-1], values[::-1], -stride
    while values[-1] <= values[-2]:
        if abs(points[-1]) >= reach or (len(points) > 3 and values[-1] == values[-3]):
            return points[-1]
        points.append(points[-1] + stride * 1.3 ** max(len(points) - 4, 0))
        values.append(error(points[-1]))
    curvature, slope, _ = np.polyfit(points[-3:], np.subtract(values[-3:], values[-2]), 2)
    return float(-slope / (2 * curvature))
