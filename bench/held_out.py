"""The headline figures, on photographs that played no part in training or in any tuning."""

import numpy as np
from deconvolution import SETTINGS, gain_over_richardson_lucy
from quality import LEVELS, compare_denoisers, score_error_bars
from report import decibels, in_parallel, run
from scanning import score_additions
from scenes import HELD_OUT, measured, scene, simulated


def _describe(values):
    return f"{np.mean(values):.2f} (least {np.min(values):.2f})"


def denoising():
    """The default's gain in dB over Anscombe + BM3D and over the best Gaussian blur."""
    for level in LEVELS:
        jobs = [(simulated, name, round(level / scene(name).mean())) for name in HELD_OUT]
        ours, *peers = np.array([row[2:] for row in in_parallel(compare_denoisers, jobs)]).T
        print(f"  {level} counts:", *(_describe(decibels(peer, ours)) for peer in peers))


def error_bars():
    """Mean error² over the squared error, and the coverage of all pixels and of the brightest."""
    for level in LEVELS:
        rows = np.array(in_parallel(score_error_bars, [(name, level) for name in HELD_OUT]))
        print(f"  {level} counts:", *map(_describe, rows.T))


def deconvolution():
    """The default's gain in dB over Richardson-Lucy at its best iteration."""
    for setting in SETTINGS:
        gains = in_parallel(gain_over_richardson_lucy, [(name, *setting) for name in HELD_OUT])
        print("  {} counts, σ = {}:".format(*setting), _describe(gains))


def scanning():
    """dB over fixed dwell with TV: a per-pixel rule, then the learned prior, then a Scan."""
    rows = np.array(in_parallel(score_additions, [(name, 58, 0) for name in HELD_OUT]))
    print(" ", *map(_describe, decibels(rows[:, :1], rows[:, 1:4]).T))


if __name__ == "__main__":
    if not measured("photographs"):
        raise SystemExit("the photographs are missing: docs/benchmarks.md says where they are from")
    run(__doc__, denoising, error_bars, deconvolution, scanning)
