"""The scenes of the benchmarks, and how an image of each is scored."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, sparse

import pybernstop as bs

STANDARD = ("phantom", "camera", "astronaut", "stars")
FURTHER = ("coins", "moon", "brick", "cat", "retina", "text", "tissue", "rocket")
NATURAL = STANDARD[1:] + FURTHER
# Sample photographs of OpenCV. Choose no constant on these, or they are no longer held out.
HELD_OUT = (
    *("aero1.jpg", "aloeL.jpg", "apple.jpg", "baboon.jpg", "basketball1.png", "blox.jpg"),
    *("board.jpg", "box_in_scene.png", "building.jpg", "butterfly.jpg", "chicky_512.png"),
    *("fruits.jpg", "graf1.png", "HappyFish.jpg", "home.jpg", "leuvenA.jpg", "messi5.jpg"),
    *("orange.jpg", "rubberwhale1.png", "smarties.png", "squirrel_cls.jpg", "starry_night.jpg"),
    *("stuff.jpg", "sudoku.png"),
)
_SOURCES = {"stars": "hubble_deep_field", "tissue": "immunohistochemistry"}


class Case(NamedTuple):
    """Counts, their trials (None for Poisson counts), and the mean squared error of an image."""

    name: str
    counts: np.ndarray
    trials: np.ndarray | int | None
    error: Callable[[np.ndarray], float]


def picture(name, size=None):
    """A scene with values from 0 to 1: the phantom, or a sample picture in grey."""
    if name == "phantom":
        return bs.shepp_logan(size or 100)
    from skimage import color, data, transform

    if name in HELD_OUT:
        image = np.asarray(Image.open(measured(f"photographs/{name}")).convert("L"))
    else:
        image = getattr(data, _SOURCES.get(name, name))()
    image = color.rgb2gray(image) if image.ndim == 3 else image / 255
    side = 400 if name == "stars" else min(image.shape)
    image = transform.resize(image[:side, :side], (size or 128,) * 2, anti_aliasing=True)
    return (image - image.min()) / np.ptp(image)


@cache
def scene(name, size=None):
    """Detection probabilities from 0.001 to 0.101."""
    return 0.001 + 0.1 * picture(name, size)


def error_against(reference, noise=0.0):
    """Mean squared error, less the variance of the `noise` in a measured reference."""
    return lambda image: float(np.mean((image - reference) ** 2) - noise)


def simulated(name, trials, seed=0, size=None):
    """A scene at fixed dwell."""
    truth = scene(name, size)
    counts = np.random.default_rng(seed).binomial(trials, truth)
    return Case(f"{name} {trials}", counts, trials, error_against(truth))


def measured(path):
    """A file of measured data, or None; docs/benchmarks.md says where they come from."""
    path = Path(os.environ.get("PYBERNSTOP_DATA", "data"), path)
    return path if path.exists() else None


def cells(frames=1.0):
    """The first `frames` (or a share of the first), scored against the mean of the later ones."""
    import tifffile

    stack = tifffile.imread(measured("cells/cells.tif")).astype(np.int64)
    used = int(np.ceil(frames))
    counts = np.random.default_rng(0).binomial(stack[:used].sum(axis=0), frames / used)
    rest = frames * stack[used:]
    noise = rest.var(axis=0, ddof=1).mean() / len(rest)
    return Case(f"cells {frames:g}", counts, None, error_against(rest.mean(axis=0), noise))


@cache
def plant_pulses():
    """The even pulses, and the error against the mean of the odd ones."""
    pulses = np.unpackbits(np.load(measured("pulses/plant.npz"))["bits"], axis=0)
    reference = pulses[1::2].mean(axis=0)
    noise = np.mean(reference * (1 - reference)) / (len(pulses[1::2]) - 1)
    return pulses[::2], error_against(reference, noise)


def plant(trials=24):
    pulses, error = plant_pulses()
    return Case(f"plant {trials}", pulses[:trials].sum(axis=0, dtype=np.int64), trials, error)


def gaussian(size, width):
    """A square Gaussian PSF."""
    profile = np.exp(-((np.arange(size) - size // 2) ** 2) / (2 * width**2))
    return np.outer(profile, profile) / profile.sum() ** 2


def blurred(name, mean, psf, seed, boundary="reflect", dispersion=np.inf):
    """A 128×128 scene whose blurred counts have this `mean`, and those counts."""
    truth = picture(name, 128)
    mode = "constant" if boundary == "zero" else boundary
    truth = truth * mean / ndimage.convolve(truth, psf, mode=mode).mean()
    counts = bs.simulate_counts(truth, psf=psf, boundary=boundary, dispersion=dispersion, rng=seed)
    return truth, counts


def experiment(number, seed, dispersion=None):
    """The truth, counts and forward model of Lu and Marcia's Experiment "I", "II" or "III"."""
    if number != "I":
        psf, own = gaussian(5, 1), np.inf if number == "II" else 9
        truth, counts = blurred("phantom", 45.79, psf, seed, "zero", dispersion or own)
        return truth, counts, {"psf": psf, "boundary": "zero"}
    rng, unknowns, rows, terms = np.random.default_rng(seed), 100_000, 40_000, 40
    truth = np.zeros(unknowns)
    truth[rng.choice(unknowns, 1_500, replace=False)] = 1
    places = np.repeat(np.arange(rows), terms), rng.integers(unknowns, size=rows * terms)
    matrix = sparse.csr_array((np.full(rows * terms, 25.0), places), (rows, unknowns))
    return truth, bs.simulate_counts(matrix @ truth, dispersion=1, rng=rng), {"operator": matrix}


def percent_error(image, truth):
    """The root-mean-square error, as a percentage of the truth's root mean square."""
    return 100 * np.linalg.norm(image - truth) / np.linalg.norm(truth)
