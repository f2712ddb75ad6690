"""Histograms of arrival times: finding their axis of time, and checking their counts."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Booleans, as_real, mask_of, require
from pybernstop.inputs.axes import image_axes
from pybernstop.inputs.preparation import Named, Prepared, axis_letters, has_names, prepare


def prepare_histograms(histograms: Any, **maps: Any) -> tuple[NDArray[Any], Booleans, Prepared]:
    """Check the `histograms`, and match the `maps`, which have a value for each pixel, to them.

    The bins lie along the axis named H, or else along the last axis that is not named Y or X.

    Returns
    -------
    counts
        Of shape (*outer, rows, columns, bins). A line of histograms, or one, has a single row.
    seen
        Of the same shape without the bins: False where a bin is NaN or masked. The counts of such
        a pixel are 0.
    prepared
        For arrays that have the shape of the histograms without their bins. A single histogram
        counts as a line of one pixel.
    """
    counts, letters = as_real("histograms", histograms), axis_letters(histograms)
    others = [axis for axis, letter in enumerate(letters) if letter not in "YX"]
    axis = letters.index("H") if "H" in letters else (others or [-1])[-1]
    if counts.ndim == 0 or counts.shape[axis] < 4:
        raise ValueError(f"histograms need 4 or more bins on their last axis, not {counts.shape}")
    masked = np.broadcast_to(mask_of(histograms), counts.shape)
    missing = masked.any(axis) if mask_of(histograms).any() else np.asarray(False)
    highest = counts.max(axis)
    if (missing := missing | np.isnan(highest)).any():
        counts = np.where(np.expand_dims(missing, axis), 0, counts)
    if counts.min() < 0 or np.isinf(highest).any():
        require("histograms", counts, (counts >= 0) & (counts < np.inf), "finite and non-negative")
    if counts.dtype.kind == "f":
        require("histograms", counts, counts == np.floor(counts), "whole numbers of photons")

    counts = np.atleast_2d(np.moveaxis(counts, axis, -1))
    first_bin: Any = counts[..., 0]
    if has_names(histograms) and len(letters) > 1:
        time = histograms.dims[axis]
        first_bin = Named(first_bin, tuple(name for name in histograms.dims if name != time))
        if not isinstance(histograms, Named):
            first_bin = histograms.isel({time: 0}, drop=True)
    named = image_axes(axis_letters(first_bin))
    prepared = prepare(first_bin, named if len(named) > 1 else range(counts.ndim - 1)[-2:], **maps)
    images = counts.transpose(*prepared.stack.order, -1)
    seen = np.atleast_2d(prepared.stack.split(~missing))
    return images.reshape(*seen.shape, -1), seen, prepared
