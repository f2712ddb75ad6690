"""One reader for every format: find the file's arrays, pick one, check it and load it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pybernstop._checks import MAX_COUNT, as_whole, check_size
from pybernstop.files.fits import open_fits
from pybernstop.files.hdf5 import open_hdf5
from pybernstop.files.matlab import open_matlab
from pybernstop.files.measurement import Calibration, Entries, Measurement, PathLike
from pybernstop.files.npy import open_npy, open_npz
from pybernstop.files.ome_zarr import is_zarr, open_zarr
from pybernstop.files.png import open_png
from pybernstop.files.ptu import open_image, open_ptu
from pybernstop.files.rois import ROI_SUFFIXES, Rois, load_rois
from pybernstop.files.text import open_text
from pybernstop.files.tiff_reading import open_tiff
from pybernstop.files.vendors import open_lif, open_sdt

FORMATS = {
    **dict.fromkeys((".tif", ".tiff", ".btf", ".lsm"), open_tiff),
    ".png": open_png,
    ".npy": open_npy,
    ".npz": open_npz,
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat", ".asc"), open_text),
    ".mat": open_matlab,
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".nxs"), open_hdf5),
    **dict.fromkeys((".fits", ".fit", ".fts", ".fz", ".gz"), open_fits),
    ".ptu": open_ptu,
    ".sdt": open_sdt,
    ".lif": open_lif,
    ".zarr": open_zarr,
}
_DEFAULTS = {".ptu": "counts", ".sdt": "histograms", ".zarr": "image"}
_MOST_LISTED = 20


def read(path: PathLike, name: str | None = None) -> Measurement:
    """Read an array, with its trials and its pixel size where the file has them.

    Parameters
    ----------
    path
        A TIFF, PNG, NumPy, text, MATLAB, HDF5, FITS, PicoQuant PTU, Becker & Hickl SDT, Leica LIF
        or Zeiss LSM file, or an OME-Zarr folder, known by its suffix.
    name
        Which of several arrays to read. It is not needed for a file with one array, nor for one
        with both ``counts`` and ``trials``, which are read together. ``"histograms"`` gives the
        arrival times of a PTU or SDT file, with their `period`; of a file that has no array of this
        name, it gives the one that needs no name.

    Returns
    -------
    Measurement
        The values as they were stored, with their trials, axes and pixel size. The values of a
        Zarr are a Dask array, so that nothing is loaded until it is needed.

    Raises
    ------
    ValueError
        If the file is damaged, ambiguous, in colour or past a limit.
    ImportError
        If the format needs an extra that is not installed.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/scan.npz", counts=[[0, 3]], trials=[[9, 5]])
    ...     scan = read(f"{folder}/scan.npz")
    >>> scan.values, scan.trials
    (array([[0, 3]]), array([[9, 5]]))
    """
    with _explain_errors(path) as file, FORMATS[file.suffix.lower()](file) as entries:
        if name is None or (name == "histograms" and name not in entries):
            name = _find_default_name(entries, file)
        name = _pick_name(entries, name, file)
        found = _load_entry(entries, name)
        if name.rpartition("/")[2] == "counts" and (partner := name[:-6] + "trials") in entries:
            trials = _load_entry(entries, partner)
            found = replace(found, trials=trials.values, sources=found.sources + trials.sources)
        return _add_source(file, found)


def list_images(path: PathLike) -> list[str]:
    """The name of the array that `read` takes by default, or else those of all that are images."""
    with _explain_errors(path) as file, FORMATS[file.suffix.lower()](file) as entries:
        images = {entry: name for name, entry in entries.items() if len(entry.shape) > 1}
        if not images:
            raise ValueError("it holds no image")
        return [default] if (default := _find_default_name(entries, file)) else [*images.values()]


def read_pulses(
    path: PathLike, name: str | None = None, *, max_pulses: int | None = None
) -> Measurement:
    """Read a record of single pulses, of shape (pulses, ...), for `replay`.

    Parameters
    ----------
    path, name
        A PTU image; a file with ``bits``, from ``numpy.packbits(frames, axis=0)``, and their number
        ``n_trials``; or any array that `read` reads.
    max_pulses
        Keep only the first pulses, such as a rule's `max_trials`, to save memory.

    Returns
    -------
    Measurement
        Its `values` say, for each pulse and pixel, whether there was a detection.

    Raises
    ------
    ValueError
        As `read` does, and if the pulse indices of a PTU file cannot be real.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> bits = np.packbits([[0, 1], [1, 1], [0, 0]], axis=0)
    >>> with TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/pulses.npz", bits=bits, n_trials=3)
    ...     frames = read_pulses(f"{folder}/pulses.npz").values
    >>> frames.sum(axis=0).tolist()
    [1, 2]
    """
    most = MAX_COUNT if max_pulses is None else as_whole("max_pulses", max_pulses, least=1)
    with _explain_errors(path) as file:
        if file.suffix.lower() == ".ptu":
            if name is not None:
                raise ValueError(f"it has one record of pulses: leave out the name {name!r}")
            with open_image(file) as image:
                return _add_source(file, image.pulses(most))
        with FORMATS[file.suffix.lower()](file) as entries:
            if name in (None, "bits") and {"bits", "n_trials"} <= entries.keys():
                return _add_source(file, _unpack_bits(entries, most))
            found = _load_entry(entries, _pick_name(entries, name, file))
            return _add_source(
                file, replace(found, values=np.asarray(np.atleast_1d(found.values)[:most]))
            )


def read_rois(path: PathLike, like: Measurement | tuple[int, ...]) -> Rois:
    """Read ImageJ's regions of interest as labels, for `measure` and `lifetime`.

    A pixel belongs to an ROI if its centre is inside, and a point selects the pixel under it.
    Lines, and ROIs that lie outside the image, are left out with a warning. ROIs that were all
    drawn on one frame or slice apply to the whole stack. Otherwise each applies only to its own.

    Parameters
    ----------
    path
        A .roi file, or a .zip file of them, such as the ROI Manager's RoiSet.zip.
    like
        The image that they were drawn on: what `read` returned, or its shape.

    Returns
    -------
    Rois
        The labels, and the name of each.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from roifile import ImagejRoi
    >>> with TemporaryDirectory() as folder:
    ...     outline = ImagejRoi.frompoints([[1, 0], [3, 0], [3, 1], [1, 1]], name="nucleus")
    ...     outline.tofile(f"{folder}/cell.roi")
    ...     rois = read_rois(f"{folder}/cell.roi", (2, 4))
    >>> rois.names, rois.labels.tolist()
    (['nucleus'], [[0, 1, 1, 0], [0, 0, 0, 0]])
    """
    with _explain_errors(path, ROI_SUFFIXES) as file:
        if isinstance(like, Measurement):
            return load_rois(file, like.values.shape, like.calibration)
        return load_rois(file, like, Calibration())


@contextmanager
def _explain_errors(path: PathLike, suffixes: Collection[str] = FORMATS) -> Iterator[Path]:
    """Check that the file exists in a known format, and add its name to any error in the block."""
    file = Path(path)
    if not (file.is_file() or (is_zarr(file) and file.is_dir())):
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
    if file.suffix.lower() not in suffixes:
        raise ValueError(f"cannot read {path}: the name must end in one of {', '.join(suffixes)}")
    try:
        yield file
    except (ImportError, PermissionError, MemoryError):
        raise
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    except Exception as error:  # damaged, foreign or unsupported: the libraries do not say which
        raise ValueError(
            f"cannot read {path}: it could not be decoded as a {file.suffix} file ({error})"
        ) from error


def _find_default_name(entries: Entries, file: Path) -> str | None:
    paired = {"counts", "trials"} <= entries.keys()
    default = "counts" if paired else _DEFAULTS.get(file.suffix.lower())
    return default if default in entries else None


def _pick_name(entries: Entries, name: str | None, file: Path) -> str:
    if not entries:
        raise ValueError("it holds no array of real numbers")
    first = next(iter(entries))
    if name is None and len(set(entries.values())) == 1:
        return first
    if name is not None and (found := name.lstrip("/")) in entries:
        return found
    listed = [f"{key} {entry.shape}" for key, entry in entries.items()]
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED} more"]
    problem = "it holds several arrays" if name is None else f"it has no array {name!r}"
    raise ValueError(
        f"{problem}; pick one of {', '.join(listed)}, as in {file.name}:{first} on the command "
        f"line or name={first!r} in Python"
    )


def _load_entry(entries: Entries, name: str) -> Measurement:
    if not entries[name].lazy:
        check_size("its array", entries[name].shape)
    found = entries[name].load()
    if found.values.dtype.kind not in "buif":
        raise ValueError(f"it holds {found.values.dtype} values, not real numbers")
    return found


def _unpack_bits(entries: Entries, most: int) -> Measurement:
    bits = np.atleast_1d(_load_entry(entries, "bits").values)
    pulses = as_whole("n_trials", _load_entry(entries, "n_trials").values.squeeze())
    if bits.dtype != np.uint8 or len(bits) != -(-pulses // 8):
        raise ValueError(f"bits must be uint8, with {pulses} pulses packed along its first axis")
    pulses = min(pulses, most)
    check_size("the record of pulses", (pulses, *bits.shape[1:]))
    return Measurement(np.unpackbits(bits, axis=0, count=pulses).view(bool))


def _add_source(file: Path, found: Measurement) -> Measurement:
    sources = map(Path.resolve, (file, *found.sources))
    return replace(found, sources=tuple(dict.fromkeys(sources)))
