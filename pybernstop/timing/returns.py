"""Where a lidar's returns are: the cells that hold more than background.

A cell is a square tile of pixels in one range gate.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats
from pybernstop.model.binning import fill_blocks, sum_blocks

TILE = 4  # the side of the smallest tiles, in pixels
_ENDS: Any = ("constant", "constant", "wrap")  # filters wrap round in time only
_MEDIAN_CHI_SQUARED = 0.455  # with one degree of freedom
_PROFILE_ERROR = 0.008  # the relative standard error of the background's profile, at best
# The highest probability that background alone is taken for a surface, in the test of single tiles.
# It is up to four times higher for larger squares, because only they can find a faint surface.
_FALSE_ALARM = 0.01


def find_returns(
    cells: Floats, exposure: Floats, width: int, reach: int
) -> tuple[Booleans, Booleans, Floats, int]:
    """Test `width` gates at a time, in squares from one tile to the whole image.

    `cells` are the counts, and their background is in proportion to `exposure`, times a level for
    each tile and a profile in time. A return occupies `reach` gates to either side. Larger squares
    omit the tiles in which smaller ones found a surface. So a faint wall is found, but the sky
    around a bright object is not taken for a surface.

    Returns
    -------
    occupied, surface
        The cells near a return, and the tiles near a surface.
    profile
        The background's profile.
    scale
        The side, in tiles, of the largest squares that added a tenth to the surface.
    """
    from scipy.ndimage import grey_closing, maximum_filter, median_filter, uniform_filter
    from scipy.special import kl_div

    occupied, surface = np.zeros(cells.shape, bool), np.zeros(cells.shape[:2], bool)
    profile = np.ones(cells.shape[-1], np.float32)
    scale = 1

    def expect_background(free: Booleans) -> Floats:
        """The mean counts of the cells that are `free` of returns, and 0 in the others."""
        mean = exposure * profile * np.broadcast_to(free, cells.shape)
        mean *= (np.sum(cells, -1, where=free) / np.maximum(mean.sum(-1), 1e-9))[..., None]
        return np.asarray(mean)

    def fit_profile(free: Booleans) -> Floats:
        """A slow change, as from haze or dead time, times the ripple of uneven bins."""
        mean = expect_background(free).sum((0, 1)) + 1
        rough = profile * (np.sum(cells, (0, 1), where=free) + 1) / mean
        # The first median keeps a slope at either end, but would keep a return there too.
        smooth = median_filter(rough, max(len(rough) // 4, 8 * reach), mode="nearest")
        smooth = np.minimum(smooth, median_filter(rough, 8 * reach))
        # A wall at one range looks like a wide bin. So each gate's excess is shrunk and limited by
        # the variance of the ripple, which is found from second differences, less the shot noise.
        variance = np.median(np.diff(rough / smooth, 2) ** 2) / (6 * _MEDIAN_CHI_SQUARED)
        ripple = max(variance - np.median(2 / mean), 0)
        excess = np.minimum(rough / smooth - 1, 4 * np.sqrt(ripple)) * ripple / (ripple + 1 / mean)
        return np.asarray(smooth * (1 + excess) / smooth.mean(), np.float32)

    def test_squares(free: Booleans, side: int, chance: float = 1.0) -> Booleans:
        """The cells near a square of `side` tiles with a return. Squares overlap by half."""
        if not free.any():
            return free
        half, window = max(side // 2, 1), (min(side, 2), min(side, 2), width)
        seen, mean = (
            uniform_filter(sum_blocks(values, (half, half, 1)), window, mode=_ENDS)
            * np.prod(window, dtype="f")
            for values in (cells * free, expect_background(free))
        )
        # One photon is added over the whole range, so that no cell has a mean of zero.
        mean = mean.clip(0) + width / len(profile) * profile
        # Chernoff's bound on the Poisson tail, with the `chance` shared among all the cells.
        least = (1 + _PROFILE_ERROR**2 * mean) * np.log(seen.size / chance, dtype=np.float32)
        hit = (seen > mean) & (kl_div(seen, mean, out=mean) > least)
        hit = maximum_filter(hit, (3, 3, 2 * reach + 1), mode=_ENDS)
        return fill_blocks(hit, (half, half, 1), cells.shape)

    profile = fit_profile(~occupied)
    profile = fit_profile(~test_squares(~occupied, 1))  # without the bright returns, this time
    for side in (2**level for level in range((max(cells.shape[:2]) - 1).bit_length() + 1)):
        new = test_squares(~surface[..., None], side, _FALSE_ALARM * min(side, 4))
        # Beside a known surface a false hit only costs time, so the test is more lenient.
        occupied |= new | (surface.any() and test_squares(~occupied, side))
        scale = side if np.sum(new.any(-1) & ~surface) > surface.sum() / 10 else scale
        surface |= new.any(-1)
        profile = fit_profile(~occupied)
    # Gaps of up to four such squares are filled: they may be dark parts of the same surface.
    return occupied, grey_closing(surface, (4 * scale - 1,) * 2), profile, scale


def fit_trials(tiles: Floats, photons: Floats, seen: NDArray[Any], widths: Floats) -> float | None:
    """The number of pulses for which pile-up explains how the background falls with range.

    `tiles` are the histograms of the tiles, and `photons` those of each pixel that was `seen`. The
    result is None unless pile-up fits clearly better than a background that is even in time.
    """
    # Sums over 4 × 4 tiles, in about 24 gates, have enough photons to show the fall.
    tiles = sum_blocks(tiles, (4, 4, 1), float)
    gate = 1, 1, -(-len(widths) // 24)
    counts = sum_blocks(tiles, gate)
    ended = sum_blocks((tiles.cumsum(-1) - tiles / 2) * widths, gate)  # pulses that gave a photon
    whole = sum_blocks(sum_blocks(seen, 4 * TILE, float)[..., None] * widths, gate)

    def measure_misfit(trials: float) -> float:
        """The background's misfit. The median and Cauchy's loss keep returns from affecting it."""
        waiting = whole - ended / trials + 1e-9
        mean = waiting * np.median(counts / waiting, -1, keepdims=True)
        return float(np.log1p((counts - mean) ** 2 / (4 * mean + 4)).sum())

    best = min(max(photons.max(), 1) * (1 + np.geomspace(1e-4, 30, 60)), key=measure_misfit)
    return best if measure_misfit(best) < 0.8 * measure_misfit(np.inf) - 5 else None
