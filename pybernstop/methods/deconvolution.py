"""What ``"auto"`` does with a PSF: check the model against the data, and then deconvolve."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop.denoiser.posterior import Posterior
from pybernstop.methods.blend import Blend
from pybernstop.methods.learned import Learned
from pybernstop.methods.method import Fit, Settings
from pybernstop.methods.psf_check import allowed_psf
from pybernstop.methods.reweighted import ReweightedTV, reweighted
from pybernstop.methods.selection.folds import Fold, make_folds
from pybernstop.methods.sharpening import LOPSIDED, Signal, denoised, sharpened
from pybernstop.methods.smooth import Smooth
from pybernstop.model.arrays import dot
from pybernstop.model.convolution import Convolution
from pybernstop.model.impossible import impossible_pixels
from pybernstop.model.likelihood import Likelihood
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.model.psf import box_around
from pybernstop.model.smoothing import box_mean, mean_where_seen
from pybernstop.solvers.iteration import ROUGH, Control, Solution
from pybernstop.solvers.solve import solve

_TRIAL = Control(3e-3, 48, 1)  # enough of a TV solve to judge it by
_HARD = 0.07  # sharpening changes a scene of hard edges by over this share of its power
# Held-out counts give this share even to a rival that brings nothing but different errors.
_UNEARNED = 0.3
_LEAST_SHARE = 0.15  # a smaller one is not worth its time
_FEW = 1000  # with fewer pixels or counts to judge by, a rival would win by chance
_DIM = 0.05  # of the typical signal: below this, TV misjudges the noise
_BLANK = 7  # pixels across an empty area that is a border, and no line of dead pixels
_LINES = Blend([ReweightedTV(), Smooth()])  # on a line these beat the prior, and are faster
# A small signal is chosen on and fitted as one likelihood, which need be denoised only once.
_DENOISED: WeakKeyDictionary[Likelihood, Posterior] = WeakKeyDictionary()


class Deconvolution:
    """The learned prior's image, with TV's or a smooth one as far as held-out counts ask for it."""

    def choose(
        self, model: Model, settings: Settings, rng: np.random.Generator, workers: int
    ) -> Settings:
        from scipy.ndimage import maximum_filter

        settings, operator = replace(settings, shares={Learned.name: 1.0}), model.operator
        assert isinstance(operator, Convolution)
        data, found, bad = _screened(model.likelihood, operator.psf, workers)
        if not data.counts.any():
            return settings
        spoilt = bad if model.saturated is None else bad | (model.saturated > 0)
        # Light from outside spoils the edges too, but two thirds of each side are always kept.
        sides = np.minimum(box_around(operator.psf, 2), np.array(bad.shape) // 6 * 2 + 1)
        clear = ~maximum_filter(spoilt, sides, mode="constant", cval=True)
        signal, importance = Signal(data, found.mean), clear * model.importance
        psf, change = allowed_psf(operator, signal, found.variance, importance)
        if change:
            warnings.warn(f"the psf was {change}, to agree with the data", stacklevel=2)
        if change or model.saturated is not None:  # TV sharpens on the strength of an exact model
            return replace(settings, psf=psf, psf_change=change)

        screened = replace(model, likelihood=data)
        if len(operator.shape) == 1:
            return _LINES.choose(screened, settings, rng, workers)
        folds = make_folds(replace(screened, importance=importance), rng, most=1)
        if not folds or min(np.count_nonzero(importance * data.exposure), data.counts.sum()) < _FEW:
            return settings
        # TV's weight, in standard deviations of the noise. It grows beyond some 500 counts a pixel,
        # where steps would otherwise fit any slope.
        weight = 1.4 * (1 + float(np.mean(signal.exposure * signal.rates)) / 500) ** 0.25
        return _with_rivals(settings, folds[0], weight, workers)

    def fit(self, model: Model, settings: Settings, control: Control) -> Fit:
        from scipy.ndimage import grey_opening

        operator, shares, workers = model.operator, settings.shares, control.workers
        assert operator.psf is not None
        data, found, bad = _screened(model.likelihood, operator.psf, workers)
        if bad.any():
            message = "pixels that the psf could not have made were left out: see result.ignored"
            warnings.warn(message, stacklevel=2)
        if not data.counts.any():
            return Fit(np.zeros(operator.shape), ignored=bad)
        screened = replace(model, likelihood=data)
        if len(operator.shape) == 1 and Learned.name not in shares:
            return _LINES.fit(screened, settings, control)._replace(ignored=bad)
        if model.saturated is not None:
            data = _unclipped(data, operator, found.mean, model.saturated)
            found = denoised(data, workers)
        learned = sharpened(Signal(data, found.mean), operator, workers)
        image, level = learned.copy(), Solution(learned)
        if share := shares.get(Smooth.name):
            image += share * (Smooth().fit(screened, settings, control).image - learned)
        if share := shares.get(ReweightedTV.name):
            weight = settings.weights[ReweightedTV.name]
            if share > 0.5:  # then it places its own edges better than the prior does
                level = _levelled(data, operator, weight, learned, ROUGH.with_workers(workers))
            level = _levelled(data, operator, weight, level.image, control)
            lit = box_mean(found.mean, 7) > _DIM * data.typical
            image += share * lit * (level.image - learned)
        if model.saturated is not None:
            image = _topped(image, model.saturated > 0, operator.psf)
        if bad.any():  # a dead column is filled, but a blank border stays blank
            image[bad & grey_opening(model.likelihood.counts == 0, (_BLANK,) * image.ndim)] = 0
        return Fit(image, level.iterations, level.residual, ignored=bad)

    def calibrated(self, operator: Operator) -> bool:
        return False


def _screened(
    data: Likelihood, psf: Floats, workers: int
) -> tuple[Likelihood, Posterior, Booleans]:
    """The data less their impossible pixels, their denoised signal, and those pixels."""
    bad = np.zeros(data.counts.shape, bool)
    found = _DENOISED[data] = _DENOISED.get(data) or denoised(data, workers)
    for _ in range(3):  # a glaring pixel can hide a lesser one
        if not (more := impossible_pixels(data, *found, psf)).any():
            break
        data, bad = data.only(~more), bad | more
        found = denoised(data, workers)
    return data, found, bad


def _unclipped(data: Likelihood, operator: Operator, mean: Floats, least: Floats) -> Likelihood:
    """The data, with the counts that the flanks of each saturated spot imply for its top."""
    clipped, signal = least > 0, Signal(data, np.maximum(mean, least))
    image = signal.em(operator).advance(150, signal.rates, 0)
    top = np.maximum(signal.unit * operator.forward(image), least)
    exposure = np.where(clipped, mean_where_seen(data.exposure, 9), data.exposure)
    data = replace(data, exposure=exposure)
    return replace(data, counts=np.where(clipped, data.mean(top), data.counts))


def _topped(image: Floats, clipped: Booleans, psf: Floats) -> Floats:
    """Only its rim is known, so a saturated spot is given no pit, and a broad area one level."""
    from scipy.ndimage import grey_closing

    side = max(box_around(psf, 6))
    cover, light = box_mean(1.0 * clipped, side), box_mean(clipped * image, side)
    top = grey_closing(image, box_around(psf, 1.5))
    np.divide(light, cover, out=top, where=cover > 0.25)
    return np.where(clipped, top, image)


def _levelled(
    data: Likelihood, operator: Operator, weight: float, image: Floats, control: Control
) -> Solution:
    """TV on the counts themselves, which spares the edges of `image`."""
    return solve(reweighted(data, operator, weight, image), control, Solution(image))


def _with_rivals(settings: Settings, fold: Fold, weight: float, workers: int) -> Settings:
    """Add shares for a smooth image and for TV at this `weight`, as the held-out counts ask.

    Their faults hide below the PSF, where no counts can judge them. So a field of points gets no
    smooth share, and TV must win by a standard error, except in an image of hard edges, where it
    has the benefit of the doubt.
    """
    data, operator = fold.training, fold.operator
    mean = denoised(data, workers).mean
    image = sharpened(Signal(data, mean), operator, workers, refine=False)
    change = image - mean
    changed, power = dot(change, change), dot(mean, mean)
    points = changed > power  # only point sources hide more than they show
    edges = not points and change.max() < -LOPSIDED * change.min()
    hard = image.ndim == 2 and edges and changed > _HARD * power
    levelled = _levelled(data, operator, weight, image, _TRIAL.with_workers(workers)).image

    weights, smooth = {ReweightedTV.name: weight}, 0.0
    if not points:
        weights[Smooth.name], (blobs,) = Smooth().tune([fold], workers)
        best, _ = _best_share(fold, image, blobs)
        # The prior knows only planes, so in a volume even a small share of blobs is earned.
        smooth = _usable(best) if image.ndim == 3 else _earned(best)
        image = image + smooth * (blobs - image)
    best, error = _best_share(fold, image, levelled)
    level = _earned(best if hard else best - error)
    if hard and best + 2 * error > _UNEARNED:
        level = max(level, _UNEARNED)

    shares = {
        Learned.name: (1 - level) * (1 - smooth),
        Smooth.name: (1 - level) * smooth,
        ReweightedTV.name: level,
    }
    shares = {name: share for name, share in shares.items() if share}
    return replace(settings, shares=shares, weights=weights)


def _best_share(fold: Fold, image: Floats, rival: Floats) -> tuple[float, float]:
    """The s that minimises |r + s·d|², and its standard error: r + d is the rival's residual.

    A standard normal prior keeps s near 0 where the held-out counts are too few to tell.
    """
    residual = fold.residual(image)
    change = fold.residual(rival) - residual
    curvature = dot(change, change) or 1.0
    error = math.sqrt(dot(change**2, residual**2)) / curvature
    return -dot(change, residual) / curvature / (1 + error**2), error


def _earned(best: float) -> float:
    """A rival's share of the image. The blur evens the rivals out, so a lead counts twice."""
    return _usable(2 * (best - _UNEARNED))


def _usable(share: float) -> float:
    return min(share, 1.0) if share > _LEAST_SHARE else 0.0
