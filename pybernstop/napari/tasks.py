"""What each widget does with its layers, away from the GUI's thread.

A task's parameters are the fields of its widget, and their descriptions are the tooltips. It
returns new layers, a report in words, and a table or None. magicgui reads the annotations, so they
must not be postponed.
"""

from typing import Annotated, Any, TypeAlias

import numpy as np
from napari.layers import Labels

import pybernstop as bs
from pybernstop.files.tables import Table, tabulate_regions
from pybernstop.inputs.labels import match_labels, name_frame_axes
from pybernstop.inputs.preparation import Named
from pybernstop.napari.layers import Layer, extract_counts, load_histograms, make_results
from pybernstop.timing.histograms import find_percentiles

Outcome: TypeAlias = tuple[list[Layer], str, Table | None]
Number: TypeAlias = Annotated[float, {"max": 1e6, "step": 0.001}]

_LEVEL = 0.95  # of the confidence intervals in the tables


def reconstruct_layer(
    counts: Any,
    psf_sigma: Number = 0,
    gain: Number = 0,
    offset: Number = 0,
    read_noise: Number = 0,
    join_last_three_axes: bool = False,
) -> Outcome:
    """The reconstruction, its error and the diagnosis.

    Parameters
    ----------
    psf_sigma
        The σ of a Gaussian blur to remove, in pixels.
    gain
        The detector's value for one photon. Without it, the offset and the read noise, all three
        are estimated.
    join_last_three_axes
        Treat a stack as one movie or volume, even if its file does not say that it is one.
    """
    found = extract_counts(counts)
    options = _gather_options(found, gain, offset, read_noise) | {"psf": psf_sigma or None}
    options["axes"] = (
        (-3, -2, -1)
        if join_last_three_axes
        else found.calibration.signal_axes(volume=not psf_sigma)
    )
    text = _describe(options)
    result = bs.reconstruct(**options, progress=True)
    return make_results(counts, "reconstructed", result.image, result.error), text, None


def measure_layer(
    counts: Any,
    regions: Labels,
    gain: Number = 0,
    offset: Number = 0,
    read_noise: Number = 0,
    same_in_every_plane: bool = False,
) -> Outcome:
    """The table of each region's mean, and the diagnosis.

    Parameters
    ----------
    gain
        The detector's value for one photon. Without it, the offset and the read noise, all three
        are estimated.
    same_in_every_plane
        Measure each region in every frame or plane, whichever it was painted in.
    """
    found = extract_counts(counts)
    labels = _copy_labels(regions, same_in_every_plane)
    options = _gather_options(found, gain, offset, read_noise)
    table = _tabulate(bs.measure(**options, labels=labels), labels, options["counts"], found)
    return [], _describe(options | {"axes": match_labels(labels, options["counts"])[1]}), table


def find_lifetimes(
    counts: Any,
    regions: Labels | None = None,
    period: Number = 0,
    axis_of_bins: Annotated[int, {"min": -9, "max": 9}] = -1,
) -> Outcome:
    """The lifetimes, their errors and, with regions, the table of each one's lifetime.

    Parameters
    ----------
    period
        The time between pulses, in ns. By default, the file's.
    axis_of_bins
        The axis of arrival times, for a stack that is not from a PTU or SDT file.
    """
    shown = extract_counts(counts)
    kept = load_histograms(counts)  # None if the layer shows the bins themselves, not their sums
    found = kept or shown
    labels = regions and _copy_labels(regions, project=False)
    period = period or found.period or 0
    if not period or found.values.ndim < 3:
        raise ValueError(
            f"{counts.name} has no arrival times: open a PTU or SDT file, or give the period of a "
            "stack of histograms"
        )
    axis = found.calibration.axes.index("H") if "H" in found.calibration.axes else axis_of_bins
    dropped = None if kept else np.lib.array_utils.normalize_axis_index(axis, counts.ndim)
    letters = tuple(x for i, x in enumerate(shown.calibration.axes) if i != dropped)
    result = bs.lifetime(
        Named(np.moveaxis(found.values, axis, -1), (*letters, "H")),
        period=period,
        bin_width=found.calibration.steps.get("H", [None])[0],
        labels=labels,
        trials=found.trials,
        progress=True,
    )
    low, median, high = find_percentiles(result.lifetime, result.intensity, [2, 50, 98])
    if np.isnan(median):
        raise ValueError(f"the histograms of {counts.name} show no decay")
    style = {
        "colormap": "turbo",
        "contrast_limits": (0.9 * low, 1.1 * high),
        "blending": "translucent",
    }
    return (
        make_results(counts, "lifetime", result.lifetime, result.error, dropped, **style),
        f"Lifetimes are in ns. The median over the photons is {median:.3g} ns.",
        _tabulate(result.regions, labels, Named(result.intensity, letters), shown)
        if result.regions
        else None,
    )


def _gather_options(found: bs.Measurement, gain: float, offset: float, read: float) -> Any:
    return {
        "counts": Named(found.values, tuple(found.calibration.axes)),
        "trials": found.trials,
        "background": 0.0 if found.background is None else found.background,
        "noise": bs.Noise(gain or 1, offset, read) if gain or offset or read else "auto",
    }


def _describe(options: dict[str, Any]) -> str:
    unit = "in the units of the counts" if options["trials"] is None else "probabilities per pulse"
    return f"The results are {unit}.\n{bs.diagnose(**options)}"


def _copy_labels(regions: Labels | None, project: bool) -> Any:
    """The labels as they are now, since the user may go on painting. `project` makes them 2-D."""
    labels = np.array(regions.data if regions else 0)
    if not labels.any():
        raise ValueError("there are no regions: paint some in a Labels layer, and choose it")
    return labels.max(tuple(range(labels.ndim - 2))) if project else labels


def _tabulate(regions: bs.Regions, labels: Any, counts: Named, found: bs.Measurement) -> Table:
    return tabulate_regions(regions, _LEVEL, name_frame_axes(labels, counts), found.calibration)
