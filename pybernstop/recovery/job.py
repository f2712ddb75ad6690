"""Reconstructing one signal: settle whatever was left automatic, then make the image."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop._progress import SILENT, Progress
from pybernstop.recovery.dispersion import identified_dispersion
from pybernstop.recovery.excerpt import Sampler
from pybernstop.recovery.methods import auto
from pybernstop.recovery.methods.method import Method, unpadded
from pybernstop.recovery.methods.recipe import Recipe
from pybernstop.recovery.methods.validation import choose_weight, make_folds
from pybernstop.recovery.model.convolution import Convolution
from pybernstop.recovery.model.likelihoods import NegativeBinomial
from pybernstop.recovery.model.observation import Observation, Pixels, observe
from pybernstop.recovery.model.operators import Identity, Matrix, Operator
from pybernstop.recovery.result import Reconstruction
from pybernstop.recovery.solvers.iteration import Control, Solution

Callback: TypeAlias = Callable[[Reconstruction], object]


class Choices(NamedTuple):
    """The settings of one signal, as given or as chosen."""

    dispersion: float
    weight: float | None = None
    recipe: Recipe | None = None


@dataclass(frozen=True)
class Job:
    """The checked options of `reconstruct`. None stands for "auto"."""

    name: str
    method: Method | None
    weight: float | None
    dispersion: float | None
    binomial: bool
    control: Control
    seed: int = 0
    psf: Floats | None = None
    boundary: str = "reflect"
    matrix: Matrix | None = None

    def run(self, pixels: Pixels, callback: Callback | None, bar: Progress) -> Reconstruction:
        """Choose on the signal, or on an excerpt of a large one, and then follow the choices."""
        excerpt: tuple[Pixels, float | Floats] = pixels, 1.0
        if self.matrix is None and self.automatic:
            sampler = self.sampler(pixels.counts.shape)
            if sampler.needed:
                excerpt = sampler.joined(sampler.draw(pixels, (0,) * pixels.counts.ndim))
        bar.note("choosing settings")
        return self.follow(self.choose(*excerpt), pixels, callback, bar)

    @property
    def automatic(self) -> bool:
        return self.weight is None or self.dispersion is None

    def sampler(self, shape: tuple[int, ...]) -> Sampler:
        return Sampler(shape, None if self.psf is None else self.psf.shape)

    def choose(self, pixels: Pixels, importance: float | Floats) -> Choices:
        """Settle the dispersion, and then the weight or the recipe."""
        dispersion = self.dispersion or math.inf
        if not self.automatic or not pixels.counts.any():
            return Choices(dispersion, self.weight)
        data, operator, unit = self._observe(pixels, dispersion)
        rng = np.random.default_rng(self.seed)
        if self.dispersion is None and isinstance(data, NegativeBinomial):
            dispersion = identified_dispersion(data, operator, rng)
            data = replace(data, dispersion=dispersion)
        if self.weight is not None or not data.counts.any():
            return Choices(dispersion, self.weight)
        workers = self.control.workers
        if self.method is None:
            recipe = auto.choose(
                make_folds(data, operator, importance, rng, for_blends=True), workers
            )
            return Choices(dispersion, recipe=recipe.scaled(unit))
        weight = self.method.known_weight(data, workers)
        if weight is None:
            weight, _ = choose_weight(
                self.method, make_folds(data, operator, importance, rng), workers
            )
        return Choices(dispersion, weight / unit**self.method.degree)

    def follow(
        self,
        choices: Choices,
        pixels: Pixels,
        callback: Callback | None = None,
        bar: Progress = SILENT,
    ) -> Reconstruction:
        """The image of `pixels`, which may be one tile of the signal that gave the `choices`."""
        data, operator, unit = self._observe(pixels, choices.dispersion)
        name, weight, blend = self.name, choices.weight or 0.0, {self.name: 1.0}
        if choices.recipe is not None:
            name, weight, blend = choices.recipe.describe()

        def result(solution: Solution, objective: float | None = None) -> Reconstruction:
            image = unit * unpadded(solution.image, operator)
            converged = solution.residual <= self.control.tol
            progress = solution.iterations, converged, solution.residual
            return Reconstruction(
                image, name, weight, choices.dispersion, objective, *progress, blend
            )

        def report(solution: Solution) -> None:
            bar.note(f"iteration {solution.iterations}, gap {solution.residual:.0e}")
            if callback is not None:
                callback(result(solution))

        control = replace(self.control, report=report)
        if self.method is not None:
            scaled = weight * unit**self.method.degree
            solution = self.method.fit(data, operator, scaled, control)
            return result(solution, self.method.objective(data, operator, scaled, solution.image))
        if choices.recipe is None or not data.counts.any():
            return result(Solution(np.zeros(operator.shape)))
        return result(auto.follow(choices.recipe.scaled(1 / unit), data, operator, control))

    def _observe(self, pixels: Pixels, dispersion: float) -> Observation:
        shape = pixels.counts.shape
        if self.matrix is not None:
            return observe(pixels, self.binomial, dispersion, self.matrix)
        blur: Operator = Identity(shape)
        if self.psf is not None:
            blur = Convolution(self.psf, shape, self.boundary, workers=self.control.workers)
        return observe(pixels, self.binomial, dispersion, blur)
