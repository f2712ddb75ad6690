"""HDF5 files, MATLAB's version 7.3 among them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pybernstop.files.extras import import_extra
from pybernstop.files.measurement import Entries, Entry, Measurement

MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@contextmanager
def open_hdf5(path: Path) -> Iterator[Entries]:
    """The datasets of numbers, by their paths in the file."""
    h5py = import_extra("h5py", "hdf5")
    entries = {}

    def visit(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or item.dtype.kind not in "buif" or not item.size:
            return
        if "MATLAB_class" not in item.attrs:
            entries[name] = Entry(item.shape, partial(_load, item, reverse=False))
        elif _is_matlab_array(name, item.attrs):
            entries[name] = Entry(item.shape[::-1], partial(_load, item, reverse=True))

    with h5py.File(path, "r") as file:
        file.visititems(visit)
        yield entries


def _is_matlab_array(name: str, attributes: Any) -> bool:
    """MATLAB also stores text, empty arrays and its own bookkeeping as whole numbers."""
    kind = np.asarray(attributes["MATLAB_class"]).astype(str).item()
    return kind in MATLAB_NUMBERS and "MATLAB_empty" not in attributes and name[0] != "#"


def _load(dataset: Any, *, reverse: bool) -> Measurement:
    if dataset.is_virtual or dataset.external:  # HDF5 would read a missing part as zeros
        raise ValueError(f"{dataset.name} keeps its data in other files; read those instead")
    values = np.asarray(dataset[()])
    return Measurement(values.T if reverse else values)
