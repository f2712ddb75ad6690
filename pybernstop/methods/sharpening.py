"""Deconvolution with the learned prior.

The counts are denoised once. EM then deconvolves that signal in three rounds, each drawn towards
what the prior makes of the round before. This is plug-and-play, as in Venkatakrishnan, Bouman and
Wohlberg (2013), doi:10.1109/GlobalSIP.2013.6737048. The constants lie on a flat optimum: on
average, changing one by half costs under 0.1 dB.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.denoiser.posterior import Posterior, plane_by_plane, posterior
from pybernstop.inputs.axes import frame_axis
from pybernstop.methods.volumes import denoise_stack
from pybernstop.model.likelihoods import Likelihood, NegativeBinomial
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.model.psf import box_around
from pybernstop.model.smoothing import box_mean, mean_where_seen
from pybernstop.solvers.em import EM

# Each round's pull towards the prior's image, against 1 for the signal, and its steps of EM.
# Detail gains at most 1/(2√pull), so a wrong model cannot make a round run away.
_SHARPEN, _SMOOTH, _REFINE = (0.003, 50), (0.2, 40), (0.8, 15)
_DOSE = 0.05  # the prior is told of this share of the exposure, so that it smooths ringing away
_CONTRAST = 0.3  # sharpening that changes the signal by this share of itself halves the pull
LOPSIDED = 4  # sharpening's rise over its dip: about 7 at a star, 2.5 at a line and 1 at an edge
_MANY = 1000  # from so many counts a pixel, finer detail is known than the usual steps reach


def denoised(data: Likelihood, workers: int) -> Posterior:
    """The signal's posterior. A volume's planes are pooled, which leaves only a rough variance."""
    if data.counts.ndim < 3:
        return posterior(data, workers)
    mean = denoise_stack(data, workers).image
    return Posterior(mean, data.unit_variance(mean) / (2 * mean_where_seen(data.sensitivity, 3)))


def deconvolve(data: Likelihood, operator: Operator, workers: int) -> Floats:
    """The image of the method "learned" under a PSF."""
    if not data.counts.any():
        return np.zeros(operator.shape)
    return sharpened(Signal(data, denoised(data, workers).mean), operator, workers)


def importance_under_blur(model: Model) -> Floats:
    """Each pixel's importance, but 0 near the edges and near pixels that were left out."""
    from scipy.ndimage import maximum_filter

    assert model.operator.psf is not None
    spoilt = model.likelihood.sensitivity == 0
    # Light from outside spoils the edges too, but two thirds of each side are always kept.
    sides = np.minimum(box_around(model.operator.psf, 2), np.array(spoilt.shape) // 6 * 2 + 1)
    return np.asarray(~maximum_filter(spoilt, sides, mode="constant", cval=True) * model.importance)


class Signal:
    """A denoised signal, as `rates` in a `unit` that suits single precision.

    Poisson counts without a background would tell as much as the `data` at this `exposure`.
    """

    def __init__(self, data: Likelihood, mean: Floats):
        self.data = data
        self.unit = unit = data.typical
        self.rates: Floats = (mean / unit).astype(np.float32)
        self.level: Floats = np.maximum(box_mean(self.rates, 9), 1e-9)
        excess = np.maximum(data.unit_variance(unit * self.level) / (unit * self.level), 0.05)
        self.exposure: Floats = (unit * data.sensitivity / excess).astype(np.float32)
        self.upper = data.upper / unit

    def em(self, operator: Operator) -> EM:
        return EM(operator, self.rates, self.exposure, self.rates, upper=self.upper)


def sharpened(signal: Signal, operator: Operator, workers: int, *, refine: bool = True) -> Floats:
    """The image whose blur is the `signal`. To `refine` it gains 0.3 dB, for half as long again."""
    em, rates, unit, psf = signal.em(operator), signal.rates, signal.unit, operator.psf
    assert psf is not None
    # The more counts a pixel has, the less of its denoised value is noise.
    counts = signal.level * em.sensitivity
    strength = em.sensitivity * (0.2 + counts / 20) ** -0.2 / np.sqrt(1 + counts / _MANY)
    longer = min((1 + float(counts.mean()) / _MANY) ** 0.25, 4)
    strength *= 3 if rates.ndim == 3 else 1  # the prior knows only planes, and leaves more noise
    power = np.maximum(box_mean(rates**2, 5), 1e-18) * _CONTRAST**2

    def advance(centre: Floats, pull: float, steps: int) -> Floats:
        # Stars and hard edges need far more sharpening than tissue can bear.
        contrast = box_mean((em.image - rates) ** 2, 5) / power
        lower = sky_around_stars(em.image, rates, psf)
        return em.advance(round(longer * steps), centre, pull * strength / (1 + contrast), lower)

    image, dose = advance(rates, *_SHARPEN), _DOSE * strength
    image = advance(_smoothed(NegativeBinomial(dose * image, dose), 1, workers), *_SMOOTH)
    if refine:
        data = _unblurred(signal.data, unit * image, unit * operator.forward(image))
        image = advance(_smoothed(data, 2, workers) / unit, *_REFINE)
    return unit * np.minimum(image, signal.upper, dtype=float)


def sky_around_stars(image: Floats, rates: Floats, psf: Floats) -> float | Floats:
    """A lower bound that keeps EM from digging moats: near a star, the least of the `rates` there.

    Sharpening raises a star far more than it lowers its surroundings. It deepens the troughs of a
    texture as much as it raises the crests, and those must stay free.
    """
    from scipy.ndimage import maximum_filter, minimum_filter

    change, reach = image - rates, box_around(psf, 4)
    stars = box_mean(change**2 - (_CONTRAST * rates) ** 2, 5) > 0
    if not stars.any():
        return 0.0
    stars &= maximum_filter(change, reach) > -LOPSIDED * minimum_filter(change, reach)
    return np.asarray(stars * minimum_filter(rates, reach))


def _unblurred(data: Likelihood, image: Floats, signal: Floats) -> Likelihood:
    """Counts of the sharp `image`, with the real noise and all that its `signal` leaves out."""
    sharp, blurred = data.mean(image), np.maximum(data.mean(signal), 0) + 1e-6
    counts = sharp + (data.counts - blurred) * np.sqrt(sharp / blurred)
    return replace(data, counts=np.maximum(counts, 0))


def _smoothed(data: Likelihood, turn: int, workers: int) -> Floats:
    """The prior's mean. Its errors repeat less if it sees the data another way at each `turn`."""
    shape = data.counts.shape
    if len(shape) == 3 and min(shape) >= 8:
        return plane_by_plane(data, (frame_axis(shape) + turn) % 3, workers).mean
    flip = (slice(None, None, -1 if turn == 2 else 1),) * len(shape)
    return posterior(data[flip], workers).mean[flip]
