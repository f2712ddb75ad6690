"""The kinds of value that commands take, and options that mirror the library's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from pybernstop.cli.loading import Source
from pybernstop.files.reading import FORMATS

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def any_source(text: str) -> Source:
    """FILE or FILE:NAME, whether or not the file exists."""
    if not Path(text).exists():
        for colon in (index for index, letter in enumerate(text) if letter == ":"):
            if Path(text[:colon]).suffix.lower() in FORMATS:
                return Source(Path(text[:colon]), text[colon + 1 :])
    return Source(Path(text))


def source(text: str) -> Source:
    """FILE or FILE:NAME, of a file that must exist."""
    found = any_source(text)
    if not found.path.exists():
        raise ValueError(f"there is no file {found.path}")
    return found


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


_METAVARS = {
    source: "FILE",
    Path: "FILE",
    numbers_or_letters: "I,J|YX",
    number_or_source: "N|FILE",
    number_or_auto: "N|auto",
    whole_numbers: "I,J",
    float: "X",
    int: "N",
    str: "NAME",
}
_SHARED = {
    "trials": (number_or_source, "Pulses spent on each pixel. By default, those in the file."),
    "dispersion": (number_or_auto, "r, in variance = mean + mean^2 / r; inf is Poisson."),
    "background": (number_or_source, "Stray counts or, with trials, their probability per pulse."),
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
    """The option `name`. One that several commands share needs no `kind` or `text`.

    An option of the kind `Path` is a further output. `Command` checks it, but does not write it.
    """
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
    defaults = {name: x.default for name, x in inspect.signature(function).parameters.items()}
    if defaults.get("rng", 0) is None:
        defaults["rng"] = _draw_seed
    kinds: dict[str, tuple[Any, str]] = {
        name: own or _SHARED[name] for name, own in options.items()
    }
    return join_options([option(name, *kind, defaults[name]) for name, kind in kinds.items()])


def join_options(options: Sequence[Decorator]) -> Decorator:
    """One decorator that adds all the `options`, in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for add_option in reversed(options):
            command = add_option(command)
        return command

    return decorate


def _draw_seed() -> int:
    """A random seed. It is drawn here, and not in the library, so that the record can hold it."""
    from secrets import randbits

    return randbits(53)


_NOISE = {
    "gain": "In variance = gain * (mean - offset) + read^2. 1 for photon counts; by default, auto.",
    "offset": "The mean value without light. It stays in the result unless it is the --background.",
    "read": "The standard deviation without light.",
    "correlation": "The variance of a large sum of pixels, over the sum of their variances.",
}
noise_options = join_options([option(name, number_or_source, x) for name, x in _NOISE.items()])
