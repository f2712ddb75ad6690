"""Threads for ``nogil`` kernels. A pool lasts one call, so a forked process inherits none."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from itertools import pairwise
from threading import Event, Lock
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from pybernstop._checks import as_whole

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")
Arguments = ParamSpec("Arguments")

THREAD_PIXELS = 2**19  # with fewer simple pixel updates, a thread costs more than it saves

# In a worker, the frame of the main call that is waiting for it.
STARTED_FROM: ContextVar[FrameType | None] = ContextVar("started from", default=None)
_abandoned: ContextVar[tuple[Event, ...]] = ContextVar("abandoned", default=())
_NO_POOL = 0, 0, None  # the process that made a pool, its size, and the pool
_shared: ContextVar[tuple[int, int, ThreadPoolExecutor | None]] = ContextVar(
    "shared", default=_NO_POOL
)
_blas_lock = Lock()
_blas_calls = 0  # how many calls, in all threads, need OpenBLAS to have one thread now
_blas_original: Any = None  # its setting from before the first of those calls


def count_workers(workers: int | None) -> int:
    """The number of threads to use: None or -1 means every core that the process may run on."""
    if workers is not None and workers != -1:
        return as_whole("workers", workers, least=1, most=4096)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_abandoned() -> None:
    """Raise ``CancelledError`` in a worker whose caller was interrupted or has failed."""
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError


def abandon_when(event: Event) -> None:
    """Make `check_abandoned` raise in this thread and its workers once `event` is set."""
    _abandoned.set((event,))


@contextmanager
def thread_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that every `thread_map` inside this block shares, in place of starting its own."""
    process, size, pool = _shared.get()
    if pool is not None and process == os.getpid() and size >= workers:
        yield pool
        return
    abandoned = Event()
    watched = (*_abandoned.get(), abandoned)
    pool = ThreadPoolExecutor(workers, initializer=_start_worker, initargs=(watched,))
    token = _shared.set((os.getpid(), workers, pool))
    try:
        yield pool
    finally:
        _shared.reset(token)
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def _start_worker(watched: tuple[Event, ...]) -> None:
    _abandoned.set(watched)
    _shared.set(_NO_POOL)  # a task that waited for its own pool would never end


def thread_map(
    function: Callable[[Task], Outcome], tasks: Sequence[Task], workers: int
) -> list[Outcome]:
    """`function` of each task, in order. A long task calls `check_abandoned` now and then."""
    check_abandoned()
    if workers == 1 or len(tasks) == 1:
        return [function(task) for task in tasks]
    caller = STARTED_FROM.get() or sys._getframe(1)

    def run(task: Task) -> Outcome:
        token = STARTED_FROM.set(caller)
        try:
            return function(task)
        finally:  # a pool may outlive the caller, whose frame would keep its arrays in memory
            STARTED_FROM.reset(token)

    with thread_pool(workers) as pool:
        futures = [pool.submit(run, task) for task in tasks]
        try:
            return [wait_for_result(future) for future in futures]
        finally:
            for future in futures:
                future.cancel()


def wait_for_result(future: Future[Outcome]) -> Outcome:
    """Wait in short steps, because on Windows Ctrl-C takes effect only once a wait has ended."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def thread_spans(kernel: Callable[[int, int], object], count: int, size: int, workers: int) -> None:
    """``kernel(first, last)`` over `count` items of `size` pixels, in threads if there are many."""
    parts = min(workers, count, count * size // THREAD_PIXELS)
    if parts <= 1:
        check_abandoned()
        kernel(0, count)
        return
    spans = [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
    thread_map(lambda span: kernel(*span), spans, parts)


def block_size(count: int) -> int:
    """A size at which NumPy's temporaries stay in the cache, and the GIL is seldom needed."""
    return min(max(count // 8 // 1024 * 1024, 2**15), 2**17)


def map_blocks(
    function: Callable[[slice], Outcome], count: int, workers: int, block: int | None = None
) -> list[Outcome]:
    """`function` of each `block` of `count` items, in order. Blocks do not depend on `workers`."""
    block = block or block_size(count)
    if count <= block:
        return [function(slice(0, count))]
    blocks = [slice(start, min(start + block, count)) for start in range(0, count, block)]
    parts = min(workers, len(blocks) // 2) if count >= THREAD_PIXELS // 2 else 1
    if parts <= 1:
        return [*map(function, blocks)]
    cuts = [len(blocks) * part // parts for part in range(parts + 1)]
    shares = [blocks[first:last] for first, last in pairwise(cuts)]
    done = thread_map(lambda share: [*map(function, share)], shares, parts)
    return [outcome for outcomes in done for outcome in outcomes]


def with_one_blas_thread(function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """Decorate a public function, or a task for Dask, that uses both threads and matrices.

    The threads of NumPy's OpenBLAS keep spinning after each matrix product, which can halve the
    speed of the kernels. On Windows it can also hang or crash if two threads use them at once.
    Their number belongs to the whole process, so it is restored when the last such call has ended.
    """

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        global _blas_calls, _blas_original
        with _blas_lock:
            if not _blas_calls:
                _blas_original = set_blas_threads(1)
            _blas_calls += 1
        try:
            return function(*args, **kwargs)
        finally:
            with _blas_lock:
                _blas_calls -= 1
                if not _blas_calls:
                    set_blas_threads(_blas_original)

    return call


@cache
def find_openblas() -> Any:
    """The loaded copies of OpenBLAS that have threads of their own. The search takes some time."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


def set_blas_threads(limits: Any) -> Any:
    """Set the threads to a number, or to an earlier setting. Return the setting until now."""
    openblas = find_openblas()
    earlier = openblas.info()
    openblas.limit(limits=limits)
    # From version 3.8, threadpoolctl ignores other threads until this one has left such a block.
    with openblas.limit():
        return earlier
