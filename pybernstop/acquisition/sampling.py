"""Running a stopping rule on a simulated scene or on recorded pulses."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import (
    Booleans,
    Floats,
    Integers,
    Seed,
    as_probabilities,
    as_real,
    mask_of,
    require,
)
from pybernstop._kernels import sampler
from pybernstop._threads import count_workers, thread_map
from pybernstop.stopping.posterior import as_background, detection_chance
from pybernstop.stopping.rule import Rule
from pybernstop.stopping.table import Table

_BLOCK = 2**15  # pixels that share a random stream
_REPLAY_BLOCK = 2**12  # fewer, so that their counts and trials stay in the cache for every frame

# What both kernels take first: the rule's arrays and timing, and a seed.
_Arguments: TypeAlias = tuple[Any, Integers]


class OutOfPulsesWarning(UserWarning):
    """The recording ended before the rule had stopped. `pixels` says in how many pixels."""

    pixels: int


def simulate(
    rule: Rule,
    scene: ArrayLike,
    *,
    background: ArrayLike | None = None,
    rng: Seed = None,
    workers: int | None = None,
) -> tuple[Integers, Integers]:
    """Acquire a scene under a rule, with independent Bernoulli trials.

    The gaps between detections are geometric, so the time taken grows with the detections and not
    with the trials.

    Parameters
    ----------
    rule
        When to stop.
    scene
        The signal probability of each pixel, in any shape. Masked pixels get no trials.
    background
        The probability of a detection without any signal: one number, or one for each pixel. By
        default, the one that the rule was designed for.
    rng
        A seed or a generator; by default fresh entropy. A seed fixes the result for any `workers`.
    workers
        Threads; by default one for each core.

    Returns
    -------
    counts, trials
        int64 arrays of the scene's shape.

    Examples
    --------
    >>> simulate(Rule.until_detections(3, max_trials=50), [0.0, 1.0], rng=0)
    (array([0, 3]), array([50,  3]))
    """
    _check_rule(rule)
    signal = as_probabilities("scene", scene)
    chances: Floats = signal.reshape(-1)
    if background is not None or rule.background:
        noise = as_background(rule.background if background is None else background, signal.shape)
        chances = detection_chance(signal, noise).reshape(-1)
    counts, trials = np.empty(chances.size, np.int64), np.empty(chances.size, np.int64)

    def run(arguments: _Arguments, pixels: slice) -> None:
        sampler.simulate(*arguments, chances[pixels], counts[pixels], trials[pixels])

    _run_blocks(run, rule.table, chances.size, _BLOCK, rng, workers)
    return _reshape_and_mask(counts, trials, signal.shape, mask_of(scene))


def replay(
    rule: Rule, frames: ArrayLike, *, rng: Seed = None, workers: int | None = None
) -> tuple[Integers, Integers]:
    """Apply a rule to recorded pulses, as if it had been running when they were taken.

    Parameters
    ----------
    rule
        When to stop.
    frames
        0 or 1 for each pulse and pixel, with shape (pulses, ...). A pixel with any masked pulse
        gets no trials.
    rng
        A seed or a generator, used only at randomised nodes. A seed fixes the result for any
        `workers`.
    workers
        Threads; by default one for each core.

    Returns
    -------
    counts, trials
        int64 arrays of one frame's shape.

    Warns
    -----
    OutOfPulsesWarning
        If the rule wanted more pulses than were recorded. Such pixels keep all that there are.

    Examples
    --------
    >>> frames = [[0, 1], [1, 1], [1, 0]]
    >>> replay(Rule.until_detections(1, max_trials=3), frames)
    (array([1, 1]), array([2, 1]))
    """
    _check_rule(rule)
    recorded = as_real("frames", frames)
    if recorded.ndim == 0:
        raise ValueError("frames must have shape (pulses, ...), but it is a single number")
    if recorded.dtype.kind != "b" and (recorded.dtype.kind != "u" or recorded.max() > 1):
        require("frames", recorded, (recorded == 0) | (recorded == 1), "0 or 1")
    pulses, shape, size = len(recorded), recorded.shape[1:], recorded[0].size
    needed = recorded[: rule.max_trials]
    needed = needed.view(np.uint8) if needed.itemsize == 1 else needed
    detections = np.ascontiguousarray(needed, dtype=np.uint8).reshape(-1, size)
    counts, trials = np.empty(size, np.int64), np.empty(size, np.int64)

    def run(arguments: _Arguments, pixels: slice) -> None:
        sampler.replay(*arguments, detections, pixels.start, counts[pixels], trials[pixels])

    _run_blocks(run, rule.table, size, _REPLAY_BLOCK, rng, workers)
    masked = np.asarray(np.atleast_1d(mask_of(frames)).any(axis=0))
    counts, trials = _reshape_and_mask(counts, trials, shape, masked)
    if short := int(np.count_nonzero(trials > pulses)):
        warning = OutOfPulsesWarning(
            f"{short:,} of {size:,} pixels ran out of recorded pulses; a rule designed with "
            f"max_trials={pulses} would allow for that"
        )
        warning.pixels = short
        warnings.warn(warning, stacklevel=2)
        np.minimum(trials, pulses, out=trials)
    return counts, trials


def _check_rule(rule: object) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a Rule, such as Rule.fixed(200), not {type(rule).__name__}")


def _run_blocks(
    run: Callable[[_Arguments, slice], None],
    table: Table,
    size: int,
    block: int,
    rng: Seed,
    workers: int | None,
) -> None:
    """Call `run` on each block of pixels, with the rule and a random stream of the block's own."""
    threads = count_workers(workers)
    entropy = np.random.default_rng(rng).integers(2**32, size=4).tolist()
    arrays = table.row_starts, table.trials, table.probability, table.boundary
    rule = *arrays, table.check_every, table.latency

    def run_block(start: int) -> None:
        sequence = np.random.SeedSequence(entropy, spawn_key=(start,))
        seed = sequence.generate_state(sampler.SEED_WORDS, np.uint64)
        run((rule, seed), slice(start, start + block))

    thread_map(run_block, range(0, size, block), threads)


def _reshape_and_mask(
    counts: NDArray[np.int64], trials: NDArray[np.int64], shape: tuple[int, ...], masked: Booleans
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Views of the given shape, with 0 of 0 trials where `masked`."""
    counts, trials = counts.reshape(shape), trials.reshape(shape)
    if masked.any():
        counts[masked] = trials[masked] = 0
    return counts, trials
