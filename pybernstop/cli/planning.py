"""The command that says whether adaptive acquisition is worth it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

import pybernstop as bs
from pybernstop import plots
from pybernstop._atomic import atomic_write
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.parameters import Source, counts_and_trials, option, source
from pybernstop.cli.record import as_json


@click.command(cls=Command, writes=[".json"], optional=True)
@click.argument("pilot", type=source)
@option("trials")
@option("budget", float, "The mean cost of a pixel at which to compare. By default, the pilot's.")
@option("detection_cost", default=0)
@option("max_trials")
@option("background", float, "The probability of a detection without any signal.", 0)
@option("rng", default=0)
@option("workers")
def plan(pilot: Source, trials: float | Source | None, **options: Any) -> Outcome:
    """Predict from a PILOT scan what adaptation would gain.

    It compares fixed dwell, stopping at a number of detections, the optimal rule and Scan, at equal
    cost on this sample.

    \b
    Examples:
      pybernstop plan pilot.ptu --budget 24 --plot plan.png
      pybernstop plan pilot.tif --trials 200 --detection-cost 30 --json
    """
    counts, pulses = counts_and_trials(pilot, trials, required=True)
    forecast = bs.plan(counts.values, pulses, progress=True, **options)
    labels = {**plots.STRATEGIES, "until_detections": f"until detection {forecast.detections}"}
    lines = [f"Predicted gain over fixed dwell, at a budget of {forecast.budget:.6g}:"]
    for name, gain in forecast.gains.items():
        worth = "cannot meet this budget" if math.isnan(gain) else f"{gain:+6.2f} dB"
        lines.append(f"  {labels[name]:<22}{worth}")

    def save(path: Path) -> None:
        with atomic_write(path) as stream:
            stream.write(as_json(forecast.summary()).encode())

    text = "\n".join([*lines, forecast.verdict])
    return Outcome(
        forecast.summary(), text, save, lambda axs: plots.plot_forecast(forecast, ax=axs[0])
    )
