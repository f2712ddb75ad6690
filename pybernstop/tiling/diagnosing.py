"""Diagnosing a Dask array from the same sample that is taken of an array in memory."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from pybernstop._threads import with_one_blas_thread
from pybernstop.diagnosis.examining import (
    apply_findings,
    diagnose_alone,
    diagnose_noise,
    diagnose_optics,
    plan_sample,
    screen_flags,
    screen_pixels,
)
from pybernstop.estimation import Options, make_sampler
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.pixels import Pixels
from pybernstop.inputs.preparation import Prepared
from pybernstop.methods.selection.excerpt import Sampler, Tile
from pybernstop.tiling.blocks import (
    Lengths,
    as_dask,
    cut_tiles,
    make_box,
    map_to_boxes,
    pixels_from_blocks,
    plan_tiles,
    split_signals,
)


def diagnose_lazily(data: Prepared, options: Options) -> tuple[NDArray[np.object_], Any]:
    """The diagnosis of each signal, which is computed now, and a lazy mask of what is left out."""
    stack = data.stack
    sampler = make_sampler(stack.shape, options)
    arrays, to_pixels, excerpts, shared = plan_diagnosis(data, options, sampler)
    if None in (found := shared.compute()):
        own = map_to_boxes(lambda _, excerpt: diagnose_alone(excerpt.item()[0], options), excerpts)
        found = np.where(np.equal(found, None), own.compute(), found)  # type: ignore[call-overload]
    found = found.reshape(stack.outer)

    def mask_tile(*blocks: Any, block_id: tuple[int, ...]) -> Any:
        own = apply_findings(found[block_id[: len(stack.outer)]], options)
        return screen_pixels(to_pixels(*blocks), own).ignored.reshape(blocks[0].shape)

    tiles = (cut_tiles(values, stack, plan_tiles(sampler)) for values in arrays)
    mask = da.map_blocks(mask_tile, *tiles, meta=np.empty((0,) * len(stack.whole), bool))
    return found, mask.transpose(np.argsort(stack.order).tolist())


def plan_diagnosis(
    data: Prepared, options: Options, sampler: Sampler
) -> tuple[list[Any], Callable[..., Pixels], Any, Any]:
    """The lazy steps with which both `diagnose` and `reconstruct` begin.

    Returns
    -------
    arrays
        The counts and each other argument that is not a scalar, as Dask arrays.
    to_pixels
        A function that makes `Pixels` from one block of each of the `arrays`.
    excerpts
        A box for each signal, with its excerpt and the importance of the excerpt's pixels.
    shared
        A box for each signal, with its channel's diagnosis, or None if it needs its own.
    """
    stack = data.stack
    scalars = {name: value for name, value in data.arrays.items() if not np.ndim(value)}
    names = [name for name in data.arrays if name not in scalars]
    arrays = [as_dask(name, data.arrays[name], stack.whole) for name in names]
    to_pixels = partial(pixels_from_blocks, scalars, names, len(stack.outer))
    tiles = [cut_tiles(values, stack, plan_tiles(sampler)) for values in arrays]
    excerpts = _draw_excerpts(options, sampler, to_pixels, tiles)
    signals = [split_signals(values, stack) for values in arrays]
    run_to_pixels = partial(pixels_from_blocks, scalars, names, 0)
    shared = _diagnose_channels(options, stack, run_to_pixels, signals, excerpts)
    return arrays, to_pixels, excerpts, shared


def _draw_excerpts(
    options: Options, sampler: Sampler, to_pixels: Callable[..., Pixels], tiles: list[Any]
) -> Any:
    """The excerpt of each signal, with its importance. For that, a mosaic is read once in full."""
    if not sampler.needed:
        return map_to_boxes(
            lambda _, *blocks: (screen_flags(to_pixels(*blocks), options), 1.0), *tiles
        )
    draw = partial(_draw_from_tile, options, sampler, to_pixels, plan_tiles(sampler))
    drawn = map_to_boxes(draw, *tiles)
    merge = partial(_merge_draws, sampler)
    axes = tuple(range(-len(sampler.shape), 0))
    drawn = da.reduction(drawn, merge, merge, axes, True, object, split_every=4, meta=drawn._meta)
    return map_to_boxes(lambda _, best: sampler.joined(best.item()), drawn)


def _draw_from_tile(
    options: Options,
    sampler: Sampler,
    to_pixels: Callable[..., Pixels],
    lengths: Lengths,
    index: tuple[int, ...],
    *blocks: Any,
) -> list[Tile]:
    origin = (sum(along[:i]) for along, i in zip(lengths, index[-len(lengths) :], strict=True))
    return sampler.draw(screen_flags(to_pixels(*blocks), options), tuple(origin))


def _merge_draws(
    sampler: Sampler, draws: NDArray[Any], axis: object, keepdims: bool
) -> NDArray[Any]:
    return make_box(sampler.best(itertools.chain(*draws.flat)), draws.ndim)


def _diagnose_channels(
    options: Options,
    stack: Stack,
    to_pixels: Callable[..., Pixels],
    signals: list[Any],
    excerpts: Any,
) -> Any:
    """For each signal, its channel's diagnosis, or None if the channel's frames disagree."""
    channels = []
    for channel, middle in stack.list_channels():
        cuts = plan_sample(stack, channel, options)
        runs = [[cut(values).rechunk(-1) for values in signals] for cut in cuts]
        excerpt = [] if options.psf is None else [excerpts[middle]]
        # Each of these arrays has one block, and the task is given it by its key.
        keys = [[(x.name, *(0,) * x.ndim) for x in arrays] for arrays in (excerpt, *runs)]
        task = partial(_diagnose_sample, options, to_pixels, stack.may_differ), *keys
        name, inputs = f"diagnose-{uuid.uuid4().hex}", [*excerpt, *itertools.chain(*runs)]
        graph = HighLevelGraph.from_collections(name, {(name, 0): task}, inputs)
        channels.append(da.Array(graph, name, ((1,),), meta=np.empty(0, object)))
    found = da.concatenate(channels).reshape(*stack.channels, *[1] * len(stack.axes)).rechunk(1)
    return da.broadcast_to(found, excerpts.shape, excerpts.chunks)


@with_one_blas_thread
def _diagnose_sample(
    options: Options,
    to_pixels: Callable[..., Pixels],
    may_differ: bool,
    excerpt: list[Any],
    *runs: list[Any],
) -> NDArray[Any]:
    """A box with a channel's diagnosis. The list `excerpt` holds a box only under a PSF."""
    found = diagnose_noise([to_pixels(*arrays) for arrays in runs], options, may_differ)
    if found is not None and excerpt:
        pixels, importance = excerpt[0].item()
        found = diagnose_optics(pixels, importance, found, options)
    return make_box(found, 1)
