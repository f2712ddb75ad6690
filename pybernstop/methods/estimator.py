"""Estimators that have one weight: choosing that weight by held-out counts, and fitting at it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.selection.folds import Fold, make_folds
from pybernstop.methods.selection.splitting import has_stopping_rule
from pybernstop.methods.selection.weights import search_weight
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.solvers.iteration import ROUGH, Control, Solution

_LEAST_COUNTS = 20  # in a whole signal; with fewer, held-out counts cannot choose a weight


class Choice(NamedTuple):
    """For each estimate in the image, by name: its weight in the user's units, and its fraction."""

    weights: Mapping[str, float]
    mixture: Mapping[str, float]


class Fit(NamedTuple):
    """An image in the model's units, with the solver's progress and whatever else was found."""

    image: Floats
    iterations: int = 0
    residual: float = 0.0
    variance: Floats | None = None
    objective: float | None = None
    shifts: Floats | None = None


@dataclass(frozen=True)
class Estimator:
    """The functions of a method whose image becomes smoother as its one weight grows.

    Attributes
    ----------
    estimate
        The image at a weight, which may be padded. Its last argument is the solution at a similar
        weight, to start from, or None.
    first_weight
        Where the search for the weight begins.
    known_weight
        A good weight if one can be had without a search, and otherwise None.
    objective
        The value that `estimate` minimises, if it minimises one.
    degree
        The penalty grows as this power of the image's unit.
    growth
        The best weight grows as this power of the exposure.
    """

    name: str
    estimate: Callable[[Likelihood, Operator, float, Control, Solution | None], Solution]
    first_weight: Callable[[Likelihood, Operator], float] = lambda data, operator: 1.0
    known_weight: Callable[[Likelihood, int], float | None] = lambda data, workers: None
    objective: Callable[[Likelihood, Operator, float, Floats, int], float] | None = None
    degree: int = 0
    growth: float = 0.0


def choose_weight(
    estimator: Estimator, model: Model, rng: np.random.Generator, control: Control
) -> float:
    """The weight that suits the `model`, in the user's units."""
    if not model.likelihood.counts.any():
        return 0.0
    weight = estimator.known_weight(model.likelihood, control.workers)
    if weight is None:
        weight, _ = tune_weight(estimator, _validation_folds(model, rng, control.workers), control)
    return weight / model.unit**estimator.degree


def tune_weight(
    estimator: Estimator, folds: Sequence[Fold], control: Control
) -> tuple[float, list[Floats]]:
    """The weight for the whole of the data, and each fold's image at about that weight."""
    data, operator, workers = folds[0].training, folds[0].operator, control.workers
    # A solve that stops early is rougher than its weight implies. Under a matrix, or with very many
    # counts, that would bias the choice, so those solves are made more accurate.
    accuracy = max(math.sqrt(data.counts.mean() / 100), 1 if operator.averages else 10)
    limit = ROUGH.max_iter * min(math.ceil(math.sqrt(accuracy)), 20)
    rough = Control(
        ROUGH.tol / accuracy, limit, max(workers // len(folds), 1), None, control.solver
    )
    starts: list[Solution | None] = [None] * len(folds)
    known = estimator.known_weight(data, workers)
    first = estimator.first_weight(data, operator) if known is None else known

    def fit_fold(index: int, factor: float) -> Floats:
        training, start = folds[index].training, starts[index]
        starts[index] = found = estimator.estimate(training, operator, first * factor, rough, start)
        return _remove_padding(found.image, operator)

    if known is not None or data.counts.sum() < _LEAST_COUNTS:
        return first, thread_map(lambda index: fit_fold(index, 1), range(len(folds)), workers)
    factor, images = search_weight(fit_fold, folds, workers)
    return first * factor / folds[0].fraction ** estimator.growth, images


def fit_at_weight(estimator: Estimator, model: Model, weight: float, control: Control) -> Fit:
    """The image at a `weight` that is in the user's units."""
    data, operator, report = model.likelihood, model.operator, control.report
    weight *= model.unit**estimator.degree

    def crop(solution: Solution) -> Solution:
        return solution._replace(image=_remove_padding(solution.image, operator))

    if report is not None:
        control = replace(control, report=lambda solution: report(crop(solution)))
    solution = estimator.estimate(data, operator, weight, control, None)
    fit = Fit(*crop(solution)[:3])
    if estimator.objective is None:
        return fit
    value = estimator.objective(data, operator, weight, solution.image, control.workers)
    return fit._replace(objective=value)


def _validation_folds(model: Model, rng: np.random.Generator, workers: int) -> list[Fold]:
    """The folds on which a weight is chosen. Their targets are usually held-out counts.

    Under a stopping rule only whole pixels could be held out, which would smooth thin lines away.
    So an unblurred line or image is then compared with the learned prior's posterior mean instead:
    the estimate nearest to that has the least expected error, whatever the rule.
    """
    data, operator = model.likelihood, model.operator
    if not (has_stopping_rule(data) and operator.direct and len(operator.shape) < 3):
        return make_folds(model, rng, workers=workers)
    scale = np.sqrt(model.importance * (data.sensitivity > 0))
    return [Fold(data, operator, posterior(data, workers).mean, scale, fraction=1.0)]


def _remove_padding(image: Floats, operator: Operator) -> Floats:
    """The part of a method's image that `operator` acts on."""
    return np.ascontiguousarray(image[tuple(slice(length) for length in operator.shape)])
