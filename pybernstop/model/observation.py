"""From a user's arrays to the likelihood and the forward model of each signal."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop.inputs.pixels import Pixels, are_counts
from pybernstop.model.binning import sum_blocks
from pybernstop.model.counting import remove_negatives, round_keeping_sums
from pybernstop.model.likelihoods import Binomial, Likelihood, NegativeBinomial
from pybernstop.model.operators import Operator

# Every method assumes white noise, and would keep correlated noise as part of the scene. So the
# variance is raised by this power of the correlation; 1 would match the lowest frequencies.
_CORRELATION_POWER = 1.5  # empirical
_BLOCK = 8  # pixels a side; values below the floor lower it only if such a block's mean is below it


@dataclass(frozen=True, eq=False)
class Model:
    """One signal's data, scaled for the solvers: the user's image is `floor` + `unit` · theirs.

    In an excerpt, `importance` is how many of the signal's pixels each of its own stands for.
    The `floor` is the image's level without any light, such as a camera's offset. Under a blur,
    saturated pixels have no exposure; `lower_bound` is the least that the signal can be there, and
    0 elsewhere. Without a blur they are kept, as no other pixel measures them.
    """

    likelihood: Likelihood
    operator: Operator
    unit: float = 1.0
    importance: float | Floats = 1.0
    floor: float | Floats = 0.0
    lower_bound: Floats | None = None


def observe(
    pixels: Pixels,
    binomial: bool,
    operator: Operator,
    dispersion: float = math.inf,
    *,
    rounded: bool = False,
) -> Model:
    """The model of one signal. A count that no pixel contributes to is dropped.

    A detector's values y become counts (y − offset)/gain + (read/gain)², whose variance is their
    mean. They are `rounded` for a method that needs whole numbers.
    """
    pixels = pixels.as_independent(_CORRELATION_POWER)
    counts: Floats = np.array(pixels.counts, np.float64, order="C")
    exposure, background = _compact(pixels.exposure), _compact(pixels.background)
    gain, offset, read = map(_compact, (pixels.gain, pixels.offset, pixels.read))
    floor: float | Floats = 0.0
    if not binomial and (
        np.any((gain != 1) | (offset != 0) | (read != 0)) or not are_counts(pixels.counts)
    ):
        if operator.averages:
            floor = _find_floor(counts, exposure, background, gain, offset, read)
        # The background and the floor are subtracted. Counts with the same variance as they and the
        # read noise have are added in their place, and become the model's background.
        subtracted = background + exposure * floor
        added = np.maximum(subtracted - offset + read**2 / gain, 0)
        counts += added - subtracted
        counts *= (pixels.exposure > 0) / gain
        counts = remove_negatives(counts)
        if rounded and counts.min() < counts.max():
            counts = round_keeping_sums(counts)
        exposure, background = exposure / gain, _compact(np.asarray(added / gain))
    longest = 1.0 if binomial else float(np.max(exposure)) or 1.0
    exposure = np.broadcast_to(exposure / longest, counts.shape)
    likelihood = (Binomial if binomial else NegativeBinomial)(
        counts, exposure, background, dispersion
    )
    if not np.all(operator.row_sums > 0):
        likelihood = likelihood.only(operator.row_sums > 0)
    least = None
    if not operator.direct and pixels.saturated.any():
        least = likelihood.pointwise() * pixels.saturated
        likelihood = likelihood.only(~pixels.saturated)
    return Model(likelihood, operator, operator.scale / longest, floor=floor, lower_bound=least)


def _find_floor(
    values: Floats, exposure: Any, background: Any, gain: Any, offset: Any, read: Any
) -> float | Floats:
    """The level of the image at which there are no counts, and below which it cannot go."""
    seen = np.asarray(exposure > 0)
    longest = float(np.max(exposure)) or 1.0
    # The detector's value, less the background, at which the variance would be zero.
    zero = offset - background - np.min(read**2 / gain)
    # An offset that was not given as background stays in the image, and is divided by each pixel's
    # exposure. If a background was given, or the offset is under three photons, the floor is flat.
    if np.any(background) or np.min(zero) < 3 * np.max(gain):
        lowest = np.min(zero + np.where(seen, 0, math.inf)) if seen.any() else 0
        zero = lowest * exposure / longest
    # If the mean of a block lies below that value, the floor is lowered to it.
    sums = sum_blocks((values - background - zero) * seen, _BLOCK)
    deficit = min(sums.min() / min(_BLOCK**values.ndim, values.size), 0)
    zero = zero + deficit * exposure / longest
    level = np.broadcast_to(zero / np.where(seen, exposure, 1), values.shape)
    if not seen.all():
        level = np.where(seen, level, np.median(level[seen]) if seen.any() else 0)
    return _compact(level if values.min() < 0 else np.maximum(level, 0))


def _compact(values: NDArray[Any]) -> float | Floats:
    """One number if the values are all the same, and otherwise a contiguous array of them."""
    first = float(values.flat[0])
    if not any(values.strides) or values.min() == values.max():
        return first
    return np.asarray(values, np.float64, order="C")
