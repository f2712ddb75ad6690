"""The methods that return the plain minimiser of a likelihood plus a penalty."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.method import EVERYTHING, Estimator
from pybernstop.model.least_squares import LeastSquares
from pybernstop.model.likelihood import TINY, Likelihood
from pybernstop.model.operators import Identity, Operator, Padded
from pybernstop.solvers.iteration import ROUGH, Control, Solution
from pybernstop.solvers.penalties import L1, TotalVariation, WaveletL1
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.solve import solve
from pybernstop.solvers.wavelets import WaveletBasis


class Penalised(Estimator):
    """Likelihood + weight·penalty. A useful weight is about the noise in the gradient."""

    degree, growth = 1, 0.5

    @abstractmethod
    def problem(self, likelihood: Likelihood, operator: Operator, weight: float) -> Problem: ...

    def estimate(
        self,
        likelihood: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None = None,
    ) -> Solution:
        return solve(self.problem(likelihood, operator, weight), control, start, self.solver)

    def first_weight(self, likelihood: Likelihood, operator: Operator) -> float:
        variance = likelihood.unit_variance(np.array(likelihood.typical))
        return 0.6 * math.sqrt(np.mean(likelihood.sensitivity / variance)) * operator.noise_gain

    def objective(
        self, likelihood: Likelihood, operator: Operator, weight: float, image: Floats, workers: int
    ) -> float:
        problem = replace(self.problem(likelihood, operator, weight), workers=workers)
        return problem.objective(image.reshape(-1))


class TV(Penalised):
    name = "tv"

    def problem(self, likelihood: Likelihood, operator: Operator, weight: float) -> Problem:
        return Problem(likelihood, operator, TotalVariation(operator.shape), weight)

    def first_weight(self, likelihood: Likelihood, operator: Operator) -> float:
        # Where counts are very sparse, the weight must level each one, or it is left as a spike.
        one_count = min(operator.noise_gain, 1) ** 2 / likelihood.typical
        return max(super().first_weight(likelihood, operator), 0.5 * one_count)


class Sparse(Penalised):
    name = "l1"

    def problem(self, likelihood: Likelihood, operator: Operator, weight: float) -> Problem:
        return Problem(likelihood, operator, L1(operator.shape), weight)


@dataclass(frozen=True)
class Wavelet(Penalised):
    """Its image is padded with free pixels, to a shape that the basis can halve."""

    name = "wavelet"

    def __post_init__(self) -> None:
        WaveletBasis(self.wavelet, (1,))  # refuses a bad name before any work is done

    def estimate(
        self,
        likelihood: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None = None,
    ) -> Solution:
        if operator.averages and likelihood.counts.any() and not likelihood.exposure.all():
            likelihood = _without_holes(likelihood, control.workers)
        return super().estimate(likelihood, operator, weight, control, start)

    def problem(self, likelihood: Likelihood, operator: Operator, weight: float) -> Problem:
        basis = WaveletBasis(self.wavelet, operator.shape)
        if basis.shape != operator.shape:
            operator = Padded(operator, basis.shape)
        return Problem(likelihood, operator, WaveletL1(basis), weight)


def _without_holes(data: Likelihood, workers: int) -> Likelihood:
    """The data, with their expected values in any hole that is three pixels wide or more.

    The penalty is least for darkness, so it would not fill such a hole from its neighbours.
    """
    from scipy.ndimage import binary_opening

    seen = data.exposure > 0
    holes = binary_opening(~seen, np.ones(np.minimum(seen.shape, 3), bool))
    if not holes.any():
        return data
    filled = replace(data, exposure=np.where(holes, data.exposure[seen].mean(), data.exposure))
    expected = filled.mean(posterior(data, workers).mean)
    return replace(filled, counts=np.where(holes, expected, data.counts))


class LogTV(TV):
    """TV on log μ or logit p. Its minimiser is that of Σ m/2·(p − k/m)² + weight·TV(p)."""

    name, degree = "log-tv", 0
    takes = EVERYTHING - {"psf", "operator", "background", "dispersion"}

    def problem(self, likelihood: Likelihood, operator: Operator, weight: float) -> Problem:
        return super().problem(LeastSquares.like(likelihood), operator, weight)

    def first_weight(self, likelihood: Likelihood, operator: Operator) -> float:
        variance = likelihood.sensitivity * likelihood.unit_variance(np.array(likelihood.typical))
        return 0.6 * float(np.sqrt(variance.mean()))

    def objective(
        self, likelihood: Likelihood, operator: Operator, weight: float, image: Floats, workers: int
    ) -> float:
        link = np.log(np.maximum(image, TINY))
        if likelihood.binomial:
            link -= np.log(np.maximum(1 - image, TINY))
        penalty = TotalVariation(operator.shape).value(link, workers)
        return likelihood.value(image) + weight * penalty


def quick_image(likelihood: Likelihood, workers: int = 1) -> Floats:
    """A rough signal that keeps its edges, and needs no search for a weight."""
    method, direct = LogTV(), Identity(likelihood.counts.shape)
    weight = method.first_weight(likelihood, direct)
    return method.estimate(likelihood, direct, weight, ROUGH.with_workers(workers)).image
