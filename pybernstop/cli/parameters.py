"""The kinds of value that commands take, and options that mirror the library's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import click
import numpy as np

from pybernstop import Measurement, Noise, read
from pybernstop._checks import check_size
from pybernstop.files.reading import FORMATS
from pybernstop.inputs.preparation import Named

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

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


def any_source(text: str | Source) -> Source:
    """FILE or FILE:NAME, whether or not the file exists."""
    if isinstance(text, Source):
        return text
    if not Path(text).exists():
        for colon in (index for index, letter in enumerate(text) if letter == ":"):
            if Path(text[:colon]).suffix.lower() in FORMATS:
                return Source(Path(text[:colon]), text[colon + 1 :])
    return Source(Path(text))


def source(text: str | Source) -> Source:
    """FILE or FILE:NAME, of a file that must exist."""
    found = any_source(text)
    if not found.path.exists():
        raise ValueError(f"there is no file {found.path}")
    return found


def target(text: str) -> Path:
    """A further output. `Command` checks its path like that of --output, but does not write it."""
    return Path(text)


def number_or_source(text: str) -> float | Source:
    """One number for every pixel, or a file with one for each."""
    try:
        return float(text)
    except ValueError:
        return source(text)


def number_or_auto(text: str) -> float | str:
    """A number, which may be inf, or the word auto."""
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a number nor auto") from None


def whole_numbers(text: str) -> tuple[int, ...]:
    """Whole numbers between commas."""
    try:
        return tuple(map(int, str(text).split(",")))
    except ValueError:
        raise ValueError(f"{text!r} is not whole numbers between commas, such as 1,2") from None


def numbers_or_letters(text: str) -> tuple[int, ...] | str:
    """Axes by number, such as 1,2, or by name, such as ZYX."""
    letters = text.replace(",", "")
    return letters.upper() if letters.isalpha() else whole_numbers(text)


def with_names(found: Measurement) -> Any:
    """A file's array, with the names of its axes if the file gives them."""
    letters = found.calibration.axes
    if len(letters) != found.values.ndim or found.calibration.signal_axes() is None:
        return found.values
    names = (
        letter if letters.count(letter) == 1 else (letter, i) for i, letter in enumerate(letters)
    )
    return Named(found.values, tuple(names))


def matched(found: Measurement, counts: Measurement | None) -> Any:
    """A file's array, with the names of its axes only if the `counts` have the same axes.

    Programs label any stack Z or T, so files with other axes are matched by position.
    """
    own, other = with_names(found), counts and with_names(counts)
    if isinstance(own, Named) and isinstance(other, Named):
        lengths = [set(zip(x.dims, x.data.shape, strict=True)) for x in (own, other)]
        if lengths[0] <= lengths[1]:
            return own
    return found.values


def loaded(options: dict[str, Any], counts: Measurement | None = None) -> dict[str, Any]:
    """The options, with each file replaced by its array, which is matched to the `counts`."""
    lazy = counts is not None and not isinstance(counts.values, np.ndarray)
    return {
        name: matched(value.read(lazy=lazy), counts) if isinstance(value, Source) else value
        for name, value in options.items()
    }


def read_counts_and_trials(
    counts: Source, trials: float | Source | None, *, required: bool = False, lazy: bool = False
) -> tuple[Measurement, Any]:
    """What the file of counts holds, and the trials: those given, or else its own."""
    found = counts.read(lazy=lazy)
    if found.period and counts.name is None:  # histograms, whose photons make the image
        photons = found.values.sum(axis=found.calibration.axes.find("H"))  # −1 if it has no name
        found = replace(found, values=photons, calibration=found.calibration.without("H"))
    elif found.period:  # the trials of histograms are those of whole pixels, not of single bins
        found = replace(found, trials=None)
    if isinstance(trials, Source):
        given = trials.read(lazy=lazy)
        return found, given.values if given.trials is None else given.trials
    if required and trials is None and found.trials is None:
        raise ValueError(f"{counts.path} does not say how many pulses a pixel had: give --trials")
    return found, found.trials if trials is None else trials


def choose_background(found: Measurement, given: Any) -> Any:
    """The --background that the user gave, or else the one that the file of counts keeps."""
    context = click.get_current_context()
    origin = context.get_parameter_source("background")
    if found.background is None or origin is not click.core.ParameterSource.DEFAULT:
        return given
    context.meta[SETTINGS]["background"] = None  # a recorded 0 would override the file in a rerun
    return found.background


def signal_axes(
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


_METAVARS = {
    source: "FILE",
    target: "FILE",
    numbers_or_letters: "I,J|YX",
    number_or_source: "N|FILE",
    number_or_auto: "N|auto",
    whole_numbers: "I,J",
    float: "X",
    int: "N",
    str: "NAME",
}
_NOISE = {
    "gain": "In variance = gain * (mean - offset) + read^2. 1 for photon counts; by default, auto.",
    "offset": "The mean value without light. It stays in the result unless it is the --background.",
    "read": "The standard deviation without light.",
    "correlation": "The variance of a large sum of pixels, over the sum of their variances.",
}
_SHARED = {
    "trials": (number_or_source, "Pulses spent on each pixel. By default, those in the file."),
    "exposure": (number_or_source, "The mean count is exposure * signal + background."),
    "photons": (bool, "Give results in photons, by the --gain and the --offset."),
    "psf": (
        number_or_source,
        "A PSF, centred at index size // 2, or a Gaussian's sigma in pixels.",
    ),
    "boundary": (str, "What the PSF sees outside the image: reflect or zero."),
    "axes": (numbers_or_letters, "The 1 to 3 axes of one signal, by number or by name."),
    "detection_cost": (float, "The extra cost of each detection, in trials."),
    "max_trials": (int, "No pixel takes more trials than this."),
    "workers": (int, "Threads. By default one for each core; the result is the same."),
    "rng": (click.IntRange(0), "The seed of all random numbers. The record keeps it."),
}


def option(name: str, kind: Any = None, text: str = "", default: Any = None) -> Decorator:
    """The option `name`. One that several commands share needs no `kind` or `text`."""
    if kind is None:
        kind, text = _SHARED[name]
    flag = name.replace("_", "-")
    return click.option(
        f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}",
        type=kind,
        metavar=None if kind is bool else _METAVARS.get(kind, "N"),
        default=default,
        show_default=not callable(default),
        help=text,
    )


def options_of(function: Callable[..., Any], **options: tuple[Any, str] | tuple[()]) -> Decorator:
    """Options with the names and the defaults that they have in the library's `function`."""
    parameters = inspect.signature(function).parameters

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, details in reversed(options.items()):
            default = parameters[name].default
            if name == "rng" and default is None:
                default = _draw_seed
            kind, text = details or _SHARED[name]
            command = option(name, kind, text, default)(command)
        return command

    return decorate


def noise_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The parameters of a `Noise`, which `with_noise` gathers."""
    for name, text in reversed(_NOISE.items()):
        command = option(name, number_or_source, text)(command)
    return command


def with_noise(options: dict[str, Any]) -> dict[str, Any]:
    """The loaded options, with one `noise` in place of its parameters: "auto" if none is given.

    With `photons`, the exposure is multiplied by the gain and the offset added to the background.
    """
    given = {name: options[name] for name in _NOISE if options[name] is not None}
    rest = {name: value for name, value in options.items() if name not in _NOISE}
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


def _draw_seed() -> int:
    """A random seed. It is drawn here, and not in the library, so that the record can hold it."""
    from secrets import randbits

    return randbits(53)
