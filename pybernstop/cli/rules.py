"""The commands that make and export stopping rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import pybernstop as bs
from pybernstop import plots
from pybernstop.cli.command import Command, Outcome
from pybernstop.cli.loading import Source, load_arrays, read_pilot
from pybernstop.cli.parameters import option, options_of, source

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@click.command(cls=Command, writes=[".json"])
@click.option("--prior", type=float, nargs=2, metavar="ALPHA BETA", help="The Beta prior.")
@option("pilot", source, "Instead of --prior: counts from a pilot scan, to fit it to.")
@option("trials")
@click.option("--budget", type=float, metavar="X", required=True, help="Mean trials a pixel.")
@options_of(
    bs.design,
    method=(str, "optimal, or threshold, which looks only one decision ahead."),
    scene=(source, "True probabilities on which to meet the budget, instead of under the prior."),
    loss=(str, "squared, which favours bright pixels, or log, which favours dark ones."),
    background=(float, "The probability of a detection without any signal."),
    detection_cost=(),
    min_trials=(int, "Every pixel takes at least this many trials."),
    max_trials=(),
    check_every=(int, "Decisions fall on multiples of this many trials."),
    latency=(int, "Trials that still happen after a decision to stop."),
    randomize=(bool, "Spend the budget exactly, or be deterministic and stay within it."),
)
def design(
    prior: tuple[float, float] | None,
    pilot: Source | None,
    trials: float | Source | None,
    **options: Any,
) -> Outcome:
    """Design the stopping rule of least error for a budget.

    \b
    Examples:
      pybernstop design --prior 2 152 --budget 200 -o rule.json --plot rule.png
      pybernstop design --pilot pilot.ptu --budget 24 --max-trials 200 -o rule.json
      pybernstop design --prior 2 152 --budget 200 --max-trials 1023 \\
          --check-every 4 --latency 3 --no-randomize -o rule.json
    """
    if prior and not pilot and trials is None:
        assumed = bs.Beta(*prior)
    elif pilot and not prior:
        data = read_pilot(pilot, trials, options["background"])
        assumed, options["background"] = bs.fit_prior(**data), data["background"]
    else:
        raise click.UsageError("give either --prior, or --pilot with any --trials")
    rule = bs.design(assumed, **load_arrays(options))
    return _describe_rule(rule, rule.save)


@click.command(cls=Command, writes=[".h", ".csv"])
@click.argument("rule", type=source)
def export(rule: Source) -> Outcome:
    """Write a RULE as a C header or an integer table.

    \b
    Examples:
      pybernstop export rule.json -o rule.h
      pybernstop export rule.json -o rule.csv
    """
    saved = bs.Rule.load(rule.path)
    return _describe_rule(saved, saved.export)


def _describe_rule(rule: bs.Rule, save: Callable[[Path], None]) -> Outcome:
    summary: dict[str, Any] = {"method": rule.method, "max_trials": rule.max_trials}
    text = repr(rule)
    if rule.prior is not None:
        trials, error = rule.expected_trials(), rule.mse()
        prior = [rule.prior.alpha, rule.prior.beta]
        summary |= {"prior": prior, "expected_trials": trials, "mse": error}
        text += f"\nUnder the prior: {trials:.6g} trials a pixel, mean squared error {error:.4g}"

    def draw(axs: list[Axes]) -> None:
        plots.plot_rule(rule, ax=axs[0])
        for shown in (rule, *_match_fixed_dwell(rule)):
            plots.plot_dwell(shown, ax=axs[1])
            plots.plot_error(shown, ax=axs[2])

    return Outcome(summary, text, save, draw, (1, 3))


def _match_fixed_dwell(rule: bs.Rule) -> list[bs.Rule]:
    """The fixed dwell to compare with: as many trials, and the same estimator."""
    if rule.prior is None or not (trials := float(rule.expected_trials())):
        return []
    return [replace(bs.Rule.fixed(trials), prior=rule.prior, background=rule.background)]
