"""Slow, plain references that share no code or method with the library."""

from collections import defaultdict
from functools import cache
from math import comb

import numpy as np
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.special import beta as beta_function
from scipy.special import digamma, polygamma

import pybernstop as bs

shapes = st.floats(0.05, 40)
priors = st.builds(bs.Beta, shapes, shapes)
backgrounds = st.sampled_from([0.0, 0.003, 0.2])


@st.composite
def rules(draw):
    """Arbitrary small rules: holes, randomised stretches, spaced checks and latency."""
    period = draw(st.integers(1, 3))
    entries = []
    for k in range(draw(st.integers(1, 7))):
        changes = sorted({0} | draw(st.sets(st.integers(1, 9), max_size=4)))
        entries += [(k, period * m, draw(st.sampled_from([1, 1, 0, 0.3, 0.9]))) for m in changes]
        entries.append((k, period * (changes[-1] + 1), 0))
    latency = draw(st.integers(0, 3))
    return bs.Rule.from_table(*zip(*entries, strict=True), check_every=period, latency=latency)


def stopped_paths(rule):
    """The number of sequences, weighted by the rule's coins, that end at each (k, m)."""
    ends, column = defaultdict(float), np.ones(1)
    for m in range(rule.max_trials + 1):
        q = rule.continue_probability(np.arange(m + 1), m)
        for k in np.flatnonzero(column * (1 - q)):
            for j in range(rule.latency + 1):
                ends[k + j, m + rule.latency] += column[k] * (1 - q[k]) * comb(rule.latency, j)
        column = np.convolve(column * q, [1, 1])
    assert not column.any()
    return ends


@cache
def posterior(prior, k, m, background=0.0):
    """One sequence's probability and the moments of p and log p, by the binomial theorem."""
    j = np.arange(k + 1)
    a, b = prior.alpha + j, prior.beta + m - k
    ways = np.array([float(comb(int(k), int(i))) for i in j])
    weights = ways * background ** (k - j) * (1 - background) ** (m - k + j) * beta_function(a, b)
    share = weights / weights.sum()
    means, logs = a / (a + b), digamma(a) - digamma(a + b)
    mean, mean_log = share @ means, share @ logs
    return {
        "probability": weights.sum() / beta_function(prior.alpha, prior.beta),
        "mean": mean,
        "mean_log": mean_log,
        "squared": share @ (means * (1 - means) / (a + b + 1) + (means - mean) ** 2),
        "log": share @ (polygamma(1, a) - polygamma(1, a + b) + (logs - mean_log) ** 2),
    }


def least_risk(
    prior, budget, *, max_trials, loss="squared", background=0.0, detection_cost=0.0,
    min_trials=0, check_every=1, latency=0,
):  # fmt: skip
    """The optimum of a linear programme over the probability that flows through each decision."""

    def onward(k, m, trials):
        here = posterior(prior, k, m, background)["probability"]
        for j in range(trials + 1):
            there = posterior(prior, k + j, m + trials, background)
            yield k + j, comb(trials, j) * there["probability"] / here, there

    decisions = range(0, max_trials - latency + 1, check_every)
    nodes = {node: i for i, node in enumerate((k, m) for m in decisions for k in range(m + 1))}
    size = len(nodes)  # the unknowns are what stops at each node, and then what goes on
    balance = np.hstack([np.eye(size), np.eye(size)])
    risk, cost, bounds = np.zeros(2 * size), np.zeros(2 * size), [(0, None)] * (2 * size)
    for (k, m), i in nodes.items():
        for counts, chance, there in onward(k, m, latency):
            risk[i] += chance * there[loss]
            cost[i] += chance * (m + latency + detection_cost * counts)
        if m + latency < min_trials:
            bounds[i] = (0, 0)
        if m == decisions[-1]:
            bounds[size + i] = (0, 0)
        else:
            for counts, chance, _ in onward(k, m, check_every):
                balance[nodes[counts, m + check_every], size + i] -= chance
    scale = 1e3 / posterior(prior, 0, 0)[loss]
    result = linprog(
        scale * risk,
        A_eq=1e3 * np.vstack([balance, cost]),
        b_eq=1e3 * np.append(np.eye(size)[0], budget),
        bounds=bounds,
        options={"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9},
    )
    assert result.success, result.message
    return result.fun / scale


def lagrangian_optimum(prior, price, depth, loss="squared", background=0.0):
    """The least risk + price · trials, by induction on values over the whole trellis."""
    value = None
    for m in range(depth, -1, -1):
        nodes = [posterior(prior, k, m, background) for k in range(m + 1)]
        stop = np.array([node[loss] for node in nodes])
        chance = background + (1 - background) * np.array([node["mean"] for node in nodes])
        go_on = np.inf if value is None else price + chance * value[1:] + (1 - chance) * value[:-1]
        value = np.minimum(stop, go_on)
    return value[0]
