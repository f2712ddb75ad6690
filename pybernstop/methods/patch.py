"""Non-local filtering of counts, with each pixel's own noise variance.

A first pass thresholds the spectra of groups of similar patches, as BM3D does. Its result is the
pilot for passes that regress each patch on its group, as NL-Ridge does. There is no Anscombe
transform: the filters are linear in the counts, and are given each pixel's variance.

References
----------
Dabov, Foi, Katkovnik and Egiazarian (2007), IEEE Trans. Image Process. 16, 2080.
doi:10.1109/TIP.2007.901238
Herbreteau and Kervrann (2022), ICIP, 3376. doi:10.1109/ICIP46576.2022.9897992
"""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.estimator import Estimator
from pybernstop.methods.grouping import Pass, collaborate
from pybernstop.methods.noisy import NoisySignal
from pybernstop.methods.selection.splitting import adaptive
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.operators import Operator
from pybernstop.model.smoothing import blurred, box_mean
from pybernstop.solvers.iteration import Control, Solution

THRESHOLD = Pass(side=7, members=16, step=3, radius=16, noise=2.85**2)
FINE = Pass(side=6, members=64, step=5, radius=12, noise=0.92)
COARSE = Pass(side=16, members=64, step=9, radius=12, noise=0.9)


def _known_weight(likelihood: Likelihood, workers: int) -> float | None:
    if adaptive(likelihood):  # the noise is then too roughly known for the rule below
        return None
    # About 1 suits a scene with visible detail. Smoother or noisier ones need more, as the best
    # width of a Gaussian blur shows at a hundredth of the cost of a search.
    return min(0.82 + (NoisySignal(likelihood, workers).best_width() / 4) ** 2, 30)


def _estimate(
    likelihood: Likelihood,
    operator: Operator,
    weight: float,
    control: Control,
    start: Solution | None,
) -> Solution:
    """Thresholding, then the mean of two regressions. The weight scales the noise variance."""
    if weight == 0 or not likelihood.counts.any():
        return Solution(likelihood.pointwise())
    passes = PatchFilter(NoisySignal(likelihood, control.workers), control.workers, weight)
    fine, coarse = passes.regressed(passes.thresholded())
    return Solution(np.clip((fine + coarse) / 2, 0, likelihood.upper))


PATCH = Estimator("patch", _estimate, known_weight=_known_weight)


class PatchFilter:
    """The passes over one `noisy` signal, whose variance is taken `weight` times."""

    def __init__(self, noisy: NoisySignal, workers: int, weight: float):
        self.noisy, self.workers, self.weight = noisy, workers, min(max(weight, 1e-9), 1e9)
        # The signal and the noise where most of the light is, and so most of the error.
        data = noisy.likelihood
        light = np.maximum(box_mean(noisy.values, 7), 0) + 1e-6 * data.typical
        self._level = min(float(np.average(light, weights=light)), 0.9 * data.upper)
        precision = 1 / noisy.variance(np.array(self._level))
        self._variance = 1 / float(np.average(precision, weights=light))
        # The mean of Poisson counts that have the same signal-to-noise ratio.
        self._effective_counts = self._level**2 / self._variance
        # Neighbouring patches look alike because they share their noise. A little fresh noise in
        # the guide spreads a group over the window, so that its noise averages out.
        self._dither = np.random.default_rng(0).standard_normal(light.shape, np.float32)

    def thresholded(self) -> Floats:
        """The first pass. With few counts, it matches on a blurred copy and cuts higher."""
        values, relative_noise = self.noisy.values, 1 / math.sqrt(self._effective_counts)
        guide = self._guide(
            blurred(values, min(0.55 * relative_noise, 1.2)), 0.3 * min(relative_noise, 1)
        )
        noise = THRESHOLD.noise * (1 + 0.15 * min(relative_noise**2, 5))
        return self._filtered(guide, None, THRESHOLD._replace(noise=noise))

    def regressed(self, pilot: Floats) -> tuple[Floats, Floats]:
        """The passes on small and on large patches, with `pilot` in place of the true signal."""
        fine = self._filtered(self._guide(pilot, 0.2), pilot, FINE)
        pilot = (pilot + fine) / 2
        return fine, self._filtered(self._guide(pilot, 0.2), pilot, COARSE)

    def _guide(self, signal: Floats, dither: float) -> Floats:
        """What patches are matched on: `signal` with its variance stabilised near 1."""
        counts = np.maximum(signal, 0) * (self._effective_counts / self._level)
        return np.asarray(
            2 * np.sqrt(counts + min(self._effective_counts, 1) / 2) + dither * self._dither
        )

    def _filtered(self, guide: Floats, pilot: Floats | None, settings: Pass) -> Floats:
        values = self.noisy.values if pilot is None else self.noisy.about(pilot)
        variance = self.noisy.variance(box_mean(values, 3) if pilot is None else pilot)
        # About the mean and in units of the noise, any signal fits single precision.
        mean, unit = self._level, math.sqrt(self._variance)
        values, variance = (values - mean) / unit, variance * (self.weight / self._variance)
        pilot = None if pilot is None else (pilot - mean) / unit
        return mean + unit * collaborate(values, variance, guide, pilot, settings, self.workers)
