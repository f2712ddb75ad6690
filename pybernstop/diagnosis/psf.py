"""Whether a PSF is the raw image of a bead, and whether it is too wide for the data.

Through a PSF that is too wide, only an image with negative light or with dark rings around its
stars gives the sharp edges and dark gaps of the signal. A PSF that is too narrow fits any signal,
so that fault cannot be seen; it only leaves the result less sharp.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.diagnosis.beads import centre_bead
from pybernstop.methods.deconvolution import crop_to_brightest
from pybernstop.methods.sharpening import denoise_signal, sky_around_stars, start_em
from pybernstop.model.arrays import dot
from pybernstop.model.convolution import Convolution
from pybernstop.model.observation import Model
from pybernstop.model.psf import narrow_psf

_STEP = 0.85  # from one trial width to the next
_MOST_STEPS = 8
# Even a right PSF fits a little worse than a narrower one, because the denoised signal has errors
# and EM stops early. The χ² may differ by the (empirical) tolerance 1 + a·noise + (b + c·f)·detail.
# Noise is the χ² of the denoised signal's variance, and detail that of what a second blur removes.
# Its fraction f of the signal's χ² about the mean is under 0.1 in a picture, 0.2 to 0.4 on stars.
_OF_NOISE, _OF_DETAIL, _OF_STARS = 0.025, 0.0012, 0.021  # a, b, c
# Where an image shows its sky, the surroundings of a star may not fall below this much of it.
_RING = 0.7
# Otherwise the tolerance rises between these values of f, as the denoiser oversharpens faint stars.
_RAISED = (0.1, 0.35), (1, 2.75)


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
    rates, unit = signal / data.typical, data.typical
    measured = (data.counts - data.baseline) / np.maximum(unit * data.sensitivity, 1e-30)
    # The weights of a χ², limited so that a part far darker than most cannot decide alone.
    weights = (model.importance > 0) * unit**2 * data.sensitivity
    weights /= data.unit_variance(signal + 0.05 * unit)
    noise = dot(weights, variance) / unit**2
    contrast = dot(weights, (rates - np.average(rates, weights=weights)) ** 2) or 1.0
    sky = np.quantile(rates, 0.1)

    def fit(psf: Floats, has_sky: bool | None) -> tuple[Floats, float, bool]:
        """The χ² of the best image against the signal and against the counts, and the tolerance."""
        blur = Convolution(psf, rates.shape, boundary, workers=workers)
        em, detail = start_em(data, signal, blur), dot(weights, (blur.forward(rates) - rates) ** 2)
        image = em.advance(40, rates, 1e-3 * em.sensitivity)
        if has_sky is None:  # crowded stars and volumes hide it, and points may outshine it
            clear = detail / contrast < 0.1 or np.median(rates) < 1.15 * sky
            has_sky = rates.ndim < 3 and clear and np.sum((image - rates) ** 2) < np.sum(rates**2)
        lower = _RING * np.minimum(sky_around_stars(image, rates, psf), sky) if has_sky else 0.0
        blurred = blur.forward(em.advance(30, rates, 3e-4 * em.sensitivity, lower))
        misfits = np.array([dot(weights, (blurred - each) ** 2) for each in (rates, measured)])
        tolerance = 1 + _OF_NOISE * noise + (_OF_DETAIL + _OF_STARS * detail / contrast) * detail
        tolerance *= 1 if has_sky else float(np.interp(detail / contrast, *_RAISED))
        return misfits, tolerance * (2 if rates.ndim == 3 else 1), has_sky  # EM is slower in 3-D

    # Both misfits must fall, since the denoiser removes the faint diffraction rings of a star.
    (misfits, tolerance, has_sky), changes, steps = fit(psf, None), [], 0
    if floor := _measure_floor(psf)[0]:  # one without noise may be a real haze, so the data decide
        bare = np.maximum(psf - floor, 0) / np.maximum(psf - floor, 0).sum()
        other, other_tolerance, _ = fit(bare, has_sky)
        if min(misfits - other) > other_tolerance:
            psf, misfits, tolerance = bare, other, other_tolerance
            changes.append("stripped of its floor")
    while misfits[0] > tolerance and steps < _MOST_STEPS:
        other, other_tolerance, _ = fit(narrow_psf(psf, _STEP ** (steps + 1)), has_sky)
        if min(misfits - other) <= tolerance:
            break
        misfits, tolerance, steps = other, other_tolerance, steps + 1
    if steps:
        # The first width that passes may still be too wide, which does more harm than too narrow.
        psf = narrow_psf(psf, _STEP ** (steps + 1))
        changes.append(f"narrowed to {_STEP ** (steps + 1):.0%} of its width")
    return psf, " and ".join(changes)


def _measure_floor(psf: Floats) -> tuple[float, bool]:
    """The height of a level floor under the PSF, or 0 if it has none; and whether it is noisy.

    In the plane of the peak, a floor is about as high at the rim of the array as further in,
    whereas the wings of a real PSF keep falling.
    """
    from scipy.ndimage import uniform_filter

    plane = psf[np.unravel_index(psf.argmax(), psf.shape)[:-2]]
    lengths, smooth = np.array(plane.shape), uniform_filter(plane, 3)
    radius = (np.abs(2 * np.indices(plane.shape).T + 1 - lengths) / lengths).max(axis=-1).T
    rim, ring = radius > 0.8, (radius > 0.6) & (radius <= 0.8)
    if not (rim.any() and ring.any()) or (floor := np.median(smooth[rim])) * psf.size < 1e-3:
        return 0.0, False
    # Unlike symmetric diffraction rings, noise differs on opposite sides of the centre.
    noise = np.quantile(np.abs(plane - smooth - np.flip(plane - smooth))[rim], 0.68) / np.sqrt(2)
    # Aberrated rings are rough too, but they fall to 0, and unlike counts they repeat no value.
    repeats = np.unique(plane[rim], return_counts=True)[1].max() > 4 + 0.05 * rim.sum()
    counted = repeats and noise > 1e-4 * floor
    level = np.median(smooth[ring]) < (1.5 if counted else 1.1) * floor
    if not level or smooth.max() < 1.01 * floor + 2 * noise:  # a box has no peak above its floor
        return 0.0, False
    return float(floor), bool(counted or 0.01 * floor < noise < floor / 3)
