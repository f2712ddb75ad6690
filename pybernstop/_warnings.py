"""Warnings that point at the user's line, however deep in the package they arise."""

from __future__ import annotations

import inspect
import warnings


class DataWarning(UserWarning):
    """The data show something that the user should know, such as pixels that were left out.

    Examples
    --------
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", DataWarning)  # stop at the first one
    """


def warn(message: str, category: type[Warning] = DataWarning) -> None:
    """Issue a warning that points at the line of the nearest caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pybernstop."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
