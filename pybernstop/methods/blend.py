"""Several estimates, in the shares that best predict held-out counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.method import Estimator, Fit, Settings
from pybernstop.methods.selection.folds import make_folds
from pybernstop.methods.selection.shares import best_shares
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.solvers.iteration import Control


@dataclass(frozen=True)
class Blend:
    """A weighted mean of the `candidates`, each at its own best weight. It has no variance."""

    candidates: Sequence[Estimator]
    least: float = 0.0  # the smallest share; a negative one takes out an error that others share

    def choose(
        self, model: Model, settings: Settings, rng: np.random.Generator, workers: int
    ) -> Settings:
        if not model.likelihood.counts.any():
            return self.candidates[0].choose(model, settings, rng, workers)
        if model.operator.direct:
            model = replace(
                model, importance=model.importance * _without_glare(model.likelihood.counts)
            )
        folds = make_folds(model, rng)
        weights, images = {}, []
        for candidate in self.candidates:
            weight, tried = candidate.tune(folds, workers)
            weights[candidate.name] = weight / model.unit**candidate.degree
            images.append(tried)
        shares = dict(zip(weights, best_shares(images, folds, self.least).tolist(), strict=True))
        return replace(settings, weights=weights, shares=shares)

    def fit(self, model: Model, settings: Settings, control: Control) -> Fit:
        image, iterations, residual = np.zeros(model.operator.shape), 0, 0.0
        for candidate in self.candidates:
            if share := settings.shares.get(candidate.name):
                part = candidate.fit(model, settings, control)
                image += share * part.image
                iterations, residual = iterations + part.iterations, max(residual, part.residual)
        upper = model.likelihood.upper if model.operator.averages else np.inf
        return Fit(np.clip(image, 0, upper, out=image), iterations, residual)

    def calibrated(self, operator: Operator) -> bool:
        return False


def _without_glare(counts: Floats) -> Floats:
    """Each pixel's weight in the choice: 1, but less near counts far above nearly all the others.

    Those are precise under any blend, yet their squared error would decide it for the rest.
    """
    from scipy.ndimage import maximum_filter

    most = max(30 * float(np.percentile(counts, 90)), 100)
    return np.asarray((most / np.maximum(maximum_filter(counts, 3), most)) ** 2)
