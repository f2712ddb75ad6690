"""From the pixels of one signal to its result: build the model, choose the settings, and fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop._progress import SILENT, Progress
from pybernstop._warnings import warn
from pybernstop.denoiser.posterior import posterior
from pybernstop.diagnosis.identification import (
    check_psf,
    find_blank_border,
    identify_detector,
    leave_out_flagged,
    leave_out_impossible,
)
from pybernstop.diagnosis.verdict import Diagnosis
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.pixels import Pixels, require_counts
from pybernstop.methods.blend import choose_blend, fit_blend
from pybernstop.methods.deconvolution import choose_deconvolution, fit_deconvolution
from pybernstop.methods.estimator import (
    Choice,
    Estimator,
    Fit,
    choose_weight,
    fit_at_weight,
    without_weight,
)
from pybernstop.methods.patch import PATCH
from pybernstop.methods.penalised import LOG_TV, SPARSE, TV, wavelet_estimator
from pybernstop.methods.reweighted import REWEIGHTED_TV
from pybernstop.methods.selection.excerpt import Sampler
from pybernstop.methods.sharpening import deconvolve
from pybernstop.methods.smooth import SMOOTH
from pybernstop.methods.volumes import denoise_sections, pool_frames
from pybernstop.model.convolution import Convolution
from pybernstop.model.observation import Model, observe
from pybernstop.model.operators import Identity, Matrix, Operator
from pybernstop.result import Reconstruction
from pybernstop.solvers.iteration import Control, Solution

Callback: TypeAlias = Callable[[Reconstruction], object]

_UNDER_A_MATRIX = REWEIGHTED_TV, TV, SPARSE, SMOOTH


@dataclass(frozen=True, eq=False)
class Options:
    """The checked options of `reconstruct`. Those that were left to "auto" are None."""

    method: str
    weight: float | None
    wavelet: str
    binomial: bool
    noise: Noise | None
    dispersion: float | None
    psf: Floats | None
    boundary: str
    matrix: Matrix | None
    letters: str  # of the axes of one signal
    control: Control
    seed: int


def reconstruct_signal(
    pixels: Pixels, options: Options, callback: Callback | None = None, bar: Progress = SILENT
) -> Reconstruction:
    """Diagnose and choose on the signal, or on an excerpt of a large one, and then fit."""
    bar.note("choosing settings")
    pixels, shape = screen_pixels(pixels, options), pixels.counts.shape
    known = options.weight is not None and options.dispersion is not None
    if not known and options.matrix is None and (sampler := make_sampler(shape, options)).needed:
        excerpt, importance = sampler.joined(sampler.draw(pixels, (0,) * len(shape)))
        _, found, choice = diagnose_and_choose(excerpt, options, importance)
        model = build_model(pixels, found, options)
    else:
        model, found, choice = diagnose_and_choose(pixels, options)
    return fit_signal(pixels, model, found, choice, options, callback, bar)


def make_sampler(shape: tuple[int, ...], options: Options) -> Sampler:
    """What draws an excerpt from a large signal of this `shape`."""
    return Sampler(shape, None if options.psf is None else options.psf.shape)


def screen_pixels(pixels: Pixels, options: Options) -> Pixels:
    """The pixels that the method is to see, of a signal or of one tile."""
    if options.method == "auto" and not options.binomial:
        return leave_out_flagged(pixels)
    if options.noise is None:
        require_counts(pixels.counts)
    return pixels


def diagnose_and_choose(
    pixels: Pixels, options: Options, importance: float | Floats = 1.0
) -> tuple[Model, Diagnosis, Choice]:
    """Settle the detector and the PSF, and then whatever the method leaves open."""
    shape, rng = pixels.counts.shape, np.random.default_rng(options.seed)
    noise = options.noise or (None if options.method == "auto" else Diagnosis().noise)
    found = identify_detector(
        pixels, _make_operator(shape, options.psf, options), noise, options.dispersion, rng
    )
    found = found._replace(psf=options.psf)
    model = replace(build_model(pixels, found, options), importance=importance)
    if options.method == "auto" and options.psf is not None:
        found = check_psf(model, found)
        model = replace(model, operator=_make_operator(shape, found.psf, options))
    return model, found, _choose_settings(model, found, options, rng)


def build_model(pixels: Pixels, found: Diagnosis, options: Options) -> Model:
    """The likelihood and the operator of a signal, or of one tile."""
    operator = _make_operator(pixels.counts.shape, found.psf, options)
    rounded = options.method in ("auto", "learned")
    pixels = pixels.with_noise(found.noise)
    model = observe(pixels, options.binomial, operator, found.dispersion, rounded=rounded)
    if options.method == "auto" and found.psf is not None:
        return leave_out_impossible(model, options.control.workers)
    return model


def gives_errors(options: Options) -> bool:
    """Whether the image is the learned prior's own, which has error bars."""
    planes = options.method == "learned" or (options.method == "auto" and len(options.letters) < 3)
    return planes and options.psf is None and options.matrix is None


def fit_signal(
    pixels: Pixels,
    model: Model,
    found: Diagnosis,
    choice: Choice,
    options: Options,
    callback: Callback | None = None,
    bar: Progress = SILENT,
) -> Reconstruction:
    """The result for the `model` of these `pixels`, in the user's units."""
    ranked = sorted(choice.mixture, key=lambda name: -choice.mixture[name])

    def describe(fit: Fit) -> Reconstruction:
        image = model.unit * fit.image
        if np.any(model.floor):
            image += model.floor
        return Reconstruction(
            image=image,
            method=" + ".join(name for name in ranked if choice.mixture[name] > 0.1),
            weight=choice.weights.get(ranked[0], 0.0),
            dispersion=found.dispersion,
            objective=fit.objective,
            iterations=fit.iterations,
            converged=fit.residual <= options.control.tol,
            residual=fit.residual,
            blend=dict(choice.mixture),
            error=None if fit.variance is None else model.unit * np.sqrt(fit.variance),
            ignored=pixels.ignored | (False if model.ignored is None else model.ignored),
            psf=found.psf,
            psf_change=found.psf_change,
            noise=found.noise,
            alternative=dict(found.alternative or {}),
        )

    def report(solution: Solution) -> None:
        bar.note(f"iteration {solution.iterations}, gap {solution.residual:.0e}")
        if callback is not None:
            callback(describe(Fit(*solution[:3])))

    fit = _fit_image(model, choice, options, replace(options.control, report=report))
    if model.ignored is not None and model.ignored.any():
        warn("pixels that the psf could not have made were left out: see result.ignored")
        if "learned" in choice.mixture:
            fit.image[find_blank_border(pixels, model.ignored)] = 0
    result = describe(fit)
    if callback is not None and not fit.iterations:  # no solver has reported
        callback(result)
    return result


def _make_operator(shape: tuple[int, ...], psf: Floats | None, options: Options) -> Operator:
    if psf is None:
        return options.matrix or Identity(shape)
    return Convolution(psf, shape, options.boundary, workers=options.control.workers)


def _choose_settings(
    model: Model, found: Diagnosis, options: Options, rng: np.random.Generator
) -> Choice:
    method, weight, control = options.method, options.weight, options.control
    if method == "learned" or gives_errors(options):
        return Choice({}, {"learned": 1.0})
    if method != "auto":
        if weight is None:
            weight = choose_weight(_named_estimator(options), model, rng, control)
        return Choice({method: weight}, {method: 1.0})
    if options.psf is not None:
        return choose_deconvolution(model, rng, control, exact=not found.psf_change)
    if options.matrix is not None:
        return choose_blend(_UNDER_A_MATRIX, model, rng, control)
    return choose_blend(_for_a_volume(model), model, rng, control, least=-0.2)


def _fit_image(model: Model, choice: Choice, options: Options, control: Control) -> Fit:
    if gives_errors(options):
        mean, variance = posterior(model.likelihood, control.workers, axis=0)
        return Fit(mean, variance=variance)
    if options.method == "learned":
        return Fit(deconvolve(model.likelihood, model.operator, control.workers))
    if options.method != "auto":
        weight = choice.weights[options.method]
        return fit_at_weight(_named_estimator(options), model, weight, control)
    if options.psf is not None:
        return fit_deconvolution(model, choice, control)
    candidates = _for_a_volume(model) if options.matrix is None else _UNDER_A_MATRIX
    return fit_blend(candidates, model, choice, control)


def _named_estimator(options: Options) -> Estimator:
    named = TV, LOG_TV, REWEIGHTED_TV, SPARSE, PATCH, wavelet_estimator(options.wavelet)
    return next(estimator for estimator in named if estimator.name == options.method)


def _for_a_volume(model: Model) -> list[Estimator]:
    planes = without_weight("learned", lambda data, workers: posterior(data, workers, 0).mean)
    pooled = without_weight("learned-pooled", partial(pool_frames, axis=0))
    sections = [without_weight("learned-sections", denoise_sections)]
    return [planes, pooled, *sections * (min(model.operator.shape) >= 8), PATCH, REWEIGHTED_TV]
