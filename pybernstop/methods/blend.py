"""A weighted mean of several estimates, mixed so that it best predicts held-out counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.estimator import Choice, Estimator, Fit, fit_at_weight, tune_weight
from pybernstop.methods.selection.folds import make_folds
from pybernstop.methods.selection.shares import best_shares
from pybernstop.model.observation import Model
from pybernstop.solvers.iteration import Control


def choose_blend(
    candidates: Sequence[Estimator],
    model: Model,
    rng: np.random.Generator,
    control: Control,
    least: float = 0.0,
) -> Choice:
    """Each candidate's own best weight, and its fraction of the image, from `least` up."""
    if not model.likelihood.counts.any():
        return Choice({candidates[0].name: 0.0}, {candidates[0].name: 1.0})
    if model.operator.direct:
        model = replace(
            model, importance=model.importance * _without_glare(model.likelihood.counts)
        )
    folds = make_folds(model, rng)
    weights, images = {}, []
    for candidate in candidates:
        weight, tried = tune_weight(candidate, folds, control)
        weights[candidate.name] = weight / model.unit**candidate.degree
        images.append(tried)
    return Choice(
        weights, dict(zip(weights, best_shares(images, folds, least).tolist(), strict=True))
    )


def fit_blend(
    candidates: Sequence[Estimator], model: Model, choice: Choice, control: Control
) -> Fit:
    """The mixture of the `candidates` that was chosen."""
    image, iterations, residual = np.zeros(model.operator.shape), 0, 0.0
    for candidate in candidates:
        if fraction := choice.mixture.get(candidate.name):
            part = fit_at_weight(candidate, model, choice.weights[candidate.name], control)
            image += fraction * part.image
            iterations, residual = iterations + part.iterations, max(residual, part.residual)
    upper = model.likelihood.upper if model.operator.averages else np.inf
    return Fit(np.clip(image, 0, upper, out=image), iterations, residual)


def _without_glare(counts: Floats) -> Floats:
    """Each pixel's weight in the choice: 1, but less near counts far above nearly all the others.

    Those are precise under any blend, yet their squared error would decide it for the rest.
    """
    from scipy.ndimage import maximum_filter

    most = max(30 * float(np.percentile(counts, 90)), 100)
    return np.asarray((most / np.maximum(maximum_filter(counts, 3), most)) ** 2)
