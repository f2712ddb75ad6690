"""Histograms of arrival times: going through a stack, and summing them without a full copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Booleans, Floats
from pybernstop.inputs.histograms import prepare_histograms
from pybernstop.inputs.preparation import shape_of

_CHUNK = 2**16  # values converted to floating point at a time: they stay in the cache


def for_each_image(
    histograms: ArrayLike, analyse: Callable[[NDArray[Any], Booleans], Sequence[Any]]
) -> list[NDArray[Any]]:
    """The maps and numbers that ``analyse(counts, seen)`` gives for each (rows, columns, bins).

    A pixel with a NaN or a masked bin is not `seen`, and its counts are zero.
    """
    counts, seen, prepared = prepare_histograms(histograms)
    stack, single = prepared.stack, len(shape_of("histograms", histograms)) == 1
    found = [analyse(counts[index], seen[index]) for index in np.ndindex(stack.outer)]

    def gather(values: NDArray[Any]) -> Any:
        if values.ndim == 1 or single:
            return values.reshape(stack.outer)
        return prepared.label_map(stack.join(values, values.dtype), attributes=False)

    return [gather(np.array(kind)) for kind in zip(*found, strict=True)]


def weighted_sums(counts: NDArray[Any], weights: Floats, first: int = 0) -> Floats:
    """Σₜ weights[j, t]·counts[y, x, first + t] as (j, y, x), wrapping round the last bin."""
    bins = (first + np.arange(weights.shape[1])) % counts.shape[-1]
    span = slice(bins[0], bins[-1] + 1) if bins[-1] - bins[0] == len(bins) - 1 else bins
    sums = np.empty((*counts.shape[:2], len(weights)), np.float32)
    columns, rows = weights.T.astype(np.float32), _CHUNK // (counts.shape[1] * len(bins)) + 1
    for top in range(0, len(counts), rows):
        sums[top : top + rows] = counts[top : top + rows, :, span].astype(np.float32) @ columns
    return np.moveaxis(sums, -1, 0)


def tile_sums(values: NDArray[Any], side: int) -> Floats:
    """Sums over square tiles of the first two axes. The last tiles may be smaller."""
    rows = (values[top : top + side].sum(0, np.float32) for top in range(0, len(values), side))
    return np.array([np.add.reduceat(row, np.arange(0, len(row), side)) for row in rows])


def percentiles(values: Floats, photons: Floats, percent: Sequence[float]) -> Floats:
    """Percentiles of a map over its photons, so that dark pixels do not count. NaN if none do."""
    known = np.isfinite(values) & (photons > 0)
    if not known.any():
        return np.full(len(percent), np.nan)
    return np.percentile(values[known], percent, weights=photons[known], method="inverted_cdf")
