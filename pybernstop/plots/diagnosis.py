"""The evidence for a diagnosis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pybernstop.inputs.axes import default_axes
from pybernstop.plots.axes import ensure_row
from pybernstop.plots.images import plot_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pybernstop import Diagnosis


def plot_diagnosis(found: Diagnosis, *, axs: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """The measured variance against the mean, with the model's curve; and the pixels left out.

    Each channel has a colour of its own. A dashed curve is the diagnosis's `alternative`.

    Parameters
    ----------
    found
        The result of `diagnose`.
    axs
        Two axes to draw on. By default a new figure is made.

    Returns
    -------
    sequence of Axes
        That of the noise, and that of the pixels left out.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import diagnose
    >>> counts = np.random.default_rng(0).poisson(np.linspace(1, 30, 64), (64, 64))
    >>> axs = plot_diagnosis(diagnose(counts), axs=Figure().subplots(1, 2))
    >>> [ax.get_title() for ax in axs]
    ['noise', 'pixels left out']
    """
    axs = ensure_row(axs, 2)
    channels = [channel for channel in found.channels or [found] if channel.mean.size]
    for number, channel in enumerate(channels):
        mean = np.linspace(channel.mean.min(), channel.mean.max())
        axs[0].plot(channel.mean, channel.variance, f"C{number}o")
        used: dict[str, Any] = {"noise": channel.noise, "dispersion": channel.dispersion}
        models = {"-": used}
        if channel.alternative:
            models["--"] = used | channel.alternative
        for style, model in models.items():
            noise, r = model["noise"], model["dispersion"]
            variance = noise.variance(mean) + (mean - noise.offset) ** 2 / r
            label = f"{noise}" + f", dispersion {r:.3g}" * bool(np.isfinite(r))
            axs[0].plot(mean, variance, f"C{number}{style}", label=label)
    if 0 < len(axs[0].lines) <= 12:  # a longer legend would hide the curves
        axs[0].legend(fontsize="small")
    axs[0].set(title="noise", xlabel="mean", ylabel="variance of one pixel")
    mask: Any = found.mask.data if hasattr(found.mask, "dims") else found.mask
    frames = tuple(set(range(found.mask.ndim)) - set(default_axes(found.mask.shape)))
    fraction = np.asarray(np.mean(mask, axis=frames))
    plot_image(
        fraction, ax=axs[1], title="pixels left out", label="fraction of the frames", vmin=0, vmax=1
    )
    return axs
