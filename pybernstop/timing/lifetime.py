"""Fluorescence lifetime: one instrument for each channel, and maps from averaged time gates."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, Integers, as_number
from pybernstop._printing import summarise
from pybernstop._progress import progress_bar
from pybernstop._threads import count_workers, with_one_blas_thread
from pybernstop.denoiser import denoise
from pybernstop.inputs.histograms import as_efficiency, label_maps, prepare_histograms
from pybernstop.inputs.labels import match_labels
from pybernstop.inputs.preparation import Prepared
from pybernstop.regions.result import Regions
from pybernstop.timing.channels import Index, fit_channel, group_images, summarise_image
from pybernstop.timing.gates import Gates, estimate_lifetimes
from pybernstop.timing.histograms import count_waiting_pulses, measure_dispersion, sum_bins
from pybernstop.timing.instrument import Instrument
from pybernstop.timing.response import extract_response

# A dim pixel is averaged with more neighbours than a bright one. An average typically holds this
# many photons, plus this multiple of the pixel's own (empirical).
_AVERAGED_PHOTONS, _AVERAGED_PIXELS = 250, 3


@dataclass(frozen=True, eq=False, repr=False)
class Lifetime:
    """What `lifetime` found. Each map has the shape of the histograms without their bins.

    Attributes
    ----------
    intensity
        The mean number of photons in a pixel, with the background and those lost to pile-up.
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


@with_one_blas_thread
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
    the sums taken over similar neighbours, chosen by the learned prior. The lifetime is the mean
    delay after time zero, corrected for wrap-around and for a background that is constant in time.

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
    period = as_number("period", period, positive=True)
    threads = count_workers(workers)
    counts, exposure, prepared = prepare_histograms(histograms, trials)
    size, stack = counts.shape[-1], prepared.stack
    step = period / size if bin_width is None else as_number("bin_width", bin_width, positive=True)
    if not 3.5 < period / step <= 100 * size:
        raise ValueError(f"period {period:g} does not suit {size} bins of {step:g} each")
    if as_number("reference", reference, below=period) and response is None:
        raise ValueError("reference is the lifetime of a dye: give its histogram as response")
    widths = as_efficiency(efficiency, size)
    guess = _guess_instrument(response, reference / step, period / step, widths)
    angles = 2 * np.pi * np.arange(size) * step / period
    harmonic = np.array([np.cos(angles), np.sin(angles), np.ones(size)])
    inverse_widths = 1 / np.where(guess.live, widths, np.inf).astype(np.float32)
    numbers, table_shape, region_axes = _number_regions(labels, prepared, exposure)

    def correct_image(index: Index) -> NDArray[Any]:
        """One image's histograms, corrected for pile-up and for unequal bins."""
        image, pulses = counts[index], exposure[index][..., None].astype(np.float32)
        if trials is not None:
            image = image * (pulses / np.maximum(count_waiting_pulses(image, pulses), 1))
        return np.asarray(image if efficiency is None else image * inverse_widths)

    maps = np.full((5, *exposure.shape), np.nan)  # intensity, G, S, lifetime and its error
    table = np.full((2, math.prod(table_shape) + 1), np.nan)  # each region's lifetime and error
    instrument = np.full(stack.outer, complex(np.nan))
    maps[0], dispersions, summaries = _summarise_images(correct_image, exposure, harmonic, threads)
    with progress_bar(progress, stack.count, "image") as bar:
        for images in group_images(summaries, guess, stack, region_axes):
            gates = fit_channel(np.sum([summaries[index] for index in images], 0), guess)
            # Without a decay there are no gates, and one that holds every bin is used.
            weights = np.r_[harmonic, gates.members if gates else np.ones((1, size))]
            present = np.unique([numbers[index] for index in images])
            pooled = np.zeros((len(weights) - 2, len(present)))  # the gates, and the exposure
            for index in images:
                sums = sum_bins(correct_image(index), weights / dispersions[index])
                own = np.moveaxis(maps, 0, -3)[index]
                own[1:] = _map_image(sums, own[0], gates, exposure.mean(), threads)
                if gates:
                    instrument[index] = gates.instrument.phasor
                    region = np.searchsorted(present, numbers[index].ravel())
                    planes = *sums[3:], exposure[index] / dispersions[index]
                    pooled += [np.bincount(region, plane.ravel(), len(present)) for plane in planes]
                bar.finish()
            if gates and (used := pooled[:-1].any(0) & (present > 0)).any():
                photons = pooled[:-1, used].sum(0)
                found = estimate_lifetimes(gates, pooled[:, used], photons, np.median(photons))
                table[:, present[used]] = step * found

    maps[0] *= 1 if trials is None else exposure  # from count rates to photons
    maps[3:] *= step  # from bins to the unit of the period
    intensity, real, imag, lifetimes, error = label_maps(maps, prepared, histograms)
    regions = None if labels is None else _collect_regions(table, numbers, table_shape)
    return Lifetime(intensity, real, imag, lifetimes, instrument, error, regions)


def _guess_instrument(
    response: ArrayLike | None, reference: float, period: float, widths: Floats
) -> Instrument:
    """The instrument before its time zero and width are fitted. Times are in bins."""
    bins = round(period)
    phases = np.rint(np.arange(len(widths)) % period).astype(int) % bins
    return Instrument(extract_response(response, bins, len(widths), reference), phases, widths > 0)


def _summarise_images(
    correct_image: Callable[[Index], NDArray[Any]], exposure: Floats, harmonic: Floats, workers: int
) -> tuple[Floats, dict[Index, float], dict[Index, Floats]]:
    """Each pixel's count rate, each image's dispersion, and the sums that channels are fitted to.

    Counts divided by their dispersion have the noise of photons, so all sums are divided by it.
    """
    rates = np.empty(exposure.shape)
    dispersions, summaries = {}, {}
    for index in np.ndindex(exposure.shape[:-2]):
        image = correct_image(index)
        dispersions[index] = dispersion = measure_dispersion(image)
        cosines, sines, photons = sum_bins(image, harmonic / dispersion)
        rates[index] = denoise(photons, exposure[index] / dispersion, workers=workers).mean
        summary = summarise_image(image, exposure[index], rates[index], cosines + 1j * sines)
        summaries[index] = summary / dispersion
    return rates, dispersions, summaries


def _map_image(
    sums: Floats, rate: Floats, gates: Gates | None, mean_exposure: float, workers: int
) -> Floats:
    """G, S, the lifetime in bins and its error, from the `sums` that `_average_sums` takes."""
    means, photons = _average_sums(sums, rate, workers)
    maps = np.full((4, *rate.shape), np.nan)
    maps[:2] = means[:2] / np.where(means[2] > 0, means[2], np.nan)
    if gates:
        typical = _AVERAGED_PHOTONS + _AVERAGED_PIXELS * gates.rate * mean_exposure
        maps[2:] = estimate_lifetimes(gates, means[3:], photons, typical)
    return maps


def _collect_regions(table: Floats, numbers: Integers, shape: tuple[int, ...]) -> Regions:
    """The regions, from a `table` of lifetimes and errors whose column 0 is for no region."""
    mean, error = table[:, 1:].reshape(2, *shape)
    pixels = np.bincount(numbers.ravel(), minlength=table.shape[1])[1:]
    return Regions(mean, error, pixels.reshape(shape))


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

    The `sums` are Σ cos and Σ sin of the photons' phases, their number, and their number in each
    gate. The result has one more: the exposure that gives those photons at the count `rate`.
    """
    photons, gated = sums[3:].sum(0), sums[3:].sum((1, 2))
    if not gated.any():
        return sums, photons
    # A photon's rank among all arrival times, from 0 to 1, separates lifetimes on any time scale.
    # Its mean is 1/2 and its variance 1/12, like the fraction of heads in three tosses of a coin.
    # So each photon is denoised as three binomial trials.
    ranks = np.tensordot((gated.cumsum() - gated / 2) / gated.sum(), sums[3:], 1)
    sums = np.concatenate([sums, [photons / np.maximum(rate, 1e-9)]], dtype=np.float32)
    _, variance, means = denoise(3 * ranks, 3 * photons, -1.0, sums=sums, workers=workers)
    assert means is not None
    return means, 1 / 12 / (variance + 1e-12)
