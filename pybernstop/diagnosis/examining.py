"""Diagnosing a data set once, and fitting each of its signals under the findings.

The bad pixels are found first, then the noise and the dispersion, and then the PSF.
Each channel is judged from a sample that depends only on the shape of the data, so arrays in memory
and Dask arrays give the same findings.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats
from pybernstop._progress import SILENT, Progress
from pybernstop._warnings import warn
from pybernstop.diagnosis.defects import leave_out_defects, leave_out_sharp
from pybernstop.diagnosis.dispersion import identify_dispersion
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.diagnosis.psf import check_psf, clean_psf
from pybernstop.diagnosis.variance import frames_disagree, identify_noise
from pybernstop.estimation import (
    Callback,
    Options,
    build_model,
    choose_settings,
    draw_excerpt,
    fit_signal,
    known_settings,
)
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.noise import COUNTS, is_zero_in_the_dark
from pybernstop.inputs.pixels import Pixels, require_counts
from pybernstop.methods.estimator import Choice
from pybernstop.result import Reconstruction

_RUN = 3  # successive frames, whose second difference cancels a scene that changes steadily
_SAMPLE_SIDE, _STRIP = 512, 32  # a larger frame is sampled in strips of this width


def diagnose_signals(signals: Pixels, stack: Stack, options: Options) -> NDArray[np.object_]:
    """The diagnosis of each signal. Those of one channel share one, unless they disagree."""
    found = np.empty(stack.outer, object)
    for channel, middle in stack.list_channels():
        runs = [signals.select(cut) for cut in plan_sample(stack, channel, options)]
        shared = diagnose_noise(runs, options, stack.may_differ)
        if shared is not None and not (options.psf is None and options.matrix is None):
            excerpt = draw_excerpt(screen_flags(signals.part(middle), options), options)
            shared = diagnose_optics(*excerpt, shared, options)
        found[channel] = shared
    for index in np.ndindex(stack.outer):
        found[index] = found[index] or diagnose_alone(signals.part(index), options)
    return found


def diagnose_alone(pixels: Pixels, options: Options) -> Diagnosis:
    """The diagnosis of one signal that shares none with others."""
    stack = Stack(pixels.counts.shape, range(pixels.counts.ndim))
    return cast(Diagnosis, diagnose_signals(pixels, stack, options).item())


def plan_sample(stack: Stack, channel: tuple[Any, ...], options: Options) -> list[Any]:
    """Functions that each cut a run of frames of one `channel` from a split array, lazy or not.

    There are enough for 2¹⁶ pixels a frame of the run, but from 4 to 32 if the channel has so many
    frames. There are none if the noise is not to be estimated.
    """
    if options.noise is not None or options.method != "auto":
        return []
    axes = [*channel, *map(slice, stack.shape[:-2])]
    lengths = [i.stop if isinstance(i, slice) else 1 for i in axes]
    frame_axis = next((axis for axis, length in enumerate(lengths) if length > 1), None)
    height, width = (1, *stack.shape)[-2:]
    count = min(max(2**16 // (height * width), 4), 32, max(math.prod(lengths) // _RUN, 1))
    rows, columns = _choose_strips(height, width), _choose_strips(width, height)

    def cut(run: int, values: Any) -> Any:
        index = [run % i.stop if isinstance(i, slice) else i for i in axes]
        if frame_axis is not None:  # a single run takes all of the few frames
            start = max(lengths[frame_axis] - _RUN, 0) * run // max(count - 1, 1)
            index[frame_axis] = slice(start, start + _RUN if count > 1 else None)
        return values[tuple(index)].reshape(-1, height, width)[:, rows][:, :, columns]

    return [partial(cut, run) for run in range(count)]


def _choose_strips(length: int, other: int) -> Any:
    """An index of evenly spread strips along one axis of a frame, or of all of that axis."""
    strips = _SAMPLE_SIDE**2 // min(other, _SAMPLE_SIDE) // _STRIP
    starts = np.linspace(0, length - _STRIP, strips).astype(int)
    return np.add.outer(starts, range(_STRIP)).ravel() if length > strips * _STRIP else np.s_[:]


def diagnose_noise(runs: Sequence[Pixels], options: Options, may_differ: bool) -> Diagnosis | None:
    """The noise of a channel, from its sample; None if its frames `may_differ`, and do."""
    if not runs:
        return Diagnosis(options.noise or COUNTS, options.dispersion or math.inf)
    image = options.matrix is None
    runs = [leave_out_defects(run, None, image=image) for run in runs]
    return (
        None
        if may_differ and frames_disagree(runs)
        else identify_noise(runs, options.dispersion, image)
    )


def diagnose_optics(
    pixels: Pixels, importance: float | Floats, found: Diagnosis, options: Options
) -> Diagnosis:
    """Add what a PSF or an operator shows of the dispersion, and the PSF that the data allow.

    The `pixels` and their `importance` are the excerpt of one signal.
    """
    found = replace(found, psf=options.psf)
    if options.method == "auto" and options.psf is not None:
        psf, cleaned = clean_psf(options.psf)
        found, options = replace(found, psf=psf, psf_change=cleaned), replace(options, psf=psf)
    # The long tail of an amplifier's noise would pass for dispersion.
    if options.dispersion is None and is_zero_in_the_dark(found.noise):
        model = build_model(pixels, replace(options, noise=found.noise))
        rng = np.random.default_rng(options.seed)
        if (r := identify_dispersion(model.likelihood, model.operator, rng)) < math.inf:
            found = replace(found, dispersion=r, alternative={})
    if options.method != "auto" or options.psf is None:
        return found
    options = apply_findings(found, options)
    model = build_model(screen_pixels(pixels, options), options)
    psf, change = check_psf(replace(model, importance=importance), options.control.workers)
    return replace(found, psf=psf, psf_change=" and ".join(filter(None, [cleaned, change])))


def apply_findings(found: Diagnosis, options: Options) -> Options:
    """The options, with all that was left to "auto" about the detector and the PSF filled in."""
    names = "noise", "dispersion", "psf", "psf_change", "alternative"
    return replace(options, **{name: getattr(found, name) for name in names})


def screen_flags(pixels: Pixels, options: Options) -> Pixels:
    """The pixels without the flags and bad lines, which can be told without a PSF.

    A named method keeps them all, and then they must be counts unless it was given a noise.
    """
    if options.method == "auto" and not options.binomial:
        return leave_out_defects(pixels, options.noise or COUNTS, image=options.matrix is None)
    if options.noise is None:
        require_counts(pixels.counts)
    return pixels


def screen_pixels(pixels: Pixels, options: Options) -> Pixels:
    """The pixels without all their defects, given `options` that hold the findings.

    A named method fits every pixel, but under a PSF its weight is chosen on these: no weight can
    predict a hot pixel, whose error would outweigh all the others.
    """
    pixels = screen_flags(pixels, options)
    if options.psf is None or not pixels.exposure.any():
        return pixels
    data = build_model(pixels, replace(options, psf=None)).likelihood
    return leave_out_sharp(pixels, data.only(~pixels.ignored), options.psf)


def screen_and_fit(
    pixels: Pixels,
    found: Diagnosis,
    options: Options,
    choice: Choice | None = None,
    callback: Callback | None = None,
    bar: Progress = SILENT,
) -> Reconstruction:
    """The result for a signal or a tile, with a warning of each finding that the user should know.

    Unless a `choice` of settings is given, they are chosen on these pixels.
    """
    given, options = options, apply_findings(found, options)
    kept = screen_pixels(pixels, options) if given.method == "auto" else screen_flags(pixels, given)
    if kept is not pixels:
        warn(
            "pixels that are flagged, blank, hot, dead or at the ceiling of their counter were "
            "left out: see result.ignored"
        )
    if found.psf_change:
        warn(f"the psf was {found.psf_change}")
    if found.alternative:
        warn(found.doubt)
    if (choice := choice or known_settings(options)) is None:
        bar.note("choosing settings")
        excerpt, importance = draw_excerpt(kept, options)
        choice = choose_settings(screen_pixels(excerpt, options), importance, options)
    return fit_signal(kept, choice, options, callback, bar)
