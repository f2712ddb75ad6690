"""The posterior of the signal after k detections in m trials, with or without a background."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, Integers, as_probabilities, broadcast, require
from pybernstop._kernels import posterior as kernel
from pybernstop.stopping.beta import Beta

MAX_STEPS = 2**31  # steps of the recurrence that a background needs, one for each count

Signal = TypeVar("Signal", float, Floats)


def detection_chance(signal: Signal, background: Signal | float) -> Signal:
    """1 − (1 − signal)(1 − background), in a form that is exact for small values."""
    return background + (1 - background) * signal


def bound_counts(trials: Signal, chance: float, tail: float) -> Floats:
    """A count that is exceeded with probability below `tail`, by Bernstein's inequality."""
    expected, exponent = trials * chance, -math.log(tail)
    return np.asarray(np.minimum(trials, expected + np.sqrt(2 * exponent * expected) + exponent))


def as_background(background: ArrayLike, shape: tuple[int, ...]) -> Floats:
    """A checked background for each pixel."""
    values = as_probabilities("background", background)
    require("background", values, values < 1, "less than 1")
    return broadcast("background", values, shape)


@dataclass(frozen=True, eq=False)
class NodePosterior:
    """The posterior at nodes of the trellis, given as flat arrays.

    With a background, a recurrence runs over the counts. It runs only once for each column if the
    nodes are sorted by trials and then by counts.
    """

    prior: Beta
    counts: Integers
    trials: Integers
    background: Floats | float

    @cached_property
    def mean(self) -> Floats:
        if np.any(self.background):
            return self._with_background[0]
        return (self.prior.alpha + self.counts) / self._total

    @property
    def variance(self) -> Floats:
        if np.any(self.background):
            return self._with_background[1]
        misses = self.prior.beta + (self.trials - self.counts)
        return self.mean * misses / (self._total * (self._total + 1))

    @property
    def mean_log(self) -> Floats:
        """E[log p]."""
        from scipy.special import digamma

        if np.any(self.background):
            return digamma(self.prior.alpha) - digamma(self._total) + self._with_background[2]
        return digamma(self.prior.alpha + self.counts) - digamma(self._total)

    @property
    def log_evidence(self) -> Floats:
        """The log probability, under the prior, of so many counts in so many fixed trials."""
        out = np.empty(self.counts.size)
        has_background = np.any(self.background)
        counts = np.zeros_like(self.counts) if has_background else self.counts
        kernel.fill_log_evidence(counts, self.trials, self.prior.alpha, self.prior.beta, out)
        if has_background:
            out += self.trials * np.log1p(-self.background) + self._with_background[3]
        return out

    @property
    def _total(self) -> Floats:
        return self.prior.alpha + self.prior.beta + self.trials

    @cached_property
    def _with_background(self) -> list[Floats]:
        """The mean, the variance, and the terms that `mean_log` and `log_evidence` add."""
        background = np.full(self.counts.size, self.background)
        column_ends = (np.diff(self.trials, append=-1) != 0) | (np.diff(background, append=-1) != 0)
        if self.counts[column_ends].sum(dtype=float) > MAX_STEPS:
            raise ValueError(
                f"with a background the posterior takes a step for each count, and these counts "
                f"need more than the limit of {MAX_STEPS:,}"
            )
        out = np.empty((4, self.counts.size))
        alpha, beta = self.prior.alpha, self.prior.beta
        kernel.fill_with_background(self.counts, self.trials, background, alpha, beta, out)
        return list(out)
