"""The default method: several estimates, blended in the shares that best predict held-out counts.

The same steps run twice. On the folds, each step's setting is chosen as it is reached; on the whole
of the data they run with those settings, the `Recipe`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.recovery.methods.finishing import (
    BANDS,
    deconvolved,
    reconciled,
    with_right_flux,
    without_band,
)
from pybernstop.recovery.methods.method import Method
from pybernstop.recovery.methods.noisy import NoisySignal
from pybernstop.recovery.methods.patch import PatchFilter
from pybernstop.recovery.methods.penalised import TV, Sparse
from pybernstop.recovery.methods.reweighted import ReweightedTV
from pybernstop.recovery.methods.validation import Belief, Fold, best_shares, choose_weight, search
from pybernstop.recovery.model.convolution import Convolution
from pybernstop.recovery.model.likelihoods import Likelihood
from pybernstop.recovery.model.operators import Operator
from pybernstop.recovery.model.smoothing import blurred
from pybernstop.recovery.solvers.iteration import Control, Solution

TOL = 1e-3

# Every filter keeps a little of the noise, which small negative shares can take out again.
_BELIEFS = {
    "reweighted-tv": Belief(0.1, 0.4, -0.15),
    "blur": Belief(0.08, 0.3, -0.15),
    "patch-threshold": Belief(0.0, 0.15, -0.3),
    "patch-fine": Belief(0.42, 0.3, -0.15),
    "patch-coarse": Belief(0.43, 0.3, -0.15),
    "counts": Belief(-0.03, 0.012, -0.15),
}

Outcome = TypeVar("Outcome")
Images: TypeAlias = list[Floats]  # one for each data set
Parts: TypeAlias = dict[str, Images]
Maker: TypeAlias = Callable[[int, float], Floats]


class Recipe(NamedTuple):
    """For each step, a weight, a width or a number of iterations; for each blend, its shares."""

    settings: dict[str, float]
    blends: dict[str, dict[str, float]]
    level: float  # what is darker than this may be toned

    def scaled(self, factor: float) -> Recipe:
        """The same, for images whose values are `factor` times as large."""
        return self._replace(level=factor * self.level)

    def describe(self) -> tuple[str, float, dict[str, float]]:
        """The main parts of the image, the weight of reweighted TV, and all the parts' shares."""
        blend = self.blends["image"]
        ranked = sorted(blend, key=lambda part: -blend[part])
        main = " + ".join(part for part in ranked if blend[part] > 0.1)
        return main, self.settings["reweighted-tv"], blend


def choose(folds: Sequence[Fold], workers: int) -> Recipe:
    """The settings that best predict what the folds hold out."""
    run = _Choosing(folds, workers)
    _steps(run)
    return run.recipe


def follow(recipe: Recipe, data: Likelihood, operator: Operator, control: Control) -> Solution:
    """The image that `recipe` makes of the whole of the data."""
    run = _Following(recipe, data, operator, control)
    return Solution(_steps(run)[0], run.iterations, run.residual)


def _steps(run: _Run) -> Images:
    operator = run.operator
    operators = [operator] * len(run.data)
    edges = run.fitted("reweighted-tv", ReweightedTV())
    if not operator.averages:  # the counts are no picture, so only a penalty can help
        others = {"tv": run.fitted("tv", TV()), "l1": run.fitted("l1", Sparse())}
        blend = run.blended("image", {"reweighted-tv": edges, **others}, signal=False)
        return run.each(with_right_flux, blend, run.data, operators)

    sharp = run.each(operator.forward, edges)
    noisy = run.each(lambda data, guess: NoisySignal(data, run.threads, guess), run.data, sharp)
    passes = [PatchFilter(signal, run.threads) for signal in noisy]
    signals = {
        "reweighted-tv": sharp,
        "blur": run.tuned("blur", lambda i, width: blurred(noisy[i].values, width), 1.3),
        "patch-threshold": run.each(PatchFilter.thresholded, passes),
    }
    regressed = run.each(PatchFilter.regressed, passes, run.blended("pilot", signals))
    signals["patch-fine"], signals["patch-coarse"] = map(list, zip(*regressed, strict=True))
    if not isinstance(operator, Convolution):
        signals["counts"] = [signal.values for signal in noisy]
        toned = _toned(run, run.blended("image", signals, _BELIEFS))
        return run.each(reconciled, toned, noisy, operators)

    clean = run.blended("signal", signals)  # no negative shares: deconvolution would amplify them

    def sharpened(name: str, starts: Sequence[Floats | None]) -> Images:
        return run.tuned(
            name, lambda i, n: deconvolved(clean[i], operator, n, starts[i]), 6.0, signal=False
        )

    images = {
        "reweighted-tv": edges,
        "deconvolved": sharpened("deconvolved", [None] * len(edges)),
        "deconvolved-tv": sharpened("deconvolved-tv", edges),
    }
    # Held-out counts hardly show the finest detail. TV's is to be trusted there as far as the
    # scene has proved to be made of level regions.
    level = run.recipe.blends["signal"]["reweighted-tv"]
    usual = level**2, (1 - level) ** 2, 2 * level * (1 - level)
    beliefs = {name: Belief(share, 0.25) for name, share in zip(images, usual, strict=True)}
    # A PSF that is off centre hardly sees one side of the image, which only TV can fill.
    seen = operator.adjoint(np.ones(operator.shape)) > 0.1
    blend = run.each(
        np.where, [seen] * len(edges), run.blended("image", images, beliefs, False), edges
    )
    return run.each(reconciled, blend, noisy, operators)


def _toned(run: _Run, images: Images) -> Images:
    """Smoothing lets light into dark regions, at little cost in error. This takes it out again."""
    parts, beliefs = {"all": images}, {"all": Belief(1, 10, -1)}
    for band in BANDS:
        parts[f"less band {band}"] = [without_band(image, run.level, band) for image in images]
        beliefs[f"less band {band}"] = Belief(0, 0.15, -0.3)
    return run.blended("tone", parts, beliefs)


class _Run(ABC):
    """Steps applied to one or more data sets alike; subclasses say where settings come from.

    A step makes either a `signal`, to be compared with the counts, or an image for the operator.
    """

    recipe: Recipe

    def __init__(self, data: Sequence[Likelihood], operator: Operator, level: float, workers: int):
        self.data, self.operator, self.level, self.workers = data, operator, level, workers
        self.threads = max(workers // len(data), 1)

    def each(self, function: Callable[..., Outcome], *columns: Sequence[object]) -> list[Outcome]:
        rows = list(zip(*columns, strict=True))
        return thread_map(lambda row: function(*row), rows, self.workers)

    @abstractmethod
    def fitted(self, name: str, method: Method) -> Images:
        """The images of a `method`."""

    @abstractmethod
    def tuned(self, name: str, make: Maker, first: float, signal: bool = True) -> Images:
        """``make(data set, setting)``; a search for the setting begins at `first`."""

    @abstractmethod
    def shares(self, name: str, parts: Parts, beliefs: list[Belief], signal: bool) -> Floats:
        """The share of each of the `parts`."""

    def blended(
        self, name: str, parts: Parts, beliefs: dict[str, Belief] | None = None, signal: bool = True
    ) -> Images:
        expected = [beliefs[part] if beliefs else Belief(1 / len(parts)) for part in parts]
        shares = self.shares(name, parts, expected, signal)
        return [np.einsum("i,i...", shares, images) for images in zip(*parts.values(), strict=True)]


class _Choosing(_Run):
    def __init__(self, folds: Sequence[Fold], workers: int):
        data = [fold.training for fold in folds]
        super().__init__(data, folds[0].operator, 2 * data[0].typical, workers)
        self.folds, self.recipe = folds, Recipe({}, {}, self.level)

    def _residuals(self, signal: bool) -> list[Callable[[Floats], Floats]]:
        return [fold.signal_residual if signal else fold.residual for fold in self.folds]

    def fitted(self, name: str, method: Method) -> Images:
        self.recipe.settings[name], images = choose_weight(method, self.folds, self.workers)
        return images

    def tuned(self, name: str, make: Maker, first: float, signal: bool = True) -> Images:
        residuals = self._residuals(signal)
        factor, images = search(lambda i, factor: make(i, first * factor), residuals, self.workers)
        self.recipe.settings[name] = first * factor
        return images

    def shares(self, name: str, parts: Parts, beliefs: list[Belief], signal: bool) -> Floats:
        folds = zip(self._residuals(signal), zip(*parts.values(), strict=True), strict=True)
        shares = best_shares([list(map(residual, images)) for residual, images in folds], beliefs)
        self.recipe.blends[name] = dict(zip(parts, shares.tolist(), strict=True))
        return shares


class _Following(_Run):
    def __init__(self, recipe: Recipe, data: Likelihood, operator: Operator, control: Control):
        super().__init__([data], operator, recipe.level, control.workers)
        self.recipe, self.control = recipe, control
        self.iterations, self.residual = 0, 0.0

    def fitted(self, name: str, method: Method) -> Images:
        solution = method.fit(self.data[0], self.operator, self.recipe.settings[name], self.control)
        self.iterations += solution.iterations
        self.residual = max(self.residual, solution.residual)
        return [solution.image]

    def tuned(self, name: str, make: Maker, first: float, signal: bool = True) -> Images:
        return [make(0, self.recipe.settings[name])]

    def shares(self, name: str, parts: Parts, beliefs: list[Belief], signal: bool) -> Floats:
        return np.array([self.recipe.blends[name][part] for part in parts])
