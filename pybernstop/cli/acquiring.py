"""The commands that make counts, from a scene or from recorded pulses."""

from __future__ import annotations

from typing import Any

import click

import pybernstop as bs
from pybernstop import plots
from pybernstop._checks import Integers
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.forward_model import optics_options, take_psf
from pybernstop.cli.loading import Source, choose_axes, load_arrays
from pybernstop.cli.parameters import number_or_source, options_of, source
from pybernstop.files.writing import SUFFIXES
from pybernstop.inputs.axes import wants_volume


@click.command(cls=Command, writes=[".npz"])
@click.argument("rule", type=source)
@click.argument("scene", type=source)
@options_of(
    bs.simulate,
    background=(number_or_source, "The probability of a stray detection. By default, the rule's."),
    rng=(),
    workers=(),
)
def simulate(rule: Source, scene: Source, **options: Any) -> Outcome:
    """Acquire a SCENE of probabilities per pulse under a RULE.

    The output holds counts, trials and the background, which other commands read together.

    \b
    Example:
      pybernstop simulate rule.json scene.tif --rng 0 -o run.npz --plot run.png
    """
    saved, truth = bs.Rule.load(rule.path), scene.read()
    options = load_arrays(options)
    background = saved.background if options["background"] is None else options["background"]
    return _describe_counts(
        truth.calibration, *bs.simulate(saved, truth.values, **options), background
    )


@click.command("simulate-counts", cls=Command, writes=SUFFIXES)
@click.argument("scene", type=source)
@options_of(
    bs.simulate_counts,
    dispersion=(float, "r, in variance = mean + mean^2 / r; inf is Poisson."),
    exposure=(),
    background=(number_or_source, "The mean count without any signal."),
    psf=(),
    boundary=(),
    axes=(),
    rng=(),
)
@optics_options
def simulate_counts(scene: Source, **options: Any) -> Outcome:
    """Draw Poisson or negative-binomial counts from a SCENE.

    \b
    Example:
      pybernstop simulate-counts scene.tif --psf psf.tif --dispersion 9 -o counts.tif
    """
    truth = scene.read()
    psf, _ = take_psf(options, truth)
    options["axes"] = choose_axes(truth, options["axes"], volume=wants_volume(psf))
    return _describe_counts(
        truth.calibration, bs.simulate_counts(truth.values, psf=psf, **load_arrays(options))
    )


@click.command(cls=Command, writes=[".npz"])
@click.argument("rule", type=source)
@click.argument("frames", type=source)
@options_of(bs.replay, rng=(), workers=())
def replay(rule: Source, frames: Source, **options: Any) -> Outcome:
    """Apply a RULE to recorded pulses.

    FRAMES is a PTU image, or an array of 0 and 1 with shape (pulses, ...). The output holds counts,
    trials and the rule's background, which other commands read together.

    \b
    Example:
      pybernstop replay rule.json scan.ptu -o run.npz --plot run.png
    """
    saved = bs.Rule.load(rule.path)
    recorded = frames.read(bs.read_pulses, max_pulses=max(saved.max_trials, 1))
    axes, steps = recorded.calibration.axes, recorded.calibration.steps
    within = {axis: step for axis, step in steps.items() if axis != axes[:1]}
    calibration = bs.Calibration(axes[1:], within)
    return _describe_counts(
        calibration, *bs.replay(saved, recorded.values, **options), saved.background
    )


def _describe_counts(
    like: bs.Calibration, counts: Integers, trials: Integers | None = None, background: Any = None
) -> Outcome:
    summary = {"shape": counts.shape, "mean_counts": float(counts.mean())}
    text = f"Shape {counts.shape}: {counts.mean():.6g} counts a pixel"
    if trials is not None:
        summary |= {"mean_trials": float(trials.mean()), "max_trials": int(trials.max())}
        text += f", in {trials.mean():.6g} trials (from {trials.min()} to {trials.max()})"
    return Outcome(
        summary,
        text,
        lambda path: bs.write(path, counts, trials, background=background, like=like),
        lambda axs: plots.plot_counts(counts, trials, axs=axs),
        (1, 1 if trials is None else 2),
    )
