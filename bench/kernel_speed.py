"""How near the hot kernels come to what one core can do. This is a section of speed.py."""

from functools import partial

import numpy as np
from scenes import gaussian
from timing import best_time, one_core

from pybernstop._kernels.matching import match
from pybernstop.methods.grouping import Layout, collaborate
from pybernstop.methods.patch import COARSE
from pybernstop.model.convolution import Convolution
from pybernstop.solvers.denoising import Multilevel
from pybernstop.solvers.grid import Grid


def _show(name, operations, seconds, peak):
    rate = operations / seconds
    print(f"  {name:40}{rate / 1e9:6.1f} Gflop/s{rate / peak:6.0%}", flush=True)


@one_core()
def kernels():
    """Single-precision operations a second, against those of a matrix product in BLAS."""
    rng = np.random.default_rng(0)
    square = rng.random((1024, 1024), np.float32)
    peak = 2 * 1024**3 / best_time(lambda: square @ square)
    _show("BLAS", peak, 1, peak)
    for side in (512, 4096):
        image = rng.random((side, side), np.float32)
        advance = partial(Multilevel(image, 1.0, 0.1, Grid(image.shape)).advance, 64)
        # 11 operations for the pixel, and 9 for each of its two edges.
        _show(f"TV iteration, {side}²", 64 * 29 * image.size, best_time(advance), peak)
        blur = partial(Convolution(gaussian(9, 1.5), image.shape, "zero").forward, image)
        _show(f"separable 9×9 blur, {side}²", 34 * image.size, best_time(blur), peak)

    image = rng.random((512, 512), np.float32)
    layout = Layout(image.shape, COARSE)
    excluded = layout.flat(np.zeros(layout.starts), np.inf)
    window = layout.references, layout.offsets, layout.runs, layout.order
    matching = best_time(partial(match, layout.flat(image), excluded, *window, COARSE.members))
    pixels, members = layout.references.size * layout.offsets.size, COARSE.members
    _show("matching 16×16 patches", 3 * pixels * layout.order.size, matching, peak)
    whole = best_time(partial(collaborate, image, np.ones(image.shape), image, image, COARSE, 1))
    # For each group: its Gram matrix, the inverse of that, and one product with the patches.
    operations = 4 * pixels * members**2 + 2 * layout.references.size * members**3
    _show("regressing their groups", operations, whole - matching, peak)
