"""A sample of tiles from a large signal, on which its settings are chosen.

Tiles are drawn by priority sampling [1], in proportion to their squared counts, so a small object
on a wide dark field is not missed. Priorities depend on a tile's place and counts alone, so the
pieces of a mosaic can be sampled separately, and give the same excerpt.

[1] Duffield, Lund and Thorup (2007), J. ACM 54(6), 32. doi:10.1145/1314690.1314696
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pybernstop._checks import Floats
from pybernstop.inputs.pixels import Pixels

_PIXELS = 330_000
_SIDES = {1: (8192,), 2: (128, 128), 3: (32, 64, 64)}


class Tile(NamedTuple):
    """A part of the signal. Its priority is its power over a uniform random number."""

    priority: float
    power: float  # the sum of its squared counts
    pixels: Pixels


class Sampler:
    """Draws `count` tiles from signals of one `shape`, blurred by a PSF of `psf_shape`.

    An excerpt is `needed` only if it is much smaller than the signal.
    """

    def __init__(self, shape: tuple[int, ...], psf_shape: tuple[int, ...] | None):
        blur = psf_shape or (1,) * len(shape)
        least = _SIDES[len(shape)]
        sides = [side * -(-3 * width // side) for side, width in zip(least, blur, strict=True)]
        self.shape, self.sides = shape, tuple(map(min, shape, sides))
        self.margins = [width // 2 + 3 for width in blur]
        # Fits are slower with a PSF, so the excerpt is smaller, and is used for smaller signals.
        pixels, least_ratio = (_PIXELS, 2) if psf_shape is None else (_PIXELS // 5, 1.4)
        self.count = max(pixels // math.prod(self.sides), 4)
        self.needed = math.prod(shape) > least_ratio * self.count * math.prod(self.sides)

    def draw(self, pixels: Pixels, origin: tuple[int, ...]) -> list[Tile]:
        """The tiles of highest priority in a piece of the signal that starts at `origin`.

        The last tile along each axis is moved back to fit, so it overlaps the one before.
        """
        starts = [
            np.minimum(np.arange(0, length, side), length - side).tolist()
            for length, side in zip(pixels.counts.shape, self.sides, strict=True)
        ]
        tiles = []
        for index in np.ndindex(*map(len, starts)):
            corner = [start[i] for start, i in zip(starts, index, strict=True)]
            window = tuple(slice(a, a + side) for a, side in zip(corner, self.sides, strict=True))
            part = pixels.part(window)
            power = float(np.square(part.counts, dtype=float).sum()) + 1e-3
            chance = np.random.default_rng(np.add(origin, corner)).random()
            tiles.append(Tile(power / (1 - chance), power, part))
        return [t._replace(pixels=Pixels(*map(np.array, t.pixels))) for t in self.best(tiles)]

    def best(self, tiles: Iterable[Tile]) -> list[Tile]:
        """The `count` of highest priority, and the next, whose priority is the threshold."""
        return sorted(tiles, key=lambda tile: -tile.priority)[: self.count + 1]

    def joined(self, tiles: Iterable[Tile]) -> tuple[Pixels, Floats]:
        """The excerpt, and how many of the signal's pixels each of its own represents."""
        *kept, threshold = self.best(tiles)
        inner = np.zeros(self.sides)  # near a seam, a pixel has the wrong neighbours
        margins = [
            m * (s < n) for m, s, n in zip(self.margins, self.sides, self.shape, strict=True)
        ]
        inner[tuple(slice(m, side - m) for m, side in zip(margins, self.sides, strict=True))] = 1
        # Join them along the last axis that was cut, so that distant places do not become frames.
        axis = int(np.flatnonzero(np.less(self.sides, self.shape))[-1])
        importance = [inner * max(1, threshold.priority / tile.power) for tile in kept]
        columns = zip(*(tile.pixels for tile in kept), strict=True)
        return Pixels(*(np.concatenate(c, axis) for c in columns)), np.concatenate(importance, axis)
