"""The file in which a `Scan` is kept: an .npz archive, described in docs/scanning.md."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from pybernstop._atomic import atomic_write
from pybernstop._checks import as_counts, as_finite, broadcast

FORMAT, VERSION = "pybernstop scan", 3
# Each member is named after the attribute that it keeps. Those of the Sample have a prefix, since
# "counts", "trials" and "background" are the corrected data, which every command reads.
SETTINGS = "budget", "min_trials", "max_trials", "block", "burst", "detection_cost", "follow"
SCHEDULE = "idle", "pending", "made", "detections"
SAMPLE = "counts", "trials", "background", "shift", "offset", "gain", "bleaching", "rate_sums"
_ADDED_IN_VERSION_3 = {
    "target": 0,
    "follow": True,
    "open_counts": 0,
    "open_trials": 0,
    "sample_shift": 0,
    "sample_offset": 0,
    "sample_gain": 1,
    "sample_bleaching": 0,
    "sample_rate_sums": 0,
}
_MOST_BYTES = 2**35  # more than the largest scan takes, unpacked


def write(path: str | os.PathLike[str], members: dict[str, Any]) -> None:
    """Write the `members` with the format and its version, whole or not at all."""
    with atomic_write(path) as stream:
        np.savez(stream, format=FORMAT, version=VERSION, **members)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The members of a checkpoint, brought to the latest version but otherwise unchecked."""
    with Path(path).open("rb") as stream:
        try:
            if sum(member.file_size for member in ZipFile(stream).infolist()) > _MOST_BYTES:
                raise ValueError("it is larger than any scan")
            with np.lib.npyio.NpzFile(stream) as archive:
                members: dict[str, Any] = {
                    name: np.asarray(values)[()] for name, values in archive.items()
                }
        except Exception as error:  # a damaged archive raises a dozen unrelated kinds
            raise ValueError(f"it cannot be read as an .npz archive ({error})") from None
    if str(members.get("format")) != FORMAT:
        raise ValueError("it was not written by Scan.save")
    if (version := str(members.get("version"))) not in ("1", "2", str(VERSION)):
        raise ValueError(f"its version is {version}; a later pybernstop may read it")
    if not (isinstance(members["seed"], np.integer) and members["seed"] >= 0):
        raise ValueError("seed must be a whole number")
    if version == "1":  # it has no plan, and with pending = 0 the scan makes a new one
        members |= {"block": 1, "burst": 1, "detection_cost": 0.0, "idle": 0, "pending": 0}
    if version != str(VERSION):  # the sample was taken to be still
        members |= {f"sample_{name}": members[name] for name in ("counts", "trials", "background")}
        members |= {"made": members["trials"], "detections": np.sum(members["counts"])}
        members |= _ADDED_IN_VERSION_3 | {"detector_background": members["background"]}
    return members


def restore(
    places: dict[str, tuple[object, str]], members: dict[str, Any], shape: tuple[int, ...]
) -> None:
    """Put the `members` in a new scan of this `shape`. Each place is an object and its attribute.

    A member is checked to be of the same kind as the initial value that it replaces.
    """
    for name, (owner, attribute) in places.items():
        initial = np.asarray(getattr(owner, attribute))
        value = (as_counts if initial.dtype.kind == "i" else as_finite)(name, members[name])
        if value.ndim or initial.ndim:
            setattr(owner, attribute, broadcast(name, value, initial.shape or shape))
        else:
            setattr(owner, attribute, value.item())
