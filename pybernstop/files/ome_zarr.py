"""OME-Zarr images, which are read and written a chunk at a time through Dask."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._atomic import atomic_folder
from pybernstop._extras import import_extra
from pybernstop._warnings import warn
from pybernstop.files.hyperstack import assign_axes, central_piece, rearrange, restore_axes
from pybernstop.files.measurement import (
    Calibration,
    Entries,
    Entry,
    Measurement,
    PathLike,
    Steps,
    brightest_colour,
    known_steps,
    lookup_table,
)
from pybernstop.files.units import LENGTHS, TIMES, unit_symbol
from pybernstop.inputs.axes import letters_of

_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}  # in order
_CHUNK_SIDE = 1024
_TASK_BYTES = 2**23  # smaller chunks are read several at a time, which keeps Dask's graph small


def is_zarr(path: PathLike) -> bool:
    """Whether a path has the suffix of a Zarr folder."""
    return Path(path).suffix.lower() == ".zarr"


def holds_zarr(folder: Path) -> bool:
    """Whether a folder has the metadata of a Zarr array or group."""
    return any((folder / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


@contextmanager
def open_zarr(path: Path) -> Iterator[Entries]:
    """The images at full resolution, and any plain arrays, by their paths. The root is `image`."""
    zarr = import_extra("zarr", "zarr")
    if not holds_zarr(path):
        raise ValueError("it is not a Zarr folder")

    def visit(node: Any) -> Iterator[tuple[str, Entry]]:
        metadata, array = node.attrs.get("ome", node.attrs), node
        if "multiscales" in metadata:
            array = node[metadata["multiscales"][0]["datasets"][0]["path"]]
        if isinstance(array, zarr.Array):
            yield (
                node.path or "image",
                Entry(array.shape, partial(_load_array, path, node, array), True),
            )
        if isinstance(node, zarr.Group):
            for folder in sorted(filter(holds_zarr, (path / node.path).iterdir())):
                # The arrays within an image are its levels of resolution.
                if isinstance(child := node[folder.name], zarr.Group) or array is node:
                    yield from visit(child)

    yield dict(visit(zarr.open(path.resolve(), mode="r")))


def _load_array(path: Path, node: Any, array: Any) -> Measurement:
    metadata = node.attrs.get("ome", node.attrs)
    image = metadata.get("multiscales", [{"datasets": [{}]}])[0]
    # Plain arrays may name their axes too. OME's first versions always had the same five.
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    described = image.get("coordinateSystems", [image])[0].get("axes")
    described = described or names or ([] if array is node else "tczyx")
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in described]
    letters = letters_of(
        axis["type"] if axis.get("type") in ("time", "channel") else axis["name"] for axis in axes
    )
    scale = _find_scale(image) * _find_scale(image["datasets"][0]) * np.ones(len(axes))
    steps = {
        letter: (size, unit_symbol(axis.get("unit") or ""))
        for letter, size, axis in zip(letters, scale, axes, strict=True)
        if letter in "TZYX" and (axis.get("unit") or size != 1)
    }
    channels = (metadata.get("omero") or {}).get("channels", [])
    colours = [bytes.fromhex(c["color"].lstrip("#"))[:3] for c in channels if c.get("color")]
    calibration = Calibration(
        letters,
        known_steps(steps),
        channels=tuple(channel.get("label") or "" for channel in channels),
        colours=tuple(map(lookup_table, colours)),
    )
    da = import_extra("dask.array", "zarr")
    chunks = da.core.normalize_chunks("auto", array.shape, _TASK_BYTES, array.dtype, array.chunks)
    chunks = [max(own[0] // side, 1) * side for own, side in zip(chunks, array.chunks, strict=True)]
    meta = np.empty((0,) * array.ndim, array.dtype)
    values = da.from_array(_CheckedArray(path.resolve(), array), chunks, name=False, meta=meta)
    values, calibration = restore_axes(values, calibration, node.attrs.get("pybernstop", {}))
    return Measurement(values, None, calibration)


def _find_scale(owner: dict[str, Any], key: str = "coordinateTransformations") -> Any:
    """The product of the scales in a list of transformations, and in any lists within it."""
    scale = np.asarray(owner.get("scale", 1.0))
    for transformation in owner.get(key) or ():
        scale = scale * _find_scale(transformation, "transformations")
    return scale


class _CheckedArray:
    """A Zarr array whose failures name its folder. Dask and `reconstruct` read regions of it."""

    reads_any_region = True

    def __init__(self, path: Path, array: Any):
        self._path, self._array = path, array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __getitem__(self, region: Any) -> NDArray[Any]:
        _check_reachable(self._path)
        try:
            return np.asarray(self._array[region])
        except Exception as error:  # each codec fails in its own way
            cause = f"a chunk could not be decoded ({error})"
            raise ValueError(f"cannot read {self._path}: {cause}") from error


@contextmanager
def stage_zarr(path: PathLike, values: Any, calibration: Calibration) -> Iterator[Any]:
    """Yield a small Dask array. Computing it within the block writes the `values`.

    The caller can thus compute several outputs in one pass. The image, in OME-Zarr 0.4, replaces
    `path` only if the block finishes.
    """
    zarr, da = import_extra("zarr", "zarr"), import_extra("dask.array", "zarr")
    values = np.atleast_2d(values.astype(np.uint8) if values.dtype == bool else values)
    stored, settings = assign_axes(values.shape, calibration)
    axes = "".join(axis for axis in _AXIS_TYPES if axis in stored.axes)
    values = rearrange(values, stored.axes, axes)
    if isinstance(values, da.Array):
        chunks = [along[0] for along in values.chunks]
    else:
        chunks = np.minimum(values.shape, [_CHUNK_SIDE if a in "YX" else 1 for a in axes]).tolist()
        values = da.from_array(values, chunks, name=False)
    metadata = {"multiscales": [_describe_image(axes, stored.steps)], "pybernstop": settings}
    with atomic_folder(path) as folder:
        group = zarr.create_group(folder, zarr_format=2)
        array = group.create_array(
            "0",
            shape=values.shape,
            dtype=values.dtype,
            chunks=tuple(chunks),
            fill_value=np.nan if values.dtype.kind == "f" else 0,
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )
        write = partial(_write_chunk, folder, array)
        meta, single = np.empty((0,) * len(axes), bool), (1,) * len(axes)
        yield values.rechunk(chunks).map_blocks(write, chunks=single, meta=meta)
        if stored.channels or stored.colours:
            metadata["omero"] = {"channels": [*_describe_channels(array, axes, stored)]}
        group.attrs.update(metadata)  # only now do other programs take the folder for an image


def _write_chunk(folder: Path, array: Any, chunk: Any, block_id: Any = None) -> NDArray[np.bool_]:
    _check_reachable(folder)
    array.blocks[block_id] = np.ma.filled(chunk, array.fill_value)
    return np.ones((1,) * chunk.ndim, bool)


def _check_reachable(folder: Path) -> None:
    """Refuse a missing folder, from which Zarr would read blank chunks, or which it would make."""
    if not holds_zarr(folder):
        raise FileNotFoundError(f"{folder} is gone, or a worker of the cluster cannot see it")


def _describe_image(letters: str, steps: Steps) -> dict[str, Any]:
    """OME's metadata for an image with one level of resolution."""
    axes = [{"name": letter.lower(), "type": _AXIS_TYPES[letter]} for letter in letters]
    for letter, axis in zip(letters, axes, strict=True):
        unit = steps.get(letter, (1.0, ""))[1]
        if known := (TIMES if letter == "T" else LENGTHS).get(unit_symbol(unit)):
            axis["unit"] = known[1]
        elif unit:
            warn(f"OME has no unit {unit!r}: the step of {letter} is kept without it")
    scale = [steps.get(letter, (1.0,))[0] for letter in letters]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    return {"version": "0.4", "name": "image", "axes": axes, "datasets": [level]}


def _describe_channels(array: Any, letters: str, calibration: Calibration) -> Iterator[Any]:
    """OME's metadata for each channel. It needs a range for display, taken from the middle."""
    pieces = np.nan_to_num(central_piece(array, [letters.index(letter) for letter in "CYX"]))
    for piece, name, table in zip_longest(pieces, calibration.channels, calibration.colours):
        low, high = float(piece.min()), float(piece.max())
        window = {"min": low, "start": low, "end": high, "max": high}
        colour = brightest_colour(table).hex().upper() if table else "FFFFFF"
        yield {"label": name or "", "color": colour, "window": window, "active": True}
