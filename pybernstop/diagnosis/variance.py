"""The noise model of one channel: counts, overdispersed counts, or a detector's straight line.

A line is fitted to the variance that `spectra` measures at each brightness. But whole numbers may
also be counts of a rough scene, and to call that texture noise erases it. So the line is then used
only as far as the excess over Poisson's variance looks like noise. That weight lies between 0 and
1. It is a product of tests, which each rise gradually through their range in `_RANGES`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop.diagnosis.defects import is_noisy
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.diagnosis.spectra import (
    SIGNIFICANT,
    Curve,
    find_pixel_variance,
    measure_curve,
    predict_fine_power,
)
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY

_MODEL_ERROR = 0.05  # the relative error of any model of the variance
# For each test, the values at which it fails and passes in full (empirical). It is linear between
# them, so that no small change in the data flips the result.
_RANGES = {
    "not Poisson": (0.1, 0.3),  # the logarithm of the variance over Poisson's, or of the inverse
    "good fit": (4, 2.5),  # χ² for each bin
    "noise spectrum": (0.3, 0.2),  # the departure from it, over the excess's share of the power
    "contrast": (1.4, 2),  # the variance of the bins' means, over that which noise gives them
    "skewed": (0.5, 0.8),  # the skewness, over the least that photons have
    "fully skewed": (0.9, 0.98),  # the same in a black field, where it is large and so is precise
    "not sparse": (1.7, 1.3),  # the skewness, of which scattered point sources have more
    "no sources": (0.7, 0.55),  # the `source_skewness`
    "too strong for grain": (0.05, 0.08),  # 1/r: a photograph of grass reaches the first
    "line fits better": (0, 4),  # the χ² of a dispersion, less that of the line
    "line fits far better": (4, 8),
}


def identify_noise(runs: Sequence[Pixels], dispersion: float | None, image: bool) -> Diagnosis:
    """The noise of these `runs` of successive frames. A `dispersion` that is given is kept.

    Unless they form an `image`, neighbouring counts need not agree, and so show no noise.
    """
    values = np.concatenate([run.counts[run.exposure > 0] for run in runs])
    lowest = float(values.min(initial=0))
    step = 0.0 if lowest else _find_step(values)
    found = Diagnosis(Noise(step or 1.0, lowest), dispersion or math.inf)
    measurable = is_noisy(values) and (image or not step)
    if not (measurable and (curve := measure_curve(runs, True) or measure_curve(runs, False))):
        return replace(found, reason="The data are too few or too smooth to show their noise.")
    variance, correlation = find_pixel_variance(curve)
    reason = "The variance is that of counts, and of the scene's texture."
    found = replace(found, reason=reason, mean=curve.mean, variance=variance)
    excess, deficit = _compare_with_counts(curve, step) if step else (0, 1)
    if step >= 1 and not (deficit or _score("not Poisson", excess)):
        return found
    # A variance that is too low leaves noise in the image, which costs far more than the reverse.
    variance = variance * (1 + 2 * curve.pooled_error)
    line, line_misfit = fit_line(curve.mean, variance, curve.error, correlation)
    # Counts that were shifted by tenths of a pixel have a step too, but their changes correlate.
    if not step or (step < 1 and curve.temporal and correlation > 1.5):
        return replace(found, noise=line, reason="The values are not whole counts times a factor.")

    r, r_misfit = _fit_dispersion(curve, step)
    advantage = r_misfit.sum() - line_misfit.sum()  # of the line
    dispersed = step == 1 and not deficit and advantage < 0 and not _is_too_skewed(curve, r)
    weight = deficit
    if deficit < 1 and dispersion in (None, math.inf):
        fits = _score("good fit", min(curve.average(line_misfit), curve.average(r_misfit)))
        spatial = (curve.temporal and measure_curve(runs, False)) or curve
        black = not dispersed and np.mean(values == 0) >= 0.1
        likely, possible = _judge_one_frame(spatial, excess, r, advantage, bool(black))
        repeated = _judge_repeats(curve, excess, fits) if curve.temporal else 0
        weight = max(deficit, _score("not Poisson", excess) * max(fits * likely, repeated))
        weight = weight**2 * (3 - 2 * weight)  # a trace of evidence, or of doubt, has no effect
        if _score("not Poisson", (1 - weight) * excess) == 1 and (weight or fits * possible > 0.5):
            found = replace(found, alternative={"dispersion": r} if dispersed else {"noise": line})
    if not weight:
        return found
    if dispersed:
        return replace(found, dispersion=r / weight, reason="The variance follows μ + μ²/r.")
    variance = variance**weight * (step * curve.mean) ** (1 - weight)
    noise = fit_line(curve.mean, variance, curve.error, correlation**weight)[0]
    return replace(found, noise=noise, reason="The variance follows a line that counts cannot.")


def _compare_with_counts(curve: Curve, step: float) -> tuple[float, float]:
    """The logarithm of the power over that of counts times `step`, and the score of a deficit.

    No scene lets counts vary less than Poisson's. An offset does so in the darkest bin, and a
    filter at the highest frequencies. Bins of under one count are no evidence of a deficit, because
    their smoothest blocks do have one.
    """
    excess, margin = np.log(curve.power / (step * curve.mean)), SIGNIFICANT * curve.pooled_error
    # At the highest frequency, cos ω is about a third below its mean in the fine band.
    fall = max(curve.average(curve.high_slope).max() / 3 - margin, 0)
    deficit = np.where(curve.mean > step, fall - excess - np.log(curve.selection_bias), 0)
    clearest = max(deficit[0] - SIGNIFICANT * curve.error[0], curve.median(deficit) - margin)
    return curve.median(excess), _score("not Poisson", clearest)


def _fit_dispersion(curve: Curve, step: float) -> tuple[float, Floats]:
    """The r for which μ + μ²/r fits best, and each bin's χ²."""
    grid = np.geomspace(0.01, 1e5, 200)
    variances = step * curve.mean + curve.mean**2 / grid[:, None]
    misfits = _measure_misfit(np.log(curve.power / variances), curve.error)
    best = misfits.sum(axis=1).argmin()
    return float(grid[best]), misfits[best]


def _is_too_skewed(curve: Curve, r: float) -> bool:
    """Whether the detail is clearly more skewed than counts of this dispersion would be.

    An amplifier with an offset can have nearly their variance, but its few photons are more skewed.
    """
    excess = curve.skewness - (1 + 2 * curve.mean / r) / np.sqrt(curve.power)
    return bool(curve.average(excess) > SIGNIFICANT * curve.pooled_error)


def _judge_one_frame(
    curve: Curve, excess: float, r: float, advantage: float, black: bool
) -> tuple[float, float]:
    """How likely it is that the `excess` in single frames is noise, and how far it could be.

    Noise is white along at least one axis, is not due to point sources, and is not clearly less
    skewed than photons, which have at least σ/μ. It is likely if it shows that skewness. A bright
    frame cannot, but there a line's `advantage` in χ² over the dispersion `r` rules out a grain in
    the scene, whose variance would rise as μ².

    A field without contrast proves less. If it is also partly `black`, amplified photons look like
    point sources, and only their full skewness tells them from a crowd of such sources.
    """
    error = curve.pooled_error
    slopes = np.minimum(curve.average(curve.low_slope), curve.average(curve.high_slope) + 2 * error)
    skewness, least = curve.average(curve.skewness), curve.average(curve.power**0.5 / curve.mean)
    contrast, sources = _judge_contrast(curve), curve.source_skewness.mean()
    sparseness = skewness / (1 + max(contrast, not black))
    resembles = min(_score("not sparse", sparseness), _score("no sources", sources))
    resembles *= _judge_spectrum(curve, abs(slopes).min(), excess)
    possible = resembles * _score("skewed", (skewness + 2 * error) / least)
    ratio = skewness / max(least, SIGNIFICANT * error)
    if_flat = max(_score("too strong for grain", 1 / r), _score("line fits better", advantage))
    if_flat *= max(not black, _score("fully skewed", ratio))
    skewed = resembles * _score("skewed", ratio) * max(contrast, if_flat)
    return max(skewed, possible * contrast * _score("line fits far better", advantage)), possible


def _judge_repeats(changes: Curve, excess: float, fits: float) -> float:
    """How likely it is that the `excess` is noise, because the scene repeats and it does not.

    Noise that `fits` a model may then have any slope. Motion gives a slope too, but it changes the
    blocks' sums by more or less than that slope implies, or lacks power at low frequencies.
    """
    slopes = changes.average(changes.low_slope)
    white = _judge_spectrum(changes, abs(slopes).mean(), excess) * _judge_contrast(changes)
    sums = changes.average(changes.sum_power) * predict_fine_power(slopes.clip(0))
    mismatch = abs(math.log(sums + TINY)) - SIGNIFICANT * changes.pooled_error
    filtered = _judge_spectrum(changes, max(mismatch, -slopes.min(), 0), excess)
    return max(white, fits * filtered * _judge_contrast(changes, noise_factor=2))


def _judge_spectrum(curve: Curve, departure: float, excess: float) -> float:
    """The score of a `departure` from the spectrum of noise: texture would give a larger one."""
    share = max(-math.expm1(-excess), TINY)
    return _score("noise spectrum", math.hypot(departure, 2 * curve.pooled_error) / share)


def _judge_contrast(curve: Curve, noise_factor: float = 1.0) -> float:
    """The score of the bins' differences in brightness, against this multiple of their noise."""
    spread = np.cov(curve.mean, aweights=curve.error**-2, bias=True)
    noise = curve.average(curve.power * curve.sum_power) / 8**2  # in the mean of a block
    return _score("contrast", spread / (noise_factor * noise + TINY))


def frames_disagree(runs: Sequence[Pixels]) -> bool:
    """Whether a frame's own line fits it better, by over 20%, than the line through all frames."""
    frames = [run.part(np.s_[i : i + 1]) for run in runs for i in range(len(run.counts))]
    curves = [curve for frame in frames if (curve := measure_curve([frame], False))]
    shared = curves and fit_line(*np.concatenate([curve[:3] for curve in curves], axis=1))[0]

    def clearly_differs(curve: Curve) -> bool:
        lines: Any = shared, fit_line(*curve[:3])[0]
        misfits = abs(np.log([curve.power / line.variance(curve.mean) for line in lines]))
        return bool(curve.average(misfits[0] - misfits[1]) > 0.2 + SIGNIFICANT * curve.pooled_error)

    return any(map(clearly_differs, curves))


def _find_step(values: NDArray[Any]) -> float:
    """The factor by which counts could have been scaled to give these values; 0 if there is none.

    Either all the gaps between levels are multiples of it or, if the scaled counts were rounded,
    the gaps between common levels are the two whole numbers nearest to it.
    """
    sample = values[:: values.size // 2**13 | 1]  # an odd stride does not follow one column
    levels, number = np.unique(sample.astype(float), return_counts=True)
    whole = np.sum(number[levels % 1 == 0]) >= 0.9 * sample.size  # the rest were interpolated
    if levels.size < 2 or np.count_nonzero(sample) < 20 or not is_noisy(values):
        return float(whole)
    gaps = np.diff(levels)
    multiples = np.rint(gaps / gaps.min())
    exact = 2 * levels.size <= sample.size and np.allclose(gaps / gaps.min(), multiples, 0.01)
    common = gaps[np.minimum(number[1:], number[:-1]) >= 8]  # no level between is missing by chance
    common = common[common <= common.min(initial=math.inf) + 1]
    if whole and np.sum(common - 1) > 2 and not (exact and gaps.min() > 1):
        return float(common.mean())
    return float(gaps.sum() / multiples.sum()) if exact else float(whole)


def fit_line(
    mean: Floats, variance: Floats, error: Floats, correlation: float = 1.0
) -> tuple[Noise, Floats]:
    """The line through the `variance`, and each bin's χ². It starts from zero if that fits too.

    A gain is fitted for each offset of a grid. The χ² includes the Occam factor of that grid, so
    that it can be compared with the χ² of a model that has one parameter.
    """
    span = np.ptp(mean) + math.sqrt(variance[mean.argmin()])
    count = int(np.clip(4 / error.min(), 150, 1000))  # finer for more precise variances
    offsets = np.append(mean.min() - span * np.geomspace(30, 1e-3, count), 0)
    offsets = offsets[offsets < mean.min()]
    logs = np.log(variance / (mean - offsets[:, None]))
    misfits = np.zeros(logs.shape)
    for _ in range(3):  # reweighted least squares
        log_gains = np.average(logs, 1, np.exp(-misfits / 4) / (error**2 + _MODEL_ERROR**2))
        misfits = _measure_misfit(logs - log_gains[:, None], error)
    best = np.argmin(misfits.sum(axis=1) - 2 * (offsets == 0))
    gain, offset = math.exp(log_gains[best]), offsets[best]
    noise = Noise(gain, max(offset, 0), math.sqrt(gain * max(0, -offset)), correlation)
    occam = -2 * np.log(np.mean(np.exp((misfits[best].sum() - misfits.sum(axis=1)) / 2)))
    return noise, misfits[best] + occam / mean.size


def _measure_misfit(logs: Floats, error: Floats) -> Floats:
    """χ² with Cauchy's tails, since texture or hot pixels can spoil a whole bin."""
    return np.asarray(4 * np.log1p(logs**2 / (4 * (error**2 + _MODEL_ERROR**2))))


def _score(test: str, value: float) -> float:
    """How far from 0 to 1 the `value` has come through the range of this `test`."""
    fails, passes = _RANGES[test]
    return float(min(max((value - fails) / (passes - fails), 0.0), 1.0))
