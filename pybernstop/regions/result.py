"""The means of labelled regions, and their confidence intervals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats, Integers, as_number
from pybernstop.inputs.noise import Noise


@dataclass(frozen=True, eq=False)
class Regions:
    """The mean of each region. Entry i of the last axis is for label i + 1, and NaN without data.

    Attributes
    ----------
    mean, error
        The mean and its standard error. From `measure`, they are in the units of a reconstructed
        image.
    pixels
        How many of the region's pixels had data.
    noise, dispersion
        As `measure` used them, whether given or found. For a stack, arrays with an entry for each
        signal. They are None for lifetimes.
    """

    mean: Floats
    error: Floats
    pixels: Integers
    noise: Noise | NDArray[np.object_] | None = None
    dispersion: float | Floats | None = None
    # For a mean of counts, the last axis holds three numbers: the count n that would be as precise
    # as the region's data, the change in the mean for each count, and c in the variance n + c·n².
    _equivalent_count: Floats | None = field(default=None, repr=False)

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """A confidence interval for each mean.

        For counts it is the exact one for the total that would be as precise: Garwood's for Poisson
        counts, Clopper and Pearson's for binomial ones, and the same construction for the negative
        binomial. For lifetimes it is Gaussian.

        Returns
        -------
        lower, upper
            The ends of the intervals, shaped like `mean`.

        Examples
        --------
        >>> from pybernstop import measure
        >>> np.round(measure([0, 0], [1, 1]).interval(0.95), 2)  # no photon in two pixels
        array([[0.  ],
               [1.84]])
        """
        from scipy.special import ndtri

        tail = (1 - as_number("level", level, positive=True, below=1)) / 2
        if self._equivalent_count is None:
            margin = self.error * ndtri(1 - tail)
            return self.mean - margin, self.mean + margin
        count, step, curvature = np.moveaxis(self._equivalent_count, -1, 0)
        lower = _find_confidence_limit(count, curvature, tail)
        upper = _find_confidence_limit(count + 1, curvature, 1 - tail)
        return self.mean + step * (lower - count), self.mean + step * (upper - count)


def stack_regions(signals: Sequence[Regions], shape: tuple[int, ...]) -> Regions:
    """Join the results of a stack's signals, in the order of ``np.ndindex(shape)``."""
    if not shape:
        return signals[0]
    stacked = {
        name: np.reshape([getattr(signal, name) for signal in signals], shape + np.shape(first))
        for name, first in vars(signals[0]).items()
        if first is not None
    }
    return Regions(**stacked)


def _find_confidence_limit(count: Floats, curvature: Floats, probability: float) -> Floats:
    """The expected count μ at which `count` or more are seen with this `probability`.

    The variance is μ + curvature·μ², so the curvature is −1/trials for binomial counts, 0 for
    Poisson counts, and 1/r for negative binomial ones.
    """
    from scipy.special import betaincinv, gammaincinv

    binomial = curvature < 0
    count = np.maximum(count, 1e-9)
    size = 1 / np.maximum(np.abs(curvature), 1e-15)  # the trials, or r
    misses = np.where(binomial, np.maximum(size + 1 - count, 1e-9), size)
    chance = betaincinv(count, misses, probability)
    limit = size * chance / np.where(binomial, 1, np.maximum(1 - chance, 1e-15))
    return np.where(size > 1e14, gammaincinv(count, probability), limit)
