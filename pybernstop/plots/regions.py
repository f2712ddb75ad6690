"""The means of labelled regions, with their intervals."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pybernstop.plots.axes import ensure_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pybernstop import Regions


def plot_regions(
    regions: Regions, *, level: float = 0.95, label: str = "mean", ax: Axes | None = None
) -> Axes:
    """Each region's mean and interval, against its label or, for a stack, against the frame.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import measure
    >>> plot_regions(measure([3, 5, 40], [1, 1, 2]), ax=Figure().subplots()).get_xlabel()
    'region'
    """
    ax = ensure_axes(ax)
    count = regions.mean.shape[-1]
    mean, lower, upper = (x.reshape(-1, count) for x in (regions.mean, *regions.interval(level)))
    if len(mean) == 1:
        bars = np.abs([mean[0] - lower[0], upper[0] - mean[0]])
        ax.errorbar(np.arange(count) + 1, mean[0], bars, fmt="o", capsize=3)
    else:
        for index in np.flatnonzero(np.isfinite(mean).any(axis=0)):
            ax.plot(mean[:, index], label=f"region {index + 1}")
            ax.fill_between(range(len(mean)), lower[:, index], upper[:, index], alpha=0.25)
        if count <= 10:
            ax.legend()
    ax.locator_params("x", integer=True)
    ax.set(xlabel="region" if len(mean) == 1 else "frame", ylabel=label)
    ax.set_title(f"means, with {100 * level:g}% intervals")
    return ax
