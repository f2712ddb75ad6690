"""Lidar depth, from the denoised fraction of each pixel's photons that falls in a range gate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Booleans, Floats, as_finite, as_number
from pybernstop._printing import summarise
from pybernstop._progress import Progress, progress_bar
from pybernstop._threads import count_workers, with_one_blas_thread
from pybernstop.denoiser import denoise
from pybernstop.inputs.histograms import as_efficiency, label_maps, prepare_histograms
from pybernstop.model.binning import fill_blocks, sum_blocks
from pybernstop.timing.histograms import (
    count_waiting_pulses,
    measure_dispersion,
    sum_bins,
    sum_tiles,
)
from pybernstop.timing.peaks import Box, RangeGate, choose_surfaces
from pybernstop.timing.returns import TILE, find_returns, fit_trials

_TEXTURE = 0.3  # how much the logarithm of the brightness varies on one surface
_POSITION_NOISE = 2.0  # the error of a peak's position, in σ, over that of its height (empirical)
_MARGIN = 8  # a gate is denoised this far beyond its returns, in the squares that found them
_PULSE_CUTOFF = 200  # a pulse ends where it has fallen by this factor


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


@with_one_blas_thread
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
    bin_width = as_number("bin_width", bin_width, positive=True)
    threads = count_workers(workers)
    counts, exposure, prepared = prepare_histograms(histograms, trials)
    shape, sigma = _as_pulse(pulse, counts.shape[-1])
    widths = as_efficiency(efficiency, counts.shape[-1])
    maps = np.empty((3, *exposure.shape))  # depth, signal and error
    with progress_bar(progress, prepared.stack.count, "image") as bar:
        for index in np.ndindex(prepared.stack.outer):
            image = counts[index], exposure[index], trials is not None
            maps[:, *index] = _analyse_image(*image, widths, shape, sigma, threads, bar)
            bar.finish()
    maps[::2] *= bin_width
    return Depth(*label_maps(maps, prepared, histograms))


def _analyse_image(
    counts: NDArray[Any],
    exposure: NDArray[Any],
    has_trials: bool,
    widths: Floats,
    pulse: Floats,
    sigma: float,
    workers: int,
    bar: Progress,
) -> Floats:
    """The maps of a `Depth`, in bins. Without trials, `exposure` is 1, or 0 in a missing pixel."""
    bins, live = counts.shape[-1], widths > 0
    tiles = sum_tiles(counts, TILE)
    photons = sum_bins(counts, 1.0 * live[None])[0]
    dispersion = measure_dispersion(counts)
    # Given trials are counted in pulses, and fitted ones as a fraction of all the pulses.
    pulses_per_unit = 1 if has_trials else fit_trials(tiles, photons, exposure, widths)
    waiting, rates = _remove_pile_up(counts, exposure, pulses_per_unit)

    # The gates are `step` bins apart. Their response is 1.6 σ wide, so this samples it well.
    step = max(1, int(1.25 * sigma))
    occupied, surface, profile, scale = find_returns(
        sum_blocks(tiles * np.float32(live / dispersion), (1, 1, step)),
        sum_blocks(sum_tiles(waiting, TILE) * np.float32(widths), (1, 1, step)),
        width=2 * round(1.5 * sigma / step) + 1,
        reach=len(pulse) // 2 // step + 1,
    )
    no_surface = np.array([np.nan, 0, np.nan])[:, None, None]
    if not surface.any():
        return np.broadcast_to(no_surface, (3, *photons.shape))
    # The range wraps, so the gates are taken in order from the one with the fewest returns.
    emptiest = occupied.sum((0, 1)).argmin()
    occupied[..., emptiest] &= occupied.sum(-1) < occupied.shape[-1]  # leave some background
    profile = fill_blocks(profile, step, [bins]) * live

    # A gate's height is its count rate over that of the whole histogram. `background` is the height
    # without a return.
    all_exposure = sum_bins(waiting, widths[None])[0] + 1e-9
    stray, stray_exposure = _sum_background(counts, waiting, occupied, step, live, widths * profile)
    photons, share = photons / dispersion, stray_exposure / all_exposure
    background = denoise(stray / dispersion, share * photons, -share, workers=workers).mean
    mean_exposure = (exposure > 0) * all_exposure / bins
    intensity = denoise(photons, mean_exposure / dispersion, workers=workers).mean
    log_intensity = np.log(intensity / intensity.mean() + 1e-9)
    gate = _shape_gate(pulse, sigma)
    gain = gate.sum() / (gate @ gate)  # scales a gate's sum so that its variance equals its mean

    def estimate_gates() -> Iterator[RangeGate]:
        for index in np.roll(np.arange(occupied.shape[-1]), -emptiest).tolist():
            if not occupied[..., index].any():
                continue
            bar.note(f"bin {index * step} of {bins}")
            box = _find_box(occupied[..., index], _MARGIN * scale)
            pixels = box if pulses_per_unit else ()  # otherwise all share one row of `waiting`
            first = index * step - len(gate) // 2
            window = (first + np.arange(len(gate))) % bins
            weights = gate / np.where(live, widths, np.inf)[window]
            exposed = sum_bins(waiting[pixels], gate[None] * widths[window] / gate.sum(), first)[0]
            gated = gain / dispersion * exposed * sum_bins(rates[box], weights[None], first)[0]
            relative = np.broadcast_to(exposed * bins / all_exposure[pixels], gated.shape)
            height, error, weight = _denoise_gate(
                gated, gain * relative * photons[box], relative, log_intensity[box], index, workers
            )
            height = height - background[box] * (profile[window] @ gate / bins)
            yield box, index * step + bins * (index < emptiest), height, error, weight

    position, energy, noise, spread = choose_surfaces(estimate_gates(), photons.shape, bins, step)
    signal = intensity * np.sqrt(energy * step / np.sum(np.correlate(gate, pulse, "full") ** 2))
    error = np.hypot(np.minimum(_POSITION_NOISE * sigma * noise, bins), spread)
    found = fill_blocks(surface, TILE, photons.shape) & (energy > 0)
    return np.where(found, [position, signal, error], no_surface)


def _remove_pile_up(
    counts: NDArray[Any], exposure: NDArray[Any], pulses_per_unit: float | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The exposure of each bin, from the pulses that have given no photon yet, and its count rate.

    `pulses_per_unit` of exposure is None if there is no pile-up. All pixels then share one row of
    exposures, which saves time and memory.
    """
    if not pulses_per_unit:
        return np.ones((1, 1, counts.shape[-1]), np.float32), counts
    pulses = (pulses_per_unit * exposure[..., None]).astype(np.float32)
    waiting = count_waiting_pulses(counts, pulses) / pulses_per_unit
    return waiting, counts / np.maximum(waiting, 1e-9)


def _sum_background(
    counts: NDArray[Any],
    waiting: NDArray[Any],
    occupied: Booleans,
    step: int,
    live: Booleans,
    profile: Floats,
) -> tuple[Floats, Floats]:
    """Each pixel's photons in the bins far from any return, and their exposure times `profile`."""
    photons, exposure = np.empty((2, *counts.shape[:2]))
    for y in range(len(counts)):
        free = ~fill_blocks(occupied[y // TILE], (TILE, step), counts.shape[1:]) & live
        exposure[y] = np.vecdot(free * waiting[y % len(waiting)], np.float32(profile))
        photons[y] = np.sum(counts[y], -1, float, where=free)
    return photons, exposure


def _shape_gate(pulse: Floats, sigma: float) -> Floats:
    """The weights of a range gate: the pulse, widened to include neighbours on a sloping surface.

    Its response to a surface is symmetric for any pulse, so a skewed pulse does not bias the depth.
    """
    from scipy.ndimage import gaussian_filter1d

    gate = gaussian_filter1d(np.pad(pulse, round(2 * sigma)), 0.75 * sigma, mode="constant")
    return np.asarray(gate / gate.max())


def _find_box(tiles: Booleans, margin: int) -> Box:
    """The rectangle of pixels that holds the true `tiles`, and a `margin` of tiles around them."""
    places = np.argwhere(tiles)
    low, high = np.maximum(places.min(0) - margin, 0), places.max(0) + 1 + margin
    return tuple(map(slice, TILE * low, TILE * high))


def _denoise_gate(
    gated: Floats, trials: Floats, relative: Floats, log_intensity: Floats, index: int, workers: int
) -> tuple[Floats, Floats, Floats]:
    """A gate's height and its standard error, and a weight for each pixel to lie at this range.

    The `gated` photons are binomial counts out of `trials`, which include the gate's `relative`
    exposure. A pixel at an edge is more likely to lie on the surface that is as bright as itself.
    So the weight is near 1 where the gate's photons came from pixels of the same intensity.
    """
    # Successive gates are mirrored differently, so that the errors of the denoiser average out.
    flip = np.s_[:: (-1) ** index, :: (-1) ** (index // 2)]
    gated, own = gated[flip], log_intensity[flip]
    height, variance, sums = denoise(
        gated, trials[flip], -relative[flip], sums=[gated * own], workers=workers
    )
    assert sums is not None
    weight = 1 / (1 + ((sums[0] / (height + 1e-30) - own) / _TEXTURE) ** 2)
    return height[flip], variance[flip] ** 0.5, weight[flip]


def _as_pulse(pulse: ArrayLike, bins: int) -> tuple[Floats, float]:
    """The pulse without its floor, with a sum of 1 and its peak in the middle, and its σ."""
    shape = as_finite("pulse", pulse)
    shape = np.squeeze(shape) if shape.size > 1 else shape
    if shape.ndim == 0:
        sigma = as_number("pulse", shape, positive=True, below=bins / 8)
        shape = np.exp(-((np.arange(-bins, bins) / max(sigma, 0.1)) ** 2) / 2)
    if shape.ndim != 1 or shape.min() < 0 or not shape.any():
        raise ValueError("pulse must be a σ in bins, or one histogram with a peak and none below 0")
    fwhm = np.sum(shape >= (shape.max() + shape.min()) / 2)
    far = shape[abs(np.arange(len(shape)) - shape.argmax()) > 5 * fwhm]  # these hold only the floor
    shape = np.pad(shape - (np.median(far) if far.size > 5 * fwhm else 0), len(shape))
    ends = np.flatnonzero(shape <= shape.max() / _PULSE_CUTOFF) - shape.argmax()
    before, after = -ends[ends < 0].max() - 1, ends[ends > 0].min() - 1
    shape = shape[shape.argmax() - before : shape.argmax() + after + 1] / shape.max()
    sigma = max(shape.sum() / np.sqrt(2 * np.pi), 0.6)
    if sigma >= bins / 8:
        raise ValueError(f"the pulse, of σ = {sigma:.3g} bins, is too wide for {bins} bins")
    return np.pad(shape / shape.sum(), (max(after - before, 0), max(before - after, 0))), sigma
