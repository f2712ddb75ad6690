"""The command that says whether adaptive acquisition is worth it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import pybernstop as bs
from pybernstop import plots
from pybernstop._atomic import atomic_write
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.loading import Source, read_pilot
from pybernstop.cli.parameters import option, source, whole_numbers
from pybernstop.cli.record import as_json


@click.command(cls=Command, writes=[".json"], optional=True)
@click.argument("pilot", type=source)
@option("trials")
@option("budget", float, "The mean cost of a pixel at which to compare. By default, the pilot's.")
@option("target", float, "Also say what budget gives this RMS error, over the image's RMS.")
@option("detection_cost", default=0)
@option("max_trials")
@option("block", whole_numbers, "The shape of the groups of pixels that must share a dwell.", 1)
@option("burst", int, "Every dwell is a multiple of this many trials.", 1)
@option("background", float, "The probability of a stray detection, if the file has none.", 0)
@option("rng", default=0)
@option("workers")
def plan(pilot: Source, trials: float | Source | None, **options: Any) -> Outcome:
    """Predict from a PILOT scan what adaptation would gain.

    It compares fixed dwell, stopping at a number of detections, the optimal rule and Scan, at equal
    cost on this sample.

    \b
    Examples:
      pybernstop plan pilot.ptu --budget 24 --plot plan.png
      pybernstop plan pilot.ptu --block 1,64 --burst 16
      pybernstop plan pilot.ptu --target 0.05
      pybernstop plan pilot.tif --trials 200 --detection-cost 30 --json
    """
    options |= read_pilot(pilot, trials, options["background"])
    sides = options.pop("block")
    block = sides if len(sides) > 1 else sides[0]
    forecast = bs.plan(block=block, progress=True, **options)

    def save(path: Path) -> None:
        with atomic_write(path) as stream:
            stream.write(as_json(forecast.summary()).encode())

    return Outcome(
        forecast.summary(),
        str(forecast),
        save,
        lambda axs: plots.plot_forecast(forecast, ax=axs[0]),
    )
