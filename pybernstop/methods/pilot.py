"""A first estimate of a stack at rest, from the prior's estimates in its three sets of planes.

The planes that hold time are called sections. They pool the frames, but blur sudden changes, so
the estimate of each frame alone takes their place wherever the counts reject them.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop._threads import thread_map
from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.smoothing import smooth_step

_SLAB = 2**19  # voxels whose sections are denoised as one image
_WIDTH, _WIDE = 9, 35  # pixels; the boxes in which local and wide changes are sought
_EVIDENCE = 10.0  # the χ² by which one frame must reject the sections
_GLARE = 30  # a rate above this many times the 90th percentile is glare
_BIAS_FACTOR = 200  # a bias counts this many times, so that rejected sections have little weight


def make_pilot(
    data: Likelihood, single: Floats, single_variance: Floats, workers: int
) -> tuple[Floats, Floats, Floats]:
    """The mean of the `single` frames and both sets of sections, weighted by their inverse errors.

    Returns
    -------
    mean
        The pilot.
    variance
        Its noise. This tends to 0 where frames are unrelated, so that the filter keeps them apart.
    least_variance
        A lower bound for the error of the final result. Where sections are no better than single
        frames, it is about the variance of those.
    """
    # Weights are relative to that of the single frames. `pooling` is the sections' total weight
    # if sudden changes are ignored.
    frame_variance, total = _box(single_variance, 3) + 1e-12, (data.exposure > 0).astype(np.float32)
    mean, pooling = single * total, np.zeros_like(single)
    for axis in 1, 2:
        estimate, variance = _denoise_sections(data, axis, workers)
        estimate = _match_brightness(data, estimate)
        lasting, sudden = _find_biases(data, estimate, single, single_variance)
        variance = _box(variance, 3) + 1e-3 * frame_variance + _BIAS_FACTOR * lasting
        weight = frame_variance / (variance + _BIAS_FACTOR * sudden)
        mean += weight * estimate
        total += weight
        pooling += frame_variance / variance
    least_variance = 1.5 * frame_variance / (1 + pooling**2) * (data.exposure > 0)
    return mean / total, 3 * frame_variance * pooling / (1 + pooling) ** 2, least_variance


def _find_biases(
    data: Likelihood, estimate: Floats, single: Floats, single_variance: Floats
) -> tuple[Floats, Floats]:
    """Two maps of how far the squared error of an `estimate` exceeds that of the single frames.

    Sections assume that each frame resembles the next. That fails in all frames if they are
    unrelated (the first map), and in a few of them at a sudden change (the second). The errors are
    Stein's estimates: single frames seem better by twice their variance, as they fit the noise.
    """
    expected, overfit = data.mean((single + estimate) / 2), single_variance * data.exposure
    excess = 2 * (single - estimate) * (data.counts - expected) - 2 * overfit
    # Sections must win by a margin, so that unrelated frames lose nothing. In a long stack both
    # tests are stricter: a false alarm costs more, and more frames could raise one by chance.
    strictness = max(len(single) / 24, 1) ** 0.5
    # Glare is precise under either estimate, yet its squared error would decide for all around it.
    limit = _GLARE * np.percentile(single[:, ::2, ::2], 90) + 1e-12
    weight = (limit / np.maximum(np.maximum(single, estimate), limit)) ** 2
    sums = np.sum(weight * (excess + 1.2 / strictness * overfit), 0), data.exposure.sum(axis=0)
    lasting = _box(sums[0], 2 * _WIDE) / (_box(sums[1], 2 * _WIDE) + 1e-12)
    excess -= _EVIDENCE * strictness / _WIDTH**2 * expected / (data.exposure + 1e-12)
    return lasting, np.max(_box(excess, _WIDTH) / (_box(data.exposure, _WIDTH) + 1e-12), axis=0)


def _match_brightness(data: Likelihood, estimate: Floats) -> Floats:
    """`estimate`, scaled to the counts of each frame over a wide box, where they clearly differ.

    Sections smooth away a flicker that is too faint to be seen in any one of them.
    """
    expected = _box(data.mean(estimate), _WIDE) + 1e-12
    residual = _box(data.counts, _WIDE) - expected
    clear = smooth_step(_WIDE**2 * residual**2 / expected / 3**2, 2)  # 1/2 at 3 standard errors
    excess = residual / (_box(data.exposure * estimate, _WIDE) + 1e-12)
    return np.asarray(estimate * np.maximum(1 + excess * clear, 0))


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


def _box(values: Floats, width: int) -> Floats:
    """The mean over a square in each frame, with zeros outside it. A negative mean becomes 0."""
    from scipy.ndimage import uniform_filter

    return np.maximum(uniform_filter(values, width, mode="constant", axes=(-2, -1)), 0)
