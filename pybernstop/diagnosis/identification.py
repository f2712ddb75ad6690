"""Settling what a user left open about the detector and the PSF."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pybernstop._checks import Booleans
from pybernstop._warnings import warn
from pybernstop.diagnosis.calibration import examine
from pybernstop.diagnosis.ceilings import without_ceiling
from pybernstop.diagnosis.dispersion import identified_dispersion
from pybernstop.diagnosis.impossible import impossible_pixels
from pybernstop.diagnosis.psf import allowed_psf
from pybernstop.diagnosis.verdict import Diagnosis
from pybernstop.inputs.noise import COUNTS, Noise
from pybernstop.inputs.pixels import Pixels
from pybernstop.methods.sharpening import Signal, denoised, importance_under_blur
from pybernstop.model.convolution import Convolution
from pybernstop.model.observation import Model, observe
from pybernstop.model.operators import Operator

_BLANK = 7  # pixels across an empty area that is a border, and no line of dead pixels


def leave_out_flagged(pixels: Pixels) -> Pixels:
    """The pixels without those that are flagged or saturated, and a warning if there are any."""
    kept = without_ceiling(pixels)
    if kept is not pixels:
        warn(
            "pixels that are flagged, or at the ceiling of their counter, were left out: "
            "see result.ignored"
        )
    return kept


def identify_detector(
    pixels: Pixels,
    operator: Operator,
    noise: Noise | None,
    dispersion: float | None,
    rng: np.random.Generator,
) -> Diagnosis:
    """The `noise` and the `dispersion`. Each is estimated from the pixels if it is None."""
    found = Diagnosis(noise or COUNTS, dispersion or math.inf)
    if noise is None:
        found = examine(pixels, dispersion, image=operator.averages)
    # The long tail of an amplifier's noise would pass for dispersion.
    amplified = np.any(found.noise.offset) or np.any(found.noise.read)
    if dispersion is not None or operator.direct or amplified:
        return found
    data = observe(pixels.with_noise(found.noise), False, operator).likelihood
    dispersion = identified_dispersion(data, operator, rng)
    return Diagnosis(found.noise, dispersion) if dispersion < math.inf else found


def leave_out_impossible(model: Model, workers: int) -> Model:
    """The model without the pixels that its PSF could not have made."""
    data, psf = model.likelihood, model.operator.psf
    assert psf is not None
    bad, found = np.zeros(data.counts.shape, bool), denoised(data, workers)
    for _ in range(3):  # a glaring pixel can hide a lesser one
        if not (more := impossible_pixels(data, *found, psf)).any():
            break
        data, bad = data.only(~more), bad | more
        found = denoised(data, workers)
    return replace(model, likelihood=data, ignored=bad, denoised=found)


def find_blank_border(pixels: Pixels, impossible: Booleans) -> Booleans:
    """Those of the `impossible` pixels that lie in a wide area without counts."""
    from scipy.ndimage import grey_opening

    return np.asarray(impossible & grey_opening(pixels.counts == 0, (_BLANK,) * impossible.ndim))


def check_psf(model: Model, found: Diagnosis) -> Diagnosis:
    """The diagnosis, with a PSF that the data allow."""
    assert isinstance(model.operator, Convolution)
    assert model.denoised is not None
    if not model.likelihood.counts.any():
        return found
    mean, variance = model.denoised
    signal = Signal(model.likelihood, mean)
    psf, change = allowed_psf(model.operator, signal, variance, importance_under_blur(model))
    if change:
        warn(f"the psf was {change}, to agree with the data")
    return found._replace(psf=psf, psf_change=change)
