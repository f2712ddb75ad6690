"""Tables with a row for each region of each frame, and writing them as CSV files."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from pybernstop._atomic import atomic_write
from pybernstop.files.measurement import Calibration
from pybernstop.files.units import convert_step
from pybernstop.regions.result import Regions

Table: TypeAlias = Mapping[str, list[Any]]

# Text that a spreadsheet would take for a formula, a truth value, a number, a date or a time.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|[ety]|ust|(t?em|o)ber)?"
_NOT_TEXT = re.compile(
    rf"(?is)[\t\r].*|\s*([-=+@#].*|true|false|(?=.*\d)([\d\W]|(?<=\d)e|[ap]m|{_MONTH})+)"
)


def tabulate_regions(
    regions: Regions,
    level: float,
    outer_letters: str,
    calibration: Calibration,
    names: Sequence[str] = (),
) -> Table:
    """The columns of a table. `outer_letters` name the axes that index the frames of `regions`."""
    *frames, label = places = np.nonzero(regions.pixels)
    table: dict[str, Any] = {f"index{axis}": along for axis, along in enumerate(frames)}
    table["label"] = label + 1
    columns = regions.pixels, regions.mean, regions.error, *regions.interval(level)
    for name, column in zip(("pixels", "mean", "error", "lower", "upper"), columns, strict=True):
        table[name] = column[places]
    # These come last, so that the other columns keep their places whatever the file records.
    step, unit = convert_step(calibration.steps.get("T", (0, "")), "s")
    if "T" in outer_letters and unit == "s":
        table["time"] = np.round(frames[outer_letters.index("T")] * step, 12)
    if "C" in outer_letters:
        axis = outer_letters.index("C")
        if len(calibration.channels) == regions.pixels.shape[axis]:
            table["channel"] = np.take(calibration.channels, frames[axis])
    if names:
        table["name"] = np.take(names, label)
    return {name: column.tolist() for name, column in table.items()}


def write_table(path: Path, table: Table) -> None:
    """Write a CSV file. Text that a spreadsheet would run or convert gets an apostrophe first."""
    text = io.StringIO()
    text.write(",".join(table) + "\n")
    # All text is quoted, since a spreadsheet may also split cells at semicolons or tabs.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{x}" if isinstance(x, str) and _NOT_TEXT.fullmatch(x) else x for x in row]
        for row in zip(*table.values(), strict=True)
    )
    with atomic_write(path) as stream:
        stream.write(text.getvalue().encode())
