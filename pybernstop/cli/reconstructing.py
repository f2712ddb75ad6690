"""The command that turns counts into an image."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import pybernstop as bs
from pybernstop import plots
from pybernstop._extras import import_extra
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.forward_model import load_operator, optics_options, take_psf
from pybernstop.cli.loading import (
    SETTINGS,
    Source,
    attach_names,
    choose_axes,
    load_model,
    name_unit,
    read_counts_and_trials,
)
from pybernstop.cli.parameters import (
    any_source,
    noise_options,
    number_or_auto,
    option,
    options_of,
    source,
    whole_numbers,
)
from pybernstop.cli.streaming import compute_into
from pybernstop.files.hyperstack import central_piece
from pybernstop.files.ome_zarr import is_zarr
from pybernstop.files.writing import SUFFIXES
from pybernstop.inputs.axes import default_axes, wants_volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METHODS_WITH_ERRORS = ("auto", "learned")
_PLOT_OPTIONS = ("exposure", "background", "psf", "boundary", "mask", "axes")


@click.command(cls=Command, writes=SUFFIXES, each="counts")
@click.argument("counts", type=any_source, nargs=-1, required=True)
@options_of(
    bs.reconstruct,
    trials=(),
    method=(str, "auto, learned, tv, log-tv, reweighted-tv, wavelet, l1 or patch."),
    weight=(number_or_auto, "Multiplies the penalty; more is smoother. A number needs a --method."),
    solver=(str, "auto or spiral."),
    wavelet=(str, "A PyWavelets name."),
    dispersion=(),
    exposure=(),
    background=(),
    psf=(),
    boundary=(),
    operator=(
        source,
        "A dense or sparse matrix: a row for each count and a column for each pixel.",
    ),
    shape=(whole_numbers, "The shape of the image that --operator acts on."),
    mask=(source, "1 where a pixel is to be ignored and filled from its neighbours."),
    axes=(),
    tol=(float, "The relative accuracy at which a solve stops."),
    max_iter=(int, "The most iterations of a solve."),
    workers=(),
    rng=(),
)
@noise_options
@option("photons", default=False)
@optics_options
@option("error", Path, "Also write each pixel's standard error to this file.")
@click.option("--scheduler", metavar="ADDRESS", help="Work on the Dask cluster at this address.")
def reconstruct(
    counts: Source,
    trials: float | Source | None,
    error: Path | None,
    scheduler: str | None,
    **options: Any,
) -> Outcome:
    """Turn COUNTS into an image.

    With trials, given or in the file, the image is a probability per pulse. Without them, or
    with an exposure as well, it is photons per unit exposure. The method auto joins Y and X with Z,
    or else with T, if the file records that axis's spacing. Channels and any other axes are
    reconstructed apart. An OME-Zarr is read and written a tile at a time, so it may be larger than
    memory.

    \b
    Examples:
      pybernstop reconstruct scan.ptu -o image.tif --error error.tif --plot image.png
      pybernstop reconstruct *.tif -o folder/
      pybernstop reconstruct big.zarr -o image.zarr
      pybernstop reconstruct frame.tif --gain 2.2 --offset 100 --read 3.3 --photons -o image.tif
      pybernstop reconstruct counts.csv --trials 200 -o image.tif
      pybernstop reconstruct data.mat:counts --psf data.mat:psf -o image.npy
      pybernstop reconstruct stack.tif --na 1.4 --wavelength 0.52 --pinhole 1 -o image.tif
      pybernstop reconstruct volume.tif --axes ZYX --method tv --weight 0.5 -o image.tif
    """
    measurement, pulses = read_counts_and_trials(counts, trials, lazy=options["operator"] is None)
    if scheduler and options["operator"] is not None:
        raise ValueError("an operator cannot be shared out over a cluster: leave out --scheduler")
    if scheduler:
        da = import_extra("dask.array", "dask", "--scheduler")
        measurement = replace(measurement, values=da.asarray(measurement.values))
    psf, remark = take_psf(options, measurement)
    same_grid = options["operator"] is None  # the image has the pixels of the counts
    if not same_grid:
        options["operator"] = load_operator(options["operator"])
    unit = name_unit(pulses if options["exposure"] is None else None, options["photons"])
    options = load_model(options, measurement) | {"psf": psf}
    if same_grid:
        volume = wants_volume(psf, options["method"])
        options["axes"] = choose_axes(measurement, options["axes"], volume=volume)
    has_errors = psf is None and same_grid and options["method"] in _METHODS_WITH_ERRORS
    if error is not None and not has_errors:
        raise ValueError("--error needs the method auto or learned, and no --psf or --operator")
    result = bs.reconstruct(attach_names(measurement), pulses, progress=True, **options)
    shape = result.image.shape
    lazy = not isinstance(measurement.values, np.ndarray)
    output = click.get_current_context().meta[SETTINGS]["output"]
    paths = {name: path for name, path in (("image", output), ("error", error)) if path}
    if lazy:
        result = compute_into(result, paths, measurement.calibration, scheduler, options["workers"])
    summary = {"shape": shape, "unit": unit, "axes": options["axes"]}
    text = f"Shape {shape}, in {unit}{remark}"
    if measurement.background is not None and options["background"] is measurement.background:
        text += f", less the file's background of {np.mean(measurement.background):.4g}"
    names = measurement.calibration.axes
    if len(names) == measurement.values.ndim > 2 and options["axes"]:
        text += f"; of the axes {names}, {''.join(names[i] for i in options['axes'])} make a signal"

    def save(_: Path) -> None:
        for name, path in paths.items():
            if not (lazy and is_zarr(path)):  # `compute_into` has written those
                bs.write(path, getattr(result, name), like=measurement if same_grid else None)

    def draw(axs: list[Axes]) -> None:
        if lazy:
            plane = (options["axes"] or default_axes(shape))[-2:]
            shown = {"counts": measurement} | {name: bs.read(path) for name, path in paths.items()}
            for ax, (name, image) in zip(axs, shown.items(), strict=True):
                piece = np.asarray(central_piece(image.values, plane))
                plots.plot_image(piece, ax=ax, title=f"{name}, in the middle")
        elif same_grid:
            model = {name: options[name] for name in _PLOT_OPTIONS}
            plots.plot_reconstruction(result, attach_names(measurement), pulses, axs=axs, **model)
        else:
            plots.plot_image(result.image, ax=axs[0], title="result", label=unit)

    panels = 3 + (pulses is not None) + (result.error is not None) if same_grid else 1
    grid = 1, 1 + len(paths) if lazy else panels
    return Outcome(summary | result.summary(), f"{text}\n{result}", save, draw, grid)
