"""Lidar depth: the prior estimates each range gate's fraction of the photons."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, as_finite, as_number
from pybernstop._printing import summarise
from pybernstop._progress import Progress, progress_bar
from pybernstop._threads import count_workers
from pybernstop.denoiser import denoise
from pybernstop.inputs.histograms import as_efficiency, label_maps, prepare_histograms
from pybernstop.model.binning import sum_blocks
from pybernstop.timing.histograms import (
    count_waiting_pulses,
    measure_dispersion,
    sum_bins,
    sum_tiles,
)
from pybernstop.timing.peaks import Gate, choose_surfaces
from pybernstop.timing.returns import TILE, find_returns, fit_trials

_TEXTURE = 0.3  # how much the logarithm of the brightness varies on one surface
_POSITION_NOISE = 2.0  # the error of a peak's position, in σ, over that of its height (empirical)


@dataclass(frozen=True, eq=False, repr=False)
class Depth:
    """What `depth` found. Each map has the shape of the histograms without their bins.

    Attributes
    ----------
    depth
        The distance of the surface, where bin i is at i·bin_width. NaN where there is none.
    signal
        The mean number of photons that the surface returns, without background, or 0 if there is
        none. With `trials`, it is in photons a pulse.
    error
        The standard error of the depth. It is large where a pixel could belong to either of two
        surfaces, and so may have a depth between them.
    """

    depth: Floats
    signal: Floats
    error: Floats

    def __repr__(self) -> str:
        return summarise("Depth", vars(self))


def depth(
    histograms: ArrayLike,
    *,
    pulse: ArrayLike,
    bin_width: float = 1.0,
    trials: ArrayLike | None = None,
    efficiency: ArrayLike | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Depth:
    """Depth and signal strength from single-photon lidar, down to a photon a pixel.

    The mean of counts[t] is exposure[t]·(signal·pulse(t − depth/bin_width) + background). The
    exposure is the bin's `efficiency`, times the `trials` that have not yet given a photon. Of two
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
    trials
        The laser pulses of each pixel, for a detector that records at most one photon a pulse,
        from bin 0 on. By default one number is fitted to each image that shows pile-up.
    efficiency
        The relative width of each bin, such as a long recording of weak, steady light. By default
        uneven bins are estimated from the background.
    workers, progress
        Threads, by default one for each core, and whether to show a progress bar.

    Returns
    -------
    Depth
        The maps, which are xarrays if the histograms are one.

    Examples
    --------
    >>> echo = np.exp(-((np.arange(200) - 120) ** 2) / (2 * 1.7**2))
    >>> histograms = np.random.default_rng(0).poisson(0.5 * echo + 0.1, (32, 32, 200))
    >>> found = depth(histograms, pulse=1.7, bin_width=0.012)  # 2 photons among 20 of background
    >>> print(found.depth.mean().round(2), found.signal.mean().round())
    1.44 2.0
    """
    width, threads = as_number("bin_width", bin_width, positive=True), count_workers(workers)
    counts, exposure, prepared = prepare_histograms(histograms, trials)
    shape, widths = _as_pulse(pulse, counts.shape[-1]), as_efficiency(efficiency, counts.shape[-1])
    maps = np.empty((3, *exposure.shape))
    with progress_bar(progress, prepared.stack.count, "image") as bar:
        for index in np.ndindex(prepared.stack.outer):
            image = counts[index], exposure[index], trials is not None
            maps[:, *index] = _analyse_image(*image, widths, *shape, threads, bar)
            bar.finish()
    maps[::2] *= width
    return Depth(*label_maps(maps, prepared, histograms))


def _analyse_image(
    counts: NDArray[Any],
    exposure: NDArray[Any],
    is_trials: bool,
    widths: Floats,
    pulse: Floats,
    sigma: float,
    workers: int,
    bar: Progress,
) -> Floats:
    """The maps of a `Depth`, in bins. Unless `is_trials`, `exposure` is 1, or 0 if missing."""
    from scipy.ndimage import gaussian_filter1d

    bins, live, tiles = counts.shape[-1], widths > 0, sum_tiles(counts, TILE)
    photons, dispersion = sum_bins(counts, 1.0 * live[None])[0], measure_dispersion(counts)
    # Without pile-up, one row stands for the exposure of all pixels, which saves time and memory.
    waiting, rates = np.ones((1, 1, bins), np.float32), counts
    # With trials the exposure is counted in pulses, and with fitted ones as a fraction of them.
    if unit := 1 if is_trials else fit_trials(tiles, photons, exposure, widths):
        waiting = count_waiting_pulses(counts, (unit * exposure[..., None]).astype("f")) / unit
        rates = counts / np.maximum(waiting, 1e-9)

    step = max(1, int(1.25 * sigma))  # the gate's response is 1.6 σ wide, so this samples it well
    width, reach = 2 * round(1.5 * sigma / step) + 1, len(pulse) // 2 // step + 1
    tiles = sum_blocks(tiles * np.float32(live / dispersion), (1, 1, step))
    offered = sum_blocks(sum_tiles(waiting, TILE) * np.float32(widths), (1, 1, step))
    occupied, surface, profile, scale = find_returns(tiles, offered, width, reach)
    if not surface.any():
        return np.multiply.outer([np.nan, 0, np.nan], np.ones(photons.shape))

    # A gate's height is its count rate over that of the whole pixel. This is the background's.
    rows, columns = (np.arange(length) // TILE for length in photons.shape)
    emptiest, profile = occupied.sum((0, 1)).argmin(), profile.repeat(step)[:bins] * live
    occupied[..., emptiest] &= occupied.sum(-1) < occupied.shape[-1]  # leave some background
    whole, (stray, part) = sum_bins(waiting, widths[None])[0] + 1e-9, np.empty((2, *photons.shape))
    for y, tile in enumerate(rows):
        free = ~occupied[tile, columns].repeat(step, -1)[:, :bins] & live
        part[y] = np.vecdot(free * waiting[y % len(waiting)], np.float32(widths * profile))
        stray[y] = np.sum(counts[y], -1, float, where=free)
    photons, part = photons / dispersion, part / whole
    background = denoise(stray / dispersion, part * photons, -part, workers=workers).mean
    intensity = denoise(photons, (exposure > 0) * whole / bins / dispersion, workers=workers).mean

    # The gate is the pulse, blurred to take in sloping neighbours. Its response to a surface is
    # symmetric whatever the pulse, so that a skewed pulse leaves no offset.
    gate = gaussian_filter1d(np.pad(pulse, round(2 * sigma)), 0.75 * sigma, mode="constant")
    gate /= gate.max()
    gain = gate.sum() / (gate @ gate)  # makes a gate's sum as noisy as whole counts
    brightness, margin = np.log(intensity / intensity.mean() + 1e-9), 8 * scale

    def estimate_gates() -> Iterator[Gate]:
        for index in np.roll(np.arange(occupied.shape[-1]), -emptiest).tolist():
            if not (places := np.argwhere(occupied[..., index])).size:
                continue
            bar.note(f"bin {index * step} of {bins}")
            low, high = np.maximum(places.min(0) - margin, 0), places.max(0) + 1 + margin
            box, first = tuple(map(slice, TILE * low, TILE * high)), index * step - len(gate) // 2
            window = (first + np.arange(len(gate))) % bins
            pixels, weights = box if unit else (), gate / np.where(live, widths, np.inf)[window]
            exposed = sum_bins(waiting[pixels], gate[None] * widths[window] / gate.sum(), first)[0]
            k = gain / dispersion * exposed * sum_bins(rates[box], weights[None], first)[0]
            relative = np.broadcast_to(exposed * bins / whole[pixels], k.shape)
            # Neighbouring gates are mirrored differently, so that the prior's errors average out.
            flip = np.s_[:: (-1) ** index, :: (-1) ** (index // 2)]
            k, n, own = k[flip], (gain * relative * photons[box])[flip], brightness[box][flip]
            height, variance, sums = denoise(k, n, -relative[flip], sums=[k * own], workers=workers)
            assert sums is not None
            # At an edge, a pixel more likely belongs to the surface that is as bright as it is.
            weight = 1 / (1 + ((sums[0] / (height + 1e-30) - own) / _TEXTURE) ** 2)
            height = height[flip] - background[box] * (profile[window] @ gate / bins)
            at = index * step + bins * (index < emptiest)
            yield box, at, height, variance[flip] ** 0.5, weight[flip]

    position, energy, noise, spread = choose_surfaces(estimate_gates(), photons.shape, bins, step)
    signal = intensity * np.sqrt(energy * step / np.sum(np.correlate(gate, pulse, "full") ** 2))
    error = np.hypot(np.minimum(_POSITION_NOISE * sigma * noise, bins), spread)
    near = surface[np.ix_(rows, columns)] & (energy > 0)
    return np.where(near, [position, signal, error], np.array([np.nan, 0, np.nan])[:, None, None])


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
