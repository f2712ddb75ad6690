"""A comparison that needs no data: three ways to spend the same pulses on a phantom."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import pybernstop as bs
from pybernstop import plots
from pybernstop._checks import Floats, Integers
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.parameters import option

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The scene and the prior of Medin, Murray-Bruce and Goyal's Table 1.
_DARKEST, _RANGE, _PRIOR = 0.001, 0.1, bs.Beta(2, 152)


@click.command(cls=Command, figure="demo.png")
@option("budget", float, "Mean trials a pixel.", 58)
@option("size", click.IntRange(8, 4096), "The phantom's width in pixels.", 100)
@option("method", str, "The method of all three reconstructions.", "auto")
@option("rng", default=0)
@option("workers")
def demo(budget: float, size: int, method: str, rng: int, workers: int | None) -> Outcome:
    """Compare fixed dwell, the optimal rule and Scan.

    All three spend the same number of pulses on a phantom and are reconstructed alike. The figure
    shows the truth, the images and where the pulses went.

    \b
    Examples:
      pybernstop demo -o demo
      pybernstop demo -o demo --budget 196 --method tv
    """
    scene = _DARKEST + _RANGE * bs.shepp_logan(size)
    runs = _simulate_strategies(scene, budget, np.random.default_rng(rng), workers)
    images = {
        name: bs.reconstruct(*run, method=method, workers=workers, progress=True).image
        for name, run in runs.items()
    }
    errors = {name: float(np.mean((image - scene) ** 2)) for name, image in images.items()}
    gains = {name: 10 * math.log10(errors["fixed"] / error) for name, error in errors.items()}
    spent = {name: float(trials.mean()) for name, (_, trials) in runs.items()}
    lines = [f"{'':<14}{'trials a pixel':>14}{'MSE':>12}{'gain':>11}"] + [
        f"{plots.STRATEGIES[name]:<14}{spent[name]:14.2f}{errors[name]:12.2e}{gain:+8.2f} dB"
        for name, gain in gains.items()
    ]

    def draw(axs: list[Axes]) -> None:
        signal: dict[str, Any] = {"label": "probability per pulse", "vmin": 0, "vmax": scene.max()}
        most = max(trials.max() for _, trials in runs.values())
        dwell: dict[str, Any] = {"label": "trials", "cmap": "viridis", "vmin": 0, "vmax": most}
        plots.plot_image(scene, ax=axs[0], title="truth", **signal)
        axs[4].axis("off")
        for (name, (_, trials)), above, below in zip(runs.items(), axs[1:4], axs[5:], strict=True):
            title = f"{plots.STRATEGIES[name]}: MSE {errors[name]:.2e}, {gains[name]:+.1f} dB"
            plots.plot_image(images[name], ax=above, title=title, **signal)
            plots.plot_image(trials, ax=below, title=f"{spent[name]:.1f} trials a pixel", **dwell)

    summary = {"trials": spent, "errors": errors, "gains": gains}
    return Outcome(summary, "\n".join(lines), draw=draw, panels=(2, 4))


def _simulate_strategies(
    scene: Floats, budget: float, rng: np.random.Generator, workers: int | None
) -> dict[str, tuple[Integers, Integers]]:
    """The counts and trials of each strategy.

    The optimal rule meets its budget only on average, so the other two get what it really spent.
    """
    rule = bs.design(_PRIOR, budget, scene=scene)
    stopped = bs.simulate(rule, scene, rng=rng, workers=workers)
    spent = float(stopped[1].mean())
    fixed = bs.simulate(bs.Rule.fixed(spent), scene, rng=rng, workers=workers)
    scan = bs.Scan(scene.shape, spent, workers=workers)
    while (trials := scan.ask()) is not None:
        scan.tell(rng.binomial(trials, scene), trials)
    return {"fixed": fixed, "optimal": stopped, "scan": (scan.counts, scan.trials)}
