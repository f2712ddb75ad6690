"""Settling what a user left open about the detector."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

import numpy as np

from pybernstop.diagnosis.calibration import examine
from pybernstop.diagnosis.ceilings import without_ceiling
from pybernstop.diagnosis.dispersion import identified_dispersion
from pybernstop.diagnosis.verdict import Finding
from pybernstop.model.noise import COUNTS, Noise
from pybernstop.model.observation import Pixels, observe, require_counts
from pybernstop.model.operators import Operator


@dataclass(frozen=True)
class Detector:
    """What the user gave; None is open. An open noise is that of counts, unless `doubted`."""

    noise: Noise | None = COUNTS
    dispersion: float | None = math.inf
    doubted: bool = False

    @property
    def examined(self) -> bool:
        """Whether its noise is to be found from the data, which a repeated frame helps."""
        return self.doubted and self.noise is None

    def screened(self, pixels: Pixels) -> Pixels:
        """The pixels that a method is to see, of a signal or of one tile."""
        if not self.doubted:
            if self.noise is None:
                require_counts(pixels.counts)
            return pixels
        kept = without_ceiling(pixels)
        if kept is not pixels:
            warnings.warn(
                "pixels that are flagged, or at the ceiling of their counter, were left out: "
                "see result.ignored",
                stacklevel=2,
            )
        return kept

    def identified(self, pixels: Pixels, operator: Operator, rng: np.random.Generator) -> Finding:
        """The noise and the dispersion of screened pixels."""
        found = Finding(self.noise or COUNTS, self.dispersion or math.inf)
        if self.examined:
            found = examine(pixels, self.dispersion, image=operator.averages)
        # The long tail of an amplifier's noise would pass for dispersion.
        amplified = np.any(found.noise.offset) or np.any(found.noise.read)
        if self.dispersion is not None or operator.direct or amplified:
            return found
        data = observe(pixels.with_noise(found.noise), False, operator).likelihood
        dispersion = identified_dispersion(data, operator, rng)
        return Finding(found.noise, dispersion) if dispersion < math.inf else found
