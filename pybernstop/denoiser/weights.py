"""The network's weights, in the layouts that src/network.pyx multiplies by."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from threading import Lock

import numpy as np

from pybernstop._checks import Floats

# The side of Winograd's tiles at each level. Larger ones multiply less, but have more weights to
# fetch, and extend beyond the coarse levels of a small image.
TILES = 6, 6, 4, 4, 4
POINTS = 0, 1, -1, 0.5, -0.5, 2, -2  # to interpolate at; a tile of side n uses n + 1, and ∞
CACHE_LINE = 64  # bytes

_loading = Lock()


def load_layers(transposed: bool) -> dict[str, tuple[Floats, Floats]]:
    """Each layer's weights and bias, by its name in training/network.py. They are loaded once.

    The `transposed` network gives the transposed result from a transposed image.
    """
    with _loading:
        return _load(transposed)


@cache
def _load(transposed: bool) -> dict[str, tuple[Floats, Floats]]:
    with files(__package__).joinpath("weights.npz").open("rb") as file, np.load(file) as stored:
        names = [name.removesuffix(".bias") for name in stored if name.endswith(".bias")]
        pairs = [(stored[f"{name}.weight"], stored[f"{name}.bias"]) for name in names]
    return {
        name: _rearrange_layer(name, *pair, transposed)
        for name, pair in zip(names, pairs, strict=True)
    }


def _rearrange_layer(
    name: str, weight: Floats, bias: Floats, transposed: bool
) -> tuple[Floats, Floats]:
    """From PyTorch's (outputs, inputs, rows, columns) to (rows, columns, inputs, outputs)."""
    weight, bias = weight.astype(np.float32).transpose(2, 3, 1, 0), bias.astype(np.float32)
    if transposed:
        weight = weight.swapaxes(0, 1)
    if transposed and name.startswith("leave"):  # its first 45 outputs are five sets of 3×3 taps
        order = np.r_[np.arange(45).reshape(5, 3, 3).swapaxes(1, 2).ravel(), 45:48]
        weight, bias = weight[..., order], bias[order]
    if name.startswith("up"):  # stored with inputs first; a product gives two pixels of one row
        weight, bias = weight.transpose(0, 3, 1, 2), np.tile(bias, 2)
    if name.endswith("gate"):
        bias = bias + 1
    if len(weight) == 3:
        transform = _make_filter_transform(TILES[int(name.split(".")[1])])
        # Not by BLAS, whose rounding depends on its number of threads.
        weight = np.einsum("tk,kn->tn", transform, np.ascontiguousarray(weight).reshape(9, -1))
    return _copy_aligned(weight), _copy_aligned(bias)


@cache
def _make_filter_transform(side: int) -> Floats:
    """G ⊗ G, which takes a 3×3 filter to Winograd's form for tiles of this `side`.

    The row of G for a finite point p is (1, p, p²)/Π(p − q), over the other finite points q.
    """
    points = POINTS[: side + 1]
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    g = np.array([*rows, [0, 0, 1]])
    return np.kron(g, g).astype(np.float32)


def _copy_aligned(values: Floats) -> Floats:
    """A copy that starts on a cache line, so that no vector straddles two."""
    space = np.empty(values.nbytes + CACHE_LINE, np.uint8)
    start = -space.ctypes.data % CACHE_LINE
    copy = space[start : start + values.nbytes].view(np.float32).reshape(values.shape)
    copy[...] = values
    return copy
