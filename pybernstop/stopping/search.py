"""Finding the price of a trial at which the best rule spends the budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pybernstop.stopping.induction import StoppingProblem
from pybernstop.stopping.posterior import detection_chance
from pybernstop.stopping.table import Table

BUDGET_RTOL = 1e-13  # a relative difference from the budget that is only rounding
_GAP = 1e-11  # relative excess risk that mixing two rules of different prices may cause
_MAX_EFFORT = 2**36  # the nodes that a whole search may solve, in about twenty seconds
_MAX_SCALE = 1e100  # beyond this, the price is below every gain that is not rounded to 0


class _Attempt(NamedTuple):
    """The best rule at one price, and the mean cost that it has `spent` on a pixel."""

    scale: float  # price^(−1/2), to which the dwell is roughly proportional
    table: Table
    spent: float


def meet_budget(
    problem: StoppingProblem,
    compute_cost: Callable[[Table], float],
    budget: float,
    *,
    randomize: bool,
) -> Table:
    """The best rule that spends `budget`, or without `randomize` the one just short of it.

    The search brackets the budget with growing steps, and narrows the bracket by false position
    and bisection, until the two rules at its ends differ so little that a mix of them is optimal.
    """
    scale, prior_cost = _guess_scale(problem, budget)
    _refuse_if_slow(problem, scale, prior_cost, budget)
    sides: dict[bool, _Attempt] = {}  # the nearest attempts above (True) and below the budget
    step_factor, last_range = 1.05, math.inf
    while True:
        if scale > _MAX_SCALE:
            raise ValueError(
                f"budget {budget:g} cannot be spent: {problem.prior} is so sharp that what a trial "
                f"adds to it is lost to rounding"
            )
        table = problem.solve(scale**-2)
        known = [side.spent for side in sides.values() if side.table == table]
        latest = _Attempt(scale, table, known[0] if known else compute_cost(table))
        if abs(latest.spent - budget) <= BUDGET_RTOL * budget:
            return table
        over = latest.spent > budget
        # The cost is a step function of the price. Interpolate while that halves the distance to
        # the budget, and otherwise bisect.
        smooth = len(sides) < 2 or abs(latest.spent - budget) < abs(sides[over].spent - budget) / 2
        sides[over] = latest
        if len(sides) == 1:
            log_step = step_factor * math.log1p(
                (budget - latest.spent) / (latest.spent + prior_cost)
            )
            scale *= math.exp(min(max(log_step, -1), 1))
            step_factor *= 2
            continue
        low, high = sides[False], sides[True]
        width, cost_range = high.scale - low.scale, high.spent - low.spent
        # The excess risk of a mix is at most the bracket's width in price, times the cost of the
        # nodes other than the randomised one. The last fall in `cost_range` estimates that cost.
        tolerance = _GAP * budget * low.scale / width if width > 1e-15 * low.scale else math.inf
        if min(cost_range, last_range - cost_range) <= tolerance:
            table, step = _mix_rules(low, high, compute_cost, budget, randomize)
            if cost_range - step <= tolerance:
                return table
        last_range = cost_range
        scale = low.scale + width * ((budget - low.spent) / cost_range if smooth else 0.5)


def _refuse_if_slow(
    problem: StoppingProblem, scale: float, prior_cost: float, budget: float
) -> None:
    """Refuse a long search. A sharp prior makes the cost steep, so more prices must be tried."""
    depth, effort = problem.estimate_effort(min(scale, _MAX_SCALE) ** -2)
    if effort * min(5 + 5 * math.log2(1 + prior_cost / budget), 100) > _MAX_EFFORT:
        sharp = (
            f"{problem.prior} is worth {prior_cost:,.0f} trials, more than the budget, as when a "
            "pilot has almost no counts: take a longer pilot"
        )
        raise ValueError(
            f"this rule needs a trellis of about {depth:,} trials, and would take too long to "
            f"design. {sharp if prior_cost > budget else 'Ask for fewer trials'}, or set max_trials"
        )


def _guess_scale(problem: StoppingProblem, budget: float) -> tuple[float, float]:
    """A low guess at price^(−1/2), and the cost of as many trials as the prior amounts to.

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


def _mix_rules(
    low: _Attempt,
    high: _Attempt,
    compute_cost: Callable[[Table], float],
    budget: float,
    randomize: bool,
) -> tuple[Table, float]:
    """Switch the nodes at which two rules differ, in order, until the budget is spent.

    The cost is linear in the probability of going on at any one node, so randomising the last node
    meets the budget exactly. Returns the rule, and the cost of switching that node completely.
    """
    period, latency = low.table.check_every, low.table.latency
    k, m = low.table.merge_change_points(high.table)
    differs = np.flatnonzero(low.table.lookup(k, m) != high.table.lookup(k, m))
    lengths = (m[differs + 1] - m[differs]) // period  # a row's last entries never differ
    ends = np.cumsum(lengths)

    def switch_nodes(nodes: int, share: float) -> Table:
        """The rule with so many `nodes` switched, and the next one with probability `share`."""
        stretch = np.searchsorted(ends, nodes, side="right")
        row, trial = k[differs[stretch]], m[differs[stretch] + 1] - (ends[stretch] - nodes) * period
        kept = (k != row) | (m < trial) | (m > trial + period)
        counts, trials = np.append(k[kept], [row, row]), np.append(m[kept], [trial + period, trial])
        weight = ((counts < row) | ((counts == row) & (trials < trial))).astype(float)
        weight[-1] = share
        before, after = low.table.lookup(counts, trials), high.table.lookup(counts, trials)
        return Table.from_change_points(
            counts, trials, before + weight * (after - before), period, latency
        )

    few, many, under, over = 0, int(ends[-1]), low.spent, high.spent
    while many - few > 1:
        middle = (few + many) // 2
        spent = compute_cost(switch_nodes(middle, 0))
        if spent > budget * (1 + BUDGET_RTOL):
            many, over = middle, spent
        else:
            few, under = middle, spent
    short, step = budget - under, over - under
    randomized = randomize and short > BUDGET_RTOL * budget
    return switch_nodes(few, short / step if randomized else 0), step
