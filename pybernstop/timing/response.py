"""The instrument's response, from the histogram of a scatterer or of a reference dye."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, Integers, as_finite
from pybernstop.timing.instrument import Instrument, find_recorded_bins, fit_decays


def extract_response(measured: ArrayLike | None, bins: int, size: int, reference: float) -> Floats:
    """One period of the response without its floor, with a sum of 1 and its peak at index 0.

    The period has so many `bins`, and the image's histograms have `size` of them. The histogram was
    `measured` on a sample whose lifetime is `reference` bins.
    """
    counts = np.ones(1) if measured is None else as_finite("response", measured).squeeze()
    if counts.ndim != 1 or counts.min() < 0 or not counts.any():
        raise ValueError("response must be one histogram, with a peak and no negative value")
    if len(counts) > 1.5 * max(bins, size):
        raise ValueError(
            f"response has {len(counts)} bins, but a period has {bins}: "
            "sum it to the bins of the histograms"
        )
    phases = np.arange(len(counts)) % bins
    if reference:
        response = _remove_decay(counts, phases, bins, reference)
    else:
        response = np.bincount(phases, _remove_floor(counts), bins).astype(float)
    if response.sum() <= 0:
        raise ValueError("response has no peak")
    return np.asarray(np.roll(response, -response.argmax()) / response.sum())


def _remove_floor(counts: Floats) -> Floats:
    """Subtract the median of the lowest stretches, if they are long enough to be a floor."""
    from scipy.ndimage import uniform_filter1d

    recorded = find_recorded_bins(counts)
    smooth = uniform_filter1d(counts[recorded], max(recorded.sum() // 8, 1))
    lowest = counts[recorded][smooth <= 1.5 * smooth.min()]
    return counts - recorded * (np.median(lowest) if len(lowest) >= 8 else 0)


def _remove_decay(counts: Floats, phases: Integers, bins: int, reference: float) -> Floats:
    """Fit a dye's histogram with a Gaussian response that has exponential tails.

    A direct deconvolution would amplify the shot noise. The tails are shorter than the dye's
    lifetime, because longer ones cannot be told from its background.
    """
    if (counts % 1).any():  # it was normalised, so its noise is unknown
        counts = counts * 1e6 / counts.sum()
    ideal = Instrument(np.eye(1, bins)[0], phases, np.ones(len(counts), bool))
    tails = np.r_[0, np.geomspace(bins / 128, bins / 12, 6)]
    dye = replace(ideal, response=ideal.compute_decays(reference))
    fitted, photons = fit_decays(counts, dye, tails)
    return photons @ replace(ideal, width=fitted.width).compute_decays(tails)
