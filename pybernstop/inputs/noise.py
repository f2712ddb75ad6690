"""The description of a detector's noise."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from pybernstop._checks import as_finite, require


@dataclass(frozen=True, eq=False)
class Noise:
    """How a detector's values scatter: variance = gain·(mean − offset) + read².

    Each parameter is a number, or a map with one for each pixel. The defaults describe photon
    counts. Only the variance is described, so the offset stays in a reconstructed image unless it
    is also given as the `background`.

    Parameters
    ----------
    gain
        The data's units for one photon, times any excess noise factor F² (2 for an EMCCD).
    offset
        The mean value without light.
    read
        The standard deviation without light, in the data's units.
    correlation
        The variance of a sum over many neighbouring pixels, divided by the sum of their variances.
        It is 1 for independent pixels, and more behind a slow amplifier or after interpolation.

    Examples
    --------
    >>> Noise(gain=2, offset=100, read=3).variance(110)
    29.0
    """

    gain: Any = 1.0
    offset: Any = 0.0
    read: Any = 0.0
    correlation: Any = 1.0

    def __post_init__(self) -> None:
        gain, _, read, correlation = arrays = [as_finite(*item) for item in self.items()]
        require("gain", gain, gain > 0, "positive")
        require("read", read, read >= 0, "non-negative")
        require("correlation", correlation, correlation > 0, "positive")
        for (name, given), value in zip(self.items(), arrays, strict=True):
            if not (value.ndim and hasattr(given, "dims")):  # a map keeps the names of its axes
                object.__setattr__(self, name, value if value.ndim else float(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Noise) and all(
            np.array_equal(value, getattr(other, name)) for name, value in self.items()
        )

    def __hash__(self) -> int:
        return hash(tuple(float(np.max(value)) for _, value in self.items()))

    def __str__(self) -> str:
        shown = self.items()[: 3 + bool(np.any(self.correlation != 1))]
        return ", ".join(f"{name} {np.mean(value):.4g}" for name, value in shown)

    def items(self) -> list[tuple[str, Any]]:
        """The name and the value of each parameter."""
        return [(parameter.name, getattr(self, parameter.name)) for parameter in fields(self)]

    def summary(self) -> dict[str, float | str]:
        """The parameters, with the word "map" for one that is."""
        return {name: "map" if np.ndim(value) else value for name, value in self.items()}

    def variance(self, mean: Any) -> Any:
        """The variance of one pixel that has this `mean`."""
        return self.gain * (mean - self.offset) + self.read**2


COUNTS = Noise()


def is_zero_in_the_dark(noise: Noise) -> bool:
    """Whether a detector gives exactly 0 without light: it has no offset and no read noise."""
    return not (np.any(noise.offset) or np.any(noise.read))


def as_noise(noise: object) -> Noise | None:
    """A `Noise`, or None for ``"auto"``."""
    if isinstance(noise, Noise):
        return noise
    if not (isinstance(noise, str) and noise == "auto"):
        raise TypeError(f'noise must be a Noise or "auto", not {noise!r}')
    return None
