"""Leica LIF images and Becker & Hickl SDT histograms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._extras import import_extra
from pybernstop.files.logs import raise_logged_errors
from pybernstop.files.measurement import (
    COLOUR_REFUSAL,
    Calibration,
    Entries,
    Entry,
    Measurement,
    known_steps,
)

_LIF_UNITS = {**dict.fromkeys("XYZ", (1e6, "µm")), "T": (1, "s")}  # from metres and seconds


@contextmanager
def open_lif(path: Path) -> Iterator[Entries]:
    """The file's series, by name."""
    with raise_logged_errors("liffile"), import_extra("liffile", "lif").LifFile(path) as file:
        entries: Entries = {}
        for index, image in enumerate(file.images):
            if not image.is_flim:  # Leica's raw FLIM format is not public
                name = f"{image.path}#{index}" if image.path in entries else image.path
                entries[name] = Entry(image.shape, partial(_load_lif, image))
        yield entries


def _load_lif(image: Any) -> Measurement:
    if "S" in image.dims:
        raise ValueError(COLOUR_REFUSAL)
    coordinates = image.coords
    steps = {
        axis: (scale * (coordinates[axis][1] - coordinates[axis][0]), unit)
        for axis, (scale, unit) in _LIF_UNITS.items()
        if len(coordinates.get(axis, ())) > 1
    }
    axes, names = "".join(axis[0] for axis in image.dims), coordinates.get("C", ())
    return Measurement(image.asarray(), None, Calibration(axes, known_steps(steps), channels=names))


@contextmanager
def open_sdt(path: Path) -> Iterator[Entries]:
    """``histograms`` and their sums, ``photons``. Several blocks of one shape are channels."""
    sdtfile = import_extra("sdtfile", "sdt")
    with raise_logged_errors("sdtfile"), path.open("rb") as stream:
        file = sdtfile.SdtFile(stream)
        # sdtfile fills a compressed block that was cut short with zeros.
        if any(block.next_block_offs > path.stat().st_size for block in file.block_headers):
            raise ValueError("it is truncated")
        found = _load_sdt(file)
    shape, plane = found.values.shape, found.calibration.without("H")
    yield {
        "histograms": Entry(shape, lambda: found),
        "photons": Entry(shape[:-1], lambda: Measurement(found.values.sum(axis=-1), None, plane)),
    }


def _load_sdt(file: Any) -> Measurement:
    # Beside its images, a file may hold traces and correlation curves.
    largest = max(range(len(file.data)), key=lambda index: file.data[index].size)
    info, shape = file.block_measure_info(largest), file.data[largest].shape
    blocks = [_remove_padding(block, info) for block in file.data if block.shape == shape]
    values = np.stack(blocks) if len(blocks) > 1 else np.require(blocks[0], requirements="W")
    if values.ndim > 4:  # blocks and the two directions of routing all count detectors
        values = values.reshape(-1, *values.shape[-3:])
    width, window = float(file.times[largest][1]), values.shape[-1]
    # Older files have a shorter description, which ends before the laser's rate.
    rate = float(info.StopInfo.max_sync_rate) if hasattr(info, "StopInfo") else 0.0
    # Pad or fold the converter's window to one period, unless it covers less than half of one.
    if 0.5 < rate * width * window < window and (bins := round(1 / (rate * width))) != window:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -window % bins)])
        values = values.reshape(*values.shape[:-1], -1, bins).sum(axis=-2, dtype=np.uint32)
    axes = "YXH".rjust(values.ndim, "C") if blocks[0].ndim > 2 else "H".rjust(values.ndim, "Q")
    return Measurement(values, None, Calibration(axes, known_steps({"H": (1e9 * width, "ns")})))


def _remove_padding(block: NDArray[Any], info: Any) -> NDArray[Any]:
    """The images in a list of curves, which sdtfile gives if lines are padded to a power of two."""
    rows, columns, *routes = (
        int(getattr(info, f"image_{name}", 0) or getattr(info, f"scan_{name}", 0))
        for name in ("y", "x", "ry", "rx")
    )
    padded = 1 << (columns - 1).bit_length()
    if block.ndim != 2 or len(block) % padded or not 0 < rows * padded <= len(block):
        return block
    # Routed detectors either share one block or have one each.
    detectors = max(routes[0], 1) * max(routes[1], 1)
    shared = len(block) >= detectors * rows * padded and len(block) % (detectors * padded) == 0
    images = block.reshape(detectors if shared else 1, -1, padded, block.shape[1])
    if images[:, rows:].any() or images[:, :, columns:].any():
        raise ValueError(f"it has photons outside its image of {rows} by {columns} pixels")
    images = images[:, :rows, :columns]
    return images if len(images) > 1 else images[0]
