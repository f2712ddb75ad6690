"""FITS images, whose header goes from input to output with its world coordinates."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._extras import import_extra
from pybernstop._warnings import warn
from pybernstop.files.measurement import Calibration, Entries, Entry, Measurement, known_steps
from pybernstop.files.units import unit_symbol
from pybernstop.inputs.axes import UNKNOWN

# These cards describe the input's values or its place in the file, so outputs do not get them.
_CARDS_OF_VALUES = ("BLANK", "BUNIT", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")
_CARDS_OF_LAYOUT = ("EXTNAME", "EXTVER", "HDUNAME", "INHERIT", "NEXTEND")
_DISTORTION_TABLES = {"WCSDVARR", "D2IMARR"}


@contextmanager
def open_fits(path: Path) -> Iterator[Entries]:
    """The file's images, each by its name in lower case if that is unique, or else by number."""
    fits = import_extra("astropy.io.fits", "fits")
    with warnings.catch_warnings(), path.open("rb") as stream:
        warnings.filterwarnings("error", "Error validating header")
        # Astropy also warns if only the padding after the data is missing, which is harmless.
        warnings.filterwarnings("ignore", "File may have been truncated")
        with fits.open(stream, memmap=False, lazy_load_hdus=False) as file:
            last = file[-1].fileinfo()
            if size := last["file"].size:  # it is 0 for gzip, which has its own check
                stream.seek(last["hdrLoc"])
                if last["datLoc"] + fits.Header.fromfile(stream).data_size > size:
                    raise ValueError("it is truncated")
            names = [part.name.lower() for part in file]
            yield {
                name if name and names.count(name) == 1 else str(index): Entry(
                    part.shape, partial(_load_image, file, part)
                )
                for index, (name, part) in enumerate(zip(names, file, strict=True))
                if part.is_image and part.shape and part.name not in _DISTORTION_TABLES
            }


def write_fits(stream: IO[bytes], values: NDArray[Any], calibration: Calibration) -> None:
    """One image, under the header of the input or else one that gives its axes and steps."""
    fits = import_extra("astropy.io.fits", "fits")
    header = fits.Header.fromstring(calibration.header)
    if not calibration.header:
        axes = calibration.axes if len(calibration.axes) == values.ndim else "YX"[-values.ndim :]
        for number, axis in enumerate(axes[::-1], 1):
            header[f"CTYPE{number}"] = axis if axis.isascii() else UNKNOWN
            if axis in calibration.steps:
                size, unit = calibration.steps[axis]
                try:
                    known = import_extra("astropy.units", "fits").Unit(unit_symbol(unit))
                    header.update({f"CUNIT{number}": f"{known:fits}", f"CDELT{number}": size})
                except ValueError:
                    warn(f"FITS has no unit {unit!r}: the step of {axis} is not kept")
    values = values.astype(np.uint8) if values.dtype == bool else values
    tables = fits.HDUList.fromstring(calibration.tables)[1:] if calibration.tables else []
    parts = fits.HDUList([fits.PrimaryHDU(np.atleast_1d(values), header), *tables])
    parts.writeto(stream, output_verify="silentfix+ignore")


def _load_image(file: Any, part: Any) -> Measurement:
    values, header = part.data, part.header.copy(strip=True)
    if header.get("INHERIT") is True:
        header.extend(file[0].header, unique=True)
    for key in _CARDS_OF_VALUES + _CARDS_OF_LAYOUT:
        header.remove(key, ignore_missing=True, remove_all=True)
    numbers, axes, steps = range(1, values.ndim + 1), "", {}
    # A missing CDELT is 1 beside a PC matrix. Without one, the file gives no pixel size.
    default_scale = 1 if header["PC?_?"] else 0
    for j, usual in zip(numbers, "XY".ljust(values.ndim, UNKNOWN), strict=False):
        kind = str(header.get(f"CTYPE{j}", ""))
        axis = kind if kind in tuple("XYZTCH") else usual
        # A step along pixel axis j is as long as column j of the CD matrix, or of CDELT·PC.
        cd = [header.get(f"CD{i}_{j}", 0) for i in numbers]
        pc = [
            header.get(f"CDELT{i}", default_scale) * header.get(f"PC{i}_{j}", i == j)
            for i in numbers
        ]
        unit = header.get(f"CUNIT{j}") or ("deg" if kind[4:5] == "-" else "")  # as in RA---TAN
        if unit and axis in "XYZTH":
            steps[axis] = math.hypot(*cd) or math.hypot(*pc), unit_symbol(str(unit))
        axes = axis + axes
    cards, tables = header.tostring(endcard=False, padding=False), _copy_tables(file, header)
    calibration = Calibration(axes, known_steps(steps), header=cards, tables=tables)
    return Measurement(values.astype(values.dtype.newbyteorder("="), copy=False), None, calibration)


def _copy_tables(file: Any, header: Any) -> bytes:
    """The extensions with distortions or tabulated coordinates (-TAB), as a FITS file."""
    fits, stream = import_extra("astropy.io.fits", "fits"), io.BytesIO()
    names = _DISTORTION_TABLES | {str(name).upper() for name in header["PS?_0*"].values()}
    if tables := [part.copy() for part in file[1:] if part.name in names]:
        fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(stream, output_verify="ignore")
    return stream.getvalue()
