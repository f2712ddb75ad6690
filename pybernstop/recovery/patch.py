"""Non-local filtering of counts, with each pixel's own noise variance.

A first pass thresholds the spectra of groups of similar patches, as BM3D does. Its result is the
pilot for passes that regress each patch on its group, as NL-Ridge does (Herbreteau and Kervrann).
Nothing stabilises the variance: the filters are linear in the counts, and are told the variance.
"""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats
from pybernstop.recovery import fista
from pybernstop.recovery.grid import Grid
from pybernstop.recovery.grouping import Pass, collaborate
from pybernstop.recovery.iteration import ROUGH, Control, Solution
from pybernstop.recovery.likelihoods import TINY, Likelihood
from pybernstop.recovery.method import Method
from pybernstop.recovery.operators import Operator
from pybernstop.recovery.penalised import quick_image
from pybernstop.recovery.smoothing import best_width, blurred, box_mean

THRESHOLD = Pass(side=7, members=16, step=3, reach=16, noise=2.8**2)
FINE = Pass(side=6, members=64, step=5, reach=12, noise=0.85)
COARSE = Pass(side=16, members=64, step=9, reach=12, noise=0.9)


class Patch(Method):
    """Thresholding, then the mean of two regressions. The weight scales the noise variance."""

    def known_weight(self, likelihood: Likelihood, workers: int) -> float:
        # About 1 suits any scene with detail. The less of it the counts show, the more it pays to
        # smooth, and the best width of a plain blur measures that at a hundredth of the cost.
        return min(0.82 + (NoisySignal(likelihood, workers).best_width() / 4) ** 2, 30)

    def fit(
        self,
        likelihood: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None = None,
    ) -> Solution:
        if weight == 0 or not likelihood.counts.any():
            return Solution(likelihood.pointwise())
        noisy = NoisySignal(likelihood, control.workers, weight=weight)
        fine, coarse = noisy.regressed(noisy.thresholded())
        return Solution(np.clip((fine + coarse) / 2, 0, likelihood.upper))


class NoisySignal:
    """The counts as `values`: the signal, plus noise of zero mean and known variance.

    k/m will not do. It is biased where the trials depend on the outcomes, and wild where they are
    few. With a rough `guess` g and the trials m̄ that such a pixel gets, g + (k − m·g)/m̄ is neither.
    """

    def __init__(
        self, likelihood: Likelihood, workers: int, guess: Floats | None = None, weight: float = 1.0
    ):
        self.likelihood, self.workers, self.weight = likelihood, workers, weight
        gain = likelihood.gain
        self.gain: float | Floats = float(gain.max())
        if gain.min() == self.gain:
            self.values = (likelihood.counts - likelihood.baseline) / self.gain
        else:
            guess = quick_image(likelihood, workers) if guess is None else guess
            self.gain = _usual_gain(likelihood, workers)
            self.values = guess + (likelihood.counts - likelihood.mean(guess)) / self.gain
        # The signal and the noise where most of the light is, and so most of the error.
        light = np.maximum(box_mean(self.values, 7), 0) + 1e-6 * likelihood.typical
        self._level = min(float(np.average(light, weights=light)), 0.9 * likelihood.upper)
        gain_there = float(np.average(np.broadcast_to(self.gain, light.shape), weights=light))
        self._variance = float(np.mean(likelihood.unit_variance(np.array(self._level)))) / gain_there
        # The counts that such a pixel would need, were they Poisson, to be as well known.
        self._strength = self._level**2 / self._variance
        # Neighbouring patches look alike because they share their noise. A little fresh noise in
        # the guide spreads a group over the window, so that its noise averages out.
        self._dither = np.random.default_rng(0).standard_normal(gain.shape, np.float32)

    def variance(self, signal: Floats) -> Floats:
        typical = self.likelihood.typical
        level = (np.clip(signal, 0, self.likelihood.upper) + 0.02 * typical) / 1.02
        return self.likelihood.unit_variance(level) / self.gain

    def best_width(self) -> float:
        """The width of the plain blur that would leave the least error."""
        variance = self.variance(box_mean(self.values, 3)) * self.likelihood.gain / self.gain
        return best_width(self.values, float(variance.mean()))

    def thresholded(self) -> Floats:
        """The first pass. With few counts, it matches on a blurred copy and cuts higher."""
        sparseness = 1 / math.sqrt(self._strength)
        likeness = blurred(self.values, min(0.55 * sparseness, 1.2))
        settings = THRESHOLD._replace(noise=THRESHOLD.noise * (1 + 0.15 * min(sparseness**2, 5)))
        guide = self._guide(likeness, 0.3 * min(sparseness, 1))
        return self._filtered(box_mean(self.values, 3), guide, None, settings)

    def regressed(self, pilot: Floats) -> tuple[Floats, Floats]:
        """The passes on small and on large patches, which take `pilot` for the truth."""
        fine = self._filtered(pilot, self._guide(pilot, 0.2), pilot, FINE)
        pilot = (pilot + fine) / 2
        return fine, self._filtered(pilot, self._guide(pilot, 0.2), pilot, COARSE)

    def _guide(self, signal: Floats, dither: float) -> Floats:
        """`signal` on a scale where the noise is about 1 at every brightness."""
        counts = np.maximum(signal, 0) * (self._strength / self._level)
        return np.asarray(
            2 * np.sqrt(counts + 0.5 * min(self._strength, 1)) + dither * self._dither
        )

    def _filtered(
        self, level: Floats, guide: Floats, pilot: Floats | None, settings: Pass
    ) -> Floats:
        # About the mean and in units of the noise, any signal fits single precision.
        mean, unit = self._level, math.sqrt(self._variance)
        variance = self.variance(level) * (min(max(self.weight, 1e-9), 1e9) / self._variance)
        pilot = None if pilot is None else (pilot - mean) / unit
        values = (self.values - mean) / unit
        return mean + unit * collaborate(values, variance, guide, pilot, settings, self.workers)


def _usual_gain(likelihood: Likelihood, workers: int) -> Floats:
    """The gain, smoothed wherever it varies no more than stopping on the counts could make it."""
    gain, seen = likelihood.gain, likelihood.gain > 0
    around = box_mean(gain, 5) / np.maximum(box_mean(1.0 * seen, 5), TINY)
    filled = np.where(seen, gain, np.where(around > 1e-6 * gain.mean(), around, gain[seen].mean()))
    # Stopping on k counts leaves a relative scatter of about 1/√k; planned trials have far less.
    logs, masses = np.log(filled), np.sqrt(np.maximum(box_mean(likelihood.counts, 3), 0.5))
    scatter = math.sqrt(np.mean(np.minimum((masses * (logs - box_mean(logs, 3))) ** 2, 4)))
    control = ROUGH.with_workers(workers)
    smooth = fista.denoise(logs, masses, min(3 * scatter, 1.5), Grid(gain.shape), control).image
    usual = np.exp(smooth)
    return np.asarray(usual * box_mean(filled / usual, 15))
