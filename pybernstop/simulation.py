"""Drawing Poisson and negative-binomial counts from a scene."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Integers, Seed, as_finite, check_choice, require
from pybernstop.inputs.axes import wants_volume
from pybernstop.inputs.pixels import as_dispersion, as_pixels
from pybernstop.inputs.preparation import Axes, match_axes, prepare
from pybernstop.model.convolution import BOUNDARIES, Convolution
from pybernstop.model.likelihoods import draw_counts
from pybernstop.model.psf import as_psf


def simulate_counts(
    scene: ArrayLike,
    *,
    dispersion: float = math.inf,
    exposure: ArrayLike = 1.0,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    axes: Axes = None,
    rng: Seed = None,
) -> Integers:
    """Counts of mean μ = exposure·(psf ∗ scene) + background and variance μ + μ²/dispersion.

    The options are those of `reconstruct`. `rng` is a seed or a generator; by default, fresh
    entropy.

    Returns
    -------
    ndarray
        Whole numbers of counts, in the shape of the scene.

    Examples
    --------
    >>> counts = simulate_counts(np.full((300, 300), 20.0), dispersion=4, rng=0)
    >>> round(counts.mean()), round(counts.var() / 10)
    (20, 12)
    """
    signal = as_finite("scene", scene)
    require("scene", signal, signal >= 0, "non-negative")
    check_choice("boundary", boundary, BOUNDARIES)
    rates = {"exposure": exposure, "background": background}
    rates = {name: match_axes(name, values, scene) for name, values in rates.items()}
    pixels = as_pixels(np.zeros(signal.shape, bool), **rates)
    if psf is not None:
        data = prepare(scene, axes, volume=wants_volume(psf))
        stack, signals = data.stack, data.stack.split(signal)
        blur = Convolution(
            as_psf(data.match_psf(psf), len(stack.shape), max(stack.shape)), stack.shape, boundary
        )
        signal = stack.join(stack.map(lambda index, _: blur.forward(signals[index]), 1), float)
    mean = np.asarray(pixels.exposure * np.maximum(signal, 0) + pixels.background)
    return draw_counts(mean, as_dispersion(dispersion), np.random.default_rng(rng))
