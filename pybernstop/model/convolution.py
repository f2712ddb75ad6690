"""Convolution with a point-spread function, and its exact adjoint."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop.model.arrays import aligned, outer
from pybernstop.model.operators import Operator
from pybernstop.model.row_filter import RowFilter, row_filter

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
        # Margins of zeros, as around a bead whose floor was subtracted, would only cost time.
        centre = np.array(psf.shape) // 2
        reach = np.abs(np.argwhere(psf) - centre).max(axis=0)
        psf = psf[tuple(map(slice, centre - reach, centre + reach + 1))]
        self.psf, self.shape, self.boundary, self.workers = psf, shape, boundary, workers
        self._reflect = boundary == "reflect"
        axes = set(range(psf.ndim))
        self._profiles = [psf.sum(axis=tuple(axes - {axis})) for axis in sorted(axes)]
        # Image rows that are convolved with equal rows of the PSF are summed, and filtered once.
        lines = psf.reshape(-1, psf.shape[-1])
        self._lines: dict[bytes, list[int]] = {}
        for index, line in enumerate(lines):
            self._lines.setdefault(line.tobytes(), []).append(index)
        taps = {"direct": len(self._lines) * (lines.shape[1] + 2) + len(lines), "fft": _FFT_TAPS}
        if np.abs(outer(self._profiles) - psf).sum() < 1e-14:
            taps["separable"] = sum(psf.shape)
        self.algorithm = algorithm or min(taps, key=taps.__getitem__)
        self._plans: dict[tuple[np.dtype[Any], bool], list[RowFilter]] = {}
        self._spectra: dict[tuple[np.dtype[Any], bool], NDArray[Any]] = {}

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
            return self._multiply_spectra(values, adjoint)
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
        """For each pass: the array's shape, the weights across rows, and the taps along them."""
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

    @functools.cached_property
    def _transforms(self) -> tuple[list[int], dict[int, int], NDArray[Any]]:
        """The axes with a cosine transform, each other axis's period, and the transfer function.

        A reflected axis of length n repeats after 2n, so no longer FFT is needed. If the PSF is
        also mirror-symmetric along it, a cosine transform of length n does the same work, unless n
        has large prime factors and padding is cheaper.
        """
        from scipy import fft

        periods: dict[int, int] = {}
        cosine_axes = []
        spectrum = self.psf
        for axis in reversed(range(self.psf.ndim)):
            n, width = self.shape[axis], self.psf.shape[axis]
            period = min(fft.next_fast_len(n + width - 1, real=True), 2 * n)
            symmetric = width % 2 and np.abs(self.psf - np.flip(self.psf, axis)).sum() < 1e-7
            if self._reflect and symmetric and (fft.next_fast_len(n) == n or period == 2 * n):
                spectrum = fft.fft(_wrap(spectrum, axis, 2 * n), axis=axis).take(range(n), axis)
                cosine_axes.append(axis)
            else:
                period = period if self._reflect else fft.next_fast_len(n + width // 2, real=True)
                spectrum = fft.fft(_wrap(spectrum, axis, period), axis=axis)
                spectrum = spectrum if periods else spectrum.take(range(period // 2 + 1), axis)
                periods[axis] = period
        return cosine_axes, periods, spectrum if periods else spectrum.real

    def _multiply_spectra(self, values: NDArray[Any], adjoint: bool) -> Floats:
        """Each axis is padded only just before its own FFT, and cropped just after its inverse."""
        from scipy import fft

        cosine_axes, periods, spectrum = self._transforms
        values = fft.dctn(values, axes=cosine_axes, workers=self.workers)
        for axis, period in periods.items():
            if self._reflect and not adjoint:
                values = np.concatenate([values, *_mirrored_ends(values, axis, period)], axis)
            transform = fft.rfft if axis == max(periods) else fft.fft
            values = transform(values, period, axis, workers=self.workers)
        if (key := (values.dtype, adjoint)) not in self._spectra:
            transfer = spectrum.conj() if adjoint else spectrum
            self._spectra[key] = transfer.astype(values.dtype, "C")
        values *= self._spectra[key]
        for axis, period in reversed(periods.items()):
            inverse = fft.irfft if axis == max(periods) else fft.ifft
            values = inverse(values, period, axis, overwrite_x=True, workers=self.workers)
            values, margin = np.split(values, [self.shape[axis]], axis)
            if self._reflect and adjoint:  # the adjoint of padding adds the margin back in
                pairs = (_mirrored_ends(values, axis, period), np.array_split(margin, 2, axis))
                for end, half in zip(*pairs, strict=True):
                    end += half
        return np.ascontiguousarray(
            fft.idctn(values, axes=cosine_axes, overwrite_x=True, workers=self.workers)
        )


def _mirrored_ends(values: NDArray[Any], axis: int, period: int) -> list[NDArray[Any]]:
    """Views of the last and of the first pixels, reversed, which extend an axis to its `period`."""
    n = values.shape[axis]
    cuts = (period - n + 1) // 2, n - (period - n) // 2
    return np.split(np.flip(values, axis), cuts, axis)[::2]


def _wrap(psf: NDArray[Any], axis: int, period: int) -> NDArray[Any]:
    """The PSF wrapped around a circle of this `period`, with its centre at index 0."""
    planes = psf.swapaxes(0, axis)
    wrapped = np.zeros((period, *planes.shape[1:]), psf.dtype)
    np.add.at(wrapped, (np.arange(len(planes)) - len(planes) // 2) % period, planes)
    return wrapped.swapaxes(0, axis)
