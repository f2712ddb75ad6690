"""An orthonormal wavelet transform that keeps its coefficients in an array of the image's shape."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pybernstop._checks import Floats


class WaveletBasis:
    """The periodic transform, of an image at least as large as `shape`.

    Its depth is PyWavelets' default, but at least 3 where the image has room.
    Each length is rounded up until it can be halved at every level; see `Padded`.
    """

    def __init__(self, name: str, shape: tuple[int, ...]):
        import pywt

        if not isinstance(name, str) or name not in pywt.wavelist(kind="discrete"):
            raise ValueError(f"wavelet must be a discrete wavelet of PyWavelets, not {name!r}")
        self._wavelet = pywt.Wavelet(name)
        low = np.array(self._wavelet.dec_lo)
        # The Meyer filter is called orthogonal, but is so only to three digits.
        if not self._wavelet.orthogonal or abs(low @ low - 1) > 1e-8:
            raise ValueError(
                f"the wavelet {name!r} is not orthonormal: use 'haar', or a 'db', 'sym' or 'coif'"
            )
        self._axes = [axis for axis, length in enumerate(shape) if length > 1]
        shortest = min((shape[axis] for axis in self._axes), default=1)
        self._levels = max(
            pywt.dwt_max_level(shortest, self._wavelet), min(shortest.bit_length() - 1, 3), 1
        )
        unit = 2**self._levels
        self.shape = tuple(-(-length // unit) * unit if length > 1 else 1 for length in shape)

    def _stages(self, array: Floats) -> Iterator[tuple[Floats, int, list[Floats]]]:
        """For each level and axis: the part of `array` to transform, the axis, and its halves."""
        for level in range(self._levels):
            part = array[tuple(slice(max(length >> level, 1)) for length in self.shape)]
            for axis in self._axes:
                lead, half = (slice(None),) * axis, part.shape[axis] // 2
                yield part, axis, [part[*lead, :half], part[*lead, half:]]

    def analyse(self, image: Floats) -> Floats:
        import pywt

        array = image.reshape(self.shape).copy()
        for part, axis, (low, high) in self._stages(array):
            low[...], high[...] = pywt.dwt(part, self._wavelet, "periodization", axis)
        return array.ravel()

    def synthesise(self, coefficients: Floats) -> Floats:
        import pywt

        array = coefficients.reshape(self.shape).copy()
        for part, axis, (low, high) in reversed(list(self._stages(array))):
            part[...] = pywt.idwt(low, high, self._wavelet, "periodization", axis)
        return array.ravel()
