"""The noise model of one channel: counts, overdispersed counts, or a detector's straight line.

A line is fitted to the variance that `spectra` measures at each brightness. But whole numbers may
also be counts of a rough scene, and to call that texture noise erases it. So the line is then used
only as far as the excess looks like noise. That is a number from 0 to 1, the product of several
tests, which each rise gradually through their range in `_RANGES`.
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
    CLEAR,
    Curve,
    estimate_variance,
    measure_curve,
    model_spectrum,
)
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.model.likelihoods import TINY

_INEXACT = 0.05  # the relative error of any law of variance
# Each range runs from no evidence to full evidence, so that no small change flips the result.
_RANGES = {
    "excess": (0.1, 0.3),  # the logarithm of the variance over Poisson's, or of the inverse
    "white": (0.3, 0.2),  # the departure from the spectrum of noise, relative to the excess
    "fits": (4, 2.5),  # χ² for each bin
    "graded": (1.4, 2),  # the variance of the bins' means, over that which noise gives them
    "skewed": (0.5, 0.8),  # the skewness, over the least that photons have
    "pulsed": (0.9, 0.98),  # the same in a black field, where it is large and so is precise
    "dense": (1.7, 1.3),  # the skewness: point sources have more
    "stars": (0.7, 0.55),  # the skewness that is due to point sources
    "lead": (0, CLEAR),  # in χ², of a line over a dispersion
    "strong": (0.05, 0.08),  # 1/r: grass that was sampled without a filter reaches the first
}


def identify_noise(runs: Sequence[Pixels], dispersion: float | None, image: bool) -> Diagnosis:
    """The noise of these `runs` of successive frames. A `dispersion` that is given is kept.

    Unless they form an `image`, neighbouring counts need not agree, and so show no noise.
    """
    values = np.concatenate([run.counts[run.exposure > 0] for run in runs])
    lowest = float(values.min(initial=0))
    step = 0.0 if lowest else _find_step(values)
    found = Diagnosis(Noise(step or 1.0, lowest), dispersion or math.inf)
    if not (is_noisy(values) and (image or not step) and (own := measure_curve(runs, False))):
        return replace(found, reason="The data are too few or too smooth to show their noise.")
    curve = measure_curve(runs, True) or own
    variance, correlation = estimate_variance(curve)
    mean, error, found = curve.mean, curve.error, replace(found, mean=curve.mean, variance=variance)
    as_counts = replace(found, reason="The variance is that of counts, and of the scene's texture.")
    if (
        step >= 1
        and _measure_excess(curve, step) < _RANGES["excess"][0]
        and not _judge_deficit(curve, step)
    ):
        return as_counts
    # A variance that is too low leaves noise in the image, which costs far more than the reverse.
    variance = variance * (1 + 2 * curve.chance)
    line, misfit = fit_line(mean, variance, error, correlation)
    # Counts that were shifted by tenths of a pixel have a step too, but their changes correlate.
    if not step or (step < 1 and curve is not own and correlation > 1.5):
        return replace(found, noise=line, reason="The values are not whole counts times a factor.")

    r, misfit_of_r = _fit_dispersion(curve, step)
    belief, possible = _judge_deficit(curve, step), False
    lead = misfit_of_r.sum() - misfit.sum()  # of the line over the dispersion
    dispersed = belief == 0 and _prefers_dispersion(r, lead, step)
    if belief < 1 and dispersion in (None, math.inf):
        fits = _ramp("fits", min(curve.average(misfit), curve.average(misfit_of_r)))
        excess = _measure_excess(curve, step)
        distinct = max(_ramp("strong", 1 / r), _ramp("lead", lead))
        lit = bool(dispersed or np.mean(values == 0) < 0.1)
        alone = fits * _judge_one_frame(own, excess, distinct, lit)
        repeated = 0 if curve is own else _judge_repeats(own, curve, excess, fits)
        belief = max(belief, _ramp("excess", excess - 2 * curve.chance) * max(alone, repeated))
        belief = belief**2 * (3 - 2 * belief)  # a trace of evidence, or of doubt, has no effect
        harmful = (1 - belief) * excess > _RANGES["excess"][1]
        possible = harmful and (belief > 0 or fits * _judge_possible(own, excess) > 0.5)

    if possible:
        found = replace(found, alternative={"dispersion": r} if dispersed else {"noise": line})
    if not belief:
        return replace(as_counts, alternative=found.alternative)
    if dispersed:
        return replace(found, dispersion=r / belief, reason="The variance follows μ + μ²/r.")
    between = variance**belief * (step * mean) ** (1 - belief)
    noise = fit_line(mean, between, error, correlation**belief)[0]
    return replace(found, noise=noise, reason="The variance follows a line that counts cannot.")


def _measure_excess(curve: Curve, step: float) -> float:
    """The logarithm of the power over that of Poisson counts times `step`."""
    return curve.median(np.log(curve.power / (step * curve.mean)))


def _fit_dispersion(curve: Curve, step: float) -> tuple[float, Floats]:
    """The r for which μ + μ²/r fits best, and each bin's χ²."""
    grid = np.geomspace(0.01, 1e5, 200)
    variances = step * curve.mean + curve.mean**2 / grid[:, None]
    scores = _score_misfit(np.log(curve.power / variances), curve.error)
    best = scores.sum(axis=1).argmin()
    return float(grid[best]), scores[best]


def _prefers_dispersion(r: float, disadvantage: float, step: float) -> bool:
    """Whether a dispersion is the likelier law, though its χ² exceeds the line's by so much.

    A tie goes to a strong dispersion, but not to a weak one, nor to one of scaled values.
    """
    return disadvantage < CLEAR * (_ramp("strong", 1 / r) - 0.5 - 2 * (step != 1))


def _judge_deficit(curve: Curve, step: float) -> float:
    """How sure it is that the values vary less than counts could, whatever the scene.

    An offset shows in the darkest bin, and a filter at the highest frequencies. Bins of under one
    count are no evidence, because their smoothest blocks do have less.
    """
    fall = max(curve.average(curve.fall).max() / 3 - CLEAR * curve.chance, 0)
    shortfall = fall - np.log(curve.power * curve.tails / (step * curve.mean))
    shortfall = np.where(curve.mean > step, shortfall, 0)
    darkest = shortfall[0] - CLEAR * curve.error[0]
    return _ramp("excess", max(darkest, curve.median(shortfall) - CLEAR * curve.chance))


def _judge_one_frame(own: Curve, excess: float, distinct: float, mostly_lit: bool) -> float:
    """How sure it is that the `excess` is noise: white, and skewed as photons are.

    A flat field proves less. There the excess must be `distinct` from a grain, by its strength or
    by following a line. If the field is mostly black, amplified photons look like point sources,
    and only the full skewness of photons tells them from a crowd with at most one to a pixel.
    """
    graded = _judge_contrast(own)
    skewness = own.average(own.skewness) / (1 + max(graded, mostly_lit))
    starless = min(_ramp("dense", skewness), _ramp("stars", own.stars.mean()))
    white = _judge_departure(own, _measure_colour(own), excess)
    distinct *= max(mostly_lit, _judge_skewness(own, "pulsed"))
    return white * _judge_skewness(own) * starless * max(graded, distinct)


def _judge_repeats(own: Curve, changes: Curve, excess: float, fits: float) -> float:
    """How sure it is that the `excess` is noise, because the scene repeats and it does not.

    Noise may then have any colour. Motion has a colour too, but it changes the blocks' sums by more
    or less than that colour implies, or has too little power at low frequencies.
    """
    colour = changes.average(changes.colour)
    white = _judge_departure(changes, abs(colour).mean(), excess)
    mismatch = abs(math.log(changes.average(changes.sums) / _predict_sums(changes) + TINY))
    departure = max(mismatch - CLEAR * changes.chance, -colour.min(), 0)
    coloured = fits * _judge_departure(changes, departure, excess) * _judge_skewness(own)
    return max(white * _judge_contrast(changes), coloured * _judge_contrast(changes, 2))


def _judge_possible(own: Curve, excess: float) -> float:
    """How far the `excess` could be noise: nearly white and not clearly symmetric, or filtered."""
    skewness = own.average(own.skewness)
    white = _judge_departure(own, _measure_colour(own) / 1.5, excess)
    white *= _ramp("skewed", (skewness + 2 * own.chance) / own.average(own.power**0.5 / own.mean))
    white *= min(_ramp("dense", skewness / 2), _ramp("stars", own.stars.mean()))
    filtered = own.average(own.fall).min() > own.average(own.colour).max() + 0.5
    filtered *= _judge_skewness(own) * _ramp("dense", 2 * skewness)
    return float(max(white, filtered * _judge_contrast(own, _predict_sums(own))))


def _judge_departure(curve: Curve, departure: float, excess: float) -> float:
    """How surely a `departure` from the spectrum of noise is too small for this much texture."""
    return _ramp("white", math.hypot(departure, 2 * curve.chance) / max(-math.expm1(-excess), TINY))


def _judge_skewness(own: Curve, evidence: str = "skewed") -> float:
    """How sure it is that the detail is as skewed as photons, which have at least σ/μ."""
    least = max(own.average(own.power**0.5 / own.mean), CLEAR * own.chance)
    return _ramp(evidence, own.average(own.skewness) / least)


def _judge_contrast(curve: Curve, caution: float = 1.0) -> float:
    """How sure it is that the bins differ in brightness by more than their noise makes them."""
    spread = 8**2 * np.cov(curve.mean, aweights=curve.error**-2, bias=True)
    return _ramp("graded", spread / (caution * curve.average(curve.power * curve.sums) + TINY))


def _measure_colour(own: Curve) -> float:
    """|a| along the whiter axis. The choice of blocks lowers a, so a negative one counts half."""
    slopes = np.minimum(own.average(own.colour), own.average(own.fall) + 2 * own.chance)
    return float(np.maximum(slopes, -slopes / 2).min())


def _predict_sums(curve: Curve) -> float:
    """The power of the blocks' sums, over the finest, that the curve's colour implies."""
    return float(1 / model_spectrum(curve.average(curve.colour).clip(0))[:, 3:].mean(axis=1).prod())


def disagree(runs: Sequence[Pixels]) -> bool:
    """Whether a frame's own line fits it clearly better than the line through all the frames."""
    frames = [run.part(np.s_[i : i + 1]) for run in runs for i in range(len(run.counts))]
    curves = [curve for frame in frames if (curve := measure_curve([frame], False))]
    shared = curves and fit_line(*np.concatenate([curve[:3] for curve in curves], axis=1))[0]

    def miss(curve: Curve, line: Any) -> float:
        return float(curve.average(abs(np.log(curve.power / line.variance(curve.mean)))))

    return any(
        miss(c, shared) - miss(c, fit_line(*c[:3])[0]) > 0.2 + CLEAR * c.chance for c in curves
    )


def _find_step(values: NDArray[Any]) -> float:
    """The step between values that could be scaled counts, even rounded ones; otherwise 0."""
    sample = values[:: values.size // 2**13 | 1]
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

    The χ² includes Occam's price of the offset, so that it compares with a law of one parameter.
    """
    span = np.ptp(mean) + math.sqrt(variance[mean.argmin()])
    count = int(np.clip(4 / error.min(), 150, 1000))  # finer for more precise variances
    offsets = np.append(mean.min() - span * np.geomspace(30, 1e-3, count), 0)
    offsets = offsets[offsets < mean.min()]
    logs = np.log(variance / (mean - offsets[:, None]))
    scores = np.zeros(logs.shape)
    for _ in range(3):
        gains = np.average(logs, 1, np.exp(-scores / 4) / (error**2 + _INEXACT**2))
        scores = _score_misfit(logs - gains[:, None], error)
    best = np.argmin(scores.sum(axis=1) - 2 * (offsets == 0))
    gain, offset = math.exp(gains[best]), offsets[best]
    noise = Noise(gain, max(offset, 0), math.sqrt(gain * max(0, -offset)), correlation)
    price = -2 * np.log(np.mean(np.exp((scores[best].sum() - scores.sum(axis=1)) / 2)))
    return noise, scores[best] + price / mean.size


def _score_misfit(logs: Floats, error: Floats) -> Floats:
    """χ² with Cauchy's tails, since texture or hot pixels can spoil a whole bin."""
    return np.asarray(4 * np.log1p(logs**2 / (4 * (error**2 + _INEXACT**2))))


def _ramp(evidence: str, value: float) -> float:
    """How far from 0 to 1 the `value` has come through the range of this kind of `evidence`."""
    none, full = _RANGES[evidence]
    return float(min(max((value - none) / (full - none), 0.0), 1.0))
