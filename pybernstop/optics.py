"""The point-spread function of a fluorescence microscope, from its optics."""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats, as_number, check_size
from pybernstop.model.psf import MAX_PSF_PIXELS, resample_psf

_SAMPLES = 12  # points in one Airy radius, before the light is summed over each pixel


def microscope_psf(
    *,
    na: float,
    wavelength: float,
    pixel_size: float,
    z_step: float | None = None,
    index: float | None = None,
    pinhole: float | None = None,
    excitation: float | None = None,
) -> Floats:
    """The PSF of an ideal widefield or confocal microscope, for `reconstruct`.

    It is the vectorial model of Richards and Wolf (1959, doi:10.1098/rspa.1959.0200) for
    unpolarised light, summed over each pixel. The intensity is::

        |I₀|² + 2|I₁|² + |I₂|²
        Iₘ(r, z) = ∫ √cos θ · sin θ · aₘ(θ) · Jₘ(k·r·sin θ) · exp(i·k·z·cos θ) dθ

    The integrals run over the aperture, with a₀ = 1 + cos θ, a₁ = sin θ, a₂ = 1 − cos θ and
    k = 2π·index/wavelength. A confocal PSF is the laser's intensity times the emitted light that
    passes the pinhole.

    Parameters
    ----------
    na
        The objective's numerical aperture.
    wavelength, pixel_size
        Of the emitted light, and of a pixel in the sample, in µm.
    z_step
        The distance between planes, in µm. Without it the PSF is that of the focal plane.
    index
        The immersion's refractive index. By default that of air up to an NA of 0.95, of water
        (1.333) below 1.25, and otherwise of oil (1.518).
    pinhole
        The diameter of a confocal pinhole, in Airy units of 1.22·wavelength/na. None is widefield.
    excitation
        The wavelength of a confocal microscope's laser, in µm; by default 0.93·wavelength.

    Returns
    -------
    psf
        (Y, X) or (Z, Y, X), of odd lengths, with a sum of 1.

    Examples
    --------
    >>> microscope_psf(na=1.4, wavelength=0.52, pixel_size=0.08, z_step=0.2, pinhole=1).shape
    (13, 13, 13)
    """
    from scipy.signal import fftconvolve

    na = as_number("na", na, positive=True)
    wavelength = as_number("wavelength, in µm,", wavelength, positive=True, below=20)
    pixel_size = as_number("pixel_size", pixel_size, positive=True)
    usual = 1.0 if na <= 0.95 else 1.333 if na < 1.25 else 1.518
    index = as_number("index", usual if index is None else index, positive=True)
    if na >= index:
        raise ValueError(f"na must be below the immersion's index, but is {na} against {index}")
    angle, airy = math.asin(na / index), 0.61 * wavelength / na
    depth, radius = 0.0, (4 if pinhole is None else 2) * airy
    if z_step is not None:  # out to the second dark point on the axis
        z_step = as_number("z_step", z_step, positive=True)
        depth = z_step * math.ceil(2 * wavelength / (index * (1 - math.cos(angle))) / z_step - 0.5)
    if pinhole is None:  # light out of focus fills a cone
        radius += depth * min(math.tan(angle), 2.5)
    else:
        pinhole = as_number("pinhole, in Airy units,", pinhole, positive=True, below=8)
        radius += airy * max(pinhole - 1, 0)
    step = airy / _SAMPLES
    planes, reach = round(depth / (z_step or 1)), math.ceil(radius / step)
    hole = (pinhole or 0) * _SAMPLES  # the pinhole's radius, in steps
    check_size("the psf", (2 * planes + 1, 2 * reach + 1, 2 * reach + 1), MAX_PSF_PIXELS)
    # The light is the same on both sides of the focus, so only one side is computed.
    depths, radii = np.linspace(0, depth, planes + 1), step * _radii(reach + math.ceil(hole))
    psf = _focal_intensity(depths, radii, angle, wavelength / index)
    if pinhole is not None:
        laser = 0.93 * wavelength if excitation is None else excitation
        laser = as_number("excitation, in µm,", laser, positive=True, below=wavelength * 1.001)
        opening = np.clip(hole + 0.5 - _radii(math.ceil(hole)), 0, 1)
        psf = fftconvolve(psf, opening[None], "valid", axes=(1, 2))
        psf *= _focal_intensity(depths, step * _radii(reach), angle, laser / index)
    elif excitation is not None:
        raise ValueError("excitation only shapes a confocal PSF: give a pinhole, or leave it out")
    psf = resample_psf(np.concatenate([psf[:0:-1], psf]), [1, step / pixel_size, step / pixel_size])
    return psf[0] if z_step is None else psf


def _radii(reach: int) -> Floats:
    """The distance of each pixel from the middle of a square with sides of 2·reach + 1."""
    return np.asarray(np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]))


def _focal_intensity(depths: Floats, radii: Floats, angle: float, wavelength: float) -> Floats:
    """|I₀|² + 2|I₁|² + |I₂|² for an aperture of this half `angle`, at the medium's `wavelength`."""
    from scipy import interpolate, special

    k, farthest = 2 * math.pi / wavelength, float(radii.max())
    # The integrands' phase changes by at most so many radians, and each radian gets one node.
    across, along = k * farthest * math.sin(angle), k * depths[-1] * (1 - math.cos(angle))
    nodes, weights = special.roots_legendre(32 + math.ceil(across + along))
    sine, cosine = np.sin(angle * (nodes + 1) / 2), np.cos(angle * (nodes + 1) / 2)
    waves = weights * np.sqrt(cosine) * sine * np.exp(1j * k * np.outer(depths, cosine))
    rings = np.linspace(0, farthest, math.ceil(4 * across))
    i0, i1, i2 = (
        np.abs(np.einsum("za,ra->zr", waves * factor, special.jv(m, k * np.outer(rings, sine))))
        ** 2
        for m, factor in enumerate([1 + cosine, sine, 1 - cosine])
    )
    return np.asarray(interpolate.CubicSpline(rings, i0 + 2 * i1 + i2, axis=1)(radii))
