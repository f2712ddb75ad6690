"""Each pixel's surface, chosen one range gate at a time, so that the gates need not be stored."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Booleans, Floats

Box: TypeAlias = tuple[slice, ...]
# The pixels that a gate covers, its bin, and maps of its height, its standard error and a weight.
RangeGate: TypeAlias = tuple[Box, int, Floats, Floats, Floats]

_SIGNIFICANT = 3  # standard errors
_FAR = 40  # gates, or about 50 σ of the pulse
_LEAST_FAR_SHARE = 0.25  # of the energy; a far peak with less is taken for noise
# What is kept of a peak: Σ height², Σ height²·bin, and the three maps at its highest gate.
_ENERGY, _MOMENT, _HEIGHT, _ERROR, _WEIGHT = range(5)


def choose_surfaces(
    gates: Iterable[RangeGate], shape: tuple[int, ...], bins: int, step: int
) -> tuple[Floats, Floats, Floats, Floats]:
    """Split each pixel's gate heights at their minima. Take the peak of most energy, Σ height².

    A weaker peak above three standard errors is a second surface, and is dropped. The others may be
    the true surface, as at an edge. They are averaged in with their weights, unless they are
    significantly lower, or are far away and have under a quarter of the energy.

    The `gates` come in order, `step` bins apart or more, and may go on past the last of the `bins`.

    Returns
    -------
    position, energy
        The depth in bins, and the energy of the peaks that gave it.
    noise, spread
        The height's relative standard error, and the standard deviation of the peaks' positions.
    """
    current, strongest, others = np.zeros((3, 5, *shape), np.float32)
    last_height, next_bin = np.zeros((2, *shape), np.float32)

    def close_peaks(box: Box, ended: Booleans) -> None:
        """Move the current peak of the `ended` pixels to their strongest, or to their others."""
        where = (slice(None), *np.nonzero(ended))
        peak, best, rest = (each[:, *box][where] for each in (current, strongest, others))
        # A peak beyond the last bin wraps round to the first ones.
        peak[_MOMENT] -= bins * peak[_ENERGY] * (peak[_MOMENT] > (bins - 0.5) * peak[_ENERGY])
        best, weaker = np.where(peak[_ENERGY] > best[_ENERGY], (peak, best), (best, peak))
        weaker *= weaker[_HEIGHT] < _SIGNIFICANT * weaker[_ERROR]
        rest[:_HEIGHT] += weaker[:_HEIGHT] * weaker[_WEIGHT]
        np.copyto(rest[_HEIGHT:], weaker[_HEIGHT:], where=weaker[_HEIGHT] > rest[_HEIGHT])
        for each, new in (current, 0), (strongest, best), (others, rest):
            each[:, *box][where] = new

    for box, at, signed, error, weight in gates:
        height = np.maximum(signed, 1e-9)
        last, peak = last_height[box], current[:, *box]
        # A peak ends where gates were skipped, or where the height rises again after falling.
        close_peaks(box, (at > next_bin[box]) | ((height > last) & (last < peak[_HEIGHT])))
        peak[:_HEIGHT] += height**2, height**2 * at
        np.copyto(peak[_HEIGHT:], (height, error, weight), where=height > peak[_HEIGHT])
        last_height[box], next_bin[box] = height, at + step
    close_peaks((slice(None),) * 2, np.ones(shape, bool))

    best, rest = strongest.astype(float) + 1e-30, others.astype(float) + 1e-30
    position = best[_MOMENT] / best[_ENERGY]
    distance = rest[_MOMENT] / rest[_ENERGY] - position
    lower = best[_HEIGHT] - rest[_HEIGHT] > _SIGNIFICANT * np.hypot(best[_ERROR], rest[_ERROR])
    # This is taken for the probability that the other peaks are the true surface.
    chance = ~lower * rest[_ENERGY] / (rest[_ENERGY] + best[_ENERGY] * best[_WEIGHT].clip(1e-9))
    mixed = chance * ((abs(distance) <= _FAR * step) | (chance >= _LEAST_FAR_SHARE))
    energy = strongest[_ENERGY] + others[_ENERGY] * (mixed > 0)
    spread = abs(distance) * np.sqrt(chance * (1 - chance))
    return position + mixed * distance, energy, best[_ERROR] / best[_HEIGHT], spread
