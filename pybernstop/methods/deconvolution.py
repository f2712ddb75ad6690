"""What ``"auto"`` does with a PSF: mix the learned prior's image with TV's and a smooth one."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop.methods.blend import choose_blend, fit_blend
from pybernstop.methods.estimator import Choice, Fit, fit_at_weight, tune_weight
from pybernstop.methods.reweighted import REWEIGHTED_TV, reweighted
from pybernstop.methods.selection.folds import Fold, make_folds
from pybernstop.methods.sharpening import (
    LOPSIDED,
    Signal,
    denoised,
    importance_under_blur,
    sharpened,
)
from pybernstop.methods.smooth import SMOOTH
from pybernstop.model.arrays import dot
from pybernstop.model.likelihoods import Likelihood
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
_LINES = REWEIGHTED_TV, SMOOTH  # on a line these beat the prior, and are faster
_PRIOR_ALONE = Choice({}, {"learned": 1.0})


def choose_deconvolution(
    model: Model, rng: np.random.Generator, control: Control, *, exact: bool
) -> Choice:
    """How much of TV's image and of a smooth one to mix in. TV needs a PSF that is `exact`."""
    data = model.likelihood
    if not exact or model.saturated is not None or not data.counts.any():
        return _PRIOR_ALONE
    if len(model.operator.shape) == 1:
        return choose_blend(_LINES, model, rng, control)
    signal, importance = (
        Signal(data, denoised(data, control.workers).mean),
        importance_under_blur(model),
    )
    folds = make_folds(replace(model, importance=importance), rng, most=1)
    if not folds or min(np.count_nonzero(importance * data.exposure), data.counts.sum()) < _FEW:
        return _PRIOR_ALONE
    # TV's weight, in standard deviations of the noise. It grows beyond some 500 counts a pixel,
    # where steps would otherwise fit any slope.
    weight = 1.4 * (1 + float(np.mean(signal.exposure * signal.rates)) / 500) ** 0.25
    return _with_rivals(folds[0], weight, control)


def fit_deconvolution(model: Model, choice: Choice, control: Control) -> Fit:
    """The learned prior's image, mixed with the others that were chosen."""
    data, operator, workers = model.likelihood, model.operator, control.workers
    assert operator.psf is not None
    if not data.counts.any():
        return Fit(np.zeros(operator.shape))
    if len(operator.shape) == 1 and "learned" not in choice.mixture:
        return fit_blend(_LINES, model, choice, control)
    mean = denoised(data, workers).mean
    if model.saturated is not None:
        data = _unclipped(data, operator, mean, model.saturated)
        mean = denoised(data, workers).mean
    learned = sharpened(Signal(data, mean), operator, workers)
    image, level = learned.copy(), Solution(learned)
    if share := choice.mixture.get(SMOOTH.name):
        image += share * (
            fit_at_weight(SMOOTH, model, choice.weights[SMOOTH.name], control).image - learned
        )
    if share := choice.mixture.get(REWEIGHTED_TV.name):
        weight = choice.weights[REWEIGHTED_TV.name]
        if share > 0.5:  # then it places its own edges better than the prior does
            level = _levelled(data, operator, weight, learned, ROUGH.with_workers(workers))
        level = _levelled(data, operator, weight, level.image, control)
        lit = box_mean(mean, 7) > _DIM * data.typical
        image += share * lit * (level.image - learned)
    if model.saturated is not None:
        image = _topped(image, model.saturated > 0, operator.psf)
    return Fit(image, level.iterations, level.residual)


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


def _with_rivals(fold: Fold, weight: float, control: Control) -> Choice:
    """Add shares for a smooth image and for TV at this `weight`, as the held-out counts ask.

    Their faults hide below the PSF, where no counts can judge them. So a field of points gets no
    smooth share, and TV must win by a standard error, except in an image of hard edges, where it
    has the benefit of the doubt.
    """
    data, operator, workers = fold.training, fold.operator, control.workers
    mean = denoised(data, workers).mean
    image = sharpened(Signal(data, mean), operator, workers, refine=False)
    change = image - mean
    changed, power = dot(change, change), dot(mean, mean)
    points = changed > power  # only point sources hide more than they show
    edges = not points and change.max() < -LOPSIDED * change.min()
    hard = image.ndim == 2 and edges and changed > _HARD * power
    levelled = _levelled(data, operator, weight, image, _TRIAL.with_workers(workers)).image

    weights, smooth = {REWEIGHTED_TV.name: weight}, 0.0
    if not points:
        weights[SMOOTH.name], (blobs,) = tune_weight(SMOOTH, [fold], control)
        best, _ = _best_share(fold, image, blobs)
        # The prior knows only planes, so in a volume even a small share of blobs is earned.
        smooth = _usable(best) if image.ndim == 3 else _earned(best)
        image = image + smooth * (blobs - image)
    best, error = _best_share(fold, image, levelled)
    level = _earned(best if hard else best - error)
    if hard and best + 2 * error > _UNEARNED:
        level = max(level, _UNEARNED)

    shares = {
        "learned": (1 - level) * (1 - smooth),
        SMOOTH.name: (1 - level) * smooth,
        REWEIGHTED_TV.name: level,
    }
    shares = {name: share for name, share in shares.items() if share}
    return Choice(weights, shares)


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
