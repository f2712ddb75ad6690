"""Progress bars: in a notebook, and on a terminal once the work has taken a second."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SHOWN: ContextVar[Any] = ContextVar("progress bar", default=None)
# A graphical program sets this to a tqdm bar of its own, from which it then reads the progress.
GIVEN_BAR: ContextVar[Any] = ContextVar("given progress bar", default=None)


class Progress:
    """Where long work reports to; without a `bar`, nowhere. A finished item moves it by `step`."""

    def __init__(self, bar: Any = None, step: int = 1):
        self._bar, self._step = bar, step

    def note(self, text: str) -> None:
        """Say what the current item is busy with."""
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(0)

    def finish(self) -> None:
        """Count one item as done."""
        if self._bar is not None:
            self._bar.update(self._step)


SILENT = Progress()


@contextmanager
def progress_bar(wanted: bool, total: int, unit: str) -> Iterator[Progress]:
    """A bar for `total` items. Within another bar, the work only adds its notes to that one."""
    if not wanted or _SHOWN.get() is not None:
        yield Progress(_SHOWN.get(), step=0) if wanted else SILENT
        return
    from tqdm import tqdm

    if (bar := GIVEN_BAR.get()) is None:
        # A notebook's stream is no terminal, but it draws a text bar, which needs no widgets.
        disable, delay = (False, 0) if "ipykernel" in sys.modules else (None, 1)
        bar = tqdm(total=total, unit=unit, disable=disable, leave=False, delay=delay, miniters=0)
    with bar:
        bar.total = total
        token = _SHOWN.set(bar)
        try:
            yield Progress(bar)
        finally:
            _SHOWN.reset(token)


def clear_bar() -> None:
    """Make room for a message. The bar comes back with the next report."""
    if (bar := _SHOWN.get()) is not None:
        bar.clear()
