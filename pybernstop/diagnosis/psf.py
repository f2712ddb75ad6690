"""Whether a PSF is the raw image of a bead, and whether it is too wide for the data.

If a PSF is too wide, the sharp edges and dark gaps of the signal can only be fitted by an image
with negative values, or with dark rings around its stars. A PSF that is too narrow fits any signal,
so that fault cannot be seen; it only leaves the result less sharp.

The floor of a PSF is a uniform level under it, such as the camera's offset in the image of a bead.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.diagnosis.beads import centre_bead
from pybernstop.methods.deconvolution import crop_to_brightest
from pybernstop.methods.sharpening import denoise_signal, find_sky_near_stars, start_em
from pybernstop.model.arrays import dot
from pybernstop.model.convolution import Convolution
from pybernstop.model.observation import Model
from pybernstop.model.psf import narrow_psf

_STEP = 0.85  # each trial width is this fraction of the one before
_MOST_STEPS = 8
# Even a right PSF fits a little worse than a narrower one, because the denoised signal has errors
# and EM stops early. So χ² may differ by the (empirical) tolerance 1 + a·noise + (b + c·f)·detail.
# Here noise is the χ² expected from the denoised signal's variance, detail is the χ² between the
# signal and a second blur of it, and f is detail over the signal's χ² about its mean.
_NOISE_TOLERANCE = 0.025  # a
_DETAIL_TOLERANCE = 0.0012  # b
_STAR_TOLERANCE = 0.021  # c
_DETAIL_OF_PICTURES = 0.1  # f is under this in an ordinary picture, and 0.2 to 0.4 on stars
# Where the sky level can be measured, the image around a star must keep this fraction of it.
_DARKEST_RING = 0.7
# Elsewhere the tolerance is multiplied by a factor that rises with f, because the denoiser makes
# faint stars too sharp. These are two values of f, and the factors at them.
_FACTOR_WITHOUT_SKY = (_DETAIL_OF_PICTURES, 0.35), (1, 2.75)


def clean_psf(psf: Floats) -> tuple[Floats, str]:
    """The PSF centred and without its floor if it is a raw bead, and what was changed in it."""
    _, noisy = _measure_floor(psf)
    return (centre_bead(psf), "centred and stripped of its floor") if noisy else (psf, "")


def check_psf(model: Model, workers: int) -> tuple[Floats, str]:
    """The PSF to use with the data of this `model`, and what was changed in it, if anything."""
    assert isinstance(model.operator, Convolution)
    psf, boundary = model.operator.psf, model.operator.boundary
    model = crop_to_brightest(model)
    if not np.any(model.likelihood.counts * model.importance):
        return psf, ""
    data, (signal, variance) = denoise_signal(model.likelihood, workers)
    unit = data.typical
    rates = signal / unit
    measured = (data.counts - data.baseline) / np.maximum(unit * data.sensitivity, 1e-30)
    # The weights of a χ², limited so that a part far darker than most does not dominate it.
    weights = (model.importance > 0) * unit**2 * data.sensitivity
    weights /= data.unit_variance(signal + 0.05 * unit)
    noise = dot(weights, variance) / unit**2
    contrast = dot(weights, (rates - np.average(rates, weights=weights)) ** 2) or 1.0
    sky = np.quantile(rates, 0.1)

    def try_psf(psf: Floats, has_sky: bool | None) -> tuple[Floats, float, bool]:
        """The best image's χ² against the signal and the counts, its tolerance, and `has_sky`.

        That is whether the sky level can be measured. If it is None, it is decided here.
        """
        blur = Convolution(psf, rates.shape, boundary, workers=workers)
        detail = dot(weights, (blur.forward(rates) - rates) ** 2)
        em = start_em(data, signal, blur)
        image = em.advance(40, rates, 1e-3 * em.sensitivity)
        if has_sky is None:  # not in a volume, among crowded stars, or if points dominate the image
            uncrowded = detail / contrast < _DETAIL_OF_PICTURES or np.median(rates) < 1.15 * sky
            few_points = np.sum((image - rates) ** 2) < np.sum(rates**2)
            has_sky = bool(rates.ndim < 3 and uncrowded and few_points)
        lower: float | Floats = 0.0
        if has_sky:
            lower = _DARKEST_RING * np.minimum(find_sky_near_stars(image, rates, psf), sky)
        blurred = blur.forward(em.advance(30, rates, 3e-4 * em.sensitivity, lower))
        misfits = np.array([dot(weights, (blurred - each) ** 2) for each in (rates, measured)])
        per_detail = _DETAIL_TOLERANCE + _STAR_TOLERANCE * detail / contrast
        tolerance = 1 + _NOISE_TOLERANCE * noise + per_detail * detail
        if not has_sky:
            tolerance *= float(np.interp(detail / contrast, *_FACTOR_WITHOUT_SKY))
        return misfits, tolerance * (2 if rates.ndim == 3 else 1), has_sky  # EM is slower in 3-D

    # A change to the PSF must lower both misfits. That against the denoised signal is not enough,
    # because the denoiser removes the faint diffraction rings of a star.
    misfits, tolerance, has_sky = try_psf(psf, None)
    changes = []
    # A floor without noise may be real haze, so it is only removed if that improves the fit.
    if floor := _measure_floor(psf)[0]:
        without_floor = np.maximum(psf - floor, 0)
        without_floor /= without_floor.sum()
        new_misfits, new_tolerance, _ = try_psf(without_floor, has_sky)
        if min(misfits - new_misfits) > new_tolerance:
            psf, misfits, tolerance = without_floor, new_misfits, new_tolerance
            changes.append("stripped of its floor")
    steps = 0
    while misfits[0] > tolerance and steps < _MOST_STEPS:
        new_misfits, new_tolerance, _ = try_psf(narrow_psf(psf, _STEP ** (steps + 1)), has_sky)
        if min(misfits - new_misfits) <= tolerance:
            break
        misfits, tolerance = new_misfits, new_tolerance
        steps += 1
    if steps:
        # The first width that passes may still be too wide, which does more harm than too narrow.
        psf = narrow_psf(psf, _STEP ** (steps + 1))
        changes.append(f"narrowed to {_STEP ** (steps + 1):.0%} of its width")
    return psf, " and ".join(changes)


def _measure_floor(psf: Floats) -> tuple[float, bool]:
    """The height of the floor under the PSF, or 0 if it has none; and whether it is noisy.

    In the plane of the peak, a floor is about as high at the rim of the array as further in,
    whereas the wings of a real PSF keep falling.
    """
    from scipy.ndimage import uniform_filter

    plane = psf[np.unravel_index(psf.argmax(), psf.shape)[:-2]]
    lengths = np.array(plane.shape)
    smooth = uniform_filter(plane, 3)
    radius = (np.abs(2 * np.indices(plane.shape).T + 1 - lengths) / lengths).max(axis=-1).T
    rim, ring = radius > 0.8, (radius > 0.6) & (radius <= 0.8)
    if not (rim.any() and ring.any()) or (floor := np.median(smooth[rim])) * psf.size < 1e-3:
        return 0.0, False
    # Unlike symmetric diffraction rings, noise differs on opposite sides of the centre.
    noise = np.quantile(np.abs(plane - smooth - np.flip(plane - smooth))[rim], 0.68) / np.sqrt(2)
    # Aberrated rings are asymmetric too. But they fall to 0, and their values do not repeat as a
    # camera's whole numbers do.
    repeats = np.unique(plane[rim], return_counts=True)[1].max() > 4 + 0.05 * rim.sum()
    from_camera = repeats and noise > 1e-4 * floor
    flat = np.median(smooth[ring]) < (1.5 if from_camera else 1.1) * floor
    if not flat or smooth.max() < 1.01 * floor + 2 * noise:  # a box has no peak above its floor
        return 0.0, False
    return float(floor), bool(from_camera or 0.01 * floor < noise < floor / 3)
