"""Real detectors: what the default finds by itself, and its false alarms."""

import time
import warnings

import numpy as np
from pybernstop.diagnosis.ceilings import without_ceiling
from report import decibels, run, target
from scenes import FURTHER, STANDARD, measured, picture
from scipy import ndimage

import pybernstop as bs
from pybernstop.diagnosis.calibration import examine
from pybernstop.inputs.pixels import as_pixels

# Units for a photon, offset, read noise, the variance of the amplification, and whether digitised.
CAMERAS = {
    "sCMOS": (2.2, 100, 3.0, 0, True),
    "sCMOS, high gain": (4.2, 100, 4.0, 0, True),
    "EMCCD": (30, 100, 12, 1, True),
    "EMCCD, offset 500": (30, 500, 12, 1, True),
    "EMCCD less its dark frame": (30, 0, 12, 1, False),
    "analogue PMT": (8, 0, 2, 0.3, False),
    "analogue PMT, digitised": (8, 10, 2, 0.3, True),
}


def expose(camera, photons, rng):
    """A frame, its mean, and the true `Noise`."""
    unit, offset, read, excess, digitised = CAMERAS[camera]
    signal = rng.poisson(photons)
    if excess:
        signal = rng.gamma(signal / excess, excess)
    frame = offset + unit * signal + rng.normal(0, read, signal.shape)
    noise = bs.Noise(unit * (1 + excess), offset, np.hypot(read, digitised / 12**0.5))
    return np.rint(frame) if digitised else frame, offset + unit * photons, noise


def level(name, mean, size=128):
    image = picture(name, size) + 0.01
    return mean * image / image.mean()


def error(frame, truth, **options):
    return np.mean((bs.reconstruct(frame, workers=1, **options).image - truth) ** 2)


def cameras():
    """Twelve scenes, thrice: the loss to the known model and the gain over the best blur, in dB."""
    rng, losses, gains = np.random.default_rng(0), [], []
    for camera in CAMERAS:
        for photons in 2, 20:
            missed = []
            for name in 3 * (STANDARD + FURTHER):
                frame, truth, noise = expose(camera, level(name, photons), rng)
                found = bs.reconstruct(frame, workers=1)
                ours = np.mean((found.image - truth) ** 2)
                blurs = (ndimage.gaussian_filter(frame, w) for w in np.geomspace(0.3, 8, 16))
                losses.append(decibels(ours, error(frame, truth, noise=noise)))
                gains.append(decibels(min(np.mean((b - truth) ** 2) for b in blurs), ours))
                missed += [name] * (found.noise == bs.Noise() and found.dispersion == np.inf)
            print(
                f"  {camera:27}{photons:3} photons: loses {np.mean(losses[-36:]):5.2f}, gains "
                f"{np.mean(gains[-36:]):5.2f}; taken for counts: {len(missed)} of 36"
            )
    target("mean loss to the known model", np.mean(losses), at_most=0.4)
    target("mean gain over the best blur", np.mean(gains), at_least=1.3)


def repeats():
    """The gain from repeated frames of 128×128 pixels."""
    rng = np.random.default_rng(1)
    for count in 2, 5, 20:
        errors, bounds = [], []
        for camera in CAMERAS:
            for name in "camera", "stars", "cat", "grass":
                for photons in 2, 20:
                    frames, truth, noise = expose(
                        camera, np.stack([level(name, photons)] * count), rng
                    )
                    errors.append(100 * abs(bs.fit_noise(frames).gain / noise.gain - 1))
                    # The slope's standard error, were the scene known and the noise Gaussian.
                    weights = (count - 1) / (2 * noise.variance(truth[0]) ** 2)
                    centred = truth[0] - np.average(truth[0], weights=weights)
                    bounds.append(100 / noise.gain / np.sqrt(np.sum(weights * centred**2)))
        print(
            f"  {count} frames: median error {np.median(errors):.1f}%, worst {max(errors):.1f}%; "
            f"the least possible standard error is up to {max(bounds):.1f}%"
        )
    target("worst error from 20 frames, %", max(errors), at_most=5)


def star_field(density, width, sky, rng):
    stars = (rng.random((128, 128)) < density) * rng.lognormal(0, 1, (128, 128))
    stars = ndimage.gaussian_filter(stars, width)
    return (stars / stars.mean() + sky) / (1 + sky)


def alarms():
    """True counts of smooth and rough scenes, from 0.01 to 100,000 a pixel."""
    rng = np.random.default_rng(2)
    scenes = [level(name, 1) for name in (*STANDARD, *FURTHER, "grass", "gravel")]
    scenes += [level(name, 1, 512)[:128, :128] for name in ("grass", "gravel", "stars")]
    scenes += [level(name, 1, 512)[::4, ::4] for name in ("grass", "gravel", "stars")]
    scenes += [level(name, 1, 512)[300:364, 100:300] for name in ("grass", "gravel", "stars")]
    scenes += [star_field(d, w, s, rng) for d in (0.002, 0.1) for w in (0, 0.8) for s in (0, 3)]
    losses = []
    for scene in scenes:
        for mean in 0.01, 0.1, 0.5, 2, 20, 200, 3000, 1e5:
            counts, truth = rng.poisson(mean * scene), mean * scene
            losses.append(decibels(error(counts, truth), error(counts, truth, noise=bs.Noise())))
    print(f"  {np.count_nonzero(losses)} of {len(losses)} differ; worst {max(losses):.2f} dB")
    target("mean loss to noise=Noise(), dB", np.mean(losses), at_most=0.05)
    if measured("formats/spectral38.lsm"):
        pulses = np.unpackbits(np.load(measured("pulses/plant.npz"))["bits"], axis=0)
        for name, values in {
            "cells": bs.read(measured("cells/cells.tif")).values[0],
            "plant": pulses.sum(axis=0),
            "spectral38": bs.read(measured("formats/spectral38.lsm")).values.squeeze()[10],
        }.items():
            print(f"  {name}: {bs.reconstruct(values)}")


def cost():
    """The checks' share of the default's time, in percent."""
    rng = np.random.default_rng(4)

    def fastest(call):
        times = []
        for _ in range(7):
            start = time.process_time()
            call()
            times.append(time.process_time() - start)
        return min(times)

    for size in 64, 128, 256, 1024:
        scene = level("camera", 5, size)
        for name, frame in (
            ("counts", rng.poisson(scene)),
            ("sCMOS", expose("sCMOS", scene, rng)[0]),
        ):
            pixels = as_pixels(frame)
            checks = fastest(lambda pixels=pixels: examine(without_ceiling(pixels)))
            whole = fastest(lambda frame=frame: bs.reconstruct(frame, workers=1))
            target(f"{name}, {size}²", 100 * checks / (whole - checks), at_most=10)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, cameras, repeats, alarms, cost)
