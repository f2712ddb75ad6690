"""Reading TIFF files: plain, ImageJ, OME and Zeiss LSM."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pybernstop._extras import import_extra
from pybernstop.files.logs import damage_refused
from pybernstop.files.measurement import (
    COLOUR,
    Calibration,
    Entries,
    Entry,
    Measurement,
    Steps,
    known_steps,
)
from pybernstop.inputs.axes import UNKNOWN

Metadata: TypeAlias = tuple[Steps, list[str], dict[str, str]]  # with channel names and settings

# ImageJ and OME put axes in their own order. These settings give the array's order, by the letters
# that are stored, and the array's own letters if it had no Y or X.
ARRAY_AXES, ARRAY_NAMES = "array_axes", "array_names"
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

    with damage_refused("tifffile"), TiffFile(path) as file:
        yield {
            str(index): Entry(series.shape, partial(_load, file, series, index))
            for index, series in enumerate(file.series)
            if index == 0 or not series.keyframe.is_reduced
        }


def rearrange(values: NDArray[Any], axes: str, wanted: str) -> NDArray[Any]:
    """A view of `values` with its `axes` in the `wanted` order; new ones have length 1."""
    new = "".join(axis for axis in wanted if axis not in axes)
    return values[(None,) * len(new)].transpose([(new + axes).index(axis) for axis in wanted])


def _load(file: Any, series: Any, index: int) -> Measurement:
    page = series.keyframe
    # Zeiss marks any channels as RGB, and no colour has more than four samples.
    if page.photometric not in _GREY_OR_LOOKUP and page.samplesperpixel <= 4 and not file.is_lsm:
        raise ValueError(f'{COLOUR} (from tifffile, with photometric="minisblack")')
    sources = _files_of(file, series)
    values, axes = _decode(series), series.axes.replace("S", "C").replace("I", UNKNOWN)
    describe = _lsm if file.is_lsm else partial(_ome, index=index) if file.is_ome else _imagej
    steps, channels, settings = describe(file, series)
    function = [float(settings.get(key, "nan")) for key in ("cf", "c0", "c1")]
    if values.dtype == np.uint16 and function == [0, _SIGNED_OFFSET, 1]:
        values = values.astype(np.int32) + _SIGNED_OFFSET  # how ImageJ stores signed 16-bit data
    wanted = settings.get(ARRAY_AXES, axes)
    if wanted != axes and set(axes) <= set(wanted):
        values, axes = rearrange(values, axes, wanted), wanted
    names = dict(zip(wanted, settings.get(ARRAY_NAMES, ""), strict=False)) if wanted == axes else {}
    steps = {names.get(axis, axis): step for axis, step in known_steps(steps).items()}
    named = "C" in axes and len(channels) == values.shape[axes.index("C")] and all(channels)
    axes = "".join(names.get(axis, axis) for axis in axes)
    return Measurement(
        values, None, Calibration(axes, steps, channels=(*channels,) * named), sources
    )


def _files_of(file: Any, series: Any) -> tuple[Path, ...]:
    """The files that hold the series, once it is seen to be whole: tifffile fills gaps with 0."""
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


def _settings(text: str) -> dict[str, str]:
    """Lines of key=value, with ImageJ's escapes. Versions of tifffile differ in undoing them."""

    def letter(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)) if escape[1] else escape[2]

    # Programs that escape a letter beyond ASCII for tifffile can have it escaped again.
    escapes = re.compile(r"\\(?:(?:u005C|\\)(?=u(?!00[0-7])))?u([0-9A-Fa-f]{4})|\\(.)")
    pairs = (line.partition("=") for line in text.splitlines())
    return {key: escapes.sub(letter, value.strip()) for key, _, value in pairs}


def _pixel_steps(page: Any, scale: float, units: tuple[str, str]) -> dict[str, tuple[float, str]]:
    along = zip("XY", page.resolution, units, strict=True)
    return {axis: (scale / pixels, unit) for axis, pixels, unit in along if pixels}


def _tag_steps(page: Any) -> dict[str, tuple[float, str]]:
    scale = _MICROMETRES.get(page.resolutionunit)
    if scale is None or (scale == _MICROMETRES[2] and page.resolution[0] in _UNCALIBRATED_DPI):
        return {}
    return _pixel_steps(page, scale, ("µm", "µm"))


def _imagej(file: Any, series: Any) -> Metadata:
    """ImageJ's metadata or, of a plain file, the resolution alone."""
    page, given = series.keyframe, _settings(series.keyframe.imagej_description or "")
    unit, steps = given.get("unit", "pixel"), _tag_steps(page)
    # ImageJ's unit overrules the inch, which is only TIFF's default, but not the centimetre.
    if "unit" in given and page.resolutionunit != _CENTIMETRE:
        steps = _pixel_steps(page, 1.0, (unit, given.get("yunit", unit)))
    steps["Z"] = float(given.get("spacing", 0)), given.get("zunit", unit)
    steps["T"] = float(given.get("finterval", 0)), given.get("tunit", "s")
    # Each plane has a label. Those that repeat with the channel are its name.
    labels = np.ravel((file.imagej_metadata or {}).get("Labels", [])).tolist()
    names = labels[: int(given.get("channels", 1))]
    return steps, names if names and labels == names * (len(labels) // len(names)) else [], given


def _ome(file: Any, series: Any, index: int) -> Metadata:
    from xml.etree.ElementTree import Element, fromstring

    images = fromstring(file.ome_metadata).findall("{*}Image")
    steps = dict(_imagej(file, series)[0])  # Micro-Manager writes both kinds
    image = images[index] if index < len(images) else Element("Image")
    for pixels in image.findall("{*}Pixels"):
        for axis, key in OME_STEPS.items():
            if size := pixels.get(key):
                steps[axis] = float(size), pixels.get(f"{key}Unit", "s" if axis == "T" else "µm")
    names = [channel.get("Name", "") for channel in image.findall("{*}Pixels/{*}Channel")]
    return steps, names, _settings(image.findtext("{*}Description", ""))


def _lsm(file: Any, series: Any) -> Metadata:
    given = file.lsm_metadata
    steps = {axis: (1e6 * given[f"VoxelSize{axis}"], "µm") for axis in "XYZ"}
    steps["T"] = given.get("TimeIntervall", 0), "s"
    names = (given.get("ChannelColors") or {}).get("ColorNames", [])
    return {axis: steps[axis] for axis in steps if axis in series.axes}, names, {}
