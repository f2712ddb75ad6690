"""What ``"auto"`` does with a PSF: the learned prior's image, mixed with another.

Reweighted TV does better on flat regions and on bright points, and a sum of Gaussian blobs on very
smooth scenes. Neither helps an ordinary image, so each is tried only where the counts suggest it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.blend import choose_blend, fit_blend
from pybernstop.methods.estimator import Choice, Estimator, Fit, fit_at_weight, tune_weight
from pybernstop.methods.noisy import NoisySignal
from pybernstop.methods.reweighted import REWEIGHTED_TV, make_round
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

_METHODS_1D = REWEIGHTED_TV, SMOOTH  # a line is half their blend and half the learned prior's image
_LEARNED_ALONE = Choice({}, {"learned": 1.0})
_LARGEST_CROP = {1: (2**16,), 2: (256, 256), 3: (24, 40, 40)}  # on which trial fits are made
_FEWEST = 1000  # pixels or counts; with fewer, the comparison of two images is mostly noise
_LEAST_FRACTION = 0.15  # mixing in less of the other image is not worth the time of fitting it
# Detail is the fraction of the signal's power by which a second blur changes it. It exceeds the
# first value in a field of points, and the second in a scene full of edges. A photograph has 0.001.
_DETAIL_OF_POINTS, _DETAIL_OF_EDGES = 0.06, 0.005
# The kurtosis of a scene's slopes is 3 for a Gaussian field, and about 7 for a photograph.
_KURTOSIS_OF_SMOOTH, _KURTOSIS_OF_EDGES = 4.5, 12
# The other image's mixing weight has a normal prior. Its mean is the first value if the denoised
# scene looks like those that the method is made for, and otherwise the second.
_MEAN_IF_SUITED, _MEAN_OTHERWISE = 0.6, 0.2
_PRIOR_SPREAD = 0.25


def choose_deconvolution(model: Model, rng: np.random.Generator, control: Control) -> Choice:
    """Which other image to mix with the learned prior's, and how much of it."""
    if model.lower_bound is not None or not model.likelihood.counts.any():
        return _LEARNED_ALONE
    if len(model.operator.shape) == 1:
        data, _ = denoise_signal(model.likelihood, control.workers)
        blend = choose_blend(_METHODS_1D, replace(model, likelihood=data), rng, control)
        halves = {name: part / 2 for name, part in blend.mixture.items()}
        return Choice(blend.weights, {"learned": 0.5, **halves})
    model = crop_to_brightest(model)
    if (other := _suggest_method(model, control.workers)) is None:
        return _LEARNED_ALONE
    operator = model.operator
    (fold,) = make_folds(model, rng, most=1)
    data, (signal, _) = denoise_signal(fold.training, control.workers)
    image = sharpen(data, signal, operator, control.workers, refine=False)
    if other is SMOOTH:
        weight, (trial,) = tune_weight(SMOOTH, [fold], control)
        suited = _slope_kurtosis(signal, model) < _KURTOSIS_OF_SMOOTH
    else:
        # TV's weight is in standard deviations of the noise. It grows beyond some 500 counts a
        # pixel, where TV would otherwise turn slopes into staircases.
        weight = 1.4 * (1 + float(data.counts.mean()) / 500) ** 0.25
        few_steps = Control(3e-3, 48, control.workers)
        trial = solve(make_round(data, operator, weight, image), few_steps, Solution(image)).image
        suited = _has_edges_or_points(image - signal, signal)
    fraction = _fit_fraction(fold, image, trial, _MEAN_IF_SUITED if suited else _MEAN_OTHERWISE)
    if fraction < _LEAST_FRACTION:
        return _LEARNED_ALONE
    mixture = {"learned": 1 - fraction, other.name: fraction}
    return Choice({other.name: weight}, {name: part for name, part in mixture.items() if part})


def fit_deconvolution(model: Model, choice: Choice, control: Control) -> Fit:
    """The learned prior's image, mixed with the other that was chosen."""
    if not model.likelihood.counts.any():
        return Fit(np.zeros(model.operator.shape))
    data, (signal, _) = denoise_signal(model.likelihood, control.workers)
    if len(signal.shape) == 1 and choice.weights:
        fit = fit_blend(_METHODS_1D, replace(model, likelihood=data), choice, control)
        learned = sharpen(data, signal, model.operator, control.workers)
        fit = fit._replace(image=fit.image + choice.mixture["learned"] * learned)
    elif model.lower_bound is not None:
        fit = Fit(
            _deconvolve_saturated(data, signal, model.lower_bound, model.operator, control.workers)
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
    weight = choice.weights[REWEIGHTED_TV.name]
    tv = Solution(image)
    # TV's edge weights come from the learned image or, if TV is the better one, from a rough solve.
    if fraction > 0.5:
        tv = solve(
            make_round(data, operator, weight, image), ROUGH.with_workers(control.workers), tv
        )
    tv = solve(make_round(data, operator, weight, tv.image), control, Solution(tv.image))
    # TV dims faint points, so its image is scaled to the learned one's light in each neighbourhood.
    side = max(box_around(operator.psf, 5))
    other = tv.image * box_mean(image, side) / (box_mean(tv.image, side) + 1e-9 * data.typical)
    return Fit(image + fraction * (other - image), tv.iterations, tv.residual)


def crop_to_brightest(model: Model) -> Model:
    """The brightest part of a blurred signal, small enough for trial fits.

    Pixels near saturated ones get an `importance` of 0. So do those near the border, which receive
    light from outside the part.
    """
    from scipy.ndimage import maximum_filter, uniform_filter

    data, blur, shape = model.likelihood, model.operator, model.operator.shape
    assert isinstance(blur, Convolution)
    sides = np.minimum(shape, _LARGEST_CROP[len(shape)])
    box = np.array(box_around(blur.psf, 2))
    importance = np.broadcast_to(model.importance, shape)
    if model.lower_bound is not None:
        importance = importance * ~maximum_filter(model.lower_bound > 0, box.tolist())
    brightness = uniform_filter(data.counts * importance, sides.tolist())
    middle = np.unravel_index(brightness.argmax(), shape)
    corner = np.clip(middle - sides // 2, 0, shape - sides)
    margins = np.minimum(box // 2, sides // 6)
    window = tuple(map(slice, corner, corner + sides))
    inner = np.pad(np.ones(sides - 2 * margins), margins[:, None])
    blur = Convolution(blur.psf, inner.shape, blur.boundary, workers=blur.workers)
    return Model(data[window], blur, importance=importance[window] * inner)


def _suggest_method(model: Model, workers: int) -> Estimator | None:
    """The other method that is worth a trial, judged by the counts after a Gaussian blur."""
    data = model.likelihood
    inner = np.asarray(model.importance) > 0
    if min(np.count_nonzero(inner * data.exposure), data.counts.sum()) < _FEWEST:
        return None
    noisy = NoisySignal(data, workers)
    signal = np.maximum(blurred(noisy.values, noisy.best_width()), 0)
    change = model.operator.forward(signal) - signal
    kurtosis = _slope_kurtosis(signal, model)
    detail = np.sum(change[inner] ** 2) / (np.sum(signal[inner] ** 2) or 1.0)
    edges = detail > _DETAIL_OF_EDGES or kurtosis > _KURTOSIS_OF_EDGES
    if detail < _DETAIL_OF_POINTS and kurtosis < _KURTOSIS_OF_SMOOTH:
        return SMOOTH
    # In a volume TV is slow, and gains little except on points.
    return REWEIGHTED_TV if detail > _DETAIL_OF_POINTS or (edges and signal.ndim == 2) else None


def _slope_kurtosis(signal: Floats, model: Model) -> float:
    """The kurtosis of the slopes of the signal's logarithm, over the pixels with importance."""
    from scipy.ndimage import prewitt

    logs = np.log(signal / model.likelihood.typical + 0.05)
    inner = np.asarray(model.importance) > 0
    squares = np.array([prewitt(logs, axis)[inner] for axis in (-2, -1)]) ** 2
    return float(np.mean(squares**2) / (np.mean(squares) ** 2 or 1.0))


def _has_edges_or_points(change: Floats, signal: Floats) -> bool:
    """Whether the `change` that sharpening made to a `signal` suggests hard edges or points.

    At points it is mostly a rise, and larger than the signal. At edges it is smaller than that.
    """
    size = dot(change, change) / (dot(signal, signal) or 1.0)
    peaked = change.max() > -STAR_RATIO * change.min()
    return bool(size > 1 if peaked else 0.07 < size < 1)


def _fit_fraction(fold: Fold, image: Floats, other: Floats, expected: float) -> float:
    """The fraction of the `other` image to mix in.

    It comes from the mixing weight that best predicts the held-out counts, with a normal prior
    about the `expected` value. Held-out error is measured after blurring, which hides differences
    between images. So the best weight is about 0.3 where the other image is no better, and about
    0.8 where it is best used alone (empirical). That range is mapped to fractions from 0 to 1.
    """
    residual = fold.residual(image)
    change = fold.residual(other) - residual
    curvature = dot(change, change) or 1.0
    best = -dot(change, residual) / curvature
    variance = dot(change**2, residual**2) / curvature**2
    best = expected + (best - expected) / (1 + variance / _PRIOR_SPREAD**2)
    return float(np.interp(best, [0.3, 0.8], [0, 1]))


def _deconvolve_saturated(
    data: Likelihood, signal: Floats, lower: Floats, operator: Operator, workers: int
) -> Floats:
    """The image, if in saturated pixels only a `lower` bound on the signal is known."""
    from scipy.ndimage import grey_closing

    assert operator.psf is not None
    saturated = lower > 0
    # Saturated pixels are first given the counts that a fit to the pixels around them predicts.
    em = start_em(data, np.maximum(signal, lower), operator)
    predicted = np.maximum(data.typical * operator.forward(em.advance(150, em.image, 0)), lower)
    exposure = np.where(saturated, mean_where_seen(data.exposure, 9), data.exposure)
    data = replace(data, exposure=exposure)
    data = replace(data, counts=np.where(saturated, data.mean(predicted), data.counts))
    image = deconvolve(data, operator, workers)
    # No detail inside a saturated region was measured. So dips in a small one are filled, and a
    # broad one is replaced by its local mean.
    side = max(box_around(operator.psf, 6))
    saturated_fraction = box_mean(1.0 * saturated, side)
    light = box_mean(saturated * image, side)
    filled = grey_closing(image, box_around(operator.psf, 1.5))
    np.divide(light, saturated_fraction, out=filled, where=saturated_fraction > 0.25)
    return np.where(saturated, filled, image)
