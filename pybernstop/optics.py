"""The point-spread function of a fluorescence microscope, from its optics."""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats, as_number, check_size
from pybernstop.model.psf import MAX_PSF_PIXELS, resample_psf

_SAMPLES = 12  # points in one Airy radius, before the light is summed over each pixel
_STOKES_RATIO = 0.93  # a typical dye's excitation wavelength over its emission wavelength
_WIDEST_CONE = 2.5  # the array's radius grows by at most this much for each unit of depth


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
    wavelength
        That of the emitted light, in µm.
    pixel_size
        The width of a pixel in the sample, in µm.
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
    default_index = 1.0 if na <= 0.95 else 1.333 if na < 1.25 else 1.518
    index = as_number("index", default_index if index is None else index, positive=True)
    if na >= index:
        raise ValueError(f"na must be below the immersion's index, but is {na} against {index}")
    angle = math.asin(na / index)
    airy_radius = 0.61 * wavelength / na
    radius = (4 if pinhole is None else 2) * airy_radius
    depth = 0.0
    if z_step is not None:  # the planes reach the second minimum of the intensity on the axis
        z_step = as_number("z_step", z_step, positive=True)
        depth = z_step * math.ceil(2 * wavelength / (index * (1 - math.cos(angle))) / z_step - 0.5)
    if pinhole is None:  # light out of focus fills a cone
        radius += depth * min(math.tan(angle), _WIDEST_CONE)
    else:
        pinhole = as_number("pinhole, in Airy units,", pinhole, positive=True, below=8)
        radius += airy_radius * max(pinhole - 1, 0)
    step = airy_radius / _SAMPLES
    planes = round(depth / (z_step or 1))  # on each side of the focus
    reach = math.ceil(radius / step)
    pinhole_radius = (pinhole or 0) * _SAMPLES  # in steps
    check_size("the psf", (2 * planes + 1, 2 * reach + 1, 2 * reach + 1), MAX_PSF_PIXELS)
    # The light is the same on both sides of the focus, so only one side is computed.
    depths = np.linspace(0, depth, planes + 1)
    radii = step * _radii(reach + math.ceil(pinhole_radius))
    psf = _focal_intensity(depths, radii, angle, wavelength / index)
    if pinhole is not None:
        laser = _STOKES_RATIO * wavelength if excitation is None else excitation
        laser = as_number("excitation, in µm,", laser, positive=True, below=wavelength * 1.001)
        opening = np.clip(pinhole_radius + 0.5 - _radii(math.ceil(pinhole_radius)), 0, 1)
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

    k = 2 * math.pi / wavelength
    farthest = float(radii.max())
    # The integrands' phase changes by at most so many radians, and each radian gets one node.
    radial_phase = k * farthest * math.sin(angle)
    axial_phase = k * depths[-1] * (1 - math.cos(angle))
    nodes, weights = special.roots_legendre(32 + math.ceil(radial_phase + axial_phase))
    sine, cosine = np.sin(angle * (nodes + 1) / 2), np.cos(angle * (nodes + 1) / 2)
    waves = weights * np.sqrt(cosine) * sine * np.exp(1j * k * np.outer(depths, cosine))
    rings = np.linspace(0, farthest, math.ceil(4 * radial_phase))
    i0, i1, i2 = (
        np.abs(np.einsum("za,ra->zr", waves * factor, special.jv(m, k * np.outer(rings, sine))))
        ** 2
        for m, factor in enumerate([1 + cosine, sine, 1 - cosine])
    )
    return np.asarray(interpolate.CubicSpline(rings, i0 + 2 * i1 + i2, axis=1)(radii))
