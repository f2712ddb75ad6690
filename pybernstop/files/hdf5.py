"""HDF5 files, MATLAB's version 7.3 among them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pybernstop._extras import import_extra
from pybernstop.files.measurement import Entries, Entry, Measurement

MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@contextmanager
def open_hdf5(path: Path) -> Iterator[Entries]:
    """The datasets of numbers, by their paths in the file. Links are followed."""
    h5py = import_extra("h5py", "hdf5")
    entries: Entries = {}
    datasets: dict[Any, Entry] = {}  # all links to one dataset share its entry

    def visit(group: Any, prefix: str, ancestors: set[Any]) -> None:
        for key in group:
            name, item = prefix + key, group.get(key)
            if item is None and isinstance(link := group.get(key, getlink=True), h5py.ExternalLink):
                entries[name] = Entry((), partial(_refuse_missing_link, name, link.filename))
            elif isinstance(item, h5py.Group):
                # The parts of a sparse matrix are not listed as arrays.
                if item.id not in ancestors and "MATLAB_sparse" not in item.attrs:
                    visit(item, f"{name}/", ancestors | {item.id})
            elif isinstance(item, h5py.Dataset) and item.dtype.kind in "buif" and item.size:
                matlab = "MATLAB_class" in item.attrs
                if not matlab or _is_matlab_array(name, item.attrs):
                    shape = item.shape[::-1] if matlab else item.shape
                    entry = Entry(shape, partial(_load_dataset, item, reverse=matlab))
                    entries[name] = datasets.setdefault(item.id, entry)

    with h5py.File(path, "r") as file:
        try:
            visit(file, "", {file["/"].id})
            yield entries
        finally:  # a dataset keeps a linked file open, and on Windows locked, until it is closed
            for identifier in datasets:
                identifier.close()


def _is_matlab_array(name: str, attributes: Any) -> bool:
    """Whether a dataset holds numbers, not the text or metadata that MATLAB stores as such."""
    kind = np.asarray(attributes["MATLAB_class"]).astype(str).item()
    return kind in MATLAB_NUMBERS and "MATLAB_empty" not in attributes and name[0] != "#"


def _refuse_missing_link(name: str, file: str) -> Measurement:
    raise ValueError(f"{name} is a link into {file}, which is missing or does not hold it")


def _load_dataset(dataset: Any, *, reverse: bool) -> Measurement:
    if dataset.is_virtual or dataset.external:  # HDF5 would read a missing part as zeros
        raise ValueError(f"{dataset.name} keeps its data in other files; read those instead")
    available = import_extra("h5py", "hdf5").h5z.filter_avail
    storage = dataset.id.get_create_plist()
    for number, *_ in map(storage.get_filter, range(storage.get_nfilters())):
        if not available(number):
            import_extra("hdf5plugin", "hdf5")  # registers bitshuffle, Blosc, LZ4 and others
        if not available(number):
            raise ValueError(
                f"{dataset.name} needs the HDF5 filter {number}, which is not installed"
            )
    values = np.asarray(dataset[()])
    return Measurement(values.T if reverse else values, sources=(Path(dataset.file.filename),))
