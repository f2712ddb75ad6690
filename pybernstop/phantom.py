"""The Shepp-Logan phantom, a standard test image."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import as_whole

# Intensity, semi-axes (x, y), centre (x, y) and rotation in degrees, with Toft's higher contrast.
_ELLIPSES = (
    (1.0, 0.69, 0.92, 0.0, 0.0, 0),
    (-0.8, 0.6624, 0.874, 0.0, -0.0184, 0),
    (-0.2, 0.11, 0.31, 0.22, 0.0, -18),
    (-0.2, 0.16, 0.41, -0.22, 0.0, 18),
    (0.1, 0.21, 0.25, 0.0, 0.35, 0),
    (0.1, 0.046, 0.046, 0.0, 0.1, 0),
    (0.1, 0.046, 0.046, 0.0, -0.1, 0),
    (0.1, 0.046, 0.023, -0.08, -0.605, 0),
    (0.1, 0.023, 0.023, 0.0, -0.606, 0),
    (0.1, 0.023, 0.046, 0.06, -0.605, 0),
)


def shepp_logan(size: int = 100) -> NDArray[np.float64]:
    """The modified Shepp-Logan phantom: a sum of ten ellipses, with values from 0 to 1.

    Parameters
    ----------
    size
        Pixels along each side, at most 16,384.

    Returns
    -------
    ndarray
        A float64 image of shape (size, size).

    Examples
    --------
    >>> phantom = shepp_logan(100)
    >>> phantom.shape, round(float(phantom.mean()), 5)
    ((100, 100), 0.11992)
    """
    size = as_whole("size", size, least=1, most=16_384)
    x = np.linspace(-1, 1, size) if size > 1 else np.zeros(1)
    y = x[::-1, None]
    image = np.zeros((size, size))
    for intensity, x_axis, y_axis, x_centre, y_centre, degrees in _ELLIPSES:
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        along = ((x - x_centre) * cos + (y - y_centre) * sin) / x_axis
        across = ((y - y_centre) * cos - (x - x_centre) * sin) / y_axis
        image[along**2 + across**2 <= 1] += intensity
    return np.abs(image.round(1))  # 1 − 0.8 − 0.2 is not quite 0 in floating point
