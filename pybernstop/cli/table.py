"""Tables with a row for each region of each frame, for the terminal and for a CSV file."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import pybernstop as bs
from pybernstop._atomic import atomic_write

Table: TypeAlias = Mapping[str, list[Any]]

_SECONDS = {"ns": 1e-9, "ms": 1e-3, "msec": 1e-3, "min": 60.0, "h": 3600.0, "hr": 3600.0}
_SECONDS |= dict.fromkeys(("s", "sec", "second", "seconds"), 1.0)
_SECONDS |= dict.fromkeys(("µs", "μs", "us"), 1e-6)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def tabulate_regions(
    regions: bs.Regions, level: float, outer_letters: str, calibration: bs.Calibration
) -> Table:
    """The columns of a table. `outer_letters` name the axes that index the frames of `regions`."""
    *frames, label = places = np.nonzero(regions.pixels)
    table: dict[str, Any] = {f"index{axis}": along for axis, along in enumerate(frames)}
    table["label"] = label + 1
    columns = regions.pixels, regions.mean, regions.error, *regions.interval(level)
    for name, column in zip(("pixels", "mean", "error", "lower", "upper"), columns, strict=True):
        table[name] = column[places]
    # These come last, so that the other columns keep their places whatever the file records.
    step, unit = calibration.steps.get("T", (0, ""))
    if "T" in outer_letters and unit in _SECONDS:
        table["time"] = np.round(frames[outer_letters.index("T")] * step * _SECONDS[unit], 12)
    if "C" in outer_letters:
        axis = outer_letters.index("C")
        if len(calibration.channels) == regions.pixels.shape[axis]:
            table["channel"] = np.take(calibration.channels, frames[axis])
    return {name: column.tolist() for name, column in table.items()}


def format_table(table: Table) -> str:
    """The table in aligned columns."""
    rows = [table, *zip(*table.values(), strict=True)]
    return "\n".join(
        "".join(f" {x:12.6g}" if isinstance(x, float) else f" {x:>12}" for x in row) for row in rows
    )


def write_table(path: Path, table: Table) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA_STARTS) else x for x in row]
        for row in [table, *zip(*table.values(), strict=True)]
    )
    with atomic_write(path) as stream:
        stream.write(text.getvalue().encode())
