"""The command that gives the mean of each labelled region."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

import pybernstop as bs
from pybernstop import plots
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.loading import (
    Source,
    attach_names,
    load_model,
    name_unit,
    read_counts_and_trials,
)
from pybernstop.cli.parameters import noise_options, option, options_of, source
from pybernstop.cli.table import format_table, join_regions, load_labels
from pybernstop.files.tables import tabulate_regions, write_table
from pybernstop.inputs.labels import name_frame_axes


@click.command(cls=Command, writes=(".csv",), optional=True)
@click.argument("counts", type=source)
@click.argument("labels", type=source)
@options_of(
    bs.measure,
    trials=(),
    exposure=(),
    background=(),
    dispersion=(),
    mask=(source, "1 where a pixel is to be ignored."),
    workers=(),
)
@noise_options
@option("photons", default=False)
@option("level", float, "The confidence level of the intervals.", 0.95)
def measure(
    counts: Source, labels: Source, trials: float | Source | None, level: float, **options: Any
) -> Outcome:
    """Measure the mean of COUNTS in each region of LABELS, with its error and interval.

    LABELS has 1, 2, ... in the regions and 0 elsewhere, or is ImageJ's .roi or RoiSet.zip. Each
    frame of a stack is measured separately. The means come from the counts themselves: do not give
    a reconstructed image.

    \b
    Examples:
      pybernstop measure scan.ptu cells.tif
      pybernstop measure movie.tif RoiSet.zip -o table.csv
      pybernstop measure frame.tif cells.tif --gain 2.2 --offset 100 --read 3 --photons -o table.csv
    """
    found, pulses = read_counts_and_trials(counts, trials)
    values = attach_names(found)
    layers, names = load_labels(labels, found)
    unit = name_unit(pulses, options["photons"])
    options = load_model(options, found)
    regions = join_regions([bs.measure(values, layer, pulses, **options) for layer in layers])
    outer_letters = name_frame_axes(layers[0], values)
    table = tabulate_regions(regions, level, outer_letters, found.calibration, names)
    noise, dispersion = np.asarray(regions.noise), np.asarray(regions.dispersion)
    lines = [format_table(table), f"In {unit}, with {100 * level:g}% intervals"]
    if pulses is None:
        lines[-1] += f"; {noise.flat[0]}, dispersion {dispersion.flat[0]:.4g}"
        lines[-1] += " in the first signal" * (noise.size > 1)
    noises = np.frompyfunc(bs.Noise.summary, 1, 1)(noise)
    return Outcome(
        {"unit": unit, "level": level, **table, "dispersion": regions.dispersion, "noise": noises},
        "\n".join(lines),
        lambda path: write_table(path, table),
        lambda axs: plots.plot_regions(regions, level=level, label=unit, ax=axs[0]),
    )
