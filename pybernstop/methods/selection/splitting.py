"""Splitting counts into two independent parts: one to estimate from, and one to judge by."""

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
_STREAM = 90_000  # the most pixels that draw from one generator


def adaptive(data: Likelihood) -> bool:
    """Whether the trials vary by so much that the counts may have decided them."""
    most = data.exposure.max()
    return data.binomial and bool(np.any((data.exposure > 0) & (data.exposure < 0.9 * most)))


def splits(
    data: Likelihood, rng: np.random.Generator, workers: int = 1
) -> Iterator[tuple[Likelihood, Likelihood]]:
    """Pairs of training and held-out data. Each holds out another of the `PARTS`."""
    if adaptive(data):
        # A stopping rule ties the pulses of a pixel together, but pixels stay independent.
        owner = rng.integers(PARTS, size=data.counts.shape)
        for part in range(PARTS):
            yield data.only(owner != part), data.only(owner == part)
    elif data.binomial:
        dealt = (_dealt(n, rng, workers) for n in (data.counts, data.exposure - data.counts))
        for hits, misses in zip(*dealt, strict=True):
            held = replace(data, counts=hits, exposure=hits + misses)
            yield (
                replace(data, counts=data.counts - hits, exposure=data.exposure - held.exposure),
                held,
            )
    else:
        data = replace(data, counts=round_keeping_sums(data.counts))  # a camera's need not be
        for counts in _dealt(data.counts, rng, workers, data.dispersion):
            yield _part(data, data.counts - counts, 1 - 1 / PARTS), _part(data, counts, 1 / PARTS)


def _part(data: Likelihood, counts: Floats, share: float) -> Likelihood:
    """The model of `counts`, which were a `share` of the data."""
    return type(data)(
        counts, share * data.exposure, share * data.background, share * data.dispersion
    )


def _dealt(
    counts: Floats, rng: np.random.Generator, workers: int, dispersion: float = math.inf
) -> Iterator[Floats]:
    """Deal each count out at random into parts that are independent of one another.

    The parts of a negative binomial count share out both its mean and its r. Given their sum they
    are Dirichlet-multinomial; a plain binomial split would leave them correlated.
    """
    left = np.array_split(counts.astype(np.int64).ravel(), -(-counts.size // _STREAM))
    streams = [rng, *rng.spawn(len(left) - 1)]

    def draw(others: int, block: int) -> Floats:
        chance: float | Floats = 1 / (others + 1)
        if others and dispersion < math.inf:
            shapes = dispersion / PARTS, others * dispersion / PARTS
            chance = streams[block].beta(*shapes, left[block].size)
        share = streams[block].binomial(left[block], chance)
        left[block] -= share
        return share.astype(np.float64)

    for others in range(PARTS - 1, -1, -1):
        shares = thread_map(partial(draw, others), range(len(left)), workers)
        yield np.concatenate(shares).reshape(counts.shape)
