"""Quantiles of the posterior of the signal."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats, Integers
from pybernstop.stopping.posterior import NodePosterior, detection_chance

_BATCH_TERMS = 2**18
_LOG_TINY = -700.0


def posterior_quantile(posterior: NodePosterior, level: float) -> Floats:
    """The value that the signal lies below with probability `level`, at each node."""
    from scipy.special import betaincinv

    prior, counts, mean = posterior.prior, posterior.counts, posterior.mean
    misses = prior.beta + (posterior.trials - counts)
    if not np.any(posterior.background):
        return betaincinv(prior.alpha + counts, misses, level)

    # If j of the k detections came from the signal, its posterior is Beta(α + j, β + m − k). The
    # mixture over j needs only the j within 12 standard deviations of their mean.
    background = np.maximum(np.broadcast_to(posterior.background, counts.shape), 1e-300)
    centre = counts * (1 - background / detection_chance(mean, background))
    half_width = 12 * np.sqrt(counts) + 30
    least = np.maximum(centre - half_width, 0).astype(np.int64)
    terms = np.minimum(centre + half_width, counts).astype(np.int64) - least + 1
    batches = np.flatnonzero(np.diff(np.cumsum(terms) // _BATCH_TERMS)) + 1
    columns: tuple[NDArray[Any], ...] = (counts, misses, background, least, terms, mean)
    return np.concatenate(
        [
            _find_mixture_quantile(prior.alpha, level, *(column[batch] for column in columns))
            for batch in np.split(np.arange(counts.size), batches)
        ]
    )


def _find_mixture_quantile(
    alpha: float,
    level: float,
    counts: Integers,
    misses: Floats,
    background: Floats,
    least: Integers,
    terms: Integers,
    guess: Floats,
) -> Floats:
    """Newton's method in log p, kept inside a bracket, on each node's mixture of Betas."""
    from scipy.special import betainc, betaln, gammaln, xlog1py

    starts = np.cumsum(terms) - terms
    node = np.repeat(np.arange(counts.size), terms)
    j = np.arange(node.size) - starts[node] + least[node]
    a, b = alpha + j, misses[node]
    log_norm = betaln(a, b)
    log_odds = np.log1p(-background) - np.log(background)
    log_weight = log_norm + j * log_odds[node] - gammaln(j + 1) - gammaln(counts[node] - j + 1)
    weight = np.exp(log_weight - np.maximum.reduceat(log_weight, starts)[node])
    weight /= np.add.reduceat(weight, starts)[node]

    low, high = np.full(counts.size, _LOG_TINY), np.zeros(counts.size)
    x = np.log(guess)
    unconverged = np.ones(counts.size, dtype=bool)
    for _ in range(200):
        active = np.flatnonzero(unconverged[node])
        owner, p = node[active], np.exp(x[node[active]])
        with np.errstate(all="ignore"):  # a step that is not finite falls back to bisection
            density = np.exp(a[active] * x[owner] + xlog1py(b[active] - 1, -p) - log_norm[active])
            below = np.bincount(owner, weight[active] * betainc(a[active], b[active], p), x.size)
            slope = np.bincount(owner, weight[active] * density, x.size)
            newton = x - np.log(below / level) * below / slope
        low, high = np.where(below < level, x, low), np.where(below < level, high, x)
        step = np.where((low <= newton) & (newton <= high), newton, (low + high) / 2) - x
        x += np.where(unconverged, step, 0)
        unconverged &= np.abs(step) > 1e-11
        if not unconverged.any():
            break
    return np.exp(x)
