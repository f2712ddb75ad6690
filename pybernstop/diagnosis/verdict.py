"""Whether whole numbers are counts, by the variance at each brightness.

Counts of a fine texture have the variance μ + t·μ², and calling that noise erases detail. So an
excess is noise only if it does not look like texture, if a law fits it, and if that law is a line
or has a t that no texture could. `bench/detectors.py` counts the errors of both kinds.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop.diagnosis.variance import Curve, fit_line, fit_parabola
from pybernstop.inputs.noise import COUNTS, Noise

_HARMLESS = 0.2  # a variance this near Poisson's, as a logarithm, costs the image little
_DETAIL = 0.5  # a tone with more `Curve.texture` than this tells little of the noise
_STARS = 2.5  # a greater skewness is that of point sources; an EMCCD has it only below 0.7 photons
_GRAIN = 0.1  # a lesser skewness, as from over 100 photons, could be that of a photograph's grain
_MOST_GAIN = 500  # of a detector that gives whole numbers: an EMCCD at its highest setting
_INEXACT = 0.04  # no law holds more exactly than this


class Diagnosis(NamedTuple):
    """What the data show. If that is counts, `alternative` holds options that would fit too."""

    noise: Noise = COUNTS
    dispersion: float = math.inf
    alternative: dict[str, Any] | None = None
    psf: Floats | None = None
    psf_change: str = ""


class _Limits(NamedTuple):
    """What tells noise from a scene's own texture."""

    texture: float  # the least `Curve.texture` that a scene has
    t: float  # the most that it has if it is whiter than that
    lead: float  # the χ² by which a line must beat the parabola
    misfit: float  # the most χ² for each tone that a law of noise has


_FLAT = _Limits(0.2, 0.055, 4, 1)  # grass that was sampled without a filter has this t
_GRADED = _Limits(0.3, 0.055, 0, 2)  # a texture seldom keeps to one law from dim parts to bright
_STRAIGHT = _Limits(0.5, 0.055, 10, 2)  # least of all to a line that is clearly no parabola
_REPEATED = _Limits(math.inf, 0, 4, 2.5)  # texture cancels between frames of one scene


class _Excess(NamedTuple):
    """Means over the tones that may hold noise. `log` is that of their variance over Poisson's."""

    log: float
    t: float
    texture: float
    skewness: float
    error: float  # of `log`, and about that of the next two
    graded: bool  # whether the tones differ in brightness, or only by chance


def verdict(curve: Curve, plain: Noise, *, repeated: bool) -> Diagnosis:
    """On values that could be counts in steps of `plain`'s gain, or on a `repeated` frame's."""
    counted = _in_counts(curve, plain)
    if _below_poisson(counted):
        return Diagnosis(fit_line(curve)[0])
    excess = _clear_excess(counted)
    if excess is None:
        return Diagnosis(plain)

    if excess.graded and np.mean(_calm(curve)) >= 0.5:  # a flat sky's law must fit its stars too
        curve = curve.part(_calm(curve))
    curve = curve._replace(error=np.hypot(curve.error, _INEXACT))
    line, straight = fit_line(curve)
    dispersion, curved = fit_parabola(_in_counts(curve, plain))
    # With more read noise there would be negative values, and with an offset no zeros.
    if line.read > line.gain or (curve.least == 0 and line.offset > line.gain / 2):
        straight = math.inf
    graded = _STRAIGHT if curved - straight > _STRAIGHT.lead else _GRADED
    limits = _FLAT if not excess.graded else _REPEATED if repeated else graded
    fits = min(straight, curved) <= limits.misfit * curve.mean.size
    if not (fits and (limits is _REPEATED or _could_be_noise(excess, limits))):
        return Diagnosis(plain)
    # If either law would be taken, the line must earn its offset, which is unsafe in the dark.
    strong = excess.t > limits.t
    sloped = curved - straight > (_FLAT.lead if strong else limits.lead)
    law: dict[str, Any] = {"noise": line} if sloped else {"dispersion": dispersion}
    clear = not _crowded_stars(curve) if sloped else strong
    if limits is _REPEATED or (clear and _shows_photons(excess)):
        return Diagnosis(plain)._replace(**law)
    return Diagnosis(plain, alternative=law)


def _in_counts(curve: Curve, noise: Noise) -> Curve:
    mean = np.maximum(curve.mean - noise.offset, 1e-9) / noise.gain
    return curve._replace(mean=mean, variance=curve.variance / noise.gain**2)


def _calm(curve: Curve) -> Booleans:
    return curve.texture + curve.error < _DETAIL


def _below_poisson(curve: Curve) -> bool:
    """Whether a tone varies less than counts could. Of sparse ones, calm blocks have too little."""
    low = np.log(curve.variance / curve.mean) + 4 * curve.error < -_HARMLESS / 2
    return bool(np.any(low & (curve.mean > 1) & (curve.skewness < _STARS)))


def _clear_excess(curve: Curve) -> _Excess | None:
    """None unless it is harmful, by three standard errors, in a quarter of the signal."""
    mean, variance, precision = curve.mean, curve.variance, curve.error**-2
    logs = np.log(variance / mean)
    weights = precision * ((logs > _HARMLESS) & _calm(curve) & (curve.skewness < _STARS))
    if weights.sum() < precision.sum() / 4:
        return None
    columns = logs, (variance - mean) / mean**2, curve.texture, curve.skewness, variance
    log, t, texture, skewness, usual = np.average(columns, axis=1, weights=weights)
    error = weights.sum() ** -0.5
    if log - 3 * error < 1.5 * _HARMLESS:
        return None
    chance = usual / 64  # the variance of a block's mean
    graded = bool(np.cov(mean, aweights=weights, bias=True) > 3 * chance)
    return _Excess(log, t, texture, skewness, error, graded)


def _could_be_noise(excess: _Excess, limits: _Limits) -> bool:
    """Whether it is too white for texture, and not symmetric: Poisson's skewness is at least √t."""
    share = 1 - math.exp(-excess.log)  # of the variance, that would be texture's
    white = abs(excess.texture) + 2 * excess.error < limits.texture * share
    return white and excess.skewness + 2 * excess.error > math.sqrt(excess.t) / 2


def _crowded_stars(curve: Curve) -> bool:
    """Whether a line would mean under half a photon a pixel: equal stars give the same values."""
    return bool(np.median((curve.mean - curve.least) ** 2 / curve.variance) < 0.5)


def _shows_photons(excess: _Excess) -> bool:
    """Whether it is as skewed as a few photons are, at a gain that a detector could have."""
    return excess.skewness > max(3 * excess.error, _GRAIN) and excess.log < math.log(_MOST_GAIN)
