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
_FLASH = 4  # times the largest count of a typical frame
_EXPLAINED = 0.4  # the least fraction of the change between frames that motion must account for
_BLUR = 1.5  # pixels; the σ of a Gaussian that smooths frames before they are compared
_UNKNOWN = 1e6  # the variance of a shift that has not been measured yet


def track_motion(data: Likelihood, workers: int) -> Floats:
    """How far the scene has moved since the first frame, (frames, 2); zero unless that is clear.

    Each frame is registered against the frames before it. Then the even frames are registered
    against the odd ones and the reverse, twice if the errors exceed a tenth of a pixel. No
    reference holds the counts that are matched to it, or their noise would keep a frame in place.
    """
    count, *shape = data.counts.shape
    # A cosmic ray or a flash would dominate every match, and does not move with the scene.
    flash = data.counts > _FLASH * (np.median(data.counts.max(axis=(1, 2))) + 1)
    data = data.only(~flash) if flash.any() else data
    frames = np.arange(count)
    reach = min(min(shape) // 4, _REACH)
    starts = [start for start in (1, 2, 4, 8, *range(_GROUP, count, _GROUP)) if start < count]
    # Each stage has the frames that make the reference, and those that are registered against it.
    stages = [(frames[:t][-_GROUP:], frames[t : t + min(t, _GROUP)]) for t in starts]
    stages += 2 * [(frames[1::2], frames[::2]), (frames[::2], frames[1::2])]
    measured = np.zeros((count, 2))
    path = np.zeros((count, 2))  # the measured shifts, smoothed
    variance = np.full((count, 2), _UNKNOWN)
    variance[0] = 0.01  # the first frame defines the origin

    def register(known: Integers, sought: Integers) -> None:
        corners = find_corners(path[known])
        reference = denoise_sum(data, known, corners, workers)
        origin = np.mean(path[known] + corners, axis=0)
        near = path - origin
        shifts = thread_map(
            lambda t: find_shift(data[t], reference, near[t], reach), [*sought], workers
        )
        measured[sought], variance[sought] = np.swapaxes(shifts, 0, 1)
        measured[sought] += origin

    for index, (known, sought) in enumerate(stages):
        if index == len(starts) + 2 and np.median(variance) < 0.1**2:
            break
        register(known, sought)
        path[:] = np.transpose([*map(_smooth_path, measured.T, variance.T)])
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


def _explains_change(data: Likelihood, path: Floats, lag: int) -> bool:
    """Whether following the `path` removes much of the change between frames that are `lag` apart.

    The planes of a volume, or objects that move separately, also match best at some shift.
    """
    from scipy import ndimage

    def blur(frame: Likelihood) -> Floats:
        """The smoothed rate, its variance and the exposure, in units of the frame's mean rate."""
        sums = frame.counts - frame.baseline, frame.sensitivity
        net_counts, exposure = (ndimage.gaussian_filter(values, _BLUR) + TINY for values in sums)
        rate = net_counts / exposure * (exposure > TINY)
        mean_rate = frame.pooled() or 1
        variance = frame.unit_variance(rate) / np.maximum(4 * np.pi * _BLUR**2 * exposure, 1e-9)
        return np.array([rate / mean_rate, variance / mean_rate**2, exposure * mean_rate])

    # The squared difference, less its noise, from the earlier frame, the moved one and a flat one.
    change = np.zeros(3)
    change_variance = 0.0  # of the first of those, from noise alone
    for t in range(0, len(path) - lag, 1 + len(path) // 32):
        before, after = blur(data[t]), blur(data[t + lag])
        shift = path[t + lag] - path[t]
        moved = move(before, (0, *np.rint(shift)))
        moved[0] = ndimage.shift(before[0], shift, mode="nearest")
        # Compare only pixels that stay in the frame, each frame over its own mean there. Otherwise
        # moving a bright spot out of the frame would explain its flash.
        weight = np.min([before[2], moved[2], move(after[2], -np.rint(shift)), after[2]], axis=0)
        for x in before, moved, after:
            scale = np.sum(weight * x[0]) / max(weight.sum(), TINY) or 1
            x[0], x[1] = x[0] / scale, x[1] / scale**2
        change += [
            np.sum(weight * ((x[0] - after[0]) ** 2 - x[1] - after[1]))
            for x in (before, moved, (1, 0))
        ]
        change_variance += 4 * np.pi * _BLUR**2 * np.sum((weight * (before[1] + after[1])) ** 2)
    from_earlier, from_moved, from_flat = change
    significant = from_earlier > 2 * np.sqrt(change_variance)
    explained = from_earlier - from_moved > _EXPLAINED * from_earlier
    return bool(significant and explained and from_moved < from_flat / 2)
