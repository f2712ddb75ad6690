"""Pixel-by-pixel estimates, and fitting a prior to a pilot scan."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, Integers, as_counts_and_trials, as_number
from pybernstop._printing import summarise
from pybernstop.stopping.beta import MAX_SHAPE, MIN_SHAPE, Beta, check_prior
from pybernstop.stopping.posterior import NodePosterior, as_background
from pybernstop.stopping.quantiles import posterior_quantile


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The posterior of each pixel's signal probability: its `mean`, `variance` and `interval`.

    Examples
    --------
    >>> estimate([0, 3], 8, Beta(1, 1)).variance.round(4)
    array([0.0082, 0.0218])
    """

    mean: Floats
    variance: Floats
    _posterior: NodePosterior
    _indices: Integers

    def __repr__(self) -> str:
        return summarise("Estimate", {"mean": self.mean, "variance": self.variance})

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and upper ends of the equal-tailed credible interval of probability `level`.

        Returns
        -------
        lower, upper : ndarray
            The posterior's quantiles at (1 − `level`)/2 and (1 + `level`)/2, for each pixel.

        Examples
        --------
        >>> lower, upper = estimate([3], 8, Beta(1, 1)).interval(0.9)
        >>> lower.round(3), upper.round(3)
        (array([0.169]), array([0.655]))
        """
        tail = (1 - as_number("level", level, positive=True, below=1)) / 2
        lower, upper = (posterior_quantile(self._posterior, q) for q in (tail, 1 - tail))
        return lower[self._indices], upper[self._indices]


def estimate(
    counts: ArrayLike, trials: ArrayLike, prior: Beta, *, background: ArrayLike = 0.0
) -> Estimate:
    """Estimate each pixel on its own, by the posterior of its signal probability.

    Without a background the posterior is Beta(α + k, β + m − k), with mean (α + k)/(α + β + m).
    It holds whichever rule decided when to stop.

    Parameters
    ----------
    counts, trials
        Detections k and pulses m of each pixel. Masked pixels get the prior.
    prior
        What is known of the signal beforehand.
    background
        The probability of a detection without any signal: one number, or one for each pixel.

    Returns
    -------
    Estimate
        The posterior `mean` and `variance` of each pixel, and its credible `interval`.

    Examples
    --------
    >>> result = estimate([0, 3], 8, Beta(1, 1))
    >>> result.mean
    array([0.1, 0.4])
    >>> result.interval(0.9)[1].round(3)
    array([0.283, 0.655])
    """
    check_prior(prior)
    k, m, b, indices = _find_distinct_nodes(counts, trials, background)
    posterior = NodePosterior(prior, k, m, b)
    return Estimate(posterior.mean[indices], posterior.variance[indices], posterior, indices)


def fit_prior(counts: ArrayLike, trials: ArrayLike, *, background: ArrayLike = 0.0) -> Beta:
    """The Beta prior under which a pilot scan is most probable.

    It maximises Σ log ∫ Binomial(k; m, p) Beta(p; α, β) dp, which is valid for unequal trials and
    for adaptively stopped ones. A penalty with about the weight of one pixel keeps the mean away
    from 0 and 1, and αβ/(α + β) near 1. So a blank or perfectly flat pilot gives a usable prior.

    Parameters
    ----------
    counts, trials
        Detections k and pulses m of each pixel. Masked pixels and those with no trials are ignored.
    background
        The probability of a detection without any signal: one number, or one for each pixel.

    Returns
    -------
    Beta
        The fitted prior on the signal probability, which excludes the background.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> prior = fit_prior(rng.binomial(400, rng.beta(2, 50, 100_000)), 400)
    >>> round(prior.alpha, 1), round(prior.beta, -1)
    (2.0, 50.0)
    """
    from scipy.optimize import minimize

    k, m, b, indices = _find_distinct_nodes(counts, trials, background)
    pixels = np.bincount(indices.ravel()).astype(float)
    if not m.any():
        raise ValueError("trials is 0 or masked in every pixel, so there is nothing to fit")

    def make_prior(point: Floats) -> Beta:
        """The Beta whose log(α/β) and log(αβ/(α + β)) are the two coordinates of `point`."""
        log_odds, log_sharpness = point
        log_shapes = log_sharpness + np.logaddexp(0, [log_odds, -log_odds])
        return Beta(*np.clip(np.exp(np.minimum(log_shapes, 100)), MIN_SHAPE, MAX_SHAPE))

    def objective(point: Floats) -> float:
        penalty = np.logaddexp(point[0] / 2, -point[0] / 2) + point[1] ** 2 / 8
        return float(penalty - pixels @ NodePosterior(make_prior(point), k, m, b).log_evidence)

    hits, misses = max(pixels @ (k - m * b), 0) + 0.5, pixels @ (m - k) + 0.5
    simplex = np.array([[0, 0], [0.3, 0], [0, 1]]) + np.array([math.log(hits / misses), 0])
    best = minimize(
        objective,
        simplex[0],
        method="Nelder-Mead",
        options={"initial_simplex": simplex, "xatol": 1e-6, "fatol": math.inf},
    )
    return make_prior(best.x)


def _find_distinct_nodes(
    counts: ArrayLike, trials: ArrayLike, background: ArrayLike
) -> tuple[Integers, Integers, Floats, Integers]:
    """The distinct counts, trials and backgrounds, and each pixel's index among them.

    They are sorted by background, trials and counts, the order in which `NodePosterior` is fastest.
    """
    k, m = as_counts_and_trials(counts, trials)
    b = as_background(background, k.shape)
    indices, size = _rank_values(k.ravel())
    for column in (m, b) if np.ndim(background) else (m,):
        indices, size = _rank_values(_rank_values(column.ravel())[0] * size + indices)
    representatives = np.empty(size, np.int64)
    representatives[indices] = np.arange(indices.size)
    return (
        k.flat[representatives],
        m.flat[representatives],
        b.flat[representatives],
        indices.reshape(k.shape),
    )


def _rank_values(values: NDArray[Any]) -> tuple[Integers, int]:
    """The index of each non-negative value among the sorted distinct ones, and their number."""
    if values.dtype.kind == "f" or values.max() > 4 * values.size:
        levels, indices = np.unique(values, return_inverse=True)
        return indices.astype(np.int64, copy=False), levels.size
    below = np.cumsum(np.bincount(values) > 0) - 1  # small whole numbers need no sorting
    return below[values], int(below[-1]) + 1
