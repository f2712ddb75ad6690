"""`fit_noise` and `find_defects`, which calibrate a detector from its frames."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Booleans, Floats
from pybernstop.diagnosis.defects import leave_out_defects, leave_out_sharp
from pybernstop.diagnosis.examining import plan_sample
from pybernstop.diagnosis.spectra import find_pixel_variance, measure_curve, sort_into_bins
from pybernstop.diagnosis.variance import fit_line
from pybernstop.estimation import Options, build_model
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.noise import COUNTS, Noise
from pybernstop.inputs.pixels import Pixels, as_pixels
from pybernstop.inputs.preparation import Axes, prepare
from pybernstop.model.smoothing import box_mean

_MOST_FRAMES, _MOST_VALUES = 64, 2**22  # enough for a gain to well under 1%
_PAIRS_PER_BIN = 200  # these give a bin's variance to about 10%


def fit_noise(frames: ArrayLike, *, mask: ArrayLike | None = None, axes: Axes = None) -> Noise:
    """The `Noise` of a detector, from one frame or from repeated ones.

    It is the straight line through the variance at each brightness, so the scene should have both
    dim and bright parts. Repeated frames are compared pixel by pixel, allowing for bleaching and
    flicker. In one frame the finest detail is taken for noise, so texture makes the gain too high.
    Unlike `diagnose`, it fits a line even to values that could be counts.

    A line has two parameters, and only dark frames tell offset from read noise. The `offset` found
    is where the line reaches zero; if that is below zero, it is given as `read` noise instead.

    Parameters
    ----------
    frames
        One signal, or a stack of repeated measurements of it. Flagged pixels and bad lines are
        left out.
    mask, axes
        As for `reconstruct`.

    Returns
    -------
    Noise
        With the correlation between neighbouring pixels, if any is clear.

    Examples
    --------
    >>> scene = np.linspace(1, 30, 64) * np.ones((20, 64, 1))
    >>> noise = fit_noise(100 + 4 * np.random.default_rng(0).poisson(scene))
    >>> round(noise.gain), round(noise.offset)
    (4, 100)
    """
    data = prepare(frames, axes, mask=mask)
    signals, stack = data.pixels(), data.stack
    noise = _fit_blocks(signals, stack)
    if stack.count > 1:
        count = min(stack.count, _MOST_FRAMES)
        step = math.ceil((count * math.prod(stack.shape) / _MOST_VALUES) ** (1 / len(stack.shape)))
        index = *np.unravel_index(range(count), stack.outer), *[np.s_[::step]] * len(stack.shape)
        sample = leave_out_defects(signals.part(index), None, image=len(stack.shape) > 1)
        mean, variance, error = _compare_repeats(sample.counts.astype(float), ~sample.ignored)
        correlation = (noise or COUNTS).correlation
        noise = fit_line(mean, variance, error, correlation)[0] if mean.size else None
    if noise is None:
        raise ValueError("frames show no noise to fit: they are constant, identical or too small")
    return noise


def find_defects(frames: ArrayLike, *, axes: Axes = None) -> Booleans:
    """A `mask` of hot, dead and flagged pixels, from dark frames or from data.

    A pixel or a small cluster is hot or dead if its sum over the frames lies 5.5 standard
    deviations beyond its surroundings, and more abruptly than a blurred spot would. Whatever
    `diagnose` leaves out of most frames is a defect too.

    In data, a star or a line that is narrower than a pixel looks the same as a defect. Use dark
    frames where there may be any.

    Parameters
    ----------
    frames
        One signal, or a stack of them from one detector.
    axes
        As for `reconstruct`.

    Returns
    -------
    ndarray of bool
        True for each defect, in the shape of one signal.

    Examples
    --------
    >>> dark = np.random.default_rng(0).poisson(0.1, (50, 32, 32))
    >>> dark[:, 3, 4] += 2
    >>> np.argwhere(find_defects(dark))
    array([[3, 4]])
    """
    data = prepare(frames, axes)
    signals, stack = data.pixels(), data.stack
    total, valid_frames = np.zeros((2, *stack.shape))
    brightest = np.full(stack.shape, -math.inf)
    for index in np.ndindex(stack.outer):
        frame = leave_out_defects(signals.part(index), COUNTS)
        np.add(total, frame.counts, out=total, where=~frame.ignored)
        np.maximum(brightest, frame.counts, out=brightest, where=~frame.ignored)
        valid_frames += ~frame.ignored
    flagged = valid_frames <= stack.count / 2
    if stack.count > 2:  # each pixel's brightest frame is dropped, as it may hold a cosmic ray
        total -= np.where(flagged, 0, brightest)
        valid_frames -= 1
    total *= valid_frames.max() / np.maximum(valid_frames, 1)
    pixels = as_pixels(total, mask=flagged)
    # Where nearly all values are equal, the only variance to be fitted is the defects' own.
    varies = np.mean(np.diff(total.ravel(), append=0) != 0) > 0.1
    fitted = _fit_blocks(pixels, Stack(stack.shape, range(total.ndim))) if varies else None
    noise = fitted or COUNTS
    if not (pixels := leave_out_defects(pixels, noise)).ignored.all():
        model = build_model(pixels, Options(method="tv", noise=noise))
        pixels = leave_out_sharp(pixels, model.likelihood, None)
    return data.label_signal(np.array(pixels.ignored))


def _fit_blocks(signals: Pixels, stack: Stack) -> Noise | None:
    """The noise from the finest detail in a sample of small blocks; None if none of them vary."""
    cuts = plan_sample(stack, tuple(map(slice, stack.outer)), Options())
    runs = [leave_out_defects(signals.select(cut), None) for cut in cuts]
    if (curve := measure_curve(runs, stack.count > 1)) is None:
        return None
    variance, correlation = find_pixel_variance(curve)
    return fit_line(curve.mean, variance, curve.error, correlation)[0]


def _compare_repeats(values: Floats, seen: Booleans) -> Floats:
    """The mean, the variance and its relative error in each bin, from successive frames."""
    usable = seen[1:] & seen[:-1]
    changes = np.diff(values, axis=0)[usable]
    means = (values[1:] + values[:-1]) / 2
    if not changes.any():
        return np.zeros((3, 0))
    # Pairs that were sorted by their own means would be sorted by their noise too, which biases the
    # slope. So they are sorted by a prediction from the other frames and from their neighbours.
    total = values.sum(axis=0)
    around = (box_mean(total, side) * side**total.ndim - total for side in (3, 7))
    table = np.stack([x[usable] for x in np.broadcast_arrays(total - 2 * means, *around, means)])
    sample = table[:, :: changes.size // 2**16 | 1]
    sample = np.minimum(sample, np.quantile(sample, 0.99, axis=1, keepdims=True))  # no hot pixels
    moments = np.cov(sample, bias=True)
    predicted = np.linalg.lstsq(moments[:-1, :-1], moments[:-1, -1])[0] @ table[:-1]
    bins = sort_into_bins(predicted, changes.size // _PAIRS_PER_BIN)
    # A change far beyond nearly all the others of its bin is a cosmic ray.
    limits = [np.quantile(changes[bins == i] ** 2, 0.995) for i in range(bins.max() + 1)]
    kept = changes**2 <= 30 * np.take(limits, bins)
    changes, bins = changes[kept], bins[kept]
    # The mean change of a bin between two frames is flicker, if it has enough pixels to show that.
    groups = np.nonzero(usable)[0][kept] * len(limits) + bins
    sizes = np.bincount(groups)[groups]
    changes -= np.bincount(groups, changes)[groups] / sizes * (sizes > 50)
    pairs = np.bincount(bins)
    mean = np.bincount(bins, table[-1, kept]) / pairs
    variance = np.bincount(bins, changes**2 / 2) / pairs
    error = np.sqrt(3 * pairs) / pairs  # 3 and not 2, because successive pairs share a frame
    return np.array([mean, variance, error])[:, variance > 1e-20 * mean**2]
