"""`reconstruct` on a Dask array: a stack signal by signal, and a mosaic in overlapping tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed
from dask.graph_manipulation import bind

from pybernstop._checks import as_real, broadcast
from pybernstop._progress import SILENT
from pybernstop.recovery.excerpt import Sampler, Tile
from pybernstop.recovery.job import Choices, Job
from pybernstop.recovery.model.observation import as_pixels
from pybernstop.recovery.result import FACTS, Reconstruction, stacked
from pybernstop.recovery.solvers.iteration import warn_unconverged
from pybernstop.recovery.stacks import Stack

_NAMES = ("counts", "trials", "exposure", "background", "mask")
_LONGEST_TILE = {1: 2**20, 2: 1024, 3: 128}
_OVERLAP = {1: 512, 2: 48, 3: 12}  # as far as one pixel's counts still visibly reach


def reconstruct_lazily(job: Job, stack: Stack, *given: Any) -> Reconstruction:
    """The result for `given`, the arguments of `as_pixels`. Every attribute of it is lazy."""
    job = replace(job, control=job.control.with_workers(1))  # the scheduler shares out the cores
    arrays = [_as_signals(name, values, stack) for name, values in zip(_NAMES, given, strict=True)]
    images, facts = [], []
    for index in np.ndindex(stack.outer):
        own = [values[index] if np.ndim(values) else values for values in arrays]
        if job.sampler(stack.shape).needed:
            image, parts = _mosaic(job, own)
        else:
            result = delayed(_whole)(job, *own)
            image, parts = da.from_delayed(result.image, stack.shape, float), [result]
        images.append(image)
        facts.append(delayed(_worst)([delayed(_without_image)(part) for part in parts]))
    whole = da.stack(images).reshape(stack.outer + stack.shape)
    together = delayed(stacked)(None, facts, stack.outer)
    lazy_facts = (getattr(together, name) for name in FACTS)
    return Reconstruction(da.moveaxis(whole, range(-len(stack.axes), 0), stack.axes), *lazy_facts)


def _as_signals(name: str, values: Any, stack: Stack) -> Any:
    """A Dask array with the signal's axes last; None and single numbers stay as they are."""
    if not np.ndim(values):
        return values
    if not isinstance(values, da.Array):
        as_real(name, values)
        values = da.from_array(np.asanyarray(values), _LONGEST_TILE[2], asarray=False)
    broadcast(name, np.broadcast_to(0, values.shape), stack.whole)
    if values.shape != stack.whole:
        values = da.broadcast_to(values, stack.whole)
    return da.moveaxis(values, stack.axes, range(-len(stack.axes), 0))


def _mosaic(job: Job, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """One pass over the tiles gathers an excerpt; a second follows what was chosen on it."""
    shape = arrays[0].shape
    sampler, reach = job.sampler(shape), _OVERLAP[len(shape)]
    margins = [reach + width for width in ([0] * len(shape) if job.psf is None else job.psf.shape)]
    cuts = [_cuts(n, side, len(shape)) for n, side in zip(shape, sampler.sides, strict=True)]
    windows = list(itertools.product(*cuts))

    def cut(sources: Sequence[Any], window: tuple[slice, ...]) -> list[Any]:
        return [values[window] if np.ndim(values) else values for values in sources]

    choices: Any = Choices(job.dispersion or math.inf, job.weight)
    if job.automatic:
        drawn = [delayed(_draw)(sampler, window, *cut(arrays, window)) for window in windows]
        while len(drawn) > 1:
            drawn = [delayed(_merge)(sampler, *drawn[i : i + 4]) for i in range(0, len(drawn), 4)]
        choices = delayed(_choose)(job, sampler, drawn[0])
        # Read the input afresh once the choices are made, or all of it would wait in memory.
        arrays = [bind(values, choices) if np.ndim(values) else values for values in arrays]

    blocks, parts = np.empty(len(windows), object), []
    for place, window in enumerate(windows):
        wide = tuple(
            slice(max(s.start - m, 0), s.stop + m) for s, m in zip(window, margins, strict=True)
        )
        inner = tuple(
            slice(s.start - w.start, s.stop - w.start) for s, w in zip(window, wide, strict=True)
        )
        parts.append(delayed(_tile)(job, choices, inner, *cut(arrays, wide)))
        blocks[place] = da.from_delayed(parts[-1].image, [s.stop - s.start for s in window], float)
    return da.block(blocks.reshape([len(along) for along in cuts]).tolist()), parts


def _cuts(length: int, side: int, dimensions: int) -> list[slice]:
    """Slices that cover `length`, each starting on one of the sampler's tiles and holding one."""
    step = max(_LONGEST_TILE[dimensions] // side, 1) * side
    starts = [*range(0, length - side + 1, step), length]
    return [slice(start, stop) for start, stop in itertools.pairwise(starts)]


def _whole(job: Job, *given: Any) -> Reconstruction:
    result = job.run(as_pixels(*given), None, SILENT)
    warn_unconverged([result.residual], job.control)
    return result


def _draw(sampler: Sampler, window: tuple[slice, ...], *given: Any) -> list[Tile]:
    return sampler.draw(as_pixels(*given), tuple(part.start for part in window))


def _merge(sampler: Sampler, *draws: list[Tile]) -> list[Tile]:
    return sampler.best(itertools.chain(*draws))


def _choose(job: Job, sampler: Sampler, tiles: list[Tile]) -> Choices:
    return job.choose(*sampler.joined(tiles))


def _tile(job: Job, choices: Choices, inner: tuple[slice, ...], *given: Any) -> Reconstruction:
    result = job.follow(choices, as_pixels(*given))
    warn_unconverged([result.residual], job.control)
    return replace(result, image=result.image[inner].copy(), objective=None)


def _without_image(result: Reconstruction) -> Reconstruction:
    return replace(result, image=np.empty(0))


def _worst(parts: Sequence[Reconstruction]) -> Reconstruction:
    """The facts of the tile that is furthest from converged."""
    return max(parts, key=lambda part: part.residual)
