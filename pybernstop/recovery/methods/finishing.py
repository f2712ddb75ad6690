"""The last steps of the default method: undoing a blur, and squaring the image with the counts."""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import check_abandoned
from pybernstop.recovery.methods.noisy import NoisySignal
from pybernstop.recovery.model.likelihoods import Likelihood
from pybernstop.recovery.model.operators import Identity, Operator
from pybernstop.recovery.model.smoothing import BOX_SIDE, blurred, neighbours, window_width

BANDS = range(2, 8)
_LONE = 10  # with this much more deviance than 2·log(pixels), chance marks 1 image in 1,000
_REGION = 1250  # pixels in the window within which light is kept


def deconvolved(signal: Floats, blur: Operator, steps: float, start: Floats | None) -> Floats:
    """Richardson-Lucy with momentum on an already clean signal. `steps` may be a fraction."""
    unit = float(np.maximum(signal, 0).mean()) or 1.0
    signal = np.maximum(signal / unit, 0).astype(np.float32)
    seen = np.maximum(blur.adjoint(np.ones_like(signal)), 1e-6)
    image = np.ones_like(signal) if start is None else (start / unit + 1e-3).astype(np.float32)
    previous = ahead = image
    for done in range(math.ceil(steps)):
        check_abandoned()
        ratio = signal / np.maximum(blur.forward(ahead), 1e-6)
        previous, image = image, np.maximum(ahead * blur.adjoint(ratio) / seen, 1e-9)
        ahead = np.maximum(image + done / (done + 3) * (image - previous), 0.3 * image)
    return unit * (image + (steps - math.ceil(steps)) * (image - previous)).astype(np.float64)


def without_band(image: Floats, level: float, band: int) -> Floats:
    """`image` less its pixels near `level`/2^`band`. Bands overlap; the last holds all below."""
    place = np.minimum(-np.log2(np.maximum(image / level, 1e-9)), BANDS[-1])
    return np.asarray(image * np.minimum(np.abs(place - band), 1))


def reconciled(image: Floats, noisy: NoisySignal, operator: Operator) -> Floats:
    """`image`, with whatever the counts clearly show to be missing from it put back.

    Shrinkage that lowers the squared error can still erase a lone source, or move light out of a
    region. So single pixels, regions and the total are each compared with the counts.
    """
    from scipy.ndimage import maximum_filter

    data = noisy.likelihood
    image = np.clip(image, 0, data.upper)
    if isinstance(operator, Identity):
        around = maximum_filter(image, footprint=neighbours(image.ndim), mode="mirror")
        # A level far below one count a pixel is too roughly known to make two counts a surprise.
        least = max(0.01 * data.typical, min(data.typical, 0.02 / data.gain.mean()))
        inside = least, data.upper * (1 - 0.01 * (1 - data.pooled() / data.upper))
        excess = data.deviance(np.clip(np.minimum(image, around), *inside)) - 2 * math.log(
            image.size
        )
        image = np.where(excess > _LONE, data.pointwise(), image)
    signal, relative = np.clip(operator.forward(image), 0, data.upper), data.gain / noisy.gain
    width = window_width(_REGION, image.shape)
    area = math.prod(min(BOX_SIDE * width, length) for length in image.shape)
    missing = blurred(noisy.about(signal) - signal, width)
    light = np.maximum(blurred(signal * relative, width), 1e-6 * data.typical)
    variance = np.maximum(blurred(noisy.variance(signal) * relative, width), 0) / area
    error = 1.5 * np.sqrt(variance * np.clip(1 + missing / light, 1, 4))  # more light, more noise
    image = image * np.clip(1 + (missing - np.clip(missing, -error, error)) / light, 0, 2)
    return with_right_flux(image, data, operator, 1 / noisy.gain)


def with_right_flux(
    image: Floats, data: Likelihood, operator: Operator, weight: float | Floats = 1.0
) -> Floats:
    """`image` scaled to explain the total of the counts, each times its `weight`."""
    predicted = float(np.sum(weight * data.gain * operator.forward(image)))
    observed = float(np.sum(weight * (data.counts - data.baseline)))
    scaled = image * (observed / predicted) if predicted > 0 else image
    return np.asarray(np.clip(scaled, 0, data.upper if operator.averages else math.inf))
