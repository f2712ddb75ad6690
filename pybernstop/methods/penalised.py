"""The methods that return the plain minimiser of a likelihood plus a weight times a penalty."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.estimator import Estimator
from pybernstop.model.likelihoods import TINY, LeastSquares, Likelihood
from pybernstop.model.operators import Identity, Operator, Padded
from pybernstop.solvers.iteration import ROUGH, Control, Solution
from pybernstop.solvers.penalties import L1, TotalVariation, WaveletL1
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.solve import solve
from pybernstop.solvers.wavelets import WaveletBasis

MakeProblem: TypeAlias = Callable[[Likelihood, Operator, float], Problem]


def _first_weight(data: Likelihood, operator: Operator) -> float:
    """A useful weight is about the standard deviation of the likelihood's gradient."""
    variance = data.unit_variance(np.array(data.typical))
    return 0.6 * math.sqrt(np.mean(data.sensitivity / variance)) * operator.noise_gain


def _make_estimator(name: str, make: MakeProblem) -> Estimator:
    """The estimator that solves the problem from `make` for each weight."""

    def objective(
        data: Likelihood, operator: Operator, weight: float, image: Floats, workers: int
    ) -> float:
        return replace(make(data, operator, weight), workers=workers).objective(image.reshape(-1))

    return Estimator(
        name,
        lambda data, operator, weight, *rest: solve(make(data, operator, weight), *rest),
        _first_weight,
        objective=objective,
        degree=1,
        growth=0.5,
    )


def _tv_problem(data: Likelihood, operator: Operator, weight: float) -> Problem:
    return Problem(data, operator, TotalVariation(operator.shape), weight)


def _first_tv_weight(data: Likelihood, operator: Operator) -> float:
    # Where counts are very sparse, the weight must flatten a single count, or it stays as a spike.
    one_count = min(operator.noise_gain, 1) ** 2 / data.typical
    return max(_first_weight(data, operator), 0.5 * one_count)


def _l1_problem(data: Likelihood, operator: Operator, weight: float) -> Problem:
    return Problem(data, operator, L1(operator.shape), weight)


def _log_tv_problem(data: Likelihood, operator: Operator, weight: float) -> Problem:
    """TV on log μ or logit p has the same minimiser as Σ m/2·(p − k/m)² + weight·TV(p)."""
    return _tv_problem(LeastSquares.like(data), operator, weight)


def _first_log_tv_weight(data: Likelihood, operator: Operator) -> float:
    variance = data.sensitivity * data.unit_variance(np.array(data.typical))
    return 0.6 * float(np.sqrt(variance.mean()))


def _log_tv_objective(
    data: Likelihood, operator: Operator, weight: float, image: Floats, workers: int
) -> float:
    link = np.log(np.maximum(image, TINY))
    if data.binomial:
        link -= np.log(np.maximum(1 - image, TINY))
    return data.value(image) + weight * TotalVariation(operator.shape).value(link, workers)


TV = replace(_make_estimator("tv", _tv_problem), first_weight=_first_tv_weight)
SPARSE = _make_estimator("l1", _l1_problem)
LOG_TV = replace(
    _make_estimator("log-tv", _log_tv_problem),
    first_weight=_first_log_tv_weight,
    objective=_log_tv_objective,
    degree=0,
)


def wavelet_estimator(wavelet: str) -> Estimator:
    """The ℓ1 norm of wavelet coefficients. Its image is padded to a shape that can be halved."""

    def make(data: Likelihood, operator: Operator, weight: float) -> Problem:
        basis = WaveletBasis(wavelet, operator.shape)
        if basis.shape != operator.shape:
            operator = Padded(operator, basis.shape)
        return Problem(data, operator, WaveletL1(basis), weight)

    def estimate(
        data: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None,
    ) -> Solution:
        if operator.averages and data.counts.any() and not data.exposure.all():
            data = _fill_holes(data, control.workers)
        return solve(make(data, operator, weight), control, start)

    return replace(_make_estimator("wavelet", make), estimate=estimate)


def _fill_holes(data: Likelihood, workers: int) -> Likelihood:
    """The data, with their expected values in any hole that is three pixels wide or more.

    The penalty is least for a dark image, so it would leave such a hole dark.
    """
    from scipy.ndimage import binary_opening

    seen = data.exposure > 0
    holes = binary_opening(~seen, np.ones(np.minimum(seen.shape, 3), bool))
    if not holes.any():
        return data
    filled = replace(data, exposure=np.where(holes, data.exposure[seen].mean(), data.exposure))
    expected = filled.mean(posterior(data, workers).mean)
    return replace(filled, counts=np.where(holes, expected, data.counts))


def quick_image(data: Likelihood, workers: int = 1) -> Floats:
    """A rough signal that keeps its edges, and needs no search for a weight."""
    direct = Identity(data.counts.shape)
    weight = LOG_TV.first_weight(data, direct)
    return LOG_TV.estimate(data, direct, weight, ROUGH.with_workers(workers), None).image
