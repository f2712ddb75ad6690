"""Results that print in a few lines, however large their arrays are."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def summarise(title: str, facts: Mapping[str, Any]) -> str:
    """The `title` and a line for each fact but None. An array shows its shape and its range.

    Examples
    --------
    >>> print(summarise("Result", {"image": np.eye(99), "weight": 1 / 3, "error": None}))
    Result
      image: (99, 99) float64, 0 to 1
      weight: 0.3333
    """
    lines = (
        f"  {name}: {_format_briefly(value)}" for name, value in facts.items() if value is not None
    )
    return "\n".join([title, *lines])


def _format_briefly(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    if not getattr(value, "ndim", 0):
        return reprlib.repr(value) if isinstance(value, list) else str(value)
    text = f"{value.shape} {value.dtype}"
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "buif":  # not lazy
        low, high = (end.reduce(value, axis=None) for end in (np.fmin, np.fmax))
        text += f", {low:.4g} to {high:.4g}"
    return text
