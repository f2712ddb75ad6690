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
from pybernstop._threads import count_workers, with_one_blas_thread
from pybernstop._warnings import warn
from pybernstop.acquisition import checkpoint
from pybernstop.acquisition.sample import Sample, add_counts, move_map
from pybernstop.acquisition.schedule import MILESTONES, MOST_IDLE, Schedule
from pybernstop.model.counting import round_keeping_sums
from pybernstop.reconstruction import reconstruct
from pybernstop.regions.measuring import measure
from pybernstop.regions.result import Regions
from pybernstop.result import Reconstruction
from pybernstop.stopping.posterior import as_background
from pybernstop.stopping.rule import MAX_DETECTION_COST

MAX_SCAN_PIXELS = 2**28
_FIRST_TRIALS = 8  # the default first pass towards a target
_LEAST_NEW = 0.05  # of the earlier trials; a smaller pass is joined to the next before comparing
_REMAINDER = 1e-3  # of the budget; with blocks or detection costs, less is not worth another pass
_UNSPENT = 0.01  # of the budget; there is a warning if more than this cannot be spent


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
            first = MILESTONES[0] * self.budget / highest_price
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
        active = ~as_mask(mask, self.shape)
        if not active.any():
            raise ValueError("mask leaves no pixel to scan: True marks a pixel to be ignored")
        stray = as_background(background, self.shape)
        self.background = np.array(stray) if np.ptp(stray) else float(stray.flat[0])
        zeros: Integers = np.zeros(self.shape, np.int8)
        self._schedule = Schedule(
            total=math.floor(self.budget * int(active.sum()) + 1e-6),
            active=active,
            block=self.block,
            burst=self.burst,
            detection_cost=self.detection_cost,
            min_trials=self.min_trials,
            max_trials=self.max_trials,
            target=self.target,
            seed=int(np.random.default_rng(rng).integers(2**63)),
            made=zeros,
            pending=zeros,
        )
        still = np.zeros(len(self.shape))
        self._sample = Sample(zeros, zeros, self.background, still, still, count_workers(workers))
        # The open pass has not yet been compared with the image. It is in the instrument's frame.
        self._open_counts = self._open_trials = zeros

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
        return self._schedule.cost / int(self._schedule.active.sum())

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
        return self._close_pass().estimate_error(self._schedule.seed)

    @with_one_blas_thread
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
        sample, schedule = self._close_pass(), self._schedule
        left = 1 - schedule.cost / schedule.total
        if left <= (_REMAINDER if self.detection_cost or max(self.block) > 1 else 0):
            return None
        if schedule.idle < MOST_IDLE and not schedule.pending.any():
            if (plan := schedule.plan_pass(sample, self._open_trials)) is None:
                return None
            schedule.pending = plan
        if schedule.pending.any():
            return schedule.pending.astype(np.int64)
        if schedule.idle or left > _UNSPENT:
            stalled = "the instrument makes none of the plan; give Scan its burst, limits or mask"
            reason = stalled if schedule.idle else "max_trials, block and burst allow no more"
            message = f"the scan ends at {self.spent:g} of its budget of {self.budget:g}: {reason}"
            warn(message, UnspentBudgetWarning)
        return None

    @with_one_blas_thread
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
        if pulses.sum(dtype=float) + self._schedule.made.sum() > MAX_COUNT:
            raise ValueError("trials would pass the limit of 2**53 in all")
        if np.logical_and(pulses, self._open_trials).any():  # a second visit begins another pass
            self._close_pass()
        self._open_counts = add_counts(self._open_counts, detections)
        self._open_trials = add_counts(self._open_trials, pulses)
        self._schedule.record(detections, pulses)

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
        members |= {name: getattr(*place) for name, place in self._list_state().items()}
        members |= {"mask": ~self._schedule.active, "detector_background": self.background}
        checkpoint.write(
            path, members | {"seed": self._schedule.seed, "target": self.target or 0.0}
        )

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
        threads = count_workers(workers)
        try:
            state = checkpoint.read(path)
            settings = {name: state[name] for name in (*checkpoint.SETTINGS, "mask")}
            settings |= {
                "background": state["detector_background"],
                "target": state["target"] or None,
            }
            scan = cls(np.shape(state["counts"]), workers=threads, **settings)
            checkpoint.restore(scan._list_state(), state, scan.shape)
            as_counts_and_trials(scan.counts, scan.trials)
            as_number("sample_bleaching", scan._sample.bleaching)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a valid scan checkpoint: {reason}") from None
        scan._schedule.seed = int(state["seed"])
        return scan

    def _list_state(self) -> dict[str, tuple[object, str]]:
        """The members of a checkpoint that change during a scan, with the attribute of each."""
        return {
            **{name: (self._schedule, name) for name in checkpoint.SCHEDULE},
            **{f"open_{name}": (self, f"_open_{name}") for name in ("counts", "trials")},
            **{f"sample_{name}": (self._sample, name) for name in checkpoint.SAMPLE},
        }

    def _add_open_pass(self, finished: Integers, new: Integers) -> Integers:
        return add_counts(finished, move_map(new, -self._sample.shift)).astype(np.int64)

    def _correct_data(self) -> dict[str, Any]:
        """The counts, with the whole trials and the background that a still sample would need."""
        data = self._close_pass().correct(self.counts, self.trials)
        trials = data.exposure
        if trials.dtype.kind == "f":
            trials = np.maximum(round_keeping_sums(trials), data.counts).astype(np.int64)
        return {"counts": data.counts, "trials": trials, "background": data.background}

    def _close_pass(self) -> Sample:
        """The sample, after adding the open pass to it if that is finished and not too small."""
        sample, counts, trials = self._sample, self._open_counts, self._open_trials
        if self._schedule.pending.any() or trials.sum() <= _LEAST_NEW * sample.trials.sum():
            return sample
        was_still = not (sample.shift.any() or sample.bleaching)
        compare = self.follow and np.logical_and(sample.counts, trials).any()
        cell = self._schedule.choose_cell(sample) if compare else None
        sample.add_pass(counts, trials, self.background, cell)
        self._open_counts = self._open_trials = np.zeros(self.shape, np.int8)
        if was_still and (sample.shift.any() or sample.bleaching):
            warn(
                f"the sample {'drifts' if sample.shift.any() else 'bleaches'}. The scan corrects "
                "for drift and bleaching in scan.result() and scan.measure(labels): use those in "
                "place of its counts and trials"
            )
        return sample


def as_target(target: float | None) -> float | None:
    """A checked relative error, or None."""
    return None if target is None else as_number("target", target, positive=True, below=1)


def as_block(block: int | Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    """A block's length along each axis of `shape`. One number serves for all."""
    sides = np.ravel(block).tolist() * (1 if np.ndim(block) else len(shape))
    if len(sides) != len(shape):
        raise ValueError(f"block must have a length for each axis of {shape}, but it is {block}")
    return tuple(min(as_whole("block", s, least=1), n) for s, n in zip(sides, shape, strict=True))
