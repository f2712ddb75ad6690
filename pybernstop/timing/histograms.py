"""Sums over histograms of arrival times, and their statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop.model.binning import sum_blocks

_CHUNK = 2**16  # values converted to floating point at a time, so that they stay in the cache
_DIFFERENCE = np.array([1, -6, 15, -20, 15, -6, 1])  # the sixth difference
_LEAST_DISPERSION = 1.25  # a lower estimate is within the scatter of plain photon counts


def sum_bins(counts: NDArray[Any], weights: Floats, first: int = 0) -> Floats:
    """Σₜ weights[j, t]·counts[y, x, first + t] as (j, y, x), wrapping round the last bin."""
    bins = (first + np.arange(weights.shape[1])) % counts.shape[-1]
    span = slice(bins[0], bins[-1] + 1) if bins[-1] - bins[0] == len(bins) - 1 else bins
    sums = np.empty((*counts.shape[:2], len(weights)), np.float32)
    columns = weights.T.astype(np.float32)
    rows = _CHUNK // (counts.shape[1] * len(bins)) + 1
    for top in range(0, len(counts), rows):
        sums[top : top + rows] = counts[top : top + rows, :, span].astype(np.float32) @ columns
    return np.moveaxis(sums, -1, 0)


def sum_tiles(counts: NDArray[Any], side: int) -> Floats:
    """The histograms of square tiles of pixels. Summing a strip at a time saves memory."""
    strips = (counts[top : top + side] for top in range(0, len(counts), side))
    return np.concatenate([sum_blocks(strip, (side, side, 1), np.float32) for strip in strips])


def count_waiting_pulses(counts: NDArray[Any], trials: Floats) -> Floats:
    """The pulses that could still give a photon in each bin, if each gives one at most.

    The counts over this are the bin's photons a pulse, free of pile-up (Coates, 1968). The number
    is the mean over the bin's own photons, each of which ends one pulse.
    """
    before = counts.cumsum(-1, np.float32) - counts
    waiting = trials - before - (np.maximum(counts, 1, dtype=np.float32) - 1) / 2
    return np.asarray(waiting.clip(0), np.float32)


def measure_dispersion(counts: NDArray[Any]) -> float:
    """The variance of sums of pixels over their mean: 1 for photons, more if scaled or binned.

    Histograms are smooth along time, so high differences along a tile's histogram are noise alone.
    Dividing by the sum of all tiles first removes what they share, such as uneven bins.
    """
    tiles = sum_tiles(counts, int(np.clip(min(counts.shape[:2]) // 3, 1, 8)))
    # A common factor shows a scale exactly. A few values could share one by chance.
    levels = np.unique(counts[len(counts) // 2]).astype(np.int64)
    factor = float(np.gcd.reduce(levels)) if levels.size > 3 else 1.0
    tiles = tiles[tiles.any(-1)][:, tiles.any((0, 1))].astype(float)
    if min(tiles.shape) < 8:
        return factor
    total = tiles.sum(0)
    squares = np.sum(np.diff(tiles / total, len(_DIFFERENCE) - 1) ** 2, 0)
    ratio = np.median(squares / np.convolve(1 / total, _DIFFERENCE**2, "valid"))
    return float(ratio / (1 - 1 / len(tiles))) if ratio > _LEAST_DISPERSION * factor else factor


def find_percentiles(values: Floats, photons: Floats, percent: Sequence[float]) -> Floats:
    """Percentiles of a map whose pixels are weighted by their photons. NaN if there are none."""
    known = np.isfinite(values) & (photons > 0)
    if not known.any():
        return np.full(len(percent), np.nan)
    return np.percentile(values[known], percent, weights=photons[known], method="inverted_cdf")
