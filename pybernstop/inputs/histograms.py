"""Histograms of arrival times: finding their axis of time, and checking their counts."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, as_counts_and_trials, as_finite, as_real, mask_of, require
from pybernstop.inputs.axes import image_axes
from pybernstop.inputs.preparation import Named, Prepared, axis_letters, has_names, prepare


def prepare_histograms(histograms: Any, trials: Any) -> tuple[NDArray[Any], NDArray[Any], Prepared]:
    """Check the `histograms`, and match each pixel's `trials`, which may be None, to them.

    The bins lie along the axis named H, or else along the last axis that is not named Y or X.

    Returns
    -------
    counts
        Of shape (*outer, rows, columns, bins). A line of histograms, or one, has a single row.
    exposure
        Of the same shape without the bins: the trials, or else 1. Where a bin or the trials are NaN
        or masked, the exposure and the counts are 0.
    prepared
        The axes of the maps, which have the shape of the histograms without their bins. A single
        histogram counts as a line of one pixel.
    """
    counts = as_real("histograms", histograms)
    letters = axis_letters(histograms)
    others = [axis for axis, letter in enumerate(letters) if letter not in "YX"]
    axis = letters.index("H") if "H" in letters else (others or [-1])[-1]
    if counts.ndim == 0 or counts.shape[axis] < 4:
        raise ValueError(f"histograms need 4 or more bins on their last axis, not {counts.shape}")
    masked, highest = mask_of(histograms), counts.max(axis)  # NaN or infinite if any bin is
    if (missing := np.isnan(highest) | (masked.any(axis) if masked.ndim else masked)).any():
        counts = np.where(np.expand_dims(missing, axis), 0, counts)
    if counts.min() < 0 or np.isinf(highest).any():
        require("histograms", counts, (counts >= 0) & (counts < np.inf), "finite and non-negative")
    if counts.dtype.kind == "f":
        require("histograms", counts, counts == np.floor(counts), "whole numbers of photons")

    counts = np.atleast_2d(np.moveaxis(counts, axis, -1))
    # The first bin has the shape and the names of a map, so it is prepared like any image.
    first_bin: Any = counts[..., 0]
    if has_names(histograms) and len(letters) > 1:
        time = histograms.dims[axis]
        first_bin = Named(first_bin, tuple(name for name in histograms.dims if name != time))
        if not isinstance(histograms, Named):
            first_bin = histograms.isel({time: 0}, drop=True)
    named = image_axes(axis_letters(first_bin))
    axes = named if len(named) > 1 else range(counts.ndim - 1)[-2:]
    prepared = prepare(first_bin, axes, trials=trials)
    exposure = ~missing
    if trials is not None:
        photons = np.ma.masked_array(counts.sum(-1, float), missing)
        exposure = as_counts_and_trials(photons, prepared.arrays["trials"])[1]
        counts = counts if exposure.all() else counts * (exposure > 0)[..., None]
    exposure = np.atleast_2d(prepared.stack.split(exposure))
    images = counts.transpose(*prepared.stack.order, -1)
    return images.reshape(*exposure.shape, -1), exposure, prepared


def label_maps(maps: Floats, prepared: Prepared, histograms: Any) -> list[Floats]:
    """Each of the `maps`, (*outer, rows, columns), with the axes that the `histograms` have."""
    if np.ndim(histograms) == 1:
        return [values.reshape(()) for values in maps]
    return [prepared.label_map(prepared.stack.join(x, float), attributes=False) for x in maps]


def as_efficiency(efficiency: ArrayLike | None, bins: int) -> Floats:
    """Each bin's relative width, with a mean of 1 over the bins that have any."""
    widths = np.ones(bins) if efficiency is None else as_finite("efficiency", efficiency).squeeze()
    if widths.shape != (bins,):
        raise ValueError(f"efficiency has shape {widths.shape}, but there are {bins} bins")
    if widths.min() < 0 or np.count_nonzero(widths) < 4:
        raise ValueError("efficiency must be positive in 4 or more bins, and negative in none")
    return np.asarray(widths / widths[widths > 0].mean())
