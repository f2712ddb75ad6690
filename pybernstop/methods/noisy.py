"""Counts as a signal plus noise, which is what a linear filter needs."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.penalised import quick_image
from pybernstop.methods.selection.weights import best_factor
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.smoothing import blur_risk, box_mean, effective_exposure, mean_where_seen
from pybernstop.solvers import denoising
from pybernstop.solvers.grid import Grid
from pybernstop.solvers.iteration import ROUGH


class NoisySignal:
    """The counts as `values`: the signal, plus noise of zero mean and known `variance`.

    The ratio k/m is biased where the trials depend on the outcomes, and very noisy where they are
    few. So the values are g + (k − m·g)/m̄, where g is a rough guess of the signal, and m̄ is the
    number of trials that such a pixel usually gets.
    """

    def __init__(self, likelihood: Likelihood, workers: int):
        self.likelihood = self._usual = likelihood
        self._even = likelihood.sensitivity.min() == likelihood.sensitivity.max()
        if self._even:
            self.values = (likelihood.counts - likelihood.baseline) / likelihood.sensitivity
        else:
            guess = quick_image(likelihood, workers)
            self._usual = replace(likelihood, exposure=_usual_exposure(likelihood, guess, workers))
            self.values = self.values_around(guess)

    def values_around(self, guess: Floats) -> Floats:
        """The values with this `guess` as g."""
        if self._even:
            return self.values
        data, level = self.likelihood, self._add_floor(guess)
        # A pixel with little exposure holds mostly background, so it gets even less weight.
        gradient = (data.counts - data.mean(guess)) / data.unit_variance(level)
        return guess + gradient * self.variance(guess)

    def variance(self, signal: Floats) -> Floats:
        """The variance of the values, if this is the true `signal`."""
        return self._usual.unit_variance(self._add_floor(signal)) / self._usual.sensitivity

    def _add_floor(self, signal: Floats) -> Floats:
        return (np.clip(signal, 0, self.likelihood.upper) + 0.02 * self.likelihood.typical) / 1.02

    def best_width(self) -> float:
        """The σ of the Gaussian blur that would leave the least error."""
        variance = self.variance(box_mean(self.values, 3))
        variance *= self.likelihood.sensitivity / self._usual.sensitivity
        return best_factor(blur_risk(self.values, float(variance.mean())))


def _usual_exposure(likelihood: Likelihood, guess: Floats, workers: int) -> Floats:
    """m̄: the exposure without the scatter that a stopping rule causes, but with its edges."""
    own = likelihood.exposure
    filled = np.where(own > 0, own, mean_where_seen(own, 5))
    filled = effective_exposure(filled, guess + 0.02 * likelihood.typical)
    # Stopping on k counts leaves a relative scatter of about 1/√k; planned trials have far less.
    logs, weights = np.log(filled), np.sqrt(np.maximum(box_mean(likelihood.counts, 3), 0.5))
    scatter = math.sqrt(np.mean(np.minimum((weights * (logs - box_mean(logs, 3))) ** 2, 4)))
    control = ROUGH.with_workers(workers)
    smooth = denoising.denoise_tv(
        logs, weights, min(3 * scatter, 1.5), Grid(own.shape), control
    ).image
    usual = np.exp(smooth)
    return np.asarray(usual * box_mean(filled / usual, 15))
