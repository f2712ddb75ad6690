"""Libraries that only some formats need."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """The module, or an ``ImportError`` that gives the command which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'this file needs {module}; install it with: pip install "pybernstop[{extra}]"'
        ) from error
