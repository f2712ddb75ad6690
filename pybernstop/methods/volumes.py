"""The default estimator for a movie or a volume. The learned prior itself knows only planes.

1. The frames are moved by whole pixels, so that the scene is at rest.
2. A pilot estimate is made from the frames and from the two sets of sections that cut across them.
3. The counts are filtered along time, keeping the time courses that the pilot shows.
4. The prior denoises each filtered frame, at the exposure that the filter has gathered for it.
5. Wherever the counts show a change clearly, its height is fitted to them again.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop._threads import thread_map
from pybernstop.denoiser.network import LEAST_FANO_FACTOR
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.estimator import Fit
from pybernstop.methods.motion import denoise_sum, find_corners, track_motion
from pybernstop.methods.time_filter import filter_time
from pybernstop.model.likelihoods import Likelihood, NegativeBinomial
from pybernstop.model.registration import move, subpixel_gain

_MOST_FRAMES, _MOST_VOXELS = 160, 2**25  # in a window; these bound the memory that is used
_FEWEST_FRAMES = 16  # a window of no more than this is never halved
_MARGIN = 4  # further frames at each end of a window
_SLAB = 2**19  # voxels whose sections are denoised as one image
_EVIDENCE = 10.0  # the χ² by which one frame must reject the sections
_DISTRUST = 200  # such a bias counts this many times, so that the sections then have little weight
_CLEAR = 5.5  # standard errors of a change whose height is fitted again
_WIDTH, _WIDE = 9, 35  # pixels; the boxes in which local and wide changes are sought


def denoise_stack(data: Likelihood, workers: int, register: bool = False) -> Fit:
    """The mean and variance of a signal of shape (frames, rows, columns), and the scene's shifts.

    Motion is followed only if `register` is set. A long stack is taken in windows of time.
    """
    count, *shape = data.counts.shape
    mean, variance = np.empty(data.counts.shape), np.empty(data.counts.shape)
    steps, spans = np.zeros((count, 2)), [(0, count)]
    while spans:
        first, last = spans.pop()
        start = max(first - _MARGIN, 0)
        window, own = data[start : last + _MARGIN], slice(first - start, last - start)
        path: Floats = np.zeros((len(window.counts), 2))
        fits = last - first <= np.clip(
            _MOST_VOXELS // np.prod(shape), 2 * _FEWEST_FRAMES, _MOST_FRAMES
        )
        if fits and register and count > 1 and min(shape) >= 16:
            path = track_motion(window, workers)
        compact = np.prod(shape + np.ptp(path, axis=0)) <= 2 * np.prod(shape)
        if last - first > _FEWEST_FRAMES and not (fits and compact):
            spans += [(first, (first + last) // 2), ((first + last) // 2, last)]
        else:
            mean[first:last], variance[first:last] = (
                x[own] for x in _denoise_window(window, path, workers)
            )
            steps[first:last] = np.diff(path, axis=0, prepend=path[:1])[own]
    return Fit(mean, variance=variance, shifts=steps.cumsum(axis=0))


def _denoise_window(data: Likelihood, path: Floats, workers: int) -> tuple[Floats, Floats]:
    """The mean and variance, for a scene that moves along this `path`."""
    alone, doubt = posterior(data, workers, axis=0)
    if len(path) == 1 or not data.counts.any():
        return alone, doubt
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
    fano = np.maximum(1 + data.curvature * (alone + data.offset), LEAST_FANO_FACTOR)
    counts, exposure, baseline = (
        align(x / fano) for x in (data.counts, unit * data.sensitivity, data.baseline)
    )
    alone, doubt = align(alone / unit, "edge") / gain, align(doubt / unit**2, "edge") / gain**2
    mean, variance = _denoise_at_rest(
        NegativeBinomial(counts, exposure * gain, baseline), alone, doubt, workers
    )
    mean, variance = (
        np.array([move(*pair, shape) for pair in zip(values, -corners, strict=True)], float)
        for values in (mean * gain, variance * gain**2)
    )
    return np.minimum(unit * mean, data.upper), unit**2 * variance


def _denoise_at_rest(
    data: Likelihood, alone: Floats, doubt: Floats, workers: int
) -> tuple[Floats, Floats]:
    """The mean and variance for Poisson counts, given those of each frame alone."""
    pilot, spread = _make_pilot(data, alone, doubt, workers)
    offset = np.sum(np.broadcast_to(data.baseline, pilot.shape), axis=0) / (
        data.exposure.sum(axis=0) + 1e-12
    )
    offset = np.broadcast_to(offset, pilot.shape)
    rate, gathered = filter_time(
        data.counts - data.mean(pilot), data.exposure, pilot, spread, offset, workers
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
    return mean + change, variance + change**2


def _make_pilot(
    data: Likelihood, alone: Floats, doubt: Floats, workers: int
) -> tuple[Floats, Floats]:
    """The three estimates from planes, weighted by their inverse errors, and a variance.

    The variance tends to 0 where frames are unrelated, so that the filter then keeps them apart.
    """
    own, total = _box(doubt, 3) + 1e-12, (data.exposure > 0).astype(np.float32)
    mean, related = alone * total, np.zeros_like(alone)
    for axis in 1, 2:
        estimate, variance = _denoise_sections(data, axis, workers)
        estimate = _match_brightness(data, estimate)
        lasting, sudden = _find_biases(data, estimate, alone, doubt)
        variance = _box(variance, 3) + 1e-3 * own + _DISTRUST * lasting
        weight = own / (variance + _DISTRUST * sudden)
        mean += weight * estimate
        total += weight
        related += own / variance
    return mean / total, 3 * own * related / (1 + related) ** 2


def _find_biases(
    data: Likelihood, estimate: Floats, alone: Floats, doubt: Floats
) -> tuple[Floats, Floats]:
    """Two maps of how far the squared error of an `estimate` exceeds that of the single frames.

    Sections assume that each frame resembles the next. That fails in all frames if they are
    unrelated (the first map), and in a few of them at a sudden change (the second). The errors are
    Stein's estimates: single frames gain twice their variance merely by following the noise.
    """
    expected, allowance = data.mean((alone + estimate) / 2), doubt * data.exposure
    excess = 2 * (alone - estimate) * (data.counts - expected) - 2 * allowance
    # Unrelated frames must lose nothing, so there the sections have to win by a margin.
    sums = np.sum(excess + 1.2 * allowance, axis=0), data.exposure.sum(axis=0)
    lasting = _box(sums[0], 2 * _WIDE) / (_box(sums[1], 2 * _WIDE) + 1e-12)
    excess -= _EVIDENCE / _WIDTH**2 * expected / (data.exposure + 1e-12)
    return lasting, np.max(_box(excess, _WIDTH) / (_box(data.exposure, _WIDTH) + 1e-12), axis=0)


def _match_brightness(data: Likelihood, estimate: Floats) -> Floats:
    """`estimate`, scaled to the counts of each frame over a wide box, where they clearly differ.

    Sections smooth away a flicker that is too faint to be seen in any one of them.
    """
    expected = _box(data.mean(estimate), _WIDE) + 1e-12
    missed = _box(data.counts, _WIDE) - expected
    odds = np.minimum(_WIDE**2 * missed**2 / expected / 3**2, 100) ** 2
    excess = missed / (_box(data.exposure * estimate, _WIDE) + 1e-12)
    return np.asarray(estimate * np.maximum(1 + excess * odds / (1 + odds), 0))


def _denoise_sections(data: Likelihood, axis: int, workers: int) -> Floats:
    """The prior's mean and variance in the planes that hold time, in turn along `axis`.

    The planes are short, so they are laid end to end as one image, every second one reversed.
    """
    result = np.empty((2, *data.counts.shape), np.float32)
    frames, count = len(data.counts), data.counts.shape[axis]
    planes, times = np.indices((count, frames))
    times[1::2] = times[1::2, ::-1]

    def denoise_slab(slab: Integers) -> None:
        time, plane, whole = times[slab].ravel(), planes[slab].ravel(), slice(None)
        index = (time, plane, whole) if axis == 1 else (time, whole, plane)
        image = data[index].only(np.ones(1))  # in double precision
        result[0][index], result[1][index] = posterior(image, max(workers // len(slabs), 1))

    slabs = np.array_split(np.arange(count), min(1 + data.counts.size // _SLAB, count))
    thread_map(denoise_slab, slabs, workers)
    return result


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
    missed, noise = (
        add_up(weight * (data.counts - expected)),
        np.maximum(add_up(weight**2 * expected), 1e-20),
    )
    shown = np.maximum(*((missed + add_up(weight * data.exposure * x)) ** 2 for x in jumps))
    odds = np.minimum(shown / (_CLEAR**2 * noise), 100) ** 6
    doubt = np.minimum(missed**2 / noise, 100) ** 2  # a residual within its noise is left
    height = missed / np.maximum(add_up(weight * data.exposure * shape), 1e-20)
    return np.asarray(np.maximum(shape * height * odds / (1 + odds) * doubt / (1 + doubt), -mean))


def _box(values: Floats, width: int) -> Floats:
    """The mean over a square in each frame, or zero where that is negative."""
    from scipy.ndimage import uniform_filter

    return np.maximum(uniform_filter(values, width, axes=(-2, -1)), 0)
