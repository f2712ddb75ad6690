"""Lidar depth: the prior estimates each range gate's share of the photons, and peaks compete."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Booleans, Floats, as_finite, as_number
from pybernstop._printing import summarise
from pybernstop._progress import Progress, progress_bar
from pybernstop._threads import count_workers
from pybernstop.denoiser import denoise
from pybernstop.inputs.preparation import shape_of
from pybernstop.timing.histograms import for_each_image, weighted_sums
from pybernstop.timing.peaks import Peaks
from pybernstop.timing.returns import TILE, find_returns

_SHADES = 0.3  # how far the logarithm of the brightness strays on one surface


@dataclass(frozen=True, eq=False, repr=False)
class Depth:
    """What `depth` found. Each map has the shape of the histograms without their last axis.

    Attributes
    ----------
    depth
        The distance of the surface, where bin i is at i·bin_width. NaN where there is none.
    signal
        The mean number of photons that the surface returns, without background. 0 for none.
    """

    depth: Floats
    signal: Floats

    def __repr__(self) -> str:
        return summarise("Depth", vars(self))


def depth(
    histograms: ArrayLike,
    *,
    pulse: ArrayLike,
    bin_width: float = 1.0,
    workers: int | None = None,
    progress: bool = False,
) -> Depth:
    """Depth and signal strength from single-photon lidar, down to a photon a pixel.

    The model is counts[t] ~ Poisson(signal·pulse(t − depth/bin_width) + background). Of two
    surfaces in a pixel, the stronger is given.

    Parameters
    ----------
    histograms
        Photon counts, (..., rows, columns, bins), a line of histograms, or one. Each image of a
        stack is analysed on its own. NaN or a mask marks a missing pixel.
    pulse
        The σ of a Gaussian pulse, in bins, or the measured pulse in the same bins. A surface lies
        where the pulse's highest bin falls.
    bin_width
        The distance that one bin stands for: c·Δt/2.
    workers, progress
        Threads, by default one for each core, and whether to show a progress bar.

    Examples
    --------
    >>> echo = np.exp(-((np.arange(200) - 120) ** 2) / (2 * 1.7**2))
    >>> histograms = np.random.default_rng(0).poisson(0.5 * echo + 0.1, (32, 32, 200))
    >>> found = depth(histograms, pulse=1.7, bin_width=0.012)  # 2 photons among 20 of background
    >>> print(found.depth.mean().round(2), found.signal.mean().round())
    1.44 2.0
    """
    width, threads = as_number("bin_width", bin_width, positive=True), count_workers(workers)

    def analyse(counts: NDArray[Any], seen: Booleans) -> tuple[Floats, Floats]:
        bins, signal = _analyse(counts, seen, pulse, threads, bar)
        bar.finish()
        return bins * width, signal

    with progress_bar(
        progress, int(np.prod(shape_of("histograms", histograms)[:-3])), "image"
    ) as bar:
        return Depth(*for_each_image(histograms, analyse))


def _analyse(
    counts: NDArray[Any], seen: Booleans, pulse: ArrayLike, workers: int, bar: Progress
) -> tuple[Floats, Floats]:
    """The depth in bins and the signal, for one image."""
    from scipy.ndimage import gaussian_filter1d

    bins = counts.shape[-1]
    shape, sigma = _as_pulse(pulse, bins)
    step = max(1, int(1.25 * sigma))  # the response below is 1.6 times as wide, so well sampled
    width, reach = 2 * round(1.5 * sigma / step) + 1, len(shape) // 2 // step + 1
    occupied, surface, even, scale = find_returns(counts, step, width, reach)
    if not surface.any():
        return np.full(seen.shape, np.nan), np.zeros(seen.shape)
    rows, columns = (np.arange(length) // TILE for length in seen.shape)
    emptiest = occupied.sum((0, 1)).argmin()
    occupied[..., emptiest] &= occupied.sum(-1) < occupied.shape[-1]  # leave some background
    photons, stray, part = np.empty((3, *seen.shape))
    for y, tile in enumerate(rows):
        free = ~occupied[tile, columns].repeat(step, -1)[:, :bins]
        photons[y], part[y] = counts[y].sum(-1, float), free @ even
        stray[y] = np.sum(counts[y], -1, float, where=free)
    background = denoise(stray, part * photons, -part, workers=workers).mean

    # The gate is the pulse, blurred to take in sloping neighbours. Its response to a surface is
    # symmetric whatever the pulse, so that skew leaves no offset.
    gate = gaussian_filter1d(np.pad(shape, round(2 * sigma)), 0.75 * sigma, mode="constant")
    gate /= gate.max()
    worth = gate.sum() / (gate @ gate)  # makes a gate's sum as noisy as whole counts
    intensity = denoise(photons, seen * 1.0, workers=workers).mean
    shade = np.log(intensity + 1e-9)
    peaks, margin = Peaks(seen.shape, bins, step), 8 * scale
    for index in np.roll(np.arange(occupied.shape[-1]), -emptiest).tolist():
        if not (tiles := np.argwhere(occupied[..., index])).size:
            continue
        bar.note(f"bin {index * step} of {bins}")
        low, high = np.maximum(tiles.min(0) - margin, 0), tiles.max(0) + 1 + margin
        box, first = tuple(map(slice, TILE * low, TILE * high)), index * step - len(gate) // 2
        inside, trials = weighted_sums(counts[box], gate[None], first)[0], photons[box]
        # Neighbouring gates are mirrored differently, so that the prior's errors average out.
        flip = np.s_[:: (-1) ** index, :: (-1) ** (index // 2)]
        k, n, own = worth * inside[flip], worth * trials[flip], shade[box][flip]
        share, variance, shades = denoise(k, n, -1.0, sums=[k * own], workers=workers)
        assert shades is not None
        # At an edge, a pixel more likely belongs to the surface that is as bright as it is.
        likeness = 1 / (1 + ((shades[0] / (share + 1e-30) - own) / _SHADES) ** 2)
        floor = background[box] * (even.take(first + np.arange(len(gate)), mode="wrap") @ gate)
        at = index * step + bins * (index < emptiest)
        peaks.add(box, at, share[flip] - floor, variance[flip] ** 0.5, likeness[flip])
    position, energy = peaks.strongest()
    signal = np.sqrt(energy * step / np.sum(np.correlate(gate, shape, "full") ** 2))
    signal *= intensity
    near = surface[np.ix_(rows, columns)] & (energy > 0)
    return np.where(near, position, np.nan), np.where(near, signal, 0)


def _as_pulse(pulse: ArrayLike, bins: int) -> tuple[Floats, float]:
    """The pulse without its floor, with a sum of 1 and its peak in the middle, and its σ."""
    shape = as_finite("pulse", pulse)
    shape = np.squeeze(shape) if shape.size > 1 else shape
    if shape.ndim == 0:
        sigma = as_number("pulse", shape, positive=True, below=bins / 8)
        shape = np.exp(-((np.arange(-bins, bins) / max(sigma, 0.1)) ** 2) / 2)
    if shape.ndim != 1 or shape.min() < 0 or not shape.any():
        raise ValueError("pulse must be a σ in bins, or one histogram with a peak and none below 0")
    peak, wide = shape.argmax(), np.sum(shape >= (shape.max() + shape.min()) / 2)
    far = shape[abs(np.arange(len(shape)) - peak) > 5 * wide]
    shape = np.pad(shape - (np.median(far) if far.size > 5 * wide else 0), len(shape))
    ends = np.flatnonzero(shape <= shape.max() / 200) - shape.argmax()
    before, after = -ends[ends < 0].max() - 1, ends[ends > 0].min() - 1
    shape = shape[shape.argmax() - before : shape.argmax() + after + 1] / shape.max()
    sigma = max(shape.sum() / np.sqrt(2 * np.pi), 0.6)
    if sigma >= bins / 8:
        raise ValueError(f"the pulse, of σ = {sigma:.3g} bins, is too wide for {bins} bins")
    return np.pad(shape / shape.sum(), (max(after - before, 0), max(before - after, 0))), sigma
