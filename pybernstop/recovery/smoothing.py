"""Quick, smooth estimates made by pooling counts and exposure over a neighbourhood.

Pooling as Σk/Σm stays right where the trials depend on the outcomes; a mean of k/m does not.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop.recovery.likelihoods import Likelihood
from pybernstop.recovery.operators import Identity, Operator


def box_mean(values: Floats, width: int) -> Floats:
    from scipy.ndimage import uniform_filter

    return uniform_filter(values, width)


def back_project(likelihood: Likelihood, operator: Operator) -> Floats:
    """For each pixel, the level that explains the counts to which it contributes or lies near."""
    level = likelihood.pooled()
    surplus, gain = likelihood.counts - likelihood.baseline, likelihood.gain
    if isinstance(operator, Identity):
        surplus, gain = box_mean(surplus, 5), box_mean(gain, 5)
    else:
        reach = operator.forward(np.ones(operator.shape))
        surplus, gain = operator.adjoint(surplus), operator.adjoint(gain * reach)
    # A little of the overall level fills the holes, and keeps every mean count positive.
    prior = 0.01 * gain.mean()
    return np.clip((np.maximum(surplus, 0) + prior * level) / (gain + prior), 0, likelihood.upper)
