"""What `diagnose` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop._json import plain
from pybernstop.inputs.noise import COUNTS, Noise


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The bad pixels, the noise model and the PSF of a data set. Print it to see the evidence.

    Attributes
    ----------
    noise, dispersion
        As given or found. With several `channels`, the parameters of the noise are arrays that
        broadcast against the counts, and the dispersion is the least of theirs.
    mask
        True for each count that is left out: masked by the user, missing, or a defect.
    psf, psf_change
        The PSF to use, and in words what was changed in the given one.
    alternative
        Options of `reconstruct` that would fit too, where the data could be either counts of a
        rough scene or a detector's values. Otherwise it is empty.
    reason
        The evidence for the noise model, in a sentence.
    mean, variance
        The measured variance of one pixel at each of several brightnesses.
    channels
        The diagnosis of each channel, if there are several.
    """

    noise: Noise = COUNTS
    dispersion: float = math.inf
    mask: Booleans = field(default_factory=partial(np.array, False), repr=False)
    psf: Floats | None = field(default=None, repr=False)
    psf_change: str = ""
    alternative: dict[str, Noise | float] = field(default_factory=dict)
    reason: str = "The noise was not estimated."
    mean: Floats = field(default_factory=partial(np.zeros, 0), repr=False)
    variance: Floats = field(default_factory=partial(np.zeros, 0), repr=False)
    channels: tuple[Diagnosis, ...] = field(default=(), repr=False)

    @property
    def options(self) -> dict[str, Any]:
        """Those of `noise`, `dispersion`, `mask` and `psf` that are not the default."""
        needed = {
            "noise": self.noise != COUNTS,
            "dispersion": self.dispersion < math.inf,
            "mask": self.mask.any(),
            "psf": self.psf is not None,
        }
        return {name: getattr(self, name) for name in needed if needed[name]}

    @property
    def doubt(self) -> str:
        """A sentence that names the `alternative`, or "" if there is none."""
        return "".join(
            "The variance beyond that of counts could be either noise or fine texture, and some or "
            f"all of it was taken for texture: if it is noise, give {name}={_format_option(value)}."
            for name, value in self.alternative.items()
        )

    def summary(self) -> dict[str, Any]:
        """The findings and the number of masked pixels, as values that JSON can hold.

        Returns
        -------
        dict
            With the fields that are not arrays, and ``"ignored"``. Infinity is ``"inf"``.

        Examples
        --------
        >>> Diagnosis().summary()["dispersion"]
        'inf'
        """
        names = "noise", "dispersion", "psf_change", "alternative", "reason"
        facts = {name: getattr(self, name) for name in names} | {"ignored": int(self.mask.sum())}
        return dict(plain(facts | {"channels": [own.summary() for own in self.channels]}))

    def __str__(self) -> str:
        if self.channels:
            return "\n".join(f"Channel {i}. {own}" for i, own in enumerate(self.channels))
        noise = "that of photon counts" if self.noise == COUNTS else self.noise
        dispersion = f", with dispersion {self.dispersion:.3g}" * (self.dispersion < math.inf)
        lines = [f"Noise: {noise}{dispersion}.", self.reason, self.doubt]
        lines.append(f"Pixels left out: {int(self.mask.sum()):,} of {self.mask.size:,}.")
        if self.psf is not None:
            lines.append(f"The PSF was {self.psf_change or 'left as it is'}.")
        return "\n".join(filter(None, lines))


def _format_option(value: Noise | float) -> str:
    """Python code for the `value`, to four significant digits."""
    if not isinstance(value, Noise):
        return f"{value:.4g}"
    return f"Noise({', '.join(f'{name}={number:.4g}' for name, number in value.items())})"
