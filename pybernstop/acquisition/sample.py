"""What a scan has measured of its sample, and how the sample has drifted and bleached meanwhile."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop.acquisition.accuracy import estimate_error
from pybernstop.denoiser.posterior import Posterior, posterior
from pybernstop.model.binning import sum_blocks
from pybernstop.model.likelihoods import Binomial
from pybernstop.model.registration import find_shift, is_clear, move, subpixel_gain

_CLEAR_BLEACHING = 3.5  # standard errors
# The light predicted for a pass may be off by these fractions of itself and of the image's standard
# errors, however many pixels there are (empirical).
_LIGHT_ERROR, _IMAGE_BIAS = 0.005, 0.1
_LEAST_SHIFT = 0.75  # pixels; a smaller drift displaces the image a little, but hardly blurs it
_SHIFT_ERROR = 0.03  # pixels; errors in the image limit a shift's accuracy to about this
# Plans give more trials to pixels whose image is too bright by chance, which can look like a shift.
# A shift's variance is multiplied by this factor to allow for that (empirical).
_SELECTION = 2.5
_REACH = 8  # pixels around the last shift that are searched
_SCREENED_PIXELS = 2**16  # the first test for drift bins the counts to about this many pixels


@dataclass(eq=False)
class Sample:
    """The totals of a scan's finished passes, in the frame of the first pass.

    Counts are moved into that frame by whole pixels. The remaining fraction of a pixel, and the
    loss of light by bleaching, are both factors in the exposure.
    """

    counts: Integers
    trials: Integers
    background: float | Floats  # the mean over each pixel's trials
    shift: Floats  # of the last pass
    offset: Floats  # the mean shift of the counts that were added before a drift was clear
    workers: int
    gain: float | Floats = 1.0  # the mean factor for fractions of a pixel
    bleaching: float = 0.0  # b in exp(−b·trials), or 0 until it is significant
    # Σ rate/variance and Σ 1/variance, over the rates of bleaching that the passes showed.
    rate_sums: Floats = field(default_factory=lambda: np.zeros(2))
    _images: dict[tuple[int, ...], Posterior] = field(default_factory=dict)
    _error: float | None = None

    def correct(self, counts: Integers, trials: Integers) -> Binomial:
        """The data with which a sample that neither moves nor bleaches would give these counts."""
        efficiency = self.gain * _average_brightness(self.bleaching, trials)
        return _apply_efficiency(counts, trials, self.background, efficiency)

    def reconstruct(self, cell: tuple[int, ...]) -> tuple[Binomial, Posterior]:
        """The corrected data, binned in cells with these sides, and their image."""
        data = _bin_cells(self.correct(self.counts, self.trials), cell)
        if cell not in self._images:
            self._images[cell] = Posterior(*np.array(posterior(data, self.workers), np.float32))
        return data, self._images[cell]

    def estimate_error(self, seed: int) -> float:
        """The RMS error of the image over its RMS."""
        if self._error is None:
            data, image = self.reconstruct((1,) * self.counts.ndim)
            self._error = estimate_error(data, image, seed, self.workers)
        return self._error

    def add_pass(
        self,
        counts: Integers,
        trials: Integers,
        background: float | Floats,
        cell: tuple[int, ...] | None,
    ) -> None:
        """Add a pass from the instrument's frame, after comparing it with the image so far.

        Until the sample drifts, both are binned in cells with the sides `cell`. If that is None,
        the pass is added without a comparison.
        """
        gain: float | Floats = 1.0
        if cell:
            gain = self._follow_drift(counts, trials, background, cell)
        counts, trials, background = (
            move_map(x, -self.shift) for x in (counts, trials, background)
        )
        if cell:
            cell = (1,) * counts.ndim if self.shift.any() else cell
            new = _bin_cells(_apply_efficiency(counts, trials, background, gain), cell)
            self._fit_bleaching(new, _average_dose(trials, cell), cell)
        self.counts, self.trials = add_counts(self.counts, counts), add_counts(self.trials, trials)
        self._images, self._error = {}, None
        if self.shift.any():
            weight = trials / np.maximum(self.trials, 1)
            self.gain = self.gain + weight * (gain - self.gain)
            if np.ndim(background):
                self.background = self.background + weight * (background - self.background)

    def _follow_drift(
        self, counts: Integers, trials: Integers, background: float | Floats, cell: tuple[int, ...]
    ) -> float | Floats:
        """Update the shift from a new pass, and return the factor for its fraction of a pixel."""
        new = _apply_efficiency(
            counts, trials, background, _average_brightness(self.bleaching, trials)
        )
        pixel = (1,) * counts.ndim
        if not self.shift.any():
            side = math.ceil((counts.size / math.prod(cell) / _SCREENED_PIXELS) ** (1 / len(cell)))
            shift, variance = self._find_first_shift(new, cell, side)
            # Single pixels decide if the cells show a drift, or are too coarse to rule one out.
            if is_clear(shift, variance) or not is_clear(np.array(_LEAST_SHIFT), variance.max()):
                shift, variance = self._find_first_shift(new, pixel, 1)
            clear = is_clear(shift, _SELECTION * variance)
            if not (clear and math.hypot(*self.offset + shift) > _LEAST_SHIFT):
                # This shift is not corrected, but enters the offset, shrunk by its uncertainty.
                weight = counts.sum() / (counts.sum() + self.counts.sum())
                self.offset = self.offset + weight * shift / (1 + variance / _LEAST_SHIFT**2)
                return 1.0
            # This takes the image so far back to where the sample lay in the first pass.
            self.gain = 1 / subpixel_gain(self.reconstruct(pixel)[1].mean, -self.offset.clip(-1, 1))
            self._images.clear()
        image = self._predict_bleached_image(pixel)
        self.shift = find_shift(_bin_cells(new, pixel), image, self.shift, _REACH)[0]
        return subpixel_gain(image, self.shift - np.rint(self.shift))

    def _find_first_shift(
        self, new: Binomial, cell: tuple[int, ...], side: int
    ) -> tuple[Floats, Floats]:
        """The shift of a pass and its variance, in cells that are binned by a further `side`."""
        new = _bin_cells(new, cell)
        weights = new.sensitivity + 1e-6
        weighted = weights * self._predict_bleached_image(cell)
        image = sum_blocks(weighted, side) / sum_blocks(weights, side)
        new = _bin_cells(new, side)
        scale = np.multiply(side, cell)
        shift, variance = find_shift(new, image, 0, _REACH)
        # Along stripes, or by a period of a grating, a jump can fit better merely because it moves
        # the image's noise. So it counts only if it changes the image by more than that noise.
        mean, noise = self.reconstruct(cell)[1]
        change = np.sum((move_map(mean, np.rint(shift) * side, "edge") - mean) ** 2)
        if 0 < change < 4 * noise.sum():
            shift, variance = find_shift(new, image, 0, 0)
        return scale * shift, scale**2 * variance + _SHIFT_ERROR**2

    def _predict_bleached_image(self, cell: tuple[int, ...]) -> Floats:
        """The image, with only the light that bleaching has left."""
        image = self.reconstruct(cell)[1].mean
        return np.asarray(image * np.exp(-self.bleaching * _average_dose(self.trials, cell)))

    def _fit_bleaching(self, new: Binomial, dose: Floats, cell: tuple[int, ...]) -> None:
        """Update the rate of bleaching, so that the image so far predicts the `new` pass's counts.

        The `dose` is that pass's trials in a pixel. Comparing each pixel's own passes would be
        biased: a pixel that was bright by chance is given more trials, and then appears to fade.
        """
        rate = self.bleaching
        earlier = _average_dose(self.trials, cell)
        image = self.reconstruct(cell)[1]
        # New trials come at a dose that is higher by `later`, on average. The best weight of a
        # residual, given the noise in both the pass and the image, is then earlier/2.
        later, weights = (earlier + dose) / 2, earlier / 2
        seen = np.sum(weights * (new.counts - new.baseline))
        # The image is of the unbleached sample at the old rate, which is undone here.
        scale = weights * new.sensitivity * _average_brightness(rate, earlier)
        bias = _LIGHT_ERROR * image.mean + _IMAGE_BIAS * np.sqrt(image.variance)
        for _ in range(20):  # Newton's method
            fading = np.exp(-rate * earlier) * _average_brightness(rate, dose)
            faded = scale * fading / _average_brightness(rate, earlier)
            missing = np.sum(faded * image.mean) - seen
            slope = np.sum(later * faded * image.mean)
            variance = slope + np.sum(later * weights * new.baseline) + np.sum(faded * bias) ** 2
            rate += float(missing / (slope + 1e-100))
            if rate <= 0 or missing**2 < 0.1 * variance:
                break
        self.rate_sums = self.rate_sums + slope**2 / (variance + 1e-100) * np.array([rate, 1])
        weighted, precision = self.rate_sums.tolist()
        if self.bleaching or weighted > _CLEAR_BLEACHING * math.sqrt(precision):
            self.bleaching = max(weighted / precision, 0.0)


def add_counts(first: Integers, second: Integers | int = 0) -> Integers:
    """The sum of whole numbers, in the smallest dtype that holds it."""
    total = np.add(first, second, dtype=np.int64)
    return np.asarray(total, np.min_scalar_type(-1 - int(total.max())))


def move_map(values: Any, shift: Floats, fill: str = "zero") -> Any:
    """An array moved by the nearest whole `shift`. One number for all pixels stays as it is."""
    whole = np.rint(shift)
    return move(values, whole, fill=fill) if np.ndim(values) and whole.any() else values


def _average_brightness(rate: float, dose: Floats | Integers) -> float | Floats:
    """The mean of exp(−rate·trials), as the trials go from 0 to `dose`."""
    from scipy.special import exprel

    return np.asarray(exprel(-rate * dose)) if rate else 1.0


def _average_dose(trials: Integers, cell: tuple[int, ...]) -> Floats:
    """The mean trials of those pixels in each cell that have any."""
    scanned = np.maximum(sum_blocks(trials > 0, cell, np.uint16), 1)
    return np.asarray(sum_blocks(trials, cell, np.float32) / scanned)


def _apply_efficiency(
    counts: Any, trials: Any, background: float | Floats, efficiency: float | Floats
) -> Binomial:
    """Binomial data with the mean of these counts, whose signal was multiplied by `efficiency`.

    A dimmed signal is equivalent to fewer trials. The background is not dimmed, so its probability
    in each of those trials is higher.
    """
    if not np.ndim(efficiency):
        return Binomial(counts, trials, background)
    factor = background + (1 - background) * efficiency
    stray = background / factor if np.any(background) else 0.0
    return Binomial(counts, np.maximum(trials * factor, counts), stray)


def _bin_cells(data: Binomial, cell: int | tuple[int, ...]) -> Binomial:
    """The data summed over cells, as floats."""
    counts, trials = (sum_blocks(values, cell, float) for values in (data.counts, data.exposure))
    stray = data.background
    if np.ndim(stray):
        stray = sum_blocks(stray * data.exposure, cell) / np.where(trials > 0, trials, 1)
    return Binomial(counts, trials, stray)
