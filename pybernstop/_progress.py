"""Progress bars, which appear only on a terminal and only once the work has taken a second."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """Where long work reports to; without a `bar`, nowhere."""

    def __init__(self, bar: Any = None):
        self._bar = bar

    def note(self, text: str) -> None:
        """Say what the current item is busy with."""
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(0)

    def finish(self) -> None:
        """Count one item as done."""
        if self._bar is not None:
            self._bar.update()


SILENT = Progress()


@contextmanager
def progress_bar(wanted: bool, total: int, unit: str) -> Iterator[Progress]:
    if not wanted:
        yield SILENT
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, disable=None, leave=False, delay=1, miniters=0) as bar:
        yield Progress(bar)
