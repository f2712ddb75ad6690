"""`diagnose` and `reconstruct` on a Dask array.

A stack is processed signal by signal. A signal that is too large to fit at once is called a mosaic,
and is processed in overlapping tiles.
"""

from pybernstop.tiling.diagnosing import diagnose_lazily
from pybernstop.tiling.reconstructing import reconstruct_lazily

__all__ = ["diagnose_lazily", "reconstruct_lazily"]
