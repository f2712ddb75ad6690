"""Turning what a library logs into errors and warnings."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pybernstop._warnings import warn


@contextmanager
def raise_logged_errors(library: str) -> Iterator[None]:
    """Raise an error if `library` logs one within the block, and pass on its warnings."""
    logger, records = logging.getLogger(library), list[logging.LogRecord]()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        records.append(record)
        return False

    thread = threading.get_ident()
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
    for record in records:
        if record.levelno >= logging.ERROR:
            raise ValueError(f"it is truncated or damaged ({record.getMessage()})")
    for record in records:
        warn(record.getMessage())
