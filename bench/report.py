"""What the benchmarks share: running jobs, searching for the best weight, and printing results."""

import argparse
import multiprocessing
from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar

OUT = Path(__file__).parent / "out"


def run(description, *sections):
    """Run the sections named on the command line, or all of them."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("section", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    names = parser.parse_args().section
    if unknown := set(names) - set(by_name):
        parser.error(f"there is no section {unknown.pop()}")
    OUT.mkdir(exist_ok=True)
    for name in names or by_name:
        print(f"\n## {by_name[name].__doc__.splitlines()[0]}", flush=True)
        by_name[name]()


def in_parallel(function, jobs):
    """``function(*job)`` for each job, on every core."""
    with multiprocessing.Pool() as pool:
        return pool.starmap(function, list(jobs), chunksize=1)


def best_weight(error, near, octaves=3.0):
    """The weight of least `error` within so many `octaves` of `near`, and that error."""
    found = minimize_scalar(
        lambda x: error(near * 2**x), bounds=(-octaves, octaves), options={"xatol": 0.06}
    )
    return near * 2**found.x, found.fun


def target(name, value, *, at_most=None, at_least=None):
    """Print a figure beside its target."""
    met = value <= at_most if at_least is None else value >= at_least
    goal = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(f"  {name:62}{value:10.4g}   {goal:18}{'met' if met else 'MISSED'}", flush=True)


def decibels(worse, better):
    """How far the error `better` is below `worse`."""
    return 10 * np.log10(np.divide(worse, better))
