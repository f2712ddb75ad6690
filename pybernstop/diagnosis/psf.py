"""Whether the data allow a PSF.

Through a PSF that is too wide, or that has a false floor, only an image with negative light or with
moats around its stars gives the sharp edges and dark gaps of the signal. A PSF that is too narrow
fits any signal, so that fault cannot be seen; it only leaves the result less sharp.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.sharpening import Signal, denoised, importance_under_blur, sky_around_stars
from pybernstop.model.arrays import dot
from pybernstop.model.convolution import Convolution
from pybernstop.model.likelihoods import TINY
from pybernstop.model.observation import Model
from pybernstop.model.psf import narrowed, without_floor

_STEP = 0.85  # from one width to the next
_MOST_STEPS = 8
# A right PSF also fits a little worse than a narrower one. In χ², it may do so by
#     1 + a·noise + (b + c·detail/contrast)·detail,
# where noise is the signal's variance, contrast its spread about its mean, and detail what a second
# blur removes. The last term is for stars, on which EM is slowest.
_OF_NOISE, _OF_DETAIL, _OF_STARS = 0.025, 0.0012, 0.021  # a, b, c
# Sharpening changes a field of points by over so many times its detail. The prior draws faint
# points too sharp, so there moats are no evidence.
_POINTS = 18
_MOAT = 0.7  # of the sky: in a crowded field, the true gaps between stars can be this deep


class _Fit(NamedTuple):
    """The χ² of the best image through a PSF, against the denoised signal and the counts."""

    of_signal: float
    of_counts: float
    allowance: float
    points: bool

    def lead(self, other: _Fit) -> float:
        """Both must agree, since the prior smooths away the faint rings around a star."""
        return min(other.of_signal - self.of_signal, other.of_counts - self.of_counts)


def check_psf(model: Model, workers: int) -> tuple[Floats, str]:
    """The PSF that the data of this `model` allow, and what was changed in its own."""
    assert isinstance(model.operator, Convolution)
    if not model.likelihood.counts.any():
        return model.operator.psf, ""
    mean, variance = denoised(model.likelihood, workers)
    signal = Signal(model.likelihood, mean)
    return allowed_psf(model.operator, signal, variance, importance_under_blur(model))


def allowed_psf(
    operator: Convolution, signal: Signal, variance: Floats, importance: Floats
) -> tuple[Floats, str]:
    """The PSF to use for a `signal` with this `variance`, and what was changed in it."""
    rates, data = signal.rates, signal.data
    measured = (data.counts - data.baseline) / np.maximum(signal.unit * data.sensitivity, TINY)
    # Those of a χ², except that a part far darker than the typical 1 must not decide alone.
    weights = (importance > 0) * signal.exposure / (rates + 0.05)

    def chi2(difference: Floats) -> float:
        return dot(weights, difference**2)

    noise = dot(weights, variance) / signal.unit**2
    contrast = chi2(rates - dot(weights, rates) / (weights.sum() or 1.0)) or 1.0

    def fit(psf: Floats, points: bool | None = None) -> _Fit:
        blur = Convolution(psf, operator.shape, operator.boundary, workers=operator.workers)
        em, detail = signal.em(blur), chi2(blur.forward(rates) - rates)
        image = em.advance(40, rates, 1e-3 * em.sensitivity)
        points = chi2(image - rates) > _POINTS * detail if points is None else points
        lower = 0.0 if points else _MOAT * sky_around_stars(image, rates, psf)
        blurred = blur.forward(em.advance(30, rates, 3e-4 * em.sensitivity, lower))
        allowance = 1 + _OF_NOISE * noise + (_OF_DETAIL + _OF_STARS * detail / contrast) * detail
        return _Fit(chi2(blurred - rates), chi2(blurred - measured), allowance, points)

    psf, changes = operator.psf, []
    current, (bare, noisy) = fit(psf), without_floor(psf)
    if bare is not None:
        # A scene of low contrast cannot refute a floor. A noisy one is a bead's background, and
        # would exaggerate all contrast; one that was computed may be a real haze.
        other = fit(bare, current.points)
        if noisy or other.lead(current) > other.allowance:
            psf, current = bare, other
            changes.append("stripped of its floor")
    steps = 0
    while current.of_signal > current.allowance and steps < _MOST_STEPS:
        narrower = fit(narrowed(psf, _STEP ** (steps + 1)), current.points)
        if narrower.lead(current) <= current.allowance:
            break
        current, steps = narrower, steps + 1
    if steps:
        # The first width that passes may still be too wide, which does more harm than too narrow.
        factor = _STEP ** (steps + 1)
        psf = narrowed(psf, factor)
        changes.append(f"narrowed to {factor:.0%} of its width")
    return psf, " and ".join(changes)
