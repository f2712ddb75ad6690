"""Writing float32 TIFF files, ImageJ's and OME's, with their axes, channels and pixel size."""

from __future__ import annotations

import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import require
from pybernstop._warnings import warn
from pybernstop.files.hyperstack import HYPERSTACK_AXES, assign_axes, rearrange
from pybernstop.files.measurement import Calibration, Steps, brightest_colour
from pybernstop.files.tiff_reading import OME_STEPS
from pybernstop.files.units import LENGTHS, TIMES, convert_step, unit_symbol

_UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_STEP_KEYS = {"Z": "spacing", "T": "finterval"}
# TIFF stores pixels per unit as a ratio of 32-bit integers, which bounds the size of a pixel.
_SMALLEST_STEP, _LARGEST_STEP = 1e-9, 1e9


def write_imagej(stream: IO[bytes], values: NDArray[Any], calibration: Calibration) -> None:
    """An ImageJ hyperstack or, where that would lose axes and gain nothing, a plain stack."""
    from tifffile import TiffFile, imwrite

    pixels = _as_float32(values)
    uncalibrated = not calibration.steps and "C" not in calibration.axes
    if pixels.ndim > len(HYPERSTACK_AXES) or (1 in pixels.shape[:-2] and uncalibrated):
        if calibration.steps:
            warn("ImageJ has five axes at most: the pixel size is not kept")
        axes = {"axes": calibration.axes} if len(calibration.axes) == pixels.ndim else {}
        imwrite(stream, pixels, photometric="minisblack", metadata=axes)
        return
    stored, settings = assign_axes(pixels.shape, calibration)
    pixels = rearrange(pixels, stored.axes, HYPERSTACK_AXES)
    steps = _choose_length_unit(stored.steps)
    mode = stored.display or ("composite" if stored.colours else "grayscale")
    metadata: dict[str, Any] = {"axes": HYPERSTACK_AXES + "S", "mode": mode}
    if stored.channels:
        metadata["Labels"] = [*stored.channels] * pixels.shape[0] * pixels.shape[1]
    if stored.colours:
        metadata["LUTs"] = [np.frombuffer(t, np.uint8).reshape(3, 256) for t in stored.colours]
    x, y = (1 / steps[axis][0] if axis in steps else 1.0 for axis in "XY")
    # Without the axis S, tifffile would take a width of 1 for the samples of a pixel.
    imwrite(stream, pixels[..., None], imagej=True, resolution=(x, y), metadata=metadata)
    settings |= {_UNIT_KEYS[axis]: unit for axis, (_, unit) in steps.items()}
    settings |= {key: repr(steps[axis][0]) for axis, key in _STEP_KEYS.items() if axis in steps}
    # These are added afterwards, as some versions of tifffile escape them and others do not.
    stream.seek(0)
    with TiffFile(stream, mode="r+") as file:
        description = file.pages.first.tags["ImageDescription"]
        description.overwrite(f"{description.value.rstrip()}\n{_format_settings(settings)}")


def write_ome(stream: IO[bytes], values: NDArray[Any], calibration: Calibration) -> None:
    """An OME-TIFF file with one image. Older versions of tifffile would not escape its XML."""
    from xml.etree.ElementTree import Element, SubElement, tostring

    from tifffile import imwrite

    pixels = _as_float32(values)
    stored, settings = assign_axes(pixels.shape, calibration)
    pixels = rearrange(pixels, stored.axes, HYPERSTACK_AXES)
    sizes = {f"Size{axis}": str(n) for axis, n in zip(HYPERSTACK_AXES, pixels.shape, strict=True)}
    for axis, (size, unit) in stored.steps.items():
        if (symbol := unit_symbol(unit)) in (TIMES if axis == "T" else (*LENGTHS, "pixel")):
            sizes |= {OME_STEPS[axis]: repr(size), f"{OME_STEPS[axis]}Unit": symbol}
        else:
            warn(f"OME has no unit {unit!r}: the step of {axis} is not kept")
    root = Element("OME", xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06")
    image = SubElement(root, "Image", ID="Image:0")
    SubElement(image, "Description").text = _format_settings(settings)
    block = SubElement(image, "Pixels", sizes, ID="Pixels:0", DimensionOrder="XYCZT", Type="float")
    for index in range(pixels.shape[2]):
        channel = SubElement(block, "Channel", ID=f"Channel:0:{index}", SamplesPerPixel="1")
        if stored.channels:
            channel.set("Name", re.sub(r"[\x00-\x1f]", " ", stored.channels[index]))
        if stored.colours:
            opaque = brightest_colour(stored.colours[index]) + b"\xff"
            channel.set("Color", str(int.from_bytes(opaque, signed=True)))
    SubElement(block, "TiffData", IFD="0", PlaneCount=str(pixels[..., 0, 0].size))
    xml = b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root)
    imwrite(stream, pixels, photometric="minisblack", description=xml, metadata=None)


def _as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        pixels = np.atleast_2d(values.astype(np.float32))
    kept = np.isinf(pixels) == np.isinf(values) if values.dtype.kind == "f" else pixels == values
    require("values", values, kept.reshape(values.shape), "within what float32 holds (write .npy)")
    return pixels


def _choose_length_unit(steps: Steps) -> Steps:
    """The steps, with all lengths in a more suitable unit if TIFF cannot hold the pixel size."""
    plane = [axis for axis in "XY" if axis in steps]
    if all(_SMALLEST_STEP < steps[axis][0] < _LARGEST_STEP for axis in plane):
        return steps
    for unit in "µm", "nm", "pm", "km":
        converted = {axis: convert_step(step, unit) for axis, step in steps.items()}
        if all(converted[a][1] == unit and 1e-3 <= converted[a][0] < _LARGEST_STEP for a in plane):
            return converted
    warn(f"TIFF cannot hold a pixel size of {steps[plane[0]]}, so it is not kept")
    return {axis: step for axis, step in steps.items() if axis not in plane}


def _format_settings(settings: dict[str, str]) -> str:
    """ASCII lines of key=value, in which any text stays one value."""

    def escape(letter: re.Match[str]) -> str:
        return f"\\u{min(ord(letter[0]), 0xFFFD):04X}"

    unsafe = re.compile(r"[^ -~]|[\\=]")
    return "".join(f"{key}={unsafe.sub(escape, value)}\n" for key, value in settings.items())
