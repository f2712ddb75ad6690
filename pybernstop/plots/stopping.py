"""Stopping rules, and the forecast that compares them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, as_probabilities
from pybernstop.plots.axes import ensure_axes
from pybernstop.stopping.rule import Rule

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pybernstop import Forecast

STRATEGIES = {
    "fixed": "fixed dwell",
    "until_detections": "until detections",
    "threshold": "threshold rule",
    "optimal": "optimal rule",
    "custom": "custom rule",
    "scan": "Scan",
}
_MOST_NODES = 600  # along each axis of a trellis: about one for each dot on the screen
_SHOWN = 0.999  # a plot's range covers this fraction of the pixels


def plot_rule(rule: Rule, *, ax: Axes | None = None) -> Axes:
    """The rule on its trellis: where it goes on and where it stops.

    A rule with a prior is shown as far as 99.9% of its pixels go; any other is shown whole.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = plot_rule(Rule.until_detections(3, max_trials=20), ax=Figure().subplots())
    >>> ax.get_xlim()[1] > 20
    np.True_
    """
    from matplotlib.colors import BoundaryNorm, ListedColormap
    from matplotlib.patches import Patch

    ax = ensure_axes(ax)
    last_trial, last_row = rule.max_trials, rule.table.last_row or rule.max_trials
    if rule.prior is not None:
        last_trial = int(rule.dwell_quantile(_SHOWN))
        reached = np.bincount(rule.stopping_nodes().counts, rule.stopping_probabilities())
        last_row = int(np.searchsorted(reached.cumsum(), _SHOWN))
    trials, counts = _space_nodes(last_trial, rule.check_every), _space_nodes(last_row, 1)
    q = np.ma.masked_where(
        counts[:, None] > trials, rule.continue_probability(counts[:, None], trials)
    )
    kinds = {"stop": "#e4e4e4", "randomised": "tab:orange", "go on": "tab:blue"}
    colours, limits = ListedColormap(list(kinds.values())), BoundaryNorm([-1, 1e-300, 1, 2], 3)
    ax.pcolormesh(trials, counts, q, cmap=colours, norm=limits, rasterized=True)
    if not ((q > 0) & (q < 1)).any():
        del kinds["randomised"]
    ax.legend(handles=[Patch(color=c, label=kind) for kind, c in kinds.items()], loc="upper left")
    ax.locator_params(integer=True)
    ax.set(xlabel="trials m", ylabel="counts k", title=STRATEGIES[rule.method])
    return ax


def plot_error(rule: Rule, p: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """The exact mean squared error against the signal probability.

    It is that of the posterior mean or, for a rule without a prior, of k/m. By default `p` covers
    the prior. To compare rules, draw them on the same axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = plot_error(Rule.fixed(10), [0.1, 0.5], ax=Figure().subplots())
    >>> ax.lines[0].get_ydata()
    array([0.009, 0.025])
    """
    p = _choose_probabilities(rule, p)
    errors = rule.mse(p, estimator="ml" if rule.prior is None else "posterior")
    return _draw_curve(ax, rule, p, errors, "mean squared error")


def plot_dwell(rule: Rule, p: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """The exact mean number of trials against the signal probability, as in `plot_error`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> rule = Rule.until_detections(1, max_trials=50)
    >>> plot_dwell(rule, [0, 1], ax=Figure().subplots()).lines[0].get_ydata()
    array([50.,  1.])
    """
    p = _choose_probabilities(rule, p)
    return _draw_curve(ax, rule, p, rule.expected_trials(p), "mean trials")


def plot_forecast(forecast: Forecast, *, ax: Axes | None = None) -> Axes:
    """The error that `plan` predicts for each strategy, against the budget.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import plan
    >>> pilot = np.random.default_rng(0).binomial(100, 0.05, (16, 16))
    >>> plot_forecast(plan(pilot, 100), ax=Figure().subplots()).get_ylabel()
    'predicted mean squared error'
    """
    ax = ensure_axes(ax)
    for name, errors in forecast.errors.items():
        ax.loglog(forecast.budgets, errors, marker=".", label=STRATEGIES[name])
    ax.axvline(forecast.budget, color="grey", linestyle=":")
    ax.set_xticks(forecast.budgets, [f"{budget:.4g}" for budget in forecast.budgets])
    ax.set_xticks([], minor=True)
    ax.set(xlabel="budget (mean cost of a pixel)", ylabel="predicted mean squared error")
    ax.legend()
    return ax


def _space_nodes(last: int, step: int) -> NDArray[np.int64]:
    """Multiples of `step` to a little past `last`, thinned out where there are too many."""
    stride = step * (last // (step * _MOST_NODES) + 1)
    return np.arange(0, int(1.05 * last) + 2 * stride, stride, dtype=np.int64)


def _choose_probabilities(rule: Rule, p: ArrayLike | None) -> Floats:
    if p is not None:
        return as_probabilities("p", p).ravel()
    return np.linspace(0, 1 if rule.prior is None else rule.prior.ceiling(1 - _SHOWN), 101)


def _draw_curve(ax: Axes | None, rule: Rule, p: Floats, values: ArrayLike, label: str) -> Axes:
    ax = ensure_axes(ax)
    ax.plot(p, values, label=STRATEGIES[rule.method])
    ax.update_datalim([(p[0], 0)])
    ax.ticklabel_format(scilimits=(-2, 5))
    ax.set(xlabel="signal probability p", ylabel=label)
    ax.legend()
    return ax
