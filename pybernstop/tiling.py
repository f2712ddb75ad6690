"""`reconstruct` on a Dask array: a stack signal by signal, and a mosaic in overlapping tiles.

Every step is one blockwise layer, so the graph is quick to build and no chunk is loaded for each
task that needs it. Between the steps, a block is an object array that holds one Python value.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.graph_manipulation import bind
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from pybernstop._checks import as_real, broadcast
from pybernstop.estimation import (
    Options,
    build_model,
    diagnose_and_choose,
    fit_signal,
    gives_errors,
    make_sampler,
    reconstruct_signal,
    screen_pixels,
)
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.pixels import Pixels, as_pixels
from pybernstop.inputs.preparation import Prepared
from pybernstop.methods.selection.excerpt import Sampler, Tile
from pybernstop.result import FACTS, MAPS, Reconstruction, stacked_fact
from pybernstop.solvers.iteration import warn_unconverged

_LONGEST_TILE = {1: 2**20, 2: 1024, 3: 128}
_OVERLAP = {1: 512, 2: 64, 3: 16}  # as far as one pixel's counts still visibly reach


class _Fact(Delayed):
    """Optimised together with the image, or ``dask.compute`` would make every tile twice."""

    __dask_optimize__ = staticmethod(da.Array.__dask_optimize__)


def reconstruct_lazily(data: Prepared, options: Options) -> Reconstruction:
    """The result for Dask counts. Every attribute of it is lazy."""
    stack, given = data.stack, data.arrays
    options = replace(options, control=options.control.with_workers(1))  # Dask shares out the cores
    sampler, last = make_sampler(stack.shape, options), range(-len(stack.axes), 0)
    cuts = _cuts(sampler) if sampler.needed else [(length,) for length in stack.shape]
    chunks = (*((1,) * length for length in stack.outer), *cuts)
    numbers = {name: value for name, value in given.items() if not np.ndim(value)}
    names = [name for name in given if name not in numbers]
    sources = [_as_dask(name, given[name], stack.whole) for name in names]
    repeats = stack.count > 1 and options.method == "auto" and options.noise is None

    def tiles(arrays: Sequence[Any]) -> list[Any]:
        wholes = (da.broadcast_to(values, stack.whole) for values in arrays)
        cut = [da.moveaxis(values, stack.axes, last).rechunk(chunks) for values in wholes]
        if repeats:  # each frame's neighbour, whose difference from it shows the noise
            along = (slice(None),) * stack.series
            cut += [da.concatenate([c[*along, 1:], c[*along, -2:-1]], stack.series) for c in cut]
        return cut

    read = partial(_pixels, numbers, names, len(stack.outer))
    if sampler.needed:
        settings = _settings(options, sampler, read, tiles(sources))
        # Read the input afresh once the settings are chosen, or all of it would wait in memory.
        results = _mosaic(options, sampler, read, tiles(bind(sources, settings)), settings)
    else:
        results = _boxes(partial(_whole, options, read), *tiles(sources))

    maps: dict[str, Any] = {}
    for name in MAPS if gives_errors(options) else set(MAPS) - {"error"}:
        meta = np.empty((0,) * len(chunks), bool if name == "ignored" else float)
        values = results.map_blocks(_map, name, len(stack.outer), chunks=chunks, meta=meta)
        maps[name] = da.moveaxis(values, last, stack.axes)
    parts = _boxes(_without_maps, results).rechunk(-1)
    facts: dict[str, Any] = {name: _fact(name, parts, stack) for name in FACTS}
    return Reconstruction(**maps, **facts)


def _as_dask(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    if not isinstance(values, da.Array):
        as_real(name, values)
        values = da.from_array(np.asanyarray(values), asarray=False)
    broadcast(name, np.broadcast_to(0, values.shape), shape)
    return values


def _cuts(sampler: Sampler) -> list[tuple[int, ...]]:
    """The lengths of the tiles. Each starts on one of the sampler's tiles, and holds one."""
    cuts = []
    for length, side in zip(sampler.shape, sampler.sides, strict=True):
        step = max(_LONGEST_TILE[len(sampler.shape)] // side, 1) * side
        cuts.append(tuple(np.diff([*range(0, length - side + 1, step), length]).tolist()))
    return cuts


def _settings(
    options: Options, sampler: Sampler, read: Callable[..., Pixels], arrays: list[Any]
) -> Any:
    """The first pass over a mosaic, which gathers an excerpt and chooses on it."""
    drawn = _boxes(partial(_draw, options, sampler, read, _cuts(sampler)), *arrays)
    merge, axes = partial(_merge, sampler), tuple(range(-len(sampler.shape), 0))
    drawn = da.reduction(drawn, merge, merge, axes, True, object, split_every=4, meta=drawn._meta)
    return _boxes(partial(_choose, options, sampler), drawn)


def _mosaic(
    options: Options,
    sampler: Sampler,
    read: Callable[..., Pixels],
    arrays: list[Any],
    settings: Any,
) -> Any:
    """The second pass, which fits each tile with its margins."""
    ndim, cuts = len(sampler.shape), _cuts(sampler)
    axes = range(settings.ndim - ndim, settings.ndim)
    # Margins keep to the prior's grid, so that a tile's result is nearly that of the whole.
    widths = (0,) * ndim if options.psf is None else options.psf.shape
    grid = min(_OVERLAP[ndim], 32)
    margins = [_OVERLAP[ndim] + -(-width // grid) * grid for width in widths]
    margins = [min(margin, *along) for margin, along in zip(margins, cuts, strict=True)]
    depth = {axis: m * (len(c) > 1) for axis, m, c in zip(axes, margins, cuts, strict=True)}
    wide = (da.overlap.overlap(values, depth, "none") for values in arrays)
    return _boxes(partial(_tile, options, read, cuts, margins), *wide, settings)


def _boxes(function: Callable[..., Any], *arrays: Any) -> Any:
    """``function(block's index, *blocks)`` for each block."""
    ndim = arrays[0].ndim
    chunks = tuple((1,) * count for count in arrays[0].numblocks)
    meta = np.empty((0,) * ndim, object)
    return da.map_blocks(_boxed_call, function, *arrays, chunks=chunks, meta=meta)


def _boxed_call(function: Callable[..., Any], *blocks: Any, block_id: Any = None) -> NDArray[Any]:
    return _box(function(block_id, *blocks), len(block_id))


def _box(value: object, ndim: int) -> NDArray[Any]:
    box = np.empty((1,) * ndim, object)
    box[(0,) * ndim] = value
    return box


def _pixels(numbers: dict[str, Any], names: list[str], outer: int, *blocks: Any) -> Pixels:
    """Of the `blocks`, one for each name. Any further ones are those of the neighbouring frame."""
    signals = [block[(0,) * outer] for block in blocks]
    own, *repeat = (
        as_pixels(**numbers, **dict(zip(names, signals[start:], strict=False)))
        for start in range(0, len(signals), len(names))
    )
    return own.beside(*repeat) if repeat else own


def _whole(
    options: Options, read: Callable[..., Pixels], _: object, *blocks: Any
) -> Reconstruction:
    result = reconstruct_signal(read(*blocks), options)
    warn_unconverged(result.residual, options.control)
    return result


def _draw(
    options: Options,
    sampler: Sampler,
    read: Callable[..., Pixels],
    cuts: list[tuple[int, ...]],
    index: tuple[int, ...],
    *blocks: Any,
) -> list[Tile]:
    origin = (sum(along[:i]) for along, i in zip(cuts, index[-len(cuts) :], strict=True))
    return sampler.draw(screen_pixels(read(*blocks), options), tuple(origin))


def _merge(sampler: Sampler, draws: NDArray[Any], axis: object, keepdims: bool) -> NDArray[Any]:
    return _box(sampler.best(itertools.chain(*draws.flat)), draws.ndim)


def _choose(options: Options, sampler: Sampler, _: object, tiles: NDArray[Any]) -> Any:
    excerpt, importance = sampler.joined(tiles.item())
    return diagnose_and_choose(excerpt, options, importance)[1:]


def _tile(
    options: Options,
    read: Callable[..., Pixels],
    cuts: list[tuple[int, ...]],
    margins: list[int],
    index: tuple[int, ...],
    *blocks: Any,
) -> Reconstruction:
    pixels, (found, choice) = screen_pixels(read(*blocks[:-1]), options), blocks[-1].item()
    result = fit_signal(pixels, build_model(pixels, found, options), found, choice, options)
    warn_unconverged(result.residual, options.control)
    places = zip(cuts, margins, index[-len(cuts) :], strict=True)
    inner = tuple(slice(m * (i > 0), m * (i > 0) + along[i]) for along, m, i in places)
    maps = {name: getattr(result, name) for name in MAPS}
    maps = {name: values[inner].copy() for name, values in maps.items() if values is not None}
    return replace(result, **maps, objective=None)


def _map(result: NDArray[Any], name: str, outer: int) -> Any:
    return getattr(result.item(), name)[(None,) * outer]


def _without_maps(_: object, result: NDArray[Any]) -> Any:
    return replace(result.item(), **dict.fromkeys(MAPS))


def _fact(name: str, parts: Any, stack: Stack) -> Delayed:
    key = f"{name}-{parts.name}"
    task = partial(_worst_fact, name, stack), (parts.name, *(0,) * parts.ndim)
    return _Fact(key, HighLevelGraph.from_collections(key, {key: task}, [parts]))  # type: ignore[no-untyped-call]


def _worst_fact(name: str, stack: Stack, parts: NDArray[Any]) -> Any:
    """Of each signal, that of the tile that is furthest from converged."""
    tiles: Sequence[Any] = list(parts.reshape(stack.count, -1))
    worst = [max(own, key=lambda part: part.residual) for own in tiles]
    return stacked_fact(name, worst, stack.outer)
