"""The rigid motion of a scene through the frames of a movie, found from their counts."""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop._threads import thread_map
from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import TINY, Likelihood, NegativeBinomial
from pybernstop.model.registration import find_shift, is_clear, move

_GROUP = 16  # frames that are registered together, against the sum of as many before them
_REACH = 32  # pixels; the search extends so far from the predicted shift, or a quarter of a frame
_FLASH = 1.5  # times the peak rate of a typical frame; a brighter pixel is left out of the match
_EXPLAINED = 0.4  # the least fraction of the change between frames that motion must account for
_BLUR = 1.5  # pixels; the σ of a Gaussian that smooths frames before they are compared
_UNKNOWN = 1e6  # the variance of a shift that has not been measured yet


def track_motion(data: Likelihood, workers: int) -> Floats:
    """How far the scene has moved since the first frame, (frames, 2); zero unless that is clear.

    Each frame is registered against the frames before it. Then the even frames are registered
    against the odd ones and the reverse, twice if the errors exceed a tenth of a pixel. No
    reference holds the counts that are matched to it, or their noise would keep a frame in place.
    """
    data, (count, *shape) = _mask_flashes(data), data.counts.shape
    frames, reach = np.arange(count), min(min(shape) // 4, _REACH)
    starts = [start for start in (1, 2, 4, 8, *range(_GROUP, count, _GROUP)) if start < count]
    measured = np.zeros((count, 2))
    path = np.zeros((count, 2))  # the measured shifts, smoothed
    variance = np.full((count, 2), _UNKNOWN)
    variance[0] = 0.01  # the first frame defines the origin

    def register(group: Integers, against: Integers) -> None:
        corners = find_corners(path[against])
        reference = denoise_sum(data, against, corners, workers)
        origin = np.mean(path[against] + corners, axis=0)
        shifts = thread_map(
            lambda t: find_shift(data[t], reference, path[t] - origin, reach), [*group], workers
        )
        measured[group], variance[group] = np.swapaxes(shifts, 0, 1)
        measured[group] += origin
        path[:] = np.transpose([*map(_smooth_path, measured.T, variance.T)])

    for start in starts:
        register(frames[start : start + min(start, _GROUP)], against=frames[:start][-_GROUP:])
    for _ in range(2):
        register(frames[::2], against=frames[1::2])
        register(frames[1::2], against=frames[::2])
        if np.median(variance) < 0.1**2:
            break
    # The path must be significant in a typical frame, and not only in the sum over all of them.
    excursions = (path - np.average(path, 0, 1 / variance)) / np.sqrt(count)
    lags = {1, max(count // 4, 1)}
    if is_clear(excursions, variance) and any(_explains_change(data, path, lag) for lag in lags):
        return np.asarray(path - path[0])
    return np.zeros((count, 2))


def find_corners(path: Floats) -> Integers:
    """Where each frame starts in the smallest array that holds them all with the scene at rest."""
    # The circular mean of the fractions of a pixel is removed, so that rounding changes the least.
    fraction = np.angle(np.exp(2j * np.pi * path).sum(axis=0)) / (2 * np.pi)
    whole = np.rint(path - fraction).astype(int)
    return np.asarray(whole.max(axis=0) - whole)


def denoise_sum(data: Likelihood, frames: Integers, corners: Integers, workers: int) -> Floats:
    """The denoised image of the sum of these `frames`, each laid at its corner."""
    size = corners.max(axis=0) + data.counts.shape[1:]
    counts, exposure, baseline = (
        np.sum([move(values[t], at, [*size]) for t, at in zip(frames, corners, strict=True)], 0)
        for values in np.broadcast_arrays(data.counts, data.sensitivity, data.baseline)
    )
    total = NegativeBinomial(counts, exposure, baseline, data.dispersion * len(frames))
    return posterior(total, workers).mean


def _smooth_path(measured: Floats, variance: Floats) -> Floats:
    """The posterior mean of one coordinate, under the likeliest of a family of Gaussian priors.

    In each prior, one of these is white noise: the position (jitter), the velocity (a random walk)
    or the acceleration (a drift). Its variance is chosen by the marginal likelihood.
    """
    centre = np.average(measured, weights=1 / variance)
    weights = variance**-0.5
    jitter, walk = np.eye(len(measured)), np.tri(len(measured))
    drift = walk.cumsum(axis=0) * (1 + 30 * jitter[0])  # it may start at a steady speed
    fits = []
    for responses in jitter, walk, drift:
        centred = weights[:, None] * (responses - np.average(responses, 0, 1 / variance))
        powers, modes = np.linalg.eigh(centred @ centred.T)
        amplitudes = (weights * (measured - centre)) @ modes
        variances = 1 + np.geomspace(1e-8, 1e3, 50)[:, None] * np.maximum(powers, 0)
        costs = np.sum(amplitudes**2 / variances + np.log(variances), axis=1)
        shrunk = amplitudes - amplitudes / variances[costs.argmin()]
        fits.append((costs.min(), modes @ shrunk / weights))
    return np.asarray(centre + min(fits, key=lambda fit: fit[0])[1])


def _mask_flashes(data: Likelihood) -> Likelihood:
    """The data without the pixels that are far brighter than the peak of a typical frame.

    A cosmic ray or a flash would dominate every match, and does not move with the scene.
    """
    exposure = data.sensitivity.mean(axis=(1, 2), keepdims=True) + 1e-12
    peaks = (data.counts.max(axis=(1, 2), keepdims=True) + 1) / exposure
    return data.only(data.counts <= _FLASH * np.median(peaks) * exposure)


def _explains_change(data: Likelihood, path: Floats, lag: int) -> bool:
    """Whether following the `path` removes much of the change between frames that are `lag` apart.

    The planes of a volume, or objects that move separately, also match best at some shift.
    """
    from scipy import ndimage

    area = 4 * np.pi * _BLUR**2  # the number of pixels that the blur averages

    def blur(frame: Likelihood) -> Floats:
        """The smoothed rate, its variance and the exposure, in units of the frame's mean rate."""
        sums = frame.counts - frame.baseline, frame.sensitivity
        net_counts, exposure = (ndimage.gaussian_filter(values, _BLUR) + TINY for values in sums)
        rate = net_counts / exposure * (exposure > TINY)
        mean_rate = frame.pooled() or 1
        variance = frame.unit_variance(rate) / np.maximum(area * exposure, 1e-9)
        return np.array([rate / mean_rate, variance / mean_rate**2, exposure * mean_rate])

    # The squared difference, less its noise, from the earlier frame, the moved one and a flat one.
    change = np.zeros(3)
    change_variance = 0.0  # of the first of those, from noise alone
    for t in range(0, len(path) - lag, 1 + len(path) // 32):
        before, (rate, variance, exposure) = blur(data[t]), blur(data[t + lag])
        shift = path[t + lag] - path[t]
        moved = move(before, (0, *np.rint(shift)))
        moved[0] = ndimage.shift(before[0], shift, mode="nearest")
        weight = np.min([before[2], moved[2], exposure], axis=0)
        change += [
            np.sum(weight * ((other - rate) ** 2 - other_variance - variance))
            for other, other_variance in (before[:2], moved[:2], (1, 0))
        ]
        change_variance += area * np.sum((weight * (before[1] + variance)) ** 2)
    from_earlier, from_moved, from_flat = change
    significant = from_earlier > 2 * np.sqrt(change_variance)
    explained = from_earlier - from_moved > _EXPLAINED * from_earlier
    return bool(significant and explained and from_moved < from_flat / 2)
