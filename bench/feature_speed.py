"""The time and memory of every feature, small and large. These are sections of speed.py."""

import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from contextlib import chdir
from functools import partial

import numpy as np
from report import target
from scenes import gaussian, picture
from scipy import ndimage
from timing import best_time

import pybernstop as bs

PRIOR, TRIALS = bs.Beta(2, 152), 100
PSF = gaussian(9, 1.5)
SHORT_RULE = bs.Rule.until_detections(2, max_trials=8)


def _scene(shape):
    """Copies of one picture, so that every size has the same kind of detail."""
    tile = 0.001 + 0.1 * picture("coffee", 64 if shape[-1] == 64 else 320)
    plane = np.tile(tile, [-(-n // len(tile)) for n in shape[-2:]])[: shape[-2], : shape[-1]]
    if len(shape) == 2:
        return plane.copy()  # contiguous at every size
    return np.stack([np.roll(plane, z // 3, 0) for z in range(shape[0])])


def _scan(truth, workers):
    scan, rng = bs.Scan(truth.shape, TRIALS, workers=workers), np.random.default_rng(0)
    while (extra := scan.ask()) is not None:
        scan.tell(rng.binomial(extra, truth), extra)


def _simulate_data(shape):
    """The inputs of the features, by the names of their files."""
    truth, rng = _scene(shape), np.random.default_rng(0)
    counts = rng.binomial(TRIALS, truth)
    found, spent = bs.simulate(bs.design(PRIOR, TRIALS), truth, rng=0)
    points = rng.random(shape) < min(300, truth.size / 800) / truth.size
    return {
        "scene": truth,
        "counts": counts,
        "camera": np.rint(100 + 2.5 * counts + rng.normal(0, 2, shape)).astype(np.uint16),
        "soft": rng.binomial(TRIALS, ndimage.gaussian_filter(truth, 1.5)),
        "psf": PSF if len(shape) == 2 else np.multiply.outer([1, 2, 1], PSF),
        "beads": rng.poisson(5 + ndimage.gaussian_filter(1e4 * points, 1.2)),
        "labels": np.digitize(truth, [0.02, 0.05, 0.08]),
        "pulses": rng.random((8, *shape), np.float32) < truth,
        "found": found,
        "spent": spent,
    }


def _jobs(data, workers):
    """Each feature, as a function of no arguments."""
    truth, counts, labels = data["scene"], data["counts"], data["labels"]
    rule, axes = bs.design(PRIOR, TRIALS), range(truth.ndim)
    common = {"axes": axes, "workers": workers}
    fit = partial(bs.reconstruct, counts, TRIALS, **common)
    measure = partial(bs.measure, labels=labels, workers=workers)
    return {
        "auto": fit,
        "auto, Poisson": partial(bs.reconstruct, counts, **common),
        "auto, camera": partial(bs.reconstruct, data["camera"], **common),
        "auto, flux": partial(fit, exposure=1.0),
        "auto, psf": partial(bs.reconstruct, data["soft"], TRIALS, psf=data["psf"], **common),
        **{m: partial(fit, method=m) for m in ("tv", "log-tv", "reweighted-tv", "patch")},
        "tv, psf": partial(fit, method="tv", weight=5, psf=data["psf"], tol=1e-3),
        "wavelet": partial(fit, method="wavelet", weight=30, tol=1e-3),
        "prox_tv": partial(bs.prox_tv, counts / 10, 0.2, **common),
        "diagnose": partial(bs.diagnose, data["camera"], **common),
        "fit_noise": partial(bs.fit_noise, data["camera"], axes=axes),
        "fit_dispersion": partial(bs.fit_dispersion, counts, axes=axes),
        "find_defects": partial(bs.find_defects, counts, axes=axes),
        "psf_from_beads": partial(bs.psf_from_beads, data["beads"]),
        "measure": partial(measure, counts, trials=TRIALS),
        "measure, Poisson": partial(measure, counts),
        "measure, rule": partial(measure, data["found"], trials=data["spent"]),
        "simulate": partial(bs.simulate, rule, truth, workers=workers),
        "simulate_counts": partial(bs.simulate_counts, 100 * truth),
        "replay": partial(bs.replay, SHORT_RULE, data["pulses"], workers=workers),
        "estimate": partial(bs.estimate, counts, TRIALS, PRIOR),
        "fit_prior": partial(bs.fit_prior, counts, TRIALS),
        "oracle_allocation": partial(bs.oracle_allocation, truth, TRIALS),
        "plan": partial(bs.plan, counts, TRIALS, workers=workers),
        "Scan": partial(_scan, truth, workers),
    }


def _commands(data):
    """The command for each feature that has one, in a folder that holds the `data` as TIFF."""
    axes = "--axes " + ",".join(map(str, range(data["scene"].ndim)))
    fit = f"reconstruct {axes} -o out.tif"
    known = f"{fit} counts.tif --trials {TRIALS}"
    return {
        "auto": known,
        "auto, Poisson": f"{fit} counts.tif",
        "auto, camera": f"{fit} camera.tif",
        "auto, flux": f"{known} --exposure 1",
        "auto, psf": f"{fit} soft.tif --trials {TRIALS} --psf psf.tif",
        **{m: f"{known} --method {m}" for m in ("tv", "log-tv", "reweighted-tv", "patch")},
        "tv, psf": f"{known} --method tv --weight 5 --psf psf.tif --tol 1e-3",
        "wavelet": f"{known} --method wavelet --weight 30 --tol 1e-3",
        "diagnose": f"diagnose camera.tif {axes}",
        "measure": f"measure counts.tif labels.tif --trials {TRIALS}",
        "measure, Poisson": "measure counts.tif labels.tif",
        "measure, rule": "measure found.tif labels.tif --trials spent.tif",
        "simulate": "simulate rule.json scene.tif -o out.npz",
        "simulate_counts": "simulate-counts scene.tif --exposure 100 -o out.tif",
        "replay": "replay short.json pulses.npy -o out.npz",
        "plan": f"plan counts.tif --trials {TRIALS}",
    }


def _time(job):
    """The seconds that `job` takes: the best of several runs, or of one if it is slow."""
    seconds = timeit.timeit(job, number=1)
    return min(seconds, best_time(job, 0.2)) if seconds < 1.5 else seconds


def _cost(job):
    """The seconds that `job` takes, and the most bytes that it holds."""
    seconds = _time(job)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def threads():
    """The speed-up from a second thread, at 2048×2048."""
    data = _simulate_data((2048, 2048))
    one, two = _jobs(data, 1), _jobs(data, 2)
    for name in ("simulate", "prox_tv", "tv", "tv, psf", "patch", "auto"):
        target(name, _time(one[name]) / _time(two[name]), at_least=1.7)


def ten_times():
    """The growth in time and memory from 640×640 to 2024×2024, on one thread."""
    small, large = (_jobs(_simulate_data((side, side)), 1) for side in (640, 2024))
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


def _print_costs(jobs, commands):
    for name, job in jobs.items():
        seconds, peak = _cost(job)
        shell = ""
        if name in commands:
            shell = f"{_time(partial(_python, '-m', 'pybernstop', *commands[name].split())):10.3g}"
        print(f"    {name:20}{seconds:10.3g}{peak / 1e6:10.1f}{shell}", flush=True)


def features():
    """Seconds and peak MB through Python, and seconds through the command line, on all cores."""
    for shape in ((64, 64), (2048, 2048), (128, 128, 128)):
        print(f"  {shape}")
        data = _simulate_data(shape)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for name, values in data.items():
                bs.write(f"{name}.npy" if name == "pulses" else f"{name}.tif", values)
            bs.design(PRIOR, TRIALS).save("rule.json")
            SHORT_RULE.save("short.json")
            _print_costs(_jobs(data, None), _commands(data))


def histograms():
    """The same for histograms of 256 bins, with about 20 photons a pixel."""
    rng, bins = np.random.default_rng(0), np.arange(256, dtype=np.float32)
    for side in (64, 512):
        print(f"  {(side, side)}")
        shade = 10 * _scene((side, side))[..., None].astype(np.float32)
        decays = rng.poisson(shade * np.exp(-((bins - 20) % 256) / (20 + 40 * shade))).astype("u2")
        echoes = rng.poisson(0.04 + 2 * np.exp(-((bins - 60 - 100 * shade) ** 2) / 8)).astype("u2")
        jobs = {
            "lifetime": partial(bs.lifetime, decays, period=12.5),
            "depth": partial(bs.depth, echoes, pulse=2),
        }
        commands = {
            "lifetime": "lifetime decays.npy --period 12.5 -o out.tif",
            "depth": "depth echoes.npy --pulse 2 -o out.tif",
        }
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            np.save("decays.npy", decays)
            np.save("echoes.npy", echoes)
            _print_costs(jobs, commands)


def files():
    """Seconds and peak MB to write counts, and to read them."""
    for shape in ((64, 64), (2048, 2048), (128, 128, 128)):
        print(f"  {shape}")
        counts = np.random.default_rng(0).binomial(TRIALS, _scene(shape)).astype(np.uint16)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for name in ("a.tif", "a.npy", "a.npz", "a.fits", "a.zarr"):
                jobs = {
                    f"write {name}": partial(bs.write, name, counts),
                    f"read {name}": lambda name=name: np.asarray(bs.read(name).values),
                }
                _print_costs(jobs, {})
