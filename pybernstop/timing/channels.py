"""Which images of a stack share an instrument, and the sums that it is fitted to.

The pixels of an image are sorted into four classes of brightness, and three of arrival time. Its
summary is an array of shape (4, 3, bins + 1), which holds each class's summed histogram and, last,
its summed exposure.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop.inputs.axes import UNKNOWN, Stack
from pybernstop.timing.gates import Gates, choose_gates, fit_background
from pybernstop.timing.instrument import LEAST_SIGNIFICANCE, Instrument, find_rise, fit_instrument

Index: TypeAlias = tuple[int, ...]

_PHASE_EDGES = -0.15, 0.15  # between the classes of arrival time, in radians from the mean
_NEIGHBOURHOOD = 9  # the side of the square of pixels that gives the class of arrival time
_ENOUGH_SIGNIFICANCE = 30  # the signal-to-noise ratio of a decay that suffices for the fit


def summarise_image(
    counts: NDArray[Any], exposure: Floats, rate: Floats, phasors: NDArray[Any]
) -> Floats:
    """The summary of an image, given each pixel's count `rate` and its photons' summed phasors."""
    from scipy.ndimage import uniform_filter

    # A pixel's own photons are left out of its class of time, or they would distort its decay.
    around = uniform_filter(phasors, _NEIGHBOURHOOD, mode="constant") - phasors / _NEIGHBOURHOOD**2
    timing = np.digitize(np.angle(around * phasors.sum().conj()), _PHASE_EDGES)
    top = np.percentile(rate, 98)  # the two brightest classes are for specks, such as dust
    brightness = np.digitize(rate, np.sort([rate.mean(), top, 8 * top]), right=True)
    rows = zip(3 * brightness + timing, counts, exposure[..., None], strict=True)
    sums = sum((np.arange(12)[:, None] == k) @ np.hstack(row, dtype="f4") for k, *row in rows)
    return np.reshape(sums, (4, 3, -1)).astype(float)


def fit_channel(summary: Floats, guess: Instrument) -> Gates | None:
    """The model of a channel, from the sum of its images' summaries. None if it shows no decay."""
    if not (instrument := fit_instrument(_sum_damping_brightest(summary, guess), guess)):
        return None
    gates = choose_gates(instrument)
    # Two classes of brightness, below and above the mean, are enough to fit the background.
    classes = np.r_[summary[0], summary[1:].sum(0)]
    counts = classes[:, :-1] @ gates.members.T
    return fit_background(gates, counts[counts.any(1)], classes[counts.any(1), -1])


def group_images(
    summaries: dict[Index, Floats], guess: Instrument, stack: Stack, region_axes: Container[int]
) -> list[list[Index]]:
    """The images of each channel. An image that shows no decay is a group of its own.

    An unnamed axis is taken for channels if time zero clearly changes along it. That is never so
    for the `region_axes`: the axes of the whole array along which one labelled region extends.
    """
    no_decay = {
        index: find_rise(_sum_damping_brightest(summary, guess), guess)[1] < LEAST_SIGNIFICANCE
        for index, summary in summaries.items()
    }

    def group_along(axes: Sequence[int]) -> list[list[Index]]:
        groups: dict[Index, list[Index]] = {}
        for index in (index for index in summaries if not no_decay[index]):
            groups.setdefault(tuple(index[axis] for axis in axes), []).append(index)
        return list(groups.values())

    def has_changing_zero(axis: int) -> bool:
        if len(groups := group_along([axis])) < 2 or stack.order[axis] in region_axes:
            return False
        totals = (np.sum([summaries[index] for index in images], 0) for images in groups)
        fits = [fit_instrument(_sum_damping_brightest(total, guess), guess) for total in totals]
        best, *others = sorted([x for x in fits if x] or [guess], key=lambda x: x.zero_error)
        bins = len(guess.response)
        # A clear change is six standard errors, plus a quarter of the response's σ.
        return any(
            abs(math.remainder(x.zero - best.zero, bins)) > 6 * x.zero_error + best.sigma / 4
            for x in others
        )

    axes = [
        axis
        for axis, letter in enumerate(stack.outer_letters)
        if letter == "C" or (letter == UNKNOWN and has_changing_zero(axis))
    ]
    return group_along(axes) + [[index] for index in summaries if no_decay[index]]


def _sum_damping_brightest(summary: Floats, guess: Instrument) -> Floats:
    """The summed histogram, with the brightest 2% of the pixels scaled down to the next ones.

    Otherwise a few bright specks would dominate the fit. If the decay is then unclear, those pixels
    are the sample, and are scaled down less.
    """
    histograms, exposure = summary[..., :-1].sum(1), summary[..., -1].sum(1)
    rates = (histograms.sum(1) + 1e-9) / (exposure + 1e-6)
    for limit in rates[:2].max() * np.array([1, 8, np.inf]):
        summed = np.minimum(limit / rates, 1) @ histograms
        if find_rise(summed, guess)[1] > _ENOUGH_SIGNIFICANCE:
            break
    return np.asarray(summed)
