"""An array seen as a stack of independent signals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pybernstop._threads import thread_map
from pybernstop.inputs.axes import default_axes

Outcome = TypeVar("Outcome")


class Stack:
    """Signals of one `shape` along the `axes` of an array, whose other axes have shape `outer`."""

    def __init__(self, whole: tuple[int, ...], axes: int | Sequence[int] | None):
        if not whole:
            raise ValueError("expected an array of pixels, not a single number")
        if not all(length > 0 for length in whole):  # Dask has NaN for a length it does not know
            raise ValueError(f"counts is empty, or of unknown size: its shape is {whole}")
        axes = default_axes(whole) if axes is None else axes
        if np.asarray(axes).dtype.kind == "U":
            raise ValueError(f"axes must be numbers, not {axes!r}: only an xarray's have names")
        self.whole, self.axes = whole, normalize_axis_tuple(axes, len(whole), "axes")
        if not 1 <= len(self.axes) <= 3:
            raise ValueError(f"axes must name one, two or three axes, not {len(self.axes)}")
        self.shape = tuple(whole[axis] for axis in self.axes)
        self.outer = tuple(n for axis, n in enumerate(whole) if axis not in self.axes)
        self.count = math.prod(self.outer)
        self._order = [*(axis for axis in range(len(whole)) if axis not in self.axes), *self.axes]

    def split(self, values: ArrayLike) -> NDArray[Any]:
        """A view of `values` in which an index into `outer` picks one signal."""
        array = np.asarray(values)
        if array.shape != self.whole:
            array = np.broadcast_to(array, self.whole)
        return array.transpose(self._order)

    def join(self, signals: ArrayLike | Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        """The signals, in the order of `map`, as one array laid out like the original."""
        if isinstance(signals, Sequence) and len(signals) == 1:
            signals = signals[0]  # saves a copy
        array = np.asarray(signals, dtype).reshape(self.outer + self.shape)
        return np.ascontiguousarray(array.transpose(np.argsort(self._order)))

    @property
    def series(self) -> int:
        """The outer axis along which signals may be repeats: the first that has several."""
        return int(np.argmax(np.greater(self.outer, 1)))

    def neighbour(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """The index of the next signal in the series or, for the last, of the one before."""
        place = index[self.series]
        place += 1 if place + 1 < self.outer[self.series] else -1
        return (*index[: self.series], place, *index[self.series + 1 :])

    def map(
        self, function: Callable[[tuple[int, ...], int], Outcome], workers: int
    ) -> list[Outcome]:
        """`function` of each signal's index and of the threads that are left for it to use."""
        threads = max(workers // self.count, 1)
        indices = list(np.ndindex(self.outer))
        return thread_map(lambda index: function(index, threads), indices, workers)
