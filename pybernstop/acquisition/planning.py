"""Forecasting, from one ordinary scan, what each way of spending trials would give."""

from __future__ import annotations

import bisect
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, Integers, Seed, as_counts_and_trials, as_number, as_whole
from pybernstop._json import plain
from pybernstop._progress import progress_bar
from pybernstop._threads import count_workers, thread_map, with_one_blas_thread
from pybernstop.acquisition.accuracy import estimate_error
from pybernstop.acquisition.allocation import is_flat
from pybernstop.acquisition.sampling import simulate
from pybernstop.acquisition.scan import Scan, UnspentBudgetWarning, as_block, as_target
from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import Binomial
from pybernstop.reconstruction import reconstruct
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.designing import design
from pybernstop.stopping.estimation import fit_prior
from pybernstop.stopping.posterior import detection_chance
from pybernstop.stopping.rule import Rule

Scene: TypeAlias = "np.ma.MaskedArray[Any, Any]"  # masked where the pilot had no trials

_STRATEGIES = {
    "fixed": "fixed dwell",
    "until_detections": "stopping at a number of detections",
    "optimal": "the optimal per-pixel rule",
    "scan": "a multi-pass Scan",
}
_WORTHWHILE = 0.5  # dB; less is within the error of the forecast
_FEWEST_COUNTS = 100  # in a pilot; fewer say too little about the sample
_MOST_PIXELS = 160_000  # of a simulated scan, and of all the repeats of a small one
_TILE_PIXELS = 10_000  # in each of the tiles that represent a large pilot
_MOST_REPEATS = 32
_LONGEST_DWELL = 30  # times the mean dwell, unless max_trials is given
_USUAL_SLOPE = 0.8  # of the simulated squared error against the budget, on logarithmic axes
_REAL_SLOPE = 0.75  # times the simulated slope, since more trials resolve more detail (empirical)


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """What `plan` expects of "fixed", "until_detections", "optimal" and "scan" on a sample.

    Attributes
    ----------
    budget, budgets
        The cost a pixel at which strategies are compared, and those of the curves.
    errors
        For each strategy, the mean squared error after `reconstruct` at each of the `budgets`; NaN
        where it cannot be run. They omit detail that the pilot did not resolve, so they are low.
    gains
        For each strategy, decibels over fixed dwell at `budget`.
    detections
        The number at which "until_detections" stops, at `budget`.
    margins
        For each strategy, two standard errors of its gain, from the scatter of the simulations.
    target, needed
        The relative error that was asked for, if any, and the budget with which each strategy
        should reach it. These budgets do allow for unresolved detail.
    """

    budget: float
    budgets: Floats
    errors: dict[str, Floats]
    gains: dict[str, float]
    detections: int
    margins: dict[str, float]
    target: float | None = None
    needed: dict[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"Predicted gain over fixed dwell, at a budget of {self.budget:.6g}:"]
        labels = _STRATEGIES | {"until_detections": f"stopping at detection {self.detections}"}
        for name, gain in list(self.gains.items())[1:]:
            worth = f"{gain:+6.2f} ± {self.margins[name]:.2f} dB"
            lines.append(f"  {labels[name]:<28}{'cannot be run' if math.isnan(gain) else worth}")
        if self.target:
            needs = (f"{b:,.0f} with {_STRATEGIES[n]}" for n, b in self.needed.items() if b > 0)
            lines.append(f"An error of {self.target:g} needs a budget of about {', '.join(needs)}.")
        return "\n".join([*lines, self.verdict])

    @property
    def verdict(self) -> str:
        """Which strategy to use, in a sentence."""
        sure = {name: gain for name, gain in self.gains.items() if gain >= self.margins[name]}
        best = max(sure, key=sure.__getitem__)
        if (gain := sure[best]) < _WORTHWHILE:
            return (
                f"Adaptation is not worth it on this sample: nothing is sure to gain "
                f"{_WORTHWHILE} dB, so keep fixed dwell."
            )
        return (
            f"Use {_STRATEGIES[best]}: it should gain {gain:.1f} dB, leaving "
            f"{10 ** (-gain / 10):.0%} of the squared error of fixed dwell."
        )

    def summary(self) -> dict[str, Any]:
        """All the attributes and the verdict, for `json.dumps`.

        Returns
        -------
        dict
            It holds only JSON's types, so NaN becomes None.
        """
        return {"version": 2, **plain(self), "verdict": self.verdict}


@with_one_blas_thread
def plan(
    counts: ArrayLike,
    trials: ArrayLike,
    *,
    budget: float | None = None,
    target: float | None = None,
    detection_cost: float = 0.0,
    max_trials: int | None = None,
    block: int | Sequence[int] = 1,
    burst: int = 1,
    background: float = 0.0,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool = False,
) -> Forecast:
    """Forecast what adaptive acquisition would gain on the sample of a pilot scan.

    The pilot's reconstruction is taken for the sample. Each strategy is simulated on it at equal
    spent cost, and scored after the default `reconstruct`. A large pilot is represented by evenly
    spread tiles.

    Parameters
    ----------
    counts, trials
        The pilot: one line, image or volume.
    budget
        The mean of trials + `detection_cost` · counts at which to compare; by default the pilot's.
    target
        An RMS error over the image's RMS, as for `Scan`. The forecast then says what budget each
        strategy needs for it.
    detection_cost, background
        As for `design`.
    max_trials
        The most trials of a pixel; by default 30 times the mean.
    block, burst
        As for `Scan`. Blocks rule out both per-pixel rules, and bursts rule out stopping at a
        number of detections.
    rng, workers, progress
        As for `reconstruct`.

    Returns
    -------
    Forecast
        Each strategy's error and gain, and a verdict. Print it.

    Examples
    --------
    >>> pilot = np.random.default_rng(0).binomial(100, 0.05, (16, 16))
    >>> plan(pilot, 100).budgets.round()
    array([ 33., 100., 300.])
    """
    pilot: tuple[Integers, Integers] = as_counts_and_trials(counts, trials)
    if not 1 <= pilot[0].ndim <= 3:
        raise ValueError(f"a pilot is one line, image or volume, but counts is {pilot[0].shape}")
    if pilot[0].sum() < _FEWEST_COUNTS:
        raise ValueError(f"the pilot has under {_FEWEST_COUNTS} counts, too few to forecast from")
    sides = as_block(block, pilot[0].shape)
    cost = as_number("detection_cost", detection_cost)
    if budget is None:
        budget = float(np.sum(pilot[1] + cost * pilot[0]) / np.count_nonzero(pilot[1]))
    budget = as_number("budget", budget, positive=True)
    most = None if max_trials is None else as_whole("max_trials", max_trials, least=1)
    burst = as_whole("burst", burst, least=1)
    stray = as_number("background", background, below=1)
    target = as_target(target)
    threads = count_workers(workers)
    generator = np.random.default_rng(rng)

    counts, trials = (_select_tiles(values, sides) for values in pilot)
    data = Binomial(1.0 * counts, 1.0 * trials, stray)
    image = posterior(data, threads)
    scene = np.ma.MaskedArray(_restore_contrast(data, image.mean, generator, threads), trials == 0)
    prior = fit_prior(counts, trials, background=stray)
    budgets = budget * np.array([1 / 3, 1, 3])
    price = 1 + cost * float(detection_chance(scene.mean(), stray))  # of a trial at fixed dwell
    limits = [(most or math.ceil(_LONGEST_DWELL * b / price)) // burst * burst for b in budgets]
    if not burst <= budget / price <= limits[1]:
        raise ValueError(f"budget {budget:g} buys under one burst a pixel, or over max_trials")

    per_pixel = max(sides) == 1
    possible = {
        "fixed": True,
        "until_detections": per_pixel and burst == 1,
        "optimal": per_pixel,
        "scan": True,
    }
    flat = is_flat(data, image.mean)
    seeds = generator.integers(2**63, size=3)
    repeats = 1, min(max(_MOST_PIXELS // scene.size, 2), _MOST_REPEATS), 1  # for each budget
    common: dict[str, Any] = {"background": stray, "detection_cost": cost}
    options = [
        common | {"budget": b, "max_trials": n}
        for b, n in zip(budgets.tolist(), limits, strict=True)
    ]
    with progress_bar(progress, len(_STRATEGIES), "strategy") as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnspentBudgetWarning)

        def simulate_strategy(name: str) -> list[Floats]:
            # Where all pixels share one probability, only the total of the trials matters.
            found = [
                _simulate_errors(
                    "fixed" if flat else name, scene, prior, sides, burst, each, runs, seed
                )
                if possible[name] and burst <= each["budget"] / price <= each["max_trials"]
                else np.full(runs, np.nan)
                for each, runs, seed in zip(options, repeats, seeds, strict=True)
            ]
            bar.finish()
            return found

        results = thread_map(simulate_strategy, list(_STRATEGIES), threads)
    table = dict(zip(_STRATEGIES, results, strict=True))
    errors = {name: np.array([each.mean() for each in found]) for name, found in table.items()}
    gains, margins = _compare_with_fixed({name: found[1] for name, found in table.items()})
    detections = _choose_detections(scene, **options[1])[0]
    needed = {}
    if target:
        excess = (estimate_error(data, image, generator, threads) / target) ** 2
        spent = price * np.mean(trials, where=trials > 0)
        needed = _extrapolate_budgets(spent, excess, errors["fixed"], gains)
    return Forecast(budget, budgets, errors, gains, detections, margins, target, needed)


def _compare_with_fixed(runs: dict[str, Floats]) -> tuple[dict[str, float], dict[str, float]]:
    """Each strategy's gain and two standard errors of it, in dB, from its runs' squared errors."""
    fixed = runs["fixed"].mean()
    gains = {name: float(10 * np.log10(fixed / errors.mean())) for name, errors in runs.items()}
    variances = {name: np.var(x / x.mean(), ddof=1) / x.size for name, x in runs.items()}
    margins = {
        name: 20 / math.log(10) * math.sqrt(variance + variances["fixed"])
        for name, variance in variances.items()
    }
    return gains, margins | {"fixed": 0.0}


def _extrapolate_budgets(
    spent: float, excess: float, fixed_errors: Floats, gains: dict[str, float]
) -> dict[str, float]:
    """The budget with which each strategy divides the pilot's squared error by `excess`.

    The pilot cost `spent` a pixel. The squared error is taken to fall as a power of the budget,
    which is found from the `fixed_errors` at a third of the budget, the budget and three times it.
    """
    slope = np.nan_to_num(np.log(fixed_errors[0] / fixed_errors[2]) / np.log(9), nan=_USUAL_SLOPE)
    power = 1 / np.clip(_REAL_SLOPE * slope, 0.4, 1)
    return {
        name: float(spent * (excess * 10 ** (-gain / 10)) ** power) for name, gain in gains.items()
    }


def _restore_contrast(
    pilot: Binomial, image: Floats, rng: np.random.Generator, workers: int
) -> Floats:
    """A scene that could have given the `pilot`, whose reconstruction is `image`.

    A reconstruction has less contrast than its scene. Simulated scans of it show how much is lost,
    and that is added back. This also raises the noise, which further denoising then removes.
    """

    def denoise(counts: Floats | Integers, trials: Floats) -> Floats:
        return posterior(Binomial(1.0 * counts, trials, pilot.background), workers).mean

    trials = pilot.exposure
    chances = detection_chance(image, pilot.background)
    scans = rng.binomial(trials.astype(np.int64), chances, (3, *image.shape))
    scene = np.clip(2 * image - np.mean([denoise(k, trials) for k in scans], axis=0), image / 2, 1)
    for _ in range(3):  # lightly, as if there were ten times the trials
        scene = denoise(10 * trials * detection_chance(scene, pilot.background), 10 * trials)
    return np.asarray(scene)


def _select_tiles(values: Integers, block: tuple[int, ...]) -> Integers:
    """`values` or, if they are many, evenly spread slabs of whole blocks along each axis."""
    for done, axis in enumerate(np.argsort(values.shape, kind="stable").tolist()):
        length, step = values.shape[axis], block[axis]
        side = step * math.ceil(_TILE_PIXELS ** (1 / values.ndim) / step)
        share = (_MOST_PIXELS / values.size) ** (1 / (values.ndim - done))
        if (slabs := max(round(share * length / side), 1)) * side < 0.75 * length:
            starts = ((np.arange(slabs) + 0.5) * length / slabs - side / 2).astype(int)
            values = values.take(np.add.outer(starts // step * step, np.arange(side)).ravel(), axis)
    return values


def _choose_detections(
    scene: Scene, budget: float, max_trials: int, background: float, detection_cost: float
) -> tuple[int, int]:
    """The fewest detections to stop at that can spend the budget, and the cap at which they do."""
    from scipy.special import betainc

    signal = np.quantile(scene.compressed(), (np.arange(500) + 0.5) / 500)
    chances = detection_chance(signal, background) + 1e-300
    prices = 1 + detection_cost * chances

    def spends_budget(count: int, limit: int) -> bool:
        """Whether stopping at `count` detections or `limit` trials costs the budget or more."""
        if count >= limit:
            return bool(limit * prices.mean() >= budget)
        reached = betainc(count + 1, limit - count + 1, chances)
        short = 1 - betainc(count, limit - count + 1, chances)
        return bool(np.mean((count * reached / chances + limit * short) * prices) >= budget)

    choices = range(1, max_trials + 1)
    count = 1 + bisect.bisect_left(choices, True, key=lambda n: spends_budget(n, max_trials))
    return count, 1 + bisect.bisect_left(choices, True, key=lambda n: spends_budget(count, n))


def _simulate_errors(
    strategy: str,
    scene: Scene,
    prior: Beta,
    block: tuple[int, ...],
    burst: int,
    options: dict[str, Any],
    runs: int,
    seed: int,
) -> Floats:
    """The mean squared error of each of so many `runs`. The `options` are those of `design`."""
    rng = np.random.default_rng(seed)
    common = {"background": options["background"], "workers": 1}
    chances = np.ma.asarray(detection_chance(scene, options["background"]))

    def acquire(rule: Rule | None) -> tuple[Integers, Integers]:
        if rule is not None:
            return simulate(rule, scene, rng=rng, **common)
        scan = Scan(
            scene.shape,
            block=block,
            burst=burst,
            mask=scene.mask,
            follow=False,
            workers=1,
            **options,
        )
        while (extra := scan.ask()) is not None:
            scan.tell(rng.binomial(extra, chances.filled(0)), extra)
        return scan.counts, scan.trials

    rule = None
    try:
        if strategy == "fixed":
            rule = Rule.fixed(options["budget"] / (1 + options["detection_cost"] * chances.mean()))
        elif strategy == "until_detections":
            detections, limit = _choose_detections(scene, **options)
            rule = Rule.until_detections(detections, max_trials=limit)
        elif strategy == "optimal":
            rule = design(prior, scene=scene, check_every=burst, **options)
    except ValueError:  # the rule's table would be too large
        return np.full(runs, np.nan)
    images = (
        reconstruct(*acquire(rule), axes=range(scene.ndim), **common).image for _ in range(runs)
    )
    return np.array([np.mean((image - scene) ** 2) + 1e-300 for image in images])
