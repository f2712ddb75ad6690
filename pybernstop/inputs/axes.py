"""Which of an array's axes make one signal, by their names or by their lengths."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

UNKNOWN = "Q"  # the letter for an axis that has no name, as in tifffile
_LETTERS = {letter: letter.upper() for letter in "xyztc"} | {"time": "T", "channel": "C"}


def letters_of(dimensions: Iterable[object]) -> str:
    """A letter for each of an xarray's dimensions."""
    return "".join(_LETTERS.get(str(name).lower(), UNKNOWN) for name in dimensions)


def wants_volume(psf: Any, method: str | None = None) -> bool:
    """Whether a third axis should join Y and X: under a 3-D PSF, or under "auto" without any."""
    return method == "auto" if psf is None else np.squeeze(np.asarray(psf)).ndim == 3


def image_axes(letters: str, joinable: Container[str] = ()) -> tuple[int, ...]:
    """The places of Y and X, after that of Z or else of T, if it is `joinable`.

    Z and T stand in for an axis that is missing, as in an XZ section.

    Examples
    --------
    >>> image_axes("TZCYX"), image_axes("TZCYX", "T"), image_axes("CZX")
    ((3, 4), (0, 3, 4), (1, 2))
    """
    known = [letter for letter in "TZYX" if letter in letters]
    third = [letter for letter in known[:-2] if letter in joinable][-1:]
    return tuple(map(letters.index, third + known[-2:]))


def default_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The last two axes, unless the last is so short that it must hold channels."""
    channels = len(shape) > 2 and shape[-1] <= 4 and min(shape[-3:-1]) >= 16
    return tuple(range(len(shape) - channels))[-2:]
