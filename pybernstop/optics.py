"""The point-spread function of a fluorescence microscope, from its optics."""

from __future__ import annotations

import math

from pybernstop._checks import Floats, as_number, check_size
from pybernstop._extras import import_extra
from pybernstop.model.psf import MAX_PSF_PIXELS, resampled

_SAMPLES = 12  # to the Airy radius, before the light is summed over each pixel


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

    It is the vectorial model of Richards and Wolf (1959, doi:10.1098/rspa.1959.0200), as the
    ``psf`` package computes it, summed over each pixel. Install it with ``pybernstop[optics]``.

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
    planes, rings = round(depth / (z_step or 1)) + 1, math.ceil(radius / step) + 1
    check_size("the psf", (2 * planes, 2 * rings, 2 * rings), MAX_PSF_PIXELS)

    optics = import_extra("psf", "optics", "microscope_psf")
    kind, options = optics.EMISSION, {}
    if pinhole is not None:
        laser = 0.93 * wavelength if excitation is None else excitation
        laser = as_number("excitation, in µm,", laser, positive=True, below=wavelength * 1.001)
        kind = optics.CONFOCAL
        options = {"ex_wavelen": 1e3 * min(laser, wavelength), "pinhole_radius": pinhole * airy}
    elif excitation is not None:
        raise ValueError("excitation only shapes a confocal PSF: give a pinhole, or leave it out")
    volume = optics.PSF(
        optics.ISOTROPIC | kind,
        (max(planes, 2), rings),
        (depth or airy, (rings - 1) * step),
        em_wavelen=1e3 * wavelength,
        num_aperture=na,
        refr_index=index,
        underfilling=0,  # a laser fills the pupil evenly
        **options,
    ).volume()
    volume = volume if planes > 1 else volume[1:2]
    psf = resampled(volume, [1, step / pixel_size, step / pixel_size])
    return psf[0] if z_step is None else psf
