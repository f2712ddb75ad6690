"""The PSF and the operator of a command, on the grid of its counts."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

import pybernstop as bs
from pybernstop._warnings import warn
from pybernstop.cli.loading import INPUTS, Source
from pybernstop.cli.parameters import join_options, option
from pybernstop.diagnosis.psf import clean_psf
from pybernstop.files.measurement import Steps
from pybernstop.files.sparse import read_sparse
from pybernstop.files.units import convert_step
from pybernstop.model.psf import as_psf, resample_psf

_OPTICS = {
    "na": "The numerical aperture. With --wavelength, it makes the PSF of an ideal microscope.",
    "wavelength": "That of the emitted light, in micrometres.",
    "index": "The immersion's refractive index. By default air, water or oil, as --na suggests.",
    "pinhole": "The diameter of a confocal pinhole, in Airy units. By default, widefield.",
    "pixel_size": "In micrometres. By default, the file's.",
    "z_step": "In micrometres. By default, the file's; without one, planes are kept apart.",
}
optics_options = join_options([option(name, float, text) for name, text in _OPTICS.items()])


def take_psf(options: dict[str, Any], counts: bs.Measurement) -> tuple[Any, str]:
    """Remove the PSF's entries from `options`, and give the PSF and a remark on its origin."""
    psf = options.pop("psf")
    optics = {name: value for name in _OPTICS if (value := options.pop(name)) is not None}
    steps = _convert_to_micrometres(counts)
    if optics:
        if psf is not None or not {"na", "wavelength"} <= set(optics):
            raise ValueError("a microscope's PSF needs --na and --wavelength, and no --psf")
        sizes = {axis: size for axis, (size, unit) in steps.items() if unit == "µm"}
        if "pixel_size" not in optics and not {"X", "Y"} <= set(sizes):
            raise ValueError("the file does not say how large its pixels are: give --pixel-size")
        if len(options["axes"] or counts.calibration.signal_axes() or ()) == 3 and "Z" in sizes:
            optics.setdefault("z_step", sizes["Z"])
        aspect = 1 if "pixel_size" in optics else sizes["X"] / sizes["Y"]
        psf = bs.microscope_psf(**{"pixel_size": sizes.get("X"), **optics})
        remark = f"; PSF of shape {psf.shape} from optics"
        return resample_psf(psf, [1, aspect, 1][-psf.ndim :]), remark
    if not isinstance(psf, Source):
        return psf, ""
    psf_file = psf.read()
    values = psf_file.values
    psf_steps = _convert_to_micrometres(psf_file)
    comparable = [a for a in psf_steps.keys() & steps.keys() if psf_steps[a][1] == steps[a][1]]
    factors = [
        psf_steps[a][0] / steps[a][0] if a in comparable else 1 for a in psf_file.calibration.axes
    ]
    if np.allclose(factors, 1, 0.01):
        return values, ""
    if not 0.01 <= min(factors) <= max(factors) <= 10:
        raise ValueError(f"the pixel sizes of {psf.path.name} and of the counts are too unlike")
    psf = as_psf(values, values.ndim)
    if options.get("method", "auto") == "auto":  # resampling would hide the noise of a raw bead
        psf, change = clean_psf(psf)
        if change:
            warn(f"the psf was {change}")
    return resample_psf(psf, factors), "; PSF resampled to the image's pixels"


def _convert_to_micrometres(measurement: bs.Measurement) -> Steps:
    """The step along each axis, with lengths in µm."""
    return {axis: convert_step(step, "µm") for axis, step in measurement.calibration.steps.items()}


def load_operator(source: Source) -> Any:
    """A sparse matrix, if the file holds one, or else its array."""
    if (matrix := read_sparse(source.path, source.name)) is None:
        return source.read().values
    click.get_current_context().meta[INPUTS].append(source.path)
    return matrix
