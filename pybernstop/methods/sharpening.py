"""Deconvolution with the learned prior.

The counts are denoised once. EM then deconvolves that signal in rounds, each regularised
towards the prior's estimate from the round before. This is plug-and-play, as in Venkatakrishnan,
Bouman and Wohlberg (2013), doi:10.1109/GlobalSIP.2013.6737048. The constants are empirical, and lie
on a flat optimum: on average, changing one by half costs under 0.1 dB.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import Posterior, posterior
from pybernstop.methods.volumes import denoise_stack
from pybernstop.model.likelihoods import Likelihood, NegativeBinomial
from pybernstop.model.operators import Operator
from pybernstop.model.psf import box_around
from pybernstop.model.smoothing import box_mean
from pybernstop.solvers.em import EM

# Each round's regularisation weight, where the data term's is 1, and its number of EM steps. No
# frequency is amplified more than 1/(2√weight) times, which limits the harm of a wrong PSF.
_SHARPEN, _SMOOTH, _REFINE = (0.003, 50), (0.2, 40), (0.8, 15)
_RINGING_EXPOSURE = 0.05  # denoising as if at this fraction of the exposure removes ringing
_LARGE_CHANGE = 0.3  # where sharpening changes the signal by this fraction, the weight is halved
# Sharpening raises a star about 7 times as much as it lowers the pixels around it. The ratio is 2.5
# at a line and 1 at an edge, so one above this marks a star.
STAR_RATIO = 4
_MANY_COUNTS = 1000  # in a pixel; beyond this, the weight is lowered and EM takes more steps


def deconvolve(data: Likelihood, operator: Operator, workers: int) -> Floats:
    """The image of the method "learned" under a PSF."""
    if not data.counts.any():
        return np.zeros(operator.shape)
    unbounded, (signal, _) = denoise_signal(data, workers)
    return limit_blurred(sharpen(unbounded, signal, operator, workers), operator, data.upper)


def limit_blurred(image: Floats, operator: Operator, upper: float) -> Floats:
    """The image, dimmed wherever its blur would otherwise reach the `upper` bound."""
    from scipy.ndimage import maximum_filter

    if upper == np.inf or operator.psf is None:
        return image
    highest = maximum_filter(operator.forward(image), operator.psf.shape)
    return np.asarray(image / np.maximum(1.00001 * highest / upper, 1))


def denoise_signal(data: Likelihood, workers: int) -> tuple[Likelihood, Posterior]:
    """The data as `sharpen` needs them, and the denoised signal, which is still blurred.

    Only the blurred scene is a probability, so a sharp point may exceed 1. Detections in trials are
    therefore scaled to Poisson counts of the same precision.
    """
    if data.counts.ndim < 3:
        mean, variance = posterior(data, workers)
    else:
        stack = denoise_stack(data, workers)
        mean, variance = stack.image, np.asarray(stack.variance)
    if data.binomial:
        poisson = NegativeBinomial(data.counts, data.sensitivity, data.baseline)
        scale = 1 / data.fano_factor(box_mean(mean, 3))
        data = replace(poisson.only(scale), background=scale * data.baseline)
    return data, Posterior(mean, variance)


def start_em(data: Likelihood, signal: Floats, operator: Operator) -> EM:
    """EM that fits a denoised `signal`, in units of the typical one, weighted by its precision."""
    level = np.maximum(box_mean(signal, 9), 1e-9 * data.typical)
    exposure = data.typical * data.sensitivity * level / data.unit_variance(level)
    return EM([operator], signal / data.typical, exposure, signal / data.typical)


def sharpen(
    data: Likelihood, signal: Floats, operator: Operator, workers: int, *, refine: bool = True
) -> Floats:
    """The image whose blur is the `signal`. `refine` adds a round: 0.3 dB for 50% more time."""
    em, unit, psf = start_em(data, signal, operator), data.typical, operator.psf
    assert psf is not None
    rates = em.image.copy()
    # The more counts a pixel has, the less noise its denoised value has, and the lower its weight.
    counts = np.maximum(box_mean(rates, 9), 0) * em.sensitivity
    pixel_weights = (
        em.sensitivity * (0.2 + counts / 20) ** -0.2 / np.sqrt(1 + counts / _MANY_COUNTS)
    )
    step_factor = min((1 + float(counts.mean()) / _MANY_COUNTS) ** 0.25, 4)
    if rates.ndim == 3:  # more noise is left, so it is regularised more, and converges sooner
        pixel_weights = 3 * pixel_weights
        step_factor *= 0.7

    def run_round(target: Floats, weight: float, steps: int) -> Floats:
        # Stars and hard edges need far more sharpening than smooth tissue does.
        penalty = weight * pixel_weights / (1 + _measure_contrast(em.image, rates))
        sky = find_sky_near_stars(em.image, rates, psf)
        return em.advance(round(step_factor * steps), target, penalty, sky)

    image = run_round(rates, *_SHARPEN)
    exposure = _RINGING_EXPOSURE * pixel_weights
    # A volume's signal was denoised in its planes, so it is now denoised in sections across them.
    axis = 1 if min(rates.shape) >= 8 else None
    target = posterior(NegativeBinomial(exposure * image, exposure), workers, axis).mean
    image = unit * run_round(target, *_SMOOTH).astype(float)
    if refine and rates.ndim < 3:  # a volume gains nothing from it
        data = _make_unblurred_counts(data, image, operator.forward(image))
        # The counts are mirrored, so that the prior's errors differ from those of its first pass.
        target = np.flip(posterior(data[(slice(None, None, -1),) * rates.ndim], workers).mean)
        image = unit * run_round(target / unit, *_REFINE).astype(float)
    return np.asarray(image)


def find_sky_near_stars(image: Floats, rates: Floats, psf: Floats) -> float | Floats:
    """A lower bound against dark rings around stars: the least of the `rates` near each star.

    A star is where the `image` differs much from the `rates`, and mostly by a rise. The bound fades
    to 0 elsewhere, because the troughs of a texture should deepen. It is 0 everywhere if over a
    fifth of the PSF lies outside its core, as in a widefield stack: that haze raises the whole
    signal far above the true sky.
    """
    from scipy.ndimage import maximum_filter, minimum_filter, uniform_filter

    change, box = image - rates, box_around(psf, 4)
    contrast = _measure_contrast(image, rates)
    if contrast.max() < 0.5 or uniform_filter(psf, box, mode="constant").max() * np.prod(box) < 0.8:
        return 0.0
    rise = maximum_filter(change, box) / np.maximum(-minimum_filter(change, box), 1e-9)
    star = np.clip(contrast - 0.5, 0, 1) * np.clip((rise - STAR_RATIO + 1) / 2, 0, 1)
    return np.asarray(star * minimum_filter(rates, box))


def _measure_contrast(image: Floats, rates: Floats) -> Floats:
    """The local power of what sharpening has changed. It is 1 at a change of `_LARGE_CHANGE`."""
    power = np.maximum(box_mean(rates**2, 5), 1e-18)
    return np.asarray(box_mean((image - rates) ** 2, 5) / (_LARGE_CHANGE**2 * power))


def _make_unblurred_counts(data: Likelihood, image: Floats, signal: Floats) -> Likelihood:
    """The mean counts of the sharp `image`, plus the real counts' residual about its `signal`."""
    sharp, blurred = data.mean(image), np.maximum(data.mean(signal), 0) + 1e-6
    counts = sharp + (data.counts - blurred) * np.sqrt(sharp / blurred)
    return replace(data, counts=np.maximum(counts, 0))
