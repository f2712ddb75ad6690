"""Where further trials most reduce the error of the reconstructed image.

A pixel of brightness p that the reconstruction must rely on to a degree d adds about d·p/m to the
squared error, so m should go as √(d·p). Where the scene is flat, neighbours share their counts and
d is small; at edges and in texture it nears 1.
"""

from __future__ import annotations

import math

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop.recovery.methods.noisy import NoisySignal
from pybernstop.recovery.methods.patch import PatchFilter
from pybernstop.recovery.methods.reweighted import ReweightedTV
from pybernstop.recovery.model.likelihoods import Binomial
from pybernstop.recovery.model.operators import Identity
from pybernstop.recovery.model.smoothing import blurred
from pybernstop.recovery.solvers.iteration import ROUGH

_FLAT = 0.02  # d of a flat region
_VISIBLE = 3.0  # d is a half where this many squared gradients equal the final noise variance
_WORTHWHILE = (0.1, 0.5)  # promised dB at which adapting begins, and from which it is complete


def need(data: Binomial, budget: float, workers: int) -> Floats:
    """Positive numbers to which each pixel's trials should be in proportion."""
    shape = data.counts.shape
    if not data.counts.any():
        return np.ones(shape)
    sharp = ReweightedTV().fit(data, Identity(shape), 1.0, ROUGH.with_workers(workers)).image
    noisy = NoisySignal(data, workers, sharp)
    width = noisy.best_width()
    smooth = blurred(noisy.values, max(width, 0.5))
    sharp = (sharp + PatchFilter(noisy, workers).thresholded()) / 2
    level = np.clip(0.3 * blurred(sharp, 0.7) + 0.7 * smooth, 0, 1)
    variance = data.unit_variance((level + 0.02 * data.typical) / 1.02)
    slopes = np.maximum(blurred(_squared_gradient((sharp + smooth) / 2), width), 0)
    detail = _VISIBLE * budget * slopes / variance
    wanted = np.sqrt(variance * (_FLAT + detail / (1 + detail)))
    # What little a nearly even scene seems to promise is mostly its noise: stay near fixed dwell.
    seen = wanted[data.gain > 0]
    promised = 10 * math.log10(np.mean(seen**2) / np.mean(seen) ** 2)
    return np.asarray((wanted / wanted.max()) ** np.interp(promised, _WORTHWHILE, (0, 1)))


def _squared_gradient(image: Floats) -> Floats:
    total = np.zeros(image.shape)
    for axis in range(image.ndim):
        halves, lead = np.diff(image, axis=axis) ** 2 / 2, (slice(None),) * axis
        total[*lead, 1:] += halves
        total[*lead, :-1] += halves
    return total


def share_out(
    amount: int, wanted: Floats, spent: Integers, most: int, rng: np.random.Generator
) -> Integers:
    """`amount` further trials, which bring totals as near to being in proportion to `wanted` as
    they can get without passing `most`."""
    from scipy.optimize import brentq

    room = np.maximum(most - spent, 0)
    if amount >= room.sum(dtype=float):
        return room

    def extra(log_scale: float) -> Floats:
        return np.asarray(np.clip(math.exp(log_scale) * wanted - spent, 0, room))

    ample = math.log(2 * min(float(spent.max()) + amount, most) / wanted.min())
    exact = extra(brentq(lambda x: extra(x).sum() - amount, -50, ample, xtol=1e-13))
    whole = np.minimum(np.floor(exact + 1e-6).astype(np.int64), room)
    # Whole trials are handed out in turn along the scan, so a region's total stays near its due.
    due = np.cumsum(np.maximum(exact - whole, 0))
    left = amount - int(whole.sum())
    if left > 0:
        turns = np.searchsorted(due, (np.arange(left) + rng.uniform(0.01, 0.99)) * due[-1] / left)
        whole[np.minimum(turns, whole.size - 1)] += 1
    return np.asarray(np.minimum(whole, room))
