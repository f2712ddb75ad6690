"""Labels from files, and tables of their regions for the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import pybernstop as bs
from pybernstop.cli.loading import Source, attach_names, match_names
from pybernstop.files.rois import ROI_SUFFIXES
from pybernstop.files.tables import Table
from pybernstop.inputs.preparation import Named


def load_labels(source: Source, found: bs.Measurement) -> tuple[list[Any], list[str]]:
    """Images of labels that are matched to `found`, and the names of the labels if they have any.

    There are several images only for ROIs that overlap. Measure each, then `join_regions`.
    """
    if source.path.suffix.lower() not in ROI_SUFFIXES:
        return [match_names(source.read(), found)], []
    (layers, names, axes), values = bs.read_rois(source.path, found), attach_names(found)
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


def format_table(table: Table) -> str:
    """The table in aligned columns."""
    rows = [table, *zip(*table.values(), strict=True)]
    return "\n".join(
        "".join(f" {x:12.6g}" if isinstance(x, float) else f" {x:>12}" for x in row) for row in rows
    )
