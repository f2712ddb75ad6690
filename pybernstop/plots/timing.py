"""Lifetime as hue over intensity, with the phasor plot, and depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pybernstop._checks import Floats
from pybernstop.inputs.axes import image_axes
from pybernstop.inputs.preparation import axis_letters
from pybernstop.plots.axes import ensure_row
from pybernstop.plots.images import plot_image
from pybernstop.timing.histograms import find_percentiles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pybernstop import Depth, Lifetime

_LIFETIME_MAPS = "lifetime", "intensity", "real", "imag"


def plot_lifetime(
    found: Lifetime, *, unit: str = "ns", axs: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """The lifetime as hue and the intensity as brightness, and the phasors, on two axes.

    The phasors are calibrated with `found.instrument`, so that single exponentials lie on the
    semicircle. Of a stack, the middle image is shown.

    Returns
    -------
    sequence of Axes
        `axs`, or two new axes if it is None.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import lifetime
    >>> histograms = np.random.default_rng(0).poisson(np.exp(-np.arange(64) / 10), (16, 16, 64))
    >>> axs = plot_lifetime(lifetime(histograms, period=12.5), axs=Figure().subplots(1, 2))
    >>> axs[1].get_title()
    'phasor'
    """
    axs = ensure_row(axs, 2)
    maps = np.array([_put_image_last(getattr(found, name)) for name in _LIFETIME_MAPS])
    middle = tuple(length // 2 for length in maps.shape[1:-2])
    tau, photons, real, imag = maps[:, *middle]
    style = {"cmap": "turbo", "clim": _choose_limits(tau, photons), "interpolation": "nearest"}
    plot_image(tau, ax=axs[0], title=f"lifetime {list(middle) or ''}", label=unit, **style)
    if axs[0].images:  # black under a translucent hue is that hue, darkened
        axs[0].set_facecolor("black")
        axs[0].images[0].set_alpha(_scale_brightness(photons).squeeze())
    zero = np.nan_to_num(found.instrument[middle], nan=1)
    phasors = np.ravel((real + 1j * imag) * (1 / zero))
    known = np.isfinite(phasors)
    g, s, weights = phasors.real[known], phasors.imag[known], np.ravel(photons)[known]
    edges = np.linspace(-0.05, 1.05, 221), np.linspace(-0.05, 0.7, 151)
    axs[1].hist2d(g, s, edges, weights=weights, norm="symlog", cmin=1e-9, rasterized=True)
    circle = 0.5 + 0.5 * np.exp(1j * np.linspace(0, np.pi))
    axs[1].plot(circle.real, circle.imag, color="grey", linewidth=0.8)
    axs[1].set(xlabel="G", ylabel="S", title="phasor", aspect="equal")
    return axs


def plot_depth(
    found: Depth, *, unit: str = "m", axs: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """The depth, blank where there is no surface, and the signal, on two axes.

    Returns
    -------
    sequence of Axes
        `axs`, or two new axes if it is None.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import depth
    >>> echo = np.exp(-((np.arange(64) - 40) ** 2) / (2 * 1.7**2))
    >>> histograms = np.random.default_rng(0).poisson(echo + 0.1, (16, 16, 64))
    >>> plot_depth(depth(histograms, pulse=1.7), axs=Figure().subplots(1, 2))[0].get_title()
    'depth'
    """
    axs = ensure_row(axs, 2)
    depth, signal = _put_image_last(found.depth), _put_image_last(found.signal)
    plot_image(depth, ax=axs[0], title="depth", label=unit, cmap="viridis")
    plot_image(signal, ax=axs[1], title="signal", label="photons", cmap="gray", vmin=0)
    return axs


def _put_image_last(values: Floats) -> Floats:
    """A plain array, whose last two axes are those of the image if the axes have names."""
    axes = image_axes(axis_letters(values))
    return np.moveaxis(np.asarray(values), axes, (-2, -1)) if len(axes) > 1 else np.asarray(values)


def _choose_limits(tau: Floats, photons: Floats) -> tuple[float, float]:
    """The range of 96% of the photons, but at least ±10%, so that noise is not magnified."""
    low, median, high = np.nan_to_num(find_percentiles(tau, photons, [2, 50, 98]), nan=1)
    return min(low, 0.9 * median), max(high, 1.1 * median)


def _scale_brightness(photons: Floats) -> Floats:
    """From 0 to 1: the square root of the intensity, saturated in the brightest hundredth."""
    return np.asarray(np.sqrt(np.clip(photons / (np.percentile(photons, 99) or 1), 0, 1)))
