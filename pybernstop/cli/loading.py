"""Reading a command's files, and turning its options into the arguments of the library."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from pybernstop import Measurement, Noise, read
from pybernstop._checks import check_size
from pybernstop.inputs.preparation import Named

INPUTS = "pybernstop.inputs"  # the key in click's context of the files read so far
SETTINGS = "pybernstop.settings"  # and that of the settings which the record will hold


@dataclass(frozen=True)
class Source:
    """An input file and, if it has several arrays, the name of one."""

    path: Path
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.path.absolute()}" + (f":{self.name}" if self.name else "")

    def read(
        self, reader: Callable[..., Measurement] = read, *, lazy: bool = False, **options: Any
    ) -> Measurement:
        """The array, in memory unless `lazy`. All the files that hold it become inputs."""
        found = reader(self.path, self.name, **options)
        click.get_current_context().meta[INPUTS].extend(found.sources)
        if lazy:
            return found
        check_size(f"{self.path}, which is loaded whole here,", found.values.shape)
        return replace(found, values=np.asarray(found.values))


def attach_names(found: Measurement) -> Any:
    """A file's array, with the names of its axes if the file gives them."""
    letters = found.calibration.axes
    if len(letters) != found.values.ndim or found.calibration.signal_axes() is None:
        return found.values
    names = (
        letter if letters.count(letter) == 1 else (letter, i) for i, letter in enumerate(letters)
    )
    return Named(found.values, tuple(names))


def match_names(found: Measurement, counts: Measurement | None) -> Any:
    """A file's array, with the names of its axes only if the `counts` have the same axes.

    Programs label any stack Z or T, so files with other axes are matched by position.
    """
    own, other = attach_names(found), counts and attach_names(counts)
    if isinstance(own, Named) and isinstance(other, Named):
        lengths = [set(zip(x.dims, x.data.shape, strict=True)) for x in (own, other)]
        if lengths[0] <= lengths[1]:
            return own
    return found.values


def load_arrays(options: dict[str, Any], counts: Measurement | None = None) -> dict[str, Any]:
    """The options, with each file replaced by its array, which is matched to the `counts`."""
    lazy = counts is not None and not isinstance(counts.values, np.ndarray)
    return {
        name: match_names(value.read(lazy=lazy), counts) if isinstance(value, Source) else value
        for name, value in options.items()
    }


def load_model(options: dict[str, Any], counts: Measurement) -> dict[str, Any]:
    """The options that describe the `counts`, with their arrays, background and noise filled in."""
    background = _choose_background(counts, options["background"])
    return gather_noise(load_arrays(options | {"background": background}, counts))


def read_counts_and_trials(
    counts: Source, trials: float | Source | None, *, lazy: bool = False
) -> tuple[Measurement, Any]:
    """What the file of counts holds, and the trials: those given, or else its own."""
    found = counts.read(lazy=lazy)
    if found.period and counts.name is None:  # histograms, whose photons make the image
        photons = found.values.sum(axis=found.calibration.axes.find("H"))  # −1 if it has no name
        found = replace(found, values=photons, calibration=found.calibration.without("H"))
    elif found.period:  # the trials of histograms are those of whole pixels, not of single bins
        found = replace(found, trials=None)
    return found, found.trials if trials is None else load_trials(trials, found, lazy=lazy)


def load_trials(trials: float | Source, counts: Measurement, *, lazy: bool = False) -> Any:
    """The value of --trials: a number, a file's array, or the trials beside a file's counts."""
    if not isinstance(trials, Source):
        return trials
    given = trials.read(lazy=lazy)
    return match_names(given, counts) if given.trials is None else given.trials


def read_pilot(pilot: Source, trials: float | Source | None, background: float) -> dict[str, Any]:
    """The counts, the trials and the one background of a pilot scan."""
    found, pulses = read_counts_and_trials(pilot, trials)
    if pulses is None:
        raise ValueError(f"{pilot.path} does not say how many pulses a pixel had: give --trials")
    background = float(np.mean(_choose_background(found, background)))
    return {"counts": found.values, "trials": pulses, "background": background}


def _choose_background(found: Measurement, given: Any) -> Any:
    """The --background that the user gave, or else the one that the file of counts keeps."""
    context = click.get_current_context()
    origin = context.get_parameter_source("background")
    if found.background is None or origin is not click.core.ParameterSource.DEFAULT:
        return given
    context.meta[SETTINGS]["background"] = None  # a recorded 0 would override the file in a rerun
    return found.background


def choose_axes(
    found: Measurement, given: tuple[int, ...] | str | None = None, *, volume: bool = False
) -> tuple[int, ...] | None:
    """The axes `given` by number or name, or else the file's. None leaves them to the library."""
    named = found.calibration.axes if len(found.calibration.axes) == found.values.ndim else ""
    if not isinstance(given, str):
        long = [a for a, length in zip(named, found.values.shape, strict=False) if length > 1]
        steps = {axis: step for axis, step in found.calibration.steps.items() if axis in long}
        own = replace(found.calibration, steps=steps).signal_axes(volume=volume) if named else None
        return given or own
    if not set(given) <= set(named):
        has = f"has the axes {named}" if named else "does not name its axes"
        raise ValueError(
            f"--axes {given} does not fit {found.sources[0].name}, which {has}; "
            "axes can also be given by number, such as 0,1"
        )
    return tuple(map(named.index, given))


def gather_noise(options: dict[str, Any]) -> dict[str, Any]:
    """The loaded options, with one `noise` in place of its parameters: "auto" if none is given.

    With `photons`, the exposure is multiplied by the gain and the offset added to the background.
    """
    rest = dict(options)
    given = {x.name: value for x in fields(Noise) if (value := rest.pop(x.name)) is not None}
    if rest.pop("photons", False):
        if not {"gain", "offset"} <= set(given):
            raise ValueError(
                "--photons needs the camera's --gain and its --offset, as in dark frames: "
                "a fitted offset is too low by read^2 / gain"
            )
        gain, offset = given["gain"], given["offset"]
        exposure, background = rest["exposure"], rest["background"]
        rest["exposure"] = gain if exposure is None else np.multiply(exposure, gain)
        rest["background"] = np.add(background, offset) if np.any(background) else offset
    return rest | {"noise": Noise(**given) if given else "auto"}


def name_unit(pulses: Any, photons: bool) -> str:
    """The unit of a result, for counts with these trials and for the option --photons."""
    if pulses is not None:
        return "probability per pulse"
    return f"{'photons' if photons else 'counts'} per unit exposure"
