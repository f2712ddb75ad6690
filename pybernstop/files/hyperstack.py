"""Mapping an array's axes to the five axes of ImageJ and OME, and back again."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from pybernstop.files.measurement import Calibration
from pybernstop.inputs.axes import default_axes

HYPERSTACK_AXES = "TZCYX"

# The keys of two settings in a written file. The first gives the stored letter of each of the
# array's axes, in the array's order. The second gives the original letters, if the array had no Y
# or no X, as in an XZ section.
_ARRAY_AXES, _ARRAY_NAMES = "array_axes", "array_names"


def assign_axes(
    shape: tuple[int, ...], calibration: Calibration
) -> tuple[Calibration, dict[str, str]]:
    """The calibration with one of TZCYX for each axis, and the settings for `restore_axes`.

    Y and X are the plane that `reconstruct` takes. T, Z and C keep their letters, and other axes
    get the letters that are left.
    """
    if len(shape) > len(HYPERSTACK_AXES):
        raise ValueError(f"OME has five axes at most, not {len(shape)}: write .npz")
    names = calibration.axes if len(calibration.axes) == len(shape) else ""
    plane = calibration.signal_axes(volume=False) if names else None
    if plane is None or len(plane) < 2:
        plane, names = default_axes(shape), ""
    stored = {plane[0]: "Y", plane[1]: "X"}
    if not names and plane[1] < len(shape) - 1:
        stored[len(shape) - 1] = "C"
    stored = {names.index(axis): axis for axis in "TZC" if axis in names} | stored
    free = [axis for axis in "ZTC" if axis not in stored.values()][: len(shape) - len(stored)]
    free.sort(key=HYPERSTACK_AXES.index)
    axes = "".join(stored.get(index) or free.pop(0) for index in range(len(shape)))
    settings, moved = {_ARRAY_AXES: axes}, {}
    if names and names[plane[0]] + names[plane[1]] != "YX":
        settings[_ARRAY_NAMES], moved = names, dict(zip(names, axes, strict=True))
    steps = {moved.get(axis, axis): step for axis, step in calibration.without("H").steps.items()}
    return _drop_partial_channels(replace(calibration, axes=axes, steps=steps), shape), settings


def restore_axes(
    values: Any, calibration: Calibration, settings: Mapping[str, str]
) -> tuple[Any, Calibration]:
    """The array and its calibration as they were before `assign_axes`, if a file has `settings`."""
    axes = calibration.axes
    wanted = settings.get(_ARRAY_AXES, axes)
    if wanted != axes and set(axes) <= set(wanted):
        values, axes = rearrange(values, axes, wanted), wanted
    names = dict(zip(axes, settings.get(_ARRAY_NAMES, ""), strict=False)) if wanted == axes else {}
    steps = {names.get(axis, axis): step for axis, step in calibration.steps.items()}
    axes = "".join(names.get(axis, axis) for axis in axes)
    return values, _drop_partial_channels(
        replace(calibration, axes=axes, steps=steps), values.shape
    )


def rearrange(values: Any, axes: str, wanted: str) -> Any:
    """A view of `values` with its `axes` in the `wanted` order; new ones have length 1."""
    new = "".join(axis for axis in wanted if axis not in axes)
    return values[(None,) * len(new)].transpose([(new + axes).index(axis) for axis in wanted])


def central_piece(values: Any, kept: Container[int], side: int = 1024) -> Any:
    """The middle of a large array: up to `side` along `kept`, and one index of the others."""
    index = (
        slice(max(length - side, 0) // 2, (length + side) // 2) if axis in kept else length // 2
        for axis, length in enumerate(values.shape)
    )
    return values[*index]


def _drop_partial_channels(calibration: Calibration, shape: tuple[int, ...]) -> Calibration:
    """The calibration with the channels' names and colours only if every channel has one."""
    count = dict(zip(calibration.axes, shape, strict=False)).get("C", 0)
    names, colours = calibration.channels, calibration.colours
    return replace(
        calibration,
        channels=names if len(names) == count and all(names) else (),
        colours=colours if len(colours) == count else (),
    )
