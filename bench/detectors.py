"""Detectors: how well the default finds their noise, its false alarms, and its cost."""

import time
import warnings
from functools import partial

import numpy as np
from report import decibels, run, target
from scenes import FURTHER, STANDARD, measured, picture
from scipy import ndimage

import pybernstop as bs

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
# The gain of the best `Noise` on each recording under 0.2.0, found with the reference in view.
BEST = {"sima": 13.5, "stuck": 24.3, "stem": 9.0, "tem": 2.2, "lls": 14.9}
BEST |= {"actin": 9.1, "mito60": 27.1, "widefield": 9.1, "fmd_fish": 10.0}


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


def error_as_found(frames, truth):
    """That of the first frame, under the noise that all the `frames` show, and the diagnosis."""
    found = bs.diagnose(frames, workers=1)
    return error(frames[0], truth, noise=found.noise, dispersion=found.dispersion), found


def cameras():
    """Seven cameras and twelve scenes at 2 and 20 photons: the loss to the known model, in dB."""
    rng, losses = np.random.default_rng(10), []
    for camera in CAMERAS:
        for photons in 2, 20:
            for name in STANDARD + FURTHER:
                frames, truth, noise = expose(camera, np.stack([level(name, photons)] * 4), rng)
                known = error(frames[0], truth[0], noise=noise)
                losses.append(
                    [decibels(error_as_found(frames[:n], truth[0])[0], known) for n in (1, 4)]
                )
        print(f"  {camera:27} from one frame and from four:", np.mean(losses[-24:], 0).round(2))
    print("  worst:", np.max(losses, axis=0).round(2))
    target("mean loss from one frame", np.mean(losses, axis=0)[0], at_most=0.5)
    target("mean loss from four frames", np.mean(losses, axis=0)[1], at_most=0.15)


def recordings():
    """Real detectors: the gain over the raw frame, in dB, and that of the best `Noise`."""
    if not measured("detectors"):
        return
    losses = []
    for name, best in BEST.items():
        file = np.load(measured(f"detectors/{name}.npz"))
        frames, raw, left = file["frames"], 0, 0
        noise = bs.diagnose(frames).noise
        for index, reference, own in references(file):
            raw += np.mean((frames[index] - reference) ** 2) - own
            left += error(frames[index], reference, noise=noise) - own
        losses.append(best - decibels(raw, left))
        print(f"  {name:10}{len(frames):3} frames{decibels(raw, left):6.1f}{best:6.1f}   {noise}")
    target("median loss to the best Noise", np.median(losses), at_most=0.4)
    frames, (rows, columns) = (
        np.load(measured("detectors/sima.npz"))["frames"],
        np.indices((128, 128)),
    )
    regions = bs.measure(frames, rows // 8 * 16 + columns // 8 + 1)
    scores = np.diff(regions.mean, axis=0) / np.hypot(regions.error[1:], regions.error[:-1])
    target(
        "changes in sima that 95% intervals cover, %",
        100 * np.mean(abs(scores) < 1.96),
        at_least=90,
    )


def references(file):
    """For a few frames: the index, the mean of the others or a long exposure, and its variance."""
    frames = file["frames"].astype(float)
    if len(frames) == 1:  # the long exposure was scaled and clipped apart from the frame
        long = file["reference"].astype(float)
        yield 0, np.polyval(np.polyfit(long.ravel(), frames.ravel(), 3), long), 0.0
        return
    for index in 1, len(frames) // 2, len(frames) - 2:
        others = np.delete(frames, index, 0).mean(axis=0)
        others *= frames[index].mean() / others.mean()
        yield index, others, np.mean((frames[index] - others) ** 2) / len(frames)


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
    losses, doubts = [], 0
    for scene in scenes:
        for mean in 0.01, 0.1, 0.5, 2, 20, 200, 3000, 1e5:
            counts, truth = rng.poisson(mean * scene), mean * scene
            found = bs.diagnose(counts)
            errors = (error(counts, truth, noise=noise) for noise in ("auto", bs.Noise()))
            losses.append(decibels(*errors) if found.options else 0)
            doubts += bool(found.alternative)
    print(f"  {np.count_nonzero(losses)} of {len(losses)} differ, and {doubts} are in doubt")
    target("worst loss to noise=Noise(), dB", max(losses), at_most=2)
    target("mean loss to noise=Noise(), dB", np.mean(losses), at_most=0.05)
    if measured("formats/spectral38.lsm"):
        pulses = np.unpackbits(np.load(measured("pulses/plant.npz"))["bits"], axis=0)
        for name, values in {
            "cells": bs.read(measured("cells/cells.tif")).values[0],
            "plant": pulses.sum(axis=0),
            "spectral38": bs.read(measured("formats/spectral38.lsm")).values.squeeze()[10],
        }.items():
            print(f"  {name}: {bs.diagnose(values).noise}")


def cost():
    """The diagnosis's share of the default's time, in percent."""
    rng = np.random.default_rng(4)

    def fastest(call, repeats=7):
        times = []
        for _ in range(repeats):
            start = time.process_time()
            call()
            times.append(time.process_time() - start)
        return min(times)

    for size in 256, 512:
        scene = level("camera", 5, size)
        frames = {"counts": rng.poisson(scene), "sCMOS": expose("sCMOS", scene, rng)[0]}
        for name, frame in frames.items():
            calls = (partial(call, frame, workers=1) for call in (bs.diagnose, bs.reconstruct))
            target(f"diagnose, {name}, {size}²", 100 * np.divide(*map(fastest, calls)), at_most=10)
    frame = rng.poisson(level("camera", 5, 2048))
    calls = partial(bs.find_defects, frame), partial(bs.reconstruct, frame, workers=1)
    target(
        "find_defects, 2048²", 100 * np.divide(*(fastest(call, 2) for call in calls)), at_most=25
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, recordings, cameras, repeats, alarms, cost)
