"""What a file holds, whatever its format."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from pybernstop._checks import as_number, check_choice
from pybernstop._printing import summarise
from pybernstop.files.units import convert_step
from pybernstop.inputs.axes import UNKNOWN, image_axes

PathLike: TypeAlias = "str | os.PathLike[str]"
Steps: TypeAlias = Mapping[str, tuple[float, str]]

COLOUR_REFUSAL = (
    "it is a colour image, whose values are not counts; export the raw data as greyscale, or as a "
    "stack of channels"
)


@dataclass(frozen=True, repr=False)
class Calibration:
    """What an array's axes are, and how far apart its pixels lie.

    Attributes
    ----------
    axes
        One letter for each axis, such as ``"TYX"``, or ``""`` if the file does not say. T is time,
        Z depth, C channel, H a photon's delay after its pulse, and Q unknown.
    steps
        The size and the unit of one step along each of X, Y, Z, T and H that is known. A step
        of H in another unit of time is converted to ns.
    channels
        The name of each channel, if the file gives them.
    colours, display
        How a viewer shows the channels: a lookup table for each, as 256 bytes of red, then of green
        and of blue; and ImageJ's mode, such as ``"composite"``.
    header, tables
        The cards of a FITS header, with the world coordinates, for ``Header.fromstring``; and the
        extensions that those refer to, such as tables of distortion, for ``HDUList.fromstring``.

    Examples
    --------
    >>> Calibration("YX", {"X": (0.25, "µm"), "Y": (0.25, "µm")}).steps["X"]
    (0.25, 'µm')
    """

    axes: str = ""
    steps: Steps = field(default_factory=dict)
    channels: tuple[str, ...] = field(default=(), kw_only=True)
    colours: tuple[bytes, ...] = field(default=(), kw_only=True)
    display: str = field(default="", kw_only=True)
    header: str = field(default="", kw_only=True)
    tables: bytes = field(default=b"", kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.axes, str):
            raise TypeError(f'axes must be letters, such as "TYX", not {self.axes!r}')
        steps = {}
        for axis, (size, unit) in self.steps.items():
            check_choice("each axis of steps", axis, tuple("XYZTH"))
            step = as_number(f"the step along {axis}", size, positive=True), str(unit)
            steps[axis] = convert_step(step, "ns") if axis == "H" else step
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "channels", tuple(map(str, self.channels)))

    def __repr__(self) -> str:
        steps = (f"{axis!r}: ({size:.6g}, {unit!r})" for axis, (size, unit) in self.steps.items())
        parts = [repr(self.axes), f"{{{', '.join(steps)}}}"]
        parts += [f"channels={reprlib.repr(self.channels)}"] if self.channels else []
        parts += [f"header=<{len(self.header) // 80} cards>"] if self.header else []
        return f"Calibration({', '.join(parts)})"

    def without(self, axis: str) -> Calibration:
        """The calibration of the array once `axis`, such as ``"H"``, is summed away.

        Returns
        -------
        Calibration
            A copy that has neither the axis nor its step.

        Examples
        --------
        >>> Calibration("YXH", {"H": (0.05, "ns")}).without("H")
        Calibration('YX', {})
        """
        steps = {name: step for name, step in self.steps.items() if name != axis}
        return replace(self, axes=self.axes.replace(axis, ""), steps=steps)

    def signal_axes(self, *, volume: bool = True) -> tuple[int, ...] | None:
        """The `axes` for `reconstruct`, or None if the file does not say what its axes are.

        They are Y and X. For a `volume` they are joined by Z, or else by T, if its step is known:
        programs label any stack Z, even one of unrelated images.

        Returns
        -------
        tuple of int or None
            The positions of the axes in the array.

        Examples
        --------
        >>> Calibration("ZCYX").signal_axes()
        (2, 3)
        >>> Calibration("ZCYX", {"Z": (0.2, "µm")}).signal_axes()
        (0, 2, 3)
        """
        if self.axes.endswith("YX") and set(self.axes[:-2]) == {UNKNOWN}:
            return None
        return image_axes(self.axes, self.steps if volume else ()) or None


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """An array from a file, with what the file says about it.

    Attributes
    ----------
    values
        The numbers as they were stored: never rescaled. Those of a Zarr are a Dask array.
    trials
        The pulses spent on each pixel, if `values` are counts and the file holds their trials.
        For histograms they have no axis of arrival times.
    calibration
        The axes and the pixel size.
    sources
        The files that were read, which `write` refuses to replace.
    background
        The probability of a stray detection, which a scan's checkpoint and `write` keep.

    Examples
    --------
    >>> import numpy as np
    >>> calibration = Calibration("YXH", {"H": (0.05, "ns")})
    >>> Measurement(np.ones((4, 4, 250)), calibration=calibration).period
    12.5
    """

    values: NDArray[Any]
    trials: NDArray[Any] | None = None
    calibration: Calibration = field(default_factory=Calibration)
    sources: tuple[Path, ...] = ()
    background: NDArray[Any] | None = None

    @property
    def period(self) -> float | None:
        """The time that histograms span along their axis H, in ns; None for other arrays."""
        step = self.calibration.steps.get("H")
        lengths: dict[str, int] = dict(zip(self.calibration.axes, self.values.shape, strict=False))
        return None if step is None else step[0] * lengths.get("H", int(self.values.shape[-1]))

    def __repr__(self) -> str:
        facts = {"values": self.values, "trials": self.trials, "calibration": self.calibration}
        facts |= {} if self.background is None else {"background": self.background}
        return summarise("Measurement", facts | {"sources": [path.name for path in self.sources]})


class Entry(NamedTuple):
    """An array of an open file. Its shape is known, and can be refused, before it is loaded."""

    shape: tuple[int, ...]
    load: Callable[[], Measurement]
    lazy: bool = False  # it is loaded as a Dask array, which may have any size


Entries: TypeAlias = dict[str, Entry]


def known_steps(steps: Steps) -> Steps:
    """The steps that are known, without their signs. In files, 0 means unknown."""
    return {axis: (abs(n), unit) for axis, (n, unit) in steps.items() if 0 < abs(n) < math.inf}


def lookup_table(colour: Iterable[int]) -> bytes:
    """The table that runs from black to a `colour`, given as red, green and blue from 0 to 255."""
    return bytes(level * part // 255 for part in colour for level in range(256))


def brightest_colour(table: bytes) -> bytes:
    """The red, green and blue of the last entry of a lookup `table`."""
    return table[255::256]
