"""Finding the price of a trial at which the best rule spends the budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pybernstop.stopping.induction import StoppingProblem
from pybernstop.stopping.posterior import detection_chance
from pybernstop.stopping.table import Table

MET = 1e-13  # a relative difference from the budget that is only rounding
_GAP = 1e-11  # relative excess risk that mixing two rules of different prices may cause
_MAX_EFFORT = 2**36  # nodes in a whole search: some twenty seconds
_MAX_SCALE = 1e100  # beyond it, any gain that is not lost to rounding is worth its price


class _Attempt(NamedTuple):
    scale: float  # price^(−1/2), to which the dwell is roughly proportional
    table: Table
    spent: float


def meet_budget(
    problem: StoppingProblem, spend: Callable[[Table], float], budget: float, *, randomize: bool
) -> Table:
    """The best rule that spends `budget`, or without `randomize` the one just short of it.

    The search brackets the budget with growing strides, and narrows the bracket by false position
    and bisection, until the two rules at its ends differ so little that they can be spliced.
    """
    scale, prior_cost = _first_guess(problem, budget)
    _refuse_if_slow(problem, scale, prior_cost, budget)
    sides: dict[bool, _Attempt] = {}  # the nearest attempts, by whether they overspend
    overshoot, last_jump = 1.05, math.inf
    while True:
        if scale > _MAX_SCALE:
            raise ValueError(
                f"budget {budget:g} cannot be spent: {problem.prior} is so sharp that what a trial "
                f"adds to it is lost to rounding"
            )
        table = problem.solve(scale**-2)
        known = [side.spent for side in sides.values() if side.table == table]
        latest = _Attempt(scale, table, known[0] if known else spend(table))
        if abs(latest.spent - budget) <= MET * budget:
            return table
        over = latest.spent > budget
        # Spending is a staircase in the price: interpolate until its steps show, then bisect.
        smooth = len(sides) < 2 or abs(latest.spent - budget) < abs(sides[over].spent - budget) / 2
        sides[over] = latest
        if len(sides) == 1:
            stride = overshoot * math.log1p((budget - latest.spent) / (latest.spent + prior_cost))
            scale *= math.exp(min(max(stride, -1), 1))
            overshoot *= 2
            continue
        low, high = sides[False], sides[True]
        width, jump = high.scale - low.scale, high.spent - low.spent
        # A splice's excess risk is at most the bracket's width in price, times what it spends on
        # nodes other than the randomised one. The last fall in `jump` predicts that spending.
        tolerance = _GAP * budget * low.scale / width if width > 1e-15 * low.scale else math.inf
        if min(jump, last_jump - jump) <= tolerance:
            table, step = _splice(low, high, spend, budget, randomize)
            if jump - step <= tolerance:
                return table
        last_jump = jump
        scale = low.scale + width * ((budget - low.spent) / jump if smooth else 0.5)


def _refuse_if_slow(
    problem: StoppingProblem, scale: float, prior_cost: float, budget: float
) -> None:
    """The sharper the prior, the steeper spending is in the price, and the more are tried."""
    depth, effort = problem.effort(min(scale, _MAX_SCALE) ** -2)
    if effort * min(5 + 5 * math.log2(1 + prior_cost / budget), 100) > _MAX_EFFORT:
        sharp = (
            f"{problem.prior} is worth {prior_cost:,.0f} trials, more than the budget, as when a "
            "pilot has almost no counts: take a longer pilot"
        )
        raise ValueError(
            f"this rule needs a trellis of about {depth:,} trials, and would take too long to "
            f"design. {sharp if prior_cost > budget else 'Ask for fewer trials'}, or set max_trials"
        )


def _first_guess(problem: StoppingProblem, budget: float) -> tuple[float, float]:
    """A low guess at price^(−1/2), and the cost of the trials that the prior is worth.

    It takes the posterior as Gaussian, with the noise of a pixel at the prior's mean.
    """
    prior, no_background = problem.prior, 1 - problem.background
    chance = detection_chance(prior.mean, problem.background)
    noise = chance * no_background * prior.beta / (prior.alpha + prior.beta)
    cost = 1 + problem.detection_cost * chance
    prior_cost = cost * noise / (no_background**2 * prior.variance)
    growth = 1 + budget / prior_cost
    covariance = prior.variance  # of the signal with what is to be estimated
    if problem.log_loss:
        covariance, growth = prior.beta / (prior.alpha + prior.beta) ** 2, math.sqrt(growth)
    return growth * math.sqrt(cost * noise) / (no_background * covariance), prior_cost


def _splice(
    low: _Attempt, high: _Attempt, spend: Callable[[Table], float], budget: float, randomize: bool
) -> tuple[Table, float]:
    """Switch the nodes at which two rules differ, in order, until the budget is spent.

    Spending is linear in the probability at any one node, which therefore meets the budget
    exactly. Returns the rule, and what switching that node wholly would spend.
    """
    period, latency = low.table.check_every, low.table.latency
    k, m = low.table.aligned_with(high.table)
    differs = np.flatnonzero(low.table.lookup(k, m) != high.table.lookup(k, m))
    lengths = (m[differs + 1] - m[differs]) // period  # rows end alike, so a next entry exists
    ends = np.cumsum(lengths)

    def switched(nodes: int, share: float) -> Table:
        """`nodes` of them switched, and the next one with probability `share`."""
        stretch = np.searchsorted(ends, nodes, side="right")
        row, trial = k[differs[stretch]], m[differs[stretch] + 1] - (ends[stretch] - nodes) * period
        kept = (k != row) | (m < trial) | (m > trial + period)
        counts, trials = np.append(k[kept], [row, row]), np.append(m[kept], [trial + period, trial])
        weight = ((counts < row) | ((counts == row) & (trials < trial))).astype(float)
        weight[-1] = share
        before, after = low.table.lookup(counts, trials), high.table.lookup(counts, trials)
        return Table.tidy(counts, trials, before + weight * (after - before), period, latency)

    few, many, under, over = 0, int(ends[-1]), low.spent, high.spent
    while many - few > 1:
        middle = (few + many) // 2
        spent = spend(switched(middle, 0))
        if spent > budget * (1 + MET):
            many, over = middle, spent
        else:
            few, under = middle, spent
    short, step = budget - under, over - under
    return switched(few, short / step if randomize and short > MET * budget else 0), step
