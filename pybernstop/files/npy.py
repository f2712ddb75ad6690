"""NumPy's .npy and .npz files, without pickles."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from pybernstop.acquisition import checkpoint
from pybernstop.files.measurement import Calibration, Entries, Entry, Measurement

_CALIBRATION = "calibration.json"
_FIELDS = ("axes", "steps", "channels", "header")
_TABLES = "tables.fits"
_VERSION = 2  # version 1 stored no version number, channels or header
# The archives that keep a background with their counts, and the latest version of each.
_VERSIONS = {"pybernstop counts": 2, checkpoint.FORMAT: checkpoint.VERSION}
_MAX_CALIBRATION_BYTES = 2**22


@contextmanager
def open_npy(path: Path) -> Iterator[Entries]:
    """The file's one array, if it holds numbers."""
    yield _list_arrays({"array": lambda: path.open("rb")}, Calibration())


@contextmanager
def open_npz(path: Path) -> Iterator[Entries]:
    """The archive's arrays of numbers."""
    from zipfile import ZipFile

    with ZipFile(path) as archive:
        names, calibration = archive.namelist(), Calibration()
        if _CALIBRATION in names:
            with archive.open(_CALIBRATION) as stream:
                fields = json.loads(stream.read(_MAX_CALIBRATION_BYTES))
            _check_version(fields.pop("version", 1), _VERSION)
            tables = archive.read(_TABLES) if _TABLES in names else b""
            calibration = Calibration(**fields, tables=tables)
        members = {n[:-4]: partial(archive.open, n) for n in names if n.endswith(".npy")}
        entries = _list_arrays(members, calibration)
        if {"format", "version", "counts", "background"} <= members.keys():
            with members["format"]() as stream:
                latest = _VERSIONS.get(str(npy_format.read_array(stream, allow_pickle=False)))
            if latest:  # in other people's archives, "background" could mean anything
                _check_version(entries["version"].load().values.item(), latest)
                counts, background = entries["counts"], entries["background"]
                entries["counts"] = counts._replace(
                    load=lambda: replace(counts.load(), background=background.load().values)
                )
        yield entries


def write_npz(
    stream: IO[bytes], arrays: Mapping[str, NDArray[Any]], calibration: Calibration
) -> None:
    """An archive that ``numpy.load`` reads, with the calibration as text beside the arrays."""
    from zipfile import ZIP_DEFLATED, ZipFile

    if "background" in arrays:
        kind = "pybernstop counts"
        arrays = {**arrays, "format": np.array(kind), "version": np.array(_VERSIONS[kind])}
    # NumPy's own level of compression takes many times as long as a simulation.
    with ZipFile(stream, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        if calibration != Calibration():
            fields = {name: vars(calibration)[name] for name in _FIELDS}
            archive.writestr(_CALIBRATION, json.dumps({"version": _VERSION, **fields}))
        if calibration.tables:
            archive.writestr(_TABLES, calibration.tables)


def _check_version(version: int, latest: int) -> None:
    if version > latest:
        raise ValueError("it was written by a newer pybernstop: upgrade to read it")


def _list_arrays(
    members: Mapping[str, Callable[[], IO[bytes]]], calibration: Calibration
) -> Entries:
    def load(name: str) -> Measurement:
        with members[name]() as stream:
            return Measurement(npy_format.read_array(stream, allow_pickle=False), None, calibration)

    entries = {}
    for name, opener in members.items():
        with opener() as stream:
            if npy_format.read_magic(stream) == (1, 0):
                shape, _, dtype = npy_format.read_array_header_1_0(stream)
            else:
                shape, _, dtype = npy_format.read_array_header_2_0(stream)
        if dtype.kind in "buif":
            entries[name] = Entry(shape, partial(load, name))
        elif dtype.hasobject and len(members) == 1:
            raise ValueError("it holds pickled Python objects, which are never loaded")
    return entries
