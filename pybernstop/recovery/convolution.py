"""Convolution with a point-spread function, and its exact adjoint."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop._kernels.convolve import OUTPUT_RUN, correlate
from pybernstop.recovery.grid import aligned
from pybernstop.recovery.operators import Operator

BOUNDARIES = ("reflect", "zero")
_FFT_TAPS = 300  # a pair of transforms costs about as much as this many taps


class Convolution(Operator):
    """``out[i] = Σ psf[j]·x[i + psf.shape // 2 − j]``, with x extended as `boundary` says.

    The image is copied into a frame as much larger as the PSF needs. There the convolution is a
    sum of shifted copies (``"direct"``), one such sum for each axis (``"separable"``), or a
    product of spectra (``"fft"``); by default, whichever is cheapest.
    """

    def __init__(
        self, psf: Floats, shape: tuple[int, ...], boundary: str, algorithm: str | None = None
    ):
        self.psf, self.shape, self.boundary = psf, shape, boundary
        self._frame = tuple(n + k - 1 for n, k in zip(shape, psf.shape, strict=True))
        margins = [((k - 1) // 2, k // 2) for k in psf.shape]
        self._inside = tuple(slice(a, a + n) for n, (a, _) in zip(shape, margins, strict=True))
        self._corner = tuple(slice(n) for n in shape)
        self._mirrors = self._mirrored(margins) if boundary == "reflect" else None
        self._reach = int(np.ravel_multi_index([k - 1 for k in psf.shape], self._frame))
        self._length = math.prod(self._frame) + self._reach + len(shape) * OUTPUT_RUN

        factors = _factors(psf)
        taps = {"direct": int(np.count_nonzero(psf)), "fft": _FFT_TAPS}
        if factors is not None:
            taps["separable"] = sum(factor.size + 2 for factor in factors)  # a pass costs two taps
        self.algorithm = algorithm or min(taps, key=taps.__getitem__)
        self._kernels = factors if factors and self.algorithm == "separable" else [psf]
        self._prepared: dict[tuple[np.dtype[Any], bool], Any] = {}

    def forward(self, image: Floats) -> Floats:
        framed = aligned(self._length, image.dtype)
        self._view(framed)[self._inside] = image
        if self._mirrors is not None:
            framed[self._mirrors[0]] = framed[self._mirrors[1]]
        return np.ascontiguousarray(self._view(self._filter(framed, False))[self._corner])

    def adjoint(self, values: Floats) -> Floats:
        lead = 0 if self.algorithm == "fft" else self._reach
        framed = aligned(self._length, values.dtype)
        self._view(framed[lead:])[self._corner] = values
        spread = self._filter(framed, True)
        if self._mirrors is not None:
            np.add.at(spread, self._mirrors[1], spread[self._mirrors[0]])
        return np.ascontiguousarray(self._view(spread)[self._inside])

    @functools.cached_property
    def noise_gain(self) -> float:
        return float(np.sqrt(np.sum(self.psf**2)))

    @functools.cached_property
    def power(self) -> Floats:
        """The share of its power that each of the image's cosines keeps."""
        spectrum = self.psf.astype(np.complex64)
        for axis, length in enumerate(self.shape):
            phases = np.outer(np.arange(length), np.arange(self.psf.shape[axis])) / length
            waves = np.exp(1j * np.pi * phases).astype(np.complex64)
            spectrum = np.einsum("ij,j...->...i", waves, spectrum)
        return np.abs(spectrum) ** 2

    def _mirrored(self, margins: list[tuple[int, int]]) -> tuple[NDArray[np.intp], ...]:
        """Flat indices of the frame's margin, and of the pixels that it mirrors."""
        index = np.arange(math.prod(self._frame))
        source = np.pad(self._view(index)[self._inside], margins, mode="symmetric").ravel()
        margin = np.flatnonzero(source != index)
        return margin, source[margin]

    def _view(self, flat: NDArray[Any]) -> NDArray[Any]:
        return flat[: math.prod(self._frame)].reshape(self._frame)

    def _filter(self, framed: Floats, adjoint: bool) -> Floats:
        key = (framed.dtype, adjoint)
        if key not in self._prepared:
            prepare = self._spectrum if self.algorithm == "fft" else self._passes
            self._prepared[key] = prepare(*key)
        if self.algorithm == "fft":
            from scipy import fft

            lengths, spectrum = self._prepared[key]
            product = fft.rfftn(self._view(framed), lengths) * spectrum
            whole = fft.irfftn(product, lengths, overwrite_x=True)
            return whole[tuple(slice(n) for n in self._frame)].ravel()
        for offsets, weights in self._prepared[key]:
            source = framed
            framed = np.empty((source.size - offsets[-1]) // OUTPUT_RUN * OUTPUT_RUN, source.dtype)
            correlate(framed, source, offsets, weights)
        return framed

    def _passes(self, dtype: np.dtype[Any], adjoint: bool) -> list[tuple[NDArray[np.intp], Floats]]:
        passes = []
        for kernel in self._kernels:
            weights = kernel if adjoint else np.flip(kernel)
            taps = np.nonzero(weights)
            passes.append((np.ravel_multi_index(taps, self._frame), weights[taps].astype(dtype)))
        return passes

    def _spectrum(self, dtype: np.dtype[Any], adjoint: bool) -> tuple[list[int], NDArray[Any]]:
        from scipy import fft

        lengths = [fft.next_fast_len(n, real=True) for n in self._frame]
        spectrum = fft.rfftn(np.flip(self.psf), lengths).astype(np.result_type(dtype, np.complex64))
        return lengths, spectrum if adjoint else spectrum.conj()


def _factors(psf: Floats) -> list[Floats] | None:
    """One profile for each axis whose product is `psf`, which sums to 1; None if there is none."""
    axes = set(range(psf.ndim))
    profiles = [psf.sum(axis=tuple(axes - {axis}), keepdims=True) for axis in sorted(axes)]
    error = np.abs(functools.reduce(np.multiply, profiles) - psf).sum()
    return profiles if error < 1e-14 else None
