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
from pybernstop.methods.selection.splitting import has_stopping_rule
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.operators import Operator
from pybernstop.model.smoothing import blurred, box_mean
from pybernstop.solvers.iteration import Control, Solution

THRESHOLD = Pass(side=7, members=16, step=3, radius=16, variance_factor=2.85**2)
FINE = Pass(side=6, members=64, step=5, radius=12, variance_factor=0.92)
COARSE = Pass(side=16, members=64, step=9, radius=12, variance_factor=0.9)


def _known_weight(likelihood: Likelihood, workers: int) -> float | None:
    if has_stopping_rule(likelihood):  # the noise is then too roughly known for the rule below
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
    noisy, scale = NoisySignal(likelihood, control.workers), min(max(weight, 1e-9), 1e9)
    return Solution(np.clip(_filter_patches(noisy, scale, control.workers), 0, likelihood.upper))


PATCH = Estimator("patch", _estimate, known_weight=_known_weight)


def _filter_patches(noisy: NoisySignal, weight: float, workers: int) -> Floats:
    """The three passes over a `noisy` signal, whose variance is multiplied by the `weight`."""
    # The level and variance are averaged with the light as weight, as bright parts have most error.
    data = noisy.likelihood
    light = np.maximum(box_mean(noisy.values, 7), 0) + 1e-6 * data.typical
    level = min(float(np.average(light, weights=light)), 0.9 * data.upper)
    mean_variance = 1 / float(np.average(1 / noisy.variance(np.array(level)), weights=light))
    photons = (
        level**2 / mean_variance
    )  # the mean of Poisson counts with the same signal-to-noise ratio
    # Neighbouring patches look alike because they share their noise. A little fresh noise in the
    # guide spreads a group over the search window, so that the group's noise averages out.
    dither = np.random.default_rng(0).standard_normal(light.shape, np.float32)

    def run_pass(rough: Floats, dither_size: float, pilot: Floats | None, settings: Pass) -> Floats:
        # Patches are matched on the rough signal, with its variance stabilised near 1.
        counts = np.maximum(rough, 0) * (photons / level)
        guide = 2 * np.sqrt(counts + min(photons, 1) / 2) + dither_size * dither
        values = noisy.values if pilot is None else noisy.values_around(pilot)
        variance = noisy.variance(box_mean(values, 3) if pilot is None else pilot)
        # About the mean and in units of the noise, any signal fits single precision.
        unit = math.sqrt(mean_variance)
        values, variance = (values - level) / unit, variance * (weight / mean_variance)
        pilot = None if pilot is None else (pilot - level) / unit
        return level + unit * collaborate(values, variance, guide, pilot, settings, workers)

    # With few counts, the first pass matches on a blurred copy and uses a higher threshold.
    relative_noise = 1 / math.sqrt(photons)
    factor = THRESHOLD.variance_factor * (1 + 0.15 * min(relative_noise**2, 5))
    smooth = blurred(noisy.values, min(0.55 * relative_noise, 1.2))
    pilot = run_pass(
        smooth, 0.3 * min(relative_noise, 1), None, THRESHOLD._replace(variance_factor=factor)
    )
    fine = run_pass(pilot, 0.2, pilot, FINE)
    pilot = (pilot + fine) / 2
    return (fine + run_pass(pilot, 0.2, pilot, COARSE)) / 2
