"""The last steps of the default method: undoing a blur, and squaring the image with the counts."""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import check_abandoned
from pybernstop.recovery.likelihoods import Likelihood
from pybernstop.recovery.operators import Operator

_MOST_STEPS = 80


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


def reconciled(image: Floats, data: Likelihood, operator: Operator) -> Floats:
    return np.clip(image, 0, data.upper if operator.averages else math.inf)
