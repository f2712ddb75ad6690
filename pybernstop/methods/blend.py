"""A weighted mean of several estimates, mixed so that it best predicts held-out counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.estimator import Choice, Estimator, Fit, fit_at_weight, tune_weight
from pybernstop.methods.selection.folds import make_folds
from pybernstop.model.likelihoods import TINY
from pybernstop.model.observation import Model
from pybernstop.solvers.iteration import Control

_NEGLIGIBLE = 0.03  # a smaller fraction gains under 0.02 dB, which is not worth its time


def choose_blend(
    candidates: Sequence[Estimator], model: Model, rng: np.random.Generator, control: Control
) -> Choice:
    """Each candidate's best regularisation weight, and its fraction of the mixture."""
    if not model.likelihood.counts.any():
        return Choice({candidates[0].name: 0.0}, {candidates[0].name: 1.0})
    folds = make_folds(model, rng)
    weights, residuals = {}, []
    for candidate in candidates:
        weight, images = tune_weight(candidate, folds, control)
        weights[candidate.name] = weight / model.unit**candidate.degree
        residuals.append([fold.residual(x) for fold, x in zip(folds, images, strict=True)])
    fractions = _fit_fractions(np.reshape(residuals, (len(candidates), -1)))
    return Choice(weights, dict(zip(weights, fractions.tolist(), strict=True)))


def fit_blend(
    candidates: Sequence[Estimator], model: Model, choice: Choice, control: Control
) -> Fit:
    """The mixture of the `candidates` that was chosen."""
    image = np.zeros(model.operator.shape)
    iterations, residual = 0, 0.0
    for candidate in candidates:
        if fraction := choice.mixture.get(candidate.name):
            part = fit_at_weight(candidate, model, choice.weights[candidate.name], control)
            image += fraction * part.image
            iterations += part.iterations
            residual = max(residual, part.residual)
    return Fit(image, iterations, residual)


def _fit_fractions(residuals: Floats) -> Floats:
    """The fractions, with a sum of 1, that minimise the held-out `residuals` of the candidates.

    Residuals mix as the images do, so their sum of squares is a quadratic form in the fractions. A
    standard normal prior keeps the fractions near equal where the held-out counts are too few to
    tell the candidates apart.
    """
    from scipy.optimize import nnls

    count = len(residuals)
    common = residuals.mean(axis=0)  # mostly the held-out counts' noise
    squares = (residuals - common) ** 2
    noise = np.einsum("ik,k", squares, common**2) / (squares.sum(axis=1) + TINY)
    centring = np.eye(count) - 1 / count
    form = np.einsum("ik,jk", residuals, residuals) + centring * noise @ centring
    root = np.linalg.cholesky(form / (form.max() or 1) + 1e-12 * np.eye(count))
    # The minimiser of fᵀ·form·f + (Σf − 1)² is a multiple of the one under the constraint Σf = 1.
    fractions = nnls(np.vstack([root.T, np.ones(count)]), np.eye(count + 1)[-1])[0]
    fractions[fractions < _NEGLIGIBLE * fractions.sum()] = 0
    return np.asarray(fractions / fractions.sum())
