"""The best rule for a given price of a trial, and the part of the trellis that must be solved.

The gain at a node is the fall in risk that one more trial is expected to give.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pybernstop._checks import Floats
from pybernstop._kernels import induction as kernel
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.posterior import bound_counts, detection_chance
from pybernstop.stopping.table import MAX_DEPTH, MAX_TRIALS, MAX_WORK, Table, unpack_nodes

WHOLE_DEPTH = 4096  # a trellis up to this deep is solved at every node, however improbable
_TAIL = 5e-13  # the probability of a brighter signal, or of more counts, than the trellis covers
_COLUMN_WORK = 500  # finding the mean cost takes, for each column, as long as solving so many nodes
_DEPTHS = np.unique(np.ceil(1.03 ** np.arange(940)))  # the depths to choose from, up to MAX_TRIALS

# The depth, rows and taper of a trellis. Column m < depth is solved up to the row
# rows + taper / (α + β + m).
Extent: TypeAlias = tuple[int, int, float]


@dataclass(frozen=True)
class StoppingProblem:
    """Everything that determines a rule except the price of a trial."""

    prior: Beta
    look_ahead: bool  # whether all later decisions are considered, or only the next one
    log_loss: bool = False
    background: float = 0.0
    detection_cost: float = 0.0
    first: int = 0  # the first and last trials at which a decision to stop may fall
    last: int = MAX_TRIALS
    check_every: int = 1
    latency: int = 0
    brightest: float = 0.0  # the scene's largest signal probability, or 0 without a scene

    def solve(self, price: float) -> Table:
        """The rule that goes on wherever the fall in risk is worth its cost at this `price`."""
        bound = price
        while True:
            depth, rows, taper = self._choose_extent(bound)
            records = kernel.sweep(
                alpha=self.prior.alpha,
                beta=self.prior.beta,
                background=self.background,
                log_loss=self.log_loss,
                price=price,
                detection_cost=self.detection_cost,
                look_ahead=self.look_ahead,
                first=self.first,
                last=depth,
                check_every=self.check_every,
                latency=self.latency,
                rows=rows,
                taper=taper,
            )
            table = Table.from_change_points(*unpack_nodes(records), self.check_every, self.latency)
            # The bounds on the gain are proved only without a background. With one, a rule that
            # reaches the last column is solved again on a deeper trellis.
            if not self.background or not depth == table.last_decision < self.last:
                return table
            bound /= 2

    def estimate_effort(self, price: float) -> tuple[int, float]:
        """The depth, and the time to find a rule and its mean cost, in units of one node's time."""
        depth, rows, taper = self._choose_extent(price)
        return depth, self._count_steps(depth, rows, taper) + _COLUMN_WORK * depth

    def _choose_extent(self, price: float) -> Extent:
        """The part of the trellis to solve: it covers the scene too, if the size limits allow."""
        if self.log_loss:
            choices = [self._choose_log_extent(price)]
        else:
            choices = [self._choose_squared_extent(price, 1.0)]
            if choices[0][0] > WHOLE_DEPTH:  # its depth
                ceiling = self.prior.ceiling(_TAIL)
                signals = max(self.brightest, ceiling), ceiling
                choices = [self._choose_squared_extent(price, signal) for signal in signals]
        for depth, rows, taper in choices:
            steps = self._count_steps(depth, rows, taper)
            if depth <= MAX_DEPTH and steps <= MAX_WORK:
                return depth, rows, taper
        raise ValueError(
            f"this rule needs a trellis of about {depth:,} trials and "
            f"{steps:.1e} steps, beyond the limits of {MAX_DEPTH:,} and "
            f"{MAX_WORK:.1e}: ask for fewer trials, or set max_trials"
        )

    def _choose_squared_extent(self, price: float, signal: float) -> Extent:
        """Under the squared loss, cover all plausible counts of a pixel as bright as `signal`."""
        chance = detection_chance(signal, self.background)
        alpha, total = self.prior.alpha, self.prior.alpha + self.prior.beta + _DEPTHS
        lowest = detection_chance(alpha / total, self.background)
        highest = np.minimum(lowest + bound_counts(_DEPTHS, chance, _TAIL) / total, 1)
        best = np.clip(1 / (1 + math.sqrt(1 + self.detection_cost)), lowest, highest)
        gain = best * (1 - best) / ((total + 1) * (1 - self.background)) ** 2
        depth = self._find_depth(gain / (1 + self.detection_cost * best), price)
        return depth, int(bound_counts(depth, chance, _TAIL)), 0.0

    def _choose_log_extent(self, price: float) -> Extent:
        """Under the log loss the gain falls as 1/(k·m), once k is well above the background."""
        alpha, beta = self.prior.alpha, self.prior.beta
        depth = self._find_depth((beta + _DEPTHS) / (alpha * (alpha + beta + _DEPTHS) ** 2), price)
        background_rows = self.background * (alpha + beta + depth) + math.sqrt(
            self.background / price
        )
        return depth, int(min(2 * background_rows + 16 + self.check_every, depth)), 2 / price

    def _find_depth(self, gain_bound: Floats, price: float) -> int:
        """A depth beyond which the `gain_bound`, given at `_DEPTHS`, stays below the price."""
        beyond = np.flatnonzero(gain_bound >= price).max(initial=-1) + 1
        depth = max(int(_DEPTHS[min(beyond, _DEPTHS.size - 1)]), self.first)
        return min((depth // self.check_every + 2) * self.check_every, self.last)

    def _count_steps(self, depth: int, rows: int, taper: float) -> float:
        columns = depth - self.first + self.latency
        tapered = taper * math.log1p(columns / (self.prior.alpha + self.prior.beta))
        nodes = min(columns * rows + tapered, columns * (self.first + columns / 2))
        if self.background or self.log_loss:
            return (nodes + columns * self.latency) * (4 + self.latency)
        return nodes
