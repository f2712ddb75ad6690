"""Data terms: how well a signal z = A x explains the counts.

Every term is separable. A pixel with no exposure (or no trials) has no say in any of them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop._kernels.log_sum import log_sum
from pybernstop.recovery.model.arrays import as_field, dot

LINEAR, GAUSSIAN, POISSON, BINOMIAL = range(4)  # as in src/data_terms.pxd
TINY = 1e-300


class KernelTerm(NamedTuple):
    """A data term as the primal-dual kernels read it."""

    kind: int
    counts: Floats
    exposure: Floats
    offset: Floats
    lower: float
    upper: float


def _log_ratio(observed: Floats, expected: Floats) -> Floats:
    """observed·log(observed/expected), with 0·log 0 = 0: huge where a count is impossible."""
    return np.asarray(
        observed * (np.log(np.maximum(observed, TINY)) - np.log(np.maximum(expected, TINY)))
    )


def _log_sum(weights: Floats, values: Floats, base: float = 0, scale: float = 1) -> float:
    """Σ weights·log(base + scale·values)."""
    return log_sum(weights.ravel(), np.ravel(values).astype(np.float64, copy=False), base, scale)


def _shares(
    counts: Floats, parts: int, rng: np.random.Generator, dispersion: float | Floats | None = None
) -> Iterator[Floats]:
    """Deal each count out at random into `parts` that are independent of one another.

    The parts of a negative binomial count share out both its mean and its r. Given their sum they
    are Dirichlet-multinomial; a plain binomial split would leave them correlated.
    """
    left = counts.astype(np.int64)
    for others in range(parts - 1, -1, -1):
        chance: float | Floats = 1 / (others + 1)
        if others and dispersion is not None:
            chance = rng.beta(dispersion / parts, others * dispersion / parts, left.shape)
        share = rng.binomial(left, chance)
        left -= share
        yield share.astype(np.float64)


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """Counts whose mean is ``gain·z + baseline``. `counts` and `exposure` share one shape."""

    counts: Floats
    exposure: Floats
    background: float | Floats = 0.0

    @property
    def upper(self) -> float:
        """The largest possible signal."""
        return math.inf

    @property
    def convex(self) -> bool:
        return True

    @property
    @abstractmethod
    def gain(self) -> Floats: ...

    @property
    @abstractmethod
    def baseline(self) -> float | Floats: ...

    @property
    @abstractmethod
    def perfect(self) -> float:
        """The negative log-likelihood of means that equal the counts."""

    @abstractmethod
    def misfit(self, signal: Floats) -> float:
        """The negative log-likelihood, less that of a perfect fit: half the deviance."""

    def deviance(self, signal: Floats) -> Floats:
        """Twice each pixel's share of the misfit."""
        raise NotImplementedError

    @abstractmethod
    def unit_variance(self, signal: Floats) -> Floats:
        """The variance of the counts divided by the gain; positive inside the signal's range."""

    @abstractmethod
    def gradient(self, signal: Floats) -> Floats:
        """The derivative of the negative log-likelihood."""

    @abstractmethod
    def tilted_minimiser(self, tilt: Floats) -> Floats:
        """The z that minimises the (convex) term plus tilt·z; it may lie outside [0, upper]."""

    @abstractmethod
    def kernel_term(self, dtype: DTypeLike) -> KernelTerm:
        """The (convex) term, for the kernels."""

    def splits(self, folds: int, rng: np.random.Generator) -> Iterator[tuple[Self, Self]]:
        """Independent (training, held-out) parts; each fold holds out another share of the data."""
        raise NotImplementedError

    @cached_property
    def curved(self) -> Booleans:
        """Where the term is strictly convex, so that its conjugate is smooth."""
        return self.exposure > 0

    def mean(self, signal: Floats) -> Floats:
        return self.gain * signal + self.baseline if np.ndim(self.baseline) else self.gain * signal

    def possible(self, signal: Floats) -> bool:
        """Whether these counts could come from `signal` at all."""
        return bool(np.abs(self.gradient(signal)).max() < 1e20)

    @cached_property
    def typical(self) -> float:
        """A level like the scene's that is strictly inside the range, whatever the counts."""
        total = float(np.abs(self.counts).sum())
        surplus = max(float(np.sum(self.counts - self.baseline)), math.sqrt(total), 1.0)
        return min(surplus / float(self.gain.sum()), 0.9 * self.upper)

    def convexified(self, signal: Floats) -> Likelihood:
        """A convex term with the same gradient and expected curvature at `signal`."""
        return self

    def share(self, signal: Floats) -> float | Floats:
        """What `convexified` multiplies each pixel's term by."""
        return 1.0

    def towards(self, anchor: Floats, signal: Floats) -> Floats:
        """A point on the way from `anchor` to `signal`, at which `share` has changed but little."""
        return signal

    def pooled(self) -> float:
        """The one level that explains the total of the counts."""
        level = np.sum(self.counts - self.baseline) / max(np.sum(self.gain), TINY)
        return float(np.clip(level, 0, self.upper))

    def pointwise(self) -> Floats:
        """Maximum likelihood, pixel by pixel; the pooled level where there are no data."""
        level = np.full(self.counts.shape, self.pooled())
        np.divide(self.counts - self.baseline, self.gain, out=level, where=self.gain > 0)
        return np.clip(level, 0, self.upper, out=level)

    def only(self, kept: bool | Booleans | Floats) -> Self:
        """The same data, with each pixel's term multiplied by `kept`."""
        return replace(self, counts=self.counts * kept, exposure=self.exposure * kept)

    def _term(
        self, kind: int, exposure: Floats, offset: float | Floats, dtype: DTypeLike
    ) -> KernelTerm:
        size = self.counts.size
        fields = (as_field(values, size, dtype) for values in (self.counts, exposure, offset))
        return KernelTerm(kind, next(fields), next(fields), next(fields), 0, self.upper)


@dataclass(frozen=True, eq=False)
class Binomial(Likelihood):
    """k detections in m = `exposure` trials, each with probability 1 − (1 − z)(1 − background)."""

    @property
    def upper(self) -> float:
        return 1.0

    @cached_property
    def gain(self) -> Floats:
        return self.exposure * (1 - self.background)

    @cached_property
    def baseline(self) -> float | Floats:
        return self.exposure * self.background if np.any(self.background) else 0.0

    @cached_property
    def misses(self) -> Floats:
        return self.exposure - self.counts

    @cached_property
    def perfect(self) -> float:
        return self._value(self.counts / np.maximum(self.exposure, TINY))

    def _value(self, chance: Floats) -> float:
        return -_log_sum(self.counts, chance) - _log_sum(self.misses, chance, 1, -1)

    def misfit(self, signal: Floats) -> float:
        chance = (
            self.background + (1 - self.background) * signal if np.ndim(self.baseline) else signal
        )
        return self._value(chance) - self.perfect

    def deviance(self, signal: Floats) -> Floats:
        mean = self.mean(np.minimum(signal, 1))
        return 2 * (_log_ratio(self.counts, mean) + _log_ratio(self.misses, self.exposure - mean))

    def unit_variance(self, signal: Floats) -> Floats:
        return (self.background + (1 - self.background) * signal) * (1 - signal)

    def gradient(self, signal: Floats) -> Floats:
        hit = np.maximum(signal + self.background / (1 - self.background), 1e-30)
        return self.misses / np.maximum(1 - signal, 1e-30) - self.counts / hit

    def tilted_minimiser(self, tilt: Floats) -> Floats:
        # The detection probability d solves s·d² − (s + m)·d + k = 0. Every check of the gap comes
        # here, so arrays are reused.
        slope = tilt / (1 - self.background)
        middle, root = slope + self.exposure, slope * self.counts
        root *= -4
        root += middle**2
        np.sqrt(np.maximum(root, 0, out=root), out=root)
        root += np.abs(middle)
        rising = middle > 0
        detection = np.divide(2 * self.counts, root, out=root, where=rising)
        if not rising.all():
            detection[~rising] /= np.maximum(-2 * slope[~rising], TINY)
        detection -= self.background
        detection /= 1 - self.background
        return detection

    def kernel_term(self, dtype: DTypeLike) -> KernelTerm:
        return self._term(BINOMIAL, self.misses, self.background / (1 - self.background), dtype)

    def splits(self, folds: int, rng: np.random.Generator) -> Iterator[tuple[Self, Self]]:
        hits = _shares(self.counts, folds, rng)
        misses = _shares(self.misses, folds, rng)
        if self.until_detections:
            # The misses before the last hit are negative binomial, and split as such counts do.
            ended = self.counts == self.counts.max()
            hits = (np.where(ended, self.counts / folds, share) for share in hits)
            misses = _shares(self.misses, folds, rng, np.where(ended, self.counts, 1e9))
        for held, missed in zip(hits, misses, strict=True):
            yield (
                replace(self, counts=self.counts - held, exposure=self.exposure - held - missed),
                replace(self, counts=held, exposure=held + missed),
            )

    @cached_property
    def until_detections(self) -> bool:
        """Whether pixels were stopped at a number of detections, short of a limit on trials."""
        short = (self.exposure > 0) & (self.exposure < self.exposure.max())
        ended = np.count_nonzero(self.counts[short] == self.counts.max())
        return bool(self.counts.any() and ended > 0.9 * np.count_nonzero(short))


@dataclass(frozen=True, eq=False)
class NegativeBinomial(Likelihood):
    """Counts of mean μ = exposure·z + background and variance μ + μ²/r; Poisson if r is infinite.

    The term is (r + y)·log(1 + μ/r) − y·log μ, which tends to Poisson's μ − y·log μ.
    """

    dispersion: float = math.inf

    @property
    def convex(self) -> bool:
        return self.dispersion == math.inf

    @property
    def gain(self) -> Floats:
        return self.exposure

    @cached_property
    def baseline(self) -> float | Floats:
        return self.background * (self.exposure > 0) if np.any(self.background) else 0.0

    @cached_property
    def perfect(self) -> float:
        return self._value(self.counts)

    @cached_property
    def curved(self) -> Booleans:
        return self.counts > 0

    def _value(self, mean: Floats) -> float:
        attraction = _log_sum(self.counts, mean)
        if self.dispersion == math.inf:
            return float(mean.sum()) - attraction
        return _log_sum(self.dispersion + self.counts, mean, 1, 1 / self.dispersion) - attraction

    def misfit(self, signal: Floats) -> float:
        return self._value(self.mean(signal)) - self.perfect

    def deviance(self, signal: Floats) -> Floats:
        return count_deviance(self.counts, self.mean(signal), self.dispersion)

    def unit_variance(self, signal: Floats) -> Floats:
        return np.asarray((signal + self._offset) * (1 + self.mean(signal) / self.dispersion))

    def gradient(self, signal: Floats) -> Floats:
        mean = self.mean(signal)
        poisson = 1 - self.counts / np.maximum(mean, 1e-30)
        return self.exposure * poisson / (1 + mean / self.dispersion)

    def convexified(self, signal: Floats) -> Likelihood:
        if self.dispersion == math.inf:
            return self
        share = self.share(signal)
        return NegativeBinomial(share * self.counts, share * self.exposure, share * self.baseline)

    def share(self, signal: Floats) -> Floats:
        return 1 / (1 + self.mean(signal) / self.dispersion)

    def towards(self, anchor: Floats, signal: Floats) -> Floats:
        # Go two thirds of the way, and no further than changes the share by a factor of two.
        distance = (self.dispersion + self.baseline) / np.maximum(self.exposure, 1e-30) + anchor
        return anchor + np.clip((signal - anchor) / 1.5, -distance / 2, distance)

    @cached_property
    def _offset(self) -> float | Floats:
        return self.baseline / np.maximum(self.exposure, TINY) if np.any(self.background) else 0.0

    def tilted_minimiser(self, tilt: Floats) -> Floats:
        slope = self.exposure + tilt
        level = np.full(slope.shape, math.inf)
        return np.asarray(
            np.divide(self.counts, slope, out=level, where=slope > 1e-100) - self._offset
        )

    def kernel_term(self, dtype: DTypeLike) -> KernelTerm:
        return self._term(POISSON, self.exposure, self._offset, dtype)

    def splits(self, folds: int, rng: np.random.Generator) -> Iterator[tuple[Self, Self]]:
        for held in _shares(self.counts, folds, rng, None if self.convex else self.dispersion):
            yield self._part(self.counts - held, 1 - 1 / folds), self._part(held, 1 / folds)

    def _part(self, counts: Floats, share: float) -> Self:
        return type(self)(
            counts, share * self.exposure, share * self.background, share * self.dispersion
        )

    def draw(self, signal: Floats, rng: np.random.Generator) -> Self:
        return replace(self, counts=1.0 * draw_counts(self.mean(signal), self.dispersion, rng))


def count_deviance(counts: Floats, mean: Floats, dispersion: float) -> Floats:
    """Twice the log-likelihood that each count loses by having this `mean`, and not its own."""
    spread = counts - mean
    if dispersion < math.inf:
        spread = (counts + dispersion) * np.log1p(spread / (mean + dispersion))
    return 2 * (_log_ratio(counts, mean) - spread)


def draw_counts(mean: Floats, dispersion: float, rng: np.random.Generator) -> Integers:
    """Poisson counts whose rates are gamma-distributed about `mean`, with shape `dispersion`."""
    if dispersion < math.inf:
        mean = mean * (rng.standard_gamma(dispersion, mean.shape) / dispersion)
    return np.asarray(rng.poisson(mean))


@dataclass(frozen=True, eq=False)
class LeastSquares(Likelihood):
    """Σ exposure/2·(z − counts/exposure)², whose TV minimiser is also that of "log-tv"."""

    limit: float = math.inf

    @classmethod
    def like(cls, other: Likelihood) -> LeastSquares:
        """The term that has the mean and the range of `other`."""
        return cls(other.counts - other.baseline, other.gain, limit=other.upper)

    @property
    def upper(self) -> float:
        return self.limit

    @property
    def gain(self) -> Floats:
        return self.exposure

    baseline = 0.0
    perfect = 0.0

    def misfit(self, signal: Floats) -> float:
        residual = self.gradient(signal)
        return dot(residual, residual / np.maximum(self.exposure, TINY)) / 2

    def unit_variance(self, signal: Floats) -> Floats:
        return np.ones(signal.shape)

    def gradient(self, signal: Floats) -> Floats:
        return self.exposure * signal - self.counts

    def tilted_minimiser(self, tilt: Floats) -> Floats:
        return (self.counts - tilt) / np.maximum(self.exposure, 1e-100)

    def kernel_term(self, dtype: DTypeLike) -> KernelTerm:
        return self._term(GAUSSIAN, self.exposure, 0.0, dtype)
