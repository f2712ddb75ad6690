"""Writing float32 TIFF files that ImageJ opens with their axes and pixel size."""

from __future__ import annotations

import re
import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import require
from pybernstop.files.measurement import Calibration
from pybernstop.files.tiff_reading import ARRAY_AXES, rearrange

_IMAGEJ_ORDER = "TZCYX"
_UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_STEP_KEYS = {"Z": "spacing", "T": "finterval"}


def write_tiff(stream: IO[bytes], values: NDArray[Any], calibration: Calibration) -> None:
    """An ImageJ hyperstack or, where that would lose axes and gain nothing, a plain stack."""
    from tifffile import imwrite

    with np.errstate(over="ignore"):
        pixels = np.atleast_2d(values.astype(np.float32))
    kept = np.isinf(pixels) == np.isinf(values) if values.dtype.kind == "f" else pixels == values
    require("values", values, kept.reshape(values.shape), "within what float32 holds (write .npy)")
    steps = calibration.steps
    if pixels.ndim > len(_IMAGEJ_ORDER) or (1 in pixels.shape[:-2] and not steps):
        if steps:
            warnings.warn("ImageJ has five axes at most: the pixel size is not kept", stacklevel=3)
        metadata = {"axes": calibration.axes} if len(calibration.axes) == pixels.ndim else {}
        imwrite(stream, pixels, photometric="minisblack", metadata=metadata)
        return
    axes = _imagej_axes(calibration.axes, pixels.ndim)
    metadata = {"axes": _IMAGEJ_ORDER + "S", ARRAY_AXES: axes}
    metadata |= {_UNIT_KEYS[axis]: _escaped(unit) for axis, (_, unit) in steps.items()}
    metadata |= {key: repr(steps[axis][0]) for axis, key in _STEP_KEYS.items() if axis in steps}
    x, y = (1 / steps[axis][0] if axis in steps else 1.0 for axis in "XY")
    # All six axes are spelt out, or tifffile would take a width of 1 for the samples of a pixel.
    pixels = rearrange(pixels, axes, metadata["axes"])
    imwrite(stream, pixels, imagej=True, resolution=(x, y), metadata=metadata)


def _imagej_axes(axes: str, dimensions: int) -> str:
    """`axes` with each letter that ImageJ lacks replaced by one that is free."""
    if len(axes) != dimensions or axes.count("Y") != 1 or axes.count("X") != 1:
        axes = "?" * (dimensions - 2) + "YX"
    known = [axis if axis in _IMAGEJ_ORDER and axes.count(axis) == 1 else None for axis in axes]
    free = [axis for axis in "ZTC" if axis not in known][: known.count(None)]
    free.sort(key=_IMAGEJ_ORDER.index)
    return "".join(axis or free.pop(0) for axis in known)


def _escaped(text: str) -> str:
    """Text that stays one value in ImageJ's header, which is ASCII with a setting on each line."""
    return re.sub(r"[^ -~]|[\\=]", lambda match: f"\\u{min(ord(match[0]), 0xFFFD):04X}", text)
