"""The proximal operator of total variation, as a public function."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, as_number, as_real, as_solver_limits, mask_of, require
from pybernstop._threads import count_workers
from pybernstop.inputs.preparation import Axes, prepare
from pybernstop.model.likelihoods import LeastSquares
from pybernstop.model.operators import Identity
from pybernstop.solvers import denoising
from pybernstop.solvers.grid import Grid
from pybernstop.solvers.iteration import MAX_ITER, Control, warn_unconverged
from pybernstop.solvers.penalties import TotalVariation
from pybernstop.solvers.problem import Problem
from pybernstop.solvers.solve import solve


def prox_tv(
    y: ArrayLike,
    weight: float,
    *,
    axes: Axes = None,
    tol: float = 1e-6,
    max_iter: int = MAX_ITER,
    workers: int | None = None,
) -> Floats:
    """The x that minimises F(x) = ½‖x − y‖² + weight·TV(x).

    TV is anisotropic: the sum of the absolute differences between neighbours along the `axes`. A
    line is solved exactly; an image or a volume iteratively, until the duality gap meets `tol`.

    Parameters
    ----------
    y
        Finite numbers. Masked entries carry no weight, and are filled from their neighbours.
    weight
        Larger is smoother; 0 returns a copy of `y`.
    axes
        The one to three axes that form a signal; by default the last two, or those before a last
        axis of channels, as in `reconstruct`. Any others index independent signals.
    tol
        A bound on (F − F*)/F*.
    max_iter
        If it is reached first, a `ConvergenceWarning` says so.
    workers
        Threads; by default one for each core. The result is the same for any number.

    Returns
    -------
    x
        float32 if `y` is, and otherwise float64. An xarray gives an xarray.

    Examples
    --------
    >>> prox_tv([0, 0, 4, 4], 1.0)
    array([0.5, 0.5, 3.5, 3.5])
    """
    data, masked = as_real("y", y), mask_of(y)
    prepared = prepare(y, axes)
    require("y", data, np.isfinite(data), "finite")
    weight = as_number("weight", weight)
    control = Control(*as_solver_limits(tol, max_iter), count_workers(workers))
    stack = prepared.stack
    grid = Grid(stack.shape)
    dtype = np.float32 if data.dtype.kind == "f" and data.itemsize == 4 else np.float64
    if len(grid.strides) == 1 and weight > 0 and not masked.any():
        lines = stack.split(data).reshape(-1, math.prod(stack.shape))
        return prepared.label_map(stack.join(denoising.denoise_lines(lines, 1.0, weight), dtype))
    signals, masks = stack.split(data), stack.split(masked)

    def denoise(index: tuple[int, ...], threads: int) -> tuple[Floats, float]:
        signal, own = signals[index], control.with_workers(threads)
        if not (masked.any() and masks[index].any()):
            solution = denoising.denoise_tv(signal, 1.0, weight, grid, own)
            return solution.image, solution.residual
        # The general solver requires x ≥ 0, so the signal is shifted to have a minimum of 0.
        lowest, seen = float(signal.min()), 1.0 - masks[index]
        term = LeastSquares(seen * (signal.astype(float) - lowest), seen)
        penalty = TotalVariation(stack.shape)
        solution = solve(Problem(term, Identity(stack.shape), penalty, weight), own)
        return solution.image + lowest, solution.residual

    images, residuals = zip(*stack.map(denoise, control.workers), strict=True)
    warn_unconverged(residuals, control)
    return prepared.label_map(stack.join(images, dtype))
