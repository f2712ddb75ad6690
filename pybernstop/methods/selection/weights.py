"""The search for the weight whose images do best on the folds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.methods.selection.folds import Fold
from pybernstop.model.arrays import dot

_OCTAVES = -9.0, 6.0  # the range of the search


def best_factor(error: Callable[[float], float]) -> float:
    """The factor near 1 at which `error` is least. Each trial is slow, so a parabola is fitted."""
    from scipy.optimize.elementwise import bracket_minimum

    def octaves(x: Floats) -> Floats:  # turns the bracket's geometric steps into even ones
        return np.asarray(np.clip(0.6 * np.sign(x) * np.log2(1 + np.abs(x)), *_OCTAVES))

    at = np.vectorize(functools.cache(lambda place: error(2**place)), otypes=[float])
    found = bracket_minimum(lambda x: at(octaves(x)), 0, xl0=-1, xr0=1, factor=2.4, maxiter=15)
    places, errors = (
        octaves(np.array(found.bracket)),
        np.subtract(found.f_bracket, found.f_bracket[1]),
    )
    if np.count_nonzero(errors) < 2:  # the error is flat here, or at the end of the range
        return float(2 ** places[1]) if errors.any() else 1.0
    curvature, slope, _ = np.polyfit(places, errors, 2)
    return float(2 ** (-slope / (2 * curvature)))


def search(
    make: Callable[[int, float], Floats], folds: Sequence[Fold], workers: int
) -> tuple[float, list[Floats]]:
    """The factor near 1 for which ``make(fold's index, factor)`` is best, and the best images."""
    best: tuple[float, list[Floats]] = (np.inf, [])

    def error(factor: float) -> float:
        nonlocal best
        images = thread_map(lambda index: make(index, factor), range(len(folds)), workers)
        residuals = (fold.residual(image) for fold, image in zip(folds, images, strict=True))
        total = sum(dot(residual, residual) for residual in residuals)
        best = min(best, (total, images), key=lambda trial: trial[0])
        return total

    return best_factor(error), best[1]
