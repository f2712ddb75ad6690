"""Tables with a row for each region of each frame, for the terminal and for a CSV file."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import pybernstop as bs
from pybernstop._atomic import atomic_write
from pybernstop.cli.parameters import Source, matched, with_names
from pybernstop.files.rois import ROI_SUFFIXES
from pybernstop.files.units import TIMES, unit_symbol
from pybernstop.inputs.preparation import Named

Table: TypeAlias = Mapping[str, list[Any]]

# Text that a spreadsheet would take for a formula, a truth value, a number, a date or a time.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|[ety]|ust|(t?em|o)ber)?"
_NOT_TEXT = re.compile(
    rf"(?is)[\t\r].*|\s*([-=+@#].*|true|false|(?=.*\d)([\d\W]|(?<=\d)e|[ap]m|{_MONTH})+)"
)


def load_labels(source: Source, found: bs.Measurement) -> tuple[list[Any], list[str]]:
    """Images of labels that are matched to `found`, and the names of the labels if they have any.

    There are several images only for ROIs that overlap. Measure each, then `join_regions`.
    """
    if source.path.suffix.lower() not in ROI_SUFFIXES:
        return [matched(source.read(), found)], []
    (layers, names, axes), values = bs.read_rois(source.path, found), with_names(found)
    if isinstance(values, Named):
        return [Named(layer, tuple(values.dims[axis] for axis in axes)) for layer in layers], names
    return layers, names


def join_regions(parts: Sequence[bs.Regions]) -> bs.Regions:
    """One result from those for several images of labels, which have no label in common."""
    joined = max(parts, key=lambda part: part.mean.shape[-1])
    columns = {
        name: np.array(values)
        for name, values in vars(joined).items()
        if np.ndim(values) >= joined.mean.ndim
    }
    for part in parts:
        measured = np.nonzero(part.pixels)
        for name, values in columns.items():
            values[measured] = getattr(part, name)[measured]
    return replace(joined, **columns)


def tabulate_regions(
    regions: bs.Regions,
    level: float,
    outer_letters: str,
    calibration: bs.Calibration,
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
    step, unit = calibration.steps.get("T", (0, ""))
    if "T" in outer_letters and (known := TIMES.get(unit_symbol(unit))):
        table["time"] = np.round(frames[outer_letters.index("T")] * step * known[0], 12)
    if "C" in outer_letters:
        axis = outer_letters.index("C")
        if len(calibration.channels) == regions.pixels.shape[axis]:
            table["channel"] = np.take(calibration.channels, frames[axis])
    if names:
        table["name"] = np.take(names, label)
    return {name: column.tolist() for name, column in table.items()}


def format_table(table: Table) -> str:
    """The table in aligned columns."""
    rows = [table, *zip(*table.values(), strict=True)]
    return "\n".join(
        "".join(f" {x:12.6g}" if isinstance(x, float) else f" {x:>12}" for x in row) for row in rows
    )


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
