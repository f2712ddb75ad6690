"""Acquiring an image in a few passes, each planned from those before it."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import (
    MAX_COUNT,
    Floats,
    Integers,
    Seed,
    as_counts,
    as_counts_and_trials,
    as_mask,
    as_number,
    as_shape,
    as_whole,
)
from pybernstop._threads import count_workers
from pybernstop.acquisition import checkpoint
from pybernstop.acquisition.allocation import best_dwell, binned, share_out, spread
from pybernstop.model.likelihoods import Binomial
from pybernstop.stopping.posterior import as_background
from pybernstop.stopping.rule import MAX_DETECTION_COST

MAX_SCAN_PIXELS = 2**28
_MILESTONES = (0.125, 0.35, 0.58, 0.8, 1.0)  # the share of the budget spent after each pass
_LEAST_PASS = 0.07  # a smaller share of the budget is not worth planning a pass for
_MOST_IDLE = 8  # plans in a row of which the instrument may make nothing


class UnspentBudgetWarning(UserWarning):
    """A `Scan` ended short of its budget."""


class Scan:
    """A scan that sends trials where they most reduce the error of the reconstructed image.

    The first pass is even. Four more go where the learned prior, given the counts so far, predicts
    the largest error. A scene that has nothing to gain gets fixed dwell.

    Parameters
    ----------
    shape
        One to three lengths.
    budget
        The mean of trials + `detection_cost` · counts over the pixels that are not masked.
    min_trials
        What every pixel gets in the first pass; by default an eighth of the budget.
    max_trials
        No pixel is planned beyond this.
    block
        The shape of the groups of pixels that must share a dwell, counted from the first pixel:
        ``(1, 64)`` for runs of a line, ``(1, width)`` for whole lines, ``(8, 8)`` for tiles.
    burst
        Every plan is a multiple of this many trials.
    detection_cost
        The further trials of the budget that each detection counts as, as in `design`.
    mask
        True where a pixel is to get no trials.
    background
        The probability of a detection without any signal: one number, or one for each pixel.
        A checkpoint keeps it, and ``pybernstop reconstruct`` takes it from there.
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
        block: int | Sequence[int] = 1,
        burst: int = 1,
        detection_cost: float = 0.0,
        mask: ArrayLike | None = None,
        background: ArrayLike = 0.0,
        rng: Seed = 0,
        workers: int | None = None,
    ):
        self.shape = as_shape(shape, MAX_SCAN_PIXELS)
        self.budget = as_number("budget", budget, below=MAX_COUNT / math.prod(self.shape))
        self.block = as_block(block, self.shape)
        self.burst = as_whole("burst", burst, least=1)
        self.detection_cost = as_number("detection_cost", detection_cost, below=MAX_DETECTION_COST)
        dearest = 1 + self.detection_cost  # the price of a trial where every one detects
        if min_trials is None:
            min_trials = self.burst * max(round(_MILESTONES[0] * self.budget / dearest / burst), 1)
        self.min_trials = as_whole("min_trials", min_trials, least=1)
        self.max_trials = as_whole("max_trials", MAX_COUNT if max_trials is None else max_trials)
        least = self.min_trials + -self.min_trials % self.burst
        most = self.max_trials - self.max_trials % self.burst
        if least > most or not least <= self.budget <= most * dearest:
            raise ValueError(
                f"budget is {self.budget:g}, but min_trials, max_trials and burst give every pixel "
                f"at least {least} and at most {most:,} trials"
            )
        self._active = ~as_mask(mask, self.shape)
        if not self._active.any():
            raise ValueError("mask leaves no pixel to scan: True marks a pixel to be ignored")
        self._sizes = binned(self._active.astype(float), self.block)
        self._total = math.floor(self.budget * self._sizes.sum() + 1e-6)
        stray = as_background(background, self.shape)
        self.background = np.array(stray) if np.ptp(stray) else float(stray.flat[0])
        self._seed = int(np.random.default_rng(rng).integers(2**63))
        self._workers = count_workers(workers)
        self._counts, self._trials = np.zeros((2, *self.shape), np.int64)
        self._pending, self._idle = np.zeros(self.shape, np.int64), 0

    def __repr__(self) -> str:
        return f"<Scan {self.shape}, {self.spent:g} of {self.budget:g} a pixel spent>"

    @property
    def counts(self) -> Integers:
        """The detections of each pixel so far; a copy."""
        return np.asarray(self._counts.copy())

    @property
    def trials(self) -> Integers:
        """The trials of each pixel so far; a copy."""
        return np.asarray(self._trials.copy())

    @property
    def spent(self) -> float:
        """How much of `budget` has been used."""
        return self._cost() / float(self._sizes.sum())

    def ask(self) -> Integers | None:
        """The further trials for each pixel, or None once the budget is spent.

        Asking again gives the same plan, less the pixels that have since been told.

        Warns
        -----
        UnspentBudgetWarning
            If the scan ends short, because the instrument makes nothing of its plans or because
            the limits leave over 1% of the budget.
        """
        left = self._total - self._cost()
        # Blocks and detections have unequal costs. The crumbs that they leave are not worth a pass.
        if left <= (1e-3 * self._total if self.detection_cost or max(self.block) > 1 else 0):
            return None
        if self._idle < _MOST_IDLE and not self._pending.any():
            plan = self._next_pass(left).astype(np.int64)
            self._pending = spread(plan, self.block, self.shape) * self._active
        if self._pending.any():
            return np.asarray(self._pending.copy())
        if self._idle or left > 0.01 * self._total:
            stalled = "the instrument makes none of the plan; give Scan its burst, limits or mask"
            reason = stalled if self._idle else "max_trials, block and burst allow no more"
            message = f"the scan ends at {self.spent:g} of its budget of {self.budget:g}: {reason}"
            warnings.warn(message, UnspentBudgetWarning, stacklevel=2)
        return None

    def tell(self, counts: ArrayLike, trials: ArrayLike) -> None:
        """Add what the instrument measured since the last call: detections, and the trials made.

        They need not be those of the plan, and may come in several parts, or from an earlier scan.
        """
        if np.shape(counts) != self.shape:
            raise ValueError(f"counts has shape {np.shape(counts)}, but the scan is {self.shape}")
        detections, pulses = as_counts_and_trials(counts, trials)
        made = pulses.sum(dtype=float)
        if made + self._trials.sum() > MAX_COUNT:
            raise ValueError("trials would pass the limit of 2**53 in all")
        self._counts, self._trials = self._counts + detections, self._trials + pulses
        self._idle = 0 if made else self._idle + bool(self._pending.any())
        rest = self._pending - pulses
        as_planned = made and np.all((rest == 0) | (pulses == 0))
        self._pending = rest if as_planned else np.zeros_like(rest)

    def _cost(self) -> float:
        return float(self._trials.sum() + self.detection_cost * self._counts.sum())

    def _next_pass(self, left: float) -> Floats:
        """The further trials of each block's pixels."""
        # An instrument that makes nothing may be rounding down: ask for more, in larger steps.
        refusals = max(self._idle - 1, 0)
        step, live, plan = self.burst << refusals, self._sizes > 0, np.zeros(self._sizes.shape)
        trials, pulses = self._trials * self._active, step * self._sizes[live]
        had = binned(trials, self.block)[live] / pulses
        room = np.maximum(self.max_trials - binned(trials, self.block, np.maximum)[live], 0) // step
        price: Any = 1 + self.detection_cost * self._counts.sum() / max(self._trials.sum(), 1)
        offset = np.random.default_rng([self._seed, int(trials.sum())]).uniform(0.01, 0.99)

        wanted, lag = np.ones(had.size), np.clip(np.ceil(self.min_trials / step - had), 0, room)
        if lag.any() and not self._idle:  # pixels that the instrument skips hold no others back
            plan[live] = step * share_out(left, wanted, had, lag, pulses * price, offset)
            if plan.any():
                return plan

        done = self._total - left
        goals = [s for s in _MILESTONES if (s - _LEAST_PASS) * self._total > done]
        if self.detection_cost and goals:  # a pass's cost is not known in advance: land in two
            goals[-1] = 0.98
        goal = [*goals[refusals:], 1][0]
        if not goals:  # too little is left to matter where it goes
            wanted = had + 1e-3
        elif self._counts.any() and not (self.detection_cost and goal == _MILESTONES[0]):
            data = Binomial(np.multiply(self._counts, self._active), trials, self.background)
            rough = goal <= _MILESTONES[1]  # the first counts are too few to show fine detail
            wanted, price = best_dwell(
                data, self._active, self.block, self.detection_cost, rough, self._workers
            )
        amount = min(max(math.floor(goal * self._total) - done, 2 * np.max(pulses * price)), left)
        plan[live] = step * share_out(amount, wanted, had, 1.0 * room, pulses * price, offset)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned checkpoint (an .npz archive), whole or not at all."""
        members = {name: getattr(self, name) for name in checkpoint.SETTINGS}
        members |= {name: getattr(self, f"_{name}") for name in checkpoint.PROGRESS}
        checkpoint.write(path, members | {"mask": ~self._active})

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, workers: int | None = None) -> Scan:
        """Resume from `save`, to the same result. Anything else raises a ``ValueError``."""
        try:
            state = checkpoint.read(path)
            settings = {name: state[name] for name in (*checkpoint.SETTINGS, "mask")}
            scan = cls(np.shape(state["counts"]), **settings)
            scan.tell(state["counts"], state["trials"])
            scan._idle = as_whole("idle", state["idle"])
            scan._pending += as_counts("pending", state["pending"])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid scan checkpoint: {error}") from None
        scan._seed, scan._workers = int(state["seed"]), count_workers(workers)
        return scan


def as_block(block: int | Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    """A block's length along each axis of `shape`. One number serves for all."""
    sides = np.ravel(block).tolist() * (1 if np.ndim(block) else len(shape))
    if len(sides) != len(shape):
        raise ValueError(f"block must have a length for each axis of {shape}, but it is {block}")
    return tuple(min(as_whole("block", s, least=1), n) for s, n in zip(sides, shape, strict=True))
