"""Fluorescence lifetime: one instrument for each channel, and maps from averaged time gates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, Integers, as_number
from pybernstop._printing import summarise
from pybernstop._progress import progress_bar
from pybernstop._threads import count_workers
from pybernstop.denoiser import denoise
from pybernstop.inputs.histograms import as_efficiency, label_maps, prepare_histograms
from pybernstop.inputs.labels import match_labels
from pybernstop.inputs.preparation import Prepared
from pybernstop.regions.result import Regions
from pybernstop.timing.channels import Index, fit_channel, group_images, summarise_image
from pybernstop.timing.gates import estimate_lifetimes
from pybernstop.timing.histograms import count_waiting_pulses, measure_dispersion, sum_bins
from pybernstop.timing.instrument import Instrument
from pybernstop.timing.response import extract_response

# A pixel is averaged with more neighbours the dimmer it is. Its weights are made for a number of
# photons that is _POOLED[0] + _POOLED[1] times its own (empirical).
_POOLED = 250, 3


@dataclass(frozen=True, eq=False, repr=False)
class Lifetime:
    """What `lifetime` found. Each map has the shape of the histograms without their bins.

    Attributes
    ----------
    intensity
        The mean number of photons in a pixel, with its background and any that pile-up hid.
    real, imag
        The phasor (G, S) of the first harmonic, not calibrated. NaN in an image with no photons.
    lifetime, error
        The intensity-weighted mean lifetime, and its standard error. NaN in an image that shows no
        decay.
    instrument
        For each image, the fitted phasor G + iS of a lifetime of zero. Divide by it to calibrate.
    regions
        With `labels`, the mean lifetime of each region's own photons, shaped as by `measure`.
    """

    intensity: Floats
    real: Floats
    imag: Floats
    lifetime: Floats
    instrument: NDArray[np.complex128]
    error: Floats
    regions: Regions | None = None

    def __repr__(self) -> str:
        regions = self.regions and self.regions.mean
        return summarise("Lifetime", vars(self) | {"regions": regions})


def lifetime(
    histograms: ArrayLike,
    *,
    period: float,
    bin_width: float | None = None,
    response: ArrayLike | None = None,
    reference: float = 0.0,
    labels: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    efficiency: ArrayLike | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Lifetime:
    """Intensity, phasor and mean fluorescence lifetime, from a few photons a pixel.

    The phasor is G + iS = Σ hₖ·exp(2πik/K) / Σ hₖ over the K bins of a period, as in phasorpy, with
    the sums taken over neighbours that the learned prior finds alike. The lifetime is the mean
    delay after time zero, free of wrap-around and of background that is even in time.

    Parameters
    ----------
    histograms
        Photon counts, (..., rows, columns, bins), a line of histograms, or one. NaN or a mask marks
        a missing pixel. The images of a stack share one instrument and one model of the background.
        Channels do not: those are along an axis named C, or an unnamed one whose images clearly
        differ in time zero.
    period
        The time between laser pulses. The lifetime has its unit.
    bin_width
        In the same unit; needed only if the bins do not cover exactly one period.
    response
        The measured instrument response, in bins of the same width. Its delay and its floor do not
        matter. By default a Gaussian is fitted.
    reference
        The lifetime of the dye on which the `response` was recorded, or 0 for a scatterer.
    labels
        1, 2, … for the pixels of each region, and 0 for the rest, as for `measure`.
    trials
        The laser pulses of each pixel, for a detector that records at most one photon a pulse,
        from bin 0 on. Pile-up is then removed.
    efficiency
        The relative width of each bin, such as a long recording of steady light. 0 leaves it out.
    workers, progress
        Threads, by default one for each core, and whether to show a progress bar.

    Returns
    -------
    Lifetime
        The maps, which are xarrays if the histograms are one, and the regions.

    Examples
    --------
    >>> decay = np.exp(-np.arange(64) * (12.5 / 64) / 2.0)
    >>> histograms = np.random.default_rng(0).poisson(decay, (32, 32, 64))  # 11 photons a pixel
    >>> found = lifetime(histograms, period=12.5, labels=np.ones((32, 32), int))
    >>> print(found.lifetime.mean().round(1), found.regions.mean.round(1))
    2.0 [2.]
    """
    period, threads = as_number("period", period, positive=True), count_workers(workers)
    counts, exposure, prepared = prepare_histograms(histograms, trials)
    size, stack = counts.shape[-1], prepared.stack
    step = period / size if bin_width is None else as_number("bin_width", bin_width, positive=True)
    if not 3.5 < period / step <= 100 * size:
        raise ValueError(f"period {period:g} does not suit {size} bins of {step:g} each")
    if as_number("reference", reference, below=period) and response is None:
        raise ValueError("reference is the lifetime of a dye: give its histogram as response")
    bins, times, widths = round(period / step), np.arange(size), as_efficiency(efficiency, size)
    pulse = extract_response(response, bins, size, reference / step)
    guess = Instrument(pulse, np.rint(times % (period / step)).astype(int) % bins, widths > 0)
    angles = 2 * np.pi * times * step / period
    harmonic = np.array([np.cos(angles), np.sin(angles), np.ones(size)])
    inverse_widths = 1 / np.where(guess.live, widths, np.inf).astype(np.float32)
    numbers, shape, joined = _number_regions(labels, prepared, exposure)

    def correct(index: Index) -> NDArray[Any]:
        """One image, without pile-up and with even bins."""
        image, pulses = counts[index], exposure[index][..., None].astype(np.float32)
        if trials is not None:
            image = image * (pulses / np.maximum(count_waiting_pulses(image, pulses), 1))
        return np.asarray(image if efficiency is None else image * inverse_widths)

    # The first pass gives the count rates, and the sums to which each channel is fitted.
    maps = np.full((*stack.outer, 5, *exposure.shape[-2:]), np.nan)  # the maps of a `Lifetime`
    rates, dispersion, summaries = maps[..., 0, :, :], {}, {}
    for index in np.ndindex(stack.outer):
        dispersion[index] = factor = measure_dispersion(image := correct(index))
        (cosines, sines, photons), exposed = sum_bins(image, harmonic / factor), exposure[index]
        rates[index] = denoise(photons, exposed / factor, workers=threads).mean
        summary = summarise_image(image, exposed, rates[index], cosines + 1j * sines)
        summaries[index] = summary / factor

    table, zeros = np.full((2, math.prod(shape) + 1), np.nan), np.full(stack.outer, complex(np.nan))
    with progress_bar(progress, stack.count, "image") as bar:
        for images in group_images(summaries, guess, stack, joined):
            gates = fit_channel(np.sum([summaries[index] for index in images], 0), guess)
            weights = np.r_[harmonic, gates.members if gates else harmonic[2:]]
            labelled = np.unique([numbers[index] for index in images])
            pooled = np.zeros((len(weights) - 2, len(labelled)))
            for index in images:
                sums = sum_bins(correct(index), weights / dispersion[index])
                means, photons = _average_sums(sums, rates[index], threads)
                maps[index][1:3] = means[:2] / np.where(means[2] > 0, means[2], np.nan)
                if gates:
                    typical = _POOLED[0] + _POOLED[1] * gates.rate * exposure.mean()
                    maps[index][3:] = step * estimate_lifetimes(gates, means[3:], photons, typical)
                    zeros[index] = gates.instrument.phasor
                    place = np.searchsorted(labelled, numbers[index].ravel())
                    planes = *sums[3:], exposure[index] / dispersion[index]
                    pooled += np.array(
                        [np.bincount(place, x.ravel(), len(labelled)) for x in planes]
                    )
                bar.finish()
            if gates and (used := pooled[:-1].any(0) & (labelled > 0)).any():
                photons = pooled[:-1, used].sum(0)
                found = estimate_lifetimes(gates, pooled[:, used], photons, np.median(photons))
                table[:, labelled[used]] = step * found

    rates *= 1 if trials is None else exposure
    intensity, real, imag, lifetimes, error = label_maps(
        np.moveaxis(maps, -3, 0), prepared, histograms
    )
    pixels = np.bincount(numbers.ravel(), minlength=table.shape[1])
    (mean, spread), pixels = table[:, 1:].reshape(2, *shape), pixels[1:].reshape(shape)
    regions = None if labels is None else Regions(mean, spread, pixels)
    return Lifetime(intensity, real, imag, lifetimes, zeros, error, regions)


def _number_regions(
    labels: ArrayLike | None, prepared: Prepared, exposure: NDArray[Any]
) -> tuple[Integers, tuple[int, ...], list[int]]:
    """Each pixel's region, the shape of the table of regions, and the axes that a region spans.

    The regions of the whole stack are numbered from 1 in the order of the table. 0 is no region.
    """
    if labels is None:
        return np.broadcast_to(0, exposure.shape), (0,), []
    numbered, axes = match_labels(labels, prepared.given)
    whole, count = prepared.stack.whole, int(numbered.max())
    frames = [length for axis, length in enumerate(whole) if axis not in axes]
    first = np.expand_dims(count * np.arange(math.prod(frames)).reshape(frames), axes)
    numbers = prepared.stack.split((first + numbered) * (numbered > 0)) * (exposure > 0)
    return numbers, (*frames, count), axes


def _average_sums(sums: Floats, rate: Floats, workers: int) -> tuple[Floats, Floats]:
    """Each pixel's sums, averaged over similar neighbours, and the photons in that average.

    The `sums` are the phasor's two, all photons, and the gates. The result has one more: the
    exposure in which that many photons arrive at the pixel's count `rate`.
    """
    photons, gated = sums[3:].sum(0), sums[3:].sum((1, 2))
    if not gated.any():
        return sums, photons
    # A photon's rank among all arrivals tells lifetimes apart on any time scale. It has the mean
    # 1/2 and the variance 1/12, as the fraction of successes in three fair trials has.
    ranks = np.tensordot((gated.cumsum() - gated / 2) / gated.sum(), sums[3:], 1)
    sums = np.concatenate([sums, [photons / np.maximum(rate, 1e-9)]], dtype=np.float32)
    _, variance, means = denoise(3 * ranks, 3 * photons, -1.0, sums=sums, workers=workers)
    assert means is not None
    return means, 1 / 12 / (variance + 1e-12)
