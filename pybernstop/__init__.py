"""Adaptive acquisition and reconstruction for imaging with very few photons."""

from pybernstop._version import __version__
from pybernstop.phantom import shepp_logan

__all__ = [
    "__version__",
    "shepp_logan",
]
