"""The time and memory of every feature, small and large. These are sections of speed.py."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from report import target
from scenes import gaussian, picture
from scipy import ndimage
from timing import best_time

import pybernstop as bs

PRIOR, TRIALS = bs.Beta(2, 152), 100
PSF = gaussian(9, 1.5)


def _scene(shape):
    """Copies of one picture, so that every size has the same kind of detail."""
    tile = 0.001 + 0.1 * picture("astronaut", 64 if shape[-1] == 64 else 320)
    plane = np.tile(tile, [-(-n // len(tile)) for n in shape[-2:]])[: shape[-2], : shape[-1]]
    if len(shape) == 2:
        return plane.copy()  # contiguous at every size
    return np.stack([np.roll(plane, z // 3, 0) for z in range(shape[0])])


def _labels(truth):
    return np.digitize(truth, [0.02, 0.05, 0.08])


def _scan(truth, workers):
    scan, rng = bs.Scan(truth.shape, TRIALS, workers=workers), np.random.default_rng(0)
    while (extra := scan.ask()) is not None:
        scan.tell(rng.binomial(extra, truth), extra)


def _jobs(shape, workers):
    """Each feature, as a function of no arguments."""
    truth, rule = _scene(shape), bs.design(PRIOR, TRIALS)
    counts = np.random.default_rng(0).binomial(TRIALS, truth)
    common = {"axes": range(len(shape)), "workers": workers}
    fit = partial(bs.reconstruct, counts, TRIALS, **common)
    frames = np.broadcast_to(counts > 5, (8, *shape))
    psf = PSF if len(shape) == 2 else np.multiply.outer([1, 2, 1], PSF)
    soft = np.random.default_rng(0).binomial(TRIALS, ndimage.gaussian_filter(truth, 1.5))
    return {
        "simulate": partial(bs.simulate, rule, truth, workers=workers),
        "replay": partial(
            bs.replay, bs.Rule.until_detections(2, max_trials=8), frames, workers=workers
        ),
        "estimate": partial(bs.estimate, counts, TRIALS, PRIOR),
        "fit_prior": partial(bs.fit_prior, counts, TRIALS),
        "fit_dispersion": partial(bs.fit_dispersion, counts, axes=common["axes"]),
        "diagnose": partial(bs.diagnose, counts, **common),
        "fit_noise": partial(bs.fit_noise, counts, axes=common["axes"]),
        "find_defects": partial(bs.find_defects, counts, axes=common["axes"]),
        "measure": partial(bs.measure, counts, _labels(truth), trials=TRIALS),
        "prox_tv": partial(bs.prox_tv, counts / 10, 0.2, **common),
        **{m: partial(fit, method=m) for m in ("tv", "log-tv", "reweighted-tv", "patch", "auto")},
        "auto, flux": partial(fit, exposure=1.0),
        "auto, psf": partial(bs.reconstruct, soft, TRIALS, psf=psf, **common),
        "tv, psf": partial(fit, method="tv", weight=5, psf=psf, tol=1e-3),
        "wavelet": partial(fit, method="wavelet", weight=30, tol=1e-3),
        "Scan": partial(_scan, truth, workers),
    }


def _cost(job):
    """The seconds that `job` takes, and the most bytes that it holds."""
    tracemalloc.start()
    start = time.perf_counter()
    job()
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return best_time(job, 0.2) if seconds < 2 else seconds, peak


def threads():
    """The speed-up from a second thread, at 2048×2048."""
    one, two = (_jobs((2048, 2048), workers) for workers in (1, 2))
    for name in ("simulate", "prox_tv", "tv", "tv, psf", "patch", "auto"):
        target(name, _cost(one[name])[0] / _cost(two[name])[0], at_least=1.7)


def ten_times():
    """The growth in time and memory from 640×640 to 2024×2024, on one thread."""
    small, large = (_jobs((side, side), 1) for side in (640, 2024))
    for name in ("simulate", "prox_tv", "tv", "tv, psf", "patch", "auto", "Scan"):
        before, after = _cost(small[name]), _cost(large[name])
        target(f"{name}, time", after[0] / before[0], at_most=13)
        target(f"{name}, memory", round(after[1] / before[1], 1), at_most=10)
        if name == "prox_tv":
            target("prox_tv, copies of the image", after[1] / (8 * 2024**2), at_most=8)


def _python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def start_up():
    """Starting up, as a multiple of the time of ``import numpy``."""
    numpy = best_time(partial(_python, "-c", "import numpy"), 2)
    for arguments in (("-c", "import pybernstop"), ("-m", "pybernstop", "--help")):
        target(" ".join(arguments), best_time(partial(_python, *arguments), 2) / numpy, at_most=3)


def _commands(shape, folder):
    """The features that have a command, from file to file."""
    truth, out = _scene(shape), folder / "out.npz"
    np.save(folder / "scene.npy", truth)
    np.save(folder / "labels.npy", _labels(truth))
    bs.write(folder / "counts.tif", np.random.default_rng(0).binomial(TRIALS, truth))
    bs.design(PRIOR, TRIALS).save(folder / "rule.json")
    command = partial(_python, "-m", "pybernstop")
    axes = ",".join(map(str, range(len(shape))))
    fit = partial(command, "reconstruct", folder / "counts.tif", "--trials", TRIALS, "--axes", axes)
    return {
        "simulate": partial(
            command, "simulate", folder / "rule.json", folder / "scene.npy", "-o", out
        ),
        **{m: partial(fit, "--method", m, "-o", out) for m in ("log-tv", "auto")},
        "diagnose": partial(command, "diagnose", folder / "counts.tif", "--axes", axes),
        "measure": partial(
            command, "measure", folder / "counts.tif", folder / "labels.npy", "--trials", TRIALS
        ),
    }


def features():
    """Seconds and peak MB through Python, and seconds through the command line, on all cores."""
    for shape in ((64, 64), (2048, 2048), (128, 128, 128)):
        print(f"  {shape}")
        with tempfile.TemporaryDirectory() as folder:
            commands = _commands(shape, Path(folder))
            for name, job in _jobs(shape, None).items():
                seconds, peak = _cost(job)
                shell = f"{_cost(commands[name])[0]:10.3g}" if name in commands else ""
                print(f"    {name:16}{seconds:10.3g}{peak / 1e6:10.1f}{shell}", flush=True)
