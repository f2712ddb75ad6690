"""Images, and maps of counts and dwell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import as_real, mask_of
from pybernstop.plots.axes import ensure_axes, ensure_row

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_image(
    values: ArrayLike, *, ax: Axes | None = None, title: str = "", label: str = "", **style: Any
) -> Axes:
    """An image with a colour bar called `label`, or a line for one dimension.

    Of a volume or a stack it shows the middle plane. `style` goes to ``imshow``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = plot_image([[1, 2], [3, 4]], label="counts", ax=Figure().subplots())
    >>> ax.images[0].colorbar.ax.get_ylabel()
    'counts'
    """
    ax = ensure_axes(ax)
    shown = np.ma.masked_array(as_real("values", values), mask_of(values)).squeeze()
    if middle := tuple(length // 2 for length in shown.shape[:-2]):
        shown, title = shown[middle], f"{title} {list(middle)}"
    # Titles are often file names, in which a dollar sign does not begin a formula.
    ax.set_title(title, parse_math=False)
    if shown.ndim < 2:
        ax.plot(shown.ravel(), drawstyle="steps-mid", linewidth=0.8)
        ax.set_ylabel(label, parse_math=False)
        return ax
    picture = ax.imshow(shown, **{"cmap": "magma", **style})
    bar = ax.figure.colorbar(picture, cax=ax.inset_axes((1.03, 0, 0.05, 1)))
    bar.set_label(label, parse_math=False)
    return ax


def plot_counts(
    counts: ArrayLike, trials: ArrayLike | None = None, *, axs: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """The counts and, if there are `trials`, the dwell map, on one or two axes.

    Returns
    -------
    sequence of matplotlib.axes.Axes
        The axes of the counts and, with `trials`, those of the dwell.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> axs = plot_counts([[0, 2], [1, 1]], [[9, 4], [5, 7]], axs=Figure().subplots(1, 2))
    >>> [ax.get_title() for ax in axs]
    ['counts', 'dwell']
    """
    axs = ensure_row(axs, 1 if trials is None else 2)
    plot_image(counts, ax=axs[0], title="counts", label="detections")
    if trials is not None:
        dwell = np.broadcast_to(trials, np.shape(counts))
        plot_image(dwell, ax=axs[1], title="dwell", label="trials", cmap="viridis", vmin=0)
    return axs
