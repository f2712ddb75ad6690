"""What `reconstruct` returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from pybernstop._checks import Floats


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """An image and how it was made.

    For a stack, every attribute but `image` is an array with one entry for each signal.

    Attributes
    ----------
    image
        A probability per pulse if there were trials; otherwise counts per unit exposure.
    method
        As given or, for ``"auto"``, the main parts of the blend.
    weight, dispersion
        As given or chosen. For ``"auto"``, the weight is that of its reweighted TV.
    objective
        The negative log-likelihood, without the terms that hold no unknown, plus weight·penalty.
        None for a method that minimises no one thing.
    iterations, converged, residual
        The work of the solver, whether it met `tol`, and the figure that `tol` bounds.
    blend
        The share of each estimate in the image.
    """

    image: Floats = field(repr=False)
    method: Any
    weight: Any
    dispersion: Any
    objective: Any
    iterations: Any
    converged: Any
    residual: Any
    blend: Any

    def summary(self) -> dict[str, Any]:
        """Everything but the image, fit for JSON: an infinite number is the string ``"inf"``."""
        return {name: _plain(getattr(self, name)) for name in FACTS}


FACTS = [attribute.name for attribute in fields(Reconstruction)[1:]]


def stacked(
    image: Floats, parts: Sequence[Reconstruction], outer: tuple[int, ...]
) -> Reconstruction:
    """One result for a stack, from those of its signals."""
    if not outer:
        return Reconstruction(image, *(getattr(parts[0], name) for name in FACTS))
    columns = ([getattr(part, name) for part in parts] for name in FACTS)
    return Reconstruction(image, *(None if c[0] is None else np.reshape(c, outer) for c in columns))


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
