"""The learned prior as training/network.py defines it, and a small stored example of its results.

After a change of weights, store the example again, from the repository's root and with PyTorch:

    python -m tests.denoiser.prior_oracle
"""

from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).with_name("prior_example.npz")
KINDS = "faint", "poisson", "many", "bright patch", "hole", "binomial", "negative binomial", "zeros"


def scene(shape):
    """Rates between 0.05 and 0.75, with edges and texture, and unlike their mirror images."""
    y, x = np.indices((1, *shape)[-2:])
    return (0.05 + 0.4 * (np.sin(x / 7) * np.cos(y / 5) > 0.2) + (x + 2 * y) % 23 / 75).reshape(
        shape
    )


def measure(kind, shape, seed=0):
    """The arguments of `denoise` for a kind of data."""
    rng, rate = np.random.default_rng(seed), scene(shape)
    middle = tuple(slice(side // 4, side * 3 // 4) for side in shape)
    if kind == "binomial":
        trials = rng.integers(1, 30, shape)
        trials[middle] = 0
        return {"counts": rng.binomial(trials, rate), "exposure": trials, "curvature": -1.0}
    if kind == "negative binomial":
        counts = rng.negative_binomial(3, 3 / (3 + 20 * rate))
        return {"counts": counts, "exposure": 20.0, "curvature": 20 / 3}
    exposure = {"faint": 3e-3, "many": 3e5, "zeros": 0.0}.get(kind, 8.0)
    if kind == "bright patch":
        rate[middle] *= 2e4
    if kind == "hole":
        exposure = rng.integers(1, 16, shape)
        exposure[middle] = 0
    return {
        "counts": rng.poisson(exposure * rate),
        "exposure": 1.0 if kind == "zeros" else exposure,
    }


@cache
def _prior():
    from training import network

    return network.Prior().load(files("pybernstop.denoiser") / "weights.npz")


def oracle(counts, exposure, curvature=None):
    """The mean and the variance. Needs PyTorch, and the repository's root on the path."""
    from training import network

    usual = np.mean(exposure) or 1.0
    curvature = None if curvature is None else curvature / usual
    mean, variance = network.denoise(_prior(), np.atleast_2d(counts), exposure / usual, curvature)
    return np.reshape([mean / usual, variance / usual**2], (2, *np.shape(counts)))


if __name__ == "__main__":
    shapes = {"poisson": (37, 50), "binomial": (41, 33), "bright patch": (19, 26), "hole": (2100,)}
    arrays = {}
    for kind, shape in shapes.items():
        data = measure(kind, shape)
        arrays |= {f"{kind}: {name}": values for name, values in data.items()}
        arrays[f"{kind}: expected"] = oracle(**data).astype(np.float32)
    np.savez_compressed(EXAMPLE, **arrays)
