"""Simulated detectors."""

import numpy as np

import pybernstop as bs

# Units for a photon, offset, read noise, the variance of the amplification, and whether digitised.
CAMERAS = {
    "sCMOS": (2.2, 100, 2.2, 0, True),
    "EMCCD": (30, 200, 12, 1, True),
    "EMCCD less its dark frame": (30, 0, 12, 1, False),
    "PMT": (6, 0, 0, 0.3, True),
}


def expose(camera, photons, seed=0):
    """A frame, its mean, and the true `Noise`."""
    unit, offset, read, excess, digitised = CAMERAS[camera]
    rng = np.random.default_rng(seed)
    signal = rng.poisson(photons)
    if excess:
        signal = rng.gamma(signal / excess, excess)
    frame = offset + unit * signal + rng.normal(0, read, signal.shape)
    frame = np.rint(frame).astype("u2") if digitised else frame
    return frame, offset + unit * photons, bs.Noise(unit * (1 + excess), offset, read)


def decibels(better, worse, truth, where=...):
    """How far the squared error of one image is below that of another."""
    errors = [np.mean((image - truth)[where] ** 2) for image in (worse, better)]
    return 10 * np.log10(errors[0] / errors[1])
