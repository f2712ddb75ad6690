"""Writing float32 TIFF files, ImageJ's and OME's, with their axes, channels and pixel size."""

from __future__ import annotations

import re
import warnings
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import require
from pybernstop.files.measurement import Calibration, Steps
from pybernstop.files.tiff_reading import ARRAY_AXES, ARRAY_NAMES, OME_STEPS, rearrange
from pybernstop.inputs.axes import default_axes

_ORDER = "TZCYX"
_UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_STEP_KEYS = {"Z": "spacing", "T": "finterval"}
_OME_SPELLINGS = {"micron": "µm", "microns": "µm", "inch": "in", "sec": "s", "msec": "ms"}


class _Hyperstack(NamedTuple):
    """An array in the order TZCYX, with what describes it."""

    pixels: NDArray[np.float32]
    steps: Steps
    channels: list[str]
    settings: dict[str, str]


def write_imagej(stream: IO[bytes], values: NDArray[Any], calibration: Calibration) -> None:
    """An ImageJ hyperstack or, where that would lose axes and gain nothing, a plain stack."""
    from tifffile import TiffFile, imwrite

    pixels, bare = _float32(values), not calibration.steps and "C" not in calibration.axes
    if pixels.ndim > len(_ORDER) or (1 in pixels.shape[:-2] and bare):
        if calibration.steps:
            warnings.warn("ImageJ has five axes at most: the pixel size is not kept", stacklevel=3)
        axes = {"axes": calibration.axes} if len(calibration.axes) == pixels.ndim else {}
        imwrite(stream, pixels, photometric="minisblack", metadata=axes)
        return
    pixels, steps, channels, settings = _hyperstack(pixels, calibration)
    metadata: dict[str, Any] = {"axes": _ORDER + "S", "mode": "grayscale"}
    if channels:
        metadata["Labels"] = channels * pixels.shape[0] * pixels.shape[1]
    x, y = (1 / steps[axis][0] if axis in steps else 1.0 for axis in "XY")
    # Without the axis S, tifffile would take a width of 1 for the samples of a pixel.
    imwrite(stream, pixels[..., None], imagej=True, resolution=(x, y), metadata=metadata)
    settings |= {_UNIT_KEYS[axis]: unit for axis, (_, unit) in steps.items()}
    settings |= {key: repr(steps[axis][0]) for axis, key in _STEP_KEYS.items() if axis in steps}
    # These are added afterwards, as some versions of tifffile escape them and others do not.
    stream.seek(0)
    with TiffFile(stream, mode="r+") as file:
        description = file.pages.first.tags["ImageDescription"]
        description.overwrite(f"{description.value.rstrip()}\n{_lines(settings)}")


def write_ome(stream: IO[bytes], values: NDArray[Any], calibration: Calibration) -> None:
    """An OME-TIFF file with one image. Older versions of tifffile would not escape its XML."""
    from xml.etree.ElementTree import Element, SubElement, tostring

    from tifffile import imwrite

    if values.ndim > len(_ORDER):
        raise ValueError(f"OME-TIFF has five axes at most, not {values.ndim}: write .npz")
    pixels, steps, channels, settings = _hyperstack(_float32(values), calibration)
    sizes = {f"Size{axis}": str(size) for axis, size in zip(_ORDER, pixels.shape, strict=True)}
    for axis, (size, unit) in steps.items():
        unit = _OME_SPELLINGS.get(unit, re.sub("^[uμ]", "µ", unit))
        if re.fullmatch("[pnµm]?s|min|h" if axis == "T" else "[pnµmck]?m|Å|in|pixel", unit):
            sizes |= {OME_STEPS[axis]: repr(size), f"{OME_STEPS[axis]}Unit": unit}
        else:
            warnings.warn(f"OME has no unit {unit!r}: the step of {axis} is not kept", stacklevel=3)
    root = Element("OME", xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06")
    image = SubElement(root, "Image", ID="Image:0")
    SubElement(image, "Description").text = _lines(settings)
    block = SubElement(image, "Pixels", sizes, ID="Pixels:0", DimensionOrder="XYCZT", Type="float")
    for index in range(pixels.shape[2]):
        name = {"Name": re.sub(r"[\x00-\x1f]", " ", channels[index])} if channels else {}
        SubElement(block, "Channel", name, ID=f"Channel:0:{index}", SamplesPerPixel="1")
    SubElement(block, "TiffData", IFD="0", PlaneCount=str(pixels[..., 0, 0].size))
    xml = b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root)
    imwrite(stream, pixels, photometric="minisblack", description=xml, metadata=None)


def _float32(values: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        pixels = np.atleast_2d(values.astype(np.float32))
    kept = np.isinf(pixels) == np.isinf(values) if values.dtype.kind == "f" else pixels == values
    require("values", values, kept.reshape(values.shape), "within what float32 holds (write .npy)")
    return pixels


def _hyperstack(pixels: NDArray[np.float32], calibration: Calibration) -> _Hyperstack:
    """The planes are those that `reconstruct` takes, and other axes keep their letters."""
    names = calibration.axes if len(calibration.axes) == pixels.ndim else ""
    plane = calibration.signal_axes(volume=False) if names else None
    if plane is None or len(plane) < 2:
        plane, names = default_axes(pixels.shape), ""
    stored = {plane[0]: "Y", plane[1]: "X"}
    if not names and plane[1] < pixels.ndim - 1:
        stored[pixels.ndim - 1] = "C"
    stored = {names.index(axis): axis for axis in "TZC" if axis in names} | stored
    free = [axis for axis in "ZTC" if axis not in stored.values()][: pixels.ndim - len(stored)]
    free.sort(key=_ORDER.index)
    axes = "".join(stored.get(index) or free.pop(0) for index in range(pixels.ndim))
    settings, moved = {ARRAY_AXES: axes}, {}
    if names and names[plane[0]] + names[plane[1]] != "YX":  # as in an XZ section
        settings[ARRAY_NAMES], moved = names, dict(zip(names, axes, strict=True))
    steps = {moved.get(axis, axis): step for axis, step in calibration.without("H").steps.items()}
    pixels = rearrange(pixels, axes, _ORDER)
    channels = calibration.channels if len(calibration.channels) == pixels.shape[2] else ()
    return _Hyperstack(pixels, steps, list(channels), settings)


def _lines(settings: dict[str, str]) -> str:
    """ASCII lines of key=value, in which any text stays one value."""

    def escape(letter: re.Match[str]) -> str:
        return f"\\u{min(ord(letter[0]), 0xFFFD):04X}"

    unsafe = re.compile(r"[^ -~]|[\\=]")
    return "".join(f"{key}={unsafe.sub(escape, value)}\n" for key, value in settings.items())
