"""Pixel-by-pixel estimates, and the prior that suits a pilot scan."""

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
    """The posterior of each pixel's signal probability: its `mean`, `variance` and `interval`."""

    mean: Floats
    variance: Floats
    _posterior: NodePosterior
    _places: Integers

    def __repr__(self) -> str:
        return summarise("Estimate", {"mean": self.mean, "variance": self.variance})

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and upper ends of the equal-tailed credible interval of probability `level`."""
        tail = (1 - as_number("level", level, positive=True, below=1)) / 2
        lower, upper = (posterior_quantile(self._posterior, q) for q in (tail, 1 - tail))
        return lower[self._places], upper[self._places]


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

    Examples
    --------
    >>> result = estimate([0, 3], 8, Beta(1, 1))
    >>> result.mean
    array([0.1, 0.4])
    >>> result.interval(0.9)[1].round(3)
    array([0.283, 0.655])
    """
    check_prior(prior)
    k, m, b, places = _distinct_nodes(counts, trials, background)
    posterior = NodePosterior(prior, k, m, b)
    return Estimate(posterior.mean[places], posterior.variance[places], posterior, places)


def fit_prior(counts: ArrayLike, trials: ArrayLike, *, background: ArrayLike = 0.0) -> Beta:
    """The Beta prior under which a pilot scan is most probable.

    It maximises Σ log ∫ Binomial(k; m, p) Beta(p; α, β) dp, which is valid for unequal trials and
    for adaptively stopped ones. A penalty worth about one pixel pulls the mean away from 0 and 1
    and αβ/(α + β) towards 1, so that a blank or perfectly flat pilot still gives a usable prior.

    Parameters
    ----------
    counts, trials
        Detections k and pulses m of each pixel. Masked pixels and those with no trials are ignored.
    background
        The probability of a detection without any signal: one number, or one for each pixel.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> prior = fit_prior(rng.binomial(400, rng.beta(2, 50, 100_000)), 400)
    >>> round(prior.alpha, 1), round(prior.beta, -1)
    (2.0, 50.0)
    """
    from scipy.optimize import minimize

    k, m, b, places = _distinct_nodes(counts, trials, background)
    pixels = np.bincount(places.ravel()).astype(float)
    if not m.any():
        raise ValueError("trials is 0 or masked in every pixel, so there is nothing to fit")

    def prior_at(point: Floats) -> Beta:
        log_odds, log_sharpness = point
        log_shapes = log_sharpness + np.logaddexp(0, [log_odds, -log_odds])
        return Beta(*np.clip(np.exp(np.minimum(log_shapes, 100)), MIN_SHAPE, MAX_SHAPE))

    def misfit(point: Floats) -> float:
        penalty = np.logaddexp(point[0] / 2, -point[0] / 2) + point[1] ** 2 / 8
        return float(penalty - pixels @ NodePosterior(prior_at(point), k, m, b).log_evidence)

    hits, misses = max(pixels @ (k - m * b), 0) + 0.5, pixels @ (m - k) + 0.5
    simplex = np.array([[0, 0], [0.3, 0], [0, 1]]) + np.array([math.log(hits / misses), 0])
    best = minimize(
        misfit,
        simplex[0],
        method="Nelder-Mead",
        options={"initial_simplex": simplex, "xatol": 1e-6, "fatol": math.inf},
    )
    return prior_at(best.x)


def _distinct_nodes(
    counts: ArrayLike, trials: ArrayLike, background: ArrayLike
) -> tuple[Integers, Integers, Floats, Integers]:
    """The distinct counts, trials and backgrounds, and the place of each pixel among them.

    They are sorted by background, trials and counts, the order in which `NodePosterior` is fastest.
    """
    k, m = as_counts_and_trials(counts, trials)
    b = as_background(background, k.shape)
    places, size = _ranks(k.ravel())
    for column in (m, b) if np.ndim(background) else (m,):
        places, size = _ranks(_ranks(column.ravel())[0] * size + places)
    examples = np.empty(size, np.int64)
    examples[places] = np.arange(places.size)
    return k.flat[examples], m.flat[examples], b.flat[examples], places.reshape(k.shape)


def _ranks(values: NDArray[Any]) -> tuple[Integers, int]:
    """The place of each non-negative value among the sorted distinct ones, and their number."""
    if values.dtype.kind == "f" or values.max() > 4 * values.size:
        levels, places = np.unique(values, return_inverse=True)
        return places.astype(np.int64, copy=False), levels.size
    below = np.cumsum(np.bincount(values) > 0) - 1  # small whole numbers need no sorting
    return below[values], int(below[-1]) + 1
