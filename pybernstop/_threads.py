"""Threads for ``nogil`` kernels. A pool lives for one call, so a forked child inherits none."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pybernstop._checks import as_whole

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


def count_workers(workers: int | None) -> int:
    """The number of threads to use: None or -1 means every core that the process may run on."""
    if workers is not None and workers != -1:
        return as_whole("workers", workers, least=1, most=4096)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_map(
    function: Callable[[Task], Outcome], tasks: Sequence[Task], workers: int
) -> list[Outcome]:
    """`function` of each task, in order. Keep tasks short: Ctrl-C waits for those under way."""
    if workers == 1 or len(tasks) == 1:
        return [function(task) for task in tasks]
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(function, tasks))
    finally:
        pool.shutdown(cancel_futures=True)
