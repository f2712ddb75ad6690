"""The commands for histograms of arrival times."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import pybernstop as bs
from pybernstop import plots
from pybernstop._warnings import warn
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.loading import Source, attach_names, load_trials
from pybernstop.cli.parameters import any_source, number_or_source, option, source
from pybernstop.cli.table import format_table, join_regions, load_labels
from pybernstop.files.tables import tabulate_regions, write_table
from pybernstop.files.writing import SUFFIXES
from pybernstop.inputs.labels import name_frame_axes
from pybernstop.timing.histograms import find_percentiles

_METRES_PER_NS = 0.299792458 / 2  # half the speed of light, which goes there and back
_axis = option(
    "axis", int, "The axis of time. By default the one that the file names, or the last."
)
_trials = option(
    "trials",
    number_or_source,
    "Pulses for each pixel, if each gives at most one photon. By default, those in the file.",
)
_efficiency = option("efficiency", source, "The relative width of each bin.")


@click.command(cls=Command, writes=SUFFIXES, each="histograms")
@click.argument("histograms", type=any_source, nargs=-1, required=True)
@option("period", float, "The time between pulses, in ns. By default the file's.")
@option("bin_width", float, "In ns. By default the file's, or else the period over the bins.")
@option("response", source, "The measured instrument response. By default a Gaussian is fitted.")
@option("reference", float, "The lifetime, in ns, of the dye that gave the response.", 0.0)
@_trials
@_efficiency
@option("labels", source, "1, 2, ... in the regions and 0 elsewhere, or ImageJ's ROIs.")
@option("table", Path, "Also write each region's mean lifetime to this .csv file.")
@option("level", float, "The confidence level of the regions' intervals.", 0.95)
@option("error", Path, "Also write the lifetime's standard error to this file.")
@option("intensity", Path, "Also write the photons in each pixel to this file.")
@option("real", Path, "Also write the phasor's G, not calibrated, to this file.")
@option("imag", Path, "Also write the phasor's S to this file.")
@_axis
@option("workers")
def lifetime(
    histograms: Source, labels: Source | None, table: Path | None, level: float, **options: Any
) -> Outcome:
    """Find the mean fluorescence lifetime, in ns, from HISTOGRAMS of arrival times.

    \b
    Examples:
      pybernstop lifetime scan.ptu -o tau.tif --plot tau.png
      pybernstop lifetime scan.sdt -o tau.tif --labels RoiSet.zip --table cells.csv
      pybernstop lifetime decays.npy --period 12.5 -o tau.tif --real g.tif --imag s.tif
    """
    if table and not labels:
        raise click.UsageError("--table has a row for each region: give --labels")
    found, pixels, step = _read_histograms(histograms, options)
    extra_paths = {name: options.pop(name) for name in ("error", "intensity", "real", "imag")}
    own = {"period": found.period, "bin_width": step}
    options |= {name: value for name, value in own.items() if options[name] is None}
    if options["period"] is None:
        raise ValueError(f"{histograms.path} does not say what the period is: give --period")
    step = options["bin_width"] or options["period"] / found.values.shape[-1]
    options |= {name: _read_curve(options[name], step) for name in ("response", "efficiency")}
    layers, names = load_labels(labels, pixels) if labels else ([None], [])
    results = [bs.lifetime(attach_names(found), labels=x, progress=True, **options) for x in layers]
    outcome = _make_outcome(results[0], "intensity", "ns", "pixel", pixels, extra_paths)
    if not labels:
        return outcome

    regions = join_regions([x.regions for x in results if x.regions])
    outer_letters = name_frame_axes(layers[0], attach_names(pixels))
    rows = tabulate_regions(regions, level, outer_letters, found.calibration, names)

    def save(output: Path) -> None:
        assert outcome.save is not None
        outcome.save(output)
        if table:
            write_table(table, rows)

    text = f"{outcome.text}\n{format_table(rows)}\nIn ns, with {100 * level:g}% intervals"
    summary = {**outcome.summary, "level": level, "regions": rows}
    return replace(outcome, summary=summary, text=text, save=save)


@click.command(cls=Command, writes=SUFFIXES, each="histograms")
@click.argument("histograms", type=any_source, nargs=-1, required=True)
@option("pulse", number_or_source, "A Gaussian pulse's sigma in bins, or its measured shape.")
@option("bin_width", float, "In metres. By default from the file, or else depth is in bins.")
@_trials
@_efficiency
@option("error", Path, "Also write the depth's standard error to this file.")
@option("signal", Path, "Also write the photons that each surface returns to this file.")
@_axis
@option("workers")
def depth(histograms: Source, **options: Any) -> Outcome:
    """Find the depth, NaN where there is no surface, from a lidar's HISTOGRAMS.

    \b
    Examples:
      pybernstop depth scan.ptu --pulse 1.7 -o depth.tif --plot depth.png
      pybernstop depth returns.npy --pulse pulse.csv --bin-width 0.012 --trials 1000 -o depth.tif
    """
    if options["pulse"] is None:
        raise click.UsageError("give --pulse: a sigma in bins, or a file with the pulse's shape")
    found, pixels, step = _read_histograms(histograms, options)
    extra_paths = {name: options.pop(name) for name in ("error", "signal")}
    unit = "bins" if step is None and options["bin_width"] is None else "m"
    if options["bin_width"] is None:
        options["bin_width"] = 1.0 if step is None else step * _METRES_PER_NS
    step = None if unit == "bins" else options["bin_width"] / _METRES_PER_NS
    options |= {name: _read_curve(options[name], step) for name in ("pulse", "efficiency")}
    result = bs.depth(attach_names(found), progress=True, **options)
    per = "pixel" if options["trials"] is None else "pulse"
    return _make_outcome(result, "signal", unit, per, pixels, extra_paths)


def _read_histograms(
    histograms: Source, options: dict[str, Any]
) -> tuple[bs.Measurement, bs.Measurement, float | None]:
    """The histograms with time last, their first bin, and a bin's width in ns if the file has it.

    This also changes the `options`: it removes the axis, and loads the trials.
    """
    found = replace(histograms, name=histograms.name or "histograms").read()
    calibration = found.calibration
    axis = options.pop("axis")
    axis = calibration.axes.find("H") if axis is None else axis
    values = np.moveaxis(found.values, axis, -1)
    others = "".join(a for i, a in enumerate(calibration.axes) if i != axis % values.ndim)
    # A stack's names and pixel size hold only if time was not what the file calls Y or X.
    fits = "H" in calibration.axes or {"Y", "X"} <= set(others)
    calibration = replace(calibration, axes=others + "H") if fits else bs.Calibration()
    pixels = replace(found, values=values[..., 0], calibration=calibration.without("H"))
    if options["trials"] is not None:
        options["trials"] = load_trials(options["trials"], pixels)
    elif getattr(found.trials, "shape", ()) in ((), pixels.values.shape):
        # Trials for each bin are not used: they are not those of a first-photon detector.
        options["trials"] = found.trials
    step = calibration.steps.get("H", [None])[0]
    return replace(found, values=values, calibration=calibration), pixels, step


def _read_curve(given: Source | float | None, step: float | None) -> Any:
    """A file's histogram, summed over any pixels, and brought to bins of `step` ns."""
    if not isinstance(given, Source):
        return given
    found = replace(given, name=given.name or "histograms").read()
    axes = found.calibration.axes
    own = found.calibration.steps.get("H", [step])[0]
    pixels = tuple(axis for axis, letter in enumerate(axes) if letter in "YX" and "H" in axes)
    curve = found.values.sum(pixels, float).squeeze()
    if not (step and own) or curve.ndim != 1 or abs(own / step - 1) * len(curve) < 0.5:
        return curve
    # The bins differ by half a bin or more over the whole curve, so its counts are redistributed.
    edges = np.arange(0, len(curve) + step / own / 2, step / own)
    return np.diff(np.interp(edges, np.arange(len(curve) + 1), np.r_[0, curve.cumsum()]))


def _make_outcome(
    result: bs.Lifetime | bs.Depth,
    brightness: str,
    unit: str,
    per: str,
    pixels: bs.Measurement,
    extra_paths: dict[str, Path | None],
) -> Outcome:
    """The outcome for a result whose map of photons is called `brightness`.

    The photons are counted `per` pixel or pulse. `extra_paths` are the files for further maps.
    """
    name = type(result).__name__.lower()
    values, photons = getattr(result, name), getattr(result, brightness)
    low, median, high = find_percentiles(values, photons, [5, 50, 95])
    share = np.isfinite(values).mean()
    if not share:
        warn(f"the histograms show no {name}: is time on --axis?")
    summary = {"shape": values.shape, "unit": unit, brightness: photons.mean(), "found": share}
    summary[name] = {"5%": low, "median": median, "95%": high}
    text = (
        f"Shape {values.shape}; {brightness} {photons.mean():.3g} photons a {per}; {name} in "
        f"{share:.0%} of the pixels\nMedian {median:.4g} {unit}; 90% of the photons from {low:.4g} "
        f"to {high:.4g}"
    )

    def save(output: Path) -> None:
        for field, path in {name: output, **extra_paths}.items():
            if path is not None:
                bs.write(path, getattr(result, field), like=pixels.calibration)

    # The maps get names for their axes, so that the plots can identify rows and columns.
    named = {
        field: attach_names(replace(pixels, values=x))
        for field, x in vars(result).items()
        if field not in ("instrument", "regions")
    }
    plot = partial(getattr(plots, f"plot_{name}"), replace(result, **named), unit=unit)
    return Outcome(summary, text, save, lambda axs: plot(axs=axs), (1, 2))
