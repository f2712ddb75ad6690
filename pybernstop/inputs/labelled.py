"""xarray's named dimensions, on the way into `reconstruct` and out of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pybernstop.inputs.axes import image_axes, letters_of
from pybernstop.result import MAPS, Reconstruction


def is_labelled(values: object) -> bool:
    """Whether `values` is an ``xarray.DataArray``, found without importing xarray."""
    return hasattr(values, "dims") and hasattr(values, "variable")


def named_axes(counts: Any, axes: Any, *, volume: bool) -> Any:
    """The `axes` as numbers. By default they are Y and X, and for a `volume` Z or else T too."""
    if axes is None:
        letters = letters_of(counts.dims)
        long = [letter for letter, n in zip(letters, counts.shape, strict=True) if n > 1]
        found = image_axes(letters, long if volume else ())
        return found if len(found) > 1 else None
    if axes in counts.dims if isinstance(axes, str) else not isinstance(axes, Iterable):
        axes = [axes]
    return [counts.get_axis_num(axis) if isinstance(axis, str) else axis for axis in axes]


def aligned(name: str, values: Any, counts: Any) -> Any:
    """The array inside `values`, with the dimensions of `counts` in their order."""
    if not is_labelled(values):
        return values
    import xarray

    if not set(values.dims) <= set(counts.dims):
        raise ValueError(f"{name} has the dimensions {values.dims}, but counts has {counts.dims}")
    try:
        xarray.align(values, counts, join="exact", copy=False)
    except ValueError as error:
        raise ValueError(f"{name} does not have the coordinates of counts: {error}") from None
    return values.variable.set_dims(counts.dims).data


def relabelled(result: Reconstruction, counts: Any) -> Reconstruction:
    """The result with the dimensions, coordinates and attributes of `counts`.

    Not with its encoding, which would round the image to the counts' type when it is saved.
    """
    maps = {name: getattr(result, name) for name in MAPS if getattr(result, name) is not None}
    labels = counts.coords, counts.dims, counts.name
    for name, values in maps.items():
        maps[name] = type(counts)(values, *labels, {} if name == "ignored" else counts.attrs)
    return replace(result, **maps)
