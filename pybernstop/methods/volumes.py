"""Ways to use the learned prior, which knows only planes, on a volume or a time series."""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.denoiser.posterior import posterior
from pybernstop.inputs.axes import frame_axis
from pybernstop.model.likelihoods import TINY, Likelihood, NegativeBinomial
from pybernstop.model.operators import Identity
from pybernstop.model.smoothing import back_project


def denoise_sections(likelihood: Likelihood, workers: int) -> Floats:
    """The mean of the prior's estimates in the two sets of planes that cut across the frames."""
    one, other = (posterior(likelihood, workers, axis).mean for axis in (1, 2))
    return (one + other) / 2


def pool_frames(likelihood: Likelihood, workers: int, axis: int | None = None) -> Floats:
    """The sum of all the frames, denoised, and then each half, quarter and so on against its whole.

    With the whole's estimate as part of a half's exposure, the prior estimates their ratio. That is
    smooth wherever the scene is still, so there every frame has the detail of the sum. A Wiener
    filter draws the ratio towards 1, or each halving would add its noise to a long series.
    """
    # Divided by their excess variance, counts of any likelihood add up as Poisson counts do.
    rate = back_project(likelihood, Identity(likelihood.counts.shape)) + likelihood.offset
    excess = np.maximum(1 + likelihood.curvature * rate, 0.05)
    axis = frame_axis(likelihood.counts.shape) if axis is None else axis
    columns = likelihood.counts, likelihood.sensitivity, likelihood.baseline
    frames = [np.moveaxis(values / excess, axis, 0) for values in columns]
    floor = 1e-3 * min(likelihood.typical, 1 / likelihood.sensitivity.max())
    signal, spans = np.ones(frames[0].shape), [slice(0, len(frames[0]))]

    def refine(span: slice) -> list[slice]:
        counts, sensitivity, baseline = (values[span].sum(axis=0) for values in frames)
        if sensitivity.any():
            whole = np.maximum(signal[span.start], floor)
            data = NegativeBinomial(counts, sensitivity * whole, baseline)
            ratio, variance = posterior(data, max(workers // len(spans), 1))
            if span.stop - span.start < len(signal):
                change = ratio - 1
                ratio -= change * variance / (change**2 + variance + TINY)
            signal[span] = whole * ratio
        middle = (span.start + span.stop) // 2
        return [slice(span.start, middle), slice(middle, span.stop)] * (middle > span.start)

    while spans:
        spans = [half for halves in thread_map(refine, spans, workers) for half in halves]
    return np.moveaxis(np.minimum(signal, likelihood.upper), 0, axis)
