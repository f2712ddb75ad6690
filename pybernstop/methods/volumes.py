"""The default estimator for a movie or a volume. The learned prior itself knows only planes.

1. The frames are moved by whole pixels, so that the scene is at rest.
2. A pilot estimate is made from the frames and from the two sets of sections that cut across them.
3. The counts are filtered along time, keeping the time courses that the pilot shows.
4. The prior denoises each filtered frame, at the exposure that the filter has gathered for it.
5. Wherever the counts show a change clearly, its height is fitted to them again.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.network import LEAST_FANO_FACTOR
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.estimator import Fit
from pybernstop.methods.motion import denoise_sum, find_corners, track_motion
from pybernstop.methods.pilot import make_pilot
from pybernstop.methods.time_filter import filter_time
from pybernstop.model.likelihoods import Likelihood, NegativeBinomial
from pybernstop.model.registration import move, subpixel_gain
from pybernstop.model.smoothing import box_mean

_MOST_FRAMES, _MOST_VOXELS = 160, 2**25  # in a window; these bound the memory that is used
_FEWEST_FRAMES = 16  # a window of no more than this is never halved
_MARGIN = 4  # further frames at each end of a window
_CLEAR = 5.0  # standard errors of a change whose height is fitted again
_WIDTH = 9  # pixels; the box in which it is fitted


def denoise_stack(data: Likelihood, workers: int, register: bool = False) -> Fit:
    """The mean and variance of a signal of shape (frames, rows, columns), and the scene's shifts.

    Motion is followed only if `register` is set. A long stack is halved until its windows fit in
    memory, and until the aligned frames of each cover at most twice the area of one.
    """
    count, *shape = data.counts.shape
    mean, variance = np.empty(data.counts.shape), np.empty(data.counts.shape)
    steps, spans = np.zeros((count, 2)), [(0, count)]
    longest = np.clip(_MOST_VOXELS // np.prod(shape), 2 * _FEWEST_FRAMES, _MOST_FRAMES)
    while spans:
        first, last = spans.pop()
        start = max(first - _MARGIN, 0)
        window, own = data[start : last + _MARGIN], slice(first - start, last - start)
        path: Floats = np.zeros((len(window.counts), 2))
        if last - first <= longest and register and count > 1 and min(shape) >= 16:
            path = track_motion(window, workers)
        compact = np.prod(shape + np.ptp(path, axis=0)) <= 2 * np.prod(shape)
        if last - first > _FEWEST_FRAMES and not (last - first <= longest and compact):
            spans += [(first, (first + last) // 2), ((first + last) // 2, last)]
        else:
            mean[first:last], variance[first:last] = (
                x[own] for x in _denoise_window(window, path, workers)
            )
            steps[first:last] = np.diff(path, axis=0, prepend=path[:1])[own]
    return Fit(mean, variance=variance, shifts=steps.cumsum(axis=0))


def _denoise_window(data: Likelihood, path: Floats, workers: int) -> tuple[Floats, Floats]:
    """The mean and variance, for a scene that moves along this `path`."""
    alone, alone_variance = posterior(data, workers, axis=0)
    if len(path) == 1 or not data.counts.any():
        return alone, alone_variance
    # Rates are in units of the typical one from here on, so that single precision can hold them.
    corners, unit, shape = find_corners(path), data.typical, alone.shape[1:]
    size = [*(corners.max(axis=0) + shape)]

    def align(values: float | Floats, fill: str = "zero") -> Floats:
        frames = np.broadcast_to(np.asarray(values, np.float32), data.counts.shape)
        return np.array([move(*pair, size, fill) for pair in zip(frames, corners, strict=True)])

    gain = np.ones((1, 1, 1), np.float32)
    if path.any():
        image, fractions = denoise_sum(data, np.arange(len(path)), corners, workers), path + corners
        gain = np.array(
            [subpixel_gain(image, x) for x in fractions - fractions.mean(axis=0)], np.float32
        )
    # Divided by their variance over their mean, counts of any likelihood are like Poisson counts.
    # That ratio comes from a local mean, because weights that follow the noise would bias the rate.
    fano = np.maximum(1 + data.curvature * (box_mean(alone, 3) + data.offset), LEAST_FANO_FACTOR)
    counts, exposure, baseline = (
        align(x / fano) for x in (data.counts, unit * data.sensitivity, data.baseline)
    )
    alone, alone_variance = (
        align(alone / unit, "edge") / gain,
        align(alone_variance / unit**2, "edge") / gain**2,
    )
    mean, variance = _denoise_at_rest(
        NegativeBinomial(counts, exposure * gain, baseline), alone, alone_variance, workers
    )
    mean, variance = (
        np.array([move(*pair, shape) for pair in zip(values, -corners, strict=True)], float)
        for values in (mean * gain, variance * gain**2)
    )
    return np.minimum(unit * mean, data.upper), unit**2 * variance


def _denoise_at_rest(
    data: Likelihood, alone: Floats, alone_variance: Floats, workers: int
) -> tuple[Floats, Floats]:
    """The mean and variance for Poisson counts, given those of each frame alone."""
    pilot, pilot_variance, least = make_pilot(data, alone, alone_variance, workers)
    background = np.broadcast_to(data.baseline, pilot.shape).sum(axis=0)
    offset = np.broadcast_to(background / (data.exposure.sum(axis=0) + 1e-12), pilot.shape)
    rate, gathered = filter_time(
        data.counts - data.mean(pilot), data.exposure, pilot, pilot_variance, offset, workers
    )
    gathered = gathered.astype(float)
    filtered = NegativeBinomial(
        np.maximum(rate + offset, 0) * gathered, gathered, offset * gathered
    )
    mean, variance = posterior(filtered, workers, axis=0)
    share = data.exposure / (data.exposure + gathered)  # the pilot counts as one more frame
    variance += 0.1 * (pilot - mean) ** 2  # the time courses are uncertain too (empirical)
    mean += share * (pilot - mean)
    change = _refit_changes(data, mean)
    return mean + change, np.maximum(variance + change**2, least)


def _refit_changes(data: Likelihood, mean: Floats) -> Floats:
    """What to add to `mean` so that each clear change has the height that the counts give it.

    The estimate has the shape of such a change, but too little of it. In a box around each pixel,
    that shape is fitted to the residual counts by weighted least squares.
    """
    from scipy.ndimage import correlate1d, uniform_filter

    def add_up(values: Floats) -> Floats:
        return _WIDTH**2 * uniform_filter(values, (1, _WIDTH, _WIDTH), mode="constant")

    mean, earlier = mean.astype(np.float32), np.array([1, 1, 1, 1, 0, 0, 0, 0, 0]) / 4
    jumps = [mean - correlate1d(mean, side, 0, mode="mirror") for side in (earlier, earlier[::-1])]
    shape, expected = np.hypot(*jumps), data.mean(mean)
    weight = shape * data.exposure / (expected + 0.1 * data.exposure + 1e-12)
    missed = add_up(weight * (data.counts - expected))
    noise = np.maximum(add_up(weight**2 * expected), 1e-20)
    # The test is of the whole jump that the counts show, from the four frames before or after.
    shown = np.maximum(*((missed + add_up(weight * data.exposure * x)) ** 2 for x in jumps))
    odds = np.minimum(shown / (_CLEAR**2 * noise), 100) ** 6
    misfit = np.minimum(missed**2 / noise, 100) ** 2  # a residual within its noise is left alone
    height = missed / np.maximum(add_up(weight * data.exposure * shape), 1e-20)
    return np.asarray(np.maximum(shape * height * odds / (1 + odds) * misfit / (1 + misfit), -mean))
