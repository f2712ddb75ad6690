"""The commands for histograms of arrival times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import pybernstop as bs
from pybernstop import plots
from pybernstop._warnings import warn
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.parameters import (
    Source,
    any_source,
    loaded,
    number_or_source,
    option,
    source,
    target,
    with_names,
)
from pybernstop.files.writing import SUFFIXES
from pybernstop.timing.histograms import percentiles

_METRES_PER_NS = 0.299792458 / 2  # there and back
_axis = option(
    "axis", int, "The axis of time. By default the one that the file names, or the last."
)


@click.command(cls=Command, writes=SUFFIXES, each="histograms")
@click.argument("histograms", type=any_source, nargs=-1, required=True)
@option("period", float, "The time between pulses, in ns. By default the file's.")
@option("bin_width", float, "In ns. By default the file's, or else the period over the bins.")
@option("response", source, "The measured instrument response. By default a Gaussian is fitted.")
@option("intensity", target, "Also write the photons in each pixel to this file.")
@option("real", target, "Also write the phasor's G, not calibrated, to this file.")
@option("imag", target, "Also write the phasor's S to this file.")
@_axis
@option("workers")
def lifetime(histograms: Source, axis: int | None, **options: Any) -> Outcome:
    """Find the mean fluorescence lifetime, in ns, from HISTOGRAMS of arrival times.

    \b
    Examples:
      pybernstop lifetime scan.ptu -o tau.tif --plot tau.png
      pybernstop lifetime decays.npy --period 12.5 -o tau.tif --real g.tif --imag s.tif
    """
    found, step = _read(histograms, axis)
    further = {name: options.pop(name) for name in ("intensity", "real", "imag")}
    own = {"period": found.period, "bin_width": step}
    options |= {name: value for name, value in own.items() if options[name] is None}
    if options["period"] is None:
        raise ValueError(f"{histograms.path} does not say what the period is: give --period")
    result = bs.lifetime(with_names(found), **loaded(options))
    return _outcome(result, ("lifetime", "intensity"), "ns", found, further, plots.plot_lifetime)


@click.command(cls=Command, writes=SUFFIXES, each="histograms")
@click.argument("histograms", type=any_source, nargs=-1, required=True)
@option("pulse", number_or_source, "A Gaussian pulse's sigma in bins, or its measured shape.")
@option("bin_width", float, "In metres. By default from the file, or else depth is in bins.")
@option("signal", target, "Also write the photons that each surface returns to this file.")
@_axis
@option("workers")
def depth(histograms: Source, axis: int | None, signal: Path | None, **options: Any) -> Outcome:
    """Find the depth, NaN where there is no surface, from a lidar's HISTOGRAMS.

    \b
    Examples:
      pybernstop depth scan.ptu --pulse 1.7 -o depth.tif --plot depth.png
      pybernstop depth returns.npy --pulse pulse.csv --bin-width 0.012 -o depth.tif
    """
    if options["pulse"] is None:
        raise click.UsageError("give --pulse: a sigma in bins, or a file with the pulse's shape")
    found, step = _read(histograms, axis)
    unit = "bins" if step is None and options["bin_width"] is None else "m"
    if options["bin_width"] is None:
        options["bin_width"] = 1.0 if step is None else step * _METRES_PER_NS
    result = bs.depth(with_names(found), progress=True, **loaded(options))
    return _outcome(result, ("depth", "signal"), unit, found, {"signal": signal}, plots.plot_depth)


def _read(histograms: Source, axis: int | None) -> tuple[bs.Measurement, float | None]:
    """The histograms, with time last, and the width of a bin in ns if the file gives it."""
    found = replace(histograms, name=histograms.name or "histograms").read()
    calibration = found.calibration
    axis = calibration.axes.find("H") if axis is None else axis
    values = np.moveaxis(found.values, axis, -1)
    others = "".join(a for i, a in enumerate(calibration.axes) if i != axis % values.ndim)
    # A stack's names and pixel size hold only if time was not what the file calls Y or X.
    fits = "H" in calibration.axes or {"Y", "X"} <= set(others)
    calibration = replace(calibration, axes=others + "H") if fits else bs.Calibration()
    step = calibration.steps.get("H", [None])[0]
    return replace(found, values=values, calibration=calibration), step


def _outcome(
    result: bs.Lifetime | bs.Depth,
    names: tuple[str, str],
    unit: str,
    found: bs.Measurement,
    further: dict[str, Path | None],
    plot: Callable[..., object],
) -> Outcome:
    """The outcome for a result's map of times and its map of photons, which have these `names`."""
    values, photons = (getattr(result, name) for name in names)
    low, median, high = percentiles(values, photons, [5, 50, 95])
    share = np.isfinite(values).mean()
    if not share:
        warn(f"the histograms show no {names[0]}: is time on --axis?")
    summary = {"shape": values.shape, "unit": unit, names[1]: photons.mean(), "found": share}
    summary[names[0]] = {"5%": low, "median": median, "95%": high}
    text = (
        f"Shape {values.shape}; {names[1]} {photons.mean():.3g} photons a pixel; {names[0]} in "
        f"{share:.0%} of the pixels\nMedian {median:.4g} {unit}; 90% of the photons from {low:.4g} "
        f"to {high:.4g}"
    )

    def save(output: Path) -> None:
        for name, path in {names[0]: output, **further}.items():
            if path is not None:
                bs.write(path, getattr(result, name), like=found.calibration.without("H"))

    return Outcome(summary, text, save, lambda axs: plot(result, unit=unit, axs=axs), (1, 2))
