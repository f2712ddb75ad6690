"""Figures 2 and 3 of Medin, Murray-Bruce and Goyal, and a table of Bayes risks.

Run it alone with ``python bench/stopping_paper.py``. Each function prints our numbers beside the
published or reference ones, and saves a picture in the folder that it is given.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import pybernstop as bs

UNIFORM = bs.Beta(1, 1)

# The paper has no such table: these risks of fixed dwell, the threshold rule and the optimum were
# computed independently of the library, for each (alpha, beta, budget).
REFERENCE_RISKS = {
    (1, 1, 123): (1.33333333e-3, 1.24649359e-3, 1.24641111e-3),
    (2, 152, 58): (6.00738276e-5, 5.85919017e-5, 5.85851551e-5),
    (2, 152, 200): (3.59764165e-5, 3.40310530e-5, 3.40257870e-5),
    (0.5, 0.5, 20): (5.95238095e-3, 5.29134918e-3, 5.28627768e-3),
    (0.01, 1, 1): (2.45067946e-3, 2.00297689e-3, 2.00201501e-3),
    (0.01, 1, 10): (4.47399248e-4, 1.53019521e-4, 1.51080258e-4),
}


def figure_2(out: Path) -> None:
    """The fall in risk from one more trial at each node, and the rule that a threshold gives."""
    threshold = 0.005
    rule = bs.Rule.from_threshold(UNIFORM, threshold)
    print(f"Figure 2: {UNIFORM}, threshold {threshold}")
    print(f"  {'':14}{'ours':>14}{'reference':>14}")
    print(f"  {'mean trials':14}{rule.expected_trials():14.9g}{3.7:14}")
    print(f"  {'Bayes risk':14}{rule.mse():14.9g}{0.0289795918:14}")
    print(f"  {'longest path':14}{rule.dwell_quantile(1):14}{5:14}")

    k, m = np.triu_indices(rule.max_trials + 1)
    posteriors = [bs.Beta(1 + hits, 1 + misses) for hits, misses in zip(k, m - k, strict=True)]
    gain = np.array([node.variance - bs.Rule.fixed(1).mse(node) for node in posteriors])
    q = rule.continue_probability(k, m)
    panels = {
        "(a) Fall in Bayes risk from one more trial": [f"{value:.4f}" for value in gain],
        f"(b) Probability of going on, threshold {threshold}": [f"{value:g}" for value in q],
    }
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    across = k - m / 2
    for axes, (title, labels) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for x, y, label, going in zip(across, m, labels, q, strict=True):
            if y < m.max():
                axes.plot([x - 0.5, x, x + 0.5], [y + 1, y, y + 1], color="0.7", linewidth=1)
            box = {"boxstyle": "round,pad=0.4", "facecolor": "lightblue" if going else "white"}
            axes.text(x, y, label, ha="center", va="center", bbox=box)
        axes.set(title=title, xticks=[], xlim=(-3, 3), ylim=(m.max() + 0.5, -0.5))
        axes.set(xlabel="← miss        detection →", ylabel="trials m")
    figure.savefig(out / "stopping_figure_2.png", dpi=120)


def figure_3(out: Path) -> None:
    """The error of k/m against the true p, exactly and by the paper's 100,000 experiments."""
    budget, experiments = 123, 100_000
    p = np.linspace(0, 1, 101)
    rules = {
        "fixed dwell": (bs.Rule.fixed(budget), 0.00134),
        "threshold rule": (bs.design(UNIFORM, budget, method="threshold"), 0.00129),
    }
    print(f"Figure 3: MSE of k/m averaged over p, {UNIFORM}, budget {budget}")
    print(f"  {'':14}{'exact':>14}{'simulated':>14}{'paper':>14}")
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    rng = np.random.default_rng(0)
    for name, (rule, published) in rules.items():
        exact, simulated = rule.mse(p, estimator="ml"), np.empty_like(p)
        for i, truth in enumerate(p):
            counts, trials = bs.simulate(rule, np.full(experiments, truth), rng=rng)
            simulated[i] = np.mean((counts / trials - truth) ** 2)
        print(f"  {name:14}{exact.mean():14.6f}{simulated.mean():14.6f}{published:14}")
        (line,) = axes.plot(p, np.sqrt(exact), label=f"{name}, exact")
        axes.plot(p, np.sqrt(simulated), ".", ms=4, c=line.get_color(), label=f"{name}, simulated")
    axes.set(title=f"Uniform prior, budget {budget}", xlabel="true p", ylabel="RMSE of k/m")
    axes.legend()
    figure.savefig(out / "stopping_figure_3.png", dpi=120)


def risk_table(out: Path) -> None:
    """The Bayes risk of the posterior mean under fixed dwell, the paper's rule and the optimum."""
    names = ("fixed dwell", "threshold", "optimal")
    print("Bayes risk of the posterior mean")
    print(f"  {'prior, budget':22}{'rule':13}{'ours':>16}{'reference':>16}{'difference':>12}")
    risks = {}
    for (alpha, beta, budget), references in REFERENCE_RISKS.items():
        prior = bs.Beta(alpha, beta)
        rules = [bs.Rule.fixed(budget), *(bs.design(prior, budget, method=m) for m in names[1:])]
        case = f"{prior}, {budget}"
        risks[case] = [rule.mse(prior) for rule in rules]
        for name, ours, reference in zip(names, risks[case], references, strict=True):
            print(f"  {case:22}{name:13}{ours:16.8e}{reference:16.8e}{ours / reference - 1:12.0e}")

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    fixed, *adaptive = np.transpose(list(risks.values()))
    rows = np.arange(len(risks))
    for name, risk, shift in zip(names[1:], adaptive, (-0.2, 0.2), strict=True):
        bars = axes.barh(rows + shift, 10 * np.log10(fixed / risk), 0.4, label=name)
        axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.set(yticks=rows, yticklabels=list(risks), xlabel="gain over fixed dwell, dB")
    axes.set(title="Bayes risk, by prior and budget", xmargin=0.12)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(out / "stopping_risks.png", dpi=120)


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for experiment in (figure_2, figure_3, risk_table):
        experiment(out)
        print()


if __name__ == "__main__":
    main(Path(__file__).with_name("out"))
