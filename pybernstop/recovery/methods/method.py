"""What every named method of `reconstruct` provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pybernstop._checks import Floats
from pybernstop.recovery.model.likelihoods import Likelihood
from pybernstop.recovery.model.operators import Operator
from pybernstop.recovery.solvers.iteration import Control, Solution


@dataclass(frozen=True)
class Method(ABC):
    """A way from counts to an image, with one weight that makes it smoother as it grows."""

    solver: str = "auto"
    wavelet: str = "db4"

    tol: ClassVar[float] = 1e-5  # unless the user gives one
    degree: ClassVar[int] = 0  # the penalty grows as this power of the image's unit
    growth: ClassVar[float] = 0.0  # the best weight grows as this power of the exposure

    @abstractmethod
    def fit(
        self,
        likelihood: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None = None,
    ) -> Solution:
        """The image, which may be padded. `start` is this method's fit at a similar weight."""

    def first_weight(self, likelihood: Likelihood, operator: Operator) -> float:
        """Where the search for the weight begins."""
        return 1.0

    def known_weight(self, likelihood: Likelihood, workers: int) -> float | None:
        """A good weight, if one can be had without a search."""
        return None

    def objective(
        self, likelihood: Likelihood, operator: Operator, weight: float, image: Floats
    ) -> float | None:
        """What `fit` minimises, if there is such a thing."""
        return None


def unpadded(image: Floats, operator: Operator) -> Floats:
    """The part of a method's image that `operator` sees."""
    return np.ascontiguousarray(image[tuple(slice(length) for length in operator.shape)])


def gradient_noise(likelihood: Likelihood, operator: Operator) -> float:
    """The standard deviation of the likelihood's gradient in a pixel of a flat scene."""
    information = likelihood.gain / likelihood.unit_variance(np.array(likelihood.typical))
    return math.sqrt(float(information.mean())) * operator.noise_gain
