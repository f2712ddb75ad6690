"""Every figure and table of the two papers, beside their published numbers."""

import math

import numpy as np
import stopping_paper
from matplotlib.figure import Figure
from report import OUT, best_weight, decibels, in_parallel, run, target
from scenes import error_against, experiment, percent_error, scene

import pybernstop as bs
from pybernstop.plots import plot_image

PRIOR = bs.Beta(2, 152)
TABLE_1 = {58: (9.14e-5, 3.43e-5), 196: (3.37e-5, 1.26e-5)}
# The model's r, the published RMSE of Poisson and of NB, and the target for NB.
EXPERIMENTS = {
    ("I", "l1"): (1, 47.0, 27.2, 28),
    ("II", "tv"): (1000, 24.6, 22.9, 14),
    ("II", "wavelet"): (1000, 24.7, 24.6, 24.6),
    ("III", "tv"): (9, 34.8, 32.7, 30),
    ("III", "wavelet"): (9, 37.7, 34.9, 34.9),
}


def rules():
    """Medin, Murray-Bruce and Goyal: Figures 2 and 3, and exact risks."""
    stopping_paper.main(OUT)


def figure_4():
    """Figure 4: pixel-by-pixel error (published: at least 2 dB in the first panel)."""
    truth = 0.001 + 0.2 * bs.shepp_logan(100)

    def errors(prior, budget):
        both = bs.Rule.fixed(budget), bs.design(prior, budget, method="threshold", scene=truth)
        return [rule.mse(truth, prior=prior).mean() for rule in both]

    budgets, betas = np.arange(20, 201, 20), np.geomspace(2, 200, 9)
    panels = {
        "budget, under Beta(2, 50)": (budgets, [errors(bs.Beta(2, 50), n) for n in budgets]),
        "β, for a budget of 83": (betas, [errors(bs.Beta(2, beta), 83) for beta in betas]),
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for ax, (label, (x, curves)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        print(f"  gain in dB against {label}: {decibels(*np.transpose(curves)).round(2)}")
        ax.loglog(x, curves, "o-", label=["fixed dwell", "threshold rule"])
        ax.set(xlabel=label, ylabel="mean squared error")
        ax.legend()
    figure.savefig(OUT / "stopping_figure_4.png", dpi=120)


def _tv_images(rule, seeds, weight):
    scans = (bs.simulate(rule, scene("phantom"), rng=seed) for seed in seeds)
    return [bs.reconstruct(*scan, method="tv", weight=weight, workers=1).image for scan in scans]


def _tv_error(budget, adaptive):
    """The best weight on 10 runs, and its mean error on 100 others."""
    truth = scene("phantom")
    rule = bs.Rule.fixed(budget)
    if adaptive:
        rule = bs.design(PRIOR, budget, method="threshold", scene=truth)

    def error(weight, seeds=range(100, 110)):
        return error_against(truth)(np.array(_tv_images(rule, seeds, weight)))

    weight, _ = best_weight(error, 40)
    return weight, error(weight, range(100)), _tv_images(rule, [0], weight)[0]


def table_1():
    """Table 1 and Figure 5: TV after fixed and adaptive dwell, 100 runs at equal spent pulses."""
    for budget, published in TABLE_1.items():
        weights, errors, _ = zip(*in_parallel(_tv_error, [(budget, 0), (budget, 1)]), strict=True)
        print(
            f"  n = {budget}: weights {np.round(weights)}; fixed {errors[0]:.3g} ({published[0]})"
        )
        target(f"adaptive MSE at {budget}", errors[1], at_most=published[1])
        target(f"gain at {budget}, dB", decibels(*errors), at_least=4.26)
    figure, error = Figure(figsize=(10, 4), layout="constrained"), error_against(scene("phantom"))
    images = [image for *_, image in in_parallel(_tv_error, [(200, 0), (200, 1)])]
    for ax, name, image in zip(figure.subplots(1, 2), ("fixed", "adaptive"), images, strict=True):
        plot_image(image, ax=ax, title=f"{name}: MSE {error(image):.3g}")
    figure.savefig(OUT / "stopping_figure_5.png", dpi=120)
    print(f"  Figure 5, one run at 200: {decibels(*map(error, images)):.2f} dB (published 4.61)")


def _errors(number, method, seed, wavelet="db4"):
    """RMSE of Poisson and NB at their best weights, NB's non-zeros, and RMSE with nothing given."""
    truth, counts, model = experiment(number, seed)
    images = {}

    def error(**options):
        result = bs.reconstruct(
            counts, method=method, wavelet=wavelet, workers=1, **model, **options
        )
        images[result.weight] = result.image
        return percent_error(result.image, truth)

    automatic, (near,) = error(), images
    r = EXPERIMENTS[number, method][0]
    _, poisson = best_weight(lambda w: error(weight=w, dispersion=math.inf, tol=1e-4), 4 * near, 5)
    weight, best = best_weight(lambda w: error(weight=w, dispersion=r, tol=1e-4), near)
    return poisson, best, np.count_nonzero(images[weight]), automatic


def experiments():
    """Lu and Marcia: RMSE in percent, as means over 5 draws."""
    for (number, method), (_, *published, goal) in EXPERIMENTS.items():
        draws = in_parallel(_errors, [(number, method, seed) for seed in range(5)])
        poisson, best, nonzeros, automatic = np.mean(draws, axis=0)
        print(f"  {number}, {method}: Poisson {poisson:.1f}; published Poisson and NB {published}")
        target("NB at its best weight", best, at_most=goal)
        target("automatic weight and dispersion", automatic, at_most=1.1 * goal)
        if method == "wavelet":
            draws = in_parallel(_errors, [(number, method, seed, "haar") for seed in range(5)])
            print("    with Haar: Poisson {:.1f}, NB {:.1f}".format(*np.mean(draws, axis=0)))
        if number == "I":
            target("non-zeros", nonzeros, at_least=1450)
            target("non-zeros", nonzeros, at_most=1600)


if __name__ == "__main__":
    run(__doc__, rules, figure_4, table_1, experiments)
