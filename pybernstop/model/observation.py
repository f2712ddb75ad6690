"""From a user's arrays to the likelihood and the forward model of each signal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import (
    MAX_COUNT,
    Booleans,
    Floats,
    as_finite,
    as_mask,
    as_number,
    as_real,
    as_shape,
    binomial_data,
    broadcast,
    missing,
    require,
)
from pybernstop.model.binomial import Binomial
from pybernstop.model.likelihood import Likelihood
from pybernstop.model.negative_binomial import NegativeBinomial
from pybernstop.model.noise import COUNTS, Noise, halved, whole, without_negatives
from pybernstop.model.operators import Matrix, Operator


class Pixels(NamedTuple):
    """Checked arrays of one shape. An ignored pixel has no counts and no exposure (or trials).

    `gain`, `offset` and `read` are those of the `Noise`. `repeat` is the next frame of a stack, and
    NaN where there is none.
    """

    counts: NDArray[Any]
    exposure: NDArray[Any]
    background: NDArray[Any]
    ignored: Booleans
    gain: Floats
    offset: Floats
    read: Floats
    repeat: NDArray[Any]

    @property
    def saturated(self) -> Booleans:
        """Those that are marked as ignored, but keep their exposure and value: a lower bound."""
        return self.ignored & (self.exposure > 0) if any(self.ignored.strides) else self.ignored

    def part(self, index: Any) -> Pixels:
        """That part of every array."""
        arrays: tuple[Any, ...] = self
        return Pixels(*(values[index] for values in arrays))

    def without(self, left_out: Booleans) -> Pixels:
        """With these pixels ignored too."""
        counts, exposure = self.counts * ~left_out, self.exposure * ~left_out
        return self._replace(counts=counts, exposure=exposure, ignored=self.ignored | left_out)

    def beside(self, other: Pixels) -> Pixels:
        """With the `other` frame as their `repeat`, where it was taken in the same way."""
        unlike = (other.exposure != self.exposure) | (other.background != self.background)
        repeat = np.where(unlike, np.nan, other.counts) if unlike.any() else other.counts
        return self._replace(repeat=repeat)

    def with_noise(self, noise: Noise) -> Pixels:
        """With those parameters of the `noise` that are single numbers. Maps came with the rest."""
        if noise is COUNTS:
            return self
        numbers = {name: value for name, value in noise.items() if not np.ndim(value)}
        shape = self.counts.shape
        return self._replace(**{name: np.broadcast_to(x, shape) for name, x in numbers.items()})


@dataclass(frozen=True, eq=False)
class Model:
    """One signal's data, scaled for the solvers: the user's image is `floor` + `unit` times theirs.

    In an excerpt, `importance` is how many of the signal's pixels each of its own stands for.
    Under a blur, saturated pixels have no exposure, and `saturated` is the least that the signal
    can be there, and 0 elsewhere. Without one they stay, since nothing else tells their brightness.
    """

    likelihood: Likelihood
    operator: Operator
    unit: float = 1.0
    importance: float | Floats = 1.0
    floor: float | Floats = 0.0
    saturated: Floats | None = None


def as_pixels(
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    gain: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    read: ArrayLike = 0.0,
) -> Pixels:
    """Check everything that is given pixel by pixel, naming the first value that is wrong."""
    values = as_real("counts", counts)
    shape = values.shape
    ignored = np.asarray(False) if mask is None else as_mask(mask, shape)
    arrays = {"counts": counts, "trials": trials, "exposure": exposure, "background": background}
    for name, given in arrays.items():
        if given is not None and (gaps := missing(name, given)).any():
            ignored = ignored | broadcast(name, gaps, shape)

    def rates(name: str, values: ArrayLike, blank: Booleans) -> Floats:
        array = as_real(name, values)
        broadcast(name, array, shape)
        array = as_finite(name, np.where(blank, 0, array) if blank.any() else array)
        require(name, array, array >= 0, "non-negative")
        return broadcast(name, array, shape)

    zero, one, nothing = (np.broadcast_to(value, shape) for value in (0.0, 1.0, np.nan))
    stray = rates("background", background, ignored if np.ndim(background) else np.asarray(False))
    left_out = np.broadcast_to(ignored, shape)
    if trials is not None:
        require("background", stray, stray < 1, "a probability below 1 when trials are given")
        detections = binomial_data(counts, trials, ignored)
        return Pixels(*detections, stray, left_out, one, zero, zero, nothing)
    lit = rates("exposure", 1.0 if exposure is None else exposure, ignored)
    if ignored.any():
        values = np.where(ignored, np.zeros((), values.dtype), values)
    if max(float(values.max()), -float(values.min())) > MAX_COUNT:
        require("counts", values, np.isfinite(values), "finite")
        require("counts", values, np.abs(values) <= MAX_COUNT, "at most 2**53")
    if not lit.all():  # the background may still be counted there, but says nothing of the scene
        possible = (lit > 0) | (stray > 0) | (values == 0) | np.any(offset) | np.any(read)
        require("counts", values, possible, "0 where there is no exposure, unless masked")
        values = values * (lit > 0)
    noise = {"gain": gain, "offset": offset, "read": read}
    gain, offset, read = (broadcast(name, np.asarray(x), shape) for name, x in noise.items())
    return Pixels(values, lit, stray, left_out, gain, offset, read, nothing)


def require_counts(values: NDArray[Any]) -> None:
    """Refuse values that cannot be counts, and say what to give with them."""
    if not _are_counts(values):
        advice = "unless the detector is described (noise=, or --gain)"
        require("counts", values, values >= 0, f"non-negative {advice}")
        require("counts", values, values == np.floor(values), f"whole numbers {advice}")


def _are_counts(values: NDArray[Any]) -> bool:
    return bool(
        values.min() >= 0 and (values.dtype.kind != "f" or np.all(values == np.floor(values)))
    )


def as_dispersion(dispersion: object) -> float:
    """A positive number, which may be infinite."""
    if isinstance(dispersion, float | np.floating) and dispersion == math.inf:
        return math.inf
    return as_number("dispersion", dispersion, positive=True)


def as_matrix(operator: Any, shape: int | Sequence[int] | None, counts: tuple[int, ...]) -> Matrix:
    """A checked dense or sparse matrix or linear operator, scaled so that its rows average 1."""
    if hasattr(operator, "tocsr"):
        operator = operator.tocsr().astype(np.float64)
        entries = operator.data
        require("operator.data", entries, np.isfinite(entries) & (entries >= 0), "non-negative")
    elif not hasattr(operator, "rmatvec"):
        operator = as_finite("operator", operator)
        require("operator", operator, operator >= 0, "non-negative")
    if len(operator.shape) != 2 or operator.shape[0] != math.prod(counts):
        raise ValueError(
            f"operator has shape {operator.shape}, but needs one row for each of the "
            f"{math.prod(counts):,} counts"
        )
    columns = operator.shape[1]
    if shape is None:  # PyLops knows the image's shape; a square operator is taken to keep it
        shape = getattr(operator, "dims", ())
        if len(shape) < 2:
            shape = counts if math.prod(counts) == columns else columns
    lengths = as_shape(shape)
    if math.prod(lengths) != columns:
        raise ValueError(f"shape is {lengths}, but the operator has {columns:,} columns")
    return Matrix.normalised(operator, lengths, counts)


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
    counts: Floats = np.array(pixels.counts, np.float64, order="C")
    exposure, background = _compact(pixels.exposure), _compact(pixels.background)
    gain, offset, read = map(_compact, (pixels.gain, pixels.offset, pixels.read))
    floor: float | Floats = 0.0
    if np.any((gain != 1) | (offset != 0) | (read != 0)) or not _are_counts(pixels.counts):
        if operator.averages:
            floor = _floor(counts, exposure, background, gain, offset, read)
        # What is not light from above the floor is a background, as far as it adds variance.
        known = background + exposure * floor
        stray = np.maximum(known - offset + read**2 / gain, 0)
        counts += stray - known
        counts *= (pixels.exposure > 0) / gain
        counts = without_negatives(counts)
        if rounded and counts.min() < counts.max():
            counts = whole(counts)
        exposure, background = exposure / gain, _compact(np.asarray(stray / gain))
    brightest = 1.0 if binomial else float(np.max(exposure)) or 1.0
    exposure = np.broadcast_to(exposure / brightest, counts.shape)
    likelihood = (Binomial if binomial else NegativeBinomial)(
        counts, exposure, background, dispersion
    )
    if not np.all(operator.row_sums > 0):
        likelihood = likelihood.only(operator.row_sums > 0)
    least = None
    if not operator.direct and pixels.saturated.any():
        least = likelihood.pointwise() * pixels.saturated
        likelihood = likelihood.only(~pixels.saturated)
    return Model(likelihood, operator, operator.scale / brightest, floor=floor, saturated=least)


def _floor(
    values: Floats, exposure: Any, background: Any, gain: Any, offset: Any, read: Any
) -> float | Floats:
    """The level of the image at which there are no counts, and below which it cannot go."""
    foot = offset - background - np.min(read**2 / gain)
    seen, brightest = np.asarray(exposure > 0), float(np.max(exposure)) or 1.0
    # An offset that stays in the image is divided by each pixel's exposure, like the rest.
    if np.any(background) or np.min(foot) < 3 * np.max(gain):
        foot = (
            np.min(foot + np.where(seen, 0, math.inf)) * exposure / brightest if seen.any() else 0
        )
    # Where the data lie below the foot for more than a few pixels, they are believed.
    sums = (values - background - foot) * seen
    for _ in range(3):
        sums = halved(sums)
    foot = foot + min(sums.min() / min(8**values.ndim, values.size), 0) * exposure / brightest
    level = np.broadcast_to(foot / np.where(seen, exposure, 1), values.shape)
    if not seen.all():
        level = np.where(seen, level, np.median(level[seen]) if seen.any() else 0)
    return _compact(level if values.min() < 0 else np.maximum(level, 0))


def _compact(values: NDArray[Any]) -> float | Floats:
    """One number, if the values are all the same."""
    first = float(values.flat[0])
    if not any(values.strides) or values.min() == values.max():
        return first
    return np.array(values, np.float64, order="C")
