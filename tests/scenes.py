"""Small scenes, and the errors by which images of them are judged."""

import numpy as np
from scipy import ndimage

import pybernstop as bs

PHANTOM = 0.001 + 0.1 * bs.shepp_logan(80)
ROWS, COLUMNS = np.indices((80, 80))
STRIPES = 0.04 + 0.03 * np.sin(ROWS / 2 + COLUMNS / 3) * (COLUMNS > 20)
PSF = np.outer(*[np.exp(-(np.arange(-2, 3) ** 2) / 2)] * 2)
RULES = {
    "fixed": bs.Rule.fixed(100),
    "adaptive": bs.design(bs.Beta(2, 152), 100, scene=PHANTOM),
    "five photons": bs.Rule.until_detections(5, max_trials=20_000),
    "first photon": bs.Rule.until_detections(1, max_trials=5000),
}
Y, X = np.indices((96, 96))


def draw_cells(discs, spots):
    """Discs with bright rims, and spots, on the grid of `Y` and `X`. The mean is 1."""
    scene = np.full(X.shape, 0.2)
    for y, x, radius, level in discs:
        distance = np.hypot(Y - y, X - x) - radius
        scene += level * (0.5 * (distance < 0) + np.exp(-(distance**2) / 3))
    for y, x in spots:
        scene += 2 * np.exp(-((Y - y) ** 2 + (X - x) ** 2) / 3)
    return scene / scene.mean()


def cells(seed=0):
    """Cells at random places."""
    rng = np.random.default_rng(seed)
    discs = rng.uniform([0, 0, 6, 0.4], [96, 96, 12, 1], (9, 4))
    return draw_cells(discs, rng.uniform(0, 96, (8, 2)))


# A crop of random cells may be blank. These are spread evenly, so that every crop holds detail.
EVEN_CELLS = draw_cells(
    [(15 + n // 3 * 32, 12 + n % 3 * 32 + n, 7 + n % 4, 1 - n / 15) for n in range(9)],
    [(5 + 12 * n, (30 + 37 * n) % 96) for n in range(8)],
)


def error(image, truth):
    return np.mean((image - truth) ** 2)


def best_blur_error(counts, trials, truth):
    pairs = (
        [ndimage.gaussian_filter(1.0 * a, width) for a in np.broadcast_arrays(counts, trials)]
        for width in np.geomspace(0.3, 8, 15)
    )
    return min(error(k / np.maximum(m, 1e-9), truth) for k, m in pairs)
