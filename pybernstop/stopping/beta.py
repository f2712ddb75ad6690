"""The prior on a pixel's signal probability."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pybernstop._checks import as_number

MIN_SHAPE, MAX_SHAPE = 1e-9, 1e12


@dataclass(frozen=True)
class Beta:
    """The Beta distribution, with density proportional to p^(α − 1) (1 − p)^(β − 1).

    As a prior, it has the weight of α detections in α + β trials.

    Parameters
    ----------
    alpha, beta
        The shapes α and β, each from 1e-9 to 1e12.

    Examples
    --------
    >>> prior = Beta(2, 6)
    >>> prior.mean, round(prior.variance, 5)
    (0.25, 0.02083)
    """

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        for name in ("alpha", "beta"):
            shape = as_number(name, getattr(self, name), positive=True)
            if not MIN_SHAPE <= shape <= MAX_SHAPE:
                raise ValueError(f"{name} must be from {MIN_SHAPE:g} to {MAX_SHAPE:g}, not {shape}")
            object.__setattr__(self, name, shape)

    def __repr__(self) -> str:
        return f"Beta({self.alpha:.12g}, {self.beta:.12g})"

    @property
    def mean(self) -> float:
        """α / (α + β)."""
        return self.alpha / (self.alpha + self.beta)

    @property
    def variance(self) -> float:
        """αβ / ((α + β)² (α + β + 1))."""
        total = self.alpha + self.beta
        return self.alpha * self.beta / (total**2 * (total + 1))

    def ceiling(self, tail: float) -> float:
        """A value that is exceeded with probability below `tail`.

        It bisects Chernoff's bound, P(p > x) ≤ (x / mean)^α ((1 − x) / (1 − mean))^β, since SciPy's
        exact inverse can return NaN far out in the tail.

        Returns
        -------
        float
            An upper bound on the quantile at 1 − `tail`.

        References
        ----------
        Chernoff (1952), Ann. Math. Statist. 23, 493. doi:10.1214/aoms/1177729330

        Examples
        --------
        >>> round(Beta(2, 152).ceiling(0.001), 2)
        0.08
        """
        mean = low = self.mean
        high = 1.0
        while high > low * (1 + 1e-9):
            x = math.sqrt(low * high)
            exponent = -self.alpha * math.log(x / mean)
            exponent -= self.beta * (math.log1p(-x) - math.log1p(-mean))
            low, high = (low, x) if exponent > -math.log(tail) else (x, high)
        return high


def check_prior(prior: object) -> None:
    """Refuse anything but a `Beta`."""
    if not isinstance(prior, Beta):
        raise TypeError(f"prior must be a Beta, such as Beta(2, 152), not {prior!r}")
