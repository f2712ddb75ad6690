"""`reconstruct` on a Dask array: a stack signal by signal, and a mosaic in overlapping tiles.

Every step is one blockwise layer, so the graph is quick to build and no chunk is loaded for each
task that needs it. Between the steps, a block is an object array that holds one Python value.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.graph_manipulation import bind
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from pybernstop._checks import as_real, broadcast
from pybernstop.diagnosis.examining import (
    apply_findings,
    diagnose_alone,
    diagnose_noise,
    diagnose_optics,
    plan_sample,
    screen_and_warn,
    screen_flags,
    screen_pixels,
)
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.estimation import (
    Options,
    choose_settings,
    fit_signal,
    gives_errors,
    known_settings,
    make_sampler,
)
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.pixels import Pixels, as_pixels
from pybernstop.inputs.preparation import Prepared
from pybernstop.methods.estimator import Choice
from pybernstop.methods.selection.excerpt import Sampler, Tile
from pybernstop.result import FACTS, MAPS, Reconstruction, stacked_fact
from pybernstop.solvers.iteration import warn_unconverged

_LONGEST_TILE = {1: 2**20, 2: 1024, 3: 128}
_OVERLAP = {1: 512, 2: 64, 3: 16}  # as far as one pixel's counts still visibly reach
_HELD_BYTES = 2**28  # so much input may wait in memory while a sample is diagnosed


class _Fact(Delayed):
    """Optimised together with the image, or ``dask.compute`` would make every tile twice."""

    __dask_optimize__ = staticmethod(da.Array.__dask_optimize__)


def reconstruct_lazily(data: Prepared, options: Options) -> Reconstruction:
    """The result for Dask counts. Every attribute of it is lazy."""
    options = replace(options, control=options.control.with_workers(1))  # Dask shares out the cores
    stack, sampler = data.stack, make_sampler(data.stack.shape, options)
    cuts, last = _cuts(sampler), range(-len(stack.axes), 0)
    chunks, bare = (*((1,) * length for length in stack.outer), *cuts), [0] * len(cuts)
    sources, read, excerpts, found = _survey(data, options, sampler)

    def tiles(margins: Sequence[int], after: Any = None) -> list[Any]:
        return [_cut_tiles(values, stack, chunks, margins, after) for values in sources]

    # Input that is read afresh, once what it waits for is done, need not all be held in memory.
    held = sum(values.nbytes for values in sources) <= _HELD_BYTES
    guessed = options.psf is not None or (options.method == "auto" and options.noise is None)
    if not sampler.needed:
        later = tiles(bare, None if held or not guessed else found)
        results = _boxes(partial(_whole, options, read), *later, found)
    else:
        whole_pass = known_settings(options) is None or (guessed and stack.may_differ)
        settings = _boxes(partial(_choose, options), found, *[excerpts] * whole_pass)
        margins = _margins(options, cuts)
        later = tiles(margins, settings if whole_pass or guessed else None)
        results = _boxes(partial(_tile, options, read, cuts, margins), *later, settings)

    maps: dict[str, Any] = {}
    for name in MAPS if gives_errors(options) else set(MAPS) - {"error"}:
        meta = np.empty((0,) * len(chunks), bool if name == "ignored" else float)
        values = results.map_blocks(_map, name, len(stack.outer), chunks=chunks, meta=meta)
        maps[name] = da.moveaxis(values, last, stack.axes)
    parts = _boxes(_without_maps, results).rechunk(-1)
    facts: dict[str, Any] = {name: _fact(name, parts, stack) for name in FACTS}
    return Reconstruction(**maps, **facts)


def diagnose_lazily(data: Prepared, options: Options) -> tuple[NDArray[np.object_], Any]:
    """The diagnosis of each signal, which is computed now, and a lazy mask of what is left out."""
    stack, sampler = data.stack, make_sampler(data.stack.shape, options)
    sources, read, excerpts, lazy = _survey(data, options, sampler)
    if None in (found := lazy.compute()):
        alone = _boxes(lambda _, excerpt: diagnose_alone(excerpt.item()[0], options), excerpts)
        found = np.where(np.equal(found, None), alone.compute(), found)  # type: ignore[call-overload]
    found, chunks = (
        found.reshape(stack.outer),
        (*excerpts.chunks[: len(stack.outer)], *_cuts(sampler)),
    )

    def screen(*blocks: Any, block_id: tuple[int, ...]) -> Any:
        settings = apply_findings(found[block_id[: len(stack.outer)]], options)
        return screen_pixels(read(*blocks), settings).ignored.reshape(blocks[0].shape)

    tiles = (_cut_tiles(values, stack, chunks, [0] * len(stack.axes), None) for values in sources)
    mask = da.map_blocks(screen, *tiles, meta=np.empty((0,) * len(chunks), bool))
    return found, mask.transpose(np.argsort(stack.order).tolist())


def _survey(
    data: Prepared, options: Options, sampler: Sampler
) -> tuple[list[Any], Callable[..., Pixels], Any, Any]:
    """The arrays, what makes `Pixels` of their blocks, and each signal's excerpt and diagnosis."""
    stack, given = data.stack, data.arrays
    numbers = {name: value for name, value in given.items() if not np.ndim(value)}
    names = [name for name in given if name not in numbers]
    sources = [_as_dask(name, given[name], stack.whole) for name in names]
    read = partial(_pixels, numbers, names, len(stack.outer))
    chunks, bare = (*((1,) * n for n in stack.outer), *_cuts(sampler)), [0] * len(stack.axes)
    tiles = [_cut_tiles(values, stack, chunks, bare, None) for values in sources]
    excerpts, signals = (
        _excerpts(options, sampler, read, tiles),
        [_split(x, stack) for x in sources],
    )
    found = _diagnose(options, stack, partial(_pixels, numbers, names, 0), signals, excerpts)
    return sources, read, excerpts, found


def _as_dask(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    if not isinstance(values, da.Array):
        as_real(name, values)
        values = da.from_array(np.asanyarray(values), asarray=False)
    broadcast(name, np.broadcast_to(0, values.shape), shape)
    return values


def _cuts(sampler: Sampler) -> list[tuple[int, ...]]:
    """The lengths of the tiles. Each starts on one of the sampler's tiles, and holds one."""
    if not sampler.needed:
        return [(length,) for length in sampler.shape]
    cuts = []
    for length, side in zip(sampler.shape, sampler.sides, strict=True):
        step = max(_LONGEST_TILE[len(sampler.shape)] // side, 1) * side
        cuts.append(tuple(np.diff([*range(0, length - side + 1, step), length]).tolist()))
    return cuts


def _margins(options: Options, cuts: list[tuple[int, ...]]) -> list[int]:
    """How far a tile reaches into its neighbours along each axis."""
    ndim = len(cuts)
    # Margins keep to the prior's grid, so that a tile's result is nearly that of the whole.
    widths = (0,) * ndim if options.psf is None else options.psf.shape
    grid = min(_OVERLAP[ndim], 32)
    margins = [_OVERLAP[ndim] + -(-width // grid) * grid for width in widths]
    return [min(m, *along) * (len(along) > 1) for m, along in zip(margins, cuts, strict=True)]


def _split(values: Any, stack: Stack) -> Any:
    """The array in the shape of the counts, with the axes of a signal last."""
    return da.broadcast_to(values, stack.whole).transpose(stack.order)


def _cut_tiles(
    values: Any,
    stack: Stack,
    chunks: tuple[tuple[int, ...], ...],
    margins: Sequence[int],
    after: Any,
) -> Any:
    """An array with a block for each tile and its margins, read once `after` has been computed.

    To cut tiles from chunks, Dask keeps whole rows or slabs of them in memory. So if the array is
    still the one that `read` gave for a Zarr, each tile of a mosaic is read from that instead.
    """
    depth = [0] * len(stack.outer) + [*margins]
    stored = values.dask.get(f"original-{values.name}")
    mosaic = any(len(along) > 1 for along in chunks[len(stack.outer) :])
    if not (mosaic and getattr(stored, "reads_any_region", False) and stored.shape == stack.whole):
        tiles = _split(values if after is None else bind(values, after), stack).rechunk(chunks)
        return da.overlap.overlap(tiles, tuple(depth), "none") if any(depth) else tiles
    spans = []
    for along, margin in zip(chunks, depth, strict=True):
        edges = [0, *itertools.accumulate(along)]
        pairs = itertools.pairwise(edges)
        spans.append([slice(max(a - margin, 0), min(b + margin, edges[-1])) for a, b in pairs])

    def read(block_id: tuple[int, ...]) -> Any:
        region = (spans[place][block_id[place]] for place in np.argsort(stack.order))
        return stored[*region].transpose(stack.order)

    wide = tuple(tuple(span.stop - span.start for span in along) for along in spans)
    tiles = da.map_blocks(read, chunks=wide, meta=values._meta, name=f"read-{uuid.uuid4().hex}")
    return tiles if after is None else bind(tiles, after)


def _excerpts(
    options: Options, sampler: Sampler, read: Callable[..., Pixels], arrays: list[Any]
) -> Any:
    """The excerpt of each signal, with its importance. That of a mosaic takes a pass over it."""
    if not sampler.needed:
        return _boxes(lambda _, *blocks: (screen_flags(read(*blocks), options), 1.0), *arrays)
    drawn = _boxes(partial(_draw, options, sampler, read, _cuts(sampler)), *arrays)
    merge, axes = partial(_merge, sampler), tuple(range(-len(sampler.shape), 0))
    drawn = da.reduction(drawn, merge, merge, axes, True, object, split_every=4, meta=drawn._meta)
    return _boxes(lambda _, tiles: sampler.joined(tiles.item()), drawn)


def _diagnose(
    options: Options, stack: Stack, read: Callable[..., Pixels], arrays: list[Any], excerpts: Any
) -> Any:
    """The diagnosis of each signal, or None if it shares none. Only a sample is read."""
    channels = []
    for channel, middle in stack.list_channels():
        cuts = plan_sample(stack, channel, options)
        runs = [cut(values).rechunk(-1) for cut in cuts for values in arrays]
        inputs = [*runs, *[excerpts[middle]] * (options.psf is not None)]
        task = partial(_diagnose_channel, options, read, len(cuts), stack.may_differ)
        keys = [(x.name, *(0,) * x.ndim) for x in inputs]
        name = f"diagnose-{uuid.uuid4().hex}"
        graph = HighLevelGraph.from_collections(name, {(name, 0): (task, *keys)}, inputs)
        channels.append(da.Array(graph, name, ((1,),), meta=np.empty(0, object)))
    found = da.concatenate(channels).reshape(*stack.channels, *[1] * len(stack.axes)).rechunk(1)
    return da.broadcast_to(found, excerpts.shape, excerpts.chunks)


def _diagnose_channel(
    options: Options, read: Callable[..., Pixels], count: int, unsure: bool, *blocks: Any
) -> NDArray[Any]:
    """The `blocks` are the arrays of `count` runs of frames and then, under a PSF, an excerpt."""
    each = (len(blocks) - (options.psf is not None)) // max(count, 1)
    runs = [read(*blocks[run * each : (run + 1) * each]) for run in range(count)]
    found = diagnose_noise(runs, options, unsure)
    if found is not None and options.psf is not None:
        pixels, importance = blocks[-1].item()
        found = diagnose_optics(pixels, importance, found, options)
    return _box(found, 1)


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
    """Of the `blocks`, one for each name, without their first `outer` axes."""
    signals = (block[(0,) * outer] for block in blocks)
    return as_pixels(**numbers, **dict(zip(names, signals, strict=True)))


def _whole(
    options: Options, read: Callable[..., Pixels], index: object, *blocks: Any
) -> Reconstruction:
    pixels = read(*blocks[:-1])
    settings = _choose(options, index, blocks[-1], _box((pixels, 1.0), 0))
    return _fit(pixels, *settings, options)


def _fit(pixels: Pixels, found: Diagnosis, choice: Choice, options: Options) -> Reconstruction:
    pixels = screen_and_warn(pixels, found, options)
    result = fit_signal(pixels, choice, apply_findings(found, options))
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
    return sampler.draw(screen_flags(read(*blocks), options), tuple(origin))


def _merge(sampler: Sampler, draws: NDArray[Any], axis: object, keepdims: bool) -> NDArray[Any]:
    return _box(sampler.best(itertools.chain(*draws.flat)), draws.ndim)


def _choose(options: Options, _: object, shared: Any, *excerpt: Any) -> tuple[Diagnosis, Choice]:
    """A signal's diagnosis and settings. Its `excerpt` is given only if either may need it."""
    pixels, importance = excerpt[0].item() if excerpt else cast(Any, (None, 1.0))
    found = shared.item() or diagnose_alone(pixels, options)
    settings = apply_findings(found, options)
    choice = known_settings(settings)
    return found, choice or choose_settings(screen_pixels(pixels, settings), importance, settings)


def _tile(
    options: Options,
    read: Callable[..., Pixels],
    cuts: list[tuple[int, ...]],
    margins: list[int],
    index: tuple[int, ...],
    *blocks: Any,
) -> Reconstruction:
    found, choice = blocks[-1].item()
    result = _fit(read(*blocks[:-1]), found, choice, options)
    places = zip(cuts, margins, index[-len(cuts) :], strict=True)
    inner = tuple(slice(m * (i > 0), m * (i > 0) + along[i]) for along, m, i in places)
    maps = {name: getattr(result, name) for name in MAPS}
    maps = {name: values[inner].copy() for name, values in maps.items() if values is not None}
    if result.shifts is not None:  # from the frame before the tile's own
        maps["shifts"] = result.shifts[inner[0]] - result.shifts[max(inner[0].start - 1, 0)]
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
    if name == "shifts" and worst[0].shifts is not None:
        signals = parts.reshape(stack.count, parts.shape[-3], -1)
        worst = [
            replace(x, shifts=_join_shifts(own)) for x, own in zip(worst, signals, strict=True)
        ]
    return stacked_fact(name, worst, stack.outer)


def _join_shifts(tiles: NDArray[Any]) -> NDArray[Any]:
    """The path of a movie, from that of the tiles that show motion in each span of time."""
    path = np.zeros((1, 2))
    for span in tiles:
        moving = [tile.shifts for tile in span if tile.shifts.any()] or [span[0].shifts]
        path = np.vstack([path, path[-1] + np.median(moving, axis=0)])
    return path[1:]
