"""An orthonormal wavelet transform between flat images and flat coefficients."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from pybernstop._checks import Floats


def check_wavelet(name: object) -> None:
    """Refuse a `name` that PyWavelets does not know."""
    import pywt

    if not isinstance(name, str) or name not in pywt.wavelist(kind="discrete"):
        raise ValueError(f"wavelet must be a discrete wavelet of PyWavelets, not {name!r}")


class WaveletBasis:
    """The periodic transform, of an image at least as large as `shape`.

    Its depth is PyWavelets' default, but at least 3 where the image has room.
    Each length is rounded up until it can be halved at every level; see `Padded`.
    """

    def __init__(self, name: str, shape: tuple[int, ...]):
        import pywt

        wavelet = pywt.Wavelet(name)
        low = np.array(wavelet.dec_lo)
        # The Meyer filter is called orthogonal, but is so only to three digits.
        if not wavelet.orthogonal or abs(low @ low - 1) > 1e-8:
            raise ValueError(
                f"the wavelet {name!r} is not orthonormal: use 'haar', or a 'db', 'sym' or 'coif'"
            )
        axes = [axis for axis, length in enumerate(shape) if length > 1] or [len(shape) - 1]
        shortest = min(shape[axis] for axis in axes)
        self._levels = max(
            pywt.dwt_max_level(shortest, wavelet), min(shortest.bit_length() - 1, 3), 1
        )
        unit = 2**self._levels
        self.shape = tuple(-(-n // unit) * unit if a in axes else 1 for a, n in enumerate(shape))
        self._options = {"wavelet": wavelet, "mode": "periodization", "axes": axes}

    def _decompose(self, image: Floats) -> tuple[Floats, Any, Any]:
        """The coefficients and their layout. ``pywt.wavedecn`` would warn on small images."""
        import pywt

        coarse, details = image.reshape(self.shape), []
        for _ in range(self._levels):
            details.append(pywt.dwtn(coarse, **self._options))
            coarse = details[-1].pop(min(details[-1]))
        flat, slices, shapes = pywt.ravel_coeffs([coarse, *details[::-1]], self._options["axes"])
        return flat, slices, shapes

    @cached_property
    def _layout(self) -> tuple[Any, Any]:
        return self._decompose(np.zeros(self.shape, np.float32))[1:]

    def analyse(self, image: Floats) -> Floats:
        return self._decompose(image)[0]

    def synthesise(self, coefficients: Floats) -> Floats:
        import pywt

        levels = pywt.unravel_coeffs(coefficients, *self._layout)
        return np.ravel(pywt.waverecn(levels, **self._options))
