"""Acquiring an image in a few passes, each planned from those before it."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import (
    MAX_COUNT,
    Floats,
    Integers,
    Seed,
    as_counts_and_trials,
    as_mask,
    as_number,
    as_shape,
    as_whole,
)
from pybernstop._threads import count_workers
from pybernstop._warnings import warn
from pybernstop.acquisition import checkpoint
from pybernstop.acquisition.accuracy import estimate_error
from pybernstop.acquisition.allocation import (
    allocate_steps,
    choose_dwell,
    fill_blocks,
    find_block_maxima,
)
from pybernstop.acquisition.sample import Sample, add_counts, move_map
from pybernstop.model.binning import sum_blocks
from pybernstop.model.counting import round_keeping_sums
from pybernstop.reconstruction import reconstruct
from pybernstop.regions.measuring import measure
from pybernstop.regions.result import Regions
from pybernstop.result import Reconstruction
from pybernstop.stopping.posterior import as_background
from pybernstop.stopping.rule import MAX_DETECTION_COST

MAX_SCAN_PIXELS = 2**28
_MILESTONES = (0.125, 0.35, 0.58, 0.8, 1.0)  # the fraction of the budget spent after each pass
_DRIFT_MILESTONES = tuple(n / 8 for n in range(1, 9))  # a drifting sample gets shorter passes
_LEAST_PASS = 0.07  # a smaller fraction of the budget is not worth a pass of its own
_FIRST_TRIALS = 8  # the default first pass towards a target
_GROWTH = 1.15, 2.0  # the least and the greatest factor by which such a pass raises the total
_LEAST_NEW = 0.05  # of the earlier trials; a smaller pass is joined to the next before comparing
_LONGEST_CELL = 4  # for planning, a block's side up to this is binned whole, a longer one in pairs
_REMAINDER = 1e-3  # of the budget; with blocks or detection costs, less is not worth another pass
_UNSPENT = 0.01  # of the budget; there is a warning if more than this cannot be spent
_HIGHEST_GOAL = 0.98  # of the budget, for a large pass whose cost is not known in advance
_MOST_IDLE = 8  # the scan ends after the instrument has made no trial of so many plans in a row


class UnspentBudgetWarning(UserWarning):
    """A `Scan` ended short of its budget."""


class Scan:
    """A scan that sends trials where they most reduce the error of the reconstructed image.

    The first pass is even. Later ones go where the denoiser, given the counts so far, predicts the
    largest error. Where that would gain nothing, the dwell is fixed. Each pass is compared with the
    image before it, to find drift and bleaching.

    Parameters
    ----------
    shape
        One to three lengths.
    budget
        The mean of trials + `detection_cost` · counts over the pixels that are not masked. With
        a `target`, it is the most that may be spent.
    target
        Stop once `error`, the RMS error over the image's RMS, is estimated to be this small.
    min_trials
        What every pixel gets in the first pass; by default an eighth of the budget, and at most 8
        with a `target`.
    max_trials
        No pixel is planned beyond this.
    block
        The shape of the groups of pixels that must share a dwell, counted from the first pixel:
        ``(1, 64)`` for runs of a line, ``(1, width)`` for whole lines, ``(8, 8)`` for tiles.
    burst
        Every plan is a multiple of this many trials.
    detection_cost
        The extra cost of each detection, in trials, as in `design`.
    mask
        True where a pixel is to get no trials.
    background
        The probability of a detection without any signal: one number, or one for each pixel.
        A checkpoint keeps it, and ``pybernstop reconstruct`` takes it from there.
    follow
        Whether to find and correct rigid drift, and bleaching by each pixel's own trials.
    rng
        Seeds the rounding of plans to whole trials, and the estimate of `error`.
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
    >>> print(scan.result().image[30, 30].round(2), scan.shift, scan.bleaching)
    0.1 [0. 0.] 0.0
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        budget: float,
        *,
        target: float | None = None,
        min_trials: int | None = None,
        max_trials: int | None = None,
        block: int | Sequence[int] = 1,
        burst: int = 1,
        detection_cost: float = 0.0,
        mask: ArrayLike | None = None,
        background: ArrayLike = 0.0,
        follow: bool = True,
        rng: Seed = 0,
        workers: int | None = None,
    ):
        self.shape = as_shape(shape, MAX_SCAN_PIXELS)
        self.budget = as_number("budget", budget, below=MAX_COUNT / math.prod(self.shape))
        self.block = as_block(block, self.shape)
        self.burst = as_whole("burst", burst, least=1)
        self.detection_cost = as_number("detection_cost", detection_cost, below=MAX_DETECTION_COST)
        self.target = as_target(target)
        self.follow = bool(follow)
        highest_price = 1 + self.detection_cost  # of a trial that is sure to detect
        if min_trials is None:
            first = _MILESTONES[0] * self.budget / highest_price
            first = min(first, _FIRST_TRIALS) if target else first
            min_trials = self.burst * max(round(first / self.burst), 1)
        self.min_trials = as_whole("min_trials", min_trials, least=1)
        self.max_trials = as_whole("max_trials", MAX_COUNT if max_trials is None else max_trials)
        least = self.min_trials + -self.min_trials % self.burst
        most = self.max_trials - self.max_trials % self.burst
        if least > most or not least <= self.budget <= most * highest_price:
            raise ValueError(
                f"budget is {self.budget:g}, but min_trials, max_trials and burst give every pixel "
                f"at least {least} and at most {most:,} trials"
            )
        self._active = ~as_mask(mask, self.shape)
        if not self._active.any():
            raise ValueError("mask leaves no pixel to scan: True marks a pixel to be ignored")
        self._pixels = int(self._active.sum())
        self._total = math.floor(self.budget * self._pixels + 1e-6)
        stray = as_background(background, self.shape)
        self.background = np.array(stray) if np.ptp(stray) else float(stray.flat[0])
        self._seed = int(np.random.default_rng(rng).integers(2**63))
        zeros: Integers = np.zeros(self.shape, np.int8)
        still = np.zeros(len(self.shape))
        # These are in the instrument's frame: all trials made, what is left of the plan, and the
        # open pass, which is the counts and trials that have not yet been compared with the image.
        self._made = self._pending = self._open_counts = self._open_trials = zeros
        self._detections = 0
        self._idle = 0  # the plans in a row of which no trial was made
        self._sample = Sample(zeros, zeros, self.background, still, still, count_workers(workers))
        self._error: float | None = None

    def __repr__(self) -> str:
        return f"<Scan {self.shape}, {self.spent:g} of {self.budget:g} a pixel spent>"

    @property
    def counts(self) -> Integers:
        """The detections so far, where the sample's pixels lay in the first pass; a copy."""
        return self._add_open_pass(self._sample.counts, self._open_counts)

    @property
    def trials(self) -> Integers:
        """The trials so far, where the sample's pixels lay in the first pass; a copy."""
        return self._add_open_pass(self._sample.trials, self._open_trials)

    @property
    def spent(self) -> float:
        """How much of `budget` has been used."""
        return self._sum_cost() / self._pixels

    @property
    def shift(self) -> Floats:
        """How far the sample has moved along each axis since the first pass, in pixels.

        It is 0 until a drift is clear.
        """
        return np.array(self._close_pass().shift)

    @property
    def bleaching(self) -> float:
        """The rate b in signal · exp(−b · the pixel's trials so far); 0 until it is clear."""
        return self._close_pass().bleaching

    @property
    def error(self) -> float:
        """The estimated RMS error of the image over its RMS, after the last finished pass.

        It is infinite until there are counts.
        """
        sample = self._close_pass()
        if self._error is None:
            data, image = sample.reconstruct((1,) * len(self.shape))
            self._error = estimate_error(data, image, self._seed, sample.workers)
        return self._error

    def ask(self) -> Integers | None:
        """Plan the next pass. Asking again gives the same plan, less the pixels told since.

        Returns
        -------
        ndarray or None
            The further trials for each of the instrument's pixels, or None once the budget is spent
            or the `target` is met.

        Warns
        -----
        DataWarning
            Once, when drift or bleaching becomes clear.
        UnspentBudgetWarning
            If the scan ends short, because the instrument makes nothing of its plans or because
            the limits leave over 1% of the budget.

        Examples
        --------
        >>> Scan(3, 80, mask=[False, False, True]).ask()
        array([10, 10,  0])
        """
        self._close_pass()
        left = self._total - self._sum_cost()
        if left <= (_REMAINDER * self._total if self.detection_cost or max(self.block) > 1 else 0):
            return None
        if self._idle < _MOST_IDLE and not self._pending.any():
            if (plan := self._plan_pass()) is None:
                return None
            self._pending = add_counts(fill_blocks(plan, self.block, self.shape) * self._active)
        if self._pending.any():
            return self._pending.astype(np.int64)
        if self._idle or left > _UNSPENT * self._total:
            stalled = "the instrument makes none of the plan; give Scan its burst, limits or mask"
            reason = stalled if self._idle else "max_trials, block and burst allow no more"
            message = f"the scan ends at {self.spent:g} of its budget of {self.budget:g}: {reason}"
            warn(message, UnspentBudgetWarning)
        return None

    def tell(self, counts: ArrayLike, trials: ArrayLike) -> None:
        """Add what the instrument measured since the last call: detections, and the trials made.

        They need not be those of the plan, and may come in several parts, or from an earlier scan.
        They are in the instrument's frame, however the sample has drifted.

        Examples
        --------
        >>> scan = Scan(3, 80)
        >>> scan.ask()
        array([10, 10, 10])
        >>> scan.tell([2, 0, 0], [10, 10, 0])
        >>> scan.ask()
        array([ 0,  0, 10])
        """
        if np.shape(counts) != self.shape:
            raise ValueError(f"counts has shape {np.shape(counts)}, but the scan is {self.shape}")
        detections, pulses = as_counts_and_trials(counts, trials)
        made = pulses.sum(dtype=float)
        if made + self._made.sum() > MAX_COUNT:
            raise ValueError("trials would pass the limit of 2**53 in all")
        if np.logical_and(pulses, self._open_trials).any():  # a second visit begins another pass
            self._close_pass()
        self._open_counts = add_counts(self._open_counts, detections)
        self._open_trials = add_counts(self._open_trials, pulses)
        self._made = add_counts(self._made, pulses)
        self._detections += int(detections.sum())
        self._idle = 0 if made else self._idle + bool(self._pending.any())
        # If some pixels got exactly their plan, the others' stays. Otherwise it is made afresh.
        as_planned = made > 0 and np.all((pulses == self._pending) | (pulses == 0))
        self._pending = self._pending * (as_planned and pulses == 0)

    def result(self, **options: Any) -> Reconstruction:
        """The sample as it was in the first pass: where it then lay, and before it bleached.

        Parameters
        ----------
        **options
            Those of `reconstruct`, such as `psf` or `axes`. The scan supplies the background.

        Returns
        -------
        Reconstruction
            Its image is the signal's probability per trial.

        Examples
        --------
        >>> scan = Scan((8, 8), 100)
        >>> scan.tell(np.full((8, 8), 20), 100)
        >>> print(scan.result().image.mean().round(2))
        0.2
        """
        return reconstruct(**self._correct_data(), **{"workers": self._sample.workers, **options})

    def measure(self, labels: ArrayLike) -> Regions:
        """The mean of each labelled region of the sample, as it was in the first pass.

        Parameters
        ----------
        labels
            1, 2, … for the pixels of each region of the image of `result`, and 0 for the rest.

        Returns
        -------
        Regions
            Each region's mean probability per trial, with its error and interval.

        Examples
        --------
        >>> scan = Scan(4, 100)
        >>> scan.tell([9, 11, 48, 52], 100)
        >>> scan.measure([1, 1, 2, 2]).mean
        array([0.1, 0.5])
        """
        return measure(labels=labels, workers=self._sample.workers, **self._correct_data())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned checkpoint (an .npz archive), whole or not at all. See `load`."""
        members = self._correct_data() | {name: getattr(self, name) for name in checkpoint.SETTINGS}
        members |= {name: getattr(self, f"_{name}") for name in ("seed", *checkpoint.PROGRESS)}
        members |= {f"sample_{name}": getattr(self._sample, name) for name in checkpoint.SAMPLE}
        members |= {"mask": ~self._active, "detector_background": self.background}
        checkpoint.write(path, members | {"target": self.target or 0.0})

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, workers: int | None = None) -> Scan:
        """Resume from a file that `save` wrote, to the same result.

        Returns
        -------
        Scan
            As it was when it was saved.

        Raises
        ------
        ValueError
            If the file is not a whole, valid checkpoint.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Scan(3, 80).save(f"{folder}/run.npz")
        ...     Scan.load(f"{folder}/run.npz")
        <Scan (3,), 0 of 80 a pixel spent>
        """
        try:
            state = checkpoint.read(path)
            settings = {name: state[name] for name in (*checkpoint.SETTINGS, "mask")}
            settings["background"] = state["detector_background"]
            scan = cls(np.shape(state["counts"]), target=state["target"] or None, **settings)

            def restore(owner: object, attribute: str, member: str) -> None:
                initial = getattr(owner, attribute)
                value = checkpoint.as_saved(member, state[member], initial, scan.shape)
                setattr(owner, attribute, value)

            for name in checkpoint.PROGRESS:
                restore(scan, f"_{name}", name)
            for name in checkpoint.SAMPLE:
                restore(scan._sample, name, f"sample_{name}")
            as_counts_and_trials(scan.counts, scan.trials)
            as_number("sample_bleaching", scan._sample.bleaching)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a valid scan checkpoint: {reason}") from None
        scan._seed = int(state["seed"])
        scan._sample.workers = count_workers(workers)
        return scan

    def _sum_cost(self) -> float:
        return float(self._made.sum() + self.detection_cost * self._detections)

    def _add_open_pass(self, finished: Integers, new: Integers) -> Integers:
        return add_counts(finished, move_map(new, -self._sample.shift)).astype(np.int64)

    def _correct_data(self) -> dict[str, Any]:
        """The counts, with the whole trials and the background that a still sample would need."""
        data = self._close_pass().correct(self.counts, self.trials)
        trials = data.exposure
        if trials.dtype.kind == "f":
            trials = np.maximum(round_keeping_sums(trials), data.counts).astype(np.int64)
        return {"counts": data.counts, "trials": trials, "background": data.background}

    def _choose_cell(self) -> tuple[int, ...]:
        """The sides of the bins of the image from which the next pass is planned and checked."""
        if self.target or self._sample.shift.any():
            return (1,) * len(self.shape)
        # The first counts are too few to show fine detail, so they are binned twice as far.
        cost = self._sample.trials.sum() + self.detection_cost * self._sample.counts.sum()
        factor = 2 if cost < (_MILESTONES[1] - _LEAST_PASS) * self._total else 1
        return tuple(factor * (n if n <= _LONGEST_CELL else math.gcd(n, 2)) for n in self.block)

    def _close_pass(self) -> Sample:
        """The sample, after adding the open pass to it if that is finished and not too small."""
        sample, counts, trials = self._sample, self._open_counts, self._open_trials
        if self._pending.any() or trials.sum() <= _LEAST_NEW * sample.trials.sum():
            return sample
        was_still = not (sample.shift.any() or sample.bleaching)
        compare = self.follow and np.logical_and(sample.counts, trials).any()
        sample.add_pass(counts, trials, self.background, self._choose_cell() if compare else None)
        self._open_counts = self._open_trials = np.zeros(self.shape, np.int8)
        self._error = None
        if was_still and (sample.shift.any() or sample.bleaching):
            warn(
                f"the sample {'drifts' if sample.shift.any() else 'bleaches'}. The scan corrects "
                "for drift and bleaching in scan.result() and scan.measure(labels): use those in "
                "place of its counts and trials"
            )
        return sample

    def _plan_pass(self) -> Integers | None:
        """The further trials of each block's pixels, or None if the target is met."""
        done = self._sum_cost()
        made = max(int(self._made.sum()), 1)
        # Pixels below min_trials come first, unless the instrument made nothing of the last plan.
        if not self._idle and np.any(self._active & (self._made < self.min_trials)):
            # An upper limit of the detection probability is used, so as to stay within the budget.
            price = 1 + self.detection_cost * min((math.sqrt(self._detections) + 2) ** 2 / made, 1)
            if (plan := self._allocate(self._total, 1.0, price, self.min_trials)).any():
                return plan

        # A goal is the fraction of the budget that is to have been spent after a pass.
        milestones = _DRIFT_MILESTONES if self._sample.shift.any() else _MILESTONES
        goals = [goal for goal in milestones if (goal - _LEAST_PASS) * self._total > done]
        if self.target:
            if (excess := self.error / self.target) <= 1:
                return None
            # The squared error falls no faster than 1/trials, so this step does not overshoot.
            goal = np.clip(excess**2, *_GROWTH) * max(done, self._pixels) / self._total
            goals = goals and [min(goal * 2**refusals, 1) for refusals in range(_MOST_IDLE)]
        if self.detection_cost:
            goals = [min(goal, _HIGHEST_GOAL) for goal in goals]
        # After repeated plans of which nothing was made, a later goal gives a larger plan.
        goal = [*goals[max(self._idle - 1, 0) :], 1][0]

        dwell: Any = 1.0 if goals else None  # otherwise too little is left to matter where it goes
        prices: Any = 1 + self.detection_cost * self._detections / made
        # With detection costs the first pass is short, and is completed at an even dwell.
        probing = self.detection_cost and goal == milestones[0]
        if goals and self._sample.counts.any() and not probing:
            dwell, prices = choose_dwell(
                self._sample, self._choose_cell(), self.block, self._active, self.detection_cost
            )
        return self._allocate(math.floor(goal * self._total) - done, dwell, prices)

    def _allocate(self, amount: float, dwell: Any, price: Any, up_to: int = 0) -> Integers:
        """The further trials of each block's pixels, at a cost of about `amount`.

        The totals approach the relative `dwell`, or keep their proportions if that is None. They
        are the totals of the sample's pixels, which may have drifted. But with `up_to`, it is the
        instrument's pixels that are brought up to that many trials.
        """
        # An instrument that makes nothing may be rounding down: ask for more, in larger steps.
        step = self.burst << max(self._idle - 1, 0)
        shift = self._sample.shift
        sizes = sum_blocks(self._active, self.block, np.int32)
        trials = self._made if up_to else add_counts(move_map(self.trials, shift, "edge"))
        live = sizes > 0
        trials = trials * self._active
        made = sum_blocks(trials, self.block, float)[live] / sizes[live] / step
        most = find_block_maxima(np.maximum(trials, self._made * self._active), self.block)[live]
        room = np.maximum(self.max_trials - most.astype(float), 0) // step
        if up_to:
            room = np.clip(np.ceil(up_to / step - made), 0, room)
        elif shift.any():  # trials beyond the edge of the first pass would be lost
            room *= find_block_maxima(move_map(np.ones(self.shape, bool), shift), self.block)[live]
        price = 1.0 * step * price * sizes[live]
        amount = min(max(amount, 2 * price.max()), self._total - self._sum_cost())
        dwell = made + 1e-3 if dwell is None else np.broadcast_to(dwell, made.shape)
        phase = np.random.default_rng([self._seed, int(trials.sum())]).uniform(0.01, 0.99)
        steps = allocate_steps(
            amount, dwell, made, room, price, phase, step * self._sample.bleaching
        )
        plan = np.zeros(sizes.shape, np.int64)
        plan[live] = step * steps
        return plan


def as_target(target: float | None) -> float | None:
    """A checked relative error, or None."""
    return None if target is None else as_number("target", target, positive=True, below=1)


def as_block(block: int | Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    """A block's length along each axis of `shape`. One number serves for all."""
    sides = np.ravel(block).tolist() * (1 if np.ndim(block) else len(shape))
    if len(sides) != len(shape):
        raise ValueError(f"block must have a length for each axis of {shape}, but it is {block}")
    return tuple(min(as_whole("block", s, least=1), n) for s, n in zip(sides, shape, strict=True))
