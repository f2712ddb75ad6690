"""The last steps of the default method: undoing a blur, and squaring the image with the counts."""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import check_abandoned
from pybernstop.recovery.likelihoods import Likelihood
from pybernstop.recovery.operators import Identity, Operator
from pybernstop.recovery.patch import NoisySignal
from pybernstop.recovery.smoothing import blurred

_MOST_STEPS = 80
_LONE = 10  # with this much more deviance than 2·log(pixels), chance marks 1 image in 1,000
_REGIONS = [(10, 1.0)]


def deconvolved(signal: Floats, blur: Operator, steps: float, start: Floats | None) -> Floats:
    """Richardson-Lucy with momentum on a signal that is already clean. `steps` may be a fraction."""
    unit = float(np.maximum(signal, 0).mean()) or 1.0
    signal = np.maximum(signal / unit, 0).astype(np.float32)
    seen = np.maximum(blur.adjoint(np.ones_like(signal)), 1e-6)
    image = np.ones_like(signal) if start is None else (start / unit + 1e-3).astype(np.float32)
    previous = ahead = image
    steps = min(steps, _MOST_STEPS)
    for done in range(math.ceil(steps)):
        check_abandoned()
        ratio = signal / np.maximum(blur.forward(ahead), 1e-6)
        previous, image = image, np.maximum(ahead * blur.adjoint(ratio) / seen, 1e-9)
        ahead = np.maximum(image + done / (done + 3) * (image - previous), 0.3 * image)
    return unit * (image + (steps - math.ceil(steps)) * (image - previous)).astype(np.float64)


def reconciled(image: Floats, noisy: NoisySignal, operator: Operator) -> Floats:
    """`image`, with whatever the counts clearly show to be missing from it put back.

    Shrinkage that lowers the squared error can still erase a lone source, or move light out of a
    region. So single pixels, regions and the total are each compared with the counts.
    """
    data = noisy.likelihood
    image = np.clip(image, 0, data.upper)
    if isinstance(operator, Identity):
        lone = data.deviance(image + 0.01 * data.typical) > 2 * math.log(image.size) + _LONE
        image = np.where(lone, data.pointwise(), image)
    for width, chance in _REGIONS:
        signal = np.clip(operator.forward(image), 0, data.upper)
        surplus = (data.counts - data.mean(signal)) / noisy.gain
        variance = noisy.variance(signal) * data.gain / noisy.gain
        window = blurred(np.eye(1, 8 * width + 1, 4 * width)[0], width)
        areas = [min(1 / float(window @ window), length) for length in image.shape]
        error = np.sqrt(np.maximum(blurred(variance, width), 0) / math.prod(areas))
        missing = blurred(surplus, width)
        missing -= np.clip(missing, -chance * error, chance * error)
        light = blurred(signal * data.gain / noisy.gain, width)
        image *= np.clip(1 + missing / np.maximum(light, 1e-6 * data.typical), 0, 2)
    return with_right_flux(image, data, operator, 1 / noisy.gain)


def with_right_flux(
    image: Floats, data: Likelihood, operator: Operator, weight: float | Floats = 1.0
) -> Floats:
    """`image` scaled to explain the total of the counts, each times its `weight`."""
    predicted = float(np.sum(weight * data.gain * operator.forward(image)))
    observed = float(np.sum(weight * (data.counts - data.baseline)))
    scaled = image * (observed / predicted) if predicted > 0 else image
    return np.clip(scaled, 0, data.upper if operator.averages else math.inf)
