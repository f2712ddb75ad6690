"""Pressing Ctrl-C in the middle of a call."""

import signal
import threading
from contextlib import contextmanager


def press_ctrl_c():
    """Raise the signal in this thread. As on Windows, that wakes no other thread that waits."""
    signal.raise_signal(signal.SIGINT)


@contextmanager
def ctrl_c():
    """Interrupt the main thread half a second into the block."""
    timer = threading.Timer(0.5, press_ctrl_c)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
