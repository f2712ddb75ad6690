"""Acquiring an image in a few passes, each planned from those before it."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import (
    MAX_COUNT,
    Integers,
    Seed,
    as_counts_and_trials,
    as_number,
    as_shape,
    as_whole,
)
from pybernstop._threads import count_workers
from pybernstop.acquisition import checkpoint
from pybernstop.acquisition.allocation import need, share_out
from pybernstop.recovery.model.likelihoods import Binomial
from pybernstop.recovery.model.observation import as_mask
from pybernstop.stopping.posterior import as_background

MAX_SCAN_PIXELS = 2**28
_MILESTONES = (
    0.125,
    0.27,
    0.48,
    0.72,
    1.0,
)  # the share of the budget spent by the end of each pass
_MOST_PASSES = 8  # an instrument that keeps falling short of the plan must not be asked for ever


class Scan:
    """A scan that sends trials where they most reduce the error of the reconstructed image.

    The first pass is even. Four more go to bright and detailed places, as a quick reconstruction
    of the counts so far shows them. A scene that has nothing to gain gets fixed dwell.

    Parameters
    ----------
    shape
        One to three lengths.
    budget
        The mean trials of a pixel that is not masked; at least 1.
    min_trials
        What every pixel gets in the first pass; by default an eighth of the budget.
    max_trials
        No pixel is planned beyond this.
    mask
        True where a pixel is to get no trials.
    background
        The probability of a detection without any signal: one number, or one for each pixel.
    rng
        Seeds the rounding of plans to whole trials.
    workers
        Threads; by default one for each core. Plans are the same for any number.

    Examples
    --------
    >>> scene = np.full((64, 64), 0.001)
    >>> scene[20:40, 20:40] = 0.1
    >>> rng = np.random.default_rng(0)
    >>> scan = Scan(scene.shape, 100)
    >>> while (plan := scan.ask()) is not None:
    ...     scan.tell(rng.binomial(plan, scene), plan)
    >>> float(scan.trials.mean()), bool(scan.trials[20, 30] > 10 * scan.trials[5, 5])
    (100.0, True)
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        budget: float,
        *,
        min_trials: int | None = None,
        max_trials: int | None = None,
        mask: ArrayLike | None = None,
        background: ArrayLike = 0.0,
        rng: Seed = 0,
        workers: int | None = None,
    ):
        self.shape = as_shape(shape, MAX_SCAN_PIXELS)
        self.budget = as_number("budget", budget, below=MAX_COUNT / math.prod(self.shape))
        if min_trials is None:
            min_trials = max(round(_MILESTONES[0] * self.budget), 1)
        self.min_trials = as_whole("min_trials", min_trials, least=1)
        self.max_trials = as_whole("max_trials", MAX_COUNT if max_trials is None else max_trials)
        if not self.min_trials <= self.budget <= self.max_trials:
            raise ValueError(
                f"budget is {self.budget:g}, but every pixel gets at least {self.min_trials} and "
                f"at most {self.max_trials:,} trials"
            )
        self._active = ~as_mask(mask, self.shape)
        if not self._active.any():
            raise ValueError("mask leaves no pixel to scan: True marks a pixel to be ignored")
        self._background = np.array(as_background(background, self.shape))
        self._seed = int(np.random.default_rng(rng).integers(2**63))
        self._workers = count_workers(workers)
        self._counts, self._trials = np.zeros((2, *self.shape), np.int64)
        self._passes, self._asked = 0, False

    def __repr__(self) -> str:
        spent = self._trials.sum() / self._active.sum()
        return f"<Scan {self.shape}, {spent:g} of {self.budget:g} trials a pixel spent>"

    @property
    def counts(self) -> Integers:
        """The detections of each pixel so far; a copy."""
        return np.asarray(self._counts.copy())

    @property
    def trials(self) -> Integers:
        """The trials of each pixel so far; a copy."""
        return np.asarray(self._trials.copy())

    def ask(self) -> Integers | None:
        """The further trials for each pixel, or None once the budget is spent.

        Until `tell` is called, asking again gives the same plan.
        """
        spent = self._trials[self._active]
        total, done = math.floor(self.budget * spent.size + 1e-6), int(self._trials.sum())
        if done >= total or self._passes >= _MOST_PASSES:
            return None
        rng = np.random.default_rng([self._seed, self._passes])
        extra = share_out(total - done, np.ones(spent.size), spent, self.min_trials, rng)
        if self._passes or not extra.any():  # later on, a pixel that lags holds no other back
            goal = next((s for s in _MILESTONES if s * total > done + 0.07 * total), 1)
            amount = math.floor(goal * total) - done - int(extra.sum())
            if amount > 0:
                data = Binomial(1.0 * self._counts, 1.0 * self._trials, self._background)
                wanted = need(data, self.budget, self._workers)[self._active]
                extra += share_out(amount, wanted, spent + extra, self.max_trials, rng)
        if not extra.any():
            return None
        plan, self._asked = np.zeros(self.shape, np.int64), True
        plan[self._active] = extra
        return plan

    def tell(self, counts: ArrayLike, trials: ArrayLike) -> None:
        """Add what the instrument measured since the last call: detections, and the trials made.

        They need not be those of the plan, and may come in several parts, or from an earlier scan.
        """
        if np.shape(counts) != self.shape:
            raise ValueError(f"counts has shape {np.shape(counts)}, but the scan is {self.shape}")
        detections, pulses = as_counts_and_trials(counts, trials)
        if pulses.sum(dtype=float) + self._trials.sum() > MAX_COUNT:
            raise ValueError("trials would pass the limit of 2**53 in all")
        self._counts, self._trials = self._counts + detections, self._trials + pulses
        self._passes, self._asked = self._passes + self._asked, False

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned checkpoint (an .npz archive), whole or not at all."""
        settings = self.budget, self.min_trials, self.max_trials, ~self._active, self._background
        progress = self._seed, self._passes, self._asked, self._counts, self._trials
        checkpoint.write(path, checkpoint.State(*settings, *progress))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, workers: int | None = None) -> Scan:
        """Resume from `save`, to the same result. Anything else raises a ``ValueError``."""
        try:
            state = checkpoint.read(path)
            scan = cls(
                np.shape(state.counts),
                state.budget,
                min_trials=state.min_trials,
                max_trials=state.max_trials,
                mask=state.mask,
                background=state.background,
            )
            scan.tell(state.counts, state.trials)
            scan._passes = as_whole("passes", state.passes)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid scan checkpoint: {error}") from None
        scan._seed, scan._asked, scan._workers = state.seed, state.asked, count_workers(workers)
        return scan
