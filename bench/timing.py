"""Timing at equal accuracy."""

import os
import time
from contextlib import contextmanager


def best_time(job, seconds=1.0):
    """The shortest wall-clock time of as many runs as fit in `seconds`, and at least two."""
    times = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def time_to_reach(solve, good, most=4096):
    """The time of the fewest iterations (to within 5%) whose result is `good`; else infinity."""
    low, high = 0, 8
    while not good(solve(high)):
        low, high = high, 2 * high
        if high > most:
            return float("inf")
    while high - low > max(high // 20, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if good(solve(middle)) else (middle, high)
    return best_time(lambda: solve(high))


@contextmanager
def one_core():
    """Holds this thread, and any that a peer starts, to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
