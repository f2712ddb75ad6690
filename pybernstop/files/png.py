"""Greyscale PNG images."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pybernstop.files.measurement import COLOUR_REFUSAL, Entries, Entry, Measurement

# Pillow stretches samples of 2 and 4 bits to fill a byte.
_STRETCH = {"L;2": 85, "L;4": 17}


@contextmanager
def open_png(path: Path) -> Iterator[Entries]:
    """The file's one image."""
    from PIL.PngImagePlugin import PngImageFile

    def load() -> Measurement:
        if image.n_frames > 1:
            raise ValueError("it is an animation; save a stack as TIFF")
        if len(image.getbands()) > 1:
            raise ValueError(COLOUR_REFUSAL)
        stretch = _STRETCH.get(str(image.tile[0][3]))
        values = np.array(image)
        if image.mode == "P":
            colours = np.asarray(image.convert("RGB"))
            if (colours != colours[..., :1]).any():
                raise ValueError(COLOUR_REFUSAL)
            values = colours[..., 0].copy()
        return Measurement(values // stretch if stretch else values)

    with PngImageFile(path) as image:
        yield {"image": Entry(image.size[::-1], load)}
