"""Save the results of the main functions on one platform, or compare them with the saved ones."""

import argparse
import sys
import time
import timeit

import numpy as np
from scipy.ndimage import gaussian_filter

import pybernstop as bs
from pybernstop._kernels import network

TOLERANCE = 1e-4  # of a result's range
TIME_RATIO = 1.5


def draw_scene(size):
    """The phantom under stripes, between 0.1 and about 1."""
    y, x = np.mgrid[:size, :size]
    return 0.1 + bs.shepp_logan(size) * (0.8 + 0.2 * np.sin(x / 3 + y / 5))


def compute_results():
    rng, scene = np.random.default_rng(0), draw_scene(96)
    counts, blurred = rng.poisson(10 * scene), rng.poisson(10 * gaussian_filter(scene, 1.5))
    rule = bs.design(bs.Beta(2, 60), 100, background=0.001)
    detections, trials = bs.simulate(rule, scene / 10, rng=0)
    default = bs.reconstruct(counts)
    results = {
        "default": default.image,
        "default, error": default.error,
        "default, dim": bs.reconstruct(rng.poisson(scene)).image,
        "default, with trials": bs.reconstruct(detections, trials).image,
        "default, with a PSF": bs.reconstruct(blurred, psf=1.5).image,
        "simulated trials": trials,
        "expected trials": rule.expected_trials(scene / 10),
        "means of regions": bs.measure(counts, np.digitize(scene, [0.2, 0.5]) + 1).mean,
    }
    for method in "tv", "log-tv", "wavelet", "patch":
        results[method] = bs.reconstruct(counts, method=method).image
    return results


def time_default():
    """The least processor time that the default takes on one thread, for a megapixel."""
    counts = np.random.default_rng(0).poisson(10 * draw_scene(1024))
    timer = timeit.Timer(lambda: bs.reconstruct(counts, workers=1), timer=time.process_time)
    return min(timer.repeat(repeat=7, number=1))


def check(name, value, limit):
    print(f"{name:24}{value:9.2g}  {'is within' if value <= limit else 'EXCEEDS'} {limit:g}")
    return value <= limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--save", action="store_true", help="write the file")
    parser.add_argument("--timed", action="store_true", help="compare the default's time too")
    options = parser.parse_args()

    print("Instruction sets:", *network.LAYERS)
    if options.save:
        np.savez(options.file, seconds=time_default(), **compute_results())
        return 0
    saved, passed = np.load(options.file), []
    if options.timed:
        seconds = time_default()
        print(f"The default takes {seconds:.2f} s, against {saved['seconds']:.2f} s.")
        passed.append(check("ratio of times", seconds / saved["seconds"], TIME_RATIO))
    for name, result in compute_results().items():
        difference = np.abs(np.subtract(result, saved[name], dtype=float)).max()
        passed.append(check(name, difference / np.ptp(saved[name]), TOLERANCE))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
