"""Diagnosis a detector's noise from its data: on request, or where they clearly are not counts."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pybernstop.diagnosis.variance import Curve, fit_line, spatial_curve, temporal_curve
from pybernstop.diagnosis.verdict import Diagnosis, verdict
from pybernstop.inputs.noise import COUNTS, Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.inputs.preparation import Axes, prepare

_MOST_VALUES = 2**22  # of repeated frames, for a gain to well under 1%


def fit_noise(frames: ArrayLike, *, mask: ArrayLike | None = None, axes: Axes = None) -> Noise:
    """The `Noise` of a detector, from one frame or from repeated ones.

    It is the straight line through the variance at each brightness, so the scene should have both
    dim and bright parts. Repeated frames are compared pixel by pixel, allowing for bleaching and
    flicker. One frame is judged by its finest detail, so rough texture makes the gain too high.

    A line has two parameters, and only dark frames tell offset from read noise. The `offset` found
    is where the line reaches zero; if that is below zero, it is given as `read` noise instead.

    Parameters
    ----------
    frames
        One signal, or a stack of repeated measurements of it.
    mask, axes
        As for `reconstruct`.

    Examples
    --------
    >>> scene = np.linspace(1, 30, 64) * np.ones((20, 64, 1))
    >>> noise = fit_noise(100 + 4 * np.random.default_rng(0).poisson(scene))
    >>> round(noise.gain), round(noise.offset)
    (4, 100)
    """
    data = prepare(frames, axes, mask=mask)
    signals, stack = data.pixels(), data.stack
    if stack.count == 1:
        curve = spatial_curve(signals.part((0,) * len(stack.outer)))
    else:
        count = min(stack.count, 64)
        step = math.ceil((count * math.prod(stack.shape) / _MOST_VALUES) ** (1 / len(stack.shape)))
        places = np.unravel_index(range(count), stack.outer)
        sample = (*places, *[slice(None, None, step)] * len(stack.shape))
        curve = temporal_curve(signals.part(sample))
    if curve is None:
        raise ValueError("frames show no noise to fit: they are constant, identical or too small")
    return fit_line(curve)[0]


def examine(pixels: Pixels, dispersion: float | None = None, *, image: bool = True) -> Diagnosis:
    """Counts, unless one signal's values clearly show otherwise.

    A `dispersion` that is given is kept. Unless they form an `image`, neighbours need not agree.
    """
    pixels = _typical(pixels)
    values, lowest = pixels.counts, float(pixels.counts.min())
    if values.dtype == bool or lowest == values.max():
        return Diagnosis(Noise(offset=min(lowest, 0)), dispersion or math.inf)
    step, base = _lattice(pixels)
    countable = step > 0 and lowest >= 0
    found = Diagnosis(Noise(step, base) if countable and (step, base) != (1, 0) else COUNTS)
    if not countable:
        curve = _difference(pixels) or spatial_curve(pixels)
        found = Diagnosis(Noise(offset=min(lowest, 0)) if curve is None else fit_line(curve)[0])
    elif image and dispersion in (None, math.inf):
        difference = _difference(pixels)
        if curve := difference or spatial_curve(pixels):
            found = verdict(curve, found.noise, repeated=difference is not None)
    return found if dispersion is None else found._replace(dispersion=dispersion)


def _typical(pixels: Pixels) -> Pixels:
    """Without saturated pixels, or rare ones that are known to outweigh the rest of their block."""
    odd = pixels.saturated
    if any(pixels.exposure.strides + pixels.background.strides) and pixels.exposure.any():
        odd = odd | (pixels.exposure > 8 * pixels.exposure.mean(where=pixels.exposure > 0))
        odd |= pixels.background > 8 * abs(pixels.counts).mean(dtype=float) + 8
    return pixels.without(odd) if odd.any() else pixels


def _difference(pixels: Pixels) -> Curve | None:
    """The curve against the next frame of a stack or plane of a volume, if that is a repeat."""
    if pixels.counts.ndim == 3 and len(pixels.counts) > 1:
        pixels = pixels.part(np.s_[1:]).beside(pixels.part(np.s_[:-1]))
    if not any(pixels.repeat.strides):
        return None
    if (missing := np.isnan(pixels.repeat) | (pixels.exposure == 0)).any():
        pixels = pixels.without(missing)._replace(repeat=np.where(missing, 0, pixels.repeat))
    return spatial_curve(pixels, repeated=True)


def _lattice(pixels: Pixels) -> tuple[float, float]:
    """The step and the base of values that are base + step·n. The step is 0 if there are none."""
    ndim = pixels.counts.ndim
    every = (slice(None, None, max(round((pixels.counts.size / 2**16) ** (1 / ndim)), 1)),) * ndim
    sample = pixels.counts[every].ravel()
    lit = np.flatnonzero(sample != 0)
    values = sample[lit[:: lit.size // 1024 | 1]].astype(float)
    whole = values == np.rint(values)
    integral = whole.sum() >= 0.9 * whole.size  # the rest were interpolated over defects
    dark = sample.size - lit.size > np.count_nonzero(pixels.exposure[every] == 0)
    levels = np.unique(np.append(values[whole] if integral else values, [0] * int(dark)))
    # Values that do not scatter, or are few, can share a divisor by chance.
    changes = np.count_nonzero(sample[1:] != sample[:-1])
    if lit.size < 20 or changes < lit.size / 4 or levels.size == 1:
        return float(integral), 0.0
    gaps = np.diff(levels)
    steps = np.rint(gaps / gaps.min())
    if 2 * levels.size <= values.size and np.all(abs(gaps / gaps.min() / steps - 1) < 0.01):
        step = float(gaps.sum() / steps.sum())  # multiples of any factor, even rounded ones
    elif integral:
        step = float(np.gcd.reduce(gaps.astype(np.int64)))
    else:
        return 0.0, 0.0
    share = levels[0] / step % 1
    return step, step * share if 0.001 < share < 0.999 else 0.0
