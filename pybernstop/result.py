"""What `reconstruct` returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Booleans, Floats, Integers
from pybernstop._json import plain
from pybernstop.inputs.noise import COUNTS, Noise

MAPS = ("image", "error", "ignored")  # the attributes that have a value for each pixel


@dataclass(frozen=True, eq=False, repr=False)
class Reconstruction:
    """An image and how it was made.

    `image`, `error` and `ignored` are arrays of the kind that the counts were: NumPy, Dask or
    xarray. For a stack, every other attribute is an array with one entry for each signal.

    Attributes
    ----------
    image
        A probability per pulse if there were trials; otherwise counts per unit exposure.
    error
        Each pixel's standard error, in the same unit. None where none is calibrated: under a PSF
        or an operator, and for any method but ``"auto"`` and ``"learned"``.
    shifts
        For a movie under ``"auto"``, of shape (frames, 2): how far the scene has moved since the
        first frame, in rows and columns. They are 0 unless motion is clear, and always for an axis
        named Z. Each frame of the image stays where it was. None for other signals and methods.
    ignored
        True where a count was left out: masked, or taken for a defect.
    method, blend
        The main estimates in the image, and the share of each: ``{"learned": 1.0}``, for instance.
    weight
        That of the main estimate, as given or chosen; 0 if it has none.
    noise, dispersion, psf
        As used, whether given or found.
    psf_change
        What ``"auto"`` changed in the given PSF, in words; empty if nothing.
    alternative
        Options of `reconstruct` that would fit the data too, where ``"auto"`` took an excess of
        variance for fine texture: a `noise` or a `dispersion`. Otherwise it is empty.
    objective
        The negative log-likelihood, without the terms that hold no unknown, plus weight·penalty.
        None for a method that minimises no one thing.
    iterations, converged, residual
        The work of the solver, whether it met `tol`, and the figure that `tol` bounds. For a stack,
        ``if result.converged`` asks whether every signal did.
    """

    image: Floats
    method: str | NDArray[np.str_]
    weight: float | Floats
    dispersion: float | Floats
    objective: float | Floats | None
    iterations: int | Integers
    converged: bool | Booleans
    residual: float | Floats
    blend: dict[str, float] | NDArray[np.object_]
    ignored: Booleans
    psf: Floats | None
    noise: Noise | NDArray[np.object_]
    alternative: dict[str, Noise | float] | NDArray[np.object_]
    psf_change: str | NDArray[np.str_]
    error: Floats | None = None
    shifts: Floats | None = None

    def compute(self) -> Reconstruction:
        """The result in memory. A lazy one is computed, all its attributes in one pass."""
        if not hasattr(self.converged, "__dask_graph__"):
            return self
        from dask.base import compute

        return replace(self, **compute(vars(self))[0])

    def summary(self) -> dict[str, Any]:
        """What was used, and the number of ignored pixels, fit for JSON: infinity is ``"inf"``."""
        maps: dict[str, Any] = {"image": None, "error": None, "ignored": np.sum(self.ignored)}
        found = replace(self, **maps).compute()
        facts = {name: getattr(found, name) for name in FACTS if name not in ("psf", "shifts")}
        facts["noise"] = np.frompyfunc(Noise.summary, 1, 1)(np.asarray(found.noise))
        return dict(plain({**facts, "ignored": int(found.ignored)}))

    def __repr__(self) -> str:
        bars = "" if self.error is None else ", with errors"
        facts = "lazy" if hasattr(self.converged, "__dask_graph__") else str(self)
        return f"<Reconstruction of shape {self.image.shape}{bars}: {facts}>"

    def __str__(self) -> str:
        """What was used, in a line. For a stack, the range over its signals."""
        if hasattr(self.converged, "__dask_graph__"):
            return repr(self)
        parts = (part for method in np.ravel(self.method) for part in method.split(" + "))
        facts = [f"Method {' + '.join(dict.fromkeys(parts))}"]
        figures: list[tuple[str, Any, float]] = [("weight", self.weight, 0)]
        figures.append(("dispersion", self.dispersion, np.inf))
        noises = dict.fromkeys(np.asarray(self.noise).flat)
        for name, usual in COUNTS.items():
            figures.append((name, [getattr(noise, name) for noise in noises], usual))
        for name, values, usual in figures:
            if np.any(np.not_equal(values, usual)):
                ends = dict.fromkeys(f"{end:.4g}" for end in (np.min(values), np.max(values)))
                facts.append(f"{name} {' to '.join(ends)}")
        for name, value in next(filter(None, np.asarray(self.alternative).flat), {}).items():
            shown = f"{name} {value:.4g}" if name == "dispersion" else value
            facts.append(f"excess variance taken for texture, though {shown} would fit too")
        facts += [f"PSF {change}" for change in dict.fromkeys(np.ravel(self.psf_change)) if change]
        if self.shifts is not None and self.shifts.any():
            facts.append(f"followed a motion of up to {np.abs(self.shifts).max():.1f} pixels")
        if count := np.count_nonzero(self.ignored):
            facts.append(f"{count:,} pixels ignored")
        if np.any(self.iterations):
            facts.append("converged" if np.all(self.converged) else "NOT converged")
        signals = np.size(self.converged)
        return "; ".join(facts) + (f" ({signals} separate signals)" if signals > 1 else "")


# All other attributes, which have one value for each signal.
FACTS = [attribute.name for attribute in fields(Reconstruction) if attribute.name not in MAPS]


class _TrueIfAll(np.ndarray[Any, np.dtype[np.bool_]]):
    """Flags that count as true in a condition if all of them are. Arithmetic gives plain arrays."""

    def __bool__(self) -> bool:
        return bool(self.all())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]


def stack_fact(name: str, parts: Sequence[Reconstruction], outer: tuple[int, ...]) -> Any:
    """An array with the attribute of each signal; of a single signal, the attribute itself."""
    column = [getattr(part, name) for part in parts]
    if not outer or column[0] is None:
        return column[0]
    array = np.reshape(column, outer + np.shape(column[0]))
    return array.view(_TrueIfAll) if name == "converged" else array
