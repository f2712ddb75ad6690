"""The signal's mean and variance under the learned prior, for any likelihood and background."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.denoiser.network import denoise
from pybernstop.inputs.axes import frame_axis
from pybernstop.model.likelihoods import TINY, Likelihood, count_deviance
from pybernstop.model.smoothing import blurred, box_mean

# The prior was trained on up to some ten thousand counts a pixel, and fails beyond a million.
_MANY_COUNTS, _PRECISE_COUNTS = 1e3, 1e6
_SIGNIFICANCE = 5.2  # standard deviations; chance exceeds this in one pixel of ten million
_HEAVY_TAILED = 0.4  # below this dispersion, rare large counts hold most of the flux
_UNLIT = 1e-5  # below this fraction of the greatest exposure, a pixel shows only background
_BACKGROUND_ACCURACY = 0.05  # the relative error that is assumed for a given background


class Posterior(NamedTuple):
    """The mean and the variance of each pixel's signal."""

    mean: Floats
    variance: Floats


def posterior(data: Likelihood, workers: int = 1, axis: int | None = None) -> Posterior:
    """The prior's estimate of a line, an image, or each plane of a volume, in turn along `axis`.

    A uniform background is denoised together with the signal, and then subtracted.
    """
    if data.counts.ndim == 3:
        return _denoise_planes(
            data, frame_axis(data.counts.shape) if axis is None else axis, workers
        )
    seen, offset = data.sensitivity > 0, data.offset
    if np.ndim(offset):
        offset = float(np.max(offset, where=seen, initial=0))
    if np.ndim(data.offset) and np.any(seen & (data.offset < offset * (1 - 1e-9))):
        lit = data.sensitivity > _UNLIT * data.sensitivity.max()
        data = data if lit.all() else data.only(lit | (data.offset < 1e3 * data.typical))
        mean, variance = _denoise_with_uneven_background(_rescale_overdispersed(data), workers)
    else:
        rescaled = _rescale_overdispersed(data)
        curvature = rescaled.curvature if np.any(rescaled.curvature) else None
        mean, variance, _ = denoise(
            rescaled.counts, rescaled.sensitivity, curvature, workers=workers
        )
        # The network pads with dark pixels, which can put masked pixels below every measured rate.
        if seen.any() and (seen.size == 1 or not seen.all()):
            np.maximum(mean, np.min(data.counts[seen] / data.sensitivity[seen]), out=mean)
        mean -= offset
    np.clip(mean, 0, data.upper, out=mean)
    _keep_lone_sources(data, mean, variance)
    if (most := data.counts.max()) > _MANY_COUNTS:
        _keep_precise_counts(data, mean, variance)
    elif not most and seen.any():  # without any counts, the error is that of one count
        variance += data.sensitivity.sum() ** -2
    return Posterior(mean, variance)


def _denoise_planes(data: Likelihood, axis: int, workers: int) -> Posterior:
    """The prior's estimate of each plane of a volume, in turn along `axis`."""
    shape = data.counts.shape
    whole, threads = Posterior(np.empty(shape), np.empty(shape)), max(workers // shape[axis], 1)

    def fill(index: int) -> None:
        plane: Any = (*(slice(None),) * axis, index)
        whole.mean[plane], whole.variance[plane] = posterior(data[plane], threads)

    thread_map(fill, range(shape[axis]), workers)
    return whole


def _rescale_overdispersed(data: Likelihood) -> Likelihood:
    """Heavy-tailed counts, divided by their variance over their mean, to be like Poisson counts.

    `denoise` does this too, but with a local rate that rises at each large count. That gives large
    counts too little weight, and loses flux. Here the rate is averaged over a wide area.
    """
    if data.dispersion >= _HEAVY_TAILED:
        return data
    counts, exposure = (blurred(x, data.dispersion**-0.5) for x in (data.counts, data.exposure))
    kept = 1 / (1 + data.curvature * np.maximum(counts, 0) / np.maximum(exposure, 1e-9))
    return replace(data.only(kept), background=data.background * kept, dispersion=math.inf)


def _keep_lone_sources(data: Likelihood, mean: Floats, variance: Floats) -> None:
    """Keep a pixel's own rate if its count is far above what its brightest neighbour predicts.

    In a textured area the network removes such a pixel, unless it is some twenty times as bright.
    """
    bright = np.flatnonzero(data.counts > 1.2 * data.mean(mean) + 4)
    places = np.unravel_index(bright, mean.shape)
    steps = np.argwhere(np.ones((3,) * mean.ndim)).T[:, :, None] - 1
    near = np.ravel_multi_index(tuple(np.array(places)[:, None] + steps), mean.shape, "clip")
    own = data[places]
    expected = own.mean(np.max(mean.take(near), axis=0, where=near != bright, initial=0))
    deviance = count_deviance(own.counts, expected, own.dispersion)
    if np.any(lone := (own.counts > expected) & (deviance > _SIGNIFICANCE**2)):
        own, places = own[lone], tuple(index[lone] for index in places)
        mean[places] = rate = own.pointwise()
        variance[places] = own.unit_variance(rate) / own.sensitivity


def _keep_precise_counts(data: Likelihood, mean: Floats, variance: Floats) -> None:
    """Keep a pixel's own rate where that is very precise, or clearly disagrees with the mean."""
    own = data.pointwise()
    spread = np.maximum(data.unit_variance(own), data.unit_variance(mean))
    spread /= np.maximum(data.sensitivity, TINY)
    better = (data.counts > _PRECISE_COUNTS) | ((mean - own) ** 2 > _SIGNIFICANCE**2 * spread)
    np.copyto(mean, own, where=better)
    np.copyto(variance, spread, where=better | (spread < variance))


def _denoise_with_uneven_background(data: Likelihood, workers: int) -> tuple[Floats, Floats]:
    """Weighted means of the pixels' own rates, (counts − baseline)/sensitivity.

    Let u be the typical signal, t = u + offset, and g the mean of t around a pixel. The network is
    given the counts g·(g·sensitivity + counts − mean(u))/t at an exposure of g²·sensitivity/t. They
    have Poisson's variance, their ratio is 1 on a flat scene whatever the background's pattern, and
    where the offset is smooth they are the counts themselves. If W is the network's weighted mean,
    the signal is u + W(g/t·(counts − mean(u)))/W(g/t·sensitivity).
    """
    level, largest = data.typical, data.typical + np.max(data.offset)
    usual_sensitivity = np.average(
        data.sensitivity, weights=data.sensitivity / (level + data.offset)
    )
    relative, means = _average_equalised(data, workers)
    around = 1 / np.maximum(means[0], 1 / largest)  # g, over the pixels that were averaged
    change, baseline = np.multiply(means[1:], around, out=means[1:])

    # Where there is hardly any exposure, as outside a beam, the rates are all background noise.
    # A Wiener filter returns the signal to u, unless the counts clearly show a source.
    usual = level + baseline / usual_sensitivity  # g at a usual exposure
    noise = np.maximum(around**2 - usual**2, 0) * (relative + _BACKGROUND_ACCURACY**2)
    spread = np.maximum(change**2 - 9 * noise, (2 * usual) ** 2)
    kept = spread / (spread + noise)
    return level + kept * change, kept * np.maximum(relative * around**2, noise)


def _average_equalised(data: Likelihood, workers: int) -> tuple[Floats, Floats]:
    """The relative variance, and three weighted means for `_denoise_with_uneven_background`.

    They are W of g/t times each of: the sensitivity, counts − mean(u), and sensitivity·baseline.
    To save memory, the network's inputs are float32 and nothing else is kept while it runs.
    """
    level, sensitivity, total = data.typical, data.sensitivity, data.typical + data.offset
    around = box_mean(sensitivity, 5) / np.maximum(box_mean(sensitivity / total, 5), TINY)
    np.clip(around, level, total, out=around)
    sums = np.empty((3, *data.counts.shape), np.float32)
    sums[0], sums[1] = (
        sensitivity * around / total,
        (data.counts - data.mean(np.array(level))) * around / total,
    )
    sums[2] = sums[0] * data.baseline
    exposure = np.multiply(around, sums[0], dtype=np.float32)
    curvature = np.float32(data.curvature * total) if np.any(data.curvature) else None
    del around, total
    counts = np.maximum(exposure + sums[1], 0)
    _, relative, means = denoise(counts, exposure, curvature, sums=sums, workers=workers)
    assert means is not None
    return relative, means
