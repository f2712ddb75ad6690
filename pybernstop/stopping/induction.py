"""The best rule when each trial has a price, and how much of the trellis that takes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pybernstop._checks import Floats
from pybernstop._kernels import induction as kernel
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.posterior import detection_chance, most_counts
from pybernstop.stopping.table import MAX_DEPTH, MAX_TRIALS, MAX_WORK, Table, unpack_nodes

WHOLE_DEPTH = 4096  # a trellis up to this deep is solved at every node, however improbable
_IGNORED = 5e-13  # probability of a brighter signal, or of more counts, than is planned for
_COLUMN_WORK = 500  # nodes that are solved in the time that finding a column's spending takes
_DEPTHS = np.unique(np.ceil(1.03 ** np.arange(940)))  # candidates, up to MAX_TRIALS


class Extent(NamedTuple):
    """Column m < `depth` is solved up to row `rows` + `taper` / (α + β + m)."""

    depth: int
    rows: int
    taper: float = 0.0


@dataclass(frozen=True)
class StoppingProblem:
    """Everything that shapes a rule except the price of a trial."""

    prior: Beta
    look_ahead: bool
    log_loss: bool = False
    background: float = 0.0
    detection_cost: float = 0.0
    first: int = 0  # the first and last trials at which a decision to stop may fall
    last: int = MAX_TRIALS
    check_every: int = 1
    latency: int = 0
    brightest: float = 0.0  # signal in the scene, if there is one

    def solve(self, price: float) -> Table:
        """The rule that goes on wherever the fall in risk is worth its cost at this `price`."""
        bound = price
        while True:
            extent = self._extent(bound)
            records = kernel.sweep(
                alpha=self.prior.alpha,
                beta=self.prior.beta,
                background=self.background,
                log_loss=self.log_loss,
                price=price,
                detection_cost=self.detection_cost,
                look_ahead=self.look_ahead,
                first=self.first,
                last=extent.depth,
                check_every=self.check_every,
                latency=self.latency,
                rows=extent.rows,
                taper=extent.taper,
            )
            table = Table.tidy(*unpack_nodes(records), self.check_every, self.latency)
            # The bounds on the gain are proved only without a background.
            if not self.background or not extent.depth == table.last_decision < self.last:
                return table
            bound /= 2

    def effort(self, price: float) -> tuple[int, float]:
        """The depth of the trellis, and the time to solve and then price a rule, in nodes."""
        extent = self._extent(price)
        return extent.depth, self._work(extent) + _COLUMN_WORK * extent.depth

    def _extent(self, price: float) -> Extent:
        """The part of the trellis to solve: it covers the scene too, if the size limits allow."""
        if self.log_loss:
            choices = [self._log_extent(price)]
        else:
            choices = [self._squared_extent(price, 1.0)]
            if choices[0].depth > WHOLE_DEPTH:
                ceiling = self.prior.ceiling(_IGNORED)
                signals = max(self.brightest, ceiling), ceiling
                choices = [self._squared_extent(price, signal) for signal in signals]
        for extent in choices:
            if extent.depth <= MAX_DEPTH and self._work(extent) <= MAX_WORK:
                return extent
        raise ValueError(
            f"this rule needs a trellis of about {extent.depth:,} trials and "
            f"{self._work(extent):.1e} steps, beyond the limits of {MAX_DEPTH:,} and "
            f"{MAX_WORK:.1e}: ask for fewer trials, or set max_trials"
        )

    def _squared_extent(self, price: float, signal: float) -> Extent:
        """Enough for every count that a pixel as bright as `signal` can plausibly give."""
        chance = detection_chance(signal, self.background)
        alpha, total = self.prior.alpha, self.prior.alpha + self.prior.beta + _DEPTHS
        lowest = detection_chance(alpha / total, self.background)
        highest = np.minimum(lowest + most_counts(_DEPTHS, chance, _IGNORED) / total, 1)
        best = np.clip(1 / (1 + math.sqrt(1 + self.detection_cost)), lowest, highest)
        gain = best * (1 - best) / ((total + 1) * (1 - self.background)) ** 2
        depth = self._depth(gain / (1 + self.detection_cost * best), price)
        return Extent(depth, int(most_counts(depth, chance, _IGNORED)))

    def _log_extent(self, price: float) -> Extent:
        """Under the log loss the gain falls as 1/(k·m), once k is well above the background."""
        alpha, beta = self.prior.alpha, self.prior.beta
        depth = self._depth((beta + _DEPTHS) / (alpha * (alpha + beta + _DEPTHS) ** 2), price)
        background_rows = self.background * (alpha + beta + depth) + math.sqrt(
            self.background / price
        )
        return Extent(
            depth, int(min(2 * background_rows + 16 + self.check_every, depth)), 2 / price
        )

    def _depth(self, gain_bound: Floats, price: float) -> int:
        """A decision from which on the gain at the candidate depths stays below the price."""
        beyond = np.flatnonzero(gain_bound >= price).max(initial=-1) + 1
        depth = max(int(_DEPTHS[min(beyond, _DEPTHS.size - 1)]), self.first)
        return min((depth // self.check_every + 2) * self.check_every, self.last)

    def _work(self, extent: Extent) -> float:
        columns = extent.depth - self.first + self.latency
        tapered = extent.taper * math.log1p(columns / (self.prior.alpha + self.prior.beta))
        nodes = min(columns * extent.rows + tapered, columns * (self.first + columns / 2))
        if self.background or self.log_loss:
            return (nodes + columns * self.latency) * (4 + self.latency)
        return nodes
