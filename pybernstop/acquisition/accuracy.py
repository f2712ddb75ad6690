"""How far a reconstruction is from the true scene, estimated from the counts alone."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pybernstop._checks import Seed
from pybernstop.denoiser.posterior import Posterior, posterior
from pybernstop.model.likelihoods import Binomial
from pybernstop.stopping.posterior import detection_chance

_STEP = 0.15  # standard deviations by which the counts are changed, to see how the image responds
_UNDETECTED = 0.3  # the error assumed for fine texture, in standard errors of Stein's estimate


def estimate_error(data: Binomial, image: Posterior, rng: Seed, workers: int) -> float:
    """The RMS error of the `image` of these `data` over its RMS, in the pixels that have trials.

    The variance that the network predicts is precise, but too low for texture that it smooths away.
    Stein's estimate includes that texture, but is noisy. It is the squared residual, less the
    variance of the counts, plus twice their covariance with the image. The larger of the two is
    used, after an allowance for the standard error of Stein's (empirical).
    """
    from scipy.ndimage import gaussian_filter

    if not (data.counts.any() and image.mean.any()):
        return math.inf
    mean, variance, trials = image.mean, image.variance, data.sensitivity
    # By Wald's identity this estimates the variance of the counts under any stopping rule.
    noise = data.counts * (1 - detection_chance(mean, data.background))
    step = _STEP * np.sqrt(noise) * np.random.default_rng(rng).choice([-1, 1], mean.shape)
    response = posterior(replace(data, counts=data.counts + step), workers).mean - mean
    squares = (data.counts - data.mean(mean)) ** 2 - noise + 2 * trials * response * step / _STEP**2
    # A pixel's own trials depend on its noise, so it is weighted mostly by its neighbours' trials.
    weights = (np.maximum(gaussian_filter(trials, 1.0), trials / 2) + 1e-9) ** -2
    predicted = np.sum(weights * trials**2 * variance) + 1e-300
    scatter = weights * trials * (data.unit_variance(mean) + trials * variance)
    stein = np.sum(weights * squares)
    uncertainty = math.sqrt(2 * np.sum(scatter**2))
    factor = max(predicted + _UNDETECTED * uncertainty, stein - uncertainty / 2) / predicted
    error = factor * np.sum(variance, where=trials > 0, dtype=float)
    return math.sqrt(error / (np.sum(mean**2, where=trials > 0, dtype=float) + error))
