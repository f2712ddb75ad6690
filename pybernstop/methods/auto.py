"""The default method, which picks the way that suits the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pybernstop.methods.blend import Blend
from pybernstop.methods.deconvolution import Deconvolution
from pybernstop.methods.learned import Learned
from pybernstop.methods.method import EVERYTHING, Estimator, Fit, Settings
from pybernstop.methods.patch import Patch
from pybernstop.methods.penalised import TV, Sparse
from pybernstop.methods.reweighted import ReweightedTV
from pybernstop.methods.smooth import Smooth
from pybernstop.methods.volumes import Pooled, Sections
from pybernstop.model.observation import Model
from pybernstop.model.operators import Operator
from pybernstop.solvers.iteration import Control


@dataclass(frozen=True)
class Auto:
    """The learned prior for a line, an image or a PSF, and a blend for anything else."""

    solver: str = "auto"
    wavelet: str = "db4"

    name: ClassVar[str] = "auto"
    tol: ClassVar[float] = 1e-3
    takes: ClassVar[frozenset[str]] = EVERYTHING - {"weight", "solver", "fractions"}

    def choose(
        self, model: Model, settings: Settings, rng: np.random.Generator, workers: int
    ) -> Settings:
        return _way(model.operator).choose(model, settings, rng, workers)

    def fit(self, model: Model, settings: Settings, control: Control) -> Fit:
        return _way(model.operator).fit(model, settings, control)

    def calibrated(self, operator: Operator) -> bool:
        return _way(operator).calibrated(operator)


def _way(operator: Operator) -> Estimator | Blend | Deconvolution:
    if operator.psf is not None:
        return Deconvolution()
    if not operator.direct:
        return Blend([ReweightedTV(), TV(), Sparse(), Smooth()])
    if len(operator.shape) < 3:
        return Learned()
    sections = [Sections()] if min(operator.shape) >= 8 else []  # thinner ones hold little to see
    return Blend([Learned(), Pooled(axis=0), *sections, Patch(), ReweightedTV()], least=-0.2)
