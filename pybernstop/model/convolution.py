"""Convolution with a point-spread function, and its exact adjoint."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pybernstop._checks import Floats
from pybernstop.model.arrays import aligned, outer
from pybernstop.model.operators import Operator
from pybernstop.model.row_filter import RowFilter, mirrored, row_filter

BOUNDARIES = ("reflect", "zero")
_FFT_TAPS = 300  # a pair of transforms costs about as much as this many taps


class Convolution(Operator):
    """``out[i] = Σ psf[j]·x[i + psf.shape // 2 − j]``, with x extended as `boundary` says.

    The `algorithm` is a sum of shifted copies (``"direct"``), one such sum for each axis
    (``"separable"``), or a product of spectra (``"fft"``); by default, whichever is cheapest.
    """

    psf: Floats

    def __init__(
        self,
        psf: Floats,
        shape: tuple[int, ...],
        boundary: str,
        algorithm: str | None = None,
        workers: int = 1,
    ):
        self.psf, self.shape, self.boundary, self.workers = psf, shape, boundary, workers
        self._reflect = boundary == "reflect"
        axes = set(range(psf.ndim))
        self._profiles = [psf.sum(axis=tuple(axes - {axis})) for axis in sorted(axes)]
        # Rows of the image that meet equal lines of the PSF are added up first, and filtered once.
        lines = psf.reshape(-1, psf.shape[-1])
        self._lines: dict[bytes, list[int]] = {}
        for index, line in enumerate(lines):
            self._lines.setdefault(line.tobytes(), []).append(index)
        taps = {"direct": len(self._lines) * (lines.shape[1] + 2) + len(lines), "fft": _FFT_TAPS}
        if np.abs(outer(self._profiles) - psf).sum() < 1e-14:
            taps["separable"] = sum(psf.shape)
        self.algorithm = algorithm or min(taps, key=taps.__getitem__)
        self._plans: dict[tuple[np.dtype[Any], bool], list[RowFilter]] = {}
        self._spectra: dict[np.dtype[Any], Any] = {}

    def forward(self, image: Floats) -> Floats:
        return self._apply(image, False)

    def adjoint(self, values: Floats) -> Floats:
        return self._apply(values, True)

    def row_filters(self, dtype: np.dtype[Any]) -> tuple[RowFilter, ...]:
        if self.algorithm == "fft" or len(forward := self._passes(dtype, False)) > 1:
            return ()
        return *forward, *self._passes(dtype, True)

    @functools.cached_property
    def row_sums(self) -> float | Floats:
        return float(self.psf.sum()) if self._reflect else super().row_sums

    @functools.cached_property
    def noise_gain(self) -> float:
        return float(np.sqrt(np.sum(self.psf**2)))

    def _apply(self, values: Floats, adjoint: bool) -> Floats:
        if self.algorithm == "fft":
            return self._by_spectra(values, adjoint)
        flat = values.reshape(-1)
        if not flat.flags.c_contiguous:
            flat = aligned(flat.size, flat.dtype, flat, self.workers)
        for one_pass in self._passes(flat.dtype, adjoint):
            flat = one_pass.apply(flat, self.workers)
        return flat.reshape(self.shape)

    def _passes(self, dtype: np.dtype[Any], adjoint: bool) -> list[RowFilter]:
        if (dtype, adjoint) not in self._plans:
            self._plans[dtype, adjoint] = [
                row_filter(*terms, reflect=self._reflect, dtype=dtype, adjoint=adjoint)
                for terms in self._factors()
            ]
        return self._plans[dtype, adjoint]

    def _factors(self) -> list[tuple[tuple[int, ...], Floats, Floats]]:
        """The shape, mixes and taps of each pass."""
        shape, psf, profiles = self.shape, self.psf, self._profiles
        if self.algorithm == "direct" or psf.ndim == 1:
            lines = psf.reshape(-1, psf.shape[-1])
            mixes = np.zeros((len(self._lines), len(lines)))
            for mix, equal in zip(mixes, self._lines.values(), strict=True):
                mix[equal] = 1
            return [(shape, mixes.reshape(-1, *psf.shape[:-1]), lines[mixes.argmax(axis=1)])]
        if psf.ndim == 2:
            return [(shape, profiles[0][None], profiles[1][None])]
        across_planes = (shape[0], shape[1] * shape[2]), profiles[0][None], np.ones((1, 1))
        return [across_planes, (shape, profiles[1][None, None], profiles[2][None])]

    def _by_spectra(self, values: Floats, adjoint: bool) -> Floats:
        from scipy import fft

        margins = [((k - 1) // 2, k // 2) for k in self.psf.shape]
        lengths = [fft.next_fast_len(n, real=True) for n in np.add(self.shape, self.psf.shape) - 1]
        if values.dtype not in self._spectra:
            spectrum = fft.rfftn(np.flip(self.psf), lengths)
            spectrum = spectrum.astype(np.result_type(values.dtype, np.complex64))
            self._spectra[values.dtype] = spectrum.conj(), spectrum
        if not adjoint:
            values = np.pad(values, margins, "symmetric" if self._reflect else "constant")
        product = fft.rfftn(values, lengths, workers=self.workers)
        product *= self._spectra[values.dtype][adjoint]
        whole: Floats = fft.irfftn(product, lengths, overwrite_x=True, workers=self.workers)
        for axis, (n, (before, after)) in enumerate(zip(self.shape, margins, strict=True)):
            lines = np.moveaxis(whole, axis, 0)
            inside = lines[before : before + n] if adjoint else lines[:n]
            if adjoint and self._reflect:  # the adjoint of padding folds the margins back in
                for place in (*range(-before, 0), *range(n, n + after)):
                    inside[mirrored(place, n)] += lines[before + place]
            whole = np.moveaxis(inside, 0, axis)
        return np.ascontiguousarray(whole)
