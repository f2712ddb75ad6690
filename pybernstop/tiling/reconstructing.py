"""Reconstructing a Dask array. All the tiles of a signal are fitted with the same settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from pybernstop.diagnosis.examining import (
    apply_findings,
    diagnose_alone,
    screen_and_warn,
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
from pybernstop.inputs.pixels import Pixels
from pybernstop.inputs.preparation import Prepared
from pybernstop.methods.estimator import Choice
from pybernstop.result import FACTS, MAPS, Reconstruction, stacked_fact
from pybernstop.solvers.iteration import warn_unconverged
from pybernstop.tiling.blocks import (
    Lengths,
    cut_tiles,
    list_chunks,
    make_box,
    map_to_boxes,
    plan_margins,
    plan_tiles,
)
from pybernstop.tiling.diagnosing import plan_diagnosis

_HELD_BYTES = 2**28  # input up to this size is kept in memory while a sample of it is diagnosed


class _Fact(Delayed):
    """A field of the result that is not a map, such as its weight.

    Its graph is optimised together with the image's, or ``dask.compute`` would fit each tile twice.
    """

    __dask_optimize__ = staticmethod(da.Array.__dask_optimize__)


def reconstruct_lazily(data: Prepared, options: Options) -> Reconstruction:
    """The result for Dask counts. Every attribute of it is lazy."""
    options = replace(options, control=options.control.with_workers(1))  # Dask runs the threads
    stack = data.stack
    sampler = make_sampler(stack.shape, options)
    lengths = plan_tiles(sampler)
    arrays, to_pixels, excerpts, shared = plan_diagnosis(data, options, sampler)

    # Where a fit must wait for the diagnosis or the settings, its tile is read again after them.
    # Otherwise Dask would keep all of the input in memory in the meantime.
    diagnosed = options.psf is not None or (options.method == "auto" and options.noise is None)
    if not sampler.needed:
        large = sum(values.nbytes for values in arrays) > _HELD_BYTES
        after = shared if large and diagnosed else None
        tiles = [cut_tiles(values, stack, lengths, after=after) for values in arrays]
        results = map_to_boxes(partial(_fit_whole_signal, options, to_pixels), *tiles, shared)
    else:
        needs_excerpt = known_settings(options) is None or (diagnosed and stack.may_differ)
        inputs = [shared, excerpts] if needs_excerpt else [shared]
        settings = map_to_boxes(partial(_diagnose_and_choose, options), *inputs)
        margins = plan_margins(options.psf, lengths)
        after = settings if needs_excerpt or diagnosed else None
        tiles = [cut_tiles(values, stack, lengths, margins, after) for values in arrays]
        fit = partial(_fit_tile, options, to_pixels, lengths, margins)
        results = map_to_boxes(fit, *tiles, settings)

    maps: dict[str, Any] = {}
    chunks = list_chunks(stack, lengths)
    for name in MAPS if gives_errors(options) else set(MAPS) - {"error"}:
        meta = np.empty((0,) * len(chunks), bool if name == "ignored" else float)
        values = results.map_blocks(_take_map, name, len(stack.outer), chunks=chunks, meta=meta)
        maps[name] = da.moveaxis(values, range(-len(stack.axes), 0), stack.axes)
    without_maps = map_to_boxes(_drop_maps, results).rechunk(-1)
    facts: dict[str, Any] = {name: _delay_fact(name, without_maps, stack) for name in FACTS}
    return Reconstruction(**maps, **facts)


def _diagnose_and_choose(
    options: Options, _: object, shared: Any, *excerpt: Any
) -> tuple[Diagnosis, Choice]:
    """A signal's diagnosis and settings. Its `excerpt` is given only if either may need it."""
    pixels, importance = excerpt[0].item() if excerpt else cast(Any, (None, 1.0))
    found = shared.item() or diagnose_alone(pixels, options)
    settings = apply_findings(found, options)
    choice = known_settings(settings)
    return found, choice or choose_settings(screen_pixels(pixels, settings), importance, settings)


def _fit_whole_signal(
    options: Options, to_pixels: Callable[..., Pixels], index: object, *blocks: Any
) -> Reconstruction:
    """The result for a signal of one tile. The last block is the box with its shared diagnosis."""
    pixels = to_pixels(*blocks[:-1])
    found, choice = _diagnose_and_choose(options, index, blocks[-1], make_box((pixels, 1.0), 0))
    return _fit_pixels(pixels, found, choice, options)


def _fit_tile(
    options: Options,
    to_pixels: Callable[..., Pixels],
    lengths: Lengths,
    margins: list[int],
    index: tuple[int, ...],
    *blocks: Any,
) -> Reconstruction:
    """The result for a tile, less its margins. The last block is the box with its settings."""
    found, choice = blocks[-1].item()
    result = _fit_pixels(to_pixels(*blocks[:-1]), found, choice, options)
    places = zip(lengths, margins, index[-len(lengths) :], strict=True)
    inner = tuple(slice(m * (i > 0), m * (i > 0) + along[i]) for along, m, i in places)
    maps = {name: getattr(result, name) for name in MAPS}
    maps = {name: values[inner].copy() for name, values in maps.items() if values is not None}
    if result.shifts is not None:  # they are measured from the last frame of the tile before
        maps["shifts"] = result.shifts[inner[0]] - result.shifts[max(inner[0].start - 1, 0)]
    return replace(result, **maps, objective=None)


def _fit_pixels(
    pixels: Pixels, found: Diagnosis, choice: Choice, options: Options
) -> Reconstruction:
    pixels = screen_and_warn(pixels, found, options)
    result = fit_signal(pixels, choice, apply_findings(found, options))
    warn_unconverged(result.residual, options.control)
    return result


def _take_map(result: NDArray[Any], name: str, outer: int) -> Any:
    return getattr(result.item(), name)[(None,) * outer]


def _drop_maps(_: object, result: NDArray[Any]) -> Any:
    return replace(result.item(), **dict.fromkeys(MAPS))


def _delay_fact(name: str, results: Any, stack: Stack) -> Delayed:
    """One field for all signals, from a single block that holds the `results` of all tiles."""
    key = f"{name}-{results.name}"
    task = partial(_gather_fact, name, stack), (results.name, *(0,) * results.ndim)
    return _Fact(key, HighLevelGraph.from_collections(key, {key: task}, [results]))  # type: ignore[no-untyped-call]


def _gather_fact(name: str, stack: Stack, results: NDArray[Any]) -> Any:
    """The field of this `name`, taken for each signal from its tile with the largest residual."""
    signals: Sequence[Any] = list(results.reshape(stack.count, -1))
    worst = [max(tiles, key=lambda tile: tile.residual) for tiles in signals]
    if name == "shifts" and worst[0].shifts is not None:
        movies = results.reshape(stack.count, results.shape[-3], -1)
        worst = [replace(x, shifts=_join_shifts(own)) for x, own in zip(worst, movies, strict=True)]
    return stacked_fact(name, worst, stack.outer)


def _join_shifts(tiles: NDArray[Any]) -> NDArray[Any]:
    """The shifts of a whole movie: in each span of time, the median of the tiles that move."""
    path = np.zeros((1, 2))
    for span in tiles:
        moving = [tile.shifts for tile in span if tile.shifts.any()] or [span[0].shifts]
        path = np.vstack([path, path[-1] + np.median(moving, axis=0)])
    return path[1:]
