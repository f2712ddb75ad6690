"""What ``"auto"`` does with a PSF: the learned prior's image, mixed with at most one other.

Reweighted TV does better on level regions and on bright points, and a sum of Gaussian blobs on very
smooth scenes. Neither helps an ordinary image, so each is tried only where the counts suggest it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.blend import choose_blend, fit_blend
from pybernstop.methods.estimator import Choice, Estimator, Fit, fit_at_weight, tune_weight
from pybernstop.methods.noisy import NoisySignal
from pybernstop.methods.reweighted import REWEIGHTED_TV, reweighted
from pybernstop.methods.selection.folds import Fold, make_folds
from pybernstop.methods.sharpening import (
    STAR_RATIO,
    deconvolve,
    denoise_signal,
    limit_blurred,
    sharpen,
    start_em,
)
from pybernstop.methods.smooth import SMOOTH
from pybernstop.model.arrays import dot
from pybernstop.model.convolution import Convolution
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.model.psf import box_around
from pybernstop.model.smoothing import blurred, box_mean, mean_where_seen
from pybernstop.solvers.iteration import ROUGH, Control, Solution
from pybernstop.solvers.solve import solve

_FOR_LINES = REWEIGHTED_TV, SMOOTH  # on a line these beat the prior, and are faster
_LEARNED_ALONE = Choice({}, {"learned": 1.0})
_WINDOWS = {1: (2**16,), 2: (256, 256), 3: (24, 40, 40)}  # the most on which a choice is made
_FEWEST = 1000  # pixels or counts; with fewer, another image would win by chance
# A second blur changes a field of points by over the first fraction of its power, and a scene full
# of edges by over the second. It changes a photograph by about 0.001.
_DETAIL_OF_POINTS, _DETAIL_OF_EDGES = 0.06, 0.005
# The kurtosis of a scene's slopes is 3 for a Gaussian field, and about 7 for a photograph.
_KURTOSIS_OF_SMOOTH, _KURTOSIS_OF_EDGES = 4.5, 12
# The prior on the mixing weight of an image that suits the scene, and of one that may not.
_LIKELY, _UNLIKELY, _PRIOR_SPREAD = 0.6, 0.2, 0.25


def choose_deconvolution(model: Model, rng: np.random.Generator, control: Control) -> Choice:
    """Which other image to mix with the learned prior's, and how much of it."""
    if model.saturated is not None or not model.likelihood.counts.any():
        return _LEARNED_ALONE
    if len(model.operator.shape) == 1:
        data, _ = denoise_signal(model.likelihood, control.workers)
        return choose_blend(_FOR_LINES, replace(model, likelihood=data), rng, control)
    model = crop_to_brightest(model)
    if (other := _suggest_method(model, control.workers)) is None:
        return _LEARNED_ALONE
    (fold,), operator = make_folds(model, rng, most=1), model.operator
    data, (signal, _) = denoise_signal(fold.training, control.workers)
    image = sharpen(data, signal, operator, control.workers, refine=False)
    if other is SMOOTH:
        weight, (trial,) = tune_weight(SMOOTH, [fold], control)
        suits = _slope_kurtosis(signal, model) < _KURTOSIS_OF_SMOOTH
    else:
        # TV's weight is in standard deviations of the noise. It grows beyond some 500 counts a
        # pixel, where small steps would otherwise fit any slope.
        weight = 1.4 * (1 + float(data.counts.mean()) / 500) ** 0.25
        brief = Control(3e-3, 48, control.workers)
        trial = solve(reweighted(data, operator, weight, image), brief, Solution(image)).image
        suits = _suits_tv(image - signal, signal)
    fraction = _fit_fraction(fold, image, trial, _LIKELY if suits else _UNLIKELY)
    if fraction < 0.15:  # not worth its time
        return _LEARNED_ALONE
    mixture = {"learned": 1 - fraction, other.name: fraction}
    return Choice({other.name: weight}, {name: part for name, part in mixture.items() if part})


def fit_deconvolution(model: Model, choice: Choice, control: Control) -> Fit:
    """The learned prior's image, mixed with the other that was chosen."""
    if not model.likelihood.counts.any():
        return Fit(np.zeros(model.operator.shape))
    data, (signal, _) = denoise_signal(model.likelihood, control.workers)
    if len(signal.shape) == 1 and "learned" not in choice.mixture:
        fit = fit_blend(_FOR_LINES, replace(model, likelihood=data), choice, control)
    elif model.saturated is not None:
        fit = Fit(
            _deconvolve_saturated(data, signal, model.saturated, model.operator, control.workers)
        )
    else:
        fit = _sharpen_and_mix(replace(model, likelihood=data), signal, choice, control)
    return fit._replace(image=limit_blurred(fit.image, model.operator, model.likelihood.upper))


def _sharpen_and_mix(model: Model, signal: Floats, choice: Choice, control: Control) -> Fit:
    data, operator = model.likelihood, model.operator
    assert operator.psf is not None
    image = sharpen(data, signal, operator, control.workers)
    if fraction := choice.mixture.get(SMOOTH.name):
        smooth = fit_at_weight(SMOOTH, model, choice.weights[SMOOTH.name], control).image
        return Fit(image + fraction * (smooth - image))
    if not (fraction := choice.mixture.get(REWEIGHTED_TV.name)):
        return Fit(image)
    weight, tv = choice.weights[REWEIGHTED_TV.name], Solution(image)
    # Where TV is the better image, a first solve also places the edges better than the prior.
    for each in [ROUGH.with_workers(control.workers)] * (fraction > 0.5) + [control]:
        tv = solve(reweighted(data, operator, weight, tv.image), each, Solution(tv.image))
    # TV dims faint points, so its image is scaled to the learned one's light in each neighbourhood.
    side = max(box_around(operator.psf, 5))
    other = tv.image * box_mean(image, side) / (box_mean(tv.image, side) + 1e-9 * data.typical)
    return Fit(image + fraction * (other - image), tv.iterations, tv.residual)


def crop_to_brightest(model: Model) -> Model:
    """A part of a blurred signal that is small enough to make trials on.

    Pixels have no importance near saturated ones, or near an edge, where light comes from outside.
    """
    from scipy.ndimage import maximum_filter, uniform_filter

    data, blur, shape = model.likelihood, model.operator, model.operator.shape
    assert isinstance(blur, Convolution)
    sides, box = np.minimum(shape, _WINDOWS[len(shape)]), np.array(box_around(blur.psf, 2))
    importance = np.broadcast_to(model.importance, shape)
    if model.saturated is not None:
        importance = importance * ~maximum_filter(model.saturated > 0, box.tolist())
    middle = np.unravel_index(
        uniform_filter(data.counts * importance, sides.tolist()).argmax(), shape
    )
    corner, margins = (
        np.clip(middle - sides // 2, 0, shape - sides),
        np.minimum(box // 2, sides // 6),
    )
    window = tuple(map(slice, corner, corner + sides))
    inner = np.pad(np.ones(sides - 2 * margins), margins[:, None])
    blur = Convolution(blur.psf, inner.shape, blur.boundary, workers=blur.workers)
    return Model(data[window], blur, importance=importance[window] * inner)


def _suggest_method(model: Model, workers: int) -> Estimator | None:
    """The other method that is worth a trial, judged by the counts after a Gaussian blur."""
    data, inner = model.likelihood, np.asarray(model.importance) > 0
    if min(np.count_nonzero(inner * data.exposure), data.counts.sum()) < _FEWEST:
        return None
    noisy = NoisySignal(data, workers)
    signal = np.maximum(blurred(noisy.values, noisy.best_width()), 0)
    lost, kurtosis = model.operator.forward(signal) - signal, _slope_kurtosis(signal, model)
    detail = np.sum(lost[inner] ** 2) / (np.sum(signal[inner] ** 2) or 1.0)
    edges = detail > _DETAIL_OF_EDGES or kurtosis > _KURTOSIS_OF_EDGES
    if detail < _DETAIL_OF_POINTS and kurtosis < _KURTOSIS_OF_SMOOTH:
        return SMOOTH
    # In a volume TV is slow, and gains little except on points.
    return REWEIGHTED_TV if detail > _DETAIL_OF_POINTS or (edges and signal.ndim == 2) else None


def _slope_kurtosis(signal: Floats, model: Model) -> float:
    """The kurtosis of the slopes of the signal's logarithm, over the pixels that matter."""
    from scipy.ndimage import prewitt

    logs, inner = np.log(signal / model.likelihood.typical + 0.05), np.asarray(model.importance) > 0
    squares = np.array([prewitt(logs, axis)[inner] for axis in (-2, -1)]) ** 2
    return float(np.mean(squares**2) / (np.mean(squares) ** 2 or 1.0))


def _suits_tv(change: Floats, signal: Floats) -> bool:
    """Whether sharpening made this `change` to a `signal` of hard edges, or of true points."""
    size = dot(change, change) / (dot(signal, signal) or 1.0)
    return bool(size > 1 if change.max() > -STAR_RATIO * change.min() else 0.07 < size < 1)


def _fit_fraction(fold: Fold, image: Floats, other: Floats, expected: float) -> float:
    """The fraction of the `other` image to mix in, from the s that best predicts held-out counts.

    Few counts tell s poorly, so it has a normal prior about the `expected` value. Held-out error is
    measured after blurring, which hides differences between images: s is about 0.3 where the other
    brings only different errors, and about 0.8 where it is best used alone (empirical).
    """
    residual = fold.residual(image)
    change = fold.residual(other) - residual
    curvature = dot(change, change) or 1.0
    best, variance = -dot(change, residual) / curvature, dot(change**2, residual**2) / curvature**2
    best = expected + (best - expected) / (1 + variance / _PRIOR_SPREAD**2)
    return float(np.interp(best, [0.3, 0.8], [0, 1]))


def _deconvolve_saturated(
    data: Likelihood, signal: Floats, least: Floats, operator: Operator, workers: int
) -> Floats:
    """The image where the signal is only known to be at `least` so high in saturated pixels."""
    from scipy.ndimage import grey_closing

    assert operator.psf is not None
    # The top of each spot gets the counts that its flanks imply.
    em, saturated = start_em(data, np.maximum(signal, least), operator), least > 0
    top = np.maximum(data.typical * operator.forward(em.advance(150, em.image, 0)), least)
    exposure = np.where(saturated, mean_where_seen(data.exposure, 9), data.exposure)
    data = replace(data, exposure=exposure)
    data = replace(data, counts=np.where(saturated, data.mean(top), data.counts))
    image, side = deconvolve(data, operator, workers), max(box_around(operator.psf, 6))
    # Only its rim is known, so a spot is given no dip in the middle, and a broad area one level.
    cover, light = box_mean(1.0 * saturated, side), box_mean(saturated * image, side)
    top = grey_closing(image, box_around(operator.psf, 1.5))
    np.divide(light, cover, out=top, where=cover > 0.25)
    return np.where(saturated, top, image)
