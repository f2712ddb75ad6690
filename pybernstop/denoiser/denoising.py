"""The learned prior's one entry point."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, check_size
from pybernstop._kernels.pyramid import LEAST_EXPOSURE
from pybernstop._threads import count_workers
from pybernstop.denoiser.graph import estimate, expected_rate

LEAST_DISPERSION = 0.05  # of binomial counts, relative to Poisson's, as in training
LONGEST_ROW = 2048  # the kernels keep about 120 kB for each column


class Denoised(NamedTuple):
    """Each pixel's estimated rate, its variance, and the same mean of any further sums."""

    mean: Floats
    variance: Floats
    carried: Floats | None = None


def denoise(
    counts: ArrayLike,
    exposure: ArrayLike = 1.0,
    curvature: ArrayLike | None = None,
    *,
    sums: ArrayLike | None = None,
    workers: int | None = 1,
) -> Denoised:
    """Estimate the rate of ``counts ~ Poisson(exposure · rate)`` on one line or one image.

    Each pixel's estimate is Σ w·counts / Σ w·exposure, with positive weights w that the network
    chooses. The values are not checked: where there is exposure, counts must be finite and not
    negative.

    Parameters
    ----------
    counts
        Of one or two dimensions. They need not be whole.
    exposure
        In any unit. A pixel with none is missing, whatever its counts and sums.
    curvature
        For counts of variance μ·(1 + curvature·rate): −1 for binomial counts, whose exposure is
        their trials, and exposure/r for negative binomial ones.
    sums
        Of shape ``(n, *counts.shape)``: other quantities that the photons carry, summed in each
        pixel. ``carried`` is Σ w·sums / Σ w·exposure.
    workers
        The number of threads, which does not change the result.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(20 * 0.25, (64, 64))
    >>> print(denoise(counts, 20).mean[32, 32].round(2))
    0.25
    """
    counts, exposure = np.asarray(counts), np.asarray(exposure)
    shape = counts.shape
    if counts.ndim not in (1, 2):
        raise ValueError(f"counts must be a line or an image, but their shape is {shape}")
    check_size("counts", shape)
    further = np.empty((0, *shape)) if sums is None else np.asarray(sums)
    if further.shape[1:] != shape:
        raise ValueError(f"sums must have a first axis and then {shape}, not {further.shape}")

    # A long line, or a wide image, is stood on its end.
    rows, columns = (1, *shape)[-2:]
    transposed = columns > max(rows, LONGEST_ROW)
    height, width = (columns, rows) if transposed else (rows, columns)
    data = np.empty((height, 2 + len(further), width), np.float32)
    planes = data.transpose((1, 2, 0) if transposed else (1, 0, 2))  # the caller's way up

    usual = float(exposure.mean(dtype=float)) or 1.0
    np.divide(exposure, usual, out=planes[0], dtype=float)
    planes[1], planes[2:] = counts, further.reshape(-1, rows, columns)
    if not exposure.all():
        np.copyto(data, 0, where=data[:, :1] == 0)
    data[:, 0] += LEAST_EXPOSURE
    if curvature is not None:
        _temper(data, np.broadcast_to(curvature, (rows, columns)), usual, transposed)

    estimate(data, transposed, count_workers(workers))
    error, mean, carried = (
        np.multiply(x, 1 / usual, dtype=float, order="C")
        for x in (planes[0], planes[1], planes[2:])
    )
    variance = np.square(error, out=error).reshape(shape)
    return Denoised(
        mean.reshape(shape), variance, None if sums is None else carried.reshape(further.shape)
    )


def _temper(data: Floats, curvature: Floats, usual: float, transposed: bool) -> None:
    """Divide the data by their variance over their mean, which makes them like Poisson counts."""
    dispersion = np.multiply(
        expected_rate(data), curvature.T if transposed else curvature, dtype=float
    )
    dispersion /= usual
    dispersion += 1
    data /= np.fmax(dispersion, LEAST_DISPERSION, out=dispersion)[:, None]
