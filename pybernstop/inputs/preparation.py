"""Matching a function's arrays to its counts by the names of their axes, and naming its results.

An array has named axes if it is an ``xarray.DataArray``, or a `Named` array from a file. Any other
array is matched by position, as NumPy broadcasts it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import as_real
from pybernstop.inputs.axes import Stack, frame_axis, image_axes, letters_of
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels, as_pixels

Axes: TypeAlias = int | str | Sequence[int | str] | None


@dataclass(frozen=True, eq=False)
class Named:
    """An array with a name for each axis, for callers that do not have xarray."""

    data: Any
    dims: tuple[Hashable, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.data, dtype, copy=copy)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A function's arrays, with their axes in the order of its counts.

    Attributes
    ----------
    arrays
        NumPy or Dask arrays or numbers, by the name of their argument. `pixels` checks the values.
    stack
        Which axes form one signal.
    given
        The counts as the user gave them.
    """

    arrays: dict[str, Any]
    stack: Stack
    given: Any

    @property
    def lazy(self) -> bool:
        """Whether the counts are a Dask array."""
        return _is_lazy(self.arrays["counts"])

    def pixels(self) -> Pixels:
        """The checked values, in memory. An index into ``stack.outer`` picks one signal."""
        return Pixels(*map(self.stack.split, as_pixels(**self.arrays)))

    def match_psf(self, psf: Any) -> Any:
        """The PSF, with its axes in the order of a signal's if it has the same names for them."""
        if has_names(psf) and has_names(self.given):
            own, names = psf.dims, self.given.dims
            wanted = [own.index(names[axis]) for axis in self.stack.axes if names[axis] in own]
            return np.moveaxis(np.asarray(psf.data), wanted, range(-len(wanted), 0))
        return psf

    def label_map(self, values: NDArray[Any], *, attributes: bool = True) -> NDArray[Any]:
        """`values`, which have the shape of the counts, as an xarray if the counts were one.

        The encoding is not copied, because it would round the values when they are saved.
        """
        if not _is_xarray(self.given):
            return values
        given = self.given
        attrs = given.attrs if attributes else {}
        return cast(
            "NDArray[Any]", type(given)(values, given.coords, given.dims, given.name, attrs)
        )

    def label_signal(self, values: NDArray[Any]) -> NDArray[Any]:
        """`values`, which have the shape of one signal, as an xarray if the counts were one."""
        if not _is_xarray(self.given):
            return values
        dims = [self.given.dims[axis] for axis in self.stack.axes]
        coords = {name: x for name, x in self.given.coords.items() if set(x.dims) <= set(dims)}
        labelled = type(self.given)(values, coords, dims)
        return cast("NDArray[Any]", labelled.transpose(*self.given.dims, missing_dims="ignore"))


def prepare(
    counts: Any,
    axes: Axes = None,
    *,
    volume: bool = False,
    frames_first: bool = False,
    noise: Noise | None = None,
    **others: Any,
) -> Prepared:
    """Match the `others` and the maps of the `noise` to the `counts`, and find a signal's axes.

    Parameters
    ----------
    axes
        Those of one signal, by number or by name. By default they are Y and X.
    volume
        Whether the default axes also include Z, or else T.
    frames_first
        Whether to put the axis of frames first, in a signal that has three unnamed axes.
    """
    arrays = {"counts": counts, **others, **dict(noise.items() if noise else ())}
    arrays = {name: match_axes(name, values, counts) for name, values in arrays.items()}
    whole, letters = shape_of("counts", counts), axis_letters(counts)
    if axes is None:
        long = [letter for letter, length in zip(letters, whole, strict=False) if length > 1]
        found = image_axes(letters, long if volume else ())
        axes = found if len(found) > 1 else None
    stack = Stack(whole, axis_numbers(axes, counts), letters)
    if frames_first and len(stack.axes) == 3 and not set(stack.letters) & set("TZ"):
        stack = Stack(whole, np.roll(stack.axes, -frame_axis(stack.shape)).tolist(), letters)
    return Prepared(arrays, stack, counts)


def has_names(values: object) -> bool:
    """Whether an array has named axes."""
    return isinstance(values, Named) or _is_xarray(values)


def axis_letters(values: Any) -> str:
    """A letter for each axis of an array, or "" if it has no names."""
    return letters_of(values.dims) if has_names(values) else ""


def shape_of(name: str, values: Any) -> tuple[int, ...]:
    """The shape of an array of numbers, found without loading a Dask array."""
    array = values.data if has_names(values) else values
    return tuple((array if _is_lazy(array) else as_real(name, array)).shape)


def axis_numbers(axes: Axes, counts: Any) -> Any:
    """The `axes`, with each name replaced by the number of that axis of `counts`."""
    if axes is None or not has_names(counts):
        return axes
    single = axes in counts.dims if isinstance(axes, str) else not isinstance(axes, Iterable)
    given: Any = [axes] if single else axes
    if unknown := [axis for axis in given if isinstance(axis, str) and axis not in counts.dims]:
        raise ValueError(f"axes names {unknown[0]!r}, but counts has the dimensions {counts.dims}")
    return [counts.dims.index(axis) if isinstance(axis, str) else axis for axis in given]


def find_axes(name: str, values: Any, counts: Any) -> list[int]:
    """For each named axis of `values`, the number of the axis of `counts` that has its name."""
    if not set(values.dims) <= set(counts.dims):
        raise ValueError(f"{name} has the dimensions {values.dims}, but counts has {counts.dims}")
    return [counts.dims.index(dimension) for dimension in values.dims]


def match_axes(name: str, values: Any, counts: Any) -> Any:
    """The plain array inside `values`, arranged so that it broadcasts against `counts`."""
    if not has_names(values):
        return values
    if not has_names(counts) or values is counts:
        return values.data
    places = find_axes(name, values, counts)
    if _is_xarray(values) and _is_xarray(counts):
        import xarray

        try:
            xarray.align(values, counts, join="exact", copy=False)
        except ValueError as error:
            raise ValueError(f"{name} does not have the coordinates of counts: {error}") from None
    widened = values.data[(..., *[None] * (len(counts.dims) - len(places)))]
    return np.moveaxis(widened, range(len(places)), places) if places else values.data


def _is_lazy(values: object) -> bool:
    return hasattr(values, "__dask_graph__") and hasattr(values, "shape")


def _is_xarray(values: object) -> bool:
    """Whether `values` is an ``xarray.DataArray``, found without importing xarray."""
    return hasattr(values, "dims") and hasattr(values, "variable")
