"""From the pixels of one signal to its result: build the model, choose the settings, and fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop._progress import SILENT, Progress
from pybernstop.denoiser.posterior import posterior
from pybernstop.inputs.noise import COUNTS, Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.methods.blend import choose_blend, fit_blend
from pybernstop.methods.deconvolution import choose_deconvolution, fit_deconvolution
from pybernstop.methods.estimator import Choice, Estimator, Fit, choose_weight, fit_at_weight
from pybernstop.methods.flux import estimate_flux, linearise_in_flux
from pybernstop.methods.patch import PATCH
from pybernstop.methods.penalised import LOG_TV, SPARSE, TV, wavelet_estimator
from pybernstop.methods.reweighted import REWEIGHTED_TV
from pybernstop.methods.selection.excerpt import Sampler
from pybernstop.methods.sharpening import deconvolve
from pybernstop.methods.smooth import SMOOTH
from pybernstop.methods.volumes import denoise_stack
from pybernstop.model.convolution import Convolution
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.observation import Model, observe
from pybernstop.model.operators import Identity, Matrix, Operator
from pybernstop.result import Reconstruction
from pybernstop.solvers.iteration import Control, Solution

Callback: TypeAlias = Callable[[Reconstruction], object]

_UNDER_A_MATRIX = REWEIGHTED_TV, TV, SPARSE, SMOOTH  # the estimators that "auto" blends there


@dataclass(frozen=True, eq=False)
class Options:
    """The checked options of `reconstruct`. Those that were left to "auto" are None.

    The diagnosis fills in the noise and the dispersion, and adds the last two for the result.
    """

    method: str = "auto"
    weight: float | None = None
    wavelet: str = "db4"
    binomial: bool = False
    flux: bool = False  # whether the trials came with an exposure
    noise: Noise | None = None
    dispersion: float | None = None
    psf: Floats | None = None
    boundary: str = "reflect"
    matrix: Matrix | None = None
    letters: str = ""  # of the axes of one signal
    control: Control = field(default_factory=Control)
    seed: int = 0
    psf_change: str = ""
    alternative: dict[str, Noise | float] = field(default_factory=dict)


def make_sampler(shape: tuple[int, ...], options: Options) -> Sampler:
    """What draws an excerpt from a large signal of this `shape`."""
    return Sampler(shape, None if options.psf is None else options.psf.shape)


def draw_excerpt(pixels: Pixels, options: Options) -> tuple[Pixels, float | Floats]:
    """The pixels that represent a signal, and their importance. A small signal is kept whole."""
    shape = pixels.counts.shape
    if options.matrix is None and (sampler := make_sampler(shape, options)).needed:
        return sampler.joined(sampler.draw(pixels, (0,) * len(shape)))
    return pixels, 1.0


def build_model(pixels: Pixels, options: Options) -> Model:
    """The likelihood and the operator of a signal, a tile or an excerpt."""
    shape, workers = pixels.counts.shape, options.control.workers
    operator: Operator = options.matrix or Identity(shape)
    if options.psf is not None:
        operator = Convolution(options.psf, shape, options.boundary, workers=workers)
    model = observe(
        pixels.with_noise(options.noise or COUNTS),
        options.binomial,
        operator,
        options.dispersion or math.inf,
        rounded=options.method in ("auto", "learned"),
    )
    if not options.flux:
        return model
    flux = _denoise_image(model.likelihood, pixels.gain, replace(options, method="learned")).image
    data = linearise_in_flux(model.likelihood, pixels.gain, flux)
    brightest = float(data.exposure.max()) or 1.0
    return replace(
        model, likelihood=replace(data, exposure=data.exposure / brightest), unit=1 / brightest
    )


def known_settings(options: Options) -> Choice | None:
    """The settings, if the method leaves nothing to choose."""
    if joins_frames(options):
        return Choice({}, {"learned-stack": 1.0})
    if options.method == "learned" or is_plain_denoising(options):
        return Choice({}, {"learned": 1.0})
    if options.weight is not None:
        return Choice({options.method: options.weight}, {options.method: 1.0})
    return None


def choose_settings(pixels: Pixels, importance: float | Floats, options: Options) -> Choice:
    """Whatever the method leaves open, chosen on an excerpt with this `importance`."""
    model = replace(build_model(pixels, options), importance=importance)
    method, control, rng = options.method, options.control, np.random.default_rng(options.seed)
    if method != "auto":
        weight = choose_weight(_named_estimator(options), model, rng, control)
        return Choice({method: weight}, {method: 1.0})
    if options.psf is not None:
        return choose_deconvolution(model, rng, control)
    return choose_blend(_UNDER_A_MATRIX, model, rng, control)


def is_plain_denoising(options: Options) -> bool:
    """Whether the learned prior is used without a PSF or a matrix. Only then are there errors."""
    return options.method in ("auto", "learned") and options.psf is None and options.matrix is None


def joins_frames(options: Options) -> bool:
    """Whether the signal goes to the estimator for movies and volumes, which also gives shifts."""
    return is_plain_denoising(options) and options.method == "auto" and len(options.letters) == 3


def fit_signal(
    pixels: Pixels,
    choice: Choice,
    options: Options,
    callback: Callback | None = None,
    bar: Progress = SILENT,
) -> Reconstruction:
    """The result for these `pixels`, in the user's units."""
    # Only deconvolution needs a model that is linear in the flux.
    model = build_model(pixels, replace(options, flux=options.flux and options.psf is not None))
    ranked = sorted(choice.mixture, key=lambda name: -choice.mixture[name])

    def describe(fit: Fit) -> Reconstruction:
        image = model.unit * fit.image
        if np.any(model.floor):
            image += model.floor
        if any(pixels.blank.strides) and options.matrix is None:
            image[pixels.blank] = 0
        return Reconstruction(
            image=image,
            method=" + ".join(name for name in ranked if choice.mixture[name] > 0.1),
            weight=choice.weights.get(ranked[0], 0.0),
            dispersion=options.dispersion or math.inf,
            objective=fit.objective,
            iterations=fit.iterations,
            converged=fit.residual <= options.control.tol,
            residual=fit.residual,
            blend=dict(choice.mixture),
            error=None if fit.variance is None else model.unit * np.sqrt(fit.variance),
            shifts=fit.shifts,
            ignored=np.array(pixels.ignored),
            psf=options.psf,
            psf_change=options.psf_change,
            noise=options.noise or COUNTS,
            alternative=dict(options.alternative),
        )

    def report(solution: Solution) -> None:
        bar.note(f"iteration {solution.iterations}, gap {solution.residual:.0e}")
        if callback is not None:
            callback(describe(Fit(*solution[:3])))

    if is_plain_denoising(options):
        fit = _denoise_image(model.likelihood, pixels.gain, options)
    else:
        fit = _fit_image(model, choice, options, replace(options.control, report=report))
    result = describe(fit)
    if callback is not None and not fit.iterations:  # no solver has reported
        callback(result)
    return result


def _denoise_image(data: Likelihood, exposure: Floats, options: Options) -> Fit:
    """The learned prior's estimate, without deconvolution. `exposure` is that of one trial."""
    workers = options.control.workers
    denoise = partial(_denoise_each_frame, workers=workers)
    if joins_frames(options):
        denoise = partial(denoise_stack, workers=workers, register=options.letters[0] in "TQ")
    return estimate_flux(data, exposure, denoise, workers) if options.flux else denoise(data)


def _denoise_each_frame(data: Likelihood, workers: int) -> Fit:
    mean, variance = posterior(data, workers, axis=0)
    return Fit(mean, variance=variance)


def _fit_image(model: Model, choice: Choice, options: Options, control: Control) -> Fit:
    if options.method == "learned":
        return Fit(deconvolve(model.likelihood, model.operator, control.workers))
    if options.method != "auto":
        weight = choice.weights[options.method]
        return fit_at_weight(_named_estimator(options), model, weight, control)
    if options.psf is not None:
        return fit_deconvolution(model, choice, control)
    return fit_blend(_UNDER_A_MATRIX, model, choice, control)


def _named_estimator(options: Options) -> Estimator:
    named = TV, LOG_TV, REWEIGHTED_TV, SPARSE, PATCH, wavelet_estimator(options.wavelet)
    return next(estimator for estimator in named if estimator.name == options.method)
