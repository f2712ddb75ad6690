"""Warnings that point at the user's line, however deep in the package they arise."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from typing import Any

from pybernstop._threads import STARTED_FROM

# For each file, the registry with which Python shows a warning only once for each line.
_SHOWN: dict[str, dict[Any, Any]] = defaultdict(dict)


class DataWarning(UserWarning):
    """The data show something that the user should know, such as pixels that were left out.

    Examples
    --------
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", DataWarning)  # stop at the first one
    """


def warn(message: str, category: type[Warning] = DataWarning) -> None:
    """Issue a warning in the name of the nearest caller outside this package, from any thread."""
    frame = STARTED_FROM.get() or sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pybernstop."):
        frame = frame.f_back
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(message, category, file, frame.f_lineno, module, _SHOWN[file])
