"""Reading TIFF files: plain, ImageJ and OME."""

from __future__ import annotations

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop.files.extras import import_extra
from pybernstop.files.measurement import COLOUR, Calibration, Entries, Entry, Measurement

# ImageJ puts axes in its own order and drops those of length 1. This entry says what they were.
ARRAY_AXES = "array_axes"

_MICROMETRES = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}  # in each ResolutionUnit
_UNCALIBRATED_DPI = (1, 72, 96)  # what programs write when they know no pixel size
_GREY_OR_LOOKUP = (0, 1, 3)  # PhotometricInterpretation; ImageJ saves a lookup table as a palette
_SIGNED_OFFSET = -32768


@contextmanager
def open_tiff(path: Path) -> Iterator[Entries]:
    """The file's series, by number, thumbnails aside."""
    from tifffile import TiffFile

    with _damage_refused(), TiffFile(path) as file:
        yield {
            str(index): Entry(series.shape, partial(_load, file, series, index))
            for index, series in enumerate(file.series)
            if index == 0 or not series.keyframe.is_reduced
        }


def rearrange(values: NDArray[Any], axes: str, wanted: str) -> NDArray[Any]:
    """A view of `values` with its `axes` in the `wanted` order; new ones have length 1."""
    new = "".join(axis for axis in wanted if axis not in axes)
    return values[(None,) * len(new)].transpose([(new + axes).index(axis) for axis in wanted])


@contextmanager
def _damage_refused() -> Iterator[None]:
    """Raise what tifffile only logs: of a truncated stack, it returns the frames it can find."""
    logger, records = logging.getLogger("tifffile"), list[logging.LogRecord]()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        records.append(record)
        return False

    thread = threading.get_ident()
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
        if errors := [record for record in records if record.levelno >= logging.ERROR]:
            raise ValueError(f"it is truncated or damaged ({errors[0].getMessage()})")
    for record in records:
        warnings.warn(record.getMessage(), stacklevel=1)


def _load(file: Any, series: Any, index: int) -> Measurement:
    from tifffile import TIFF

    page, imagej = series.keyframe, file.imagej_metadata or {}
    if page.photometric not in _GREY_OR_LOOKUP:
        raise ValueError(f'{COLOUR} (from tifffile, with photometric="minisblack")')
    if page.compression not in TIFF.DECOMPRESSORS:
        import_extra("imagecodecs", "codecs")
    pages = list(series) if file.is_ome else [page]
    if any(part is None for part in pages):  # tifffile would fill them with zeros
        raise ValueError("some of its planes are missing; keep all the files of the set together")
    values, axes = series.asarray(), series.axes
    if (imagej.get("cf"), imagej.get("c0"), imagej.get("c1")) == (0, _SIGNED_OFFSET, 1):
        values = values.astype(np.int32) + _SIGNED_OFFSET  # how ImageJ stores signed 16-bit data
    wanted = str(imagej.get(ARRAY_AXES, axes))
    if wanted != axes and set(axes) <= set(wanted):
        values, axes = rearrange(values, axes, wanted), wanted
    steps = _tag_steps(page) | _imagej_steps(page, imagej) | _ome_steps(file, index)
    known = {axis: (abs(size), unit) for axis, (size, unit) in steps.items() if size}
    sources = {Path(part.parent.filehandle.path) for part in pages}
    return Measurement(values, None, Calibration(axes, known), tuple(sorted(sources)))


def _pixel_steps(page: Any, scale: float, units: tuple[str, str]) -> dict[str, tuple[float, str]]:
    along = zip("XY", page.resolution, units, strict=True)
    return {axis: (scale / pixels, unit) for axis, pixels, unit in along if pixels}


def _tag_steps(page: Any) -> dict[str, tuple[float, str]]:
    scale = _MICROMETRES.get(page.resolutionunit)
    if scale is None or (scale == _MICROMETRES[2] and page.resolution[0] in _UNCALIBRATED_DPI):
        return {}
    return _pixel_steps(page, scale, ("µm", "µm"))


def _imagej_steps(page: Any, metadata: dict[str, Any]) -> dict[str, tuple[float, str]]:
    def unit(key: str, default: str) -> str:
        text = str(metadata.get(key, default))
        return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), text)

    length = unit("unit", "pixel")
    steps = _pixel_steps(page, 1.0, (length, unit("yunit", length))) if "unit" in metadata else {}
    steps["Z"] = metadata.get("spacing", 0), unit("zunit", length)
    steps["T"] = metadata.get("finterval", 0), unit("tunit", "s")
    return steps


def _ome_steps(file: Any, index: int) -> dict[str, tuple[float, str]]:
    if not file.is_ome:
        return {}
    from xml.etree.ElementTree import fromstring

    images = fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")
    given = images[index].attrib if index < len(images) else {}
    keys = {axis: (f"PhysicalSize{axis}", "µm") for axis in "XYZ"} | {"T": ("TimeIncrement", "s")}
    return {
        axis: (float(given[key]), given.get(f"{key}Unit", default))
        for axis, (key, default) in keys.items()
        if key in given
    }
