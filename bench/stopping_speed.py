"""The speed of `design` and `simulate`, each beside the plain NumPy that a user would write.

Run it alone with ``python bench/stopping_speed.py``. Each ``*_jobs`` function returns two
functions of no arguments, ours and the peer's, with all set-up already done.
"""

import math
import time
from functools import partial

import numpy as np

import pybernstop as bs

PRIOR, BUDGET = bs.Beta(2, 152), 200


def threshold_in_numpy(prior, price, depth):
    """Mean trials and risk of the one-step rule, pushing probability down the trellis."""
    hits = prior.alpha + np.arange(depth + 1)
    mass, trials, removed = np.ones(1), 0.0, 0.0
    for m in range(depth):
        total = prior.alpha + prior.beta + m
        chance = hits[: m + 1] / total
        gain = chance * (1 - chance) / (total + 1) ** 2
        going = np.where(gain >= price, mass, 0.0)
        trials += going.sum()
        removed += going @ gain
        mass = np.zeros(m + 2)
        mass[1:] = going * chance
        mass[:-1] += going - mass[1:]
    return trials, prior.variance - removed


def optimal_in_numpy(prior, price, depth):
    """Mean trials and risk of the best rule, by backward induction."""
    hits = prior.alpha + np.arange(depth + 1)
    advantage, trials = np.zeros(depth + 1), np.zeros(depth + 1)
    for m in range(depth - 1, -1, -1):
        total = prior.alpha + prior.beta + m
        chance = hits[: m + 1] / total
        miss = 1 - chance
        gain = chance * (miss / (total + 1) ** 2 + advantage[1:]) + miss * advantage[:-1]
        advantage = np.maximum(gain - price, 0)
        trials = np.where(advantage > 0, 1 + chance * trials[1:] + miss * trials[:-1], 0.0)
    return trials[0], prior.variance - advantage[0] - price * trials[0]


def design_in_numpy(prior, budget, method):
    """The risk at the budget, by bisection on the price until it is certain to 1e-11."""
    sweep = optimal_in_numpy if method == "optimal" else threshold_in_numpy
    worth = prior.alpha + prior.beta + 1

    def attempt(price):
        return price, *sweep(prior, price, max(math.ceil(0.5 / math.sqrt(price) - worth), 0) + 1)

    dear = cheap = attempt(0.25 / (worth + budget) ** 2)  # no pixel passes the budget
    while cheap[1] < budget:
        dear, cheap = cheap, attempt(cheap[0] / 2)
    while (dear[0] / cheap[0] - 1) * (cheap[1] - dear[1]) > 2e-11 * budget:
        middle = attempt(math.sqrt(dear[0] * cheap[0]))
        dear, cheap = (middle, cheap) if middle[1] < budget else (dear, middle)
    return np.interp(budget, [dear[1], cheap[1]], [dear[2], cheap[2]])


def design_jobs(method="optimal", prior=PRIOR, budget=BUDGET):
    """Ours returns a rule, and the peer only that rule's risk."""
    ours = partial(bs.design, prior, budget, method=method)
    return ours, partial(design_in_numpy, prior, budget, method)


def simulate_jobs(size=1024, workers=1):
    """The adaptive rule against NumPy's fixed dwell, both spending the budget on the phantom."""
    scene = 0.001 + 0.1 * bs.shepp_logan(size)
    ours = partial(
        bs.simulate, bs.design(PRIOR, BUDGET, scene=scene), scene, rng=0, workers=workers
    )
    return ours, partial(np.random.default_rng(0).binomial, BUDGET, scene)


def best_time(job, repeats):
    """The shortest wall-clock time of several runs, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    rows = []
    for method in ("optimal", "threshold"):
        ours, peer = design_jobs(method)
        np.testing.assert_allclose(ours().mse(), peer(), rtol=1e-9)
        rows.append((f"design, {method}", best_time(ours, 20), best_time(peer, 3), 30))
    ours, peer = simulate_jobs()
    rows.append(("simulate", best_time(ours, 20), best_time(peer, 20), 1 / 1.5))
    two, one = (best_time(simulate_jobs(2048, workers)[0], 10) for workers in (2, 1))
    rows.append(("simulate, 2 threads against 1", two, one, 1.7))
    print(f"{'job':32}{'ours, ms':>10}{'peer, ms':>10}{'speed-up':>10}{'target':>8}")
    for name, ours, peer, target in rows:
        print(f"{name:32}{1e3 * ours:10.1f}{1e3 * peer:10.1f}{peer / ours:10.2f}{target:8.2f}")


if __name__ == "__main__":
    main()
