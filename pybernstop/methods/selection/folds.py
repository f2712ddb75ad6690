"""Scoring an image against counts that were not used to make it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.selection.splitting import PARTS, splits
from pybernstop.model.arrays import dot
from pybernstop.model.likelihoods import TINY, Likelihood
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.model.smoothing import filter_cosines, mean_where_seen

_LEAST_POWER = 0.1  # detail that keeps less of its power under the blur is not fully restored
_ENOUGH_PIXELS = 70_000  # so many held-out pixels choose a weight to a few hundredths of a dB


@dataclass(frozen=True, eq=False)
class Fold:
    """A `fraction` of the data for `training`, and a `target` whose mean is the signal.

    The loss of a signal z is Σ (scale·(z − target))².
    """

    training: Likelihood
    operator: Operator
    target: Floats
    scale: Floats
    fraction: float = 1 - 1 / PARTS

    def residual(self, image: Floats) -> Floats:
        """The signal's residual, filtered so that its norm is like the error of the `image`."""
        operator = self.operator
        residual = self.scale * (operator.forward(image) - self.target)
        if operator.psf is not None:  # a blur hides the errors in fine detail
            return filter_cosines(residual, self._inverse_filter)
        if not operator.averages:  # sums of many pixels magnify an error in the overall level
            level = self.scale * operator.row_sums
            residual -= 0.9 * dot(residual, level) / max(dot(level, level), TINY) * level
        return residual

    @cached_property
    def _inverse_filter(self) -> Floats:
        """1/√(t + `_LEAST_POWER`), where the blur keeps a fraction t of a cosine's power."""
        spectrum = np.asarray(self.operator.psf, np.complex64)
        for length, width in zip(self.operator.shape, spectrum.shape, strict=True):
            phases = np.pi / length * np.outer(np.arange(length), np.arange(width))
            spectrum = np.einsum("ij,j...->...i", np.exp(1j * phases, dtype=np.complex64), spectrum)
        return np.asarray((np.abs(spectrum) ** 2 + _LEAST_POWER) ** -0.5)


def make_folds(
    model: Model, rng: np.random.Generator, most: int = PARTS, workers: int = 1
) -> list[Fold]:
    """Up to `most` folds. The more pixels and counts there are, the fewer are needed.

    With k counts held out in m trials, the loss is Σ m·(z − k/m)²/m̄, where m̄ is the mean of the
    trials around. It is least at the true signal under any stopping rule, since E[k − m·z] = 0.
    """
    data, operator = model.likelihood, model.operator
    weight = model.importance / mean_where_seen(data.sensitivity, 7)
    scarce = data.counts.mean() < 1 or data.counts.size < 1000
    count = min(-(-_ENOUGH_PIXELS // data.counts.size), PARTS if scarce else 3, most)
    folds, usable = [], (parts for parts in splits(data, rng, workers) if parts[0].exposure.any())
    for training, held in islice(usable, count):
        target = (held.counts - held.baseline) / np.maximum(held.sensitivity, TINY)
        folds.append(Fold(training, operator, target, np.sqrt(weight * held.sensitivity)))
    return folds
