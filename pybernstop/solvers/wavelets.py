"""An orthonormal wavelet transform between flat images and flat coefficients."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pybernstop._checks import Floats
from pybernstop._threads import thread_map

_STRIP_PIXELS = 2**16  # a strip of this many stays in the cache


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
        self._axes, self._options = axes, {"wavelet": wavelet, "mode": "periodization"}

    def analyse(self, image: Floats, workers: int = 1) -> Floats:
        """The coefficients, laid out as by ``pywt.coeffs_to_array`` and then flattened."""
        import pywt

        def split(lines: Floats) -> Floats:
            return np.concatenate(pywt.dwt(lines, **self._options), axis=-1)

        return self._transform(image, split, range(self._levels), workers)

    def synthesise(self, coefficients: Floats, workers: int = 1) -> Floats:
        """The inverse of `analyse`, which is also its transpose."""
        import pywt

        def merge(lines: Floats) -> Any:
            half = lines.shape[-1] // 2
            return pywt.idwt(lines[..., :half], lines[..., half:], **self._options)

        return self._transform(coefficients, merge, reversed(range(self._levels)), workers)

    def _transform(
        self, values: Floats, step: Callable[[Floats], Floats], levels: Iterable[int], workers: int
    ) -> Floats:
        """Apply the one-dimensional `step` along each axis of each level's corner of the values.

        Lines are copied a strip at a time. PyWavelets' own transform of a large array reads its
        columns a value at a time, which is several times as slow.
        """

        def transform_strip(strip: Floats) -> None:
            strip[...] = step(np.ascontiguousarray(strip))

        result = values.reshape(self.shape).copy()
        for level in levels:
            corner = result[tuple(slice(max(length >> level, 1)) for length in self.shape)]
            threads = min(workers, 1 + corner.size // _STRIP_PIXELS // 2)
            for axis in self._axes:
                lines = np.atleast_2d(corner.swapaxes(axis, -1))
                height = max(_STRIP_PIXELS // lines[0].size, 1)
                strips = [lines[top : top + height] for top in range(0, len(lines), height)]
                thread_map(transform_strip, strips, threads)
        return result.reshape(-1)
