"""Running the network of training/network.py on one line or image, as a stream of Cython kernels.

Below `denoise`, `data` is a float32 array of shape (rows, planes, columns). Its planes are the
exposure, which is positive with a mean near 1, the counts, and any further sums.
"""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, check_size
from pybernstop._kernels import averaging, network, pyramid
from pybernstop._kernels.stream import Stream
from pybernstop._threads import check_abandoned, count_workers, thread_map
from pybernstop.denoiser.weights import TILES, load_layers
from pybernstop.model.likelihoods import LEAST_FANO_FACTOR

WIDTHS, DEPTHS = (32, 48, 80, 96, 96), (1, 1, 2, 1, 1)  # each level's channels and blocks
LEVELS = len(WIDTHS)
GRID = 2**LEVELS  # images are padded to multiples of this, with no exposure
FEATURES, OUTPUTS, CONTEXT_PLANES = 8, 48, 4
SPACINGS = 4, 2, 1  # of the taps in the three passes that end each level
LAYER = list(network.LAYERS.values())[-1]

LONGEST_ROW = 2048  # the kernels keep about 120 kB for each column
PIXELS_PER_THREAD = 2**13  # with fewer, another thread costs more than it saves
MOST_THREADS = 8  # a stage runs on one thread at a time, and waits for others, so more gain little
PAUSE = 2e-5  # seconds for which a thread waits when no stage is ready


class Denoised(NamedTuple):
    """Each pixel's estimated rate, its variance, and any further sums averaged with its weights."""

    mean: Floats
    variance: Floats
    carried: Floats | None = None


def denoise(
    counts: ArrayLike,
    exposure: ArrayLike = 1.0,
    curvature: ArrayLike | None = None,
    *,
    sums: ArrayLike | None = None,
    workers: int | None = 1,
) -> Denoised:
    """Estimate the rate of ``counts ~ Poisson(exposure · rate)`` on one line or one image.

    Each pixel's estimate is Σ w·counts / Σ w·exposure, with positive weights w that the network
    chooses. The values are not checked: where there is exposure, counts must be finite and not
    negative.

    Parameters
    ----------
    counts
        Of one or two dimensions. They need not be whole.
    exposure
        In any unit. A pixel with none is missing, whatever its counts and sums.
    curvature
        For counts of variance μ·(1 + curvature·rate): −1 for binomial counts, whose exposure is
        their trials, and exposure/r for negative binomial ones.
    sums
        Of shape ``(n, *counts.shape)``: other quantities that the photons carry, summed in each
        pixel. ``carried`` is Σ w·sums / Σ w·exposure.
    workers
        The number of threads, which does not change the result.

    Returns
    -------
    Denoised
        The `mean` and the `variance` of the rate, in the shape of the counts, and `carried`, which
        is None without `sums`.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(20 * 0.25, (64, 64))
    >>> print(denoise(counts, 20).mean[32, 32].round(2))
    0.25
    """
    counts, exposure = np.asarray(counts), np.asarray(exposure)
    shape = counts.shape
    if counts.ndim not in (1, 2):
        raise ValueError(f"counts must be a line or an image, but their shape is {shape}")
    check_size("counts", shape)
    further = np.empty((0, *shape)) if sums is None else np.asarray(sums)
    if further.shape[1:] != shape:
        raise ValueError(f"sums must have a first axis and then {shape}, not {further.shape}")

    # Memory grows with the number of columns, so a long line or a wide image is transposed.
    rows, columns = (1, *shape)[-2:]
    transposed = columns > max(rows, LONGEST_ROW)
    height, width = (columns, rows) if transposed else (rows, columns)
    data = np.empty((height, 2 + len(further), width), np.float32)
    planes = data.transpose((1, 2, 0) if transposed else (1, 0, 2))  # oriented as given

    mean_exposure = float(exposure.mean(dtype=float)) or 1.0
    np.divide(exposure, mean_exposure, out=planes[0], dtype=float)
    planes[1], planes[2:] = counts, further.reshape(-1, rows, columns)
    if not exposure.all():
        np.copyto(data, 0, where=data[:, :1] == 0)
    data[:, 0] += pyramid.LEAST_EXPOSURE
    if curvature is not None:
        _rescale_to_poisson(
            data, np.broadcast_to(curvature, (rows, columns)), mean_exposure, transposed
        )

    _run_network(data, transposed, count_workers(workers))
    error, mean, carried = (
        np.multiply(x, 1 / mean_exposure, dtype=float, order="C")
        for x in (planes[0], planes[1], planes[2:])
    )
    variance = np.square(error, out=error).reshape(shape)
    return Denoised(
        mean.reshape(shape), variance, None if sums is None else carried.reshape(further.shape)
    )


def _rescale_to_poisson(
    data: Floats, curvature: Floats, mean_exposure: float, transposed: bool
) -> None:
    """Divide the data by their variance over their mean, which makes them like Poisson counts."""
    fano_factor = np.multiply(
        _estimate_rough_rate(data), curvature.T if transposed else curvature, dtype=float
    )
    fano_factor /= mean_exposure
    fano_factor += 1
    data /= np.fmax(fano_factor, LEAST_FANO_FACTOR, out=fano_factor)[:, None]


def _estimate_rough_rate(data: Floats) -> Floats:
    """The rough estimate of the rate that the finest level starts from, (rows, columns)."""
    graph, rate = _Graph(data), np.empty_like(data[:, 0], order="C")
    graph.add(pyramid.STORE_COARSE_RATE, 0, [(graph.contexts[0], 0)], [rate], planes=0)
    graph.run(1)
    return rate


def _run_network(data: Floats, transposed: bool, workers: int) -> None:
    """Replace the counts and sums with their rates, and the exposure with the first one's error."""
    graph = _Graph(data)
    weights = graph.add_unet(load_layers(transposed))
    # The averaging needs the finest inputs 400 rows later than the network does. They are computed
    # a second time, because keeping so many rows would take too much memory.
    graph.data[0] = graph.add_input()
    graph.contexts[0] = graph.add_context(0)
    inputs = [(weights[0], 0), (graph.add_averaging(weights), 0), (graph.contexts[0], 0)]
    graph.add(averaging.STORE, 0, inputs, [data], planes=0)
    graph.run(workers)


class _Graph:
    """The stages of the computation, which pass rows to each other. The image pyramid comes first.

    Adding a stage returns its number. An input is a stage's number, with the number of its
    neighbouring rows that are read.
    """

    def __init__(self, data: Floats) -> None:
        rows, self.planes, columns = data.shape
        self.values, self.padded = data, (rows + -rows % GRID, columns + -columns % GRID)
        self.stream = Stream((rows, columns), self.padded, (*TILES, 2))  # the top has no layers
        self.add = self.stream.add
        self.means, self.coarse_means = pyramid.compute_means(data, *self.padded)
        self.data = [self.add_input()]
        for level in range(1, LEVELS + 1):
            self.data += [self.add(pyramid.POOL, level, [(self.data[-1], 1)], planes=self.planes)]
        self.contexts: dict[int, int] = {}
        for level in reversed(range(LEVELS + 1)):
            self.contexts[level] = self.add_context(level)

    def add_input(self) -> int:
        return self.add(pyramid.LOAD, 0, [], [self.values], planes=self.planes)

    def add_context(self, level: int) -> int:
        inputs = [(self.data[level], 0)]
        if level < LEVELS:
            inputs += [(self.data[level + 1], 1), (self.contexts[level + 1], 1)]
        return self.add(pyramid.CONTEXT, level, inputs, [self.means], planes=CONTEXT_PLANES)

    def add_unet(self, arrays: dict[str, tuple[Floats, Floats]]) -> list[int]:
        """Add the network's layers. Return the stages that hold each level's averaging weights."""

        def add_layer(variant: str, level: int, inputs: list[tuple[int, int]], *names: str) -> int:
            planes, depth = (OUTPUTS, 1) if variant == "leave" else (1, WIDTHS[level])
            held = [array for name in names for array in arrays[name]]
            number, tiled = network.VARIANTS[variant], inputs[0][1] > 0
            return self.add(
                LAYER, level, inputs, held, planes=planes, depth=depth, variant=number, tiled=tiled
            )

        def add_blocks(side: str, level: int, x: int) -> int:
            for index in range(DEPTHS[level]):
                name = f"{side}.{level}.{index}"
                gated = add_layer("gated", level, [(x, 1)], f"{name}.first", f"{name}.gate")
                x = add_layer("residual", level, [(gated, 1), (x, 0)], f"{name}.second")
            return x

        skips: list[int] = []
        for level in range(LEVELS):
            inputs = [(self.data[level], 0), (self.contexts[level], 0)]
            inputs = [(self.add(pyramid.INPUTS, level, inputs, depth=FEATURES), 1)]
            if level:
                names = f"enter.{level}", f"down.{level - 1}"
                x = add_layer("enter", level, [*inputs, (skips[-1], 0)], *names)
            else:
                x = add_layer("enter", level, inputs, "enter.0")
            skips.append(x := add_blocks("encode", level, x))
        weights: list[int] = []
        for level in reversed(range(LEVELS)):
            if weights:
                x = add_layer("up", level, [(x, 0), (skips[level], 0)], f"up.{level}")
            x = add_blocks("decode", level, x)
            weights.insert(0, add_layer("leave", level, [(x, 0)], f"leave.{level}"))
        return weights

    def add_averaging(self, weights: list[int]) -> int:
        """Add the averaging, from the coarsest level down. Return the stage of the finest rates."""
        planes, inputs = self.planes - 1, [(self.data[LEVELS], 0)]
        rate = self.add(averaging.TOP_RATE, LEVELS, inputs, [self.coarse_means], planes=planes)
        for level in reversed(range(LEVELS)):
            coarse = self.add(pyramid.ENLARGE, level, [(rate, 1)], planes=planes)
            inputs = [(weights[level], 0), (self.data[level], 1), (coarse, 3)]
            rate = self.add(
                averaging.AVERAGE, level, [*inputs, (self.contexts[level], 0)], planes=planes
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
        workers = max(1, min(workers, MOST_THREADS, pixels // PIXELS_PER_THREAD))
        self.stream.start(workers)
        thread_map(work, range(workers), workers)
