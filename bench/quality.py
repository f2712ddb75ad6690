"""The error of the default `reconstruct` and of each automatic choice, beside their peers."""

import math

import numpy as np
from denoising_peers import anscombe_bm3d, best_blur
from matplotlib.figure import Figure
from report import OUT, best_weight, decibels, in_parallel, run, target
from scenes import (
    FURTHER,
    STANDARD,
    cells,
    error_against,
    experiment,
    measured,
    percent_error,
    plant,
    plant_pulses,
    scene,
    simulated,
)
from scipy import ndimage

import pybernstop as bs

LEVELS = (0.2, 2, 20)  # mean counts a pixel
METHODS = ("tv", "log-tv", "reweighted-tv", "wavelet", "patch")


def compare_denoisers(make, *arguments):
    case = make(*arguments)
    ours = bs.reconstruct(case.counts, case.trials, workers=1).image
    images = ours, anscombe_bm3d(case.counts, case.trials, threads=1), best_blur(case)
    return case.name, case.counts.mean(), *map(case.error, images)


def denoising():
    """The default against Anscombe + BM3D and the best Gaussian blur."""
    jobs = [(simulated, "phantom", 196)]
    for name in STANDARD + FURTHER:
        jobs += [(simulated, name, round(level / scene(name).mean())) for level in LEVELS]
    if measured("cells") and measured("pulses"):
        jobs += [(cells, frames) for frames in (0.025, 0.25, 1, 2)]
        jobs += [(plant, pulses) for pulses in (6, 24, 64)]
    rows = in_parallel(compare_denoisers, jobs)
    print(f"  {'scene and dwell':18}{'counts':>7}{'MSE':>11}{'dB over BM3D':>14}{'over blur':>11}")
    for name, level, ours, *peers in rows:
        print(
            f"  {name:18}{level:7.2f}{ours:11.4g}", *(f"{g:12.2f}" for g in decibels(peers, ours))
        )
    names, levels, ours, bm3d, blur = map(np.array, zip(*rows, strict=True))
    for level in LEVELS:
        near = (abs(np.log10(levels / level)) < 0.5) & ~np.strings.startswith(names, "phantom")
        gains = (decibels(peer, ours)[near].mean() for peer in (bm3d, blur))
        print("  near {} counts, less the phantom: {:.2f} and {:.2f} dB".format(level, *gains))
    target("mean gain over BM3D, dB", decibels(bm3d, ours).mean(), at_least=0.5)
    target("least gain over BM3D, dB", decibels(bm3d, ours).min(), at_least=-0.3)
    target("least gain over the best blur, dB", decibels(blur, ours).min(), at_least=0)
    for name, goal in {"cells 1": 1.595, "plant 24": 1.305e-4, "phantom 196": 1.0e-5}.items():
        if name in names:
            target(f"MSE on {name}", ours[names == name][0], at_most=goal)


def score_error_bars(name, level):
    truth, case = scene(name), simulated(name, round(level / scene(name).mean()))
    result = bs.reconstruct(case.counts, case.trials, workers=1)
    covered = abs(result.image - truth) < 1.96 * result.error
    brightest = truth >= np.quantile(truth, 0.99)
    return (
        np.mean(result.error**2) / case.error(result.image),
        covered.mean(),
        covered[brightest].mean(),
    )


def error_bars():
    """Mean error² over the squared error, and how often ±1.96 errors cover the truth."""
    rows = np.array(
        in_parallel(score_error_bars, [(name, n) for name in STANDARD + FURTHER for n in LEVELS])
    )
    for label, column in zip(("ratio", "coverage", "in the brightest 1%"), rows.T, strict=True):
        print(f"  {label:22} least, median and most:", np.quantile(column, [0, 0.5, 1]).round(2))
    target("factor of the median ratio", np.exp(abs(np.log(np.median(rows[:, 0])))), at_most=1.5)


def _weight_losses(name, dwell):
    truth = scene(name)
    if dwell == "adaptive":
        rule = bs.design(bs.Beta(2, 152), 58, scene=truth)
    elif dwell == "first photon":
        rule = bs.Rule.until_detections(1, max_trials=5000)
    elif dwell == "capped":
        rule = bs.Rule.until_detections(1, max_trials=25)
    else:
        rule = bs.Rule.fixed(dwell)
    scan, error = bs.simulate(rule, truth, rng=0), error_against(truth)

    def loss(method):
        tol = 1e-3 if method == "wavelet" else 1e-4

        def fit(weight):
            return bs.reconstruct(*scan, method=method, weight=weight, tol=tol, workers=1)

        chosen = fit("auto")
        _, least = best_weight(lambda weight: error(fit(weight).image), chosen.weight, 2.5)
        return max(decibels(error(chosen.image), least), 0)

    return [loss(method) for method in METHODS]


def weights():
    """Each method's automatic weight against its best: the worst loss over the scenes, in dB."""
    groups = {"fixed": ((58, 196), 0.3), "adaptive": (["adaptive"], 0.7)}
    groups |= {dwell: ([dwell], 0.7) for dwell in ("first photon", "capped")}
    for label, (dwells, goal) in groups.items():
        jobs = [(name, dwell) for name in STANDARD + FURTHER[:4] for dwell in dwells]
        losses = np.array(in_parallel(_weight_losses, jobs))
        for method, column in zip(METHODS, losses.T, strict=True):
            worst = jobs[column.argmax()][0]
            target(
                f"{label}, {method} (mean {column.mean():.2f}; {worst})", column.max(), at_most=goal
            )


def _region_errors(rule, seed):
    truth = scene("phantom")
    error = bs.reconstruct(*bs.simulate(rule, truth, rng=seed), workers=1).image - truth
    variance, dark = truth / rule.expected_trials(truth), truth < 0.002
    regions = truth > 0, ndimage.binary_erosion(dark, iterations=2, border_value=1), dark
    allowed = (max(3 * np.sqrt(variance[r].sum()), 0.02 * truth[r].sum()) for r in regions)
    return [error[region].sum() / limit for region, limit in zip(regions, allowed, strict=True)]


def flux():
    """Bias of sums over the phantom, where 1 is 2% or three standard errors; 6 runs."""
    rules = {f"fixed {n}": bs.Rule.fixed(n) for n in (15, 58, 196)}
    for n in (58, 196):
        rules[f"adaptive {n}"] = bs.design(bs.Beta(2, 152), n, scene=scene("phantom"))
    for n in (5, 1):
        rules[f"stop at {n}"] = bs.Rule.until_detections(n, max_trials=20_000)
    for name, rule in rules.items():
        biases = np.mean(in_parallel(_region_errors, [(rule, seed) for seed in range(6)]), axis=0)
        regions = "everything", "dark, 2 pixels from edges", "dark, up to its edges"
        for region, bias in zip(regions, biases, strict=True):
            target(f"{name}: {region}", abs(bias), at_most=1)


def _experiment_error(number, seed, options):
    truth, counts, model = experiment(number, seed)
    return percent_error(bs.reconstruct(counts, workers=1, **model, **options).image, truth)


def _mean_error(number, **options):
    return np.mean(in_parallel(_experiment_error, [(number, seed, options) for seed in range(5)]))


def dispersion():
    """Estimates of r."""
    for r in (2, 9, 30):
        found = np.array([bs.fit_dispersion(experiment("III", seed, r)[1]) for seed in range(5)])
        target(
            f"r = {r}, found {found.round(1)}: worst error %",
            100 * abs(found / r - 1).max(),
            at_most=25,
        )
    errors = (_mean_error("II", method="tv", dispersion=r) for r in ("auto", math.inf))
    target("cost of the automatic choice on Experiment II, dB", 2 * decibels(*errors), at_most=0.1)
    if path := measured("cells/cells.tif"):
        frames = bs.read(path).values
        target("r of cells, all frames", bs.fit_dispersion(frames), at_least=50)
        target("r of cells, one frame", bs.fit_dispersion(frames[0]), at_least=50)


def picture():
    """Measured data, for the eye, saved as comparison.png."""
    if not (measured("cells") and measured("pulses")):
        return
    later = bs.read(measured("cells/cells.tif")).values[1:].mean(axis=0)
    rows = {
        "plant, 24 pulses": (plant(24), plant_pulses()[0].mean(axis=0), np.s_[20:200, 300:480]),
        "cells, a quarter of a frame": (cells(0.25), later / 4, np.s_[40:220, 40:220]),
    }
    figure = Figure(figsize=(11, 5), layout="constrained")
    for row, (name, (case, reference, crop)) in zip(
        figure.subplots(2, 5), rows.items(), strict=True
    ):
        panels = {
            "counts": case.counts / (case.trials or 1),
            "TV": bs.reconstruct(case.counts, case.trials, method="tv").image,
            "Anscombe + BM3D": anscombe_bm3d(case.counts, case.trials),
            "pybernstop": bs.reconstruct(case.counts, case.trials).image,
            "a longer exposure": reference,
        }
        for ax, (title, image) in zip(row, panels.items(), strict=True):
            ax.imshow(image[crop], "magma", vmin=0, vmax=np.quantile(reference[crop], 0.997))
            label = "" if image is reference else f"MSE {case.error(image):.3g}"
            ax.set(xticks=[], yticks=[], xlabel=label)
            ax.set_title(title if case.trials else "", fontsize=11)
        row[0].set_ylabel(name)
    figure.savefig(OUT / "comparison.png", dpi=90)


if __name__ == "__main__":
    run(__doc__, denoising, error_bars, weights, flux, dispersion, picture)
