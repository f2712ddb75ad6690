"""The checked values that a function is given for each pixel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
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
    binomial_data,
    broadcast,
    missing,
    require,
)
from pybernstop.inputs.noise import COUNTS, Noise

_UNLIT = "0 where there is no exposure, unless masked"


class Pixels(NamedTuple):
    """Checked arrays of one shape. An ignored pixel has no counts and no exposure (or trials).

    `gain`, `offset`, `read` and `correlation` are those of the `Noise`. `blank` pixels are ignored
    ones that lie outside the picture, and stay 0 in the image. With trials, which are then the
    `exposure`, `gain` is the exposure of one trial: its mean photons for each unit of flux.

    A field that is one number for all pixels is a broadcast view, so ``any(field.strides)`` tells,
    without reading it, whether it can vary.
    """

    counts: NDArray[Any]
    exposure: NDArray[Any]
    background: NDArray[Any]
    ignored: Booleans
    gain: Floats
    offset: Floats
    read: Floats
    correlation: Floats
    blank: Booleans

    @property
    def saturated(self) -> Booleans:
        """The pixels that are marked as ignored, but keep their exposure and value as a bound."""
        return self.ignored & (self.exposure > 0) if any(self.ignored.strides) else self.ignored

    def part(self, index: Any) -> Pixels:
        """That part of every array."""
        arrays: tuple[Any, ...] = self
        return Pixels(*(values[index] for values in arrays))

    def select(self, cut: Callable[[NDArray[Any]], NDArray[Any]]) -> Pixels:
        """What `cut` copies out of every array. A field that is one number stays a view of it."""
        counts = cut(self.counts)
        others: Iterator[Any] = (
            cut(x) if any(x.strides) else np.broadcast_to(x.flat[0], counts.shape) for x in self[1:]
        )
        return Pixels(counts, *others)

    def without(self, left_out: Booleans) -> Pixels:
        """With these pixels ignored too."""
        counts, exposure = self.counts * ~left_out, self.exposure * ~left_out
        return self._replace(counts=counts, exposure=exposure, ignored=self.ignored | left_out)

    def with_noise(self, noise: Noise) -> Pixels:
        """With those parameters of the `noise` that are single numbers. Maps came with the rest."""
        if noise is COUNTS:
            return self
        numbers = {name: value for name, value in noise.items() if not np.ndim(value)}
        shape = self.counts.shape
        return self._replace(**{name: np.broadcast_to(x, shape) for name, x in numbers.items()})

    def as_independent(self, power: float = 1.0) -> Pixels:
        """Independent pixels whose variance is raised by this `power` of the correlation.

        With a power of 1, their large sums have the variance that those of the real pixels have.
        """
        if not any(self.correlation.strides) and self.correlation.flat[0] == 1:
            return self
        factor, one = self.correlation**power, np.broadcast_to(1.0, self.counts.shape)
        return self._replace(gain=self.gain * factor, read=self.read * factor**0.5, correlation=one)


def as_pixels(
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    gain: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    read: ArrayLike = 0.0,
    correlation: ArrayLike = 1.0,
) -> Pixels:
    """Check everything that is given pixel by pixel, naming the first value that is wrong."""
    values = as_real("counts", counts)
    shape = values.shape
    ignored = np.asarray(False) if mask is None else as_mask(mask, shape)
    arrays = {"counts": counts, "trials": trials, "exposure": exposure, "background": background}
    for name, given in arrays.items():
        if given is not None and (gaps := missing(name, given)).any():
            ignored = ignored | broadcast(name, gaps, shape)

    def as_rates(name: str, values: ArrayLike, unchecked: Booleans) -> Floats:
        array = as_real(name, values)
        broadcast(name, array, shape)
        array = as_finite(name, np.where(unchecked, 0, array) if unchecked.any() else array)
        require(name, array, array >= 0, "non-negative")
        return broadcast(name, array, shape)

    zero, one, nothing = (np.broadcast_to(value, shape) for value in (0.0, 1.0, False))
    stray = as_rates(
        "background", background, ignored if np.ndim(background) else np.asarray(False)
    )
    left_out = np.broadcast_to(ignored, shape)
    if trials is not None:
        require("background", stray, stray < 1, "a probability below 1 when trials are given")
        values, pulses = binomial_data(counts, trials, ignored)
        lit = one if exposure is None else as_rates("exposure", exposure, ignored)
        if exposure is not None and not lit.all():
            require("counts", values, (lit > 0) | (stray > 0) | (values == 0), _UNLIT)
            values, pulses = values * (lit > 0), pulses * (lit > 0)
        return Pixels(values, pulses, stray, left_out, lit, zero, zero, one, nothing)
    lit = as_rates("exposure", 1.0 if exposure is None else exposure, ignored)
    if ignored.any():
        values = np.where(ignored, np.zeros((), values.dtype), values)
    if max(float(values.max()), -float(values.min())) > MAX_COUNT:
        require("counts", values, np.isfinite(values), "finite")
        require("counts", values, np.abs(values) <= MAX_COUNT, "at most 2**53")
    if not lit.all():  # the background may still be counted there, but says nothing of the scene
        possible = (lit > 0) | (stray > 0) | (values == 0) | np.any(offset) | np.any(read)
        require("counts", values, possible, _UNLIT)
        values = values * (lit > 0)
    noise = {"gain": gain, "offset": offset, "read": read, "correlation": correlation}
    maps = {name: broadcast(name, np.asarray(x), shape) for name, x in noise.items()}
    return Pixels(values, lit, stray, left_out, **maps, blank=nothing)


def require_counts(values: NDArray[Any]) -> None:
    """Refuse values that cannot be counts, and say what to give with them."""
    if not are_counts(values):
        advice = "unless the detector is described (noise=, or --gain)"
        require("counts", values, values >= 0, f"non-negative {advice}")
        require("counts", values, values == np.floor(values), f"whole numbers {advice}")


def are_counts(values: NDArray[Any]) -> bool:
    """Whether all the values are whole numbers, and none is negative."""
    return bool(
        values.min() >= 0 and (values.dtype.kind != "f" or np.all(values == np.floor(values)))
    )


def as_dispersion(dispersion: object) -> float:
    """A positive number, which may be infinite."""
    if isinstance(dispersion, float | np.floating) and dispersion == math.inf:
        return math.inf
    return as_number("dispersion", dispersion, positive=True)
