"""TV whose edges are weighted by the local noise, and lowered where the image really jumps."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.estimator import Estimator
from pybernstop.model.likelihoods import LeastSquares, Likelihood
from pybernstop.model.operators import Operator
from pybernstop.model.smoothing import back_project, box_mean, effective_exposure
from pybernstop.solvers.iteration import ROUGH, Control, Solution
from pybernstop.solvers.penalties import TotalVariation
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.solve import solve

ROUNDS = 3
_JUMP = 1.2  # a jump of this many standard deviations halves an edge's weight
_MAGNIFIED = 2.0  # under an operator, a jump must be this much larger to count as an edge
_FLOOR = 0.1  # of the mean level: the noise is taken to be at least that of this much signal

# A data term and, along each axis, the weight and the noise σ of each edge between two pixels.
_Terms: TypeAlias = tuple[Likelihood, list[Floats], list[Floats]]


def _estimate(
    likelihood: Likelihood,
    operator: Operator,
    weight: float,
    control: Control,
    start: Solution | None,
) -> Solution:
    """Rounds of TV in which an edge weighs 1/(σ + |its jump in the last round|/1.2).

    σ is the noise of a pixel there, so one weight, near 1, suits dark and bright parts alike, and
    a jump well above the noise goes almost unpenalised.
    """
    if not likelihood.counts.any():
        return Solution(np.zeros(operator.shape))
    early = replace(control, tol=max(control.tol, ROUGH.tol), report=None)
    image, iterations = None, 0
    for rounds_left in range(ROUNDS - 1, -1, -1):
        problem = make_round(likelihood, operator, weight, image)
        start = solve(problem, early if rounds_left else control, start)
        image, iterations = start.image, iterations + start.iterations
    assert start is not None
    return start._replace(iterations=iterations)


REWEIGHTED_TV = Estimator("reweighted-tv", _estimate, lambda data, operator: 0.8)


def make_round(
    likelihood: Likelihood, operator: Operator, weight: float, image: Floats | None
) -> Problem:
    """One round's problem, with lower weights where an earlier `image` jumps."""
    if operator.direct:
        term, weights, noises = _weigh_direct(likelihood, image)
    else:
        term, weights, noises = _weigh_indirect(likelihood, operator, image)
    if image is not None:
        for axis, (w, noise) in enumerate(zip(weights, noises, strict=True)):
            w /= 1 + np.abs(np.diff(image, axis=axis)) / (_JUMP * noise)
    scale = max(float(w.max(initial=0)) for w in weights) or 1.0
    penalty = TotalVariation(operator.shape, [w / scale for w in weights])
    return Problem(term, operator, penalty, weight * scale)


def _average_onto_edges(values: Floats) -> list[Floats]:
    """For each axis, the mean of the pixels at the two ends of each edge."""
    leads = [(slice(None),) * axis for axis in range(values.ndim)]
    return [(values[*lead, 1:] + values[*lead, :-1]) / 2 for lead in leads]


def _weigh_direct(data: Likelihood, image: Floats | None) -> _Terms:
    """Least squares, as for "log-tv", with each edge weighted by the noise of its counts.

    Unlike the likelihood, it weights the counts without regard to the estimate. So it keeps the
    flux, and needs no good first guess.
    """
    if image is None:
        net_counts, gain = box_mean(data.counts - data.baseline, 3), box_mean(data.sensitivity, 3)
        image = np.clip(
            net_counts / np.maximum(gain, 1e-3 * data.sensitivity.mean()), 0, data.upper
        )
        exposure: Floats = np.maximum(box_mean(data.exposure, 3), 0)
    else:
        exposure = effective_exposure(data.exposure, _add_floor(image, data))
    usual, level = replace(data, exposure=exposure), _add_floor(image, data)
    floor = _FLOOR * float(np.mean(data.sensitivity * data.unit_variance(np.array(data.typical))))
    weights = [
        np.sqrt(v + floor)
        for v in _average_onto_edges(usual.sensitivity * usual.unit_variance(image))
    ]
    unit_variance = usual.unit_variance(level)
    term = LeastSquares.like(data).only(unit_variance / data.unit_variance(level))
    return (
        term,
        weights,
        [u / w for u, w in zip(_average_onto_edges(unit_variance), weights, strict=True)],
    )


def _weigh_indirect(data: Likelihood, operator: Operator, image: Floats | None) -> _Terms:
    """The likelihood itself, with each edge weighted by the noise of its gradient."""
    image = back_project(data, operator) if image is None else image
    if operator.averages:
        information: Floats = operator.adjoint(data.sensitivity) / data.unit_variance(
            _add_floor(image, data)
        )
    else:
        signal = np.clip(operator.forward(image), 0, data.upper)
        information = operator.adjoint(
            data.sensitivity / data.unit_variance(_add_floor(signal, data))
        )
    least = 0.01 * np.median(information[information > 1e-9 * information.max()])
    noises = _average_onto_edges(np.maximum(information, least) ** -0.5)
    noise_gain = operator.noise_gain * np.sqrt(information.size / data.counts.size)
    # Inverting the operator magnifies the noise, and with it the jump that counts as an edge.
    return (data, [noise_gain / n for n in noises], [_MAGNIFIED / noise_gain * n for n in noises])


def _add_floor(level: Floats, data: Likelihood) -> Floats:
    return (level + _FLOOR * data.typical) / (1 + _FLOOR)
