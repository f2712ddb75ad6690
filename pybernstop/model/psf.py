"""Point-spread functions: checking one, measuring its width, and resampling it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, as_finite, as_number, check_size, require
from pybernstop._warnings import warn
from pybernstop.model.arrays import outer

MAX_PSF_PIXELS = 2**26  # the largest PSF that is computed or resampled


def as_psf(psf: ArrayLike, dimensions: int, image_side: float = math.inf) -> Floats:
    """A checked point-spread function that sums to 1. A number is a Gaussian's σ, in pixels.

    Its array may be larger than the image, but its σ must not exceed the longest `image_side`.
    """
    kernel: Floats = as_finite("psf", psf)
    if kernel.ndim == 0:
        width = as_number("psf", float(kernel), positive=True)
        _check_width(width, image_side)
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
    # Tiny negative values are allowed: a Fourier transform leaves them in a computed PSF's tails.
    require("psf", kernel, kernel >= -1e-14 * kernel.max(), "non-negative (clip a measured one)")
    if not kernel.any():
        raise ValueError("psf is 0 everywhere")
    _check_width(min(measure_core(kernel)[1]), image_side)
    long_axes = [axis for axis, length in enumerate(kernel.shape) if length > 2]
    peaks = np.argwhere(kernel == kernel.max())[:, long_axes]
    if long_axes and ((peaks == 0) | (peaks == np.take(kernel.shape, long_axes) - 1)).all():
        warn(
            "psf peaks in a corner, but its centre is taken to be at index size // 2, so the image "
            "will be shifted; if it is laid out for an FFT, apply numpy.fft.fftshift first",
        )
    kernel = np.maximum(kernel / kernel.max(), 0)
    return np.asarray(kernel / kernel.sum())


def _check_width(width: float, image_side: float) -> None:
    if width > max(image_side, 16):  # a tiny image may still be given an ordinary PSF
        raise ValueError(
            f"psf has a σ of {width:.3g} pixels, but the image is only {image_side} across, so no "
            "detail is left to restore: give its width in pixels"
        )


def measure_core(psf: Floats) -> tuple[Floats, Floats]:
    """The centre of the PSF's peak, and the σ of a Gaussian that is as wide, along each axis."""
    peak = psf > psf.max() / 10
    places, above = np.argwhere(peak), psf[peak] - psf.max() / 10
    centre = np.average(places, 0, above)
    # Cutting a Gaussian at a tenth of its height leaves about 0.6 of its variance.
    return centre, np.sqrt(np.average((places - centre) ** 2, 0, above) / 0.6)


def box_around(psf: Floats, widths: float) -> tuple[int, ...]:
    """The odd sides of a box that reaches so many of the PSF's σ from its middle."""
    return tuple(2 * math.ceil(widths * width) + 1 for width in measure_core(psf)[1])


def resample_psf(psf: Floats, factors: Sequence[float]) -> Floats:
    """The PSF on a grid on which it is `factors` times as many pixels wide, along each axis."""
    halves = [math.ceil(f * (n // 2 + 0.5) - 0.5) for f, n in zip(factors, psf.shape, strict=True)]
    check_size("the resampled psf", tuple(2 * half + 1 for half in halves), MAX_PSF_PIXELS)
    for axis, (half, factor) in enumerate(zip(halves, factors, strict=True)):
        if factor == 1 and psf.shape[axis] % 2:
            continue
        edges = (np.arange(-half, half + 2) - 0.5) / factor + psf.shape[axis] // 2
        psf = _rebin(psf, edges, axis)
    return psf


def narrow_psf(psf: Floats, factor: float) -> Floats:
    """The PSF shrunk to `factor` of its width about its peak, in an array of the same shape."""
    for axis, centre in enumerate(measure_core(psf)[0]):
        psf = _rebin(psf, (np.arange(psf.shape[axis] + 1) - 0.5 - centre) / factor + centre, axis)
    return psf


def _rebin(psf: Floats, edges: Floats, axis: int) -> Floats:
    """The light between `edges`, from a monotone cubic through its running sum."""
    from scipy.interpolate import PchipInterpolator

    sums = np.insert(np.cumsum(psf, axis), 0, 0, axis)
    old_edges = np.arange(sums.shape[axis]) - 0.5
    edges = np.clip(edges, old_edges[0], old_edges[-1])
    light = np.diff(PchipInterpolator(old_edges, sums, axis)(edges), axis=axis)
    return np.asarray(np.maximum(light, 0) / light.sum())
