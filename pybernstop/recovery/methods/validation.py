"""Judging a signal by counts that it has not seen, and choosing settings that way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop._threads import thread_map
from pybernstop.recovery.methods.method import Method, unpadded
from pybernstop.recovery.methods.noisy import NoisySignal
from pybernstop.recovery.methods.penalised import quick_image
from pybernstop.recovery.model.arrays import dot
from pybernstop.recovery.model.convolution import Convolution
from pybernstop.recovery.model.descent import descend
from pybernstop.recovery.model.likelihoods import TINY, Binomial, Likelihood
from pybernstop.recovery.model.operators import Identity, Operator
from pybernstop.recovery.model.smoothing import back_project, filtered, mean_where_seen, neighbours
from pybernstop.recovery.solvers.iteration import ROUGH, Control, Solution

PARTS = 5
_HIDDEN = 0.1  # detail that a blur leaves less of its power than this is not fully restored
_ENOUGH_PIXELS = 70_000  # held-out pixels that settle a setting to a few hundredths of a dB


class Belief(NamedTuple):
    """What a candidate's share in a blend is expected to be, before any counts are seen."""

    usual: float
    spread: float = 1.0
    least: float = 0.0


class Fold:
    """Most of the data for `training`, and the rest as an independent, noisy view of the signal.

    The held-out k and m make a target g + (k − m·g)/m̄ about a smooth guess g, where m̄ is what such
    a pixel can expect to hold out. Its mean is the signal even if the counts decided the trials.
    A pixel's error counts `weight` times.
    """

    def __init__(
        self,
        training: Likelihood,
        held: Likelihood,
        operator: Operator,
        expected: Floats,
        weight: Floats,
    ):
        self.training, self.operator, self._root = training, operator, np.sqrt(weight)
        guess = back_project(training, Identity(expected.shape))
        surprise = (held.counts - held.mean(guess)) / np.maximum(expected, TINY)
        self._target = self._root * (guess + surprise)

    def signal_residual(self, signal: Floats) -> Floats:
        return np.asarray(self._root * signal - self._target)

    def residual(self, image: Floats) -> Floats:
        """That of the image's signal, evened out so that errors count as they do in the image."""
        residual = self.signal_residual(self.operator.forward(unpadded(image, self.operator)))
        if isinstance(self.operator, Convolution):  # a blur hides the errors in fine detail
            return filtered(residual, (self.operator.power + _HIDDEN) ** -0.5)
        if not self.operator.averages:  # sums of many pixels magnify an error in the overall level
            level = self._root * self.operator.reach
            residual -= 0.9 * dot(residual, level) / max(dot(level, level), TINY) * level
        return residual


def make_folds(
    data: Likelihood,
    operator: Operator,
    importance: float | Floats,
    rng: np.random.Generator,
    *,
    for_blends: bool = False,
) -> list[Fold]:
    """As many folds as the size of the data calls for. `importance` weighs each pixel's error."""
    weight = importance * (data.gain > 0)
    if isinstance(operator, Convolution):
        weight = weight * _clear_of_hot_pixels(data, operator.psf)
    scarce = data.counts.mean() < 1 or data.counts.size < 1000
    count = min(-(-_ENOUGH_PIXELS // data.counts.size), PARTS if scarce else 3)
    splits = islice(data.splits(PARTS, rng), count)
    if isinstance(data, Binomial) and data.until_detections:
        weight = weight * quick_image(data)  # trials go as 1/p, even from one pixel to the next
    elif for_blends:
        weight = weight / mean_where_seen(data.gain, 7)
    else:
        expected = NoisySignal(data, 1).gain / PARTS
        return [Fold(*parts, operator, expected, weight) for parts in splits]
    # Any m̄ other than a pixel's own m lets the guess into the target, and a blend would learn to
    # copy it. With its own m, and a weight of m/m̄, an error in m̄ only shifts the emphasis.
    return [Fold(rest, held, operator, held.gain, weight * held.gain) for rest, held in splits]


def _clear_of_hot_pixels(data: Likelihood, psf: Floats) -> Booleans:
    """Away from counts that stand further above their neighbours than the PSF could make them.

    No setting can predict such a pixel, yet its error would outweigh all the others.
    """
    from scipy.ndimage import convolve, maximum_filter

    ring = 1.0 * neighbours(psf.ndim)
    sharpest = np.max(psf / np.maximum(convolve(psf, ring, mode="constant"), 1e-9))
    around = convolve(data.counts, ring, mode="mirror")
    hot = data.counts > 30 * (1 + sharpest) * (around / ring.sum() + 1)
    return ~maximum_filter(hot, [2 * length + 1 for length in psf.shape])


def choose_weight(
    method: Method, folds: Sequence[Fold], workers: int
) -> tuple[float, list[Floats]]:
    """The weight for the whole of the data, and each fold's image at about that weight."""
    first = method.first_weight(folds[0].training, folds[0].operator)
    # A rough fit lags behind its weight. That misleads under a matrix, or with very many counts.
    care = max(
        math.sqrt(folds[0].training.counts.mean() / 100), 1 if folds[0].operator.averages else 10
    )
    limit = ROUGH.max_iter * min(math.ceil(math.sqrt(care)), 20)
    control = Control(ROUGH.tol / care, limit, max(workers // len(folds), 1))
    starts: list[Solution | None] = [None] * len(folds)

    def fit(index: int, factor: float) -> Floats:
        fold = folds[index]
        solution = method.fit(fold.training, fold.operator, first * factor, control, starts[index])
        starts[index] = solution
        return solution.image

    factor, images = search(fit, [fold.residual for fold in folds], workers)
    return first * factor * (1 - 1 / PARTS) ** -method.growth, images


def search(
    make: Callable[[int, float], Floats],
    residuals: Sequence[Callable[[Floats], Floats]],
    workers: int,
) -> tuple[float, list[Floats]]:
    """The factor, near 1, for which ``make(fold, factor)`` is best, and the best images tried."""
    best: tuple[float, list[Floats]] = (np.inf, [])

    def error(factor: float) -> float:
        nonlocal best
        images = thread_map(lambda index: make(index, factor), range(len(residuals)), workers)
        errors = [residual(image) for residual, image in zip(residuals, images, strict=True)]
        total = sum(dot(values, values) for values in errors)
        best = min(best, (total, images), key=lambda trial: trial[0])
        return total

    return descend(error), best[1]


def best_shares(residuals: Sequence[Sequence[Floats]], beliefs: Sequence[Belief]) -> Floats:
    """The most probable shares of a blend, given ``residuals[fold][candidate]``. They sum to 1.

    Residuals are affine in the image, so they blend as it does.
    """
    from scipy.optimize import nnls

    count = len(beliefs)
    gram, slope, noise = np.zeros((count, count)), np.zeros(count), np.zeros(count)
    usual, spread, least = np.transpose(beliefs)
    for candidates in residuals:
        rows = np.reshape(candidates, (count, -1))
        common = np.einsum("i,ik", usual, rows)  # mostly the noise of the held-out counts
        rows -= common
        gram += np.einsum("ik,jk", rows, rows)
        slope += np.einsum("ik,k", rows, common)
        noise += np.einsum("ik,ik,k->i", rows, rows, common**2)
    scale = np.trace(gram)
    if scale == 0:
        return np.asarray(usual)
    # Over the change d from the usual shares, minimise dᵀGd + 2·slopeᵀd + Σ noise·(d/spread)².
    noise /= np.maximum(np.diag(gram), 1e-12 * scale)
    curvature = (gram + np.diag(noise / spread**2)) / scale
    root = np.linalg.cholesky(curvature + curvature.max() * (1e-9 * np.eye(count) + 1e3))  # Σd = 0
    target = root.T @ (usual - least) - np.linalg.solve(root, slope / scale)
    shares = least + nnls(root.T, target, maxiter=100 * count)[0]
    return np.asarray(shares / shares.sum())
