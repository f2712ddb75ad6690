"""Forecasting, from one ordinary scan, what each way of spending trials would give."""

from __future__ import annotations

import bisect
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, Integers, Seed, as_counts_and_trials, as_number, as_whole
from pybernstop._json import plain
from pybernstop._progress import progress_bar
from pybernstop._threads import count_workers, thread_map
from pybernstop.acquisition.allocation import looks_flat
from pybernstop.acquisition.sampling import simulate
from pybernstop.acquisition.scan import Scan, UnspentBudgetWarning, as_block
from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import Binomial
from pybernstop.reconstruction import reconstruct
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.designing import design
from pybernstop.stopping.estimation import fit_prior
from pybernstop.stopping.posterior import detection_chance
from pybernstop.stopping.rule import Rule

STRATEGIES = {
    "fixed": "fixed dwell",
    "until_detections": "stopping at a number of detections",
    "optimal": "the optimal per-pixel rule",
    "scan": "a multi-pass Scan",
}
_WORTHWHILE = 0.5  # dB; less is within the error of the forecast
_FEWEST_COUNTS = 100
_MOST_PIXELS = 160_000  # of a simulated scan, and of all the repeats of a small one
_TILE_PIXELS = 10_000
_LONGEST_DWELL = 30  # budgets, where the user sets no limit


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """What `plan` expects of "fixed", "until_detections", "optimal" and "scan" on a sample.

    Attributes
    ----------
    budget, budgets
        The cost a pixel at which strategies are compared, and those of the curves.
    errors
        For each strategy, the mean squared error after `reconstruct` at each of the `budgets`; NaN
        where it cannot be run. Detail that the pilot hid is not counted, so they run low.
    gains
        For each strategy, decibels over fixed dwell at `budget`.
    detections
        The number at which "until_detections" stops, at `budget`.
    margins
        For each strategy, two standard errors of its gain, from the scatter of the simulations.
    """

    budget: float
    budgets: Floats
    errors: dict[str, Floats]
    gains: dict[str, float]
    detections: int
    margins: dict[str, float]

    def __repr__(self) -> str:
        lines = [f"Predicted gain over fixed dwell, at a budget of {self.budget:.6g}:"]
        labels = STRATEGIES | {"until_detections": f"stopping at detection {self.detections}"}
        for name, gain in list(self.gains.items())[1:]:
            worth = f"{gain:+6.2f} ± {self.margins[name]:.2f} dB"
            lines.append(f"  {labels[name]:<28}{'cannot be run' if math.isnan(gain) else worth}")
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
            f"Use {STRATEGIES[best]}: it should gain {gain:.1f} dB, leaving "
            f"{10 ** (-gain / 10):.0%} of the squared error of fixed dwell."
        )

    def summary(self) -> dict[str, Any]:
        """All of it, fit for JSON: NaN becomes None."""
        return {"version": 2, **plain(self), "verdict": self.verdict}


def plan(
    counts: ArrayLike,
    trials: ArrayLike,
    *,
    budget: float | None = None,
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

    The pilot's reconstruction stands in for the sample. Each strategy is simulated on it at equal
    spent cost, and scored after the default `reconstruct`. A large pilot is represented by evenly
    spread tiles.

    Parameters
    ----------
    counts, trials
        The pilot: one line, image or volume.
    budget
        The mean of trials + `detection_cost` · counts at which to compare; by default the pilot's.
    detection_cost, background
        As for `design`.
    max_trials
        The most trials of a pixel; by default 30 times the mean.
    block, burst
        As for `Scan`. Blocks rule out both per-pixel rules, and bursts rule out stopping at a
        number of detections.
    rng, workers, progress
        As for `reconstruct`.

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
    sides, cost = as_block(block, pilot[0].shape), as_number("detection_cost", detection_cost)
    if budget is None:
        budget = float(np.sum(pilot[1] + cost * pilot[0]) / np.count_nonzero(pilot[1]))
    budget = as_number("budget", budget, positive=True)
    most = None if max_trials is None else as_whole("max_trials", max_trials, least=1)
    burst, stray = as_whole("burst", burst, least=1), as_number("background", background, below=1)
    threads, generator = count_workers(workers), np.random.default_rng(rng)

    counts, trials = (_tiled(values, sides) for values in pilot)
    data = Binomial(1.0 * counts, 1.0 * trials, stray)
    image = posterior(data, threads).mean
    scene = np.ma.MaskedArray(_stand_in(data, image, generator, threads), trials == 0)
    prior, budgets = fit_prior(counts, trials, background=stray), budget * np.array([1 / 3, 1, 3])
    setups = [_Setup(scene, prior, b, stray, cost, most, sides, burst) for b in budgets.tolist()]
    if not setups[1].can_run("fixed"):
        raise ValueError(f"budget {budget:g} buys under one burst a pixel, or over max_trials")

    flat, seeds = looks_flat(data, image), generator.integers(2**63, size=3)
    repeats = 1, min(max(_MOST_PIXELS // image.size, 2), 32), 1
    with progress_bar(progress, len(STRATEGIES), "strategy") as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnspentBudgetWarning)

        def run(name: str) -> list[Floats]:
            # Where all pixels share one probability, only the total of the trials matters.
            found = [
                setup.errors("fixed" if flat else name, runs, np.random.default_rng(seed))
                if setup.can_run(name)
                else np.full(runs, np.nan)
                for setup, runs, seed in zip(setups, repeats, seeds, strict=True)
            ]
            bar.finish()
            return found

        table = dict(zip(STRATEGIES, thread_map(run, list(STRATEGIES), threads), strict=True))
    errors = {name: np.array([each.mean() for each in found]) for name, found in table.items()}
    gains = {name: float(10 * np.log10(errors["fixed"][1] / e[1])) for name, e in errors.items()}
    scatter = {name: np.var(e / e.mean(), ddof=1) / e.size for name, (_, e, _) in table.items()}
    margins = {n: 20 / math.log(10) * math.sqrt(s + scatter["fixed"]) for n, s in scatter.items()}
    detections = setups[1].until_detections()[0]
    return Forecast(budget, budgets, errors, gains, detections, margins | {"fixed": 0.0})


def _stand_in(pilot: Binomial, image: Floats, rng: np.random.Generator, workers: int) -> Floats:
    """A scene that could have given the `pilot`, whose reconstruction is `image`.

    A reconstruction is softer than its scene. Scans of the reconstruction show by how much, and
    that much is put back. This also raises the noise, which the prior then takes out again.
    """

    def seen(counts: Floats | Integers, trials: Floats) -> Floats:
        return posterior(Binomial(1.0 * counts, trials, pilot.background), workers).mean

    trials, chances = pilot.exposure, detection_chance(image, pilot.background)
    scans = rng.binomial(trials.astype(np.int64), chances, (3, *image.shape))
    scene = np.clip(2 * image - np.mean([seen(k, trials) for k in scans], axis=0), image / 2, 1)
    for _ in range(3):  # gently: as if from ten times the trials
        scene = seen(10 * trials * detection_chance(scene, pilot.background), 10 * trials)
    return np.asarray(scene)


def _tiled(values: Integers, block: tuple[int, ...]) -> Integers:
    """`values` or, if they are many, evenly spread slabs of whole blocks along each axis."""
    for done, axis in enumerate(np.argsort(values.shape, kind="stable").tolist()):
        length, step = values.shape[axis], block[axis]
        side = step * math.ceil(_TILE_PIXELS ** (1 / values.ndim) / step)
        share = (_MOST_PIXELS / values.size) ** (1 / (values.ndim - done))
        if (slabs := max(round(share * length / side), 1)) * side < 0.75 * length:
            starts = ((np.arange(slabs) + 0.5) * length / slabs - side / 2).astype(int)
            values = values.take(np.add.outer(starts // step * step, np.arange(side)).ravel(), axis)
    return values


@dataclass
class _Setup:
    """A stand-in for the sample, a budget, and the instrument that spends it."""

    scene: np.ma.MaskedArray[Any, Any]
    prior: Beta
    budget: float
    background: float
    detection_cost: float
    max_trials: int | None
    block: tuple[int, ...]
    burst: int

    def __post_init__(self) -> None:
        self.chances = np.ma.asarray(detection_chance(self.scene, self.background))
        self.dwell = self.budget / (1 + self.detection_cost * float(self.chances.mean()))
        most = self.max_trials or math.ceil(_LONGEST_DWELL * self.dwell)
        self.limit = most - most % self.burst

    def can_run(self, strategy: str) -> bool:
        alone = max(self.block) == 1
        suits = {"until_detections": alone and self.burst == 1, "optimal": alone}
        return suits.get(strategy, True) and self.burst <= self.dwell <= self.limit

    def until_detections(self) -> tuple[int, int]:
        """The fewest detections that can spend the budget, and the cap at which they do."""
        from scipy.special import betainc

        chances = np.quantile(self.chances.compressed(), (np.arange(500) + 0.5) / 500) + 1e-300

        def overspends(count: int, limit: int) -> bool:
            if count >= limit:
                return limit >= self.dwell
            reached = betainc(count + 1, limit - count + 1, chances)
            short = 1 - betainc(count, limit - count + 1, chances)
            dwell = count * reached / chances + limit * short
            return bool(np.mean(dwell * (1 + self.detection_cost * chances)) >= self.budget)

        choices = range(1, self.limit + 1)
        count = 1 + bisect.bisect_left(choices, True, key=lambda n: overspends(n, self.limit))
        return count, 1 + bisect.bisect_left(choices, True, key=lambda n: overspends(count, n))

    def errors(self, strategy: str, runs: int, rng: np.random.Generator) -> Floats:
        """The mean squared error of each of so many simulated scans."""
        common: dict[str, Any] = {"background": self.background, "workers": 1}
        if strategy == "scan":
            scans = (self._scan(rng) for _ in range(runs))
        else:
            try:
                rule = self._rule(strategy)
            except ValueError:  # its trellis is beyond the limits of `design`
                return np.full(runs, np.nan)
            scans = (simulate(rule, self.scene, rng=rng, **common) for _ in range(runs))
        images = (reconstruct(*data, axes=range(self.scene.ndim), **common).image for data in scans)
        return np.array([np.mean((image - self.scene) ** 2) + 1e-300 for image in images])

    def _options(self) -> dict[str, Any]:
        prices = {"background": self.background, "detection_cost": self.detection_cost}
        return {"budget": self.budget, "max_trials": self.limit, **prices}

    def _rule(self, strategy: str) -> Rule:
        if strategy == "fixed":
            return Rule.fixed(self.dwell)
        if strategy == "until_detections":
            detections, limit = self.until_detections()
            return Rule.until_detections(detections, max_trials=limit)
        return design(self.prior, scene=self.scene, check_every=self.burst, **self._options())

    def _scan(self, rng: np.random.Generator) -> tuple[Integers, Integers]:
        options: dict[str, Any] = {"block": self.block, "burst": self.burst, **self._options()}
        scan = Scan(self.scene.shape, mask=self.scene.mask, workers=1, **options)
        while (extra := scan.ask()) is not None:
            scan.tell(rng.binomial(extra, self.chances.filled(0)), extra)
        return scan.counts, scan.trials
