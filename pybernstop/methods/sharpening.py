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
_CONTRAST = 0.3  # where sharpening changes the signal by this fraction, the weight is halved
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
    """The data with no upper bound on the image, and the blurred signal without its noise.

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
        scale = 1 / np.maximum(1 + data.curvature * (box_mean(mean, 3) + data.offset), 0.05)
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
    """The image whose blur is the `signal`. To `refine` it gains 0.3 dB, in 50% more time."""
    em, unit, psf = start_em(data, signal, operator), data.typical, operator.psf
    assert psf is not None
    rates = em.image.copy()
    # The more counts a pixel has, the less of its denoised value is noise.
    counts = np.maximum(box_mean(rates, 9), 0) * em.sensitivity
    strength = em.sensitivity * (0.2 + counts / 20) ** -0.2 / np.sqrt(1 + counts / _MANY_COUNTS)
    step_factor = min((1 + float(counts.mean()) / _MANY_COUNTS) ** 0.25, 4)
    if rates.ndim == 3:  # more noise is left, so it is regularised more, and converges sooner
        strength = 3 * strength
        step_factor *= 0.7
    halving_power = np.maximum(box_mean(rates**2, 5), 1e-18) * _CONTRAST**2

    def run_round(target: Floats, weight: float, steps: int) -> Floats:
        # Stars and hard edges need far more sharpening than smooth tissue does.
        contrast = box_mean((em.image - rates) ** 2, 5) / halving_power
        sky = find_sky_near_stars(em.image, rates, psf)
        penalty = weight * strength / (1 + contrast)
        return em.advance(round(step_factor * steps), target, penalty, sky)

    image = run_round(rates, *_SHARPEN)
    exposure = _RINGING_EXPOSURE * strength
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

    The bound is 0 away from stars, because the troughs of a texture should deepen. It is 0
    everywhere if over a fifth of the PSF lies outside its core, as in a widefield stack: that haze
    raises the whole signal far above the true sky.
    """
    from scipy.ndimage import maximum_filter, minimum_filter, uniform_filter

    change = image - rates
    box = box_around(psf, 4)
    stars = box_mean(change**2 - (_CONTRAST * rates) ** 2, 5) > 0
    if not stars.any() or uniform_filter(psf, box, mode="constant").max() * np.prod(box) < 0.8:
        return 0.0
    stars &= maximum_filter(change, box) > -STAR_RATIO * minimum_filter(change, box)
    return np.asarray(stars * minimum_filter(rates, box))


def _make_unblurred_counts(data: Likelihood, image: Floats, signal: Floats) -> Likelihood:
    """The mean counts of the sharp `image`, plus the real counts' residual about its `signal`."""
    sharp, blurred = data.mean(image), np.maximum(data.mean(signal), 0) + 1e-6
    counts = sharp + (data.counts - blurred) * np.sqrt(sharp / blurred)
    return replace(data, counts=np.maximum(counts, 0))
