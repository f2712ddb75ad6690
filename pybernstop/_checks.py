"""Validation of user input, done once where it enters the library."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.integer[Any]]
Booleans: TypeAlias = NDArray[np.bool_]
Seed: TypeAlias = "int | np.random.Generator | np.random.SeedSequence | None"

MAX_PIXELS = 2**31
MAX_COUNT = 2**53  # float64 holds every whole number up to this one


def require(name: str, values: NDArray[Any], good: Booleans, expected: str) -> None:
    """Raise a ``ValueError`` naming the first pixel of `values` that is not `good`."""
    if good.all():
        return
    pixel = tuple(int(i) for i in np.unravel_index(np.argmin(good), good.shape))
    value = np.broadcast_to(values, good.shape)[pixel].item()
    where = f"{name}[{', '.join(map(str, pixel))}]" if pixel else name
    raise ValueError(f"{name} must be {expected}, but {where} is {value}")


def check_size(name: str, shape: tuple[int, ...], most: int = MAX_PIXELS) -> None:
    """Refuse a shape that is empty or larger than the library's limit."""
    size = math.prod(shape)
    if size == 0:
        raise ValueError(f"{name} is empty: its shape is {shape}")
    if size > most:
        raise ValueError(f"{name} has shape {shape}, more than the limit of {most:,} pixels")


def as_real(name: str, values: ArrayLike) -> NDArray[Any]:
    """`values` as a plain array of its own real dtype, with masked entries read as 0."""
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array of numbers") from error
    if array.dtype.kind not in "buif":
        kind = array.dtype if array.ndim else type(values).__name__
        raise TypeError(f"{name} must hold real numbers, not {kind}")
    check_size(name, array.shape)
    return np.asarray(array.filled(0) if hasattr(array, "filled") else array)


def mask_of(values: object) -> Booleans:
    """Where `values` is masked: a scalar False for anything but a masked array."""
    return np.asarray(np.ma.getmask(values))  # type: ignore[call-overload]


def missing(name: str, values: ArrayLike) -> Booleans:
    """Where an array is masked or NaN: a scalar False if nowhere."""
    array = as_real(name, values)
    unknown = array.ndim and array.dtype.kind == "f" and np.isnan(array.min())
    return mask_of(values) | np.isnan(array) if unknown else mask_of(values)


def broadcast(name: str, values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """A view of `values` with the given shape, or an error that shows both shapes."""
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {values.shape}, which does not fit {shape}") from None


def as_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Booleans:
    """True where a pixel is to be ignored."""
    flags = broadcast("mask", as_real("mask", False if mask is None else mask), shape)
    require("mask", flags, (flags == 0) | (flags == 1), "True or False")
    return np.asarray(flags != 0)


def _check_whole(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "f":
        require(name, array, np.isfinite(array), "finite")
        require(name, array, array == np.floor(array), "whole numbers")
    if array.min() < 0:
        require(name, array, array >= 0, "non-negative")
    if float(array.max()) > MAX_COUNT:
        require(name, array, array <= MAX_COUNT, "at most 2**53")
    return array


def as_counts(name: str, values: ArrayLike) -> NDArray[np.int64]:
    """Whole non-negative numbers as a C-ordered int64 array."""
    return np.asarray(_check_whole(name, as_real(name, values)), dtype=np.int64, order="C")


def binomial_data(
    counts: ArrayLike, trials: ArrayLike, ignored: Booleans
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Checked arrays of one shape, each in its own dtype. The `ignored` get 0 of 0 trials."""
    detections = as_real("counts", counts)
    pulses = broadcast("trials", as_real("trials", trials), detections.shape)
    if ignored.any():
        detections, pulses = np.where(ignored, 0, detections), np.where(ignored, 0, pulses)
    detections, pulses = _check_whole("counts", detections), _check_whole("trials", pulses)
    require("counts", detections, detections <= pulses, "at most trials")
    return detections, pulses


def as_counts_and_trials(
    counts: ArrayLike, trials: ArrayLike
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Binomial data as C-ordered int64 arrays. A missing pixel gets 0 of 0 trials."""
    broadcast("trials", as_real("trials", trials), as_real("counts", counts).shape)
    k, m = binomial_data(counts, trials, missing("counts", counts) | missing("trials", trials))
    return np.asarray(k, np.int64, order="C"), np.asarray(m, np.int64, order="C")


def as_finite(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """Finite numbers as a C-ordered float64 array."""
    array = np.asarray(as_real(name, values), dtype=np.float64, order="C")
    require(name, array, np.isfinite(array), "finite")
    return array


def as_probabilities(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """Numbers in [0, 1] as a C-ordered float64 array."""
    array = np.asarray(as_real(name, values), dtype=np.float64, order="C")
    require(name, array, (array >= 0) & (array <= 1), "between 0 and 1")
    return array


def as_number(
    name: str, value: object, *, positive: bool = False, below: float = math.inf
) -> float:
    """One finite number that is non-negative (or `positive`) and less than `below`."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (0 < number < below or (number == 0 and not positive)):
        sign = "positive" if positive else "non-negative"
        limit = "finite" if below == math.inf else f"less than {below:g}"
        raise ValueError(f"{name} must be {sign} and {limit}, not {value}")
    return number


def as_whole(name: str, value: object, *, least: int = 0, most: int = MAX_COUNT) -> int:
    """One whole number from `least` to `most`."""
    number = as_number(name, value)
    if not (number.is_integer() and least <= number <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value}")
    return int(number)


def as_solver_limits(tol: object, max_iter: object) -> tuple[float, int]:
    """The tolerance and the number of iterations at which a solve stops."""
    return as_number("tol", tol, positive=True), as_whole("max_iter", max_iter, least=1)


def as_shape(shape: object, most: int = MAX_PIXELS) -> tuple[int, ...]:
    """The one to three lengths of a signal that has at `most` so many pixels."""
    given = shape if isinstance(shape, Iterable) else [shape]
    lengths = tuple(as_whole("shape", length, least=1) for length in given)
    if not 1 <= len(lengths) <= 3:
        raise ValueError(f"shape must have one to three lengths, not {lengths}")
    check_size("the signal", lengths, most)
    return lengths


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a `value` that is not one of the `choices`, and list them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
