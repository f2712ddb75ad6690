"""The passes of a scan: how much of the budget each one spends, and what it asks of each pixel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pybernstop._checks import Booleans, Integers
from pybernstop.acquisition.allocation import allocate_steps, choose_dwell, find_block_maxima
from pybernstop.acquisition.sample import Sample, add_counts, move_map
from pybernstop.model.binning import fill_blocks, sum_blocks

MILESTONES = (0.125, 0.35, 0.58, 0.8, 1.0)  # the fraction of the budget spent after each pass
MOST_IDLE = 8  # the scan ends after the instrument has made no trial of so many plans in a row
_DRIFT_MILESTONES = tuple(n / 8 for n in range(1, 9))  # a drifting sample gets shorter passes
_LEAST_PASS = 0.07  # a smaller fraction of the budget is not worth a pass of its own
_GROWTH = (
    1.15,
    2.0,
)  # the least and the greatest factor by which a pass to a target raises the total
_LONGEST_CELL = 4  # for planning, a block's side up to this is binned whole, a longer one in pairs
_HIGHEST_GOAL = 0.98  # of the budget, for a large pass whose cost is not known in advance


@dataclass(eq=False)
class Schedule:
    """The limits of a `Scan`, and the trials made and planned, all in the instrument's frame."""

    total: int  # the budget of all the pixels together
    active: Booleans  # the pixels that are not masked
    block: tuple[int, ...]
    burst: int
    detection_cost: float
    min_trials: int
    max_trials: int
    target: float | None
    seed: int
    made: Integers  # each pixel's trials so far
    pending: Integers  # what is left of the present plan
    detections: int = 0  # of all the pixels together
    idle: int = 0  # the plans in a row of which no trial was made

    @property
    def cost(self) -> float:
        """The part of the `total` that has been spent."""
        return float(self.made.sum() + self.detection_cost * self.detections)

    def record(self, counts: Integers, trials: Integers) -> None:
        """Add what the instrument measured, and take it off the present plan."""
        self.made = add_counts(self.made, trials)
        self.detections += int(counts.sum())
        self.idle = 0 if trials.any() else self.idle + bool(self.pending.any())
        # If some pixels got exactly their plan, the others' stays. Otherwise it is made afresh.
        as_planned = trials.any() and np.all((trials == self.pending) | (trials == 0))
        self.pending = self.pending * (as_planned and trials == 0)

    def choose_cell(self, sample: Sample) -> tuple[int, ...]:
        """The sides of the bins of the image from which the next pass is planned and checked."""
        if self.target or sample.shift.any():
            return (1,) * len(self.block)
        # The first counts are too few to show fine detail, so they are binned twice as far.
        cost = sample.trials.sum() + self.detection_cost * sample.counts.sum()
        factor = 2 if cost < (MILESTONES[1] - _LEAST_PASS) * self.total else 1
        return tuple(factor * (n if n <= _LONGEST_CELL else math.gcd(n, 2)) for n in self.block)

    def plan_pass(self, sample: Sample, open_trials: Integers) -> Integers | None:
        """The further trials of each pixel, or None if the target is met.

        The `open_trials` have been made, but not yet added to the `sample`.
        """
        done = self.cost
        made = max(int(self.made.sum()), 1)
        # Pixels below min_trials come first, unless the instrument made nothing of the last plan.
        if not self.idle and np.any(self.active & (self.made < self.min_trials)):
            # An upper limit of the detection probability is used, so as to stay within the budget.
            price = 1 + self.detection_cost * min((math.sqrt(self.detections) + 2) ** 2 / made, 1)
            plan = self._allocate(sample, self.made, self.total, 1.0, price, up_to=self.min_trials)
            if plan.any():
                return plan

        # A goal is the fraction of the budget that is to have been spent after a pass.
        milestones = _DRIFT_MILESTONES if sample.shift.any() else MILESTONES
        goals = [goal for goal in milestones if (goal - _LEAST_PASS) * self.total > done]
        if self.target:
            if (excess := sample.estimate_error(self.seed) / self.target) <= 1:
                return None
            # The squared error falls no faster than 1/trials, so this step does not overshoot.
            goal = np.clip(excess**2, *_GROWTH) * max(done, int(self.active.sum())) / self.total
            goals = goals and [min(goal * 2**refusals, 1) for refusals in range(MOST_IDLE)]
        if self.detection_cost:
            goals = [min(goal, _HIGHEST_GOAL) for goal in goals]
        # After repeated plans of which nothing was made, a later goal gives a larger plan.
        goal = [*goals[max(self.idle - 1, 0) :], 1][0]

        dwell: Any = 1.0 if goals else None  # otherwise too little is left to matter where it goes
        prices: Any = 1 + self.detection_cost * self.detections / made
        # With detection costs the first pass is short, and is completed at an even dwell.
        probing = self.detection_cost and goal == milestones[0]
        if goals and sample.counts.any() and not probing:
            cell = self.choose_cell(sample)
            dwell, prices = choose_dwell(sample, cell, self.block, self.active, self.detection_cost)
        # The totals are those of the sample's pixels, moved to where these now lie.
        totals = add_counts(sample.trials, move_map(open_trials, -sample.shift))
        totals = move_map(totals, sample.shift, "edge")
        return self._allocate(sample, totals, math.floor(goal * self.total) - done, dwell, prices)

    def _allocate(
        self,
        sample: Sample,
        totals: Integers,
        amount: float,
        dwell: Any,
        price: Any,
        up_to: int = 0,
    ) -> Integers:
        """The further trials of each pixel, at a cost of about `amount`.

        The `totals` approach the relative `dwell`, or keep their proportions if that is None. With
        `up_to`, they are raised only to that many trials.
        """
        # An instrument that makes nothing may be rounding down: ask for more, in larger steps.
        step = self.burst << max(self.idle - 1, 0)
        shape, sizes = self.active.shape, sum_blocks(self.active, self.block, np.int32)
        live = sizes > 0
        totals = totals * self.active
        made = sum_blocks(totals, self.block, float)[live] / sizes[live] / step
        most = find_block_maxima(np.maximum(totals, self.made * self.active), self.block)[live]
        room = np.maximum(self.max_trials - most.astype(float), 0) // step
        if up_to:
            room = np.clip(np.ceil(up_to / step - made), 0, room)
        elif sample.shift.any():  # trials beyond the edge of the first pass would be lost
            room *= find_block_maxima(move_map(np.ones(shape, bool), sample.shift), self.block)[
                live
            ]
        price = 1.0 * step * price * sizes[live]
        amount = min(max(amount, 2 * price.max()), self.total - self.cost)
        dwell = made + 1e-3 if dwell is None else np.broadcast_to(dwell, made.shape)
        phase = np.random.default_rng([self.seed, int(totals.sum())]).uniform(0.01, 0.99)
        steps = allocate_steps(amount, dwell, made, room, price, phase, step * sample.bleaching)
        plan = np.zeros(sizes.shape, np.int64)
        plan[live] = step * steps
        return add_counts(fill_blocks(plan, self.block, shape) * self.active)
