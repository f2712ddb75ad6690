"""The default method: several estimates, blended in the shares that best predict held-out counts.

The same steps run twice. On the folds, each step's setting is chosen as it is reached; on the whole
of the data they run with those settings, the `Recipe`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.recovery.convolution import Convolution
from pybernstop.recovery.finishing import deconvolved, reconciled
from pybernstop.recovery.iteration import Control, Solution
from pybernstop.recovery.likelihoods import Likelihood
from pybernstop.recovery.method import Method
from pybernstop.recovery.operators import Operator
from pybernstop.recovery.patch import COARSE, FINE, NoisySignal
from pybernstop.recovery.penalised import TV, Sparse
from pybernstop.recovery.reweighted import ReweightedTV
from pybernstop.recovery.smoothing import blurred
from pybernstop.recovery.validation import Fold, best_shares, choose_weight, search

TOL = 1e-3

# For each step, a weight, a width or a number of iterations; or the shares of a blend.
Recipe: TypeAlias = dict[str, float | dict[str, float]]
Images: TypeAlias = list[Floats]  # one for each data set


def choose(folds: Sequence[Fold], workers: int) -> Recipe:
    """The settings that best predict what the folds hold out."""
    run = _Choosing(folds, workers)
    _steps(run)
    return run.recipe


def follow(recipe: Recipe, data: Likelihood, operator: Operator, control: Control) -> Solution:
    """The image that `recipe` makes of the whole of the data."""
    run = _Following(recipe, data, operator, control)
    image = reconciled(_steps(run)[0], data, operator)
    return Solution(image, run.iterations, run.residual)


def describe(recipe: Recipe) -> tuple[str, float, dict[str, float]]:
    """The main parts of the final blend, the weight of reweighted TV, and all the shares."""
    blend, weight = recipe["image"], recipe["reweighted-tv"]
    assert isinstance(blend, dict)
    assert isinstance(weight, float)
    ranked = sorted(blend, key=lambda part: -blend[part])
    return " + ".join(part for part in ranked if blend[part] > 0.1), weight, blend


def _steps(run: _Run) -> Images:
    operator = run.operator
    edges = run.fitted("reweighted-tv", ReweightedTV())
    if not operator.averages:  # the counts are no picture, so only a penalty can help
        others = {"tv": run.fitted("tv", TV()), "l1": run.fitted("l1", Sparse())}
        return run.blended("image", {"reweighted-tv": edges, **others})

    sharp = run.each(operator.forward, edges)
    noisy = [NoisySignal(*pair) for pair in zip(run.data, [run.threads] * 5, sharp, strict=False)]
    signals = {
        "reweighted-tv": sharp,
        "blur": run.tuned("blur", lambda i, width: blurred(noisy[i].values, width), 1.3),
        "patch-threshold": run.each(NoisySignal.thresholded, noisy),
    }
    pilots = run.blended("pilot", signals)
    for name, settings in (("patch-coarse", COARSE), ("patch-fine", FINE)):
        signals[name] = run.each(NoisySignal.regressed, noisy, pilots, [settings] * len(noisy))
    # Every filter keeps a little noise, which a small negative share of the counts takes out.
    signals["counts"] = [signal.values for signal in noisy]
    if not isinstance(operator, Convolution):
        return run.blended("image", signals, least=-0.15)

    clean = run.blended("signal", signals, least=-0.15)
    images = {"reweighted-tv": edges}
    for name, starts in (("deconvolved", [None] * len(edges)), ("deconvolved-tv", edges)):
        images[name] = run.tuned(
            name,
            lambda i, steps, starts=starts: deconvolved(clean[i], operator, steps, starts[i]),  # type: ignore[misc]
            6.0,
            image=True,
        )
    return run.blended("image", images, image=True)


class _Run:
    """Steps applied to one or more data sets alike; subclasses say where settings come from."""

    def __init__(self, data: Sequence[Likelihood], operator: Operator, workers: int):
        self.data, self.operator, self.workers = data, operator, workers
        self.threads = max(workers // len(data), 1)

    def each(self, function: Callable[..., Floats], *columns: Sequence[object]) -> Images:
        rows = list(zip(*columns, strict=True))
        return thread_map(lambda row: function(*row), rows, self.workers)

    def fitted(self, name: str, method: Method) -> Images:
        """The images of a `method`."""
        raise NotImplementedError

    def tuned(
        self, name: str, make: Callable[[int, float], Floats], first: float, image: bool = False
    ) -> Images:
        """``make(data set, setting)``, which is a signal unless it is an `image`."""
        raise NotImplementedError

    def shares(self, name: str, parts: dict[str, Images], least: float, image: bool) -> Floats:
        raise NotImplementedError

    def blended(
        self, name: str, parts: dict[str, Images], least: float = 0.0, image: bool = False
    ) -> Images:
        shares = self.shares(name, parts, least, image or not self.operator.averages)
        return [np.einsum("i,i...", shares, images) for images in zip(*parts.values(), strict=True)]


class _Choosing(_Run):
    def __init__(self, folds: Sequence[Fold], workers: int):
        super().__init__([fold.training for fold in folds], folds[0].operator, workers)
        self.folds = folds
        self.recipe: Recipe = {}

    def _residuals(self, image: bool) -> list[Callable[[Floats], Floats]]:
        return [fold.residual if image else fold.signal_residual for fold in self.folds]

    def fitted(self, name: str, method: Method) -> Images:
        self.recipe[name], images = choose_weight(method, self.folds, self.workers)
        return images

    def tuned(
        self, name: str, make: Callable[[int, float], Floats], first: float, image: bool = False
    ) -> Images:
        residuals = self._residuals(image)
        factor, images = search(lambda i, factor: make(i, first * factor), residuals, self.workers)
        self.recipe[name] = first * factor
        return images

    def shares(self, name: str, parts: dict[str, Images], least: float, image: bool) -> Floats:
        folds = enumerate(self._residuals(image))
        shares = best_shares(
            [[residual(p[i]) for p in parts.values()] for i, residual in folds], least
        )
        self.recipe[name] = dict(zip(parts, shares.tolist(), strict=True))
        return shares


class _Following(_Run):
    def __init__(self, recipe: Recipe, data: Likelihood, operator: Operator, control: Control):
        super().__init__([data], operator, control.workers)
        self.recipe, self.control = recipe, control
        self.iterations, self.residual = 0, 0.0

    def _number(self, name: str) -> float:
        setting = self.recipe[name]
        assert isinstance(setting, float)
        return setting

    def fitted(self, name: str, method: Method) -> Images:
        solution = method.fit(self.data[0], self.operator, self._number(name), self.control)
        self.iterations += solution.iterations
        self.residual = max(self.residual, solution.residual)
        return [solution.image]

    def tuned(
        self, name: str, make: Callable[[int, float], Floats], first: float, image: bool = False
    ) -> Images:
        return [make(0, self._number(name))]

    def shares(self, name: str, parts: dict[str, Images], least: float, image: bool) -> Floats:
        blend = self.recipe[name]
        assert isinstance(blend, dict)
        return np.array([blend[part] for part in parts])
