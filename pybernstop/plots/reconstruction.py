"""A reconstruction beside its counts and its residuals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import as_mask
from pybernstop.inputs.preparation import Axes as SignalAxes
from pybernstop.inputs.preparation import match_axes, prepare
from pybernstop.model.convolution import Convolution
from pybernstop.model.observation import observe
from pybernstop.model.operators import Identity, Operator
from pybernstop.plots.axes import ensure_row
from pybernstop.plots.images import plot_counts, plot_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pybernstop import Reconstruction


def plot_reconstruction(
    result: Reconstruction,
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    mask: ArrayLike | None = None,
    axes: SignalAxes = None,
    axs: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """The counts, the dwell map if there are trials, the result, the residuals and the error.

    The residuals are the counts less their fitted mean, in standard deviations: a good fit leaves
    only noise. Of a stack, the first signal is shown.

    Parameters
    ----------
    result
        What `reconstruct` returned.
    counts, trials, exposure, background, psf, boundary, mask, axes
        The arguments that `reconstruct` had. The PSF that is used is the result's own.
    axs
        Three axes to draw on, or four with trials, and one more to show the error map. By default a
        new figure is made.

    Returns
    -------
    sequence of Axes
        The axes that were drawn on, in that order.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import reconstruct
    >>> counts = np.random.default_rng(0).poisson(5, (20, 20))
    >>> result = reconstruct(counts, method="tv", weight=1)
    >>> axs = plot_reconstruction(result, counts, axs=Figure().subplots(1, 3))
    >>> axs[-1].get_title()
    'residuals'
    """
    result = result.compute()
    needed = 3 if trials is None else 4
    with_error = result.error is not None and (axs is None or len(axs) > needed)
    axs = ensure_row(axs, needed + with_error)
    masked = as_mask(match_axes("mask", mask, counts), result.image.shape)
    left_out = np.asarray(result.ignored) | masked
    prepared = prepare(
        counts,
        axes,
        volume=result.image.ndim - np.ndim(result.converged) == 3,
        noise=np.asarray(result.noise).flat[0],
        trials=trials,
        exposure=exposure,
        background=background,
        mask=left_out,
    )
    stack = prepared.stack
    first = (0,) * len(stack.outer)
    pixels = prepared.pixels().part(first)
    image = np.array(stack.split(result.image)[first], float, order="C")
    operator: Operator = Identity(image.shape)
    if result.psf is not None:
        operator = Convolution(np.asarray(result.psf)[first], image.shape, boundary)
    model = observe(pixels, trials is not None, operator)
    data = replace(model.likelihood, dispersion=float(np.asarray(result.dispersion)[first]))
    signal = operator.forward((image - model.floor) / model.unit)
    if flux := trials is not None and exposure is not None:  # then `gain` is a trial's exposure
        signal = -np.expm1(-pixels.gain * signal)
    variance = np.maximum(data.sensitivity * data.unit_variance(signal), 1e-12)
    residuals = (data.counts - data.mean(signal)) / np.sqrt(variance)
    seen, residuals = (
        np.ma.masked_where(pixels.exposure == 0, v) for v in (pixels.counts, residuals)
    )
    plot_counts(seen, None if trials is None else pixels.exposure, axs=axs[: needed - 2])
    title = f"result ({np.ravel(result.method)[0]})" + (f" {list(first)}" if first else "")
    unit = "counts per unit exposure" if trials is None or flux else "probability per pulse"
    plot_image(image, ax=axs[needed - 2], title=title, label=unit)
    style: dict[str, Any] = {"cmap": "RdBu_r", "clim": (-4, 4), "interpolation": "nearest"}
    plot_image(
        residuals, ax=axs[needed - 1], title="residuals", label="standard deviations", **style
    )
    if with_error and result.error is not None:
        plot_image(stack.split(result.error)[first], ax=axs[-1], title="standard error", label=unit)
    return axs
