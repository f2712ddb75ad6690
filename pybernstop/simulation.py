"""Drawing Poisson and negative-binomial counts from a scene."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Integers, Seed, as_finite, check_choice, require
from pybernstop.inputs.stacks import Stack
from pybernstop.model.convolution import BOUNDARIES, Convolution
from pybernstop.model.negative_binomial import draw_counts
from pybernstop.model.observation import as_dispersion, as_pixels
from pybernstop.model.psf import as_psf


def simulate_counts(
    scene: ArrayLike,
    *,
    dispersion: float = math.inf,
    exposure: ArrayLike = 1.0,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    axes: int | Sequence[int] | None = None,
    rng: Seed = None,
) -> Integers:
    """Counts of mean μ = exposure·(psf ∗ scene) + background and variance μ + μ²/dispersion.

    The options are those of `reconstruct`. `rng` is a seed or a generator; by default, fresh
    entropy.

    Examples
    --------
    >>> counts = simulate_counts(np.full((300, 300), 20.0), dispersion=4, rng=0)
    >>> round(counts.mean()), round(counts.var() / 10)
    (20, 12)
    """
    signal = as_finite("scene", scene)
    require("scene", signal, signal >= 0, "non-negative")
    check_choice("boundary", boundary, BOUNDARIES)
    pixels = as_pixels(np.zeros(signal.shape, bool), exposure=exposure, background=background)
    if psf is not None:
        stack = Stack(signal.shape, axes)
        blur = Convolution(as_psf(psf, len(stack.shape)), stack.shape, boundary)
        signals = stack.split(signal)
        signal = stack.join(stack.map(lambda index, _: blur.forward(signals[index]), 1), float)
    mean = np.asarray(pixels.exposure * np.maximum(signal, 0) + pixels.background)
    return draw_counts(mean, as_dispersion(dispersion), np.random.default_rng(rng))
