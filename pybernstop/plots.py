"""Matplotlib plots. Each draws on the axes it is given, or on a new figure, and returns them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, as_probabilities, as_real, mask_of
from pybernstop.recovery.model.convolution import Convolution
from pybernstop.recovery.model.observation import as_pixels, as_psf
from pybernstop.recovery.stacks import Stack
from pybernstop.stopping.rule import Rule

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pybernstop import Forecast, Reconstruction

STRATEGIES = {
    "fixed": "fixed dwell",
    "until_detections": "until detections",
    "threshold": "threshold rule",
    "optimal": "optimal rule",
    "custom": "custom rule",
    "scan": "Scan",
}
_MOST_NODES = 600  # along each axis of a trellis: about one for each dot on the screen
_SHOWN = 0.999  # the share of pixels whose paths, or whose probabilities, a plot takes in
_SIGNAL = "signal probability p"


def plot_rule(rule: Rule, *, ax: Axes | None = None) -> Axes:
    """The rule on its trellis: where it goes on and where it stops.

    A rule with a prior is shown as far as 99.9% of its pixels go; any other is shown whole.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = plot_rule(Rule.until_detections(3, max_trials=20), ax=Figure().subplots())
    >>> ax.get_xlim()[1] > 20
    np.True_
    """
    from matplotlib.colors import BoundaryNorm, ListedColormap
    from matplotlib.patches import Patch

    ax = _or_new(ax)
    last_trial, last_row = rule.max_trials, rule.table.last_row or rule.max_trials
    if rule.prior is not None:
        last_trial = int(rule.dwell_quantile(_SHOWN))
        reached = np.bincount(rule.stopping_nodes().counts, rule.stopping_probabilities())
        last_row = int(np.searchsorted(reached.cumsum(), _SHOWN))
    trials, counts = _spread(last_trial, rule.check_every), _spread(last_row, 1)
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

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = plot_error(Rule.fixed(10), [0.1, 0.5], ax=Figure().subplots())
    >>> ax.lines[0].get_ydata()
    array([0.009, 0.025])
    """
    p = _probabilities(rule, p)
    errors = rule.mse(p, estimator="ml" if rule.prior is None else "posterior")
    return _curve(ax, rule, p, errors, "mean squared error")


def plot_dwell(rule: Rule, p: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """The exact mean number of trials against the signal probability, as in `plot_error`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> rule = Rule.until_detections(1, max_trials=50)
    >>> plot_dwell(rule, [0, 1], ax=Figure().subplots()).lines[0].get_ydata()
    array([50.,  1.])
    """
    p = _probabilities(rule, p)
    return _curve(ax, rule, p, rule.expected_trials(p), "mean trials")


def plot_forecast(forecast: Forecast, *, ax: Axes | None = None) -> Axes:
    """The error that `plan` predicts for each strategy, against the budget."""
    ax = _or_new(ax)
    for name, errors in forecast.errors.items():
        ax.loglog(forecast.budgets, errors, marker=".", label=STRATEGIES[name])
    ax.axvline(forecast.budget, color="grey", linestyle=":")
    ax.set_xticks(forecast.budgets, [f"{budget:.4g}" for budget in forecast.budgets])
    ax.set_xticks([], minor=True)
    ax.set(xlabel="budget (mean cost of a pixel)", ylabel="predicted mean squared error")
    ax.legend()
    return ax


def plot_image(
    values: ArrayLike, *, ax: Axes | None = None, title: str = "", label: str = "", **style: Any
) -> Axes:
    """An image with a colour bar called `label`, or a line for one dimension.

    Of a volume or a stack it shows the middle plane. `style` goes to ``imshow``.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = plot_image([[1, 2], [3, 4]], label="counts", ax=Figure().subplots())
    >>> ax.images[0].colorbar.ax.get_ylabel()
    'counts'
    """
    ax = _or_new(ax)
    shown = np.ma.masked_array(as_real("values", values), mask_of(values)).squeeze()
    if middle := tuple(length // 2 for length in shown.shape[:-2]):
        shown, title = shown[middle], f"{title} {list(middle)}"
    # Titles are often file names, in which a dollar sign does not begin a formula.
    ax.set_title(title, parse_math=False)
    if shown.ndim < 2:
        ax.plot(shown.ravel(), drawstyle="steps-mid", linewidth=0.8)
        ax.set_ylabel(label, parse_math=False)
        return ax
    picture = ax.imshow(shown, **{"cmap": "magma", **style})
    bar = ax.figure.colorbar(picture, cax=ax.inset_axes((1.03, 0, 0.05, 1)))
    bar.set_label(label, parse_math=False)
    return ax


def plot_counts(
    counts: ArrayLike, trials: ArrayLike | None = None, *, axs: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """The counts and, if there are `trials`, the dwell map, on one or two axes.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> axs = plot_counts([[0, 2], [1, 1]], [[9, 4], [5, 7]], axs=Figure().subplots(1, 2))
    >>> [ax.get_title() for ax in axs]
    ['counts', 'dwell']
    """
    axs = _or_row(axs, 1 if trials is None else 2)
    plot_image(counts, ax=axs[0], title="counts", label="detections")
    if trials is not None:
        dwell = np.broadcast_to(trials, np.shape(counts))
        plot_image(dwell, ax=axs[1], title="dwell", label="trials", cmap="viridis", vmin=0)
    return axs


def plot_reconstruction(
    result: Reconstruction,
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    mask: ArrayLike | None = None,
    axes: int | Sequence[int] | None = None,
    axs: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """The counts, the dwell map if there are trials, the result and the residuals.

    Give the arguments that `reconstruct` had, and three axes, or four with trials. The residuals
    are the counts less their fitted mean, in standard deviations: a good fit leaves only noise.
    Of a stack, the first signal is shown.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pybernstop import reconstruct
    >>> counts = np.random.default_rng(0).poisson(5, (20, 20))
    >>> result = reconstruct(counts, method="tv", weight=1)
    >>> axs = plot_reconstruction(result, counts, axs=Figure().subplots(1, 3))
    >>> axs[-1].get_title()
    'residuals'
    """
    axs = _or_row(axs, 3 if trials is None else 4)
    pixels = as_pixels(counts, trials, exposure, background, mask)
    stack = Stack(pixels.counts.shape, axes)
    first = (0,) * len(stack.outer)
    seen, gain, offset, image = (stack.split(whole)[first] for whole in (*pixels, result.image))
    signal = np.array(image, float, order="C")
    if psf is not None:
        signal = Convolution(as_psf(psf, signal.ndim), signal.shape, boundary).forward(signal)
    if trials is None:
        mean = gain * signal + offset
        variance = mean + mean**2 / float(np.ravel(result.dispersion)[0])
    else:
        miss = (1 - signal) * (1 - offset)
        mean, variance = gain * (1 - miss), gain * (1 - miss) * miss
    residuals = (seen - mean) / np.sqrt(np.maximum(variance, 1e-12))
    seen, residuals = (np.ma.masked_where(gain == 0, values) for values in (seen, residuals))
    plot_counts(seen, None if trials is None else gain, axs=axs[:-2])
    title = f"result ({np.ravel(result.method)[0]})" + (f" {list(first)}" if first else "")
    unit = "counts per unit exposure" if trials is None else "probability per pulse"
    plot_image(image, ax=axs[-2], title=title, label=unit)
    style: dict[str, Any] = {"cmap": "RdBu_r", "clim": (-4, 4), "interpolation": "nearest"}
    plot_image(residuals, ax=axs[-1], title="residuals", label="standard deviations", **style)
    return axs


def _or_new(ax: Axes | None) -> Axes:
    return _or_row(None, 1)[0] if ax is None else ax


def _or_row(axs: Sequence[Axes] | None, count: int) -> Sequence[Axes]:
    if axs is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(4.6 * count, 3.8), layout="constrained")
        return list(figure.subplots(1, count, squeeze=False)[0])
    if len(axs) != count:
        raise ValueError(f"axs must hold {count} axes, not {len(axs)}")
    return axs


def _spread(last: int, step: int) -> NDArray[np.int64]:
    """Multiples of `step` to a little past `last`, thinned out where there are too many."""
    stride = step * (last // (step * _MOST_NODES) + 1)
    return np.arange(0, int(1.05 * last) + 2 * stride, stride, dtype=np.int64)


def _probabilities(rule: Rule, p: ArrayLike | None) -> Floats:
    if p is not None:
        return as_probabilities("p", p).ravel()
    return np.linspace(0, 1 if rule.prior is None else rule.prior.ceiling(1 - _SHOWN), 101)


def _curve(ax: Axes | None, rule: Rule, p: Floats, values: ArrayLike, label: str) -> Axes:
    ax = _or_new(ax)
    ax.plot(p, values, label=STRATEGIES[rule.method])
    ax.update_datalim([(p[0], 0)])
    ax.ticklabel_format(scilimits=(-2, 5))
    ax.set(xlabel=_SIGNAL, ylabel=label)
    ax.legend()
    return ax
