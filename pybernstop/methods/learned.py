"""The learned prior, with no blend and no second-guessing."""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.method import Fit, Settings, Weightless
from pybernstop.methods.sharpening import Signal, denoised, sharpened
from pybernstop.model.likelihood import Likelihood
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.solvers.iteration import Control


class Learned(Weightless):
    """The prior's mean and variance. It takes a volume plane by plane.

    With a PSF it deconvolves that mean, and gives no variance.
    """

    name, takes = "learned", Weightless.takes - {"fractions"} | {"psf"}

    def image(self, likelihood: Likelihood, operator: Operator, workers: int) -> Floats:
        if operator.direct:
            return posterior(likelihood, workers, axis=0).mean
        if not likelihood.counts.any():
            return np.zeros(operator.shape)
        signal = Signal(likelihood, denoised(likelihood, workers).mean)
        return sharpened(signal, operator, workers)

    def calibrated(self, operator: Operator) -> bool:
        return operator.direct

    def fit(self, model: Model, settings: Settings, control: Control) -> Fit:
        if not model.operator.direct:
            return super().fit(model, settings, control)
        mean, variance = posterior(model.likelihood, control.workers, axis=0)
        return Fit(mean, variance=variance)
