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
    """The factor at which `error` is least, sought from 1.

    Each trial is slow, so the minimum is only bracketed, and then taken from a parabola.
    """
    from scipy.optimize.elementwise import bracket_minimum

    def octaves(x: Floats) -> Floats:  # turns the bracket's geometric steps into even ones
        return np.asarray(np.clip(0.6 * np.sign(x) * np.log2(1 + np.abs(x)), *_OCTAVES))

    error_at = np.vectorize(functools.cache(lambda exponent: error(2**exponent)), otypes=[float])
    found = bracket_minimum(
        lambda x: error_at(octaves(x)), 0, xl0=-1, xr0=1, factor=2.4, maxiter=15
    )
    exponents, errors = (
        octaves(np.array(found.bracket)),
        np.subtract(found.f_bracket, found.f_bracket[1]),
    )
    if np.count_nonzero(errors) < 2:  # the error is flat here, or at the end of the range
        return float(2 ** exponents[1]) if errors.any() else 1.0
    curvature, slope, _ = np.polyfit(exponents, errors, 2)
    return float(2 ** (-slope / (2 * curvature)))


def search_weight(
    make: Callable[[int, float], Floats], folds: Sequence[Fold], workers: int
) -> tuple[float, list[Floats]]:
    """The factor at which the images ``make(fold's index, factor)`` fit best, and those images."""
    best: tuple[float, list[Floats]] = (np.inf, [])

    def error(factor: float) -> float:
        nonlocal best
        images = thread_map(lambda index: make(index, factor), range(len(folds)), workers)
        residuals = (fold.residual(image) for fold, image in zip(folds, images, strict=True))
        total = sum(dot(residual, residual) for residual in residuals)
        best = min(best, (total, images), key=lambda trial: trial[0])
        return total

    return best_factor(error), best[1]
