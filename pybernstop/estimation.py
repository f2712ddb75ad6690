"""Reconstructing one signal: settle whatever was left automatic, then make the image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop._progress import SILENT, Progress
from pybernstop.diagnosis.identification import Detector
from pybernstop.methods.method import Fit, Method, Settings
from pybernstop.methods.selection.excerpt import Sampler
from pybernstop.model.convolution import Convolution
from pybernstop.model.observation import Model, Pixels, observe
from pybernstop.model.operators import Identity, Matrix, Operator
from pybernstop.result import Reconstruction
from pybernstop.solvers.iteration import Control, Solution

Callback: TypeAlias = Callable[[Reconstruction], object]


@dataclass(frozen=True)
class Job:
    """The checked options of `reconstruct`."""

    method: Method
    given: Settings
    detector: Detector
    binomial: bool
    control: Control
    seed: int = 0
    boundary: str = "reflect"
    matrix: Matrix | None = None

    def run(
        self, pixels: Pixels, callback: Callback | None = None, bar: Progress = SILENT
    ) -> Reconstruction:
        """Choose on the signal, or on an excerpt of a large one, and then fit."""
        bar.note("choosing settings")
        pixels, shape = self.detector.screened(pixels), pixels.counts.shape
        known = self.given.weights and self.detector.dispersion is not None
        if not known and self.matrix is None and (sampler := self.sampler(shape)).needed:
            settings = self.choose(*sampler.joined(sampler.draw(pixels, (0,) * len(shape))))
            return self.fit(pixels, settings, callback, bar)
        model, settings = self._choose(pixels, 1.0)
        return self._fit(model, settings, pixels, callback, bar)

    def has_error(self, shape: tuple[int, ...]) -> bool:
        """Whether the result for a signal of this shape will have error bars."""
        return self.method.calibrated(self._operator(shape, self.given.psf))

    def sampler(self, shape: tuple[int, ...]) -> Sampler:
        return Sampler(shape, None if self.given.psf is None else self.given.psf.shape)

    def choose(self, excerpt: Pixels, importance: Floats) -> Settings:
        """The settings for the signal that an `excerpt` stands for."""
        return self._choose(excerpt, importance)[1]

    def fit(
        self,
        pixels: Pixels,
        settings: Settings,
        callback: Callback | None = None,
        bar: Progress = SILENT,
    ) -> Reconstruction:
        """The image of screened `pixels`: the signal that gave the `settings`, or a tile of it."""
        model = self._model(pixels, settings, self._operator(pixels.counts.shape, settings.psf))
        return self._fit(model, settings, pixels, callback, bar)

    def _operator(self, shape: tuple[int, ...], psf: Floats | None) -> Operator:
        if psf is None:
            return self.matrix or Identity(shape)
        return Convolution(psf, shape, self.boundary, workers=self.control.workers)

    def _model(self, pixels: Pixels, settings: Settings, operator: Operator) -> Model:
        pixels, rounded = pixels.with_noise(settings.noise), "fractions" not in self.method.takes
        return observe(pixels, self.binomial, operator, settings.dispersion, rounded=rounded)

    def _choose(self, pixels: Pixels, importance: float | Floats) -> tuple[Model, Settings]:
        """Settle the detector, and then whatever the method leaves open."""
        operator = self._operator(pixels.counts.shape, self.given.psf)
        rng = np.random.default_rng(self.seed)
        settings = replace(self.given, **self.detector.identified(pixels, operator, rng)._asdict())
        model = replace(self._model(pixels, settings, operator), importance=importance)
        return model, self.method.choose(model, settings, rng, self.control.workers)

    def _fit(
        self,
        model: Model,
        settings: Settings,
        pixels: Pixels,
        callback: Callback | None,
        bar: Progress,
    ) -> Reconstruction:
        def result(fit: Fit) -> Reconstruction:
            blend = dict(settings.shares)
            ranked = sorted(blend, key=lambda part: -blend[part])
            image = model.unit * fit.image
            if np.any(model.floor):
                image += model.floor
            return Reconstruction(
                image=image,
                method=" + ".join(part for part in ranked if blend[part] > 0.1),
                weight=settings.weights.get(ranked[0], 0.0),
                dispersion=settings.dispersion,
                objective=fit.objective,
                iterations=fit.iterations,
                converged=fit.residual <= self.control.tol,
                residual=fit.residual,
                blend=blend,
                error=None if fit.variance is None else model.unit * np.sqrt(fit.variance),
                ignored=pixels.ignored | (False if fit.ignored is None else fit.ignored),
                psf=settings.psf,
                psf_change=settings.psf_change,
                noise=settings.noise,
                alternative=dict(settings.alternative or {}),
            )

        def report(solution: Solution) -> None:
            bar.note(f"iteration {solution.iterations}, gap {solution.residual:.0e}")
            if callback is not None:
                callback(result(Fit(*solution[:3])))

        if settings.psf is not model.operator.psf:  # the method has changed it
            model = replace(model, operator=self._operator(model.operator.shape, settings.psf))
        fit = self.method.fit(model, settings, replace(self.control, report=report))
        finished = result(fit)
        if callback is not None and not fit.iterations:  # no solver has reported
            callback(finished)
        return finished
