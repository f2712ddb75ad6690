"""The bound on what adapting the dwell can gain, pixel by pixel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, as_number, as_probabilities, mask_of
from pybernstop.stopping.posterior import detection_chance


class Allocation(NamedTuple):
    """Fractional `trials` for each pixel, their `mse`, and that of fixed dwell."""

    trials: Floats
    mse: float
    fixed_mse: float


def oracle_allocation(scene: ArrayLike, budget: float, *, background: float = 0.0) -> Allocation:
    """The best split of the budget among the pixels, if the scene is known.

    Estimating a pixel without bias from m trials leaves a variance of at least σ²/m, where
    σ² = c(1 − c)/(1 − background)² and c is the probability of a detection. The mean variance is
    least for m ∝ σ, and is then (mean σ)²/budget. No stopping rule does better with unbiased
    pixel-by-pixel estimates. Estimates that use a prior, or average neighbours, can do better.

    Parameters
    ----------
    scene
        The true signal probabilities. Masked pixels get no trials and do not count.
    budget
        Mean trials a pixel.
    background
        The probability of a detection without any signal.

    Returns
    -------
    Allocation
        The fractional `trials` of each pixel, their mean squared error `mse`, and `fixed_mse`,
        which is that of the same budget spent evenly.

    Examples
    --------
    >>> best = oracle_allocation([0.1, 0.5], 80)
    >>> best.trials, round(best.mse, 6), round(best.fixed_mse, 6)
    (array([ 60., 100.]), 0.002, 0.002125)
    """
    budget = as_number("budget", budget, positive=True)
    background = as_number("background", background, below=1)
    chance = detection_chance(as_probabilities("scene", scene), background)
    seen = ~np.broadcast_to(mask_of(scene), chance.shape)
    if not seen.any():
        raise ValueError("scene is masked everywhere")
    deviation = np.sqrt(chance * (1 - chance)) / (1 - background)
    mean = float(deviation[seen].mean())
    trials = np.where(seen, budget * deviation / mean if mean else budget, 0.0)
    return Allocation(trials, mean**2 / budget, float(np.mean(deviation[seen] ** 2)) / budget)
