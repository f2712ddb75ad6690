"""FITS images, whose header goes from input to output with its world coordinates."""

from __future__ import annotations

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
from pybernstop.files.measurement import Calibration, Entries, Entry, Measurement, known_steps
from pybernstop.inputs.axes import UNKNOWN

# Cards that are true only of the values that were read.
_STALE = ("BLANK", "BUNIT", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX", "EXTNAME", "HDUNAME")


@contextmanager
def open_fits(path: Path) -> Iterator[Entries]:
    """The file's images, by their names in lower case or, without one of their own, by number."""
    fits = import_extra("astropy.io.fits", "fits")
    with warnings.catch_warnings(), path.open("rb") as stream:
        warnings.filterwarnings("error", "File may have been truncated|Error validating header")
        with fits.open(stream, memmap=False, lazy_load_hdus=False) as file:
            names = [part.name.lower() for part in file]
            yield {
                name if name and names.count(name) == 1 else str(index): Entry(
                    part.shape, partial(_load, part)
                )
                for index, (name, part) in enumerate(zip(names, file, strict=True))
                if part.is_image and part.shape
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
                header[f"CDELT{number}"], unit = calibration.steps[axis]
                header[f"CUNIT{number}"] = ascii(unit.replace("µ", "u").replace("μ", "u"))[1:-1]
    values = values.astype(np.uint8) if values.dtype == bool else values
    fits.PrimaryHDU(np.atleast_1d(values), header).writeto(stream, output_verify="silentfix+ignore")


def _load(part: Any) -> Measurement:
    values, header = part.data, part.header.copy(strip=True)
    for key in _STALE:
        header.remove(key, ignore_missing=True, remove_all=True)
    numbers, axes, steps = range(1, values.ndim + 1), "", {}
    for j, usual in zip(numbers, "XY".ljust(values.ndim, UNKNOWN), strict=False):
        kind = str(header.get(f"CTYPE{j}", ""))
        axis = kind if kind in tuple("XYZTCH") else usual
        # A step along pixel axis j is as long as column j of the CD matrix, or of CDELT·PC.
        cd = [header.get(f"CD{i}_{j}", 0) for i in numbers]
        pc = [header.get(f"CDELT{i}", 0) * header.get(f"PC{i}_{j}", i == j) for i in numbers]
        unit = header.get(f"CUNIT{j}") or ("deg" if kind[4:5] == "-" else "")  # as in RA---TAN
        if unit and axis in "XYZTH":
            steps[axis] = math.hypot(*cd) or math.hypot(*pc), "µm" if unit == "um" else unit
        axes = axis + axes
    cards = header.tostring(endcard=False, padding=False)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return Measurement(values, None, Calibration(axes, known_steps(steps), header=cards))
