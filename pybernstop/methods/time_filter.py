"""A linear filter along time that keeps, in each tile, the time courses of a pilot estimate.

A still tile has one such course, and its frames are averaged. A cell that flashes adds another, a
volume has a few, and unrelated frames keep them all. Each pixel is mixed only with itself in other
frames, so the noise of neighbouring pixels stays independent, as the learned prior assumes.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map

_SIDE = 20  # of a tile, in pixels; tiles overlap by half
_PROFILE = np.sin(np.pi * (np.arange(_SIDE, dtype=np.float32) + 0.5) / _SIDE) ** 2
_TAPER = np.outer(_PROFILE, _PROFILE).ravel()  # the tapers of overlapping tiles sum to 1


def filter_time(
    residual: Floats,
    exposure: Floats,
    pilot: Floats,
    variance: Floats,
    offset: Floats,
    workers: int,
) -> tuple[Floats, Floats]:
    """The filtered rates, and the exposure at which Poisson counts would be as precise.

    All arrays are (frames, rows, columns). The `residual` is the counts less their mean under the
    `pilot`, which has this `variance`. The `offset` is the background, as a rate.
    """
    from scipy.ndimage import gaussian_filter

    (frames, rows, columns), half = pilot.shape, _SIDE // 2
    # The pilot's own noise is fine-grained, so a slight blur keeps it out of the time courses.
    guide = gaussian_filter(pilot, (0, 0.6, 0.6))
    height, width = (length + -length % _SIDE + _SIDE + half for length in (rows, columns))
    down, across = (np.pad(np.arange(n), (half, 2 * _SIDE), "symmetric") for n in (rows, columns))
    sums = np.zeros((2, frames, height, width), np.float32)

    def filter_strip(top: int) -> None:
        inputs = residual, exposure, pilot, guide, variance, offset
        strip = np.array([values[:, down[top : top + _SIDE]] for values in inputs])
        for left in 0, half:
            tiles = strip.take(across[left : left + width - half], 3).reshape(
                6, frames, _SIDE, -1, _SIDE
            )
            filtered = _filter_tiles(*np.moveaxis(tiles, 3, 1).reshape(6, -1, frames, _SIDE**2))
            filtered = np.moveaxis(filtered.reshape(2, -1, frames, _SIDE, _SIDE), 1, 3)
            sums[:, :, top : top + _SIDE, left : left + width - half] += filtered.reshape(
                2, frames, _SIDE, -1
            )

    for first in 0, half:  # strips that are filtered at the same time do not overlap
        thread_map(filter_strip, range(first, rows + half, _SIDE), workers)
    rate, noise = sums[:, :, half : half + rows, half : half + columns]
    return rate, 1 / noise


def _filter_tiles(
    residual: Floats,
    exposure: Floats,
    pilot: Floats,
    guide: Floats,
    variance: Floats,
    offset: Floats,
) -> Floats:
    """The tapered rates and inverse exposures. Each array is (tiles, frames, pixels)."""
    weights, frames = _TAPER[:, None] / _TAPER.sum(), pilot.shape[1]
    usual, level = exposure @ weights, (pilot + offset) @ weights
    usual += 1e-5 * usual.mean(axis=1, keepdims=True) + 1e-12
    noise = np.sqrt((level + 0.05 * level.mean(axis=1, keepdims=True) + 1e-6) / usual)
    whitened = (guide / noise).astype(float)
    energies, courses = np.linalg.eigh((whitened * weights.T) @ whitened.mT)

    # A course is half kept if its energy equals its cost. That is at least the pilot's own noise.
    # It is far more for the first few, since each of those adds much to the noise of the average
    # of many frames. The numbers are empirical.
    error = np.mean((variance * exposure) @ weights / (usual * noise**2), axis=1) + 1e-12
    costs = error * (0.6 + 0.07 * (frames / np.arange(frames, 0, -1)) ** 1.5)
    odds = np.maximum(energies / costs, 0) ** 2.5
    odds[:, -1] = 1e9  # the strongest course holds the flux, however faint that is
    mix = ((courses * (odds / (1 + odds))[:, None]) @ courses.mT * noise / noise.mT).astype(
        np.float32
    )

    # A pixel may have more or less exposure than its tile, in the frames that are mixed.
    squares = mix**2 / usual.mT + 1e-12
    total = squares.sum(axis=2, keepdims=True)
    relative = squares @ (exposure / usual) / total + 1e-6
    rate = mix @ pilot + mix @ (residual / usual) / relative
    return np.array([rate * _TAPER, total / relative * _TAPER])
