"""The front door from counts to an image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Seed, as_number, as_real, check_choice
from pybernstop._progress import progress_bar
from pybernstop._threads import count_workers
from pybernstop.recovery.job import Job
from pybernstop.recovery.methods import auto
from pybernstop.recovery.methods.method import Method
from pybernstop.recovery.methods.patch import Patch
from pybernstop.recovery.methods.penalised import TV, LogTV, Sparse, Wavelet
from pybernstop.recovery.methods.reweighted import ReweightedTV
from pybernstop.recovery.model.convolution import BOUNDARIES
from pybernstop.recovery.model.observation import (
    Pixels,
    as_dispersion,
    as_mask,
    as_matrix,
    as_pixels,
    as_psf,
)
from pybernstop.recovery.result import Reconstruction, stacked
from pybernstop.recovery.solvers.iteration import MAX_ITER, Control, warn_unconverged
from pybernstop.recovery.solvers.solve import SOLVERS
from pybernstop.recovery.solvers.wavelets import WaveletBasis
from pybernstop.recovery.stacks import Stack

METHODS: dict[str, type[Method]] = {
    "tv": TV,
    "log-tv": LogTV,
    "reweighted-tv": ReweightedTV,
    "wavelet": Wavelet,
    "l1": Sparse,
    "patch": Patch,
}


def reconstruct(
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    method: str = "auto",
    weight: float | str = "auto",
    solver: str = "auto",
    wavelet: str = "db4",
    dispersion: float | str = "auto",
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    operator: Any = None,
    shape: int | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    axes: int | Sequence[int] | None = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    workers: int | None = None,
    rng: Seed = 0,
    progress: bool = False,
    callback: Callable[[Reconstruction], object] | None = None,
) -> Reconstruction:
    """The best image of a scene from its photon counts.

    With `trials` the counts are binomial, with probability 1 − (1 − A x)(1 − background). Without,
    they have mean μ = exposure·(A x) + background and variance μ + μ²/dispersion. A is the `psf`,
    the `operator` or the identity. A named penalty gives the x ≥ 0 that minimises

        summed negative log-likelihood + weight·penalty(x).

    Parameters
    ----------
    counts
        Whole numbers. A Dask array gives a lazy result, made tile by tile.
    trials
        The pulses spent on each pixel, or one number for all. Any stopping rule may have set them.
    method
        ``"auto"`` blends several estimates, in the shares that best predict held-out counts.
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
    dispersion
        r, or ``math.inf`` for Poisson counts. ``"auto"`` estimates it where a `psf` or an
        `operator` tells it from fine texture, and otherwise takes Poisson.
    exposure, background
        One number, or one for each pixel. A background is modelled, never subtracted.
    psf, boundary
        True convolution, centred at index ``size // 2`` and scaled to sum to 1. The scene is
        extended by ``"reflect"`` (c b a | a b c) or ``"zero"``.
    operator, shape
        A non-negative dense or sparse matrix or ``LinearOperator``, with a row for each count, and
        the shape of the image that it acts on.
    mask
        True where a pixel is to be ignored. Such pixels, and those with no trials or exposure, are
        filled from their neighbours; ``"l1"`` leaves them dark, and ``"wavelet"`` dims wide holes.
    axes
        The one to three axes that form a signal; by default the last two. Any others index
        independent signals.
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
    check_choice("method", method, ("auto", *METHODS))
    check_choice("solver", solver, SOLVERS)
    check_choice("boundary", boundary, BOUNDARIES)
    chosen = None if method == "auto" else METHODS[method](solver, wavelet)
    if method == "wavelet":
        WaveletBasis(wavelet, (1,))
    if tol is None:
        tol = auto.TOL if chosen is None else chosen.tol
    job = Job(
        method,
        chosen,
        None if _is_auto("weight", weight) else as_number("weight", weight),
        None if _is_auto("dispersion", dispersion) else as_dispersion(dispersion),
        trials is not None,
        Control.checked(tol, max_iter, count_workers(workers)),
        int(np.random.default_rng(rng).integers(2**63)),
        boundary=boundary,
    )
    given = {"exposure": exposure, "psf": psf, "operator": operator, "shape": shape, "axes": axes}
    _check_pairings(job, solver, {name for name, value in given.items() if value is not None})
    if method == "log-tv" and np.any(background):
        raise ValueError('method "log-tv" takes no background: use "tv" or "reweighted-tv"')
    if trials is not None or (psf is None and operator is None):
        job = replace(job, dispersion=job.dispersion or math.inf)

    lazy = hasattr(counts, "__dask_graph__") and operator is None
    whole = np.shape(counts) if lazy else as_real("counts", counts).shape
    stack = Stack(whole, axes if operator is None else range(len(whole)))
    if operator is not None:
        job = replace(job, matrix=as_matrix(operator, shape, whole))
    if psf is not None:
        job = replace(job, psf=as_psf(psf, len(stack.shape)))
    if lazy:
        from pybernstop.recovery.lazy import reconstruct_lazily

        return reconstruct_lazily(job, stack, counts, trials, exposure, background, mask)

    if mask is not None and as_mask(mask, whole).all():
        raise ValueError("mask leaves no pixel: True marks a pixel to be ignored")
    signals = [stack.split(a) for a in as_pixels(counts, trials, exposure, background, mask)]
    with progress_bar(progress, stack.count, "signal") as bar:

        def run(index: tuple[int, ...], threads: int) -> Reconstruction:
            own = replace(job, control=replace(job.control, workers=threads))
            result = own.run(Pixels(*(values[index] for values in signals)), callback, bar)
            bar.finish()
            return result

        results = stack.map(run, job.control.workers)
    warn_unconverged([result.residual for result in results], job.control)
    images = [result.image for result in results]
    image = images[0] if operator is not None else stack.join(images, np.float64)
    return stacked(image, results, stack.outer)


def _is_auto(name: str, value: object) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be a number or "auto", not {value!r}')
    return isinstance(value, str)


def _check_pairings(job: Job, solver: str, given: set[str]) -> None:
    """Refuse options that do not go together, saying what to change."""
    overdispersed = job.dispersion not in (None, math.inf)
    blurred = bool(given & {"psf", "operator"})
    refusals = {
        'a numeric weight needs a named method, such as method="tv"': (
            job.method is None and job.weight is not None
        ),
        'solver "spiral" needs a penalty: name one, such as method="tv"': (
            solver == "spiral" and job.name in ("auto", "patch")
        ),
        f'method "{job.name}" takes no psf or operator: use "auto", "tv" or "reweighted-tv"': (
            blurred and job.name in ("log-tv", "patch")
        ),
        'method "log-tv" takes no finite dispersion: use "tv" or "reweighted-tv"': (
            overdispersed and job.name == "log-tv"
        ),
        "binomial counts have no dispersion: leave out either trials or dispersion": (
            overdispersed and job.binomial
        ),
        "trials are the exposure of binomial counts: leave out either trials or exposure": (
            job.binomial and "exposure" in given
        ),
        "give a psf or an operator, not both": given >= {"psf", "operator"},
        "an operator sees all the counts as one signal: leave out axes": (
            given >= {"operator", "axes"}
        ),
        "shape is that of the image under an operator: give one, or leave out shape": (
            "shape" in given and "operator" not in given
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(reason)
