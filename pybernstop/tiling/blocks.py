"""Cutting Dask arrays into one block for each tile, and applying a function to each block.

Every step is one blockwise layer, so the graph is quick to build and no chunk is loaded for each
task that needs it. Python values pass between the steps in boxes: a box is a block of dtype object
with a single element.
"""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.graph_manipulation import bind
from numpy.typing import NDArray

from pybernstop._checks import as_real, broadcast
from pybernstop._threads import with_one_blas_thread
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.pixels import Pixels, as_pixels
from pybernstop.methods.selection.excerpt import Sampler

Lengths = list[tuple[int, ...]]  # for each axis of a signal, the lengths of its tiles

# These are in pixels, by the number of axes of a signal.
_LONGEST_TILE = {1: 2**20, 2: 1024, 3: 128}
_OVERLAP = {1: 512, 2: 64, 3: 16}  # beyond this distance a count has no visible effect on the image
_PRIOR_GRID = 32  # margins keep to the learned prior's grid, so that tiles agree with a whole fit


def plan_tiles(sampler: Sampler) -> Lengths:
    """The lengths of the tiles. Each starts where a tile of the sampler does, and is no shorter."""
    if not sampler.needed:
        return [(length,) for length in sampler.shape]
    lengths = []
    for length, side in zip(sampler.shape, sampler.sides, strict=True):
        step = max(_LONGEST_TILE[len(sampler.shape)] // side, 1) * side
        lengths.append(tuple(np.diff([*range(0, length - side + 1, step), length]).tolist()))
    return lengths


def plan_margins(psf: NDArray[Any] | None, lengths: Lengths) -> list[int]:
    """How far a tile extends into its neighbours along each axis; 0 along one that is not cut."""
    ndim = len(lengths)
    widths = (0,) * ndim if psf is None else psf.shape
    grid = min(_OVERLAP[ndim], _PRIOR_GRID)
    margins = [_OVERLAP[ndim] + math.ceil(width / grid) * grid for width in widths]
    return [min(m, *along) * (len(along) > 1) for m, along in zip(margins, lengths, strict=True)]


def as_dask(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    """The argument of this `name` as a Dask array, checked to broadcast to `shape`."""
    if not isinstance(values, da.Array):
        as_real(name, values)
        values = da.from_array(np.asanyarray(values), asarray=False)
    broadcast(name, np.broadcast_to(0, values.shape), shape)
    return values


def split_signals(values: Any, stack: Stack) -> Any:
    """The array in the shape of the counts, with the axes of a signal last, as in `Stack.split`."""
    return da.broadcast_to(values, stack.whole).transpose(stack.order)


def cut_tiles(
    values: Any, stack: Stack, lengths: Lengths, margins: Sequence[int] = (), after: Any = None
) -> Any:
    """An array with a block for each tile and its margins, read once `after` has been computed.

    To cut tiles from chunks, Dask keeps whole rows or slabs of them in memory. So if the array is
    still the one that `read` gave for a Zarr, each tile of a mosaic is read from the Zarr instead.
    """
    chunks = list_chunks(stack, lengths)
    depths = [0] * (len(chunks) - len(margins)) + [*margins]
    zarr = values.dask.get(f"original-{values.name}")
    mosaic = any(len(along) > 1 for along in lengths)
    if not (mosaic and getattr(zarr, "reads_any_region", False) and zarr.shape == stack.whole):
        values = values if after is None else bind(values, after)
        tiles = split_signals(values, stack).rechunk(chunks)
        return da.overlap.overlap(tiles, tuple(depths), "none") if any(depths) else tiles
    spans = []
    for along, margin in zip(chunks, depths, strict=True):
        edges = [0, *itertools.accumulate(along)]
        pairs = itertools.pairwise(edges)
        spans.append([slice(max(a - margin, 0), min(b + margin, edges[-1])) for a, b in pairs])

    def read_tile(block_id: tuple[int, ...]) -> Any:
        region = (spans[place][block_id[place]] for place in np.argsort(stack.order))
        return zarr[*region].transpose(stack.order)

    with_margins = tuple(tuple(span.stop - span.start for span in along) for along in spans)
    name = f"read-{uuid.uuid4().hex}"
    tiles = da.map_blocks(read_tile, chunks=with_margins, meta=values._meta, name=name)
    return tiles if after is None else bind(tiles, after)


def list_chunks(stack: Stack, lengths: Lengths) -> tuple[tuple[int, ...], ...]:
    """The chunks of an array that has a block for each tile of each signal."""
    return *((1,) * count for count in stack.outer), *lengths


def pixels_from_blocks(
    scalars: dict[str, Any], names: list[str], outer: int, *blocks: Any
) -> Pixels:
    """`Pixels` from the `scalars` and a block for each name, less its first `outer` axes."""
    signals = (block[(0,) * outer] for block in blocks)
    return as_pixels(**scalars, **dict(zip(names, signals, strict=True)))


def map_to_boxes(function: Callable[..., Any], *arrays: Any) -> Any:
    """An array with a box for each block, which holds ``function(block's index, *blocks)``."""
    chunks = tuple((1,) * count for count in arrays[0].numblocks)
    meta = np.empty((0,) * arrays[0].ndim, object)
    return da.map_blocks(_call_and_box, function, *arrays, chunks=chunks, meta=meta)


@with_one_blas_thread
def _call_and_box(function: Callable[..., Any], *blocks: Any, block_id: Any = None) -> NDArray[Any]:
    return make_box(function(block_id, *blocks), len(block_id))


def make_box(value: object, ndim: int) -> NDArray[Any]:
    """An array with `ndim` axes whose only element is the `value`, even if that is a sequence."""
    box = np.empty((1,) * ndim, object)
    box[(0,) * ndim] = value
    return box
