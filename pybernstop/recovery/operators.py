"""Forward models: non-negative linear maps from an image to the signal that is counted."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from pybernstop._checks import Floats


class Operator(Protocol):
    """A linear map that keeps the precision of its argument, and never changes that argument."""

    shape: tuple[int, ...]  # of the image

    def forward(self, image: Floats) -> Floats: ...

    def adjoint(self, values: Floats) -> Floats: ...


class Identity:
    """Each pixel is counted directly."""

    def __init__(self, shape: tuple[int, ...]):
        self.shape = shape

    def forward(self, image: Floats) -> Floats:
        return image

    def adjoint(self, values: Floats) -> Floats:
        return values


class Matrix:
    """`scale` times a dense or sparse matrix, or any object with ``matvec`` and ``rmatvec``."""

    def __init__(
        self, matrix: Any, shape: tuple[int, ...], counts_shape: tuple[int, ...], scale: float = 1.0
    ):
        self.shape, self._counts_shape, self._scale = shape, counts_shape, scale
        self._matrix = matrix
        self._single: Any = None

    def forward(self, image: Floats) -> Floats:
        return self._apply(image, False).reshape(self._counts_shape)

    def adjoint(self, values: Floats) -> Floats:
        return self._apply(values, True).reshape(self.shape)

    def _apply(self, values: Floats, adjoint: bool) -> Floats:
        matrix, flat = self._matrix, values.ravel()
        if hasattr(matrix, "rmatvec"):  # foreign code gets a copy, in the precision it expects
            product = (matrix.rmatvec if adjoint else matrix.matvec)(flat.astype(np.float64))
            return np.asarray(self._scale * np.real(product), values.dtype)
        if values.dtype == np.float64:
            return np.asarray(self._scale * ((matrix.T if adjoint else matrix) @ flat))
        if self._single is None:
            single = (matrix * self._scale).astype(np.float32)
            self._single = single, single.T
        return np.asarray(self._single[adjoint] @ flat)


class Padded:
    """An operator that sees only the leading corner of a larger image."""

    def __init__(self, inner: Operator, shape: tuple[int, ...]):
        self.inner, self.shape = inner, shape
        self.corner = tuple(slice(length) for length in inner.shape)

    def forward(self, image: Floats) -> Floats:
        return self.inner.forward(np.ascontiguousarray(image[self.corner]))

    def adjoint(self, values: Floats) -> Floats:
        image = np.zeros(self.shape, values.dtype)
        image[self.corner] = self.inner.adjoint(values)
        return image
