"""What every method of `reconstruct` provides, and a base for those that have one weight."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from pybernstop._checks import Booleans, Floats
from pybernstop._threads import thread_map
from pybernstop.denoiser.posterior import posterior
from pybernstop.methods.selection.folds import Fold, make_folds
from pybernstop.methods.selection.splitting import adaptive
from pybernstop.methods.selection.weights import search
from pybernstop.model.likelihood import Likelihood
from pybernstop.model.noise import COUNTS, Noise
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.solvers.iteration import ROUGH, Control, Solution

_FEW = 20  # counts in a whole signal that are too few to choose a weight by
EVERYTHING = frozenset(
    {"weight", "solver", "psf", "operator", "background", "dispersion", "fractions"}
)


@dataclass(frozen=True, eq=False)
class Settings:
    """What holds for a whole signal, in the user's units.

    `weights` and `shares` are by the names of a blend's candidates, or of the one method.
    """

    dispersion: float = math.inf
    noise: Noise = COUNTS
    alternative: Mapping[str, object] | None = None  # options that would fit the data too
    psf: Floats | None = None
    psf_change: str = ""  # how it differs from the one given
    weights: Mapping[str, float] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)


class Fit(NamedTuple):
    """An image in the model's units, and what is known of it."""

    image: Floats
    iterations: int = 0
    residual: float = 0.0
    variance: Floats | None = None
    objective: float | None = None
    ignored: Booleans | None = None  # pixels that the method itself left out


class Method(Protocol):
    """A way from counts to an image, in two steps, so that tiles can share their settings."""

    name: ClassVar[str]
    tol: ClassVar[float]  # unless the user gives one
    takes: ClassVar[frozenset[str]]  # what it can honour, of `EVERYTHING`

    def choose(
        self, model: Model, settings: Settings, rng: np.random.Generator, workers: int
    ) -> Settings:
        """Complete the `settings`, from the signal or from an excerpt of it."""

    def fit(self, model: Model, settings: Settings, control: Control) -> Fit:
        """The image of the signal, or of one tile of it."""

    def calibrated(self, operator: Operator) -> bool:
        """Whether `fit` gives a variance under this operator."""


@dataclass(frozen=True)
class Estimator(ABC):
    """A `Method` with one weight, which makes the image smoother as it grows."""

    solver: str = "auto"
    wavelet: str = "db4"

    name: ClassVar[str]
    tol: ClassVar[float] = 1e-5
    takes: ClassVar[frozenset[str]] = EVERYTHING
    degree: ClassVar[int] = 0  # the penalty grows as this power of the image's unit
    growth: ClassVar[float] = 0.0  # the best weight grows as this power of the exposure

    @abstractmethod
    def estimate(
        self,
        likelihood: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None = None,
    ) -> Solution:
        """The image, which may be padded. `start` is the estimate at a similar weight."""

    def first_weight(self, likelihood: Likelihood, operator: Operator) -> float:
        """Where the search for the weight begins."""
        return 1.0

    def known_weight(self, likelihood: Likelihood, workers: int) -> float | None:
        """A good weight, if one can be had without a search."""
        return None

    def objective(
        self, likelihood: Likelihood, operator: Operator, weight: float, image: Floats, workers: int
    ) -> float | None:
        """What `estimate` minimises, if there is such a thing."""
        return None

    def calibrated(self, operator: Operator) -> bool:
        return False

    def tune(self, folds: Sequence[Fold], workers: int) -> tuple[float, list[Floats]]:
        """The weight for the whole of the data, and each fold's image at about that weight."""
        data, operator = folds[0].training, folds[0].operator
        # A rough fit lags behind its weight. That misleads under a matrix, or at very many counts.
        care = max(math.sqrt(data.counts.mean() / 100), 1 if operator.averages else 10)
        limit = ROUGH.max_iter * min(math.ceil(math.sqrt(care)), 20)
        control = Control(ROUGH.tol / care, limit, max(workers // len(folds), 1))
        starts: list[Solution | None] = [None] * len(folds)
        known = self.known_weight(data, workers)
        first = self.first_weight(data, operator) if known is None else known

        def make(index: int, factor: float) -> Floats:
            training, start = folds[index].training, starts[index]
            starts[index] = found = self.estimate(
                training, operator, first * factor, control, start
            )
            return _unpadded(found.image, operator)

        if known is not None or data.counts.sum() < _FEW:
            return first, thread_map(lambda index: make(index, 1), range(len(folds)), workers)
        factor, images = search(make, folds, workers)
        return first * factor / folds[0].share ** self.growth, images

    def choose(
        self, model: Model, settings: Settings, rng: np.random.Generator, workers: int
    ) -> Settings:
        weight = settings.weights.get(self.name)
        if weight is None and model.likelihood.counts.any():
            weight = self.known_weight(model.likelihood, workers)
            if weight is None:
                weight, _ = self.tune(_judges(model, rng, workers), workers)
            weight /= model.unit**self.degree
        return replace(settings, weights={self.name: weight or 0.0}, shares={self.name: 1.0})

    def fit(self, model: Model, settings: Settings, control: Control) -> Fit:
        data, operator, report = model.likelihood, model.operator, control.report
        weight = settings.weights[self.name] * model.unit**self.degree

        def unpadded(solution: Solution) -> Solution:
            return solution._replace(image=_unpadded(solution.image, operator))

        if report is not None:
            control = replace(control, report=lambda solution: report(unpadded(solution)))
        solution = self.estimate(data, operator, weight, control)
        objective = self.objective(data, operator, weight, solution.image, control.workers)
        return Fit(*unpadded(solution)[:3], objective=objective)


class Weightless(Estimator):
    """An estimator with nothing to choose, and no iterations."""

    takes = EVERYTHING - {"weight", "solver", "psf", "operator"}

    @abstractmethod
    def image(self, likelihood: Likelihood, operator: Operator, workers: int) -> Floats: ...

    def estimate(
        self,
        likelihood: Likelihood,
        operator: Operator,
        weight: float,
        control: Control,
        start: Solution | None = None,
    ) -> Solution:
        return Solution(self.image(likelihood, operator, control.workers))

    def known_weight(self, likelihood: Likelihood, workers: int) -> float:
        return 0.0


def _judges(model: Model, rng: np.random.Generator, workers: int) -> list[Fold]:
    """Folds of held-out counts or, for a line or image under a stopping rule, the posterior mean.

    There only whole pixels could be held out, which would smooth thin lines away. The estimate
    nearest to the posterior mean has the least expected error, whatever the rule.
    """
    data, operator = model.likelihood, model.operator
    if not (adaptive(data) and operator.direct and len(operator.shape) < 3):
        return make_folds(model, rng, workers=workers)
    scale = np.sqrt(model.importance * (data.sensitivity > 0))
    return [Fold(data, operator, posterior(data, workers).mean, scale, share=1.0)]


def _unpadded(image: Floats, operator: Operator) -> Floats:
    """The part of a method's image that `operator` sees."""
    return np.ascontiguousarray(image[tuple(slice(length) for length in operator.shape)])
