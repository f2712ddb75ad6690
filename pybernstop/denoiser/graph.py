"""The network of training/network.py as a stream of Cython kernels.

Both entry points take `data` of shape (rows, planes, columns) in float32. Its planes are the
exposure, which is positive with a mean near 1, the counts, and any further sums.
"""

from __future__ import annotations

import time

import numpy as np

from pybernstop._checks import Floats
from pybernstop._kernels import averaging, network, pyramid
from pybernstop._kernels.stream import Stream
from pybernstop._threads import check_abandoned, thread_map
from pybernstop.denoiser.weights import TILES, layers

WIDTHS, DEPTHS = (32, 48, 80, 96, 96), (1, 1, 2, 1, 1)  # each level's channels and blocks
LEVELS = len(WIDTHS)
GRID = 2**LEVELS  # images are padded to multiples of this, with no exposure
FEATURES, OUTPUTS, CONTEXT_PLANES = 8, 48, 4
SPACINGS = 4, 2, 1  # of the taps in the three passes that end each level
LAYER = list(network.LAYERS.values())[-1]

THREAD_PIXELS = 2**13  # the least work that repays a thread
MOST_THREADS = 8  # a stage runs on one thread at a time, and waits for others, so more gain little
PAUSE = 2e-5  # seconds for which a thread waits when no stage is ready


def expected_rate(data: Floats) -> Floats:
    """The rough estimate of the rate that the finest level starts from, (rows, columns)."""
    graph, rate = _Graph(data), np.empty_like(data[:, 0], order="C")
    graph.add(pyramid.STORE_EXPECTED, 0, [(graph.contexts[0], 0)], [rate], planes=0)
    graph.run(1)
    return rate


def estimate(data: Floats, transposed: bool, workers: int) -> None:
    """Replace the counts and sums with their rates, and the exposure with the first one's error."""
    graph = _Graph(data)
    weights = graph.unet(layers(transposed))
    # The averaging runs 400 rows behind the network's inputs, too many to keep at the finest level.
    graph.data[0] = graph.load()
    graph.contexts[0] = graph.context(0)
    inputs = [(weights[0], 0), (graph.average(weights), 0), (graph.contexts[0], 0)]
    graph.add(averaging.STORE, 0, inputs, [data], planes=0)
    graph.run(workers)


class _Graph:
    """A stream that starts with the pyramid. Stages go by number, and are listed by level."""

    def __init__(self, data: Floats) -> None:
        rows, self.planes, columns = data.shape
        self.values, self.padded = data, (rows + -rows % GRID, columns + -columns % GRID)
        self.stream = Stream((rows, columns), self.padded, (*TILES, 2))  # the top has no layers
        self.add = self.stream.add
        self.means, self.coarse_means = pyramid.means(data, *self.padded)
        self.data = [self.load()]
        for level in range(1, LEVELS + 1):
            self.data += [self.add(pyramid.POOL, level, [(self.data[-1], 1)], planes=self.planes)]
        self.contexts: dict[int, int] = {}
        for level in reversed(range(LEVELS + 1)):
            self.contexts[level] = self.context(level)

    def load(self) -> int:
        return self.add(pyramid.LOAD, 0, [], [self.values], planes=self.planes)

    def context(self, level: int) -> int:
        inputs = [(self.data[level], 0)]
        if level < LEVELS:
            inputs += [(self.data[level + 1], 1), (self.contexts[level + 1], 1)]
        return self.add(pyramid.CONTEXT, level, inputs, [self.means], planes=CONTEXT_PLANES)

    def unet(self, arrays: dict[str, tuple[Floats, Floats]]) -> list[int]:
        """The network, which ends in each level's weights for averaging."""

        def layer(variant: str, level: int, inputs: list[tuple[int, int]], *names: str) -> int:
            planes, depth = (OUTPUTS, 1) if variant == "leave" else (1, WIDTHS[level])
            held = [array for name in names for array in arrays[name]]
            number, tiled = network.VARIANTS[variant], inputs[0][1] > 0
            return self.add(
                LAYER, level, inputs, held, planes=planes, depth=depth, variant=number, tiled=tiled
            )

        def blocks(side: str, level: int, x: int) -> int:
            for index in range(DEPTHS[level]):
                name = f"{side}.{level}.{index}"
                gated = layer("gated", level, [(x, 1)], f"{name}.first", f"{name}.gate")
                x = layer("residual", level, [(gated, 1), (x, 0)], f"{name}.second")
            return x

        skips: list[int] = []
        for level in range(LEVELS):
            inputs = [(self.data[level], 0), (self.contexts[level], 0)]
            inputs = [(self.add(pyramid.INPUTS, level, inputs, depth=FEATURES), 1)]
            if level:
                names = f"enter.{level}", f"down.{level - 1}"
                x = layer("enter", level, [*inputs, (skips[-1], 0)], *names)
            else:
                x = layer("enter", level, inputs, "enter.0")
            skips.append(x := blocks("encode", level, x))
        weights: list[int] = []
        for level in reversed(range(LEVELS)):
            if weights:
                x = layer("up", level, [(x, 0), (skips[level], 0)], f"up.{level}")
            x = blocks("decode", level, x)
            weights.insert(0, layer("leave", level, [(x, 0)], f"leave.{level}"))
        return weights

    def average(self, weights: list[int]) -> int:
        """The rates at the finest level, from the coarsest down."""
        planes, inputs = self.planes - 1, [(self.data[LEVELS], 0)]
        rate = self.add(averaging.TOP_RATE, LEVELS, inputs, [self.coarse_means], planes=planes)
        for level in reversed(range(LEVELS)):
            coarse = self.add(pyramid.ENLARGE, level, [(rate, 1)], planes=planes)
            inputs = [(weights[level], 0), (self.data[level], 1), (coarse, 3)]
            rate = self.add(
                averaging.GATHER, level, [*inputs, (self.contexts[level], 0)], planes=planes
            )
            for index, spacing in enumerate(SPACINGS):
                inputs = [(weights[level], 0), (rate, spacing)]
                rate = self.add(averaging.SMOOTH, level, inputs, planes=planes, variant=index)
        return rate

    def run(self, workers: int) -> None:
        def work(worker: int) -> None:
            while not self.stream.finished:
                check_abandoned()
                if not self.stream.advance(worker):
                    time.sleep(PAUSE)

        pixels = self.padded[0] * self.padded[1]
        workers = max(1, min(workers, MOST_THREADS, pixels // THREAD_PIXELS))
        self.stream.start(workers)
        thread_map(work, range(workers), workers)
