"""Pressing Ctrl-C in the middle of a call."""

import signal
from contextlib import contextmanager

import pytest


@contextmanager
def ctrl_c():
    """Interrupt the main thread half a second into the block."""
    if not hasattr(signal, "setitimer"):
        pytest.skip("needs interval timers")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
