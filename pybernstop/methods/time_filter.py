"""A linear filter along time that keeps, in each tile, the time courses of a pilot estimate.

The time courses are the pilot's principal components along time. A still tile has one, so its
frames are averaged. A cell that flashes adds another, a volume has a few, and unrelated frames have
one each. Each pixel is mixed only with itself in other frames, so the noise of neighbouring pixels
stays independent, as the learned prior assumes.
"""

from __future__ import annotations

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map
from pybernstop.model.smoothing import smooth_step

_SIDE = 20  # of a tile, in pixels; tiles overlap by half
_PROFILE = np.sin(np.pi * (np.arange(_SIDE, dtype=np.float32) + 0.5) / _SIDE) ** 2
_TAPER = np.outer(_PROFILE, _PROFILE).ravel()  # the tapers of overlapping tiles sum to 1


def filter_time(
    residual: Floats,
    exposure: Floats,
    pilot: Floats,
    variance: Floats,
    background: Floats,
    workers: int,
) -> tuple[Floats, Floats]:
    """The filtered rates, and the exposure at which Poisson counts would be as precise.

    All arrays are (frames, rows, columns). The `residual` is the counts less their mean under the
    `pilot`, which has this `variance`. The `background` is a rate, as the pilot is.
    """
    from scipy.ndimage import gaussian_filter

    frames, rows, columns = pilot.shape
    half = _SIDE // 2
    # The pilot's own noise is fine-grained, so a slight blur keeps it out of the time courses.
    smooth_pilot = gaussian_filter(pilot, (0, 0.6, 0.6))
    height, width = (length + -length % _SIDE + _SIDE + half for length in (rows, columns))
    row_index = np.pad(np.arange(rows), (half, 2 * _SIDE), "symmetric")
    column_index = np.pad(np.arange(columns), (half, 2 * _SIDE), "symmetric")
    sums = np.zeros((2, frames, height, width), np.float32)

    def filter_strip(top: int) -> None:
        inputs = residual, exposure, pilot, smooth_pilot, variance, background
        strip = np.array([values[:, row_index[top : top + _SIDE]] for values in inputs])
        for left in 0, half:
            span = slice(left, left + width - half)
            tiles = strip.take(column_index[span], 3).reshape(len(inputs), frames, _SIDE, -1, _SIDE)
            tiles = np.moveaxis(tiles, 3, 1).reshape(len(inputs), -1, frames, _SIDE**2)
            filtered = _filter_tiles(*tiles).reshape(2, -1, frames, _SIDE, _SIDE)
            joined = np.moveaxis(filtered, 1, 3).reshape(2, frames, _SIDE, -1)
            sums[:, :, top : top + _SIDE, span] += joined

    for first in 0, half:  # strips that are filtered at the same time do not overlap
        thread_map(filter_strip, range(first, rows + half, _SIDE), workers)
    rate, inverse_exposure = sums[:, :, half : half + rows, half : half + columns]
    return rate, 1 / inverse_exposure


def _filter_tiles(
    residual: Floats,
    exposure: Floats,
    pilot: Floats,
    smooth_pilot: Floats,
    variance: Floats,
    background: Floats,
) -> Floats:
    """The tapered rates and inverse exposures. Each array is (tiles, frames, pixels)."""
    frames = pilot.shape[1]
    weights = _TAPER[:, None] / _TAPER.sum()
    tile_exposure = exposure @ weights
    level = (pilot + background) @ weights
    tile_exposure += 1e-5 * tile_exposure.mean(axis=1, keepdims=True) + 1e-12
    noise = np.sqrt((level + 0.05 * level.mean(axis=1, keepdims=True) + 1e-6) / tile_exposure)
    whitened = (smooth_pilot / noise).astype(float)
    energies, courses = np.linalg.eigh((whitened * weights.T) @ whitened.mT)

    # A course passes with a gain of 1/2 if its energy equals its threshold, which is about the
    # pilot's own noise. The strongest few have far higher thresholds, since each of them adds much
    # to the noise of an average of many frames. The numbers are empirical.
    pilot_noise = np.mean((variance * exposure) @ weights / (tile_exposure * noise**2), axis=1)
    pilot_noise += 1e-12
    thresholds = pilot_noise * (0.6 + 0.07 * (frames / np.arange(frames, 0, -1)) ** 1.5)
    gains = smooth_step(energies / thresholds, 2.5)
    gains[:, -1] = 1  # the strongest course holds the flux, however faint that is
    mix = ((courses * gains[:, None]) @ courses.mT * noise / noise.mT).astype(np.float32)

    # A pixel may have more or less exposure than its tile, in the frames that are mixed.
    frame_variances = mix**2 / tile_exposure.mT + 1e-12
    tile_variance = frame_variances.sum(axis=2, keepdims=True)
    relative_exposure = frame_variances @ (exposure / tile_exposure) / tile_variance + 1e-6
    rate = mix @ pilot + mix @ (residual / tile_exposure) / relative_exposure
    return np.array([rate * _TAPER, tile_variance / relative_exposure * _TAPER])
