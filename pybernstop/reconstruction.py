"""`reconstruct`: it checks its options, diagnoses the data, and fits each signal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Seed, as_number, as_solver_limits, check_choice
from pybernstop._progress import progress_bar
from pybernstop._threads import count_workers, with_one_blas_thread
from pybernstop.diagnosis.examining import diagnose_signals, screen_and_fit
from pybernstop.estimation import Callback, Options
from pybernstop.inputs.axes import wants_volume
from pybernstop.inputs.noise import COUNTS, Noise, as_noise
from pybernstop.inputs.pixels import as_dispersion
from pybernstop.inputs.preparation import Axes, Prepared, prepare, shape_of
from pybernstop.model.convolution import BOUNDARIES
from pybernstop.model.operators import as_matrix
from pybernstop.model.psf import as_psf
from pybernstop.result import FACTS, MAPS, Reconstruction, stack_fact
from pybernstop.solvers.iteration import MAX_ITER, Control, warn_unconverged
from pybernstop.solvers.solve import SOLVERS
from pybernstop.solvers.wavelets import WaveletBasis, check_wavelet

# Each method, with the options that it cannot honour.
METHODS: dict[str, set[str]] = {
    "auto": {"weight", "solver"},
    "learned": {"weight", "solver", "operator"},
    "tv": set(),
    "log-tv": {"psf", "operator", "background", "dispersion"},
    "reweighted-tv": set(),
    "wavelet": set(),
    "l1": set(),
    "patch": {"psf", "operator", "solver"},
}
_TOLERANCES = dict.fromkeys(METHODS, 1e-5) | {"auto": 1e-3, "reweighted-tv": 1e-4}


@with_one_blas_thread
def reconstruct(
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    method: str = "auto",
    weight: float | str = "auto",
    solver: str = "auto",
    wavelet: str = "db4",
    noise: Noise | str = "auto",
    dispersion: float | str = "auto",
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    operator: Any = None,
    shape: int | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    axes: Axes = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    workers: int | None = None,
    rng: Seed = 0,
    progress: bool = False,
    callback: Callable[[Reconstruction], object] | None = None,
) -> Reconstruction:
    """The best image of a scene from its photon counts.

    With `trials` the counts are binomial, with probability 1 − (1 − A x)(1 − background). Without,
    they have mean μ = exposure·(A x) + background and variance μ + μ²/dispersion, or that of a
    camera's `noise`. A is the `psf`, the `operator` or the identity. A named penalty gives the
    x ≥ 0 that minimises

        summed negative log-likelihood + weight·penalty(x).

    Parameters
    ----------
    counts
        Whole numbers or, without `trials`, a detector's values. NaN is missing. A Dask array gives
        a lazy result, made tile by tile, and an xarray gives xarrays.
    trials
        The pulses spent on each pixel, or one number for all. Any stopping rule may have set them.
    method
        ``"learned"`` averages the counts with weights that a small network chooses, and gives
        error bars. ``"auto"`` does that for a line or an image. For a movie or a volume it also
        pools the frames, follows rigid motion, and keeps the changes that the counts show clearly.
        ``"tv"``, ``"wavelet"`` and ``"l1"`` are the papers' penalties. ``"log-tv"`` is TV on log μ
        or logit p. ``"reweighted-tv"`` spares real edges. ``"patch"`` filters similar patches
        together. Neither ``"log-tv"`` nor ``"patch"`` takes a `psf` or an `operator`.
    weight
        Larger is smoother, and 0 is maximum likelihood; for ``"patch"`` it scales the noise
        variance. ``"auto"`` chooses it by held-out counts. A number needs a named `method`.
    solver
        ``"auto"``, or ``"spiral"`` for the algorithm of Lu and Marcia.
    wavelet
        An orthonormal wavelet of PyWavelets, for ``method="wavelet"``.
    noise
        A `Noise`; ``Noise()`` is counts. Under the method ``"auto"``, ``"auto"`` is what `diagnose`
        finds, once for each channel. A named method takes counts. An offset stays in the image
        unless it is also the `background`.
    dispersion
        r, or ``math.inf`` for Poisson counts. ``"auto"`` estimates it where a `psf` or an
        `operator` tells it from fine texture. If the method and the noise are ``"auto"`` too, so do
        repeated frames, or an excess that is too large for texture.
    exposure, background
        One number, or one for each pixel. A background is modelled, never subtracted. With both
        `trials` and an `exposure`, as for a SPAD array and its flat field, x is the flux in photons
        a trial, and the probability is 1 − (1 − background)·exp(−exposure·(A x)).
    psf, boundary
        True convolution, centred at index ``size // 2`` and scaled to sum to 1. A number is a
        Gaussian's σ, in pixels. The scene is extended by ``"reflect"`` (c b a | a b c) or
        ``"zero"``. The method ``"auto"`` narrows a PSF that is wider than the data allow, and
        leaves out pixels that it could not have made, each with a warning.
    operator, shape
        A non-negative dense or sparse matrix or ``LinearOperator``, with a row for each count, and
        the shape of the image that it acts on.
    mask
        True where a pixel is to be ignored. Such pixels, and those with no trials or exposure, are
        filled from their neighbours, except by ``"l1"``, which leaves them dark.
    axes
        The one to three axes that form a signal; any others index independent signals. By default
        they are the last two, unless the last has at most 4 entries after two of at least 16: then
        it holds channels. An xarray's may be given by name. They default to its Y and X which, for
        ``"auto"``, are joined by its Z, or else its T.
    tol, max_iter
        A solve stops once its duality gap, as a fraction of the objective less that of a perfect
        fit, is below `tol`: by default 1e-5, or 1e-4 for ``"reweighted-tv"`` and 1e-3 for
        ``"auto"``. If `max_iter` comes first, a `ConvergenceWarning` says so.
    workers
        Threads; by default one for each core. The result is the same for any number.
    rng
        Seeds the choice of held-out counts.
    progress
        Show a progress bar on a terminal.
    callback
        Called with each signal's result so far, whenever its last solve checks its gap.

    Returns
    -------
    Reconstruction
        The image, its standard errors where they are known, and the settings that were used.

    Examples
    --------
    >>> scene = np.kron([[0.02, 0.1], [0.1, 0.02]], np.ones((32, 32)))
    >>> counts = np.random.default_rng(0).binomial(50, scene)
    >>> result = reconstruct(counts, 50)
    >>> bool(np.mean((result.image - scene) ** 2) < np.mean((counts / 50 - scene) ** 2) / 30)
    True
    >>> reconstruct([0, 0, 4, 4], method="log-tv", weight=1).image
    array([0.5, 0.5, 3.5, 3.5])
    """
    data, options = prepare_call(
        counts,
        trials,
        method=method,
        weight=weight,
        solver=solver,
        wavelet=wavelet,
        noise=noise,
        dispersion=dispersion,
        exposure=exposure,
        background=background,
        psf=psf,
        boundary=boundary,
        operator=operator,
        shape=shape,
        mask=mask,
        axes=axes,
        tol=tol,
        max_iter=max_iter,
        workers=workers,
        rng=rng,
    )
    if data.lazy and operator is None:
        from pybernstop.tiling import reconstruct_lazily

        result = reconstruct_lazily(data, options)
    else:
        result = _reconstruct_in_memory(data, options, progress, callback)
        if not result.converged:
            warn_unconverged(result.residual, options.control)
    if operator is not None:
        return result
    return replace(
        result,
        image=data.label_map(result.image),
        error=None if result.error is None else data.label_map(result.error),
        ignored=data.label_map(result.ignored, attributes=False),
    )


def prepare_call(
    counts: ArrayLike,
    trials: ArrayLike | None,
    *,
    method: str = "auto",
    weight: float | str = "auto",
    solver: str = "auto",
    wavelet: str = "db4",
    noise: Noise | str,
    dispersion: float | str,
    exposure: ArrayLike | None,
    background: ArrayLike,
    psf: ArrayLike | None,
    boundary: str,
    operator: Any,
    shape: int | Sequence[int] | None,
    mask: ArrayLike | None,
    axes: Axes,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    workers: int | None,
    rng: Seed,
) -> tuple[Prepared, Options]:
    """Check the arguments of `reconstruct`. `diagnose` takes those that have no default here."""
    check_choice("method", method, METHODS)
    check_choice("solver", solver, SOLVERS)
    check_choice("boundary", boundary, BOUNDARIES)
    if wavelet != "db4":  # the default needs no check, and so no import of PyWavelets
        check_wavelet(wavelet)
    if method == "wavelet":
        WaveletBasis(wavelet, (1,))  # refuses one that is not orthonormal before any work is done
    limits = as_solver_limits(_TOLERANCES[method] if tol is None else tol, max_iter)
    given_noise = as_noise(noise)
    given_weight = None if _is_auto("weight", weight) else as_number("weight", weight)
    given_dispersion = None if _is_auto("dispersion", dispersion) else as_dispersion(dispersion)
    used = {
        "trials": trials is not None,
        "weight": given_weight is not None,
        "solver": solver != "auto",
        "noise": given_noise not in (None, COUNTS),
        "dispersion": given_dispersion not in (None, math.inf),
        "exposure": exposure is not None,
        "background": "background" in METHODS[method] and bool(np.any(background)),
        "psf": psf is not None,
        "operator": operator is not None,
        "shape": shape is not None,
        "axes": axes is not None,
    }
    _check_pairings(method, {name for name in used if used[name]})

    data = prepare(
        counts,
        axes if operator is None else range(len(shape_of("counts", counts))),
        volume=wants_volume(psf, method),
        frames_first=method in ("auto", "learned") and psf is None and operator is None,
        noise=given_noise,
        trials=trials,
        exposure=exposure,
        background=background,
        mask=mask,
    )
    sides = data.stack.shape
    return data, Options(
        method=method,
        weight=given_weight,
        wavelet=wavelet,
        binomial=used["trials"],
        flux=used["trials"] and used["exposure"],
        noise=given_noise if trials is None else COUNTS,
        dispersion=given_dispersion if trials is None else math.inf,
        psf=None if psf is None else as_psf(data.match_psf(psf), len(sides), max(sides)),
        boundary=boundary,
        matrix=None if operator is None else as_matrix(operator, shape, data.stack.whole),
        letters=data.stack.letters,
        control=Control(*limits, count_workers(workers), solver=solver),
        seed=int(np.random.default_rng(rng).integers(2**63)),
    )


def _reconstruct_in_memory(
    data: Prepared, options: Options, progress: bool, callback: Callback | None
) -> Reconstruction:
    signals, stack = data.pixels(), data.stack
    if signals.ignored.flat[0] and signals.ignored.all():
        raise ValueError("mask leaves no pixel: True in it, or NaN in counts, marks one as ignored")
    with progress_bar(progress, stack.count, "signal") as bar:
        found = diagnose_signals(signals, stack, options)

        def run(index: tuple[int, ...], threads: int) -> Reconstruction:
            own = replace(options, control=replace(options.control, workers=threads))
            result = screen_and_fit(signals.part(index), found[index], own, None, callback, bar)
            bar.finish()
            return result

        results = stack.map(run, options.control.workers)
    if options.matrix is not None:  # one signal, whose image has a shape of its own
        return results[0]
    columns = {name: [getattr(result, name) for result in results] for name in MAPS}
    maps = {name: stack.join(c, c[0].dtype) for name, c in columns.items() if c[0] is not None}
    if not stack.outer:
        return replace(results[0], **maps)
    return Reconstruction(
        **maps, **{name: stack_fact(name, results, stack.outer) for name in FACTS}
    )


def _is_auto(name: str, value: object) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be a number or "auto", not {value!r}')
    return isinstance(value, str)


def _check_pairings(method: str, used: set[str]) -> None:
    """Refuse options that do not go together, saying what to change."""
    for option in sorted(used & METHODS[method]):
        others = ", ".join(
            f'"{name}"' for name, refused in METHODS.items() if option not in refused
        )
        what = {"weight": "numeric weight", "dispersion": "finite dispersion"}.get(option, option)
        raise ValueError(f'method "{method}" takes no {what}: use one of {others}')
    conflicts = {
        ("trials", "dispersion"): "binomial counts have no dispersion",
        ("trials", "noise"): "binomial counts have no gain, offset or read noise",
        ("psf", "operator"): "an operator includes any blur",
        ("operator", "axes"): "an operator sees all the counts as one signal",
    }
    for (one, other), reason in conflicts.items():
        if {one, other} <= used:
            raise ValueError(f"{reason}: give either {one} or {other}, not both")
    if {"trials", "exposure"} <= used and (method not in ("auto", "learned") or "operator" in used):
        raise ValueError(
            'trials with an exposure need the method "auto" or "learned", and no operator'
        )
    if "shape" in used and "operator" not in used:
        raise ValueError(
            "shape is that of the image under an operator: give one, or leave out shape"
        )
