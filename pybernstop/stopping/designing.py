"""Designing a stopping rule for a prior, a budget and the limits of an instrument."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import as_number, as_whole, check_choice
from pybernstop.stopping.beta import Beta, check_prior
from pybernstop.stopping.induction import StoppingProblem
from pybernstop.stopping.performance import OverPrior, OverScene, find_plausible_nodes
from pybernstop.stopping.posterior import detection_chance
from pybernstop.stopping.rule import LOSSES, MAX_DETECTION_COST, Rule
from pybernstop.stopping.search import BUDGET_RTOL, meet_budget
from pybernstop.stopping.table import MAX_DEPTH, MAX_TRIALS, Table, as_timing


def design(
    prior: Beta,
    budget: float,
    *,
    method: str = "optimal",
    scene: ArrayLike | None = None,
    loss: str = "squared",
    background: float = 0.0,
    detection_cost: float = 0.0,
    min_trials: int = 0,
    max_trials: int | None = None,
    check_every: int = 1,
    latency: int = 0,
    randomize: bool = True,
) -> Rule:
    """The stopping rule of least Bayes risk that spends `budget` trials a pixel on average.

    For a price λ on each trial, backward induction on V = min(posterior variance, λ + E[V next])
    gives the best rule. The price is set so that the rule spends the budget, and one node is
    randomised to spend it exactly. Every limit below is part of that optimisation.

    Parameters
    ----------
    prior
        What is known of a pixel's signal probability p; see `fit_prior`.
    budget
        The mean of trials + `detection_cost` · counts.
    method
        ``"optimal"``, or ``"threshold"`` for equation (6) of Medin, Murray-Bruce and Goyal, which
        looks only as far as the next decision.
    scene
        True signal probabilities on which to meet the budget, instead of under the prior.
    loss
        ``"squared"`` for (p̂ − p)², which favours bright pixels, or ``"log"`` for
        (log p̂ − log p)², which favours dark ones.
    background
        The probability of a detection without any signal.
    detection_cost
        The extra cost of each detection, in trials.
    min_trials, max_trials
        Bounds on every pixel's trials, latency included.
    check_every
        Decisions fall on multiples of this many trials.
    latency
        Trials that still happen, and are observed, after a decision to stop.
    randomize
        If false, the rule is deterministic and stays within the budget. It is no worse than fixed
        dwell, nor than the costliest rule within the budget that any price λ gives.

    Returns
    -------
    Rule
        The rule, with the prior, the budget and the options that it was designed for.

    Raises
    ------
    ValueError
        If the limits contradict each other or the budget, or the trellis would be too large.

    References
    ----------
    Medin, Murray-Bruce and Goyal (2018), "Optimal stopping times for estimating Bernoulli
    parameters with applications to active imaging", ICASSP.

    Medin, Murray-Bruce, Castañón and Goyal (2019), "Beyond binomial and negative binomial:
    adaptation in Bernoulli parameter estimation". doi:10.48550/arXiv.1809.08801

    Examples
    --------
    >>> rule = design(Beta(2, 152), 200)
    >>> round(rule.expected_trials(), 9), f"{rule.mse():.4e}"
    (200.0, '3.4026e-05')
    >>> design(Beta(2, 152), 200, max_trials=255, check_every=4, latency=3).max_trials
    255
    """
    check_prior(prior)
    budget = as_number("budget", budget, positive=True, below=MAX_DEPTH)
    check_choice("method", method, ("optimal", "threshold"))
    check_choice("loss", loss, LOSSES)
    background = as_number("background", background, below=1)
    detection_cost = as_number("detection_cost", detection_cost, below=MAX_DETECTION_COST)
    check_every, latency = as_timing(check_every, latency)
    first, last = _find_decision_range(min_trials, max_trials, check_every, latency)
    truth = OverPrior(prior, background) if scene is None else OverScene("scene", scene, background)
    problem = StoppingProblem(
        prior,
        look_ahead=method == "optimal",
        log_loss=loss == "log",
        background=background,
        detection_cost=detection_cost,
        first=first,
        last=last,
        check_every=check_every,
        latency=latency,
        brightest=0.0 if scene is None else truth.brightest,
    )

    def make_rule(table: Table) -> Rule:
        return Rule(table, method, prior, budget, loss, background, detection_cost)

    def compute_cost(table: Table) -> float:
        nodes = find_plausible_nodes(table, truth)
        costs = nodes.trials + detection_cost * nodes.counts
        return float((truth.probabilities(nodes) * costs).sum())

    def compute_risk(rule: Rule) -> float:
        errors = np.atleast_1d(rule.log_mse(scene) if problem.log_loss else rule.mse(scene))
        return float(errors[np.isfinite(errors)].sum())  # the error of log p is infinite at p = 0

    trial_cost = 1 + detection_cost * detection_chance(truth.mean_signal, background)
    least, most = (first + latency) * trial_cost, (last + latency) * trial_cost
    if budget < least * (1 - BUDGET_RTOL):
        raise ValueError(
            f"budget {budget:g} is too small: min_trials, check_every and latency make every pixel "
            f"take {first + latency} trials, which cost {least:g}"
        )
    if budget > most * (1 + BUDGET_RTOL):
        raise ValueError(
            f"budget {budget:g} cannot be spent: max_trials, check_every and latency let no pixel "
            f"take more than {last + latency} trials, which cost {most:g}"
        )
    checks = math.floor((budget * (1 + 2 * BUDGET_RTOL) / trial_cost - latency) / check_every)
    fixed = make_rule(Table.fixed(checks * check_every, check_every, latency))
    if not least * (1 + BUDGET_RTOL) < budget < most * (1 - BUDGET_RTOL):
        return fixed
    rule = make_rule(meet_budget(problem, compute_cost, budget, randomize=randomize))
    return rule if randomize else min(rule, fixed, key=compute_risk)


def _find_decision_range(
    min_trials: int, max_trials: int | None, check_every: int, latency: int
) -> tuple[int, int]:
    """The first and last trials at which a decision to stop keeps a pixel within its bounds."""
    least = as_whole("min_trials", min_trials, most=MAX_TRIALS)
    most = MAX_TRIALS
    if max_trials is not None:
        most = as_whole("max_trials", max_trials, least=1, most=MAX_TRIALS)
    if least > most:
        raise ValueError(f"min_trials ({least}) is more than max_trials ({most})")
    first = math.ceil(max(least - latency, 0) / check_every) * check_every
    last = (most - latency) // check_every * check_every
    if first > last:
        raise ValueError(
            f"a pixel takes a multiple of check_every ({check_every}) plus latency ({latency}) "
            f"trials, and no such number lies from min_trials ({least}) to max_trials ({most})"
        )
    return first, last
