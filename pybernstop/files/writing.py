"""Writing results, so that a file appears whole or not at all and never replaces an input."""

from __future__ import annotations

import os
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._atomic import atomic_write
from pybernstop._checks import as_probabilities, as_real, broadcast, mask_of
from pybernstop.files.fits import write_fits
from pybernstop.files.measurement import Calibration, Measurement, PathLike
from pybernstop.files.npy import write_npz
from pybernstop.files.ome_zarr import holds_zarr, is_zarr, stage_zarr
from pybernstop.files.tiff_writing import write_imagej, write_ome
from pybernstop.inputs.axes import letters_of

Output: TypeAlias = tuple[Path, Collection[str]]  # with the suffixes that it may have

SUFFIXES = (".tif", ".tiff", ".fits", ".npy", ".npz", ".zarr")


def write(
    path: PathLike,
    values: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    background: ArrayLike | None = None,
    like: Measurement | Calibration | None = None,
) -> None:
    """Write an image, or counts with their trials. The file appears whole or not at all.

    Parameters
    ----------
    path
        A .tif (float32, for ImageJ), .ome.tif (float32, with the channels' names), .fits (with the
        world coordinates), .npy or .npz file, or a .zarr folder (OME-Zarr, to which a Dask array is
        written a chunk at a time). Only .npz holds trials, and .npy no pixel size.
    values, trials
        In an .npz they are called ``counts`` and ``trials``, or ``image`` if there are no trials.
        Masked values are written as NaN, or as 0 counts of 0 trials.
    background
        With trials: the probability of a stray detection, which `read` and the commands then find.
    like
        What `read` returned, or a `Calibration`: its axes and pixel size are kept, and the files
        that it came from are never replaced. An xarray's axes keep their names.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from pybernstop import read
    >>> calibration = Calibration("YX", {"X": (0.25, "µm"), "Y": (0.25, "µm")})
    >>> with TemporaryDirectory() as folder:
    ...     write(f"{folder}/result.tif", np.ones((2, 3)), like=calibration)
    ...     result = read(f"{folder}/result.tif")
    >>> result.values.dtype, result.calibration.steps["X"]
    (dtype('float32'), (0.25, 'µm'))
    """
    sources = like.sources if isinstance(like, Measurement) else ()
    calibration = like.calibration if isinstance(like, Measurement) else like or Calibration()
    if not calibration.axes and hasattr(values, "dims"):  # an xarray
        calibration = replace(calibration, axes=letters_of(values.dims))
    check_outputs([(Path(path), SUFFIXES if trials is None else (".npz",))], sources)
    array: Any = values.data if hasattr(values, "dims") else values  # type: ignore[union-attr]
    masked = np.asarray(False)
    if not (is_zarr(path) and hasattr(array, "__dask_graph__")):
        array, masked = as_real("values", values), mask_of(values) | mask_of(trials)
    if array.ndim < len(calibration.axes):  # a map that was made from histograms
        calibration = calibration.without("H")
    arrays = {"image": array}
    if trials is not None:
        arrays = {"counts": array, "trials": as_real("trials", trials)}
    if masked.any():
        blank = np.nan if trials is None else 0
        arrays = {name: np.where(masked, blank, given) for name, given in arrays.items()}
    if background is not None and np.any(rates := as_probabilities("background", background)):
        if trials is None:
            raise ValueError("a background is kept only with trials")
        broadcast("background", rates, array.shape)
        arrays["background"] = rates
    if is_zarr(path):
        with stage_zarr(path, arrays["image"], calibration) as chunks:
            chunks.compute()
        return
    with atomic_write(path) as stream:
        match Path(path).suffix.lower():
            case ".npz":
                write_npz(stream, arrays, calibration)
            case ".npy":
                np.save(stream, arrays["image"], allow_pickle=False)
            case ".fits":
                write_fits(stream, arrays["image"], calibration)
            case _ if Path(path).stem.lower().endswith(".ome"):
                write_ome(stream, arrays["image"], calibration)
            case _:
                write_imagej(stream, arrays["image"], calibration)


def check_outputs(outputs: Iterable[Output], inputs: Iterable[Path]) -> None:
    """Refuse a path that is an input or another output, has a wrong suffix or cannot be written."""
    inputs, outputs = list(inputs), list(outputs)
    taken = {_identity(source): f"the input {source}" for source in inputs}
    paths = [*inputs, *(path for path, _ in outputs)]
    folders = {_identity(path): path for path in paths if is_zarr(path)}
    # A Zarr folder is read or replaced as a whole, so no output may lie in one or around an input.
    written = {_identity(path) for path, _ in outputs}
    for path in paths if folders else ():
        for around in folders.keys() & map(_identity, path.resolve().parents):
            if written & {around, _identity(path)}:
                raise ValueError(f"cannot write there: {path} lies within {folders[around]}")
    for path, suffixes in outputs:
        target = path.resolve()
        if clash := taken.get(_identity(target)):
            raise ValueError(f"cannot write {path}: that would replace {clash}")
        taken[_identity(target)] = f"the output {path}, as they are one file"
        if path.suffix.lower() not in suffixes:
            raise ValueError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}")
        folder = target.parent
        if not folder.is_dir():
            raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
        if is_zarr(path):
            if target.is_file() or (any(target.glob("*")) and not holds_zarr(target)):
                raise ValueError(f"cannot write {path}: it exists and is not a Zarr folder")
        elif target.exists() and not target.is_file():
            raise ValueError(f"cannot write {path}: it exists and is not a file")
        # Renaming would replace even a read-only file, which its owner wants to keep.
        if not all(os.access(place, os.W_OK) for place in (target, folder) if place.exists()):
            raise PermissionError(f"cannot write {path}: it or its folder is read-only")


def _identity(path: Path) -> Hashable:
    """A key that is equal for all names of one file, links included."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
