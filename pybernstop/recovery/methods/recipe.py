"""Running the same steps twice: on the folds, choosing each setting as it is reached, and then on
the whole of the data with those settings, the `Recipe`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.recovery.methods.method import Method
from pybernstop.recovery.methods.validation import Belief, Fold, best_shares, choose_weight, search
from pybernstop.recovery.model.likelihoods import Likelihood
from pybernstop.recovery.model.operators import Operator
from pybernstop.recovery.solvers.iteration import Control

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


class Run(ABC):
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


class Choosing(Run):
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


class Following(Run):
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
