"""The flux on a detector that records at most one photon in a trial, such as a SPAD array.

A trial detects with probability p = 1 − (1 − background)·exp(−exposure·flux). The noise is binomial
in p, so p is denoised first, and converted to flux afterwards.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.estimator import Fit
from pybernstop.model.likelihoods import Binomial, Likelihood, NegativeBinomial
from pybernstop.model.smoothing import box_mean


def estimate_flux(
    data: Likelihood, exposure: Floats, denoise: Callable[[Likelihood], Fit], workers: int
) -> Fit:
    """The flux and its variance, given binomial `data` and a function that estimates their p.

    The pattern of an uneven `exposure` would be taken for part of the scene. So what is denoised
    is the probability that each pixel would have at the mean exposure. Its trials are multiplied by
    the ratio of its own probability to that one, which is computed from a rough flux.
    """
    seen = data.exposure > 0
    mean_exposure = float(exposure[seen].mean()) if seen.any() else 1.0
    exposure = np.where(seen, exposure, mean_exposure)
    ratio = np.ones(1)
    if np.ptp(exposure) > 1e-9 * mean_exposure:
        photons = _photons_per_trial(*posterior(data, workers, axis=0), data)
        rough = np.maximum(box_mean(photons, 3), 1e-12) / box_mean(exposure, 3)
        ratio = np.expm1(-exposure * rough) / np.expm1(-mean_exposure * rough)
        factor = data.background + (1 - data.background) * ratio
        data = Binomial(data.counts, data.exposure * factor, data.background / factor)
    fit = denoise(data)
    assert fit.variance is not None
    variance = fit.variance * ratio**2
    photons = _photons_per_trial(fit.image * ratio, variance, data)
    return fit._replace(
        image=photons / exposure, variance=variance * (np.exp(photons) / exposure) ** 2
    )


def linearise_in_flux(data: Likelihood, exposure: Floats, flux: Floats) -> Likelihood:
    """The same detections as Poisson counts whose mean is linear in the flux, for deconvolution.

    Their exposure is the mean time in each trial before its first photon, at a denoised `flux`.
    """
    from scipy.special import exprel

    return NegativeBinomial(
        data.counts, data.sensitivity * exposure * exprel(-exposure * flux), data.baseline
    )


def _photons_per_trial(probability: Floats, variance: Floats, data: Likelihood) -> Floats:
    """−log(1 − probability), which is kept finite where every trial has a detection."""
    margin = np.sqrt(variance) / 2 + 0.5 / (1 + data.exposure.sum())  # the least 1 − probability
    return np.asarray(-np.log1p(-np.clip(1 - margin, 0, probability)))
