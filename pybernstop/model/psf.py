"""Point-spread functions: checking one, and changing its sampling or its floor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, as_finite, as_number, check_size, require
from pybernstop._warnings import warn
from pybernstop.model.arrays import outer

MAX_PSF_PIXELS = 2**26  # of one that is computed


def as_psf(psf: ArrayLike, dimensions: int) -> Floats:
    """A checked point-spread function that sums to 1. A number is a Gaussian's σ, in pixels."""
    kernel: Floats = as_finite("psf", psf)
    if kernel.ndim == 0:
        width = as_number("psf", float(kernel), positive=True)
        reach = math.ceil(4 * width)
        check_size("psf", (2 * reach + 1,) * dimensions, MAX_PSF_PIXELS)
        offsets = np.arange(-reach, reach + 1) / max(width, 0.01)
        kernel = outer([np.exp(-(offsets**2) / 2)] * dimensions)
    while kernel.ndim > dimensions and kernel.shape[0] == 1:
        kernel = kernel[0]
    if kernel.ndim != dimensions:
        raise ValueError(
            f"psf has {kernel.ndim} dimensions but a signal has {dimensions}: say which axes of "
            "counts form one signal with axes="
        )
    # What a Fourier transform leaves in the tails of a computed PSF is not a negative entry.
    require("psf", kernel, kernel >= -1e-14 * kernel.max(), "non-negative (clip a measured one)")
    if not kernel.any():
        raise ValueError("psf is 0 everywhere")
    long = [axis for axis, length in enumerate(kernel.shape) if length > 2]
    peaks = np.argwhere(kernel == kernel.max())[:, long]
    if long and ((peaks == 0) | (peaks == np.take(kernel.shape, long) - 1)).all():
        warn(
            "psf peaks in a corner, but its centre is taken to be at index size // 2, so the image "
            "will be shifted; if it is laid out for an FFT, apply numpy.fft.fftshift first",
        )
    kernel = np.maximum(kernel / kernel.max(), 0)
    return np.asarray(kernel / kernel.sum())


def core(psf: Floats) -> tuple[Floats, Floats]:
    """The centre of the PSF's peak, and the σ of a Gaussian that is as wide, along each axis."""
    above = np.maximum(psf - psf.max() / 10, 0).ravel()
    places = np.indices(psf.shape).reshape(psf.ndim, -1)
    centre = np.average(places, 1, above)
    # Cutting a Gaussian at a tenth of its height leaves about 0.6 of its variance.
    return centre, np.sqrt(np.average((places - centre[:, None]) ** 2, 1, above) / 0.6)


def box_around(psf: Floats, widths: float) -> tuple[int, ...]:
    """The odd sides of a box that reaches so many of the PSF's σ from its middle."""
    return tuple(2 * math.ceil(widths * width) + 1 for width in core(psf)[1])


def resampled(psf: Floats, factors: Sequence[float]) -> Floats:
    """The PSF on a grid on which it is `factors` times as many pixels wide, along each axis."""
    halves = [math.ceil(f * (n // 2 + 0.5) - 0.5) for f, n in zip(factors, psf.shape, strict=True)]
    check_size("the resampled psf", tuple(2 * half + 1 for half in halves), MAX_PSF_PIXELS)
    for axis, (half, factor) in enumerate(zip(halves, factors, strict=True)):
        edges = (np.arange(-half, half + 2) - 0.5) / factor + psf.shape[axis] // 2
        psf = _rebinned(psf, edges, axis)
    return psf


def narrowed(psf: Floats, factor: float) -> Floats:
    """The PSF shrunk to `factor` of its width about its peak, in an array of the same shape."""
    for axis, centre in enumerate(core(psf)[0]):
        psf = _rebinned(
            psf, (np.arange(psf.shape[axis] + 1) - 0.5 - centre) / factor + centre, axis
        )
    return psf


def _rebinned(psf: Floats, edges: Floats, axis: int) -> Floats:
    """The light between `edges`, from a monotone cubic through its running sum."""
    from scipy.interpolate import PchipInterpolator

    sums = np.insert(np.cumsum(psf, axis), 0, 0, axis)
    own = np.arange(sums.shape[axis]) - 0.5
    light = np.diff(PchipInterpolator(own, sums, axis)(np.clip(edges, own[0], own[-1])), axis=axis)
    return np.asarray(np.maximum(light, 0) / light.sum())


def without_floor(psf: Floats) -> tuple[Floats | None, bool]:
    """The PSF less its level floor, or None if it has none; and whether that floor is noisy.

    A floor holds over 3% of the light, and is as high in the outermost ring of the array as further
    in. The tails of a real PSF keep falling, and a box has no peak above its floor.
    """
    from scipy.ndimage import uniform_filter

    lengths = np.array(psf.shape)
    offsets = np.abs(np.indices(psf.shape).T - (lengths - 1) / 2) / (lengths / 2)
    radius = offsets.max(axis=-1).T
    rim, ring = psf[radius > 0.8], psf[(radius > 0.6) & (radius <= 0.8)]
    if not (rim.size and ring.size):
        return None, False
    floor, noise = rim.mean(), rim.std()
    level = ring.mean() - floor < 0.15 * floor + 3 * noise / math.sqrt(ring.size)
    if not level or floor * psf.size < 0.03 or psf.max() < 1.1 * floor + 8 * noise:
        return None, False
    # Clipping alone would leave the positive half of the floor's noise as a new floor.
    lit = uniform_filter(psf, 3) > floor + 3 * noise / math.sqrt(3**psf.ndim)
    rest = np.maximum(psf - floor, 0) * lit
    return rest / rest.sum() if rest.any() else None, bool(noise > 0.01 * floor)
