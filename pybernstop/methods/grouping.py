"""One pass of a non-local filter: find groups of similar patches, and filter each together."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop._kernels.collaborate import MATRIX_TILE, PATCH_LINE, Filter
from pybernstop._kernels.matching import WINDOW_RUN, match
from pybernstop._threads import thread_map
from pybernstop.model.arrays import aligned, outer
from pybernstop.model.convolution import Convolution

_BATCH = 2048  # reference patches in one task, whatever the number of threads


class Pass(NamedTuple):
    """The settings of one pass over an image. Lines and volumes get patches of as many pixels."""

    side: int  # of a patch
    members: int  # patches in a group
    step: int  # between reference patches
    radius: int  # of the search, along the first axis of an image
    variance_factor: float  # multiplies the noise variance


def _haar(length: int) -> Floats:
    """The matrix of the orthonormal Haar transform."""
    if length == 1:
        return np.ones((1, 1))
    sums, differences = np.kron(_haar(length // 2), [1, 1]), np.kron(np.eye(length // 2), [1, -1])
    return np.asarray(np.vstack([sums, differences]) / math.sqrt(2))


def _with_transpose(basis: Floats, size: int) -> Floats:
    """The `basis`, padded with zeros to this `size`, and its transpose."""
    padded = np.pad(basis, (0, size - len(basis)))
    return aligned(2 * size * size, np.float32, [padded, padded.T]).reshape(2, size, size)


@functools.cache
def _bases(sides: tuple[int, ...], members: int) -> tuple[Floats, Floats]:
    """The cosine transform of a patch and the Haar transform of a group, for the kernel."""
    from scipy.fft import dct

    cosines: list[Any] = [dct(np.eye(n), axis=0, norm="ortho") for n in sides]
    within = functools.reduce(np.kron, cosines)
    width = -(-len(within) // MATRIX_TILE) * MATRIX_TILE
    return _with_transpose(within, width), _with_transpose(_haar(members), members)


def _flat_offsets(ranges: list[Any], shape: tuple[int, ...]) -> NDArray[np.intp]:
    """The flat offsets of every combination of one index from each of the `ranges`."""
    steps = [math.prod(shape[axis + 1 :]) * np.asarray(r) for axis, r in enumerate(ranges)]
    return np.asarray(functools.reduce(np.add.outer, steps), np.intp).ravel()


class Layout:
    """Patches and search windows as offsets into a flat copy of an image with wide margins.

    Attributes
    ----------
    sides, starts
        Along each axis: the side of a patch, and the number of places where one can start.
    references
        The first pixel of each patch for which a group is sought.
    offsets
        From the first pixel of a patch to each of its pixels.
    runs
        From a reference to each run of `WINDOW_RUN` neighbouring candidates in its search window.
    order
        Each candidate's rank by its distance from the reference. It breaks ties.
    """

    def __init__(self, shape: tuple[int, ...], settings: Pass):
        side = min(round(settings.side ** (2 / len(shape))), PATCH_LINE)
        self.sides = [min(side, -(-length // 2)) for length in shape]
        self.starts = [length - side + 1 for length, side in zip(shape, self.sides, strict=True)]
        if len(shape) == 1:
            window = [np.arange(-8, 8) * WINDOW_RUN]
        else:
            radius = settings.radius if len(shape) == 2 else 3
            window = [np.arange(-radius, radius)] * (len(shape) - 1) + [
                np.array([-WINDOW_RUN // 2])
            ]
        ends = [(-int(r[0]), int(r[-1]) + 1) for r in window]
        self.margins = [*ends[:-1], (ends[-1][0], ends[-1][1] + WINDOW_RUN + PATCH_LINE)]
        self.shape = tuple(n + a + b for n, (a, b) in zip(shape, self.margins, strict=True))
        self.inside = tuple(slice(a, a + n) for n, (a, _) in zip(shape, self.margins, strict=True))
        self.offsets = _flat_offsets([range(side) for side in self.sides], self.shape)
        self.runs = _flat_offsets(window, self.shape)
        window[-1] = np.add.outer(window[-1], np.arange(WINDOW_RUN)).ravel()
        distance = functools.reduce(np.add.outer, [r**2 for r in window]).ravel()
        self.order = np.argsort(np.argsort(distance, kind="stable")).astype(np.int32)
        grid = [
            np.unique([*range(0, count, min(settings.step, side)), count - 1]) + before
            for count, side, (before, _) in zip(self.starts, self.sides, self.margins, strict=True)
        ]
        self.references = _flat_offsets(grid, self.shape)

    def flat(self, values: Floats, fill: float = 0.0) -> Floats:
        """`values`, which start at the image's first pixel, with `fill` all around."""
        framed = np.full(self.shape, fill, np.float32)
        framed[self.inside][tuple(slice(length) for length in values.shape)] = values
        return framed.ravel()

    def average_patches(self, flat: Floats, taper: Floats, workers: int, *, spread: bool) -> Floats:
        """The tapered mean over the patch that starts at each pixel. `spread` is its adjoint."""
        blur = Convolution(taper, self.shape, "zero", "separable", workers)
        centre = int(_flat_offsets([[side // 2] for side in self.sides], self.shape)[0])
        if spread:
            return np.roll(blur.forward(flat).ravel(), centre)
        return np.roll(blur.adjoint(flat).ravel(), -centre)


def collaborate(
    noisy: Floats,
    variance: Floats,
    guide: Floats,
    pilot: Floats | None,
    settings: Pass,
    workers: int,
) -> Floats:
    """Filter `noisy` in groups of patches that are alike in `guide`.

    With a `pilot` each patch is regressed on its group; without, a group's spectrum is thresholded.
    """
    layout = Layout(noisy.shape, settings)
    offsets, members, side = layout.offsets, settings.members, layout.sides[-1]
    # This is added to the distances, so that no patch that leaves the image is matched.
    excluded, guide = layout.flat(np.zeros(layout.starts), math.inf), layout.flat(guide)
    box, variance = (
        np.full(layout.sides, 1 / offsets.size),
        layout.flat(settings.variance_factor * variance),
    )
    variance = layout.average_patches(variance, box, workers, spread=False)
    noisy, pilot = layout.flat(noisy), None if pilot is None else layout.flat(pilot)
    taper = outer(np.kaiser(length, 2.0) for length in layout.sides)
    taper /= taper.sum()
    window = np.zeros((offsets.size // side, PATCH_LINE), np.float32)
    window[:, :side] = taper.reshape(-1, side)
    lines = np.ascontiguousarray(offsets[::side])

    def filter_batch(references: NDArray[np.intp]) -> tuple[slice, Floats]:
        last = references[-1] + layout.runs[-1] + WINDOW_RUN + offsets[-1]
        span = slice(references[0] + layout.runs[0], last + PATCH_LINE)
        own = references - span.start
        groups = match(
            guide[span], excluded[span], own, offsets, layout.runs, layout.order, members
        )
        if groups.min() < 0:  # a tiny image has too few patches, so repeat them
            found = np.count_nonzero(groups >= 0, axis=1)[:, None]
            groups = np.take_along_axis(groups, np.arange(members) % found, axis=1)
        sums = np.zeros((2, len(guide[span])), np.float32)
        kernel = Filter(noisy[span], variance[span], groups, lines, side, window, sums[0], sums[1])
        if pilot is None:
            kernel.threshold(*_bases(tuple(layout.sides), members))
        else:
            kernel.regress(pilot[span])
        return span, sums

    sums = np.zeros((2, guide.size), np.float32)
    batches = np.array_split(layout.references, 2 * -(-layout.references.size // (2 * _BATCH)))
    for span, part in thread_map(filter_batch, [batch for batch in batches if batch.size], workers):
        sums[:, span] += part
    weights = layout.average_patches(sums[1], taper, workers, spread=True).reshape(layout.shape)
    return np.asarray(
        np.divide(sums[0].reshape(layout.shape)[layout.inside], weights[layout.inside], dtype=float)
    )
