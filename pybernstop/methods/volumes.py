"""The default estimator for a movie or a volume. The learned prior itself knows only planes.

1. The frames are moved by whole pixels, so that the scene is at rest.
2. A pilot estimate is made from the frames and from the two sets of sections that cut across them.
3. The counts are filtered along time, keeping the time courses that the pilot shows.
4. The prior denoises each filtered frame, at the exposure of the frames that were mixed into it.
   Where the scene keeps its shape, it denoises the frame's ratio to the denoised sum of all frames.
5. Wherever the counts show a change clearly, its height is fitted to them again.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.estimator import Fit
from pybernstop.methods.motion import denoise_sum, find_corners, track_motion
from pybernstop.methods.pilot import make_pilot
from pybernstop.methods.time_filter import filter_time
from pybernstop.model.likelihoods import Likelihood, NegativeBinomial
from pybernstop.model.registration import move, subpixel_gain
from pybernstop.model.smoothing import box_mean, smooth_step

_MOST_FRAMES, _MOST_VOXELS = 160, 2**25  # in a window; these bound the memory that is used
_FEWEST_FRAMES = 16  # a window of no more than this is never halved
_MARGIN = 4  # further frames at each end of a window
# The pattern is still if its time average has over the second fraction of its squared slopes, and
# changes if that has under the first. Flashing cells give 0.8 or more, and volumes about 0.3.
_STILLNESS = 0.5, 0.7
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
    single, single_variance = posterior(data, workers, axis=0)
    if len(path) == 1 or not data.counts.any():
        return single, single_variance
    # Rates are in units of the typical one from here on, so that single precision can hold them.
    corners, unit, shape = find_corners(path), data.typical, single.shape[1:]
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
    fano = data.fano_factor(box_mean(single, 3))
    counts, exposure, baseline = (
        align(x / fano) for x in (data.counts, unit * data.sensitivity, data.baseline)
    )
    single, single_variance = (
        align(single / unit, "edge") / gain,
        align(single_variance / unit**2, "edge") / gain**2,
    )
    mean, variance = _denoise_at_rest(
        NegativeBinomial(counts, exposure * gain, baseline), single, single_variance, workers
    )
    mean, variance = (
        np.array([move(*pair, shape) for pair in zip(values, -corners, strict=True)], float)
        for values in (mean * gain, variance * gain**2)
    )
    return np.minimum(unit * mean, data.upper), unit**2 * variance


def _denoise_at_rest(
    data: Likelihood, single: Floats, single_variance: Floats, workers: int
) -> tuple[Floats, Floats]:
    """The mean and variance for Poisson counts, given those from each `single` frame."""
    pilot, pilot_variance, least_variance = make_pilot(data, single, single_variance, workers)
    columns = np.broadcast_arrays(data.counts, data.exposure, data.baseline)
    total = NegativeBinomial(*(values.sum(axis=0, dtype=float) for values in columns))
    background = np.broadcast_to(np.float32(total.offset), pilot.shape)
    rate, exposure = filter_time(
        data.counts - data.mean(pilot), data.exposure, pilot, pilot_variance, background, workers
    )
    exposure = exposure.astype(float)
    # With the still pattern as a factor in the exposure, the prior estimates each frame's ratio to
    # it. That is smooth, and the fine detail comes from the counts of all the frames.
    pattern, pattern_variance = _find_still_pattern(total, pilot, workers)
    counts = np.maximum(rate + background, 0) * exposure
    filtered = NegativeBinomial(counts, exposure * pattern, background * exposure)
    ratio, ratio_variance = posterior(filtered, workers, axis=0)
    mean, variance = ratio * pattern, ratio_variance * pattern**2 + ratio**2 * pattern_variance
    variance += 0.1 * (pilot - mean) ** 2  # the time courses are uncertain too (empirical)
    mean += (pilot - mean) * data.exposure / (data.exposure + exposure)  # as one more frame
    change = _refit_changes(data, mean)
    return mean + change, np.maximum(variance + change**2, least_variance)


def _find_still_pattern(total: Likelihood, pilot: Floats, workers: int) -> tuple[Floats, Floats]:
    """The denoised `total` of the frames, and its variance. It fades to 1 where shapes change."""
    from scipy.ndimage import sobel

    def slope_power(frame: Floats) -> Floats:
        roots = np.sqrt(np.maximum(frame, 0))  # their noise is the same at any brightness
        return np.asarray(sobel(roots, 0) ** 2 + sobel(roots, 1) ** 2, float)

    powers = slope_power(pilot.mean(axis=0)), np.mean([*map(slope_power, pilot)], axis=0)
    stillness = box_mean(powers[0], 25) / (box_mean(powers[1], 25) + 1e-12)
    exponent = np.interp(stillness, _STILLNESS, [0, 1])
    mean, variance = posterior(total, workers)
    return (mean + 0.01) ** exponent, exponent**2 * variance


def _refit_changes(data: Likelihood, mean: Floats) -> Floats:
    """What to add to `mean` so that each clear change has the height that the counts give it.

    The estimate has the profile of such a change, but too little of it. In a box around each pixel,
    that profile is fitted to the residual counts by weighted least squares.
    """
    from scipy.ndimage import correlate1d, uniform_filter

    def box_sum(values: Floats) -> Floats:
        return _WIDTH**2 * uniform_filter(values, (1, _WIDTH, _WIDTH), mode="constant")

    # The jumps are from the mean of the four frames before, and of the four after.
    mean, earlier = mean.astype(np.float32), np.array([1, 1, 1, 1, 0, 0, 0, 0, 0]) / 4
    jumps = [mean - correlate1d(mean, side, 0, mode="mirror") for side in (earlier, earlier[::-1])]
    profile, expected = np.hypot(*jumps), data.mean(mean)
    weight = profile * data.exposure / (expected + 0.1 * data.exposure + 1e-12)
    residual = box_sum(weight * (data.counts - expected))
    variance = np.maximum(box_sum(weight**2 * expected), 1e-20)
    height = residual / np.maximum(box_sum(weight * data.exposure * profile), 1e-20)
    # Two smooth steps from 0 to 1: the whole jump in the counts must be clear, and the residual
    # must exceed its noise.
    whole = np.maximum(*((residual + box_sum(weight * data.exposure * x)) ** 2 for x in jumps))
    steps = smooth_step(whole / (_CLEAR**2 * variance), 6) * smooth_step(residual**2 / variance, 2)
    return np.asarray(np.maximum(profile * height * steps, -mean))
