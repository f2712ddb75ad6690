"""Whether a PSF is the raw image of a bead, and whether it is too wide for the data.

If a PSF is too wide, the sharp edges and dark gaps of the signal can only be fitted by an image
with negative values, or with dark rings around its stars. A PSF that is too narrow fits any signal,
so that fault cannot be seen; it only leaves the result less sharp.

The floor of a PSF is a uniform level under it, such as the camera's offset in the image of a bead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.diagnosis.beads import centre_bead
from pybernstop.methods.deconvolution import crop_to_brightest
from pybernstop.methods.selection.folds import make_folds
from pybernstop.methods.sharpening import denoise_signal, find_sky_near_stars, start_em
from pybernstop.model.arrays import dot
from pybernstop.model.convolution import Convolution
from pybernstop.model.likelihoods import TINY, Likelihood
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.model.psf import narrow_psf

_STEP = 0.85  # each trial width is this fraction of the one before
_NARROWEST = 0.25
# Even a right PSF fits a little worse than a narrower one, so these (empirical) fractions of a χ²
# are tolerated. The denoised signal has errors: the first is of the χ² that its variance predicts.
_NOISE_TOLERANCE = 0.025
# EM stops early: the second is of the χ² by which another blur changes the signal. EM is slowest on
# stars, so the third is added in proportion to the `sharpness`, which is that χ² over the signal's
# own χ² about its mean.
_EM_TOLERANCE, _STAR_TOLERANCE = 0.0012, 0.021
_FEW_STARS = 0.15  # the sharpness is about 0.1 or less in a picture, and 0.2 to 0.4 on stars
_DARKEST_RING = 0.7  # around a star, the image must keep this fraction of the sky
_SIGNIFICANCE = 1.645  # standard errors of a gain on held-out counts: a one-sided test at 5%


def clean_psf(psf: Floats) -> tuple[Floats, str]:
    """The PSF centred and without its floor if it is a raw bead, and what was changed in it."""
    _, noisy = _measure_floor(psf)
    return (centre_bead(psf), "centred and stripped of its floor") if noisy else (psf, "")


def check_psf(model: Model, workers: int) -> tuple[Floats, str]:
    """The PSF to use with the data of this `model`, and what was changed in it, if anything."""
    assert isinstance(model.operator, Convolution)
    psf, changes = model.operator.psf, []
    model = crop_to_brightest(model)
    if not np.any(model.likelihood.counts * model.importance):
        return psf, ""
    is_better = _make_comparison(replace(model, importance=1.0 * (model.importance > 0)), workers)
    # A floor without noise may be real haze, so it is only removed if that improves the fit.
    if floor := _measure_floor(psf)[0]:
        without_floor = np.maximum(psf - floor, 0)
        without_floor /= without_floor.sum()
        if is_better(without_floor, psf):
            psf = without_floor
            changes.append("stripped of its floor")
    factor, widest = _STEP, psf
    while is_better(narrower := narrow_psf(psf, factor), widest) and factor > _NARROWEST:
        factor, widest = factor * _STEP, narrower
    if factor < _STEP:
        # The widest that passes may still be too wide, which does more harm than too narrow.
        psf = narrower
        changes.append(f"narrowed to {factor:.0%} of its width")
    return psf, " and ".join(changes)


def _make_comparison(model: Model, workers: int) -> Callable[[Floats, Floats], bool]:
    """A test of whether a new PSF fits the data clearly better than an old one."""
    data, (signal, variance) = denoise_signal(model.likelihood, workers)
    # The inverse variances, limited so that a part far darker than most does not dominate a χ².
    weights = model.importance * data.sensitivity / data.unit_variance(signal + 0.05 * data.typical)
    measured = (data.counts - data.baseline) / np.maximum(data.sensitivity, TINY)
    contrast = dot(weights, (signal - np.average(signal, weights=weights)) ** 2) or 1.0
    sky = float(np.quantile(signal, 0.1))

    def make_blur(psf: Floats) -> Convolution:
        assert isinstance(model.operator, Convolution)
        return Convolution(psf, signal.shape, model.operator.boundary, workers=workers)

    def measure_sharpness(blur: Operator) -> float:
        return dot(weights, (blur.forward(signal) - signal) ** 2) / contrast

    crowded = measure_sharpness(model.operator) > _FEW_STARS and np.median(signal) > 1.15 * sky
    if signal.ndim == 3 or crowded:
        sky = 0.0  # no pixel shows the sky alone

    def fit_signal(psf: Floats, data: Likelihood, denoised: Floats) -> Floats:
        """The signal nearest to a `denoised` one that any image can give through this `psf`."""
        blur = make_blur(psf)
        em, rates = start_em(data, denoised, blur), denoised / data.typical
        image = em.advance(40, rates, 1e-3 * em.sensitivity)
        lower = np.minimum(find_sky_near_stars(image, rates, psf), sky / data.typical)
        image = em.advance(30, rates, 3e-4 * em.sensitivity, _DARKEST_RING * lower)
        return data.typical * blur.forward(image)

    def is_better(new: Floats, old: Floats) -> bool:
        sharpness = measure_sharpness(make_blur(old))
        tolerance = 1 + _NOISE_TOLERANCE * dot(weights, variance)
        tolerance += (_EM_TOLERANCE + _STAR_TOLERANCE * sharpness) * sharpness * contrast
        tolerance *= 2 if signal.ndim == 3 else 1  # EM is slower in a volume
        before = fit_signal(old, data, signal)
        if dot(weights, (before - signal) ** 2) <= tolerance:
            return False
        # The counts must agree, because the denoiser removes the faint diffraction rings of a star.
        after = fit_signal(new, data, signal)
        gains = [dot(weights, (before - x) ** 2 - (after - x) ** 2) for x in (signal, measured)]
        return min(gains) > tolerance and (sharpness < _FEW_STARS or predicts_better(new, old))

    def predicts_better(new: Floats, old: Floats) -> bool:
        """The denoiser makes faint stars too sharp, so on stars held-out counts must agree too."""
        gains = []
        for fold in make_folds(model, np.random.default_rng(0)):
            training, (denoised, _) = denoise_signal(fold.training, workers)
            errors = [(fit_signal(p, training, denoised) - fold.target) ** 2 for p in (old, new)]
            gains.append(weights * fold.scale**2 * (errors[0] - errors[1]))
        return bool(np.sum(gains) > _SIGNIFICANCE * np.sqrt(np.sum(np.square(gains))))

    return is_better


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
