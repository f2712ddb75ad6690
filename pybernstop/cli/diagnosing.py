"""The command that reports the bad pixels and the noise of a file, and checks its PSF."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

import pybernstop as bs
from pybernstop import plots
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.forward_model import optics_options, take_psf
from pybernstop.cli.loading import (
    Source,
    attach_names,
    choose_axes,
    load_model,
    read_counts_and_trials,
)
from pybernstop.cli.parameters import noise_options, options_of, source
from pybernstop.files.writing import SUFFIXES
from pybernstop.inputs.axes import wants_volume


@click.command(cls=Command, writes=SUFFIXES, optional=True)
@click.argument("counts", type=source)
@options_of(
    bs.diagnose,
    trials=(),
    dispersion=(),
    exposure=(),
    background=(),
    psf=(),
    boundary=(),
    mask=(source, "1 where a pixel is to be ignored."),
    axes=(),
    workers=(),
)
@noise_options
@optics_options
def diagnose(counts: Source, trials: float | Source | None, **options: Any) -> Outcome:
    """Say what COUNTS show of their bad pixels, their noise and their PSF.

    These are the findings that reconstruct uses by default. The output is the mask of the pixels
    that are left out.

    \b
    Examples:
      pybernstop diagnose movie.tif --plot noise.png
      pybernstop diagnose frame.tif --psf bead.tif -o mask.tif
    """
    measurement, pulses = read_counts_and_trials(counts, trials, lazy=True)
    psf, _ = take_psf(options, measurement)
    options = load_model(options, measurement) | {"psf": psf}
    options["axes"] = choose_axes(measurement, options["axes"], volume=wants_volume(psf, "auto"))
    diagnosis = bs.diagnose(attach_names(measurement), pulses, **options)
    lines = [str(diagnosis)]
    if "noise" in diagnosis.options and not any(np.ndim(x) for _, x in diagnosis.noise.items()):
        flags = (f"--{name} {value:.6g}" for name, value in diagnosis.noise.items())
        lines.append(f"For other files from this detector, give {' '.join(flags)}")
    return Outcome(
        diagnosis.summary(),
        "\n".join(lines),
        lambda path: bs.write(path, diagnosis.mask.astype(np.uint8), like=measurement),
        lambda axs: plots.plot_diagnosis(diagnosis, axs=axs),
        (1, 2),
    )
