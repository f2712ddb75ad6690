"""Splitting counts into two independent parts: one to estimate from, and one to validate with."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.model.counting import round_keeping_sums
from pybernstop.model.likelihoods import Likelihood

PARTS = 5  # a fifth is held out
_STREAM = 90_000  # the most pixels that share one random generator


def has_stopping_rule(data: Likelihood) -> bool:
    """Whether the numbers of trials vary by so much that a stopping rule may have set them."""
    most = data.exposure.max()
    return data.binomial and bool(np.any((data.exposure > 0) & (data.exposure < 0.9 * most)))


def splits(
    data: Likelihood, rng: np.random.Generator, workers: int = 1
) -> Iterator[tuple[Likelihood, Likelihood]]:
    """Pairs of training and held-out data, with each of the `PARTS` held out in turn."""
    if has_stopping_rule(data):
        # Under a stopping rule a pixel's pulses are not independent, so hold out whole pixels.
        part_of_pixel = rng.integers(PARTS, size=data.counts.shape)
        for part in range(PARTS):
            yield data.only(part_of_pixel != part), data.only(part_of_pixel == part)
    elif data.binomial:
        thinned = (_thin(n, rng, workers) for n in (data.counts, data.exposure - data.counts))
        for hits, misses in zip(*thinned, strict=True):
            held = replace(data, counts=hits, exposure=hits + misses)
            yield (
                replace(data, counts=data.counts - hits, exposure=data.exposure - held.exposure),
                held,
            )
    else:
        data = replace(data, counts=round_keeping_sums(data.counts))  # a camera's are fractions
        for counts in _thin(data.counts, rng, workers, data.dispersion):
            yield (
                _fraction_of(data, data.counts - counts, 1 - 1 / PARTS),
                _fraction_of(data, counts, 1 / PARTS),
            )


def _fraction_of(data: Likelihood, counts: Floats, fraction: float) -> Likelihood:
    """The model of `counts`, which were a `fraction` of the data."""
    return type(data)(
        counts, fraction * data.exposure, fraction * data.background, fraction * data.dispersion
    )


def _thin(
    counts: Floats, rng: np.random.Generator, workers: int, dispersion: float = math.inf
) -> Iterator[Floats]:
    """Thin each count at random into parts that are independent of one another.

    Each part of a negative binomial count has a fraction of both its mean and its r. Given their
    sum the parts are Dirichlet-multinomial. A plain binomial split would leave them correlated.
    """
    left = np.array_split(counts.astype(np.int64).ravel(), -(-counts.size // _STREAM))
    streams = [rng, *rng.spawn(len(left) - 1)]

    def draw(others: int, block: int) -> Floats:
        chance: float | Floats = 1 / (others + 1)
        if others and dispersion < math.inf:
            shapes = dispersion / PARTS, others * dispersion / PARTS
            chance = streams[block].beta(*shapes, left[block].size)
        drawn = streams[block].binomial(left[block], chance)
        left[block] -= drawn
        return drawn.astype(np.float64)

    for others in range(PARTS - 1, -1, -1):
        blocks = thread_map(partial(draw, others), range(len(left)), workers)
        yield np.concatenate(blocks).reshape(counts.shape)
