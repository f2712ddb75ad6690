"""The axes to draw on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def ensure_axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    return ensure_row(None, 1)[0] if ax is None else ax


def ensure_row(axs: Sequence[Axes] | None, count: int) -> Sequence[Axes]:
    """The `count` given axes, or a row of so many on a new figure."""
    if axs is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(4.6 * count, 3.8), layout="constrained")
        return list(figure.subplots(1, count, squeeze=False)[0])
    if len(axs) != count:
        raise ValueError(f"axs must hold {count} axes, not {len(axs)}")
    return axs
