"""A smooth image under any operator: a few steps of EM on a sum of Gaussian blobs."""

from __future__ import annotations

import numpy as np

from pybernstop.methods.estimator import Estimator
from pybernstop.model.convolution import Convolution
from pybernstop.model.likelihoods import TINY, Likelihood
from pybernstop.model.operators import Operator
from pybernstop.model.psf import as_psf
from pybernstop.solvers.em import EM
from pybernstop.solvers.iteration import Control, Solution

_WIDEST = 12  # σ of a blob, in pixels; this bounds the time of a convolution


def _fit_blobs(
    likelihood: Likelihood,
    operator: Operator,
    weight: float,
    control: Control,
    start: Solution | None,
) -> Solution:
    """The sum of blobs that fits the counts. The `weight` is their σ, in pixels."""
    shape, unit, sensitivity = operator.shape, likelihood.typical, likelihood.sensitivity
    blob = as_psf(min(weight, max(shape) / 8, _WIDEST), len(shape))
    blobs = Convolution(blob, shape, "reflect", workers=control.workers)
    rates = likelihood.counts / np.maximum(unit * sensitivity, TINY)
    flat = np.ones(shape)
    offset = np.minimum(likelihood.offset / unit, 1e12)
    em = EM([blobs, operator], rates, sensitivity / sensitivity.max(), flat, offset)
    steps = 12 if operator.averages else 24  # EM converges sooner under a blur than under a matrix
    image = blobs.forward(em.advance(steps, flat, 0))
    return Solution(np.maximum(unit * image.astype(float), 0))


SMOOTH = Estimator("smooth", _fit_blobs, lambda data, operator: 1.5)
