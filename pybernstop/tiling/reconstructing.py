"""Reconstructing a Dask array. All the tiles of a signal are fitted with the same settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from pybernstop.diagnosis.examining import (
    apply_findings,
    diagnose_alone,
    screen_and_fit,
    screen_pixels,
)
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.estimation import (
    Options,
    choose_settings,
    is_plain_denoising,
    known_settings,
    make_sampler,
)
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.pixels import Pixels
from pybernstop.inputs.preparation import Prepared
from pybernstop.methods.estimator import Choice
from pybernstop.result import FACTS, MAPS, Reconstruction, stack_fact
from pybernstop.solvers.iteration import warn_unconverged
from pybernstop.tiling.blocks import (
    Lengths,
    cut_tiles,
    list_chunks,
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

    # A whole signal is diagnosed, if need be, and given its settings in the task that fits it. The
    # tiles of a larger one share those that are found on its excerpt.
    estimated = options.psf is not None or (options.method == "auto" and options.noise is None)
    undecided = known_settings(options) is None or (estimated and stack.may_differ)
    inputs = [shared, excerpts] if (on_excerpt := sampler.needed and undecided) else [shared]
    settings = map_to_boxes(partial(_diagnose_and_choose, options), *inputs)

    # Where a fit must wait for those, its tile is read again after them. Otherwise Dask would keep
    # all of the input in memory in the meantime.
    large = sampler.needed or sum(values.nbytes for values in arrays) > _HELD_BYTES
    after = settings if on_excerpt or (large and estimated) else None
    margins = plan_margins(options.psf, lengths)
    tiles = [cut_tiles(values, stack, lengths, margins, after) for values in arrays]
    fit = partial(_fit_tile, options, to_pixels, lengths, margins)
    results = map_to_boxes(fit, *tiles, settings)

    maps: dict[str, Any] = {}
    chunks = list_chunks(stack, lengths)
    for name in MAPS if is_plain_denoising(options) else set(MAPS) - {"error"}:
        meta = np.empty((0,) * len(chunks), bool if name == "ignored" else float)
        values = results.map_blocks(_take_map, name, len(stack.outer), chunks=chunks, meta=meta)
        maps[name] = da.moveaxis(values, range(-len(stack.axes), 0), stack.axes)
    without_maps = map_to_boxes(_drop_maps, results).rechunk(-1)
    facts: dict[str, Any] = {name: _delay_fact(name, without_maps, stack) for name in FACTS}
    return Reconstruction(**maps, **facts)


def _diagnose_and_choose(
    options: Options, _: object, shared: Any, excerpt: Any = None
) -> tuple[Diagnosis | None, Choice | None]:
    """A signal's diagnosis and settings. Without an `excerpt`, either may be left to its fit."""
    if excerpt is None:
        return shared.item(), None
    pixels, importance = excerpt.item()
    options = apply_findings(found := shared.item() or diagnose_alone(pixels, options), options)
    choice = known_settings(options)
    return found, choice or choose_settings(screen_pixels(pixels, options), importance, options)


def _fit_tile(
    options: Options,
    to_pixels: Callable[..., Pixels],
    lengths: Lengths,
    margins: list[int],
    index: tuple[int, ...],
    *blocks: Any,
) -> Reconstruction:
    """The result for a tile, less its margins. The last block is the box with its settings."""
    pixels, (found, choice) = to_pixels(*blocks[:-1]), blocks[-1].item()
    result = screen_and_fit(pixels, found or diagnose_alone(pixels, options), options, choice)
    warn_unconverged(result.residual, options.control)
    places = zip(lengths, margins, index[-len(lengths) :], strict=True)
    inner = tuple(slice(m * (i > 0), m * (i > 0) + along[i]) for along, m, i in places)
    maps = {name: getattr(result, name) for name in MAPS}
    maps = {name: values[inner].copy() for name, values in maps.items() if values is not None}
    if result.shifts is not None:  # they are measured from the last frame of the tile before
        maps["shifts"] = result.shifts[inner[0]] - result.shifts[max(inner[0].start - 1, 0)]
    return replace(result, **maps, objective=None if any(margins) else result.objective)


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
    return stack_fact(name, worst, stack.outer)


def _join_shifts(tiles: NDArray[Any]) -> NDArray[Any]:
    """The shifts of a whole movie: in each span of time, the median of the tiles that move."""
    path = np.zeros((1, 2))
    for span in tiles:
        moving = [tile.shifts for tile in span if tile.shifts.any()] or [span[0].shifts]
        path = np.vstack([path, path[-1] + np.median(moving, axis=0)])
    return path[1:]
