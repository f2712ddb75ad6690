"""Forward models: non-negative linear maps from an image to the signal that is counted."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pybernstop._checks import Floats, as_finite, as_shape, require


class Operator(ABC):
    """A linear map that keeps the precision of its argument, and never changes that argument."""

    shape: tuple[int, ...]  # of the image
    averages = True  # whether the signal is a local mean of the image, and so has the same units
    direct = False  # whether the signal is the image itself
    psf: Floats | None = None  # if it is a convolution
    scale = 1.0  # what the user's operator was multiplied by

    @abstractmethod
    def forward(self, image: Floats) -> Floats: ...

    @abstractmethod
    def adjoint(self, values: Floats) -> Floats: ...

    def row_filters(self, dtype: np.dtype[Any]) -> tuple[object, ...]:
        """The filters of the map and its adjoint, if the TV kernel can apply them row by row."""
        return ()

    @cached_property
    def row_sums(self) -> float | Floats:
        """The signal of an image of ones; exactly 0 where it is only rounding error."""
        sums = self.forward(np.ones(self.shape))
        return np.asarray(sums * (sums > 1e-13 * sums.max()))

    @cached_property
    def noise_gain(self) -> float:
        """The root mean square of the adjoint of white noise."""
        noise = np.random.default_rng(0).choice([-1.0, 1.0], np.shape(self.row_sums))
        return float(np.sqrt(np.mean(self.adjoint(noise) ** 2))) or 1.0


@dataclass(eq=False)
class Identity(Operator):
    """Each pixel is counted directly."""

    shape: tuple[int, ...]

    direct = True
    row_sums = noise_gain = 1.0

    def forward(self, image: Floats) -> Floats:
        return image

    def adjoint(self, values: Floats) -> Floats:
        return values


class Matrix(Operator):
    """`scale` times a dense or sparse matrix, or any object with ``matvec`` and ``rmatvec``."""

    averages = False

    def __init__(
        self, matrix: Any, shape: tuple[int, ...], counts_shape: tuple[int, ...], scale: float = 1.0
    ):
        self.shape, self._counts_shape, self.scale = shape, counts_shape, scale
        self._matrix = matrix

    @classmethod
    def normalised(
        cls, matrix: Any, shape: tuple[int, ...], counts_shape: tuple[int, ...]
    ) -> Matrix:
        """Scaled so that its rows sum to 1 on average. Three products check its signs."""
        plain = cls(matrix, shape, counts_shape)
        sums = plain.forward(np.ones(shape))
        spike = np.zeros(shape)
        spike[tuple(length // 2 for length in shape)] = 1
        try:
            products = sums, plain.forward(spike), plain.adjoint(np.ones(counts_shape))
        except NotImplementedError:
            raise TypeError("operator needs an adjoint: give it rmatvec") from None
        if not all(each.min() >= -1e-6 * each.max() for each in products) or not sums.any():
            raise ValueError("operator must be finite, non-negative and not all 0: it gives means")
        return cls(matrix, shape, counts_shape, 1 / float(sums.mean()))

    def forward(self, image: Floats) -> Floats:
        return self._apply(image, False).reshape(self._counts_shape)

    def adjoint(self, values: Floats) -> Floats:
        return self._apply(values, True).reshape(self.shape)

    def _apply(self, values: Floats, adjoint: bool) -> Floats:
        matrix, flat = self._matrix, values.ravel()
        if hasattr(matrix, "rmatvec"):  # foreign code gets a copy, in the precision it expects
            product = (matrix.rmatvec if adjoint else matrix.matvec)(flat.astype(np.float64))
            return np.asarray(self.scale * np.real(product), values.dtype)
        if values.dtype == np.float64:
            return np.asarray(self.scale * ((matrix.T if adjoint else matrix) @ flat))
        return np.asarray(self._single_precision[adjoint] @ flat)

    @cached_property
    def _single_precision(self) -> tuple[Any, Any]:
        """The scaled matrix and its transpose."""
        matrix = (self._matrix * self.scale).astype(np.float32)
        return matrix, matrix.T


class Padded(Operator):
    """An operator that sees only the leading corner of a larger image."""

    def __init__(self, inner: Operator, shape: tuple[int, ...]):
        self.inner, self.shape, self.averages = inner, shape, inner.averages
        self.corner = tuple(slice(length) for length in inner.shape)

    def forward(self, image: Floats) -> Floats:
        return self.inner.forward(np.ascontiguousarray(image[self.corner]))

    def adjoint(self, values: Floats) -> Floats:
        image = np.zeros(self.shape, values.dtype)
        image[self.corner] = self.inner.adjoint(values)
        return image


def as_matrix(operator: Any, shape: int | Sequence[int] | None, counts: tuple[int, ...]) -> Matrix:
    """A checked dense or sparse matrix or linear operator, scaled so that its rows average 1."""
    if hasattr(operator, "tocsr"):
        operator = operator.tocsr().astype(np.float64)
        entries = operator.data
        require("operator.data", entries, np.isfinite(entries) & (entries >= 0), "non-negative")
    elif not hasattr(operator, "rmatvec"):
        operator = as_finite("operator", operator)
        require("operator", operator, operator >= 0, "non-negative")
    if len(operator.shape) != 2 or operator.shape[0] != math.prod(counts):
        raise ValueError(
            f"operator has shape {operator.shape}, but needs one row for each of the "
            f"{math.prod(counts):,} counts"
        )
    columns = operator.shape[1]
    if shape is None:  # PyLops knows the image's shape; a square operator is taken to keep it
        shape = getattr(operator, "dims", ())
        if len(shape) < 2:
            shape = counts if math.prod(counts) == columns else columns
    lengths = as_shape(shape)
    if math.prod(lengths) != columns:
        raise ValueError(f"shape is {lengths}, but the operator has {columns:,} columns")
    return Matrix.normalised(operator, lengths, counts)
