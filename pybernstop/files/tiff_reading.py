"""Reading TIFF files: plain, ImageJ, OME and Zeiss LSM."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._extras import import_extra
from pybernstop.files.hyperstack import restore_axes
from pybernstop.files.logs import raise_logged_errors
from pybernstop.files.measurement import (
    COLOUR_REFUSAL,
    Calibration,
    Entries,
    Entry,
    Measurement,
    known_steps,
    lookup_table,
)
from pybernstop.inputs.axes import UNKNOWN

OME_STEPS = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}

_MICROMETRES = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}  # in each ResolutionUnit
_CENTIMETRE = 3
_UNCALIBRATED_DPI = (1, 72, 96)  # what programs write when they know no pixel size
_GREY_OR_LOOKUP = (0, 1, 3)  # PhotometricInterpretation; ImageJ saves a lookup table as a palette
_SIGNED_OFFSET = -32768


@contextmanager
def open_tiff(path: Path) -> Iterator[Entries]:
    """The file's series, by number, thumbnails aside."""
    from tifffile import TiffFile

    with raise_logged_errors("tifffile"), TiffFile(path) as file:
        yield {
            str(index): Entry(series.shape, partial(_load_series, file, series, index))
            for index, series in enumerate(file.series)
            if index == 0 or not series.keyframe.is_reduced
        }


def _load_series(file: Any, series: Any, index: int) -> Measurement:
    page = series.keyframe
    # Zeiss marks any channels as RGB, and no colour has more than four samples.
    if page.photometric not in _GREY_OR_LOOKUP and page.samplesperpixel <= 4 and not file.is_lsm:
        raise ValueError(f'{COLOUR_REFUSAL} (from tifffile, with photometric="minisblack")')
    sources = _check_complete(file, series)
    values, axes = _decode(series), series.axes.replace("S", "C").replace("I", UNKNOWN)
    if file.is_lsm:
        calibration, settings = _describe_lsm(file, series), dict[str, str]()
    else:
        calibration, settings = _describe_imagej(file, page)
    if file.is_ome:  # Micro-Manager writes both kinds of metadata
        calibration, settings = _describe_ome(file, index, calibration)
    function = [float(settings.get(key, "nan")) for key in ("cf", "c0", "c1")]
    if values.dtype == np.uint16 and function == [0, _SIGNED_OFFSET, 1]:
        values = values.astype(np.int32) + _SIGNED_OFFSET  # how ImageJ stores signed 16-bit data
    values, calibration = restore_axes(values, replace(calibration, axes=axes), settings)
    return Measurement(values, None, calibration, sources)


def _check_complete(file: Any, series: Any) -> tuple[Path, ...]:
    """Refuse gaps in the series, which tifffile fills with 0, and give the files that hold it."""
    if series.dataoffset is not None:  # one block, perhaps with a single page to describe it
        ends = [(series.keyframe.parent, series.dataoffset + series.nbytes)]
    elif any(page is None for page in series):
        raise ValueError("some of its planes are missing; keep all the files of a set together")
    else:
        spans = ((page.parent, page.dataoffsets, page.databytecounts) for page in series)
        ends = [(part, max(np.add(at, sizes), default=math.inf)) for part, at, sizes in spans]
    if _lacks_pages(file, series) or any(end > part.filehandle.size for part, end in ends):
        raise ValueError("it is truncated")
    return tuple(sorted({Path(part.filehandle.path) for part, _ in ends}))


def _lacks_pages(file: Any, series: Any) -> bool:
    """Whether ImageJ counted more planes than there are, or the last page points to another."""
    if file.is_imagej and not file.is_ome:
        plane = series.keyframe.imagelength * series.keyframe.imagewidth
        return bool(file.imagej_metadata.get("images", 1) * plane > series.size)
    if (pointer := file.pages.next_page_offset) is None:
        return False
    file.filehandle.seek(pointer)
    return bool(file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize))


def _decode(series: Any) -> NDArray[Any]:
    from tifffile import TIFF

    if series.keyframe.compression not in TIFF.DECOMPRESSORS:
        import_extra("imagecodecs", "codecs")
    try:
        return np.asarray(series.asarray())
    except Exception as error:  # predictors, packed bits and Zstandard need codecs too
        if isinstance(error, ImportError) or "imagecodecs" in str(error):
            import_extra("imagecodecs", "codecs")
        raise


def _parse_settings(text: str) -> dict[str, str]:
    """Lines of key=value, with ImageJ's escapes. Versions of tifffile differ in undoing them."""

    def unescape(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)) if escape[1] else escape[2]

    # Programs that escape a letter beyond ASCII for tifffile can have it escaped again.
    escapes = re.compile(r"\\(?:(?:u005C|\\)(?=u(?!00[0-7])))?u([0-9A-Fa-f]{4})|\\(.)")
    pairs = (line.partition("=") for line in text.splitlines())
    return {key: escapes.sub(unescape, value.strip()) for key, _, value in pairs}


def _convert_resolution(
    page: Any, scale: float, units: tuple[str, str]
) -> dict[str, tuple[float, str]]:
    along = zip("XY", page.resolution, units, strict=True)
    return {axis: (scale / pixels, unit) for axis, pixels, unit in along if pixels}


def _read_resolution_tags(page: Any) -> dict[str, tuple[float, str]]:
    scale = _MICROMETRES.get(page.resolutionunit)
    if scale is None or (scale == _MICROMETRES[2] and page.resolution[0] in _UNCALIBRATED_DPI):
        return {}
    return _convert_resolution(page, scale, ("µm", "µm"))


def _describe_imagej(file: Any, page: Any) -> tuple[Calibration, dict[str, str]]:
    """ImageJ's calibration and settings or, of a plain file, the resolution alone."""
    given, metadata = _parse_settings(page.imagej_description or ""), file.imagej_metadata or {}
    unit, steps = given.get("unit", "pixel"), _read_resolution_tags(page)
    # ImageJ's unit replaces the inch, which is only TIFF's default, but not the centimetre.
    if "unit" in given and page.resolutionunit != _CENTIMETRE:
        steps = _convert_resolution(page, 1.0, (unit, given.get("yunit", unit)))
    steps["Z"] = float(given.get("spacing", 0)), given.get("zunit", unit)
    steps["T"] = float(given.get("finterval", 0)), given.get("tunit", "s")
    # Each plane has a label. If they repeat with the channels, they are the channels' names.
    labels = np.ravel(metadata.get("Labels", [])).tolist()
    names = labels[: int(given.get("channels", 1))]
    names = names if names and labels == names * (len(labels) // len(names)) else []
    colours = tuple(map(bytes, np.reshape(metadata.get("LUTs", []), (-1, 3 * 256))))
    mode = given.get("mode", "")
    display = "" if mode == "grayscale" and not colours else mode
    calibration = Calibration(
        steps=known_steps(steps), channels=tuple(names), colours=colours, display=display
    )
    return calibration, given


def _describe_ome(file: Any, index: int, known: Calibration) -> tuple[Calibration, dict[str, str]]:
    """What is `known`, updated from the OME-XML, and the settings in its description."""
    from xml.etree.ElementTree import Element, fromstring

    images, steps = fromstring(file.ome_metadata).findall("{*}Image"), dict(known.steps)
    image = images[index] if index < len(images) else Element("Image")
    for pixels in image.findall("{*}Pixels"):
        for axis, key in OME_STEPS.items():
            if size := pixels.get(key):
                steps[axis] = float(size), pixels.get(f"{key}Unit", "s" if axis == "T" else "µm")
    channels = image.findall("{*}Pixels/{*}Channel")
    names = tuple(channel.get("Name", "") for channel in channels)
    # A colour is a signed integer whose bytes are red, green, blue and opacity.
    numbers = [int(colour) % 2**32 for channel in channels if (colour := channel.get("Color"))]
    colours = tuple(lookup_table(number.to_bytes(4)[:3]) for number in numbers) or known.colours
    calibration = replace(known, steps=known_steps(steps), channels=names, colours=colours)
    return calibration, _parse_settings(image.findtext("{*}Description", ""))


def _describe_lsm(file: Any, series: Any) -> Calibration:
    given = file.lsm_metadata
    steps = {axis: (1e6 * given[f"VoxelSize{axis}"], "µm") for axis in "XYZ"}
    steps["T"] = given.get("TimeIntervall", 0), "s"
    channels = given.get("ChannelColors") or {}
    return Calibration(
        steps=known_steps({axis: steps[axis] for axis in steps if axis in series.axes}),
        channels=channels.get("ColorNames", ()),
        colours=tuple(lookup_table(colour[:3]) for colour in channels.get("Colors", ())),
    )
