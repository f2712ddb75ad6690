"""Which axes of an array form one signal, judged by their names or else by their lengths.

A signal is one line, image or volume that is processed on its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pybernstop._threads import thread_map

Outcome = TypeVar("Outcome")

UNKNOWN = "Q"  # the letter for an axis that has no name, as in tifffile
_LETTERS = {letter: letter.upper() for letter in "xyztch"} | {"time": "T", "channel": "C"}


def letters_of(dimensions: Iterable[object]) -> str:
    """A letter for each named dimension: X, Y, Z, T, C, H for arrival time, or Q for any other."""
    return "".join(_LETTERS.get(str(name).lower(), UNKNOWN) for name in dimensions)


def wants_volume(psf: Any, method: str | None = None) -> bool:
    """Whether a signal has a third axis: with a 3-D PSF, or with the method "auto" and no PSF."""
    return method == "auto" if psf is None else np.squeeze(np.asarray(psf)).ndim == 3


def image_axes(letters: str, joinable: Container[str] = ()) -> tuple[int, ...]:
    """The positions of Y and X, preceded by that of Z or else of T, if that axis is `joinable`.

    If Y or X is missing, as in an XZ section, Z or T is used in its place.

    Examples
    --------
    >>> image_axes("TZCYX"), image_axes("TZCYX", "T"), image_axes("CZX")
    ((3, 4), (0, 3, 4), (1, 2))
    """
    known = [letter for letter in "TZYX" if letter in letters]
    third = [letter for letter in known[:-2] if letter in joinable][-1:]
    return tuple(map(letters.index, third + known[-2:]))


def default_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The last two axes, unless the last is so short that it must hold channels."""
    channels = len(shape) > 2 and shape[-1] <= 4 and min(shape[-3:-1]) >= 16
    return tuple(range(len(shape) - channels))[-2:]


def frame_axis(shape: tuple[int, ...]) -> int:
    """The axis of frames in a volume without names: the first, unless the last is far shorter.

    Examples
    --------
    >>> frame_axis((20, 480, 640)), frame_axis((480, 640, 20)), frame_axis((1000, 128, 32))
    (0, 2, 0)
    """
    first, middle, last = shape
    return 2 if 2 * last <= min(first, middle) and middle / last > first / middle else 0


class Stack:
    """An array of shape `whole`, seen as separate signals that each extend along its `axes`.

    Attributes
    ----------
    shape, letters
        The lengths of one signal's axes, and their letters.
    outer, outer_letters
        The same for the other axes, which index the signals.
    count
        The number of signals.
    """

    def __init__(self, whole: tuple[int, ...], axes: int | Sequence[int] | None, letters: str = ""):
        if not whole:
            raise ValueError("expected an array of pixels, not a single number")
        if not all(length > 0 for length in whole):  # Dask has NaN for a length it does not know
            raise ValueError(f"counts is empty, or of unknown size: its shape is {whole}")
        usual = default_axes(whole)
        axes = usual if axes is None else axes
        if np.asarray(axes).dtype.kind == "U":
            raise ValueError(f"axes must be numbers, not {axes!r}: only an xarray's have names")
        self.whole, self.axes = whole, normalize_axis_tuple(axes, len(whole), "axes")
        if not 1 <= len(self.axes) <= 3:
            raise ValueError(f"axes must name one, two or three axes, not {len(self.axes)}")
        others = [axis for axis in range(len(whole)) if axis not in self.axes]
        letters = letters or (UNKNOWN * (usual[-1] + 1)).ljust(len(whole), "C")
        self.shape = tuple(whole[axis] for axis in self.axes)
        self.letters = "".join(letters[axis] for axis in self.axes)
        self.outer = tuple(whole[axis] for axis in others)
        self.outer_letters = "".join(letters[axis] for axis in others)
        self.count = math.prod(self.outer)
        self.order = (*others, *self.axes)

    def split(self, values: ArrayLike) -> NDArray[Any]:
        """A view of `values` in which an index into `outer` picks one signal."""
        array = np.asarray(values)
        if array.shape != self.whole:
            array = np.broadcast_to(array, self.whole)
        return array.transpose(self.order)

    def join(self, signals: ArrayLike | Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        """The signals, in the order of `map`, as one array laid out like the original."""
        if isinstance(signals, Sequence) and len(signals) == 1:
            signals = signals[0]  # saves a copy
        array = np.asarray(signals, dtype).reshape(self.outer + self.shape)
        return np.ascontiguousarray(array.transpose(np.argsort(self.order)))

    @property
    def may_differ(self) -> bool:
        """Whether the signals could have different detectors, along an axis that has no name."""
        axes = zip(self.outer_letters, self.outer, strict=True)
        return any(letter == UNKNOWN and length > 1 for letter, length in axes)

    @property
    def channels(self) -> tuple[int, ...]:
        """`outer`, with 1 for every axis but those of channels (C) and arrival times (H)."""
        axes = zip(self.outer_letters, self.outer, strict=True)
        return tuple(length if letter in "CH" else 1 for letter, length in axes)

    def list_channels(self) -> Iterator[tuple[tuple[Any, ...], tuple[int, ...]]]:
        """For each channel, an index into `outer` of all its signals, and of the middle one."""
        for place in np.ndindex(self.channels):
            axes = zip(place, self.channels, self.outer, strict=True)
            index = tuple(i if own == length else slice(length) for i, own, length in axes)
            yield index, tuple(i if isinstance(i, int) else i.stop // 2 for i in index)

    def map(
        self, function: Callable[[tuple[int, ...], int], Outcome], workers: int
    ) -> list[Outcome]:
        """`function` of each signal's index and of the number of threads that it may use."""
        threads = max(workers // self.count, 1)
        indices = list(np.ndindex(self.outer))
        return thread_map(lambda index: function(index, threads), indices, workers)
